"""A convolution in 8-bit integers: a step for each input channel, and one for each kernel."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

# Without VNNI, x86 adds two products in 16 bits. Seven-bit weights can't overflow that, so every
# machine computes the same sums.
WEIGHT_LEVELS = 63
INPUT_LEVELS = 255
ALIKE = (0.97, 0.8, 0.8)  # the correlation of neighbouring inputs, in time, height and width


@dataclass(frozen=True)
class Calibration:
    """A convolution's input, as it is once each channel has been divided by its scale."""

    low: float
    high: float
    scales: Tensor  # (channel,), at most 1
    means: Tensor  # (channel,), in units of `high - low`

    def to_json(self) -> list[Any]:
        halves = torch.stack([self.scales, self.means]).cpu().numpy().astype("<f2")
        return [self.low, self.high, base64.b64encode(halves.tobytes()).decode()]

    @classmethod
    def from_json(cls, content: list[Any]) -> Self:
        low, high, text = content
        halves = np.frombuffer(base64.b64decode(text), "<f2").reshape(2, -1)
        return cls(low, high, *torch.from_numpy(halves.astype(np.float32)))


def rounded(kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Return (out, in, frame, height, width) as whole levels, and each output's step.

    Neighbouring inputs are alike, so each tap's rounding error is made up for by the taps after it
    (Frantar et al.'s GPTQ, with a fixed covariance). Rounding each tap alone would erase the many
    small weights that training adds beside a warm start's kernel.
    """
    steps = kernel.abs().flatten(1).amax(dim=1).clamp(min=1e-12) / WEIGHT_LEVELS
    taps = (kernel / steps.view(-1, 1, 1, 1, 1)).flatten(2).flatten(0, 1).T.contiguous()
    places = [torch.arange(side, dtype=torch.float64) for side in kernel.shape[2:]]
    along = [alike ** (at[:, None] - at).abs() for alike, at in zip(ALIKE, places, strict=True)]
    factor = torch.linalg.cholesky(reduce(torch.kron, along).inverse())
    shares = (factor / factor.diagonal()).float()
    errors = torch.empty_like(taps)
    for index, tap in enumerate(taps):
        wanted = torch.addmv(tap, errors[:index].T, shares[index, :index], alpha=-1)
        torch.round(wanted, out=tap).clamp_(-WEIGHT_LEVELS, WEIGHT_LEVELS)
        torch.sub(wanted, tap, out=errors[index])
    return taps.T.reshape(kernel.shape), steps


class Int8Conv(nn.Module):
    """Runs through oneDNN, or does the same sums in the layer that `in_floats` builds."""

    def __init__(
        self,
        kernel: Tensor,
        bias: Tensor,
        stride: int,
        seen: Calibration,
        in_floats: Callable[[Tensor, Tensor], nn.Module] | None,
    ) -> None:
        super().__init__()
        self.step = (seen.high - seen.low) / INPUT_LEVELS
        self.zero = round(-seen.low / self.step)
        scales = seen.scales.view(-1, 1, 1, 1)
        self.to_levels = nn.Buffer(1 / (self.step * scales))
        kernel = kernel * scales
        levels, steps = rounded(kernel)
        # After a ReLU the inputs' mean is not 0, so what rounding loses would shift every output.
        lost = kernel.sum(dim=(2, 3, 4)) - levels.sum(dim=(2, 3, 4)) * steps[:, None]
        bias = bias + lost @ seen.means * (seen.high - seen.low)
        self.floats = in_floats and in_floats(
            levels * (steps * self.step).view(-1, 1, 1, 1, 1), bias
        )
        if self.floats is None:
            padding = [side // 2 for side in kernel.shape[2:]]
            self.geometry = [1, stride, stride], padding, [1, 1, 1], 1
            packed = torch.ops.onednn.qconv_prepack(
                levels.to(torch.int8), steps, self.step, self.zero, *self.geometry, None
            )
            self.weights = packed, steps, torch.zeros(len(steps), dtype=torch.int64), bias

    def forward(self, x: Tensor) -> Tensor:
        levels = (x * self.to_levels).round_().clamp_(-self.zero, INPUT_LEVELS - self.zero)
        out: Tensor = (self.floats or self._in_integers)(levels)
        return out

    def _in_integers(self, levels: Tensor) -> Tensor:
        levels = levels.add_(self.zero) if self.zero else levels
        whole = levels.to(torch.int16).to(torch.uint8)  # a third of the direct cast's time
        out: Tensor = torch.ops.onednn.qconv_pointwise(
            *(whole, self.step, self.zero, *self.weights, *self.geometry),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return out


def has_fast_int8(device: torch.device, against_winograd: bool) -> bool:
    """Bytes multiply twice as fast as floats with AVX2. It takes VNNI to beat Winograd."""
    needed = ("avx512_vnni", "avx_vnni") if against_winograd else ("avx2",)
    has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return has_onednn and any(map(torch.cpu.get_capabilities().get, needed))
