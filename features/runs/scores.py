"""Scores, and intervals around them that resample whole groups.

The tests hold them equal to scikit-learn's metrics, which take longer to import than a report does.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.protocol.groups import FILE
from tbrnet.features.protocol.stretches import CUT
from tbrnet.features.runs.ethograms import Agreement
from tbrnet.features.runs.run import Row, Run

RESAMPLES = 2000
MISTAKES = EXAMPLES = 12


@dataclass(frozen=True)
class Scores:
    """In percent. `mean_class` is over the classes that have a test video."""

    top1: float
    top5: float
    mean_class: float


def score(probabilities: NDArray[np.float32], labels: list[int]) -> Scores:
    truth = np.asarray(labels)
    ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, :5] == truth[:, None]
    counts = np.bincount(truth)
    recalls = np.bincount(truth, ranked[:, 0])[counts > 0] / counts[counts > 0]
    return Scores(*(100 * float(x.mean()) for x in (ranked[:, 0], ranked.any(axis=1), recalls)))


@dataclass(frozen=True)
class Outcomes:
    """One row's test videos, over all splits."""

    videos: list[tuple[int, str]]  # split and name
    groups: list[str]
    weights: NDArray[np.float64]  # each split counts the same
    correct: NDArray[np.float64]  # the share of the seeds that got it right

    @property
    def top1(self) -> float:
        return 100 * float(np.average(self.correct, weights=self.weights))

    def interval(self, baseline: Outcomes | None = None) -> tuple[float, float] | None:
        """Return the 95% interval of top-1, or of its difference from `baseline`, in points."""
        groups = np.unique(self.groups, return_inverse=True)[1]
        count = int(groups.max()) + 1
        if count < 2:
            return None
        values = self.correct - (baseline.correct if baseline else 0)
        sums, sizes = np.bincount(groups, self.weights * values), np.bincount(groups, self.weights)
        random = np.random.default_rng(0)
        draws = (random.integers(count, size=count) for _ in range(RESAMPLES))
        low, high = np.percentile([sums[d].sum() / sizes[d].sum() for d in draws], [2.5, 97.5])
        return 100 * float(low), 100 * float(high)


def outcomes(run: Run, row: Row) -> Outcomes:
    splits, seeds = run.manifest.splits, range(run.manifest.seeds)
    correct = [
        np.mean([run.trial(row, s, seed).scores.argmax(axis=1) == s.labels for seed in seeds], 0)
        for s in splits
    ]
    return Outcomes(
        [(split.number, name) for split in splits for name in split.videos],
        [group for split in splits for group in split.groups],
        np.concatenate([np.full(len(c), 1 / len(c)) for c in correct]),
        np.concatenate(correct),
    )


def group_scores(run: Run, row: Row) -> list[tuple[str, int, float]]:
    """Return each named group's test videos and top-1, the weakest first."""
    by_group: dict[str, list[float]] = {}
    if not run.manifest.splits[0].videos:
        return []
    own = outcomes(run, row)
    for key, share in zip(own.groups, own.correct.tolist(), strict=True):
        if not key.startswith((FILE, CUT)):
            by_group.setdefault(key.partition(":")[2], []).append(share)
    scores = [(name, len(x), 100 * sum(x) / len(x)) for name, x in by_group.items()]
    return sorted(scores, key=lambda line: (line[2], line[0]))


def pooled_mean_class(run: Run, row: Row) -> float:
    """Pool the splits first: a rare class would otherwise count only in the folds that have it."""
    splits = run.manifest.splits
    labels = [label for split in splits for label in split.labels]
    by_seed = [
        score(np.concatenate([run.trial(row, s, seed).scores for s in splits]), labels).mean_class
        for seed in range(run.manifest.seeds)
    ]
    return float(np.mean(by_seed))


def commonest_class(run: Run) -> tuple[str, float, float]:
    """Return the commonest class, and the top-1 and mean class of always answering it."""
    classes, splits = run.manifest.classes, run.manifest.splits
    counts = [np.bincount(split.labels, minlength=len(classes)) for split in splits]
    shares = np.mean([own / own.sum() for own in counts], axis=0)
    return classes[shares.argmax()], 100 * float(shares.max()), 100 / int((shares > 0).sum())


@dataclass(frozen=True)
class Mistake:
    video: str
    label: str
    predicted: str
    probability: float


def examples(run: Run) -> dict[str, str]:
    """Return a test video of each of the first few classes, with its label."""
    first: dict[int, str] = {}
    for split in run.manifest.splits:
        for name, label in zip(split.videos, split.labels, strict=True):
            first.setdefault(label, name)
    return {first[label]: run.manifest.classes[label] for label in sorted(first)[:EXAMPLES]}


def confident_mistakes(run: Run, row: Row) -> list[Mistake]:
    """Return the wrong answers with the highest probability, averaged over seeds."""
    classes, found = run.manifest.classes, {}
    for split in run.manifest.splits:
        mean = np.mean([run.trial(row, split, s).scores for s in range(run.manifest.seeds)], axis=0)
        for name, label, scores in zip(split.videos, split.labels, mean, strict=True):
            if (guess := int(scores.argmax())) != label:
                found[name] = Mistake(name, classes[label], classes[guess], float(scores[guess]))
    return sorted(found.values(), key=lambda mistake: -mistake.probability)[:MISTAKES]


def shown_videos(run: Run) -> list[str]:
    """Return the videos whose pictures the report shows."""
    return [*examples(run), *(mistake.video for mistake in confident_mistakes(run, run.rows[0]))]


def agreements(run: Run, row: Row) -> list[Agreement]:
    """Of recordings: return a row's agreement with the annotations by seed, pooling splits."""
    return [
        Agreement.of(
            pair
            for split in run.manifest.splits
            for pair in zip(split.annotated, run.ethograms(row, split, seed), strict=True)
        )
        for seed in range(run.manifest.seeds)
    ]


def time_outcomes(run: Run, row: Row) -> Outcomes:
    """Of recordings: each test stretch counts by its length, with the share of it that is right."""
    stretches, groups, seconds, shares = [], [], [], []
    splits, seeds = run.manifest.splits, range(run.manifest.seeds)
    is_by_time = len({group for split in splits for group in split.groups}) == 1
    for split in splits:
        guesses = zip(*(run.ethograms(row, split, seed) for seed in seeds), strict=True)
        for truth, own in zip(split.annotated, guesses, strict=True):
            stretches.append((split.number, f"{truth.video}#{truth.start}-{truth.end}"))
            group = split.groups[split.videos.index(truth.video)]
            groups.append(str(split.number) if is_by_time else group)
            seconds.append(truth.end - truth.start)
            shares.append(Agreement.of((truth, guess) for guess in own).time_right / 100)
    return Outcomes(stretches, groups, np.array(seconds), np.array(shares))
