"""Reading a run: a folder with a manifest, and a file for each row, split and seed."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tbrnet.features.dataset.groups import FILE
from tbrnet.features.dataset.plan import Plan, Split
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import digest, read_manifest

PROBE = "linear"
CELLS = "cells"
THUMBNAILS = "thumbnails.json"

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Source:
    """A store or an encoder that a split's scores rest on."""

    name: str
    recipe: dict[str, Any]
    encoder_path: str | None = None  # relative to the run
    history: list[str] = field(default_factory=list)  # what its encoder was trained on


@dataclass(frozen=True, kw_only=True)
class RunSplit:
    """One split. `videos`, `labels` and `groups` describe its test videos."""

    number: int
    key: str  # changes with the features, or with any video's content, label or part
    sources: list[Source]
    n_train: int
    n_val: int
    failed: int
    videos: list[str]
    labels: list[int]
    groups: list[str]
    clip_seconds: float | None  # the training videos' median length

    @classmethod
    def of(
        cls, plan: Plan, split: Split, sources: list[Source], clip_seconds: float | None = None
    ) -> Self:
        def described(part: NDArray[np.intp]) -> list[object]:
            return [(v.name, v.identity, v.label) for v in (plan.videos[i] for i in part)]

        names: dict[int, str] = {}
        for index in split.test:
            own = min(plan.keys[index], key=lambda key: (key.startswith(FILE), key))
            names.setdefault(plan.groups[index], own)
        parts = [described(part) for part in (split.train, split.val, split.test)]
        return cls(
            number=split.number,
            key=digest([[source.recipe for source in sources], parts]),
            sources=sources,
            n_train=len(split.train),
            n_val=len(split.val),
            failed=split.failed,
            videos=[plan.videos[index].name for index in split.test],
            labels=plan.labels[split.test].tolist(),
            groups=[names[group] for group in plan.groups[split.test]],
            clip_seconds=clip_seconds,
        )


@dataclass(frozen=True, kw_only=True)
class Row:
    """One line of the table: a decoder with its settings."""

    name: str
    decoder: str
    settings: dict[str, Any]

    def key(self, split: RunSplit, seed: int) -> str:
        """Name the cell. The probe draws nothing at random, so its seeds share one."""
        return digest([split.key, self.decoder, self.settings, seed * (self.decoder != PROBE)])


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One trained model's results."""

    scores: NDArray[np.float32]  # (test video, class): probabilities
    val_top1: float | None
    val_loss: float | None
    attention: NDArray[np.float32] | None = None  # (test video, segment)
    curves: dict[str, list[float]] = field(default_factory=dict)  # a value for each epoch
    chosen: dict[str, Any] = field(default_factory=dict)  # what validation picked

    @classmethod
    def after_epochs(
        cls,
        epochs: int,
        curves: dict[str, list[float]],
        scores: NDArray[np.float32],
        attention: NDArray[np.float32] | None = None,
    ) -> Self:
        """Take the validation scores from `curves`, at the epoch that was kept."""
        kept = {name: curve[epochs - 1] for name, curve in curves.items()}
        return cls(
            scores=scores,
            attention=attention,
            val_top1=kept.get("val_top1"),
            val_loss=kept.get("val_loss"),
            curves=curves,
            chosen={"epochs": epochs},
        )


@dataclass(frozen=True, kw_only=True)
class Manifest:
    classes: list[str]
    splits: list[RunSplit]
    rows: list[Row]  # the first is the one that others are compared with
    seeds: int
    notes: list[str]
    failed: dict[str, str]  # the cause, by video
    data_set: str
    versions: dict[str, str] = field(default_factory=dict)
    finished: bool = False

    @classmethod
    def of(cls, plans: list[Plan], splits: list[RunSplit], rows: list[Row], seeds: int) -> Self:
        if any(plan.classes != plans[0].classes for plan in plans):
            raise UserError("The splits' stores hold different classes. Extract each again.")
        return cls(
            classes=plans[0].classes,
            splits=splits,
            rows=rows,
            seeds=seeds,
            notes=list(dict.fromkeys(note for plan in plans for note in plan.notes)),
            failed={v.name: v.error for p in plans for v in p.videos if v.status == "failed"},
            data_set=plans[0].data_set,
        )

    def cells(self) -> list[tuple[Row, RunSplit, int]]:
        return [(r, s, seed) for r in self.rows for s in self.splits for seed in range(self.seeds)]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def read(cls, folder: Path) -> Self:
        content = read_manifest(folder, "run")
        try:
            content["rows"] = [Row(**row) for row in content["rows"]]
            content["splits"] = [
                RunSplit(**split | {"sources": [Source(**s) for s in split["sources"]]})
                for split in content["splits"]
            ]
            return cls(**content)
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / 'run.json'} is damaged ({error}).") from error


def cell_path(folder: Path, key: str) -> Path:
    return folder / CELLS / f"{key}.safetensors"


def read_arrays(path: Path, prefix: str) -> tuple[Arrays, dict[str, Any]]:
    """Return a file's arrays whose names start with `prefix`, and its facts."""
    try:
        with safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            arrays = {name.removeprefix(prefix): file.get_tensor(name) for name in names}
            return arrays, json.loads(file.metadata()["facts"])
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is missing or damaged. Remove it, and repeat the command that made the run."
        ) from error


class Run:
    """A finished run."""

    def __init__(self, folder: str | Path, manifest: Manifest | None = None) -> None:
        self.folder = Path(folder)
        self.manifest = manifest or Manifest.read(self.folder)
        if not (manifest or self.manifest.finished):
            raise UserError(f"{folder} is not finished. Repeat the command that began it.")

    @property
    def failed(self) -> dict[str, str]:
        """The cause, for each video that could not be read."""
        return self.manifest.failed

    def cell(self, row: Row, split: RunSplit, seed: int) -> Cell:
        arrays, facts = read_arrays(cell_path(self.folder, row.key(split, seed)), "test.")
        return Cell(scores=arrays["scores"], attention=arrays.get("attention"), **facts)

    def weights(self, key: str) -> Arrays:
        return read_arrays(cell_path(self.folder, key), "weights.")[0]

    def validation(self, row: Row) -> tuple[float, float] | None:
        """Return a row's mean validation top-1 and loss."""
        cells = [self.cell(*cell) for cell in self.manifest.cells() if cell[0] is row]
        pairs = [(cell.val_top1, cell.val_loss) for cell in cells if cell.val_top1 is not None]
        means = np.asarray(pairs, np.float64).mean(axis=0) if pairs else None
        return None if means is None else (float(means[0]), float(means[1]))

    @cached_property
    def best(self) -> Row:
        """The decoder with the best validation top-1, then loss. The probe only if it is alone."""

        def merit(row: Row) -> tuple[bool, float, float]:
            top1, loss = self.validation(row) or (0.0, 0.0)
            return row.decoder != PROBE, round(top1, 6), -loss

        return max(self.manifest.rows, key=merit)

    def thumbnails(self) -> dict[str, str]:
        """Return JPEGs in base 64, by video, of the best row's most confident mistakes."""
        path = self.folder / THUMBNAILS
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
