"""`inspect`: what a store, an encoder or a run holds, and what made it."""

from collections import Counter
from pathlib import Path
from typing import Any

from tbrnet.features.dataset.identity import file_hash
from tbrnet.features.dataset.leaks import Exposure
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import FORMATS, read_manifest
from tbrnet.features.runs.run import Manifest, Run


def inspect(path: str | Path, *, verify: bool = False) -> dict[str, Any]:
    """Describe `path`. With `verify`, read all of it, and list what is `damaged`.

    A store's damaged videos are marked as missing, so that the next extraction redoes them.
    """
    folder = Path(path)
    if (folder / "encoder.json").exists():
        return _encoder(folder, verify)
    if (folder / "run.json").exists():
        return _run(folder, verify)
    if "://" in str(path) or (folder / "zarr.json").exists():
        return _store(path, verify)
    raise UserError(f"{path} is not a tbrnet store, encoder or run.")


def _store(path: str | Path, verify: bool) -> dict[str, Any]:
    from tbrnet.features.store import verify as verification  # Zarr is slow to import
    from tbrnet.features.store.store import Store

    damaged = {"damaged": verification.verify(path)} if verify else {}
    store = Store(path)
    header, present = store.header, [video for video in store.videos if video.present]
    states = Counter(video.status for video in present)
    return {
        "kind": "store",
        "format": FORMATS["store"],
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
    } | damaged


def _encoder(folder: Path, verify: bool) -> dict[str, Any]:
    manifest = read_manifest(folder, "encoder")
    shown = ("name", "weights", "config", "sampling", "training")
    facts = {"kind": "encoder", "format": FORMATS["encoder"]} | {k: manifest[k] for k in shown}
    facts["trained"] = [Exposure(**exposure).summary() for exposure in manifest["exposures"]]
    if verify:
        weights = folder / "weights.safetensors"
        is_whole = weights.exists() and file_hash(weights) == manifest["file_hash"]
        facts["damaged"] = [] if is_whole else [weights.name]
    return facts


def _run(folder: Path, verify: bool) -> dict[str, Any]:
    manifest = Manifest.read(folder)
    first = manifest.splits[0]
    facts = {
        "kind": "run",
        "format": FORMATS["run"],
        "finished": manifest.finished,
        "classes": manifest.classes,
        "seeds": manifest.seeds,
        "splits": {
            str(s.number): {"n_train": s.n_train, "n_val": s.n_val, "n_test": len(s.videos)}
            for s in manifest.splits
        },
        "decoders": {row.name: row.settings for row in manifest.rows},
        "sources": {source.name: source.recipe for source in first.sources},
        "notes": manifest.notes,
        "failed": manifest.failed,
        "versions": manifest.versions,
    }
    if verify:
        run, damaged = Run(folder), []
        for row, split, seed in manifest.cells():
            try:
                run.cell(row, split, seed)
                run.weights(row.key(split, seed))
            except UserError as error:
                damaged.append(str(error))
        facts["damaged"] = damaged
    return facts
