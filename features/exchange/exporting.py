"""`export`: a store's features as one HDF5 file, or as a folder of per-video `.npy` files."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from tbrnet.features.errors import UserError
from tbrnet.features.outputs import (
    check_format,
    digest,
    local_path,
    read_manifest,
    refuse_foreign,
    replacing,
    versioned,
    write_manifest,
)
from tbrnet.features.progress import log, progress
from tbrnet.features.store.store import Store

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
MANIFEST = "tbrnet"  # the HDF5 data set that says what made the features


def manifest_in(path: Path) -> dict[str, Any] | None:
    """Return what an export of ours says of itself, or None for anyone else's files."""
    if path.is_dir():
        return read_manifest(path, "export") if (path / "export.json").exists() else None
    if not h5py.is_hdf5(path):
        return None
    with h5py.File(path) as file:
        is_ours = isinstance(file.get(MANIFEST, getlink=True), h5py.HardLink)
        return check_format(json.loads(file[MANIFEST][()]), "export", path) if is_ours else None


def export_features(store: str | Path, path: str | Path, *, overwrite: bool = False) -> int:
    """Write every present video's features, and return their number.

    A `path` that ends in .h5 or .hdf5 becomes an HDF5 file, and any other a folder.
    """
    source, path = Store(store), local_path(path)
    rows = np.flatnonzero([video.present and video.status == "done" for video in source.videos])
    videos = [source.videos[row] for row in rows]
    if left := len(source.rows()) - len(rows):
        log.warning(f"{left:,} videos have no features, and are left out.")
    kept = ("name", "label", "group", "subfolder", "part", "start", "end", "content", "signature")
    records = {_file_name(v.name): {field: getattr(v, field) for field in kept} for v in videos}
    header = source.header.to_json()
    key = digest([header, [video.identity for video in videos], records])
    manifest = {"key": key, "header": header, "records": records}

    is_hdf5 = path.suffix.lower() in HDF5_SUFFIXES
    old = manifest_in(path) if path.exists() else None
    if old is None and path.exists():
        if is_hdf5 or not path.is_dir():
            raise UserError(f"{path} exists, and tbrnet did not make it. Choose another name.")
        refuse_foreign(path, [entry.name for entry in path.iterdir()], "export")
    if old and old["key"] != key and not overwrite:
        raise UserError(f"{path} holds another export. Choose another name, or give --overwrite.")

    def features() -> Iterator[NDArray[Any]]:
        blocks = (source.read("features", block) for block in source.blocks("features", rows))
        return progress((x for block in blocks for x in block), "Exporting", len(rows))

    if is_hdf5:
        with replacing(path) as partial, h5py.File(partial, "w") as file:
            shape = (source.header.segments, source.header.width)
            out = file.create_dataset("features", (len(rows), *shape), source.header.dtype)
            for index, x in enumerate(features()):
                out[index] = x
            for name, field in (("video", "name"), ("label", "label")):
                file[name] = np.array([getattr(v, field) for v in videos], h5py.string_dtype())
            file[MANIFEST] = json.dumps(versioned("export", manifest))
        return len(rows)

    ours = set(old["records"]) if old else set()
    if taken := [name for name in records.keys() - ours if (path / name).exists()]:
        raise UserError(f"{path / taken[0]} exists, and tbrnet did not make it. Move it away.")
    for name in ours if old and old["key"] != key else ():
        (path / _file_name(name.removesuffix(".npy"))).unlink(missing_ok=True)
    write_manifest(path, "export", manifest)
    for name, x in zip(records, features(), strict=True):
        with replacing(path / name) as partial, partial.open("wb") as file:
            np.save(file, x)
    return len(rows)


def _file_name(video: str) -> str:
    """A list may name videos outside its folder. Their files stay inside the export."""
    escapes = {"/": "%2F", "..": "%2E%2E"}
    return "/".join(escapes.get(part, part) for part in PurePosixPath(video).parts) + ".npy"
