"""Twins: clips so like one classmate that they are probably takes of one person or one recording.

In few dimensions every point has a neighbour that is much nearer than the rest. So twins count
only where there are clearly more of them than in made-up data of the same shape.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.protocol.folds import Indices

Mask = NDArray[np.bool_]
Matrix = NDArray[np.float32]

MOST_COLUMNS = 1024
#: A twin is nearer than this share of the distance to the eighth nearest classmate. Honest sets
#: have some, so it takes many to count.
LIKE, LIKE_RANK, LIKE_EXCESS = 0.7, 8, 0.4
#: Or it is nearer than this share of the median distance to classmates, which few honest clips are.
SAME, SAME_EXCESS = 0.4, 0.1
CROWDED = 0.3  # the share of clips with a twin by chance, above which both kinds must be many
STANDARD_ERRORS = 4.0
MADE_UP_CLIPS = 3000  # over all repeats: enough to know the rate by chance within two points

ALIKE_CORRELATION = 0.95
ALIKE_SHARE = 0.1
ALIKE_BLOCK = 100


@dataclass(frozen=True)
class Neighbours:
    """Distances between clips in one description of them, such as their features."""

    points: Matrix  # (clip, column), standardised
    labels: Indices

    @classmethod
    def of(cls, values: NDArray[np.floating], labels: Indices) -> Neighbours:
        rooted = np.sqrt(values) if values.min() >= 0 else values  # so that no loud unit decides
        deviation = rooted.std(axis=0)
        floor = 0.1 * np.median(deviation[deviation > 0]) if deviation.any() else 1.0
        points = ((rooted - rooted.mean(axis=0)) / np.maximum(deviation, floor)).astype(np.float32)
        if (width := points.shape[1]) > MOST_COLUMNS:  # sums with random signs keep the distances
            points *= np.random.default_rng(0).choice(np.float32([-1, 1]), width)
            points = np.pad(points, [(0, 0), (0, -width % MOST_COLUMNS)])
            points = points.reshape(len(points), -1, MOST_COLUMNS).sum(axis=1)
        return cls(points, labels)

    @cached_property
    def distances(self) -> Matrix:
        return _distances(self.points)

    def nearest(self, among: Mask) -> Indices:
        """Return each clip's nearest among those that its row of `among` marks."""
        return np.asarray(np.where(among, self.distances, np.inf).argmin(axis=1))

    def twins(self, among: Mask) -> list[tuple[int, int]]:
        """Return clips with their twins `among` others, if there are more than chance explains."""
        probes = int(among.any(axis=1).sum())
        found = _twins(self.distances, self.labels, among)
        least = np.array([LIKE_EXCESS, SAME_EXCESS])
        shares = found.sum(axis=1) / max(1, probes)
        if not (shares > least).any():
            return []
        chance = self._chance(among) / probes
        if chance[0] > CROWDED:  # in so few dimensions, a class's skew alone brings clips together
            least[1] = LIKE_EXCESS
        error = np.sqrt(2 * (chance * (1 - chance) + 1 / probes) / probes)  # twins come in pairs
        is_excessive = shares - chance > np.maximum(least, STANDARD_ERRORS * error)
        nearest = self.nearest(among & (self.labels[:, None] == self.labels))
        return [(int(i), int(nearest[i])) for i in np.flatnonzero(found[is_excessive].any(axis=0))]

    def _chance(self, among: Mask) -> NDArray[np.float64]:
        """Count twins with the labels shuffled, and with each class made a Gaussian cloud."""
        from scipy.fft import dct  # slow to import, and honest data seldom gets here

        random, count = np.random.default_rng(0), len(self.labels)
        centres = np.empty_like(self.points)
        for label in np.unique(self.labels):
            centres[self.labels == label] = self.points[self.labels == label].mean(axis=0)
        counts = []
        for _ in range(MADE_UP_CLIPS // count + 1):
            signs = random.choice(np.float32([-1, 1]), (count, 1))
            # Turning the clips into each other keeps their covariance, and nothing else.
            cloud = dct(signs * random.permutation(self.points - centres), axis=0, norm="ortho")
            shuffled = _twins(self.distances, random.permutation(self.labels), among)
            counts.append([shuffled, _twins(_distances(centres + cloud), self.labels, among)])
        return np.asarray(np.sum(counts, axis=3).mean(axis=0).max(axis=0))


def _distances(points: Matrix) -> Matrix:
    """Compare directions: a clip with little in it would otherwise be near all others."""
    unit = points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
    return np.asarray(np.sqrt(np.maximum(2 - 2 * unit @ unit.T, 1e-5)), np.float32)


def _twins(distances: Matrix, labels: Indices, among: Mask) -> Mask:
    """Return (2, clip): whether a clip has a twin in each of the two senses."""
    found = np.zeros((2, len(labels)), np.bool_)
    reachable = np.where(among, distances, np.inf)
    for label in np.unique(labels):
        is_member = labels == label
        rows = reachable[is_member]
        ranked = np.sort(rows[:, is_member], axis=1)
        middle = np.maximum(np.isfinite(ranked).sum(axis=1) - 1, 0) // 2
        median = ranked[np.arange(len(ranked)), middle]
        local = ranked[np.arange(len(ranked)), np.minimum(middle, LIKE_RANK - 1)]
        # A clip that is as near to another class gives no label away.
        tells = ranked[:, 0] < rows[:, ~is_member].min(axis=1, initial=np.inf)
        found[:, is_member] = tells & (ranked[:, 0] < np.stack([LIKE * local, SAME * median]))
    return found


def look_alikes(
    perceptual_signatures: NDArray[np.uint8],
    labels: NDArray[np.intp],
    groups: NDArray[np.intp],
    probes: NDArray[np.intp],
    others: NDArray[np.intp],
) -> list[tuple[int, int]]:
    """Return pairs of look-alikes if over a tenth of `probes` have one among `others`.

    A pair counts when it shares a class, is not known to be one group, and has no look-alike in
    another class: a fixed camera makes everything look alike, and gives no class away.
    """
    pixels = perceptual_signatures.astype(np.float32)
    centred = pixels - pixels.mean(axis=1, keepdims=True)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-6)
    candidates = unit[others].T

    def pairs() -> Iterator[tuple[int, int]]:
        for block in np.array_split(probes, len(probes) // ALIKE_BLOCK + 1):
            for probe, is_close in zip(
                block, unit[block] @ candidates > ALIKE_CORRELATION, strict=True
            ):
                close = others[is_close]
                close = close[groups[close] != groups[probe]]
                if len(close) and (labels[close] == labels[probe]).all():
                    yield int(probe), int(close[0])

    found = sorted(pairs())
    return found if len(found) > ALIKE_SHARE * len(probes) else []
