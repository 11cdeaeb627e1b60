"""Deriving an encoder's inference form from its own layers."""

import copy

import torch
from torch import Tensor, nn

from tbrnet.extract.inference import winograd
from tbrnet.extract.inference.direct import DirectConv, FramePool, PairPool
from tbrnet.extract.inference.int8 import Calibration, Int8Conv, has_fast_int8
from tbrnet.extract.models import res_c3d, stinp
from tbrnet.extract.models.base import Encoder, Layers, TwoStream
from tbrnet.extract.models.layers import Conv, ConvNorm, PaddedIdentity, Strength
from tbrnet.extract.models.res_c3d import ResC3D

INT8_CHANNELS = 8  # a first layer has fewer: it gains nothing, and is the most sensitive
TENSOR_CORE_CHANNELS = 8  # cuDNN is several times slower unless they are a multiple of this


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
            multiple = TENSOR_CORE_CHANNELS if self.is_half and not x.is_cpu else 1
            return DirectConv(weights, bias, self.stride, multiple)

        if self.calibration is None:
            return in_floats(kernel, self.bias)
        fallback = None if has_fast_int8(x.device, has_winograd) else in_floats
        return Int8Conv(kernel, self.bias, self.stride, self.calibration, fallback)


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


class WinogradTrainedConv(Conv):
    """Shares a convolution's kernel, and takes Winograd's path, gradients too, where it suits."""

    def __init__(self, layer: Conv) -> None:
        depth, height, width = layer.kernel_size
        with torch.device("meta"):
            super().__init__(
                layer.in_channels, layer.out_channels, (depth, height, width), layer.stride[1]
            )
        self.weight = layer.weight

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and winograd.suits(self.weight, self.stride[1], x)):
            return super().forward(x)
        out: Tensor = winograd.WinogradFunction.apply(x, self.weight)
        return out


def fast_gradients(network: nn.Module) -> None:
    """Swap every convolution in `network` for one that trains faster on a CPU."""
    for name, layer in network.named_children():
        if isinstance(layer, Conv):
            setattr(network, name, WinogradTrainedConv(layer))
        else:
            fast_gradients(layer)


def accelerate(network: Encoder, precision: str, device: torch.device, all_layers: bool) -> None:
    """Swap the layers of a `sharing_copy` for faster ones that compute the same."""
    if isinstance(network, ResC3D) and not all_layers:
        for name in list(network.fc7):
            if f"{name}_fc7" not in network.feature:
                del network.fc7[name]
    if isinstance(network, TwoStream):
        network.stages = fast_stages(network, network.stages, precision, device)


def fast_stages(
    network: TwoStream, stages: nn.Sequential, precision: str, device: torch.device
) -> nn.Sequential:
    """Return the inference form of a copy of `network`'s first few stages, or of all."""
    for layer in list(stages.modules()):
        if isinstance(layer, res_c3d.Stage | stinp.Stage):
            _drop_idle_gates(layer.gates)
        if isinstance(layer, res_c3d.Stage):
            _fold_shortcuts(layer)
        if isinstance(layer, stinp.SpaceTime) and layer.form != "S" and layer.is_idle():
            layer.form = "S"
            del layer.time
    _swap_layers(stages, precision, device)
    if device.type != "cpu":
        return stages
    # Early activations must fit the cache; late weights must be read once for many rows.
    if isinstance(network, stinp.Stinp):
        return nn.Sequential(Chunked(nn.Sequential(Chunked(stages[:3], 1), stages[3:]), 3))
    if isinstance(network, ResC3D) and network.config.widths[0] >= winograd.FEWEST_CHANNELS:
        early = nn.Sequential(Chunked(stages[:2], 1), stages[2:3])
        return nn.Sequential(Chunked(early, 3), stages[3:])
    return stages


def _fold_shortcuts(stage: res_c3d.Stage) -> None:
    """Drop the shortcuts that add nothing, and fold those around a single convolution into it."""
    for name, unit in stage.units.items():
        assert isinstance(unit, res_c3d.Unit)
        if unit.shortcut is None:
            continue
        weights = list(unit.shortcut.parameters())
        if weights and not any(x.any() for x in weights):
            unit.shortcut = None
        elif len(unit.branch) == 1 and (stage.direct or name not in stage.gates):
            unit.branch[0] = _with_shortcut(unit.branch[0], unit.shortcut)
            unit.shortcut = None


def _with_shortcut(layer: nn.Module, shortcut: nn.Module) -> Folded:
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


def _drop_idle_gates(gates: nn.ModuleDict) -> None:
    for name in list(gates):
        if not gates[name].get_parameter("value").any():
            del gates[name]


def _swap_layers(network: nn.Module, precision: str, device: torch.device) -> None:
    """Swap every convolution and pooling layer in `network` for its inference form."""
    for name, layer in network.named_children():
        if isinstance(layer, ConvNorm):
            assert isinstance(layer.conv, Conv)
            layer = Folded(*layer.folded(), layer.conv.stride[1])
        elif isinstance(layer, Conv):
            layer = Folded(layer.weight, torch.zeros(layer.out_channels), layer.stride[1])
        elif isinstance(layer, nn.MaxPool3d) and device.type != "mps":
            assert isinstance(layer.kernel_size, tuple)
            layer = PairPool(layer.kernel_size) if layer.ceil_mode else FramePool(layer)
        else:
            _swap_layers(layer, precision, device)
        if isinstance(layer, Folded):
            layer.set_precision(precision)
        setattr(network, name, layer)
