"""Convolution and pooling on channels-last frames."""

from typing import Any

import torch
from torch import Tensor, nn


def as_frames(x: Tensor) -> Tensor:
    """View (segment, channel, frame, height, width) as channels-last images."""
    return x.movedim(1, -1).flatten(0, 1).contiguous().movedim(-1, 1)


def as_segments(images: Tensor, segments: int) -> Tensor:
    return torch.unflatten(images.movedim(1, -1), 0, (segments, -1)).movedim(-1, 1)


class DirectConv(nn.Module):
    """A convolution with its bias. Where a 2-D one does the same, its kernels are quicker."""

    def __init__(self, kernel: Tensor, bias: Tensor, stride: int, multiple: int = 1) -> None:
        """A 2-D kernel's channels are filled up with zeros to a `multiple`."""
        super().__init__()
        self.stride, self.taps = stride, kernel.shape[2]
        self.padding = [side // 2 for side in kernel.shape[2:]]
        if self.taps == 1 or kernel.shape[1] <= 4:  # so few channels: lay the taps side by side
            kernel = kernel.transpose(1, 2).flatten(1, 2)
        self.filling = -kernel.shape[1] % multiple if kernel.ndim == 4 else 0
        if self.filling:
            kernel = nn.functional.pad(kernel, [0] * 5 + [self.filling])
        self.kernel = nn.Buffer(kernel.movedim(1, -1).contiguous().movedim(-1, 1))
        self.bias = nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel.ndim == 5:
            stride = (1, self.stride, self.stride)
            return nn.functional.conv3d(x, self.kernel, self.bias, stride, self.padding)
        if self.taps > 1:
            padded = nn.functional.pad(x.movedim(1, -1), [0] * 6 + [self.padding[0]] * 2)
            shifted = [padded[:, tap : tap + x.shape[2]] for tap in range(self.taps)]
            x = torch.cat(shifted, dim=-1).movedim(-1, 1)
        if self.filling:
            x = nn.functional.pad(x.movedim(1, -1), [0, self.filling]).movedim(-1, 1)
        images = as_frames(x)
        out = nn.functional.conv2d(images, self.kernel, self.bias, self.stride, self.padding[1:])
        return as_segments(out, len(x))


class PairPool(nn.Module):
    """Max pooling over pairs, rounding up. torch's own also works out where each maximum was."""

    def __init__(self, window: tuple[int, ...]) -> None:
        super().__init__()
        self.axes = [axis for axis, size in enumerate(window, start=1) if size == 2]

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        if not x.is_cpu and not any(x.shape[axis] % 2 for axis in self.axes):
            # One pass over memory. On a CPU, `amax` across channels-last windows is far slower.
            for axis in reversed(self.axes):
                x = torch.unflatten(x, axis, (-1, 2))
            return x.amax([axis + n + 1 for n, axis in enumerate(self.axes)]).movedim(-1, 1)
        for axis in self.axes:
            if x.shape[axis] % 2:
                x = torch.cat([x, x.narrow(axis, -1, 1)], dim=axis)
            x = torch.maximum(*x.unflatten(axis, (-1, 2)).unbind(axis + 1))
        return x.movedim(-1, 1)


class FramePool(nn.Module):
    """Max pooling within each frame, through the quicker 2-D kernel."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(pool.kernel_size[1:], pool.stride[1:], pool.padding[1:])

    def forward(self, x: Tensor) -> Tensor:
        return as_segments(self.pool(as_frames(x)), len(x))
