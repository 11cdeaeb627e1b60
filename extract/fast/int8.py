"""A convolution in 8-bit integers: one range for its input, and a scale for each kernel."""

import platform

import torch
from torch import Tensor, nn

# Without VNNI, x86 adds two products in 16 bits. Seven-bit weights can't overflow that, so every
# machine computes the same sums.
WEIGHT_LEVELS = 63
INPUT_LEVELS = 255

Range = tuple[float, float]


class Int8Conv(nn.Module):
    """Runs through oneDNN on x86. Elsewhere it does the same sums in floats, slowly."""

    def __init__(
        self, kernel: Tensor, bias: Tensor, stride: int, span: Range, native: bool
    ) -> None:
        super().__init__()
        low, high = min(span[0], 0.0), max(span[1], 1e-6)
        self.step = (high - low) / INPUT_LEVELS
        self.zero = round(-low / self.step)
        steps = kernel.abs().flatten(1).amax(dim=1).clamp(min=1e-12) / WEIGHT_LEVELS
        levels = (kernel / steps.view(-1, 1, 1, 1, 1)).round()
        self.steps, self.bias = nn.Buffer(steps), nn.Buffer(bias)
        self.geometry = [1, stride, stride], [side // 2 for side in kernel.shape[2:]], [1, 1, 1], 1
        self.packed = None
        if native:
            self.packed = torch.ops.onednn.qconv_prepack(
                levels.to(torch.int8), steps, self.step, self.zero, *self.geometry, None
            )
        self.levels = nn.Buffer(torch.empty(0) if native else levels)

    def forward(self, x: Tensor) -> Tensor:
        rounded = torch.add(x.new_tensor(self.zero + 0.5), x, alpha=1 / self.step)
        levels = rounded.clamp_(0, INPUT_LEVELS).to(torch.uint8)
        if self.packed is None:
            sums = nn.functional.conv3d(
                levels.float() - self.zero, self.levels, None, *self.geometry
            )
            shape = (-1, 1, 1, 1)
            return torch.addcmul(self.bias.view(shape), sums, (self.steps * self.step).view(shape))
        zeros = torch.zeros(len(self.steps), dtype=torch.int64)
        operands = levels, self.step, self.zero, self.packed, self.steps, zeros, self.bias
        out: Tensor = torch.ops.onednn.qconv_pointwise(
            *operands, *self.geometry, 1.0, 0, torch.float32, "none", [], ""
        )
        return out


def is_native(device: torch.device) -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()
