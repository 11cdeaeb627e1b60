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

from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.runtime.files import (
    check_format,
    discard_partials,
    local_path,
    read_manifest,
    refuse_foreign,
    replacing,
    versioned,
    write_manifest,
)
from tbrnet.features.runtime.progress import log, progress
from tbrnet.features.store.export_records import ExportManifest, Origin, record_of, trailers
from tbrnet.features.store.store import Store

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
FILE_SUFFIX = re.compile(r"\.(?!v\d)[a-z][a-z0-9]*")  # not the end of features.v2 or lr0.5
HDF5_MANIFEST = "tbrnet"  # the HDF5 data set that says what made the features


def manifest_in(path: Path) -> ExportManifest | None:
    """Return what an export of ours says of itself, or None for anyone else's files."""
    if path.is_dir():
        if not (path / "export.json").exists():
            return None
        return ExportManifest.from_json(read_manifest(path, "export"))
    if not h5py.is_hdf5(path):
        return None
    with h5py.File(path) as file:
        own = {name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)}
        if HDF5_MANIFEST in own:
            text = file[HDF5_MANIFEST][()]
        else:
            text = file["features"].attrs.get(HDF5_MANIFEST) if "features" in own else None
    if text is None:
        return None
    return ExportManifest.from_json(check_format(json.loads(text), "export", path))


def export_features(store: str | Path, path: str | Path, *, overwrite: bool = False) -> int:
    """Write a store's features, with the leak guard's records, for other tools.

    Args:
        store: The store's folder, or its `s3://` address.
        path: One that ends in .h5 or .hdf5 becomes an HDF5 file. One with no suffix becomes a
            folder with a `.npy` file for each video.
        overwrite: Replace an earlier export of other features or videos.

    Returns:
        The number of videos written: those that are present and have features.

    Example:
        >>> tbrnet.export_features("features.zarr", "features.h5")
    """
    _refuse_other_suffix(path)
    source, path = Store(store), local_path(path)
    rows = np.flatnonzero([video.present and video.status == "done" for video in source.videos])
    if left := len(source.rows()) - len(rows):
        log.warning(f"{left:,} videos have no features, and are left out.")
    manifest = ExportManifest(source.header, _records(source, rows))

    is_hdf5 = path.suffix.lower() in HDF5_SUFFIXES
    old = manifest_in(path) if path.exists() else None
    if old is None and path.exists():
        if is_hdf5 or not path.is_dir():
            raise UserError(f"{path} exists, and tbrnet did not make it. Choose another name.")
        refuse_foreign(path, [entry.name for entry in path.iterdir()], "export")
    if old and not old.holds_same_as(manifest) and not overwrite:
        raise UserError(f"{path} holds another export. Choose another name, or give --overwrite.")

    blocks = (source.read("features", block) for block in source.blocks("features", rows))
    features = progress((x for block in blocks for x in block), "Exporting", len(rows))
    try:
        if is_hdf5:
            _write_hdf5(path, manifest, features)
        else:
            _write_folder(path, manifest, old, features)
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
    signatures = {}
    if source.has_perceptual_signatures:
        values, is_intact = source.salvage("look", rows)
        signatures = dict(zip(rows[is_intact], values[is_intact], strict=True))
    videos = source.videos
    return {
        file_name(videos[row].name): record_of(videos[row], signatures.get(row)) for row in rows
    }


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


def _write_hdf5(path: Path, manifest: ExportManifest, features: Iterator[NDArray[Any]]) -> None:
    header, records = manifest.header, manifest.records.values()
    text = json.dumps(versioned("export", manifest.to_json()))
    discard_partials(path.parent)
    with replacing(path) as partial, _HdfTarget(partial, "w+") as target:
        try:
            with h5py.File(target, "w") as file:
                shape = (len(records), header.segments, header.width)
                out = file.create_dataset("features", shape, header.dtype)
                for name, field in (("video", "name"), ("label", "label")):
                    file[name] = np.array([r[field] for r in records], h5py.string_dtype())
                file[HDF5_MANIFEST] = out.attrs[HDF5_MANIFEST] = text  # an attribute follows a copy
                for index, x in enumerate(features):
                    if target.failure:
                        break
                    out[index] = x
        finally:
            if target.failure:
                raise target.failure


def _write_folder(
    path: Path,
    manifest: ExportManifest,
    old: ExportManifest | None,
    features: Iterator[NDArray[Any]],
) -> None:
    records, ours = manifest.records, set(old.records if old else ())
    if taken := [name for name in records.keys() - ours if (path / name).exists()]:
        raise UserError(f"{path / taken[0]} exists, and tbrnet did not make it. Move it away.")
    if old and not old.holds_same_as(manifest):
        for name in ours:
            (path / file_name(name.removesuffix(".npy"))).unlink(missing_ok=True)
    for folder in {path, *((path / name).parent for name in records)}:
        discard_partials(folder)
    write_manifest(path, "export", manifest.to_json())
    ends = trailers(records.values(), Origin.of(manifest.header))
    for name, x, trailer in zip(records, features, ends, strict=True):
        with replacing(path / name) as partial, partial.open("wb") as file:
            np.save(file, x)
            file.write(trailer)


def file_name(video: str) -> str:
    """A list may name videos outside its folder. Their files stay inside the export."""
    escapes = {"/": "%2F", "..": "%2E%2E"}
    return "/".join(escapes.get(part, part) for part in PurePosixPath(video).parts) + ".npy"
