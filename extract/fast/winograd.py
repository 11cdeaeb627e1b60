"""A 3×3×3 convolution as batched matrix products: an eighth of the multiplications."""

import math
import threading

import torch
from torch import Tensor, nn

from tbrnet.extract.fast.bilinear import TILE, Algorithm, along_time, winograd

POINTS = TILE + 2

_scratch = threading.local()


def _buffer(name: str, *shape: int) -> Tensor:
    """Reuse memory within a thread. Fresh pages cost more than the transforms that fill them."""
    held: Tensor | None = getattr(_scratch, name, None)
    if held is None or held.numel() < math.prod(shape):
        setattr(_scratch, name, held := torch.empty(math.prod(shape)))
    return held[: math.prod(shape)].view(shape)


def _mix(matrix: Tensor, x: Tensor, batches: int, out: Tensor | str) -> Tensor:
    """Apply `matrix` along the axis that follows the first `batches` blocks of `x`."""
    x = x.view(batches, matrix.shape[1], -1)
    shape = (batches, len(matrix), x.shape[2])
    out = _buffer(out, *shape) if isinstance(out, str) else out.view(shape)
    return torch.bmm(matrix.expand(batches, -1, -1), x, out=out)


class WinogradConv(nn.Module):
    """Inference in float32 on a CPU, for a kernel of (out, in, 1 or 3, 3, 3) at stride 1."""

    def __init__(self, kernel: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.kernel, self.bias = kernel, bias
        self.width, self.taps = kernel.shape[0], kernel.shape[2]
        self.points: Tensor | None = None  # (time point, 36, in, out), once the length is known

    def _transform_kernel(self, time: Algorithm) -> Tensor:
        space = torch.kron(winograd().taps, winograd().taps)
        taps = self.kernel.permute(2, 3, 4, 1, 0).reshape(self.taps, -1)
        in_time = (time.taps @ taps).view(len(time.taps), 9, -1)
        self.kernel = torch.empty(0)
        return (space @ in_time).view(len(time.taps), POINTS**2, -1, self.width)

    def forward(self, x: Tensor) -> Tensor:
        segments, channels, frames, height, width = x.shape
        one = torch.ones(1, 1)
        time = along_time(frames) if self.taps == 3 else Algorithm(one, one, one)
        assert time is not None
        if self.points is None:
            self.points = self._transform_kernel(time)
        count, span = time.outputs.shape[1], time.outputs.shape[0]
        images, rows, columns = segments * frames // span, -(-height // TILE), -(-width // TILE)

        padded = _buffer("padded", segments, frames, rows * TILE + 2, columns * TILE + 2, channels)
        padded[:, :, 0] = padded[:, :, height + 1 :] = 0
        padded[:, :, :, 0] = padded[:, :, :, width + 1 :] = 0
        padded[:, :, 1 : height + 1, 1 : width + 1] = x.movedim(1, -1)
        in_time = _mix(time.inputs, padded, segments, "in_time") if count > 1 else padded
        in_time = in_time.view(images, count, *padded.shape[2:])
        tiles = in_time.unfold(2, POINTS, TILE).unfold(3, POINTS, TILE).permute(1, 5, 6, 0, 2, 3, 4)

        space = winograd()
        results = _buffer("results", count, TILE, TILE, images, rows, columns, self.width)
        for point in range(count):  # one at a time, so that the work stays in the cache
            v = _buffer("a", *tiles.shape[1:]).copy_(tiles[point])
            v = _mix(space.inputs, _mix(space.inputs, v, 1, "b"), POINTS, "a")
            products = _buffer("b", POINTS**2, images * rows * columns, self.width)
            torch.bmm(v.view(POINTS**2, -1, channels), self.points[point], out=products)
            _mix(space.outputs, _mix(space.outputs, products, 1, "a"), TILE, results[point])
        if count > 1:
            results = _mix(time.outputs, results, 1, "in_time")

        tiled = results.view(span, TILE, TILE, images, rows, columns, self.width)
        out = torch.empty(images, span, rows, TILE, columns, TILE, self.width)
        torch.add(tiled.permute(3, 0, 4, 1, 5, 2, 6), self.bias, out=out)
        whole = out.view(segments, frames, rows * TILE, columns * TILE, self.width)
        return whole[:, :, :height, :width].movedim(-1, 1)
