"""Projecting wide features onto a few hundred columns, from the training videos alone.

Some columns are the directions that the probe found, so a decoder starts with all that the probe
knows. The rest are principal components of single segments, which keep what changes over time.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tbrnet.decode.data.table import floored
from tbrnet.features.runs.run import Arrays

SAMPLE_VIDEOS = 2000
SAMPLE_VALUES = 50_000_000
POWER_ITERATIONS = 2
OVERSAMPLING = 16
PROBE_SCALE = 3.0  # the root mean square of the probe's columns
COMPONENT_SCALE = 0.3  # and of the principal components


@dataclass(frozen=True)
class Projection:
    centre: Tensor
    matrix: Tensor | None  # (feature, column); None keeps the features as they are

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        matrix = torch.tensor(arrays["matrix"]) if "matrix" in arrays else None
        return cls(torch.tensor(arrays["centre"]), matrix)

    def to_arrays(self) -> Arrays:
        return {name: x.numpy() for name, x in vars(self).items() if x is not None}

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.matrix is None else (x - self.centre) @ self.matrix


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
    directions = torch.linalg.svd(probe_weights, full_matrices=False).Vh
    directions = directions[: min(probe_weights.shape[1] - 1, width // 2)]
    supervised = probe_weights @ directions.T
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
