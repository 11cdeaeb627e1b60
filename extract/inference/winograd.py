"""A 3×3×3 convolution as batched matrix products: an eighth of the multiplications.

Winograd's algorithm turns a tile of inputs and the taps into a few "points" each, multiplies them
point by point, and turns the products into a tile of outputs.
"""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# These lose about a third as much to rounding as the usual 0, ±1, ±2.
NODES = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
TILE = len(NODES) - 1

POINTS = TILE + 2
FEWEST_CHANNELS = 64  # with fewer, the transforms cost more than they save
TRAINING_TILES = 256  # at a time: enough for a quick product, few enough for the cache
USUAL_TILES = 192  # in a product of inference: oneDNN packs its matrices for about so many

CPU = torch.device("cpu")
_scratch = threading.local()


@dataclass(frozen=True)
class Algorithm:
    inputs: Tensor  # (point, input)
    taps: Tensor  # (point, tap)
    outputs: Tensor  # (output, point)

    def to(self, device: torch.device) -> Algorithm:
        return Algorithm(*(matrix.to(device) for matrix in vars(self).values()))


@cache
@torch.inference_mode(False)  # training uses the cached result too
def winograd(device: torch.device = CPU) -> Algorithm:
    """F(4, 3): four outputs from six inputs in six products, not twelve."""

    def evaluate(terms: int) -> Tensor:
        """A polynomial's values at the nodes, and at infinity."""
        powers = torch.tensor(NODES, dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])

    interpolate = torch.linalg.inv(evaluate(TILE + 2)).T
    matrices = interpolate, evaluate(3), evaluate(TILE).T
    return Algorithm(*(x.float().contiguous() for x in matrices)).to(device)


@cache
@torch.inference_mode(False)
def along_time(frames: int) -> Algorithm | None:
    """Return an algorithm for a whole zero-padded sequence, or None where there is none.

    `inputs` is (tile × point, frame), and `outputs` gives one tile.
    """
    if frames == 1:  # the outer taps see only padding
        return Algorithm(torch.ones(1, 1), torch.tensor([[0.0, 1, 0]]), torch.ones(1, 1))
    if frames == 2:  # a 2×2 Toeplitz product takes three multiplications, as in Karatsuba's
        return Algorithm(
            torch.tensor([[1.0, 1], [0, 1], [1, 0]]),
            torch.tensor([[0.0, 1, 0], [0, -1, 1], [1, -1, 0]]),
            torch.tensor([[1.0, 1, 0], [1, 0, 1]]),
        )
    if frames % TILE:
        return None
    tile, padded = winograd(), torch.eye(frames + 2)[:, 1:-1]
    inputs = [tile.inputs @ padded[start : start + TILE + 2] for start in range(0, frames, TILE)]
    return Algorithm(torch.cat(inputs), tile.taps, tile.outputs)


def suits(kernel: Tensor, stride: int, x: Tensor) -> bool:
    return (
        not x.is_mps
        and kernel.shape[3:] == (3, 3)
        and stride == 1
        and kernel.shape[1] >= FEWEST_CHANNELS
        and (kernel.shape[2] == 1 or along_time(x.shape[2]) is not None)
    )


def _time_algorithm(kernel: Tensor, x: Tensor) -> Algorithm:
    one = torch.ones(1, 1)
    time = along_time(x.shape[2]) if kernel.shape[2] == 3 else Algorithm(one, one, one)
    assert time is not None
    return time.to(x.device)


@torch.inference_mode(False)  # training in the same thread writes to it too
def _buffer(name: str, like: Tensor, *shape: int) -> Tensor:
    """Reuse memory within a thread. Fresh pages cost more than the transforms that fill them."""
    if not like.is_cpu:  # a GPU's allocator does that itself
        return like.new_empty(shape)
    held: Tensor | None = getattr(_scratch, name, None)
    if held is None or held.numel() < math.prod(shape):
        setattr(_scratch, name, held := torch.empty(math.prod(shape)))
    return held[: math.prod(shape)].view(shape)


def _mix(matrix: Tensor, x: Tensor, batches: int, out: Tensor | str) -> Tensor:
    """Apply `matrix` along the axis that follows the first `batches` blocks of `x`."""
    x = x.view(batches, matrix.shape[1], -1)
    shape = (batches, len(matrix), x.shape[2])
    out = _buffer(out, x, *shape) if isinstance(out, str) else out.view(shape)
    return torch.bmm(matrix.expand(batches, -1, -1), x, out=out)


def _mix_tiles(matrix: Tensor, x: Tensor, scratch: str, out: Tensor | str) -> Tensor:
    """Apply `matrix` down and across the square tiles that are the first two axes of `x`."""
    if not x.is_cpu:  # three times the arithmetic, but one pass over memory
        return _mix(torch.kron(matrix, matrix), x, 1, out)
    return _mix(matrix, _mix(matrix, x, 1, scratch), len(matrix), out)


def _kernel_points(kernel: Tensor, time: Algorithm, out: Tensor | str) -> Tensor:
    """Turn (out, in, frame, 3, 3) into (time point, 36, in, out)."""
    taps = kernel.permute(2, 3, 4, 1, 0).contiguous()
    space = torch.kron(winograd().taps, winograd().taps).to(kernel.device)
    points = _mix(space, time.taps @ taps.view(len(taps), -1), len(time.taps), out)
    return points.view(len(time.taps), POINTS**2, -1, len(kernel))


def _input_points(x: Tensor, time: Algorithm) -> Iterator[Tensor]:
    """Yield (36, tile, channel) for one time point after another, to stay in the cache."""
    segments, channels, frames, height, width = x.shape
    count, rows, columns = len(time.taps), -(-height // TILE), -(-width // TILE)
    padded = _buffer("padded", x, segments, frames, rows * TILE + 2, columns * TILE + 2, channels)
    padded[:, :, 0] = padded[:, :, height + 1 :] = 0
    padded[:, :, :, 0] = padded[:, :, :, width + 1 :] = 0
    padded[:, :, 1 : height + 1, 1 : width + 1] = x.movedim(1, -1)
    in_time = _mix(time.inputs, padded, segments, "in_time") if count > 1 else padded
    in_time = in_time.view(-1, count, *padded.shape[2:])
    inputs = winograd(x.device).inputs
    for tiles in (
        in_time.unfold(2, POINTS, TILE).unfold(3, POINTS, TILE).permute(1, 5, 6, 0, 2, 3, 4)
    ):
        v = _buffer("a", x, *tiles.shape).copy_(tiles)
        yield _mix_tiles(inputs, v, "b", "a").view(POINTS**2, -1, channels)


def _multiply(v: Tensor, kernel: Tensor | list[Tensor], out: Tensor) -> Tensor:
    """Multiply each point's (tile, in) by its (in, out). A list holds oneDNN's packed matrices."""
    if isinstance(kernel, Tensor):
        return torch.bmm(v, kernel, out=out)
    for rows, matrix, product in zip(v, kernel, out, strict=True):
        product.copy_(torch.ops.mkldnn._linear_pointwise(rows, matrix, None, "none", [], ""))
    return out


def is_onednn_faster() -> bool:
    """torch's products are MKL's, which leaves AVX-512 unused on AMD's processors."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    found = torch.cpu.get_capabilities()
    return has_both and bool(found.get("avx512_f")) and "AMD" in found.get("cpu_name", "")


def _convolve(
    x: Tensor, points: Tensor | list[list[Tensor]], bias: Tensor, time: Algorithm
) -> Tensor:
    segments, _, frames, height, width = x.shape
    (span, count), channels, outputs = time.outputs.shape, len(bias), winograd(x.device).outputs
    images, rows, columns = segments * frames // span, -(-height // TILE), -(-width // TILE)
    results = _buffer("results", x, count, TILE, TILE, images, rows, columns, channels)
    for v, kernel, result in zip(_input_points(x, time), points, results, strict=True):
        products = _multiply(v, kernel, _buffer("b", x, *v.shape[:2], channels))
        _mix_tiles(outputs, products, "a", result)
    if count > 1:
        results = _mix(time.outputs, results, 1, "in_time")
    tiled = results.view(span, TILE, TILE, images, rows, columns, channels)
    out = x.new_empty(images, span, rows, TILE, columns, TILE, channels)
    torch.add(tiled.permute(3, 0, 4, 1, 5, 2, 6), bias, out=out)
    whole = out.view(segments, frames, rows * TILE, columns * TILE, channels)
    return whole[:, :, :height, :width].movedim(-1, 1)


def _add_kernel_gradient(total: Tensor, x: Tensor, gradient: Tensor, time: Algorithm) -> None:
    """Run `_convolve`'s output transforms backwards, and add to the kernel points' gradient."""
    _, channels, _, height, width = gradient.shape
    padding = (0, 0, 0, -width % TILE, 0, -height % TILE)
    whole = nn.functional.pad(gradient.movedim(1, -1), padding)
    rows, columns, back = whole.shape[2] // TILE, whole.shape[3] // TILE, winograd().outputs.T
    tiled = whole.reshape(-1, len(time.outputs), rows, TILE, columns, TILE, channels)
    tiled = tiled.permute(1, 3, 5, 0, 2, 4, 6)
    in_time = _buffer("in_time", x, *tiled.shape).copy_(tiled)
    results = _mix(time.outputs.T, in_time, 1, "results")[0]
    for v, result, points in zip(_input_points(x, time), results, total, strict=True):
        products = _mix_tiles(back, result, "b", "c")
        points.baddbmm_(v.transpose(1, 2), products.view(POINTS**2, -1, channels))


class WinogradConv(nn.Module):
    """Inference in float32, for inputs as long as `example`."""

    def __init__(self, kernel: Tensor, bias: Tensor, example: Tensor) -> None:
        super().__init__()
        kernel = kernel.to(example.device)
        self.bias, self.time = bias.to(example.device), _time_algorithm(kernel, example)
        held = kernel.new_empty(len(self.time.taps) * POINTS**2 * kernel.shape[:2].numel())
        self.points: Tensor | list[list[Tensor]] = _kernel_points(kernel, self.time, held)
        if example.is_cpu and is_onednn_faster():
            pack = torch.ops.mkldnn._reorder_linear_weight
            self.points = [[pack(x.T.contiguous(), USUAL_TILES) for x in p] for p in self.points]

    def forward(self, x: Tensor) -> Tensor:
        return _convolve(x, self.points, self.bias, self.time)


def _chunk_size(x: Tensor, time: Algorithm) -> int:
    tiles = x.shape[2] // len(time.outputs) * -(-x.shape[3] // TILE) * -(-x.shape[4] // TILE)
    return max(1, TRAINING_TILES // tiles)


def _convolve_batch(x: Tensor, kernel: Tensor) -> Tensor:
    time = _time_algorithm(kernel, x)
    points, bias = _kernel_points(kernel, time, "kernel"), torch.zeros(len(kernel))
    out, size = torch.empty(len(x), *x.shape[2:], len(kernel)).movedim(-1, 1), _chunk_size(x, time)
    for source, target in zip(x.split(size), out.split(size), strict=True):
        target.copy_(_convolve(source, points, bias, time))
    return out.detach()  # not a view, so that a shortcut may be added in place


class WinogradFunction(torch.autograd.Function):
    """The convolution and both of its gradients, for training."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return _convolve_batch(x, kernel)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, kernel), (gradient,), for_x, for_kernel = ctx.saved_tensors, gradients, None, None
        if ctx.needs_input_grad[0]:
            for_x = _convolve_batch(gradient, kernel.transpose(0, 1).flip(2, 3, 4))
        if ctx.needs_input_grad[1]:
            time, (width, channels) = _time_algorithm(kernel, x), kernel.shape[:2]
            total = _buffer("kernel", x, len(time.taps), POINTS**2, channels, width).zero_()
            size = _chunk_size(x, time)
            for pair in zip(x.split(size), gradient.split(size), strict=True):
                _add_kernel_gradient(total, *pair, time)
            space = torch.kron(winograd().taps, winograd().taps)
            taps = time.taps.T @ _mix(space.T, total, len(total), "a").flatten(1)
            for_kernel = taps.view(-1, 3, 3, channels, width).permute(4, 3, 0, 1, 2)
        return for_x, for_kernel
