"""Projecting wide features onto a few hundred columns, from the training videos alone.

Some columns are the directions that the probe found, so a decoder starts with all that the probe
knows. The rest are principal components. On a small set a decoder would learn who and where its
training videos show, so there each video's mean is kept apart from how it changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tbrnet.decode.data.table import floored
from tbrnet.decode.data.terms import cosine_waves, rectified_columns, rooted, to_unit_length
from tbrnet.features.runs.run import Arrays

SAMPLE_VIDEOS = 2000
SAMPLE_VALUES = 50_000_000
POWER_ITERATIONS = 2
OVERSAMPLING = 16
PROBE_SCALE = 3.0  # the root mean square of the probe's columns
COMPONENT_SCALE = 0.3  # and of the principal components


@dataclass(frozen=True)
class Projection:
    """For large sets: one matrix for every segment."""

    centre: Tensor
    matrix: Tensor | None  # (feature, column); None keeps the features as they are

    def to_arrays(self) -> Arrays:
        return {name: x.numpy() for name, x in vars(self).items() if x is not None}

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.matrix is None else (x - self.centre) @ self.matrix


@dataclass(frozen=True)
class CentredProjection:
    """For small sets: columns of a video's mean, and then those of each segment less that mean."""

    widths: Tensor  # of the layers
    is_rooted: Tensor
    centre: Tensor
    scale: Tensor
    lengths: Tensor  # (2, layer): the usual length of a video's mean, and of its changes
    probe_centre: Tensor
    of_probe: Tensor  # (feature, column), as are the next two
    of_mean: Tensor
    of_change: Tensor

    @classmethod
    def fit(
        cls, x: Tensor, probe: tuple[Tensor, Tensor], widths: list[int], mix: Tensor, width: int
    ) -> Self:
        """`x` is (video, segment, feature), and `probe` the probe's centre and weights.

        `mix` is the temporal decoder's (layer, term) shares. They say what carries over to other
        groups, and so weigh the columns.
        """
        is_rooted = rectified_columns(x, widths)
        roots = rooted(x, is_rooted)
        centre = roots.mean(dim=(0, 1))
        scale = 1 / floored(roots.std(dim=(0, 1), correction=0), centre, widths, share=1.0)
        parts = _mean_and_change(roots - centre, scale, widths)
        lengths = torch.tensor([[own.norm() / len(x) ** 0.5 for own in part] for part in parts])
        means, changes = _of_like_length(parts, lengths)

        supervised = _probe_directions(probe[1], width // 4)
        # These fit the training videos too well, so they fade wherever change matters.
        size = PROBE_SCALE * float(mix[:, :2].sum()) ** 3
        supervised *= _factor((x.mean(dim=1) - probe[0]) @ supervised, size)
        for_change = width * 5 // 8 if x.shape[1] > 1 else 0
        counts = width - supervised.shape[1] - for_change, for_change
        slow = [cosine_waves(x.shape[1]) @ layer for layer in changes]
        of_mean = _by_layer(means, means, mix[:, 0] / 2, counts[0])
        of_change = _by_layer(changes, slow, mix[:, 1:].sum(dim=1), counts[1])
        fitted = is_rooted, centre, scale, lengths, probe[0], supervised, of_mean, of_change
        return cls(torch.tensor(widths), *fitted)

    def to_arrays(self) -> Arrays:
        return {name: x.numpy() for name, x in vars(self).items()}

    def __call__(self, x: Tensor) -> Tensor:
        roots = rooted(x.flatten(0, -3), self.is_rooted)
        parts = _mean_and_change(roots - self.centre, self.scale, self.widths.tolist())
        mean, change = (torch.cat(part, dim=2) for part in _of_like_length(parts, self.lengths))
        probed = (x.flatten(0, -3).mean(dim=1, keepdim=True) - self.probe_centre) @ self.of_probe
        steady = torch.cat([probed, mean @ self.of_mean], dim=2).expand(-1, x.shape[-2], -1)
        return torch.cat([steady, change @ self.of_change], dim=2).view(*x.shape[:-1], -1)


type AnyProjection = Projection | CentredProjection


def stored_projection(arrays: Arrays) -> AnyProjection:
    if "of_change" in arrays:
        return CentredProjection(**{name: torch.tensor(array) for name, array in arrays.items()})
    matrix = torch.tensor(arrays["matrix"]) if "matrix" in arrays else None
    return Projection(torch.tensor(arrays["centre"]), matrix)


def _mean_and_change(centred: Tensor, scale: Tensor, widths: list[int]) -> list[Sequence[Tensor]]:
    standard = centred * scale
    mean = standard.mean(dim=1, keepdim=True)
    return [mean.split(widths, dim=2), (standard - mean).split(widths, dim=2)]


def _of_like_length(parts: list[Sequence[Tensor]], lengths: Tensor) -> list[list[Tensor]]:
    return [
        [x * to_unit_length(x, usual) for x, usual in zip(part, own, strict=True)]
        for part, own in zip(parts, lengths, strict=True)
    ]


def _by_layer(layers: list[Tensor], guides: list[Tensor], shares: Tensor, count: int) -> Tensor:
    """Return (feature, column): each layer's `guides`' components, as loud as its share."""
    blocks = []
    for number, (x, guide, share) in enumerate(zip(layers, guides, shares, strict=True)):
        block = torch.empty(x.shape[2], 0)
        if own := len(range(number, count, len(layers))):
            block = principal_components(guide.flatten(0, 1), own)
            block *= _factor(x @ block, float(len(layers) * share) ** 0.5)
        blocks.append(block)
    matrix: Tensor = torch.block_diag(*blocks)
    return matrix


def _probe_directions(weights: Tensor, most: int) -> Tensor:
    directions = torch.linalg.svd(weights, full_matrices=False).Vh
    supervised: Tensor = weights @ directions[: min(weights.shape[1] - 1, most)].T
    return supervised


def fit_projection(
    sample: Tensor,
    centre: Tensor,
    probe_weights: Tensor,
    widths: list[int],
    balance: list[float],
    width: int,
) -> Projection:
    """`sample` holds training videos' segments, as (segment, feature). It is overwritten."""
    sample -= centre
    supervised = _probe_directions(probe_weights, width // 2)
    factor = _factor(sample @ supervised, PROBE_SCALE)

    deviation = sample.norm(dim=0) / len(sample) ** 0.5
    scale = torch.tensor(balance).repeat_interleave(torch.tensor(widths))
    scale /= floored(deviation, centre, widths)
    sample *= scale
    components = principal_components(sample, width - supervised.shape[1])
    components *= _factor(sample @ components, COMPONENT_SCALE) * scale[:, None]
    return Projection(centre, torch.cat([supervised * factor, components], dim=1))


def _factor(outputs: Tensor, wanted: float) -> float:
    size = float(outputs.square().mean().sqrt())
    return wanted / size if size > 0 else 1.0


def principal_components(x: Tensor, count: int) -> Tensor:
    """Randomised PCA with its own random stream; `torch.pca_lowrank` draws from the global one."""
    random = torch.Generator().manual_seed(0)
    basis = torch.randn(x.shape[1], min(count + OVERSAMPLING, *x.shape), generator=random)
    for _ in range(POWER_ITERATIONS):
        basis = torch.linalg.qr(x.T @ torch.linalg.qr(x @ basis).Q).Q
    components: Tensor = basis @ torch.linalg.svd(x @ basis, full_matrices=False).Vh[:count].T
    return components
