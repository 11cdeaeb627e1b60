"""Narrowing wide features to a few hundred columns, from the training videos alone.

Some columns are the directions that the probe found, so a decoder starts with all that the probe
knows. The rest are principal components of single segments, which keep what changes over time.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tbrnet.decode.probe import Probe, spread

SAMPLE_VIDEOS = 2000
SAMPLE_VALUES = 50_000_000
POWER_ITERATIONS = 2
OVERSAMPLING = 16
PROBE_SCALE = 3.0  # the root mean square of the probe's columns
COMPONENT_SCALE = 0.3  # and of the principal components


@dataclass(frozen=True)
class Narrowing:
    centre: Tensor
    matrix: Tensor | None  # (feature, column); None keeps the features as they are

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.matrix is None else (x - self.centre) @ self.matrix


def fit(
    sample: Tensor, probe: Probe, widths: list[int], balance: list[float], width: int
) -> Narrowing:
    """`sample` holds training videos' segments, as (segment, feature). It is overwritten."""
    sample -= probe.centre
    left, values, _ = torch.linalg.svd(probe.weights, full_matrices=False)
    supervised = (left * values)[:, : min(probe.weights.shape[1] - 1, width // 2)]
    supervised = _scaled(supervised, sample @ supervised, PROBE_SCALE)

    deviation = sample.norm(dim=0) / len(sample) ** 0.5
    scale = torch.tensor(balance).repeat_interleave(torch.tensor(widths))
    scale /= spread(deviation, probe.centre, widths)
    sample *= scale
    components = _principal_components(sample, width - supervised.shape[1])
    components = _scaled(components, sample @ components, COMPONENT_SCALE) * scale[:, None]
    return Narrowing(probe.centre, torch.cat([supervised, components], dim=1))


def _scaled(matrix: Tensor, outputs: Tensor, wanted: float) -> Tensor:
    size = float(outputs.square().mean().sqrt())
    return matrix * (wanted / size if size > 0 else 0.0)


def _principal_components(x: Tensor, count: int) -> Tensor:
    """Randomised PCA with its own random stream; `torch.pca_lowrank` draws from the global one."""
    random = torch.Generator().manual_seed(0)
    basis = torch.randn(x.shape[1], min(count + OVERSAMPLING, *x.shape), generator=random)
    for _ in range(POWER_ITERATIONS):
        basis = torch.linalg.qr(x.T @ torch.linalg.qr(x @ basis).Q).Q
    components: Tensor = basis @ torch.linalg.svd(x @ basis, full_matrices=False).Vh[:count].T
    return components
