"""Writing a run cell by cell, so that a kill loses only the cells under way."""

import json
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import save

from tbrnet import __version__
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import locked, refuse_foreign, replacing, write_manifest, write_text
from tbrnet.features.runs.run import CELLS, THUMBNAILS, Arrays, Cell, Manifest, Run, cell_path
from tbrnet.features.runs.scores import confident_mistakes, score
from tbrnet.features.tables import write_csv

RESULTS = ("decoder", "split", "seed", "top1", "top5", "mean_class")
COUNTS = ("n_train", "n_val", "n_test", "n_failed", "val_top1")
PREDICTIONS = ("decoder", "split", "seed", "video", "label", "predicted", "probability")


def check_destination(folder: Path) -> None:
    """Refuse a place for a run that holds something else."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. A run is a folder.")
    if folder.is_dir() and not (folder / "run.json").exists():
        refuse_foreign(folder, [path.name for path in folder.iterdir()], "run")


class RunWriter:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    @classmethod
    @contextmanager
    def open(cls, folder: Path, manifest: Manifest, overwrite: bool) -> Iterator[Self]:
        """Begin, resume or extend a run. Losing a finished cell takes `overwrite`."""
        check_destination(folder)
        with locked(folder, folder):
            libraries = {name: version(name) for name in ("torch", "av", "zarr", "numpy")}
            versions = {"tbrnet": __version__, "python": platform.python_version()}
            writer = cls(folder, replace(manifest, versions=versions | libraries))
            old = Manifest.read(folder) if (folder / "run.json").exists() else None
            if old and not overwrite:
                writer._refuse_loss(old)
            if old and replace(old, versions={}, finished=False) == manifest and not writer.todo():
                writer.manifest = old
            else:
                write_manifest(folder, "run", writer.manifest.to_json())
                for name in ("results.csv", "predictions.csv", THUMBNAILS):
                    (folder / name).unlink(missing_ok=True)
            yield writer

    def _refuse_loss(self, old: Manifest) -> None:
        new = self.manifest
        wanted = {row.key(split, seed) for row, split, seed in new.cells()}
        for row, split, seed in old.cells():
            if (key := row.key(split, seed)) in wanted or not self.has(key):
                continue
            twin = next((other for other in new.rows if other.decoder == row.decoder), None)
            if split.key not in {other.key for other in new.splits}:
                what = "other features, videos, labels or splits"
            elif twin is None:
                what = f"the decoder {row.name}"
            elif seed >= new.seeds:
                what = f"{old.seeds} seeds"
            else:
                changed = [(k, v) for k, v in row.settings.items() if twin.settings.get(k) != v]
                what = ", ".join(f"{name} {value}" for name, value in changed)
            raise UserError(
                f"{self.folder} holds results for {what}, which this call would replace. "
                "Give another folder, or --overwrite."
            )

    def todo(self) -> set[str]:
        keys = {row.key(split, seed) for row, split, seed in self.manifest.cells()}
        return {key for key in keys if not self.has(key)}

    def has(self, key: str) -> bool:
        return cell_path(self.folder, key).exists()

    def put(self, key: str, cell: Cell | None, weights: Arrays) -> None:
        """Save a cell with its model. With no cell, weights that several cells share."""
        arrays = {f"weights.{name}": array for name, array in weights.items()}
        facts: dict[str, Any] = dict(vars(cell)) if cell else {}
        for name in ("scores", "attention"):
            if (array := facts.pop(name, None)) is not None:
                arrays[f"test.{name}"] = array
        arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        with replacing(cell_path(self.folder, key)) as partial:
            partial.write_bytes(save(arrays, {"facts": json.dumps(facts)}))

    def finish(
        self,
        shared: Sequence[str] = (),
        thumbnails: Callable[[list[str]], dict[str, str]] = lambda _: {},
    ) -> Run:
        """Write the tables. `shared` are the keys of the weights that belong to no one cell."""
        run, tables = Run(self.folder, self.manifest), ("results.csv", "predictions.csv")
        if self.manifest.finished and all((self.folder / name).exists() for name in tables):
            return run
        write_csv(self.folder / tables[0], RESULTS + COUNTS, _results(run))
        write_csv(self.folder / tables[1], PREDICTIONS, _predictions(run))
        mistakes = [mistake.video for mistake in confident_mistakes(run, run.best)]
        write_text(self.folder / THUMBNAILS, json.dumps(thumbnails(mistakes) if mistakes else {}))
        kept = {*shared, *(row.key(split, seed) for row, split, seed in self.manifest.cells())}
        for path in (self.folder / CELLS).glob("*.safetensors"):
            if re.fullmatch("[0-9a-f]{16}", path.stem) and path.stem not in kept:
                path.unlink()
        write_manifest(self.folder, "run", replace(self.manifest, finished=True).to_json())
        return Run(self.folder)


def _results(run: Run) -> Iterator[list[object]]:
    for row, split, seed in run.manifest.cells():
        cell = run.cell(row, split, seed)
        values = asdict(score(cell.scores, split.labels)).values() if split.videos else [None] * 3
        *shown, val = (None if x is None else round(x, 4) for x in (*values, cell.val_top1))
        counts = (split.n_train, split.n_val, len(split.videos), split.failed)
        yield [row.name, split.number, seed, *shown, *counts, val]


def _predictions(run: Run) -> Iterator[list[object]]:
    classes = run.manifest.classes
    for row, split, seed in run.manifest.cells():
        scores = run.cell(row, split, seed).scores
        for name, label, own in zip(split.videos, split.labels, scores, strict=True):
            guess = classes[own.argmax()], round(float(own.max()), 4)
            yield [row.name, split.number, seed, name, classes[label], *guess]
