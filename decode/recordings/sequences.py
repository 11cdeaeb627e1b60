"""A recording's segments as a decoder reads them: projected, in order, and with their targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tbrnet.decode.data.inputs import Inputs, Selection
from tbrnet.decode.data.projection import principal_components
from tbrnet.decode.data.table import floored
from tbrnet.decode.data.terms import rectified_columns, rooted
from tbrnet.decode.recordings.tracks import Tracks
from tbrnet.features.dataset.recordings import Recording
from tbrnet.features.protocol.recording_plan import Stretch
from tbrnet.features.runs.run import Arrays

SAMPLE_VALUES = 30_000_000


@dataclass(frozen=True)
class SegmentProjection:
    """Principal components of the training segments' standardised roots."""

    is_rooted: Tensor
    centre: Tensor
    matrix: Tensor  # (feature, column)
    layers: Tensor  # (column,): the number of the layer that it comes from

    @classmethod
    def fit(cls, sample: Tensor, widths: list[int], columns: int) -> Self:
        """`sample` is (segment, feature). Each layer gets its share of the columns."""
        is_rooted = rectified_columns(sample, widths)
        x = rooted(sample, is_rooted)
        centre = x.mean(dim=0)
        scale = 1 / floored(x.std(dim=0, correction=0), centre, widths, share=1.0)
        blocks = []
        for layer in ((x - centre) * scale).split(widths, dim=1):
            components = principal_components(layer, math.ceil(columns / len(widths)))
            blocks.append(components / (layer @ components).square().mean().sqrt().clamp(min=1e-6))
        layers = torch.cat([torch.full(own.shape[1:], number) for number, own in enumerate(blocks)])
        return cls(is_rooted, centre, torch.block_diag(*blocks) * scale[:, None], layers)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(**{name: torch.tensor(array) for name, array in arrays.items()})

    def __call__(self, x: Tensor) -> Tensor:
        return (rooted(x, self.is_rooted) - self.centre) @ self.matrix

    def to_arrays(self) -> Arrays:
        return {name: x.numpy() for name, x in vars(self).items()}


@dataclass(frozen=True)
class Segments:
    """Consecutive segments of one recording."""

    features: Tensor  # (segment, column)
    edges: NDArray[np.float64]  # (segment + 1,): seconds

    @classmethod
    def of(cls, windows: Tensor, recording: Recording, stride: float) -> Self:
        """Join (window, segment, column), without the last window's empty segments."""
        edges = recording.edges(stride)
        return cls(windows.flatten(0, 1)[: len(edges) - 1], edges)

    def within(self, start: float, end: float) -> Segments:
        """Keep the segments whose middles lie between two times, and at least one."""
        middles = (self.edges[:-1] + self.edges[1:]) / 2
        first = min(int(np.searchsorted(middles, start)), len(middles) - 1)
        last = max(first + 1, int(np.searchsorted(middles, end)))
        edges = np.concatenate([[start], self.edges[first + 1 : last], [end]])
        return Segments(self.features[first:last], edges)

    def targets(self, stretch: Stretch, tracks: Tracks) -> Tensor:
        """Return (segment, output): the share of each segment's time."""
        shares = np.zeros((len(self.features), len(tracks.behaviours)), np.float32)
        for bout in stretch.bouts:
            first = max(0, int(np.searchsorted(self.edges, bout.start, side="right")) - 1)
            edges = self.edges[first : int(np.searchsorted(self.edges, bout.end)) + 1]
            covered = np.diff(edges.clip(bout.start, bout.end)) / np.diff(edges)
            shares[first : first + len(covered), tracks.behaviours.index(bout.label)] += covered
        return tracks.with_background(torch.from_numpy(shares))


@dataclass(frozen=True)
class StoredRecordings:
    inputs: Inputs
    stride: float

    def sample(self, selection: Selection, stretches: Sequence[Stretch]) -> Tensor:
        """Return (segment, feature), from windows spread evenly over `stretches`."""
        windows = [
            (window, stretch)
            for stretch in stretches
            for window in stretch.recording.windows
            if (window.start or 0) < stretch.end and stretch.start < (window.end or 0)
        ]
        each = selection.segments * sum(selection.widths)
        windows = windows[:: math.ceil(len(windows) * each / SAMPLE_VALUES)]
        offsets = self.stride * np.arange(selection.segments)
        starts = np.array([(window.start or 0) + offsets for window, _ in windows])
        spans = np.array([[stretch.start, stretch.end] for _, stretch in windows])
        is_inside = (starts + self.stride > spans[:, :1]) & (starts < spans[:, 1:])
        blocks = self.inputs.blocks(selection, [window.name for window, _ in windows])
        return torch.cat(list(blocks))[torch.from_numpy(is_inside)]

    def segments(
        self, recording: Recording, selection: Selection, projection: SegmentProjection
    ) -> Segments:
        blocks = self.inputs.blocks(selection, [window.name for window in recording.windows])
        return Segments.of(torch.cat([projection(x) for x in blocks]), recording, self.stride)
