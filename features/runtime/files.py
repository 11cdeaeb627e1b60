"""Writing results: whole or not at all, with a format version, and never over others' files."""

import hashlib
import json
import os
import platform
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from tbrnet.features.runtime.errors import OptionError, UserError, some

FORMATS = {"store": 2, "encoder": 2, "run": 2, "export": 2, "model": 2}
MARK = "made by tbrnet"  # near the start of each single file that we write
PARTIAL = ".partial"
LOCK = ".tbrnet-lock"
CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def digest(value: object) -> str:
    """Return a short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def local_path(path: str | Path) -> Path:
    """`Path` alone would take `s3://bucket` for a folder named `s3:`."""
    if "://" in str(path):
        raise OptionError(f"{path} must be a local path. Only a STORE can be an s3:// address.")
    return Path(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write; it takes the place of `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{_host()}{os.getpid()}-{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _host() -> str:
    return f".tbrnet-{digest(platform.node())[:8]}-"


def discard_partials(folder: Path) -> None:
    """Remove what `replacing` left in `folder` when its process, on this machine, was killed."""
    for partial in folder.glob(f"{_host()}*{PARTIAL}"):
        if not psutil.pid_exists(int(partial.name.split("-")[2])):
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def versioned(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"kind": kind, "format": FORMATS[kind], **content}


def check_format(manifest: object, kind: str, where: object) -> dict[str, Any]:
    """Return the content of a manifest that this release can read."""
    if not isinstance(manifest, dict) or manifest.get("kind") != kind:
        raise UserError(f"{where} is not a tbrnet {kind}.")
    if manifest.get("format") not in range(1, FORMATS[kind] + 1):
        raise UserError(
            f"{where} has {kind} format {manifest.get('format')}, and this tbrnet reads up to "
            f"{FORMATS[kind]}. A newer release wrote it: upgrade tbrnet."
        )
    return {key: value for key, value in manifest.items() if key not in ("kind", "format")}


def write_manifest(folder: Path, kind: str, content: dict[str, Any]) -> None:
    write_text(folder / f"{kind}.json", json.dumps(versioned(kind, content)))


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    path = folder / f"{kind}.json"
    if not path.is_file():
        raise UserError(f"{folder} is not a tbrnet {kind}: it has no {path.name}.")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    return check_format(manifest, kind, folder)


def refuse_foreign(folder: object, names: list[str], kind: str) -> None:
    """Refuse to start a `kind` in a folder whose entries, `names`, are somebody else's."""
    foreign = [n for n in names if n not in {LOCK, *CLUTTER} and not n.endswith(PARTIAL)]
    if foreign:
        raise UserError(
            f"{folder} is not a tbrnet {kind}, and is not empty (it holds {some(sorted(foreign))})."
            " Choose a new or empty folder."
        )


def refuse_others_file(path: Path) -> None:
    """Refuse to write over a file that lacks our mark."""
    if path.is_file():
        with path.open("rb") as file:
            if MARK.encode() in file.read(512):
                return
    if path.exists():
        raise UserError(f"{path} exists, and tbrnet did not make it. Move it, or write elsewhere.")


@contextmanager
def locked(folder: Path, what: object) -> Iterator[None]:
    """Be the only writer of `folder`. The system frees the lock when its process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK, timeout=0).acquire()
    except Timeout:
        raise UserError(f"Another process is writing {what}. Wait for it to end.") from None
    with held:
        for own in (folder, *folder.glob("*/")):
            discard_partials(own)
        yield
