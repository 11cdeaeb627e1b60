"""Deriving an encoder's inference form from its own layers."""

import copy

import torch
from torch import Tensor, nn

from tbrnet.extract.encoders.base import Layers
from tbrnet.extract.encoders.layers import Conv, ConvNorm, PaddedIdentity, Strength
from tbrnet.extract.fast import winograd
from tbrnet.extract.fast.direct import DirectConv, FramePool, PairPool
from tbrnet.extract.fast.int8 import Calibration, Int8Conv, integers_win

INT8_CHANNELS = 8  # a first layer has fewer: it gains nothing, and is the most sensitive


def sharing_copy[M: nn.Module](network: M) -> M:
    """Copy the structure but not the weights' memory, so that layers can be swapped or moved."""
    shared: dict[int, object] = {
        id(p): nn.Parameter(p.detach(), requires_grad=False) for p in network.parameters()
    }
    return copy.deepcopy(network, shared | {id(b): b.detach() for b in network.buffers()})


class Folded(nn.Module):
    """A convolution with its batch norm folded in. It picks its kernel at the first input."""

    def __init__(self, kernel: Tensor, bias: Tensor, stride: int = 1) -> None:
        super().__init__()
        self.kernel, self.bias, self.stride = kernel.detach(), bias, stride
        self.is_half = False
        self.can_quantise = kernel.shape[1] >= INT8_CHANNELS
        self.largest_weights = torch.empty(0)  # on each input channel, to calibrate int8
        self.calibration: Calibration | None = None  # given, it runs in int8
        self.chosen: nn.Module | None = None

    def set_precision(self, precision: str) -> None:
        """Call before the first input, which frees the kernel."""
        self.is_half = precision in ("bfloat16", "float16")
        if precision == "int8":
            self.largest_weights = self.kernel.abs().amax(dim=(0, 2, 3, 4))

    def forward(self, x: Tensor) -> Tensor:
        if self.chosen is None:
            self.chosen = self._choose(x).to(x.device)
            self.kernel = torch.empty(0)
        out: Tensor = self.chosen(x)
        return out

    def _choose(self, x: Tensor) -> nn.Module:
        kernel, frames = self.kernel, x.shape[2]
        if kernel.shape[2] == 3 and (frames == 1 or not kernel[:, :, ::2].any()):
            kernel = kernel[:, :, 1:2]  # the outer taps are zero, or see only padding
        has_winograd = not self.is_half and winograd.suits(kernel, self.stride, x)

        def in_floats(weights: Tensor, bias: Tensor) -> nn.Module:
            if has_winograd:
                return winograd.WinogradConv(weights, bias, x)
            return DirectConv(weights, bias, self.stride)

        if self.calibration is None:
            return in_floats(kernel, self.bias)
        fallback = None if integers_win(x.device, has_winograd) else in_floats
        return Int8Conv(kernel, self.bias, self.stride, self.calibration, fallback)


def fold_shortcut(layer: nn.Module, shortcut: nn.Module) -> Folded:
    """A shortcut around one convolution is an addition to its kernel's centre."""
    assert isinstance(layer, ConvNorm)
    kernel, bias = layer.folded()
    centre = kernel[:, :, 1, 1, 1]
    if isinstance(shortcut, PaddedIdentity):
        centre.diagonal().add_(1)
    elif isinstance(shortcut, Strength):
        centre.diagonal().add_(shortcut.value.flatten())
    else:
        centre += shortcut.get_parameter("weight").flatten(1)
    return Folded(kernel, bias)


def drop_idle_gates(gates: nn.ModuleDict) -> None:
    for name in list(gates):
        if not gates[name].get_parameter("value").any():
            del gates[name]


def fast_layers(network: nn.Module, precision: str, device: torch.device) -> None:
    """Swap every convolution and pooling layer in `network` for its inference form."""
    for name, layer in network.named_children():
        if isinstance(layer, ConvNorm):
            assert isinstance(layer.conv, Conv)
            layer = Folded(*layer.folded(), layer.conv.stride[1])
        elif isinstance(layer, Conv):
            layer = Folded(layer.weight, torch.zeros(layer.out_channels), layer.stride[1])
        elif isinstance(layer, nn.MaxPool3d) and device.type == "cpu":
            assert isinstance(layer.kernel_size, tuple)
            layer = PairPool(layer.kernel_size) if layer.ceil_mode else FramePool(layer)
        else:
            fast_layers(layer, precision, device)
        if isinstance(layer, Folded):
            layer.set_precision(precision)
        setattr(network, name, layer)


class Chunked(nn.Module):
    """Runs stages on a few segments at a time."""

    def __init__(self, stages: nn.Module, segments: int) -> None:
        super().__init__()
        self.stages, self.segments = stages, segments

    def forward(self, streams: Layers) -> Layers:
        pieces = zip(*(x.split(self.segments) for x in streams.values()), strict=True)
        done = [self.stages(dict(zip(streams, piece, strict=True))) for piece in pieces]
        return {
            name: torch.cat([part[name].movedim(1, -1) for part in done]).movedim(-1, 1)
            for name in done[0]
        }


def fast_gradients(network: nn.Module) -> None:
    """Let `network`'s convolutions, and their gradients, take the Winograd path where it suits."""

    def convolve(layer: Conv, x: Tensor) -> Tensor | None:
        if not winograd.suits(layer.weight, layer.stride[1], x):
            return None
        out: Tensor = winograd.WinogradFunction.apply(x, layer.weight)
        return out

    for layer in network.modules():
        if isinstance(layer, Conv):
            layer.algorithm = convolve
