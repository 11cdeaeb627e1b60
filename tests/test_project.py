import annotationlib
import ast
import doctest
import graphlib
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tbrnet
from tbrnet.cli import main

ROOT = Path(__file__).parents[1]
#: From the top down. A module imports only from its own entry and from those below it.
LAYERS = [
    "cli",
    "config",
    "pipeline",
    "prediction",
    "decode.report",
    "decode.sweeps",
    "decode.recordings",
    "decode.experiment",
    "decode.review",
    "decode.selection",
    "decode.trials",
    "decode.training",
    "decode.rows",
    "decode.preparation",
    "decode.models",
    "decode.data",
    "decode.settings",
    "extract.training",
    "extract.extraction",
    "extract.compatibility",
    "extract.rereading",
    "extract.store_encoder",
    "extract.survey",
    "extract.weights",
    "extract.inference",
    "extract.models",
    "extract.video",
    "extract.versions",
    "extract.settings",
    "features.inspection",
    "features.runs",
    "features.store",
    "features.protocol",
    "features.dataset",
    "features.runtime",
]
PACKAGES = ["decode", "extract", "features", "prediction"]
SOURCES = sorted(ROOT.glob("[!_]*.py"))
SOURCES += [file for package in PACKAGES for file in sorted((ROOT / package).rglob("*.py"))]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def signature_of(call):
    return inspect.signature(call, annotation_format=annotationlib.Format.STRING)


def module_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts)


def imported_by(file):
    """Return tbrnet's modules that `file` imports, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    if file.name != "cli.py":  # the package's own names lead to every layer
        assert "tbrnet" not in names or "tbrnet.__version__" in names, file
    return {module for module in map(module_of, SOURCES) if f"tbrnet.{module}" in names}


def layer_of(module):
    layers = [n for n, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}.")]
    assert layers, f"Give {module} its place in LAYERS."
    return layers[0]


def test_imports_run_downwards_without_a_cycle():
    graph = {module_of(file): imported_by(file) for file in SOURCES if file.stem != "__init__"}
    assert "features.store.store" in graph["pipeline"]
    for module, imported in graph.items():
        for other in imported:
            assert layer_of(other) >= layer_of(module), f"{module} imports {other}"
            assert {module.split(".")[0], other.split(".")[0]} != {"decode", "extract"}, module
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def test_every_folder_of_code_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(path.parent.name for path in ROOT.glob("[!.]*/__init__.py")) == PACKAGES
    folders = {file.parent.relative_to(ROOT) for file in SOURCES}
    assert sorted(listed) == sorted(".".join(["tbrnet", *folder.parts]) for folder in folders)


@pytest.mark.parametrize(
    "name", [name for name in tbrnet.__all__ if inspect.isfunction(getattr(tbrnet, name))]
)
def test_a_public_call_documents_every_argument_and_has_a_true_example(name):
    call = getattr(tbrnet, name)
    arguments, _, rest = inspect.getdoc(call).partition("\nReturns:\n")
    assert re.findall(r"(?m)^    (\w+): ", arguments) == list(signature_of(call).parameters)
    code = "".join(example.source for example in doctest.DocTestParser().get_examples(rest))
    assert f"tbrnet.{name}(" in code
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("tbrnet."):
            signature = signature_of(getattr(tbrnet, node.func.attr))
            named = {word.arg: word.value for word in node.keywords}
            bind = signature.bind_partial if named.pop(None, None) else signature.bind
            bind(*node.args, **named)


def test_help_shows_the_main_options_first(cli):
    first, rest = cli("run", "--help").stdout.split("Main options:\n")[1].split("\n\n", 1)
    shown = re.findall(r"(?m)^  (--[a-z-]+)", first)
    assert {"--encoder", "--group-by", "--splits"} <= set(shown) and len(shown) < 12
    assert "The decoder:\n" in rest and "--hidden" in rest


def test_help_loads_no_heavy_library(tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "cli.py", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert "--group-by" in done.stdout
    assert not re.search(r"\| +(torch|numpy|zarr|av|cv2)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_name_real_options_and_files(page):
    text = page.read_text().replace("\\\n", " ")
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    for name, rest in re.findall(r"^tbrnet ([a-z-]+)(.*)$", commands, re.MULTILINE):
        known = {o for p in main.commands[name].params for o in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r"(?<= )--[a-z-]+", rest)) <= known, rest
    for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / link).exists(), link


def test_the_python_page_runs(videos, monkeypatch):
    monkeypatch.chdir(videos.parent)
    code = "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    )
    names = {"__name__": "example"}
    exec(code, names)
    assert names["answer"].label in ("left", "right", "up")
