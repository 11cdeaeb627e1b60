"""`inspect`: what a store, an encoder or a run holds, and what made it."""

import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tbrnet.features.runs.model_folder import MODEL_MANIFEST, ModelManifest
from tbrnet.features.runs.run import TRIALS_FOLDER, Manifest, Run, read_arrays
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.store.encoder_folder import (
    ENCODER_FOLDER,
    WEIGHTS,
    EncoderManifest,
    has_whole_weights,
)
from tbrnet.features.store.location import is_store


def inspect(path: str | Path, *, verify: bool = False) -> dict[str, Any]:
    """Say what a store, an encoder, a run or a bundled model holds, and what made it.

    Args:
        path: Its folder, or a store's `s3://` address.
        verify: Read all of it. What is damaged in a store is marked, so that the next extraction
            redoes it.

    Returns:
        Facts by name, fit for JSON. `kind` says which of these it is. With `verify`,
        `damaged` lists what is not whole.

    Example:
        >>> facts = tbrnet.inspect("features.zarr", verify=True)
        >>> facts["videos"], facts["damaged"]
    """
    folder = Path(path)
    if (folder / "encoder.json").exists():
        return _encoder(folder, verify)
    if (folder / MODEL_MANIFEST).exists():
        return _model(folder, verify)
    if (folder / "run.json").exists():
        return _run(folder, verify)
    if is_store(path):
        return _store(path, verify)
    raise UserError(f"{path} is not a tbrnet store, encoder, run or model.")


def _format_in(manifest: Path) -> int:
    return int(json.loads(manifest.read_bytes())["format"])


def _store(path: str | Path, verify: bool) -> dict[str, Any]:
    from tbrnet.features.store import verify as verification  # Zarr is slow to import
    from tbrnet.features.store.generations import generations
    from tbrnet.features.store.store import Store

    damaged = {"damaged": verification.verify(path)} if verify else {}
    store = Store(path)
    location = store.location
    if verify and store.header.encoder_path == ENCODER_FOLDER:
        encoders = [f"{home}/{ENCODER_FOLDER}" for home in (location.root, *generations(location))]
        damaged["damaged"] += [
            f"{folder.removeprefix(location.root + '/')}/{WEIGHTS}"
            for folder in encoders
            if not has_whole_weights(folder)
        ]
    header, present = store.header, [video for video in store.videos if video.present]
    attributes = json.loads(location.files.cat_file(location / "zarr.json"))["attributes"]
    states = Counter(video.status for video in present)
    return {
        "kind": "store",
        "format": attributes["tbrnet"]["format"],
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
        "recipe": {name: x for name, x in header.spec.to_json().items() if name != "calibration"},
        "encoder_path": header.encoder_path and store.location.follow(header.encoder_path),
        "trained": [training.summary() for training in header.provenance],
        "fitted_on_videos": len(header.fitted_on),
        "calibrated_on_videos": len(header.calibrated_on),
        "versions": {
            name: ", ".join(dict.fromkeys(each[name] for each in store.versions if name in each))
            for name in dict.fromkeys(name for each in store.versions for name in each)
        },
        "earlier": generations(location),
    } | damaged


def _encoder(folder: Path, verify: bool) -> dict[str, Any]:
    manifest = EncoderManifest.read(folder)
    facts: dict[str, Any] = {
        "kind": "encoder",
        "format": _format_in(folder / "encoder.json"),
        "name": manifest.name,
        "weights": manifest.weights,
        "config": manifest.config,
        "sampling": manifest.sampling.to_json(),
        "training": manifest.training,
        "trained": [training.summary() for training in manifest.provenance],
    }
    if verify:
        facts["damaged"] = [] if has_whole_weights(str(folder)) else [WEIGHTS]
        if manifest.training or (folder / "run.json").exists():
            facts["damaged"] += _damage_in_run(folder)
    return facts


def _model(folder: Path, verify: bool) -> dict[str, Any]:
    manifest = ModelManifest.read(folder)
    sources = [source for split in manifest.run.splits for source in split.sources]
    facts = {
        "kind": "model",
        "format": _format_in(folder / MODEL_MANIFEST),
        "classes": manifest.run.classes,
        "selected": manifest.run.selected,
        "seeds": manifest.run.seeds,
        "encoders": list(dict.fromkeys(source.encoder for source in sources)),
        "versions": manifest.run.versions,
    }
    if verify:
        facts["damaged"] = manifest.damaged(folder)
    return facts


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
        "sources": {source.name: source.spec.to_json() for source in first.sources},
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
    readings: list[Callable[[], object]] = [run.thumbnails, run.learned]
    for row, split, seed in run.manifest.trials():
        readings += [
            partial(run.trial, row, split, seed),
            partial(run.weights, row.key(split, seed)),
        ]
    readings += [
        partial(read_arrays, path, "")
        for path in sorted(folder.glob(f"{TRIALS_FOLDER}/[!.]*.safetensors"))
    ]
    damaged = []
    for read in readings:
        try:
            read()
        except UserError as error:
            damaged.append(str(error))
    if not damaged and _format_in(folder / "run.json") > 1:  # format 1's tables have other rows
        from tbrnet.features.runs.tables import tables_of  # pandas is slow to import

        for name, text in tables_of(run).items():
            if not (folder / name).exists() or (folder / name).read_bytes() != text.encode():
                damaged.append(
                    f"{folder / name} is not as written. Repeat the command that made it."
                )
    return list(dict.fromkeys(damaged))
