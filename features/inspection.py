"""`inspect`: what a store, an encoder or a run holds, and what made it."""

import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from tbrnet.features.dataset.identity import stream_hash
from tbrnet.features.dataset.leaks import Exposure
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import read_manifest
from tbrnet.features.runs.run import CELLS, Manifest, Run, read_arrays
from tbrnet.features.runs.writer import tables_of

WEIGHTS = "weights.safetensors"


def inspect(path: str | Path, *, verify: bool = False) -> dict[str, Any]:
    """Describe `path`. With `verify`, read all of it, and list what is `damaged`.

    What is damaged in a store is marked, so that the next extraction redoes it.
    """
    folder = Path(path)
    if (folder / "encoder.json").exists():
        return _encoder(folder, verify)
    if (folder / "run.json").exists():
        return _run(folder, verify)
    if "://" in str(path) or (folder / "zarr.json").exists():
        return _store(path, verify)
    raise UserError(f"{path} is not a tbrnet store, encoder or run.")


def _format_in(manifest: Path) -> int:
    return int(json.loads(manifest.read_bytes())["format"])


def _store(path: str | Path, verify: bool) -> dict[str, Any]:
    from tbrnet.features.store import verify as verification  # Zarr is slow to import
    from tbrnet.features.store.generations import generations
    from tbrnet.features.store.store import Store
    from tbrnet.features.store.writer import ENCODER_FOLDER

    damaged = {"damaged": verification.verify(path)} if verify else {}
    store = Store(path)
    place = store.place
    if verify and store.header.encoder_path == ENCODER_FOLDER:
        encoders = [f"{home}/{ENCODER_FOLDER}" for home in (place.root, *generations(place))]
        damaged["damaged"] += [
            f"{folder.removeprefix(place.root + '/')}/{WEIGHTS}"
            for folder in encoders
            if not _has_whole_weights(place.files, folder)
        ]
    header, present = store.header, [video for video in store.videos if video.present]
    states = Counter(video.status for video in present)
    return {
        "kind": "store",
        "format": json.loads(place.files.cat_file(place / "zarr.json"))["attributes"]["tbrnet"][
            "format"
        ],
        "fingerprint": header.fingerprint,
        "videos": len(present),
        "done": states["done"],
        "missing": states["missing"],
        "absent": len(store.videos) - len(present),
        "failed": {video.name: video.error for video in present if video.status == "failed"},
        "classes": dict(sorted(Counter(video.label for video in present if video.label).items())),
        "segments": header.segments,
        "width": header.width,
        "dtype": header.dtype,
        "layers": dict(header.feature + header.extra),
        "recipe": {name: x for name, x in header.recipe.items() if name != "calibration"},
        "encoder_path": header.encoder_path and store.place.follow(header.encoder_path),
        "trained": [exposure.summary() for exposure in header.exposures],
        "fitted_on_videos": len(header.fitted_on),
        "calibrated_on_videos": len(header.calibrated_on),
        "versions": {
            name: ", ".join(dict.fromkeys(each[name] for each in store.versions if name in each))
            for name in dict.fromkeys(name for each in store.versions for name in each)
        },
        "earlier": generations(place),
    } | damaged


def _encoder(folder: Path, verify: bool) -> dict[str, Any]:
    manifest = read_manifest(folder, "encoder")
    shown = ("name", "weights", "config", "sampling", "training")
    facts: dict[str, Any] = {"kind": "encoder", "format": _format_in(folder / "encoder.json")} | {
        k: manifest[k] for k in shown
    }
    facts["trained"] = [Exposure(**exposure).summary() for exposure in manifest["exposures"]]
    if verify:
        is_whole = _has_whole_weights(LocalFileSystem(), str(folder))
        facts["damaged"] = [] if is_whole else [WEIGHTS]
        if manifest["training"] or (folder / "run.json").exists():
            facts["damaged"] += _damage_in_run(folder)
    return facts


def _has_whole_weights(files: Any, folder: str) -> bool:
    try:
        expected = json.loads(files.cat_file(f"{folder}/encoder.json"))["file_hash"]
        with files.open(f"{folder}/{WEIGHTS}", "rb") as file:
            return bool(stream_hash(file) == expected)
    except FileNotFoundError, ValueError, KeyError:
        return False


def _run(folder: Path, verify: bool) -> dict[str, Any]:
    manifest = Manifest.read(folder)
    first = manifest.splits[0]
    facts = {
        "kind": "run",
        "format": _format_in(folder / "run.json"),
        "finished": manifest.finished,
        "classes": manifest.classes,
        "seeds": manifest.seeds,
        "splits": {
            str(s.number): {"n_train": s.n_train, "n_val": s.n_val, "n_test": len(s.videos)}
            for s in manifest.splits
        },
        "decoders": {row.name: row.settings for row in manifest.rows},
        "selected": manifest.selected,
        "sources": {source.name: source.recipe for source in first.sources},
        "notes": manifest.notes,
        "failed": manifest.failed,
        "versions": manifest.versions,
    }
    if verify:
        facts["damaged"] = _damage_in_run(folder)
    return facts


def _damage_in_run(folder: Path) -> list[str]:
    try:
        run = Run(folder)
    except UserError as error:
        return [str(error)]
    readings: list[Callable[[], object]] = [run.thumbnails]
    for row, split, seed in run.manifest.cells():
        readings += [
            partial(run.cell, row, split, seed),
            partial(run.weights, row.key(split, seed)),
        ]
    readings += [
        partial(read_arrays, path, "") for path in sorted(folder.glob(f"{CELLS}/[!.]*.safetensors"))
    ]
    damaged = []
    for read in readings:
        try:
            read()
        except UserError as error:
            damaged.append(str(error))
    if not damaged and _format_in(folder / "run.json") > 1:  # format 1's tables have other rows
        for name, text in tables_of(run).items():
            if not (folder / name).exists() or (folder / name).read_bytes() != text.encode():
                damaged.append(
                    f"{folder / name} is not as written. Repeat the command that made it."
                )
    return list(dict.fromkeys(damaged))
