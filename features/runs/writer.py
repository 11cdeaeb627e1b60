"""Writing a run cell by cell, so that a kill loses only the cells under way."""

import itertools
import json
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import save

from tbrnet import __version__
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import (
    MARK,
    locked,
    refuse_foreign,
    replacing,
    write_manifest,
    write_text,
)
from tbrnet.features.progress import log
from tbrnet.features.runs.run import (
    CELLS,
    THUMBNAILS,
    Arrays,
    Cell,
    Manifest,
    Row,
    Run,
    RunSplit,
    cell_path,
    checksums,
    read_arrays,
)
from tbrnet.features.runs.scores import confident_mistakes, examples, score
from tbrnet.features.tables import csv_text

RESULTS = ("decoder", "split", "seed", "top1", "top5", "mean_class")
COUNTS = ("n_train", "n_val", "n_test", "n_failed", "val_top1", "encoder", "model")
PREDICTIONS = ("decoder", "split", "seed", "video", "label", "predicted", "probability")
TABLES = ("results.csv", "predictions.csv")
REPORTS = ("report.html", "report-table.md", "report-table.tex")


def check_destination(folder: Path) -> None:
    """Refuse a place for a run that holds something else."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. A run is a folder.")
    if folder.is_dir() and not (folder / "run.json").exists():
        refuse_foreign(folder, [path.name for path in folder.iterdir()], "run")


class RunWriter:
    def __init__(self, folder: Path, manifest: Manifest, overwrite: bool) -> None:
        self.folder, self.manifest, self.overwrite = folder, manifest, overwrite
        self.whole: set[str] = set()  # the cells that are known to be undamaged

    @classmethod
    @contextmanager
    def open(cls, folder: Path, manifest: Manifest, overwrite: bool) -> Iterator[Self]:
        """Begin, resume or extend a run. Losing a finished cell takes `overwrite`."""
        check_destination(folder)
        with locked(folder, folder):
            libraries = {name: version(name) for name in ("torch", "av", "zarr", "numpy")}
            versions = {"tbrnet": __version__, "python": platform.python_version()}
            writer = cls(folder, replace(manifest, versions=versions | libraries), overwrite)
            old = None
            if (folder / "run.json").exists():
                with suppress(UserError) if overwrite else nullcontext():
                    old = Manifest.read(folder)
            if old and not overwrite:
                writer._refuse_loss(old)
            if old and replace(old, versions={}, finished=False, selected=[]) == manifest:
                writer.manifest = old
            else:
                writer._reopen()
            yield writer

    def _reopen(self) -> None:
        """Before any result changes, take away all that shows the old ones."""
        self.manifest = replace(self.manifest, finished=False, selected=[])
        write_manifest(self.folder, "run", self.manifest.to_json())
        for name in (*TABLES, THUMBNAILS):
            (self.folder / name).unlink(missing_ok=True)
        for home in (self.folder, self.folder.resolve().parent):  # `run` reports beside the run
            if _reports_on(home / REPORTS[0], self.folder.resolve().name, home == self.folder):
                for name in REPORTS:
                    if _is_marked(home / name):
                        (home / name).unlink()
                log.info(f"Removed {home / REPORTS[0]}, which showed the earlier scores.")

    def _refuse_loss(self, old: Manifest) -> None:
        new = self.manifest
        wanted = {_apart_from_code(row).key(split, seed) for row, split, seed in new.cells()}
        for row, split, seed in old.cells():
            is_wanted = _apart_from_code(row).key(split, seed) in wanted
            if is_wanted or not self.has(row.key(split, seed)):
                continue
            twins = [other for other in new.rows if other.decoder == row.decoder]
            twin = max(twins, key=lambda other: other.is_blend == row.is_blend, default=None)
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
        if key not in self.whole:
            with suppress(UserError):
                read_arrays(cell_path(self.folder, key), "")
                self.whole.add(key)
        return key in self.whole

    def put(self, key: str, cell: Cell | None, weights: Arrays) -> None:
        """Save a cell with its model. With no cell, weights that several cells share."""
        if self.manifest.finished:
            self._reopen()
        arrays = {f"weights.{name}": array for name, array in weights.items()}
        facts: dict[str, Any] = dict(vars(cell)) if cell else {}
        for name in ("scores", "val_scores", "attention"):
            if (array := facts.pop(name, None)) is not None:
                arrays[f"test.{name}"] = array
        arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        metadata = {"facts": json.dumps(facts)}
        metadata["checksums"] = json.dumps(checksums(arrays, metadata["facts"]))
        with replacing(cell_path(self.folder, key)) as partial:
            partial.write_bytes(save(arrays, metadata))
        self.whole.add(key)

    def finish(
        self,
        shared: Sequence[str] = (),
        thumbnails: Callable[[list[str]], dict[str, str]] = lambda _: {},
    ) -> Run:
        """Select, and write the tables. `shared` are the keys of weights that several rows use."""
        manifest = self.manifest
        if not (manifest.selected or manifest.is_encoder):
            choose = Run(self.folder, manifest).favourite
            selected = [choose(split, manifest.rows).name for split in manifest.splits]
            manifest = replace(manifest, selected=selected)
        run = Run(self.folder, replace(manifest, finished=True))
        shown = [*examples(run), *(m.video for m in confident_mistakes(run, run.rows[0]))]
        for name, text in tables_of(run).items():
            write_text(self.folder / name, text)
        write_text(self.folder / THUMBNAILS, json.dumps(thumbnails(shown) if shown else {}))
        kept = {*shared, *(row.key(split, seed) for row, split, seed in manifest.cells())}
        for path in (self.folder / CELLS).glob("*.safetensors") if self.overwrite else ():
            if re.fullmatch("[0-9a-f]{16}", path.stem) and path.stem not in kept:
                path.unlink()
        write_manifest(self.folder, "run", run.manifest.to_json())
        return Run(self.folder)


def _apart_from_code(row: Row) -> Row:
    """An edited module is trained anew. The old one's cells stay, for when the edit is undone."""
    return replace(row, settings=row.settings | {"code": None})


def _is_marked(path: Path) -> bool:
    return path.is_file() and MARK.encode() in path.read_bytes()[:512]


def _reports_on(page: Path, run: str, is_inside: bool) -> bool:
    title = f"<title>tbrnet: {run}</title>".encode()
    return _is_marked(page) and (is_inside or title in page.read_bytes()[:1024])


def tables_of(run: Run) -> dict[str, str]:
    """Return the text of each of a run's tables, by its file's name."""
    texts = csv_text(RESULTS + COUNTS, _results(run)), csv_text(PREDICTIONS, _predictions(run))
    return dict(zip(TABLES, texts, strict=True))


def _lines(run: Run) -> Iterator[tuple[Row, RunSplit, int, Cell]]:
    for row, split in itertools.product(run.rows, run.manifest.splits):
        for seed in range(run.manifest.seeds):
            yield row, split, seed, run.cell(row, split, seed)


def _results(run: Run) -> Iterator[list[object]]:
    for row, split, seed, cell in _lines(run):
        values = asdict(score(cell.scores, split.labels)).values() if split.videos else [None] * 3
        *shown, val = (None if x is None else round(x, 4) for x in (*values, cell.val_top1))
        counts = (split.n_train, split.n_val, len(split.videos), split.failed)
        model = run.row_in(row, split)
        made_by = run.manifest.encoders(model, split), model.name
        yield [row.name, split.number, seed, *shown, *counts, val, *made_by]


def _predictions(run: Run) -> Iterator[list[object]]:
    classes = run.manifest.classes
    for row, split, seed, cell in _lines(run):
        for name, label, own in zip(split.videos, split.labels, cell.scores, strict=True):
            guess = classes[own.argmax()], round(float(own.max()), 4)
            yield [row.name, split.number, seed, name, classes[label], *guess]
