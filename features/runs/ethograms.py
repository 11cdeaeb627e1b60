"""What happens when in a stretch of a recording, and how well a prediction of that agrees."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.events import BACKGROUND

OVERLAPS = (10, 25, 50)  # percent of their union, from which a predicted bout counts as found


@dataclass(frozen=True)
class Interval:
    start: float  # seconds
    end: float
    label: str
    score: float  # the label's mean probability; 1 in an annotation


@dataclass(frozen=True)
class Ethogram:
    """Bouts of one behaviour never overlap. Time without any is background."""

    video: str
    start: float
    end: float
    intervals: list[Interval]

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        intervals = [Interval(**own) for own in content["intervals"]]
        return cls(content["video"], content["start"], content["end"], intervals)

    def bouts(self) -> dict[str, NDArray[np.float64]]:
        """Return (bout, 2) starts and ends, in order, by behaviour."""
        spans: dict[str, list[tuple[float, float]]] = {}
        for interval in self.intervals:
            if interval.label != BACKGROUND:
                spans.setdefault(interval.label, []).append((interval.start, interval.end))
        return {label: np.array(sorted(own), np.float64) for label, own in spans.items()}


@dataclass
class Agreement:
    """Counts that add up over stretches, and so over folds. Scores are in percent."""

    seconds: float = 0.0
    right: float = 0.0  # seconds in which exactly the annotated behaviours are predicted
    #: Seconds, by behaviour.
    annotated: dict[str, float] = field(default_factory=dict)
    predicted: dict[str, float] = field(default_factory=dict)
    both: dict[str, float] = field(default_factory=dict)
    bouts: int = 0  # annotated and predicted ones together
    found: Counter[int] = field(default_factory=Counter)  # by overlap

    @classmethod
    def of(cls, pairs: Iterable[tuple[Ethogram, Ethogram]]) -> Self:
        """Each pair is an annotation and a prediction."""
        total = cls()
        for truth, guess in pairs:
            total._add(truth, guess)
        return total

    @classmethod
    def of_silence(cls, annotated: Iterable[Ethogram]) -> Self:
        """Score always answering background."""
        return cls.of((truth, replace(truth, intervals=[])) for truth in annotated)

    def _add(self, truth: Ethogram, guess: Ethogram) -> None:
        annotated, predicted, none = truth.bouts(), guess.bouts(), np.empty((0, 2))
        spans = [np.array([[truth.start, truth.end]]), *annotated.values(), *predicted.values()]
        edges = np.unique(np.concatenate(spans).clip(truth.start, truth.end))
        middles, lengths = (edges[:-1] + edges[1:]) / 2, np.diff(edges)
        is_right = np.ones(len(middles), bool)
        for label in annotated.keys() | predicted.keys():
            ours, theirs = annotated.get(label, none), predicted.get(label, none)
            is_true, is_said = _covers(ours, middles), _covers(theirs, middles)
            is_right &= is_true == is_said
            for sums, counted in (
                (self.annotated, is_true),
                (self.predicted, is_said),
                (self.both, is_true & is_said),
            ):
                sums[label] = sums.get(label, 0.0) + float(lengths[counted].sum())
            self.bouts += len(ours) + len(theirs)
            best = _best_overlaps(ours, theirs)
            self.found.update({least: int((best >= least / 100).sum()) for least in OVERLAPS})
        self.seconds += truth.end - truth.start
        self.right += float(lengths[is_right].sum())

    @property
    def time_right(self) -> float:
        return 100 * self.right / self.seconds if self.seconds else np.nan

    def f1(self, label: str) -> float:
        total = self.annotated.get(label, 0.0) + self.predicted.get(label, 0.0)
        return 200 * self.both[label] / total if total else np.nan

    @property
    def macro_f1(self) -> float:
        """The mean over the behaviours that are annotated. Background is none."""
        each = [self.f1(label) for label, seconds in sorted(self.annotated.items()) if seconds]
        return float(np.mean(each)) if each else np.nan

    def bout_f1(self, overlap: int) -> float:
        return 200 * self.found[overlap] / self.bouts if self.bouts else np.nan

    def scores(self) -> dict[str, float]:
        bouts = {f"bout_f1_{overlap}": self.bout_f1(overlap) for overlap in OVERLAPS}
        return {"time_right": self.time_right, "macro_f1": self.macro_f1} | bouts


def _covers(spans: NDArray[np.float64], times: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(spans.ravel(), times) % 2 == 1)


def _best_overlaps(annotated: NDArray[np.float64], predicted: NDArray[np.float64]) -> np.ndarray:
    """Give each predicted bout to the annotated one that it overlaps most, and return their best.

    An overlap is the intersection over the union. A second prediction of one bout is thus wrong.
    """
    best = np.zeros(len(annotated))
    firsts = np.searchsorted(annotated[:, 1], predicted[:, 0], side="right")
    lasts = np.searchsorted(annotated[:, 0], predicted[:, 1])
    for (start, end), first, last in zip(predicted, firsts, lasts, strict=True):
        if first < last:
            starts, ends = annotated[first:last].T
            shared = np.minimum(ends, end) - np.maximum(starts, start)
            overlaps = shared / (np.maximum(ends, end) - np.minimum(starts, start))
            nearest = first + overlaps.argmax()
            best[nearest] = max(best[nearest], overlaps.max())
    return best


def time_budget(
    ethogram: Ethogram, labels: Sequence[str]
) -> list[tuple[str, float, float, int, float]]:
    """Return for each label its seconds, their percent of all, its bouts, and their mean length."""
    lengths: dict[str, list[float]] = {label: [] for label in labels}
    for interval in ethogram.intervals:
        lengths[interval.label].append(interval.end - interval.start)
    whole = ethogram.end - ethogram.start
    return [
        (label, sum(own), 100 * sum(own) / whole, len(own), sum(own) / len(own) if own else np.nan)
        for label, own in lengths.items()
    ]
