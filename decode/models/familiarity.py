"""Telling a clip that is unlike any that a model learned from.

Another kind of picture lies far from every training video. Another action in an ordinary scene
does not, but it matches no class well.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from tbrnet.decode.data.table import Table, floored, moments

COLUMNS = 1024
MOST_KEPT = 4096  # training videos
#: The shares of held-out videos that may count as too far, and as matching too weakly.
FALSE_ALARMS, WEAK_MATCHES = 0.03, 0.04


def weakest_match(logits: Tensor) -> float | None:
    """Return the highest logit below which a clip is unfamiliar, given those of held-out videos."""
    if not len(logits):
        return None
    return float(logits.amax(dim=1).quantile(WEAK_MATCHES, interpolation="lower"))


@dataclass(frozen=True)
class Familiarity:
    centre: Tensor
    scale: Tensor  # with random signs
    known: Tensor  # (video, column), in float16: the training videos' directions
    threshold: Tensor  # infinite where there was no validation video

    @classmethod
    def fit(cls, train: Table, val: Table, widths: list[int]) -> Self:
        """The tables hold each video's mean over time."""
        centre, deviation = moments([train])
        signs = torch.from_numpy(np.random.default_rng(0).choice(np.float32([-1, 1]), len(centre)))
        scale = signs / floored(deviation, centre, widths, share=1.0)
        fitted = cls(centre, scale, torch.empty(0), torch.tensor(torch.inf))
        step = math.ceil(len(train.labels) / MOST_KEPT)
        known = torch.cat([fitted._directions(x[::step]) for x, _ in train]).half()
        fitted = replace(fitted, known=known)
        if not len(val.labels):
            return fitted
        distances = torch.cat([fitted._distances(x) for x, _ in val])
        threshold = distances.quantile(1 - FALSE_ALARMS, interpolation="higher")
        return replace(fitted, threshold=threshold.clamp(min=1e-3))

    def __call__(self, means: Tensor) -> Tensor:
        """Return each video's distance from the nearest known one. Above 1 it is unfamiliar."""
        return self._distances(means) / self.threshold

    def _distances(self, means: Tensor) -> Tensor:
        return 1 - (self._directions(means) @ self.known.float().T).amax(dim=1)

    def _directions(self, means: Tensor) -> Tensor:
        """Sums of columns with random signs keep the angles between videos."""
        x = (means - self.centre) * self.scale
        columns = min(COLUMNS, x.shape[1])
        folded = nn.functional.pad(x, (0, -x.shape[1] % columns)).view(len(x), -1, columns)
        return nn.functional.normalize(folded.sum(dim=1), dim=1)
