"""Settings that check themselves, and from which the command line builds its options."""

from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, get_args

from tbrnet.features.runtime.errors import OptionError

ACCEPTED: dict[Any, Any] = {int: Integral, float: Real, Path: PathLike}
KINDS: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
}


@dataclass(frozen=True, kw_only=True)
class Option:
    """What the command line and the checks need to know of one setting."""

    help: str
    choices: Sequence[str] | None = None
    within: tuple[float, float] | None = None
    metavar: str | None = None


def option[T](default: T, help: str, **details: Any) -> T:
    """Declare a field of a `Settings` class. `details` are those of `Option`."""
    return field(default=default, metadata={"option": Option(help=help, **details)})


def flag(name: str) -> str:
    """Spell a setting as the command line does."""
    return "--" + name.replace("_", "-")


def device_option() -> str:
    return option("auto", "cpu, cuda, cuda:N or mps; auto takes a CUDA GPU if there is one.")


def scheduler_option() -> str | None:
    return option(None, "Run on this Dask cluster.", metavar="ADDRESS")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of options."""

    #: The group's heading in `--help`.
    title: ClassVar[str]

    def __init_subclass__(cls) -> None:
        """Document each field with its option's help."""
        lines = [
            f"    {name}: {value.metadata['option'].help} Default: {value.default!r}."
            for name, value in vars(cls).items()
            if isinstance(value, Field)
        ]
        cls.__doc__ = "\n".join([cls.__doc__ or "", "", "Args:", *lines])

    def __post_init__(self) -> None:
        for setting in fields(self):
            rule: Option = setting.metadata["option"]
            value, name = getattr(self, setting.name), flag(setting.name)
            if value is None:
                continue
            kinds = get_args(setting.type) or (setting.type,)
            allowed: Any = tuple(ACCEPTED.get(kind, kind) for kind in kinds)
            if not isinstance(value, allowed) or (isinstance(value, bool) and bool not in kinds):
                raise OptionError(f"{name} is {value!r}; it takes {KINDS[kinds[0]]}.")
            if kinds[0] in (int, float):  # 1 and 1.0 must give one fingerprint
                object.__setattr__(self, setting.name, kinds[0](value))
            if rule.choices and value not in rule.choices:
                raise OptionError(f"{name} is {value!r}; choose from {', '.join(rule.choices)}.")
            if rule.within and not rule.within[0] <= value <= rule.within[1]:
                low, high = rule.within
                raise OptionError(f"{name} is {value}; give a value from {low:g} to {high:g}.")

    def given(self) -> dict[str, Any]:
        """Return the settings that are not None."""
        values = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        return {name: value for name, value in values.items() if value is not None}
