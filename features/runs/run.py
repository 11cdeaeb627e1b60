"""Reading a run: a folder with a manifest, and a file for each row, split and seed."""

import json
import zlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tbrnet.features.protocol.groups import FILE
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.protocol.plan import Plan, Split
from tbrnet.features.runs.ethograms import Ethogram, Interval
from tbrnet.features.runtime.csv_files import read_frame
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import digest, read_manifest
from tbrnet.features.store.header import Header
from tbrnet.features.store.location import StoreLocation
from tbrnet.features.store.spec import FeatureSpec

if TYPE_CHECKING:  # slow to import
    import pandas as pd

PROBE, TEMPORAL, SELECTED, BLEND = "linear", "temporal", "selected", "+probe"
#: Every run has these rows. They are fitted exactly, so they need no recipe and no seed.
BASELINES = (TEMPORAL, PROBE)
PROBE_SETTINGS = ("retrain", "selection")
TRIALS_FOLDER = "cells"
THUMBNAILS, LEARNED, REVIEW = "thumbnails.json", "learned.json", "review.csv"
ANNOTATE_NEXT = "annotate-next.csv"
TABLES = ("results.csv", "predictions.csv")

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Source:
    """A store or an encoder that a split's scores rest on."""

    name: str
    spec: FeatureSpec
    encoder_path: str | None = None  # relative to the run
    history: list[str] = field(default_factory=list)  # what its encoder was trained on

    @classmethod
    def of(cls, header: Header, store: StoreLocation, run: Path) -> Self:
        here, path = StoreLocation(run), header.encoder_path
        return cls(
            name=here.refer_to(str(store)),
            spec=header.spec,
            encoder_path=path and here.refer_to(store.follow(path)),
            history=[training.summary() for training in header.provenance],
        )

    @property
    def encoder(self) -> str:
        """Its name, as it stands beside a score."""
        name = self.spec.encoder
        is_trained = self.spec.init or any("trained on" in past for past in self.history)
        return f"trained {name}" if is_trained else name

    def to_json(self) -> dict[str, Any]:
        content = {name: value for name, value in vars(self).items() if name != "spec"}
        return content | {"recipe": self.spec.to_json()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        rest = {name: value for name, value in content.items() if name != "recipe"}
        return cls(spec=FeatureSpec.from_json(content["recipe"]), **rest)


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
    #: Of recordings: the test stretches as they are annotated. The counts are then of recordings.
    annotated: list[Ethogram] = field(default_factory=list)

    @classmethod
    def of(
        cls, plan: Plan, split: Split, sources: list[Source], clip_seconds: float | None = None
    ) -> Self:
        def described(part: NDArray[np.intp]) -> list[object]:
            videos = [plan.videos[index] for index in part]
            described: list[object] = [(v.name, v.identity, v.label) for v in videos]
            return described + [v.name for v in videos if v.is_reinterpreted]

        names: dict[int, str] = {}
        for index in split.test:
            own = min(plan.grouping.keys[index], key=lambda key: (key.startswith(FILE), key))
            names.setdefault(plan.groups[index], own)
        parts = [described(part) for part in (split.train, split.val, split.test)]
        return cls(
            number=split.number,
            key=digest([[source.spec.to_json() for source in sources], parts]),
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
        """Name the trial. A baseline's seeds share one."""
        if self.decoder in BASELINES:
            seed = 0
        return digest([split.key, self.decoder, self.settings, seed])

    @property
    def is_blend(self) -> bool:
        """Whether it averages a decoder's logits with the probe's."""
        return bool(self.settings.get("add_probe"))

    def halves(self) -> tuple[Row, Row]:
        """Return the decoder and the probe of a blend."""
        alone = self.settings | {"add_probe": False}
        probe = {name: self.settings[name] for name in PROBE_SETTINGS}
        return (
            replace(self, name=self.name.removesuffix(BLEND), settings=alone),
            Row(name=PROBE, decoder=PROBE, settings=probe),
        )


#: The run's answer. In each split it stands for the row that the split's validation videos favour.
ANSWER = Row(name=SELECTED, decoder=SELECTED, settings={})


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One trained model's results."""

    scores: NDArray[np.float32]  # (test video, class): probabilities
    val_top1: float | None
    val_loss: float | None
    val_scores: NDArray[np.float32] | None = None  # (validation video, class); not in format 1
    attention: NDArray[np.float32] | None = None  # (test video, segment)
    #: The temporal decoder's answers for training videos, each with its group left out.
    left_out_scores: NDArray[np.float32] | None = None  # (video, class)
    left_out_videos: NDArray[np.intp] | None = None  # places in the training part, then the val
    curves: dict[str, list[float]] = field(default_factory=dict)  # a value for each epoch
    chosen: dict[str, Any] = field(default_factory=dict)  # what validation picked
    #: Of recordings, in place of `scores`: each test stretch's start, end, label and score rows.
    intervals: list[list[list[Any]]] = field(default_factory=list)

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
    rows: list[Row]  # those that have trials
    seeds: int
    notes: list[str]
    failed: dict[str, str]  # the cause, by video
    data_set: str
    versions: dict[str, str] = field(default_factory=dict)
    finished: bool = False
    selected: list[str] = field(default_factory=list)  # each split's row, once it is finished
    #: Each split's factor that calibrates its answer's logits.
    sharpness: list[float] = field(default_factory=list)
    #: Of recordings, whose classes are behaviours: the track of each. Clips have none.
    tracks: list[int] = field(default_factory=list)

    @property
    def has_decoders(self) -> bool:
        """If not, it holds the scores of an encoder's own classifiers, or of an evaluation."""
        return "selection" in self.rows[0].settings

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

    def encoders(self, row: Row, split: RunSplit) -> str:
        """Name the encoders whose features a row reads."""
        read = set(range(len(split.sources)))
        if self.has_decoders:
            read = {part[0] for part in row.settings["selection"]["parts"]}
        return " + ".join(split.sources[number].encoder for number in sorted(read))

    def trials(self) -> list[tuple[Row, RunSplit, int]]:
        return [(r, s, seed) for r in self.rows for s in self.splits for seed in range(self.seeds)]

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        for stored, split in zip(content["splits"], self.splits, strict=True):
            stored["sources"] = [source.to_json() for source in split.sources]
        return content

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.from_json(read_manifest(folder, "run"), folder / "run.json")

    @classmethod
    def from_json(cls, content: dict[str, Any], path: Path) -> Self:
        try:
            content["rows"] = [Row(**row) for row in content["rows"]]
            for split in content["splits"]:
                split["sources"] = [Source.from_json(own) for own in split["sources"]]
                split["annotated"] = [Ethogram.from_json(own) for own in split.get("annotated", ())]
            content["splits"] = [RunSplit(**split) for split in content["splits"]]
            return cls(**content)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}).") from error


def sharpened(probabilities: NDArray[np.float32], sharpness: float) -> NDArray[np.float32]:
    """Multiply the logits of (..., class) probabilities by `sharpness`."""
    powers = (probabilities / probabilities.max(axis=-1, keepdims=True)) ** np.float32(sharpness)
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def trial_path(folder: Path, key: str) -> Path:
    return folder / TRIALS_FOLDER / f"{key}.safetensors"


def checksums(arrays: Arrays, facts: str) -> dict[str, int]:
    sums = {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()}
    return sums | {"facts": zlib.crc32(facts.encode())}


def read_arrays(path: Path, prefix: str) -> tuple[Arrays, dict[str, Any]]:
    """Return a file's arrays whose names start with `prefix`, and its facts, checked."""
    try:
        with safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            arrays, metadata = {name: file.get_tensor(name) for name in names}, file.metadata()
        found = checksums(arrays, metadata["facts"])
        # Format 1 has no checksums.
        written = json.loads(metadata["checksums"]) if "checksums" in metadata else found
        if not found.items() <= written.items():
            raise ValueError("a checksum fails")
        facts = json.loads(metadata["facts"])
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is missing or damaged. Repeat the command that made the run, which mends it."
        ) from error
    return {name.removeprefix(prefix): array for name, array in arrays.items()}, facts


class Run:
    """A finished run.

    Args:
        folder: The folder that `train_decoder`, `ablate` or `train_encoder` wrote.
        manifest: For tbrnet's own use, while it writes the run.

    Example:
        >>> run = tbrnet.Run("out/run")
        >>> run.results.groupby("decoder")["top1"].mean()
    """

    def __init__(self, folder: str | Path, manifest: Manifest | None = None) -> None:
        self.folder = Path(folder)
        self.manifest = manifest or Manifest.read(self.folder)
        if not (manifest or self.manifest.finished):
            raise UserError(f"{folder} is not finished. Repeat the command that began it.")

    @property
    def failed(self) -> dict[str, str]:
        """The cause, for each video that could not be read."""
        return self.manifest.failed

    @property
    def results(self) -> pd.DataFrame:
        """`results.csv`: the scores of each row, split and seed."""
        return read_frame(self.folder / TABLES[0], ["decoder", "encoder", "model"])

    @property
    def predictions(self) -> pd.DataFrame:
        """`predictions.csv`: the answer of each row, split and seed for each test video."""
        return read_frame(self.folder / TABLES[1], ["decoder", "video", "label", "predicted"])

    @property
    def rows(self) -> list[Row]:
        """The lines of its table. The first is its answer: for an encoder, the fused classifier."""
        return [ANSWER, *self.manifest.rows] if self.manifest.has_decoders else self.manifest.rows

    def row_in(self, row: Row, split: RunSplit) -> Row:
        """Return the row with trials that `row` stands for in one split."""
        return self._selected[split.number] if row is ANSWER else row

    @cached_property
    def _selected(self) -> dict[int, Row]:
        manifest, named = self.manifest, {row.name: row for row in self.manifest.rows}
        if manifest.selected:
            pairs = zip(manifest.splits, manifest.selected, strict=True)
            return {split.number: named[name] for split, name in pairs}

        def merit(split: RunSplit, row: Row) -> tuple[float, float]:
            top1, loss = self.validation(row, [split]) or (0.0, 0.0)
            return round(top1, 6), -loss

        # Format 1 did not select. It answered with one of its decoders, never with the probe.
        decoders = [row for row in manifest.rows if row.decoder != PROBE] or manifest.rows
        return {s.number: max(decoders, key=partial(merit, s)) for s in manifest.splits}

    def sharpness(self, row: Row, split: RunSplit) -> float:
        """Return the factor on a row's logits. Only the answer is calibrated."""
        if row is not ANSWER or not self.manifest.sharpness:
            return 1.0
        numbers = [own.number for own in self.manifest.splits]
        return self.manifest.sharpness[numbers.index(split.number)]

    def trial(self, row: Row, split: RunSplit, seed: int) -> Trial:
        key = self.row_in(row, split).key(split, seed)
        arrays, facts = read_arrays(trial_path(self.folder, key), "test.")
        if (sharpness := self.sharpness(row, split)) != 1:
            arrays["scores"] = sharpened(arrays["scores"], sharpness)
        return Trial(**{**facts, **arrays})

    def ethograms(self, row: Row, split: RunSplit, seed: int) -> list[Ethogram]:
        """Return what a row predicts for each of `split.annotated`."""
        pairs = zip(split.annotated, self.trial(row, split, seed).intervals, strict=True)
        return [replace(truth, intervals=[Interval(*x) for x in own]) for truth, own in pairs]

    def weights(self, key: str) -> Arrays:
        return read_arrays(trial_path(self.folder, key), "weights.")[0]

    def validation(self, row: Row, splits: list[RunSplit]) -> tuple[float, float] | None:
        """Return a row's mean validation top-1 and loss."""
        trials = (self.trial(row, s, seed) for s in splits for seed in range(self.manifest.seeds))
        pairs = [
            (trial.val_top1, trial.val_loss or 0) for trial in trials if trial.val_top1 is not None
        ]
        means = np.asarray(pairs, np.float64).mean(axis=0) if pairs else None
        return None if means is None else (float(means[0]), float(means[1]))

    def learned(self) -> list[TrainingProvenance] | None:
        """Return what its decoders and encoders learned from. Format 1 does not say."""
        path = self.folder / LEARNED
        if not path.exists():
            return None
        try:
            return [TrainingProvenance(**training) for training in json.loads(path.read_bytes())]
        except ValueError, TypeError:
            raise UserError(f"{path} is damaged. Repeat the command that made it.") from None

    def thumbnails(self) -> dict[str, str]:
        """Return JPEGs in base 64, by video: some examples, and the most confident mistakes."""
        path = self.folder / THUMBNAILS
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except ValueError, TypeError:
            raise UserError(
                f"{path} is damaged. Repeat the command that made the run, which mends it."
            ) from None
