"""`export`: a store's features as one HDF5 file, or as a folder of per-video `.npy` files."""

import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from tbrnet.features.errors import OptionError, UserError
from tbrnet.features.exchange.provenance import FIELDS, Origin, record_of, trailers
from tbrnet.features.outputs import (
    check_format,
    discard_partials,
    local_path,
    read_manifest,
    refuse_foreign,
    replacing,
    versioned,
    write_manifest,
)
from tbrnet.features.progress import log, progress
from tbrnet.features.store.header import Header
from tbrnet.features.store.store import Store

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
FILE_SUFFIX = re.compile(r"\.(?!v\d)[a-z][a-z0-9]*")  # not the end of features.v2 or lr0.5
MANIFEST = "tbrnet"  # the HDF5 data set that says what made the features


def manifest_in(path: Path) -> dict[str, Any] | None:
    """Return what an export of ours says of itself, or None for anyone else's files."""
    if path.is_dir():
        return read_manifest(path, "export") if (path / "export.json").exists() else None
    if not h5py.is_hdf5(path):
        return None
    with h5py.File(path) as file:
        own = {name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)}
        if MANIFEST in own:
            text = file[MANIFEST][()]
        else:
            text = file["features"].attrs.get(MANIFEST) if "features" in own else None
        return None if text is None else check_format(json.loads(text), "export", path)


def export_features(store: str | Path, path: str | Path, *, overwrite: bool = False) -> int:
    """Write every present video's features, and return their number.

    A `path` that ends in .h5 or .hdf5 becomes an HDF5 file, and one with no suffix a folder.
    """
    _refuse_other_suffix(path)
    source, path = Store(store), local_path(path)
    rows = np.flatnonzero([video.present and video.status == "done" for video in source.videos])
    if left := len(source.rows()) - len(rows):
        log.warning(f"{left:,} videos have no features, and are left out.")
    manifest = {"header": source.header.to_json(), "records": _records(source, rows)}

    is_hdf5 = path.suffix.lower() in HDF5_SUFFIXES
    old = manifest_in(path) if path.exists() else None
    if old is None and path.exists():
        if is_hdf5 or not path.is_dir():
            raise UserError(f"{path} exists, and tbrnet did not make it. Choose another name.")
        refuse_foreign(path, [entry.name for entry in path.iterdir()], "export")
    if old and _holdings(old) != _holdings(manifest) and not overwrite:
        raise UserError(f"{path} holds another export. Choose another name, or give --overwrite.")

    blocks = (source.read("features", block) for block in source.blocks("features", rows))
    features = progress((x for block in blocks for x in block), "Exporting", len(rows))
    try:
        if is_hdf5:
            _write_hdf5(path, manifest, source.header, features)
        else:
            _write_folder(path, manifest, old, source.header, features)
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror or error}.") from None
    return len(rows)


def _refuse_other_suffix(path: str | Path) -> None:
    suffix = Path(path).suffix.lower()
    is_folder = str(path).endswith(("/", os.sep)) or Path(path).is_dir()
    if FILE_SUFFIX.fullmatch(suffix) and suffix not in HDF5_SUFFIXES and not is_folder:
        raise OptionError(
            f"{path}: tbrnet exports features as HDF5 (.h5) or as a folder of .npy files, not as "
            f"{suffix}. For a folder of this name, end it with a slash."
        )


def _records(source: Store, rows: NDArray[np.intp]) -> dict[str, dict[str, Any]]:
    looks = {}
    if source.has_looks:
        values, is_intact = source.salvage("look", rows)
        looks = dict(zip(rows[is_intact], values[is_intact], strict=True))
    videos = source.videos
    return {file_name(videos[row].name): record_of(videos[row], looks.get(row)) for row in rows}


def _holdings(manifest: dict[str, Any]) -> object:
    """What would be lost with an export: which features it has, of which videos, labelled how."""
    stated = [name for name in FIELDS if name != "signature"]
    videos = {
        file: [record[name] for name in stated] for file, record in manifest["records"].items()
    }
    return manifest["header"]["fingerprint"], videos


class _HdfTarget(io.FileIO):
    """Keeps a failed write from HDF5, which crashes as it closes a file that it could not write."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return size

    def truncate(self, size: int | None = None) -> int:
        return 0 if self.failure else super().truncate(size)


def _write_hdf5(
    path: Path, manifest: dict[str, Any], header: Header, features: Iterator[NDArray[Any]]
) -> None:
    records, text = manifest["records"].values(), json.dumps(versioned("export", manifest))
    discard_partials(path.parent)
    with replacing(path) as partial, _HdfTarget(partial, "w+") as target:
        try:
            with h5py.File(target, "w") as file:
                shape = (len(records), header.segments, header.width)
                out = file.create_dataset("features", shape, header.dtype)
                for name, field in (("video", "name"), ("label", "label")):
                    file[name] = np.array([r[field] for r in records], h5py.string_dtype())
                file[MANIFEST] = out.attrs[MANIFEST] = text  # an attribute follows a copy
                for index, x in enumerate(features):
                    if target.failure:
                        break
                    out[index] = x
        finally:
            if target.failure:
                raise target.failure


def _write_folder(
    path: Path,
    manifest: dict[str, Any],
    old: dict[str, Any] | None,
    header: Header,
    features: Iterator[NDArray[Any]],
) -> None:
    records, ours = manifest["records"], set(old["records"]) if old else set()
    if taken := [name for name in records.keys() - ours if (path / name).exists()]:
        raise UserError(f"{path / taken[0]} exists, and tbrnet did not make it. Move it away.")
    for name in ours if old and _holdings(old) != _holdings(manifest) else ():
        (path / file_name(name.removesuffix(".npy"))).unlink(missing_ok=True)
    for folder in {path, *((path / name).parent for name in records)}:
        discard_partials(folder)
    write_manifest(path, "export", manifest)
    ends = trailers(records.values(), Origin.of(header))
    for name, x, trailer in zip(records, features, ends, strict=True):
        with replacing(path / name) as partial, partial.open("wb") as file:
            np.save(file, x)
            file.write(trailer)


def file_name(video: str) -> str:
    """A list may name videos outside its folder. Their files stay inside the export."""
    escapes = {"/": "%2F", "..": "%2E%2E"}
    return "/".join(escapes.get(part, part) for part in PurePosixPath(video).parts) + ".npy"
