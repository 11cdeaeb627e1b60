"""Softer targets for a decoder that has few videos to learn from.

Ridge regression generalises better from a few hundred videos than an LSTM does. So the LSTM trains
on mixtures of two videos, and learns what a ridge on its own inputs says of them. Nothing of the
ridge is kept, or used to predict.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from tbrnet.decode.data.terms import summaries
from tbrnet.decode.models.temporal import USUAL_PENALTY, USUAL_SHARPNESS

MOST_MIXED = 0.5  # the second video's share
SHARE = 0.7  # of the targets that is the ridge's
LEAST_SKILL = 0.25  # of the way from guessing to perfect, with each video left out


@dataclass(frozen=True)
class Tutor:
    examples: Tensor  # (video, segment, width)
    labels: Tensor  # (video, class), one-hot
    centre: Tensor
    weights: Tensor

    @classmethod
    def fit(cls, examples: Tensor, labels: Tensor, classes: int) -> Self | None:
        """Return no tutor where the ridge has little to teach."""
        targets, x = nn.functional.one_hot(labels, classes).float(), _described(examples)
        centre = x.mean(dim=0)
        kernel = (x - centre) @ (x - centre).T
        kernel.diagonal().add_(USUAL_PENALTY * kernel.diagonal().mean() + 1e-6)
        inverse, shares = torch.linalg.inv(kernel), targets.mean(dim=0)
        duals = inverse @ (targets - shares)
        left_out = targets - duals / inverse.diagonal()[:, None]
        guessing, right = shares.max(), (left_out.argmax(dim=1) == labels).float().mean()
        if right - guessing < LEAST_SKILL * (1 - guessing):
            return None
        return cls(examples, targets, centre, (x - centre).T @ duals)

    def mixed(self, x: Tensor, videos: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """Mix others into `x`, which shows `videos`, and return (video, class) targets too."""
        others = torch.randint(len(self.examples), (len(x),), generator=random)
        shares = MOST_MIXED * torch.rand(len(x), 1, generator=random)
        length = (shares**2 + (1 - shares) ** 2).sqrt()  # of a mixture of unrelated videos
        x = x.lerp(self.examples[others], shares[..., None]) / length[..., None]
        logits = USUAL_SHARPNESS * (_described(x) - self.centre) @ self.weights
        labels = self.labels[videos].lerp(self.labels[others], shares)
        return x, labels.lerp(logits.softmax(dim=1), SHARE)


def _described(x: Tensor) -> Tensor:
    terms = summaries(x)
    terms[:, 2:] /= x.shape[1] ** 0.5
    return terms.flatten(1)
