import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tbrnet.cli import main

ROOT = Path(__file__).parents[1]
FORBIDDEN = {"features": "extract|decode", "extract": "decode", "decode": "extract"}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_the_stages_meet_only_in_the_pipeline(package):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    for file in files:
        pattern = rf"^\s*(from|import) (tbrnet\.({FORBIDDEN[package]}|pipeline|cli)\b|\.)"
        pattern += r"|^\s*(import tbrnet$|from tbrnet import (?!__version__$))"
        assert not re.search(pattern, file.read_text(), re.MULTILINE), file


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [
        p.parent.relative_to(ROOT) for top in FORBIDDEN for p in (ROOT / top).rglob("__init__.py")
    ]
    assert set(listed) == {"tbrnet", *(".".join(["tbrnet", *path.parts]) for path in found)}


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
