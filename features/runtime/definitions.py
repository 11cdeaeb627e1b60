"""Hashing a user's class, function or module, so that an edit never brings old results back.

The hash is of what runs: bytecode, and every value that it can reach. Source files would miss code
that was typed in a notebook, and would show edits that the running process has not loaded. Comments
and docstrings change nothing. An installed library's functions and classes count by name alone.
"""

import dis
import hashlib
import importlib
import importlib.util
import site
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)
#: These depend on the layout of the lines, or on which cell imported a name.
IDLE = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}
COLLECTING = {"append", "extend", "add", "setdefault"}


def code_digest(definition: object) -> str:
    """Return a hash of a class, a function or an object, and of all that it uses.

    It is the same in every process of one version of Python.
    """
    return _hashed([_Hasher().of(definition)])[:16]


class _Hasher:
    def __init__(self) -> None:
        # Each value is held, so that no other takes its `id`.
        self.known: dict[int, tuple[object, str]] = {}

    def of(self, value: Any) -> str:
        if type(value) in PLAIN:
            return repr(value)
        if id(value) not in self.known:
            self.known[id(value)] = value, "itself"
            if type(value) in (set, frozenset):  # their order differs between processes
                parts = sorted(map(self.of, value))
            else:
                parts = [self.of(part) for part in _parts(value)]
            self.known[id(value)] = value, _hashed([type(value).__name__, *parts])
        return self.known[id(value)][1]


def _hashed(parts: list[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _parts(value: Any) -> list[Any]:
    """Return the values that make `value` what it is."""
    match value:
        case list() | tuple() if type(value) in (list, tuple):
            return list(value)
        case dict() if type(value) is dict:
            return list(value.items())
        case CodeType():
            return _code_parts(value)
        case FunctionType() if not _is_library_file(value.__code__.co_filename, value.__globals__):
            return _function_parts(value)
        case FunctionType():  # a library's decorator may hold the user's function
            return [value.__module__, value.__qualname__, getattr(value, "__wrapped__", None)]
        case type():
            return _class_parts(value)
        case ModuleType():
            own = {} if _is_library(value) else vars(value)
            return [value.__name__, {n: x for n, x in own.items() if not n.startswith("__")}]
        case property():
            return [value.fget, value.fset]
        case torch.Tensor():
            if value.is_meta or torch.nn.parameter.is_lazy(value):
                return []
            flat = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
            return [
                str(value.dtype),
                tuple(value.shape),
                hashlib.sha256(flat.numpy().data).digest(),
            ]
        case np.ndarray() if not value.dtype.hasobject:
            return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()]
        case torch.nn.Module():
            hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
            bookkeeping = vars(torch.nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
            own = {name: x for name, x in vars(value).items() if name not in bookkeeping}
            return [type(value), own, hooks]
    with suppress(AttributeError):  # `staticmethod`, `functools.cache` and their kin
        return [type(value), object.__getattribute__(value, "__wrapped__")]
    try:
        recipe = value.__reduce_ex__(4)  # what pickle would keep of it
    except Exception:  # such as a lock or an open file; each type refuses in its own way
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(recipe, str):
        return [recipe]
    return [type(value), *(list(x) if isinstance(x, Iterator) else x for x in recipe)]


def _is_library_file(file: str, namespace: dict[str, Any]) -> bool:
    if str(namespace.get("__name__")).partition(".")[0] == "tbrnet":
        return True
    return file.startswith("<frozen") or any(map(Path(file).is_relative_to, LIBRARIES))


def _is_library(module: ModuleType) -> bool:
    if module.__name__ == "__main__":
        return False
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "")
    is_built_in = module.__name__.partition(".")[0] in sys.stdlib_module_names and not file
    is_extension = not file and type(module) is not ModuleType
    return is_built_in or is_extension or _is_library_file(file, vars(module))


def _class_parts(kind: type) -> list[Any]:
    module = sys.modules.get(kind.__module__)
    # `exec` with no `__name__` files a class under `builtins`.
    is_typed = kind.__module__ == "builtins" and "__firstlineno__" in vars(kind)
    if module and _is_library(module) and not is_typed:
        return [kind.__module__.partition(".")[0], kind.__qualname__]
    members = {
        name: member
        for name, member in vars(kind).items()
        # Python adds its own notes to a class, some of them only when it is first copied.
        if not name.startswith(("__", "_abc_")) or (callable(member) and "annotat" not in name)
    }
    return [kind.__name__, kind.__bases__, dict(sorted(members.items()))]


def _code_parts(code: CodeType) -> list[Any]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in IDLE]
    offsets = [step.offset for step in steps]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parts: list[Any] = [arguments]
    for step, after in pairwise([*steps, steps[0]]):
        if step.jump_target is not None:
            parts.append((step.opname, bisect_left(offsets, step.jump_target)))
        elif after.argval != "__firstlineno__":
            parts.append((step.opname, step.argval))
    return parts


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield a function's instructions, and those of the functions and classes inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _steps(constant)


def _function_parts(function: FunctionType) -> list[Any]:
    code, namespace = function.__code__, function.__globals__
    steps = list(_steps(code))
    used = {
        step.argval: namespace[step.argval]
        for step in steps
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in namespace
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            used[name] = cell.cell_contents
    for step in steps:
        if step.opname == "IMPORT_NAME":
            used[f"import {step.argval}"] = _own_module(step.argval, namespace.get("__package__"))
    rebound, filled = _scratch(steps)
    for name, value in list(used.items()):
        if name in rebound or (name in filled and isinstance(value, list | dict | set)):
            del used[name]
    used.pop("__name__", None)  # a class statement reads it
    attributes = sorted({s.argval for s in steps if s.opname in ("LOAD_ATTR", "IMPORT_FROM")})
    reached = {name: _narrowed(value, attributes) for name, value in used.items()}
    return [code, function.__defaults__, function.__kwdefaults__, reached]


def _scratch(steps: list[dis.Instruction]) -> tuple[set[str], set[str]]:
    """Name the counters that the code sets, and the caches that it fills: running is no edit."""

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    targets = {
        start(step)
        for before, step in pairwise(steps)
        if step.opname == "STORE_SUBSCR" and before.opname not in ("LOAD_CONST", "LOAD_SMALL_INT")
    }
    rebound = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    filled = set()
    for step, after in pairwise(steps):
        collects = after.opname == "LOAD_ATTR" and after.argval in COLLECTING
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and (collects or start(step) in targets):
            filled.add(step.argval)
    return rebound, filled


def _own_module(name: str, package: str | None) -> ModuleType | None:
    """Load a module of the user's that a function imports only when it is called."""
    for whole in filter(None, (name, package and f"{package}.{name}".rstrip("."))):
        with suppress(ImportError, ValueError):
            top = whole.partition(".")[0]
            spec = importlib.util.find_spec(top)
            if spec and top not in sys.stdlib_module_names:
                file = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
                if not _is_library_file(file, {"__name__": top}):
                    return importlib.import_module(whole)
    return None


def _narrowed(value: Any, attributes: list[str], above: tuple[Any, ...] = ()) -> Any:
    """Of a module of the user's, only what the function names can matter to it."""
    if not isinstance(value, ModuleType) or _is_library(value):
        return value
    named = {name: vars(value)[name] for name in attributes if name in vars(value)}
    if any(value is outer for outer in above):
        return None
    return {n: _narrowed(x, attributes, (*above, value)) for n, x in named.items()} or value
