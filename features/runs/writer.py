"""Writing a run trial by trial, so that a kill loses only the trials under way."""

import json
import platform
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import save

from tbrnet import __version__
from tbrnet.features.runs.experiment_file import EXPERIMENT
from tbrnet.features.runs.run import (
    ANNOTATE_NEXT,
    LEARNED,
    REVIEW,
    TABLES,
    THUMBNAILS,
    TRIALS_FOLDER,
    Arrays,
    Manifest,
    Row,
    Run,
    Trial,
    checksums,
    read_arrays,
    trial_path,
)
from tbrnet.features.runs.tables import tables_of
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import (
    MARK,
    locked,
    refuse_foreign,
    replacing,
    write_manifest,
    write_text,
)
from tbrnet.features.runtime.progress import log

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
        self.whole: set[str] = set()  # the trials that are known to be undamaged

    @classmethod
    @contextmanager
    def open(cls, folder: Path, manifest: Manifest, overwrite: bool) -> Iterator[Self]:
        """Begin, resume or extend a run. Losing a finished trial takes `overwrite`."""
        check_destination(folder)
        with locked(folder, folder):
            libraries = {name: version(name) for name in ("torch", "av", "zarr", "numpy")}
            versions = {"tbrnet": __version__, "python": platform.python_version()}
            writer = cls(folder, replace(manifest, versions=versions | libraries), overwrite)
            old = None
            if (folder / "run.json").exists():
                try:
                    old = Manifest.read(folder)
                except UserError:
                    if not overwrite:
                        raise
            if old and not overwrite:
                writer._refuse_loss(old)
            if old and _as_begun(replace(old, versions={})) == manifest:
                writer.manifest = old
            else:
                writer._reopen()
            yield writer

    def _reopen(self) -> None:
        """Before any result changes, take away all that shows the old ones."""
        self.manifest = _as_begun(self.manifest)
        write_manifest(self.folder, "run", self.manifest.to_json())
        for name in (*TABLES, THUMBNAILS, LEARNED, REVIEW, ANNOTATE_NEXT, EXPERIMENT):
            (self.folder / name).unlink(missing_ok=True)
        for home in (self.folder, self.folder.resolve().parent):  # `run` reports beside the run
            if _reports_on(home / REPORTS[0], self.folder.resolve().name, home == self.folder):
                for name in REPORTS:
                    if _is_marked(home / name):
                        (home / name).unlink()
                log.info(f"Removed {home / REPORTS[0]}, which showed the earlier scores.")

    def _refuse_loss(self, old: Manifest) -> None:
        new = self.manifest
        wanted = {_apart_from_code(row).key(split, seed) for row, split, seed in new.trials()}
        for row, split, seed in old.trials():
            is_wanted = _apart_from_code(row).key(split, seed) in wanted
            if is_wanted or not self.has(row.key(split, seed)):
                continue
            twins = [other for other in new.rows if other.decoder == row.decoder]
            twin = max(twins, key=lambda other: other.is_blend == row.is_blend, default=None)
            if split.key not in {other.key for other in new.splits}:
                what = "other features, videos, labels or splits"
                if new.tracks:
                    what = "other features, recordings, annotations or splits"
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
        keys = {row.key(split, seed) for row, split, seed in self.manifest.trials()}
        return {key for key in keys if not self.has(key)}

    def has(self, key: str) -> bool:
        if key not in self.whole:
            with suppress(UserError):
                read_arrays(trial_path(self.folder, key), "")
                self.whole.add(key)
        return key in self.whole

    def put(self, key: str, trial: Trial | None, weights: Arrays) -> None:
        """Save a trial with its model. With no trial, weights that several trials share."""
        if self.manifest.finished:
            self._reopen()
        arrays = {f"weights.{name}": array for name, array in weights.items()}
        facts: dict[str, Any] = dict(vars(trial)) if trial else {}
        for name in ("scores", "val_scores", "attention", "left_out_scores", "left_out_videos"):
            if (array := facts.pop(name, None)) is not None:
                arrays[f"test.{name}"] = array
        arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        metadata = {"facts": json.dumps(facts)}
        metadata["checksums"] = json.dumps(checksums(arrays, metadata["facts"]))
        with replacing(trial_path(self.folder, key)) as partial:
            partial.write_bytes(save(arrays, metadata))
        self.whole.add(key)

    def select(self, answers: Sequence[tuple[Row, float]]) -> None:
        """Settle each split's answer, with the factor that calibrates its logits."""
        selected, sharpness = [row.name for row, _ in answers], [x for _, x in answers]
        self.manifest = replace(self.manifest, selected=selected, sharpness=sharpness)

    def written(self) -> Run:
        """Return the run as far as it is written."""
        return Run(self.folder, self.manifest)

    def finish(self, shared: Collection[str] = (), files: Mapping[str, str] = {}) -> Run:
        """Write the tables, and `files` by name. `shared` are keys of weights that rows share."""
        run = Run(self.folder, replace(self.manifest, finished=True))
        for name, text in ({THUMBNAILS: "{}"} | dict(files) | tables_of(run)).items():
            write_text(self.folder / name, text)
        if self.overwrite:
            kept = {*shared, *(row.key(split, seed) for row, split, seed in run.manifest.trials())}
            for path in (self.folder / TRIALS_FOLDER).glob("*.safetensors"):
                if re.fullmatch("[0-9a-f]{16}", path.stem) and path.stem not in kept:
                    path.unlink()
        write_manifest(self.folder, "run", run.manifest.to_json())
        return Run(self.folder)


def _as_begun(manifest: Manifest) -> Manifest:
    return replace(manifest, finished=False, selected=[], sharpness=[])


def _apart_from_code(row: Row) -> Row:
    """An edited module is trained anew. The old one's trials stay, for when the edit is undone."""
    return replace(row, settings=row.settings | {"code": None})


def _is_marked(path: Path) -> bool:
    return path.is_file() and MARK.encode() in path.read_bytes()[:512]


def _reports_on(page: Path, run: str, is_inside: bool) -> bool:
    title = f"<title>tbrnet: {run}</title>".encode()
    return _is_marked(page) and (is_inside or title in page.read_bytes()[:1024])
