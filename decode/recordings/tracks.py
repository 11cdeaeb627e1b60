"""Behaviours that may overlap: sorting them into tracks, and turning probabilities into bouts.

The behaviours of one track exclude each other, so a track is one softmax, with a background of its
own. Where no annotations overlap there is a single track.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tbrnet.features.dataset.events import BACKGROUND, Bout
from tbrnet.features.protocol.recording_plan import Stretch
from tbrnet.features.runs.ethograms import Interval

SLIP = 0.05  # an overlap up to this share of the rarer behaviour's time is a slip of the hand
STEPS = 4  # to a segment, at which a bout may start or end


@dataclass(frozen=True)
class Tracks:
    """A decoder's outputs are the behaviours, and then each track's background."""

    behaviours: list[str]
    numbers: list[int]  # each behaviour's track

    @classmethod
    def of(cls, behaviours: list[str], stretches: Sequence[Stretch]) -> Self:
        seconds = dict.fromkeys(behaviours, 0.0)
        shared: dict[frozenset[str], float] = defaultdict(float)
        for stretch in stretches:
            bouts = sorted(stretch.bouts, key=lambda bout: bout.start)
            running: list[Bout] = []
            for bout in bouts:
                seconds[bout.label] += bout.end - bout.start
                running = [other for other in running if other.end > bout.start]
                for other in running:
                    pair = frozenset((bout.label, other.label))
                    shared[pair] += min(bout.end, other.end) - bout.start
                running.append(bout)
        placed: dict[str, int] = {}
        for name in sorted(behaviours, key=lambda name: -seconds[name]):
            limit = SLIP * seconds[name]
            taken = {n for other, n in placed.items() if shared[frozenset((name, other))] > limit}
            placed[name] = next(n for n in itertools.count() if n not in taken)
        return cls(behaviours, [placed[name] for name in behaviours])

    @property
    def outputs(self) -> int:
        return len(self.behaviours) + max(self.numbers) + 1

    @property
    def members(self) -> list[list[int]]:
        """Each track's behaviours."""
        tracks = range(max(self.numbers) + 1)
        return [[i for i, number in enumerate(self.numbers) if number == own] for own in tracks]

    def with_background(self, shares: Tensor) -> Tensor:
        """Turn (..., behaviour) shares into (..., output) ones."""
        rest = [1 - shares[..., own].sum(dim=-1, keepdim=True) for own in self.members]
        return torch.cat([shares, *rest], dim=-1).clamp(min=0)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Normalise (..., output) within each track."""
        first = len(self.behaviours)
        totals = [
            logits[..., [*own, first + track]].logsumexp(dim=-1)
            for track, own in enumerate(self.members)
        ]
        return logits - torch.stack(totals, dim=-1)[..., [*self.numbers, *range(len(totals))]]

    def intervals(self, probabilities: Tensor, edges: NDArray[np.float64]) -> list[Interval]:
        """Return the bouts of (segment, behaviour), and the background between them, by start."""
        fine = nn.functional.interpolate(probabilities.T[None], scale_factor=STEPS, mode="linear")
        outputs, first = self.with_background(fine[0].T).numpy(), len(self.behaviours)
        places = np.arange(len(outputs) + 1) / STEPS
        times = np.interp(places, np.arange(len(edges)), edges).round(3).tolist()
        is_on = np.zeros((len(outputs), first + 1), bool)
        for track, own in enumerate(self.members):
            winners = outputs[:, [*own, first + track]].argmax(axis=1)
            is_on[:, own] = winners[:, None] == np.arange(len(own))
        is_on[:, first] = ~is_on.any(axis=1)
        outputs[:, first] = outputs[:, first:].prod(axis=1)
        found = []
        for index, label in enumerate([*self.behaviours, BACKGROUND]):
            changes = np.flatnonzero(np.diff(is_on[:, index], prepend=False, append=False))
            for start, end in changes.reshape(-1, 2):
                score = round(float(outputs[start:end, index].mean()), 4)
                found.append(Interval(times[start], times[end], label, score))
        return sorted(found, key=lambda interval: (interval.start, interval.label))
