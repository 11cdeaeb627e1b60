"""What a video's features do over time: their mean, their spread, and how they change."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tbrnet.decode.data.table import floored

TERMS = ("mean", "spread", "change")
COSINES = 5  # the change is described by this many slow waves over the clip
QUIET = 0.25  # see `to_unit_length`
TINY = 1e-8  # keeps the gradient of a root finite at 0, for saliency


def cosine_waves(segments: int) -> Tensor:
    """Return (wave, segment): the DCT's orthonormal basis, without its constant."""
    waves = torch.arange(1, min(COSINES, segments - 1) + 1)[:, None]
    angles = torch.pi * waves * (torch.arange(segments) + 0.5) / segments
    return angles.cos() * math.sqrt(2 / segments)


def rectified_columns(x: Tensor, widths: list[int]) -> Tensor:
    """Mark the columns of those layers that are never negative."""
    are_rectified = torch.stack([layer.min() >= 0 for layer in x.split(widths, dim=-1)])
    return are_rectified.repeat_interleave(torch.tensor(widths))


def rooted(x: Tensor, is_rooted: Tensor) -> Tensor:
    """Take the square roots of rectified features, so that no loud unit decides."""
    if not is_rooted.any():
        return x
    roots = (x.clamp(min=0) + TINY).sqrt()
    return roots if is_rooted.all() else torch.where(is_rooted, roots, x)


def summaries(x: Tensor) -> Tensor:
    """Turn (video, segment, width) into (video, 2 + wave, width): mean, spread, then change."""
    mean = x.mean(dim=1, keepdim=True)
    centred = x - mean
    spread = centred.norm(dim=1, keepdim=True) / x.shape[1] ** 0.5
    return torch.cat([mean, spread, cosine_waves(x.shape[1]) @ centred], dim=1)


def to_unit_length(x: Tensor, usual: Tensor | float) -> Tensor:
    """Return the factor, as (video, 1, 1), that brings each video's values to about length 1.

    A small or far subject then counts as much as a large one. A video that is much shorter than
    the `usual` length stays short, since what little it has is mostly noise.
    """
    squares = x.square().sum(dim=(1, 2), keepdim=True)
    return ((1 - QUIET) * squares + QUIET * usual**2 + TINY).rsqrt()


@dataclass(frozen=True)
class Terms:
    """Turns features into blocks of like length: one for each term of each layer."""

    widths: Tensor  # of the layers
    is_rooted: Tensor  # (width,)
    scale: Tensor  # (width,)
    centre: Tensor  # (2 + wave, width): the mean of the summaries
    lengths: Tensor  # the usual length of each block, before it is brought to 1

    @classmethod
    def fit(cls, sample: Iterable[Tensor], widths: list[int]) -> tuple[Self, list[Tensor]]:
        """Fit on batches of training videos, and return their blocks too."""
        batches = iter(sample)
        first = next(batches)
        is_rooted = rectified_columns(first, widths)
        x = torch.cat([summaries(rooted(b, is_rooted)) for b in itertools.chain([first], batches)])
        centre = x.mean(dim=0)
        deviation = (x[:, 0].var(dim=0, correction=0) + x[:, 1].square().mean(dim=0)).sqrt()
        scale = 1 / floored(deviation, centre[0], widths, share=1.0)
        x.sub_(centre).mul_(scale)
        lengths = torch.stack([x[:, *place].norm() / len(x) ** 0.5 for place in _places(widths)])
        terms = cls(torch.tensor(widths), is_rooted, scale, centre, lengths)
        return terms, terms._blocks(x)

    @property
    def places(self) -> list[tuple[slice, slice]]:
        """Where each block lies in (2 + wave, width)."""
        return _places(self.widths.tolist())

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Return (video, column) blocks for (video, segment, width)."""
        return self._blocks((summaries(rooted(x, self.is_rooted)) - self.centre) * self.scale)

    def _blocks(self, centred: Tensor) -> list[Tensor]:
        blocks = []
        for place, usual in zip(self.places, self.lengths, strict=True):
            block = centred[:, *place]
            blocks.append((block * to_unit_length(block, usual)).flatten(1))
        return blocks


def _places(widths: list[int]) -> list[tuple[slice, slice]]:
    starts = itertools.accumulate(widths, initial=0)
    layers = [slice(start, end) for start, end in itertools.pairwise(starts)]
    rows = (slice(0, 1), slice(1, 2), slice(2, None))
    return [(row, layer) for layer in layers for row in rows]
