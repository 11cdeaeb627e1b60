"""STINP: two ResNets with temporal convolutions in some units, and motion gating appearance."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tbrnet.extract.models.base import Layers, TwoStream, normalise, squash, stream_names
from tbrnet.extract.models.layers import Conv, ConvNorm, Gate
from tbrnet.features.runtime.errors import OptionError
from tbrnet.features.store.spec import Sampling

UNITS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 152: (3, 8, 36, 3)}
FLOW_STACK = 10
FRAMES = 5
BRANCHES = {"appearance": "spatial", "motion": "temporal"}


@dataclass(frozen=True, kw_only=True)
class StinpConfig:
    version: int = 1
    depths: str = "50,50"
    units: str = "second"
    streams: str = "both"
    size: int = 224
    literal: bool = False  # hold the gates at 1, as the paper writes them
    time_norm: bool = False  # batch norm after each T too

    def depth(self, stream: str) -> int:
        words = [word.strip() for word in self.depths.split(",")]
        if len(words) > 2 or not all(word.isdecimal() and int(word) in UNITS for word in words):
            raise OptionError(f"--depths is {self.depths!r}. Give one or two of 18, 50 and 152.")
        if len({word == "18" for word in words}) > 1:
            raise OptionError("ResNet-18 is narrower than the others, so --depths can't mix them.")
        return int(words[0 if stream == "appearance" else -1])


class SpaceTime(nn.Module):
    """A unit's 3×3 convolution S, and in some units its 3×1×1 partner T."""

    def __init__(
        self, channels: int, width: int, stride: int, form: str, time_norm: bool = False
    ) -> None:
        super().__init__()
        self.form = form
        self.space = ConvNorm(Conv(channels, width, (1, 3, 3), stride))
        if form != "S":
            reads, step = (channels, stride) if form == "S+T" else (width, 1)
            time = Conv(reads, width, (3, 1, 1), step, gain=0.5)
            self.time: Conv | ConvNorm = ConvNorm(time) if time_norm else time

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.space(x)
        if self.form == "S+T":
            out = out + self.time(x)  # equation 2
        elif self.form == "S+T(S)":
            out = out + self.time(out)  # equation 3
        elif self.form == "T(S)":
            out = self.time(out)  # equation 4
        return out

    def is_idle(self) -> bool:
        """Whether T is as it starts: nothing where it is added, the identity where it is not."""
        if isinstance(self.time, ConvNorm):
            return False
        return torch.equal(self.time.weight, _centre_tap(self.time.weight, self.form == "T(S)"))

    def make_idle(self) -> None:
        passes_on = self.form == "T(S)"
        if isinstance(self.time, Conv):
            self.time.weight.copy_(_centre_tap(self.time.weight, passes_on))
            return
        # Batch norm would blow up a kernel of zeros, so its own scale is what starts at nothing.
        kernel, norm, before = (
            self.time.conv.get_parameter("weight"),
            self.time.norm,
            self.space.norm,
        )
        kernel.copy_(_centre_tap(kernel, True))
        norm.weight.zero_()
        if passes_on:  # S's norm gives these statistics, so training starts from the same function
            variance = before.weight.detach() ** 2
            norm.running_mean, norm.running_var = before.bias.detach().clone(), variance
            norm.weight.copy_((variance + norm.eps).sqrt())
            norm.bias.copy_(before.bias)


def _centre_tap(like: Tensor, value: float) -> Tensor:
    kernel = torch.zeros_like(like)
    kernel[:, :, 1, 0, 0].diagonal().fill_(value)
    return kernel


class Unit(nn.Module):
    """`relu(shortcut(x) + branch(x'))`: a bottleneck, or at depth 18 two 3×3 convolutions."""

    def __init__(
        self, channels: int, width: int, stride: int, is_deep: bool, form: str, time_norm: bool
    ) -> None:
        super().__init__()
        self.channels = width * 4 if is_deep else width
        first: list[nn.Module] = []
        if is_deep:
            first = [ConvNorm(Conv(channels, width, (1, 1, 1))), nn.ReLU(inplace=True)]
        self.branch = nn.Sequential(
            *first,
            SpaceTime(width if is_deep else channels, width, stride, form, time_norm),
            nn.ReLU(inplace=True),
            ConvNorm(Conv(width, self.channels, (1, 1, 1) if is_deep else (1, 3, 3), gain=0.2)),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 or channels != self.channels:
            self.shortcut = ConvNorm(Conv(channels, self.channels, (1, 1, 1), stride))

    def forward(self, x: Tensor, branch_input: Tensor) -> Tensor:
        total: Tensor = self.branch(branch_input)
        return total.add_(self.shortcut(x)).relu_()


class Stem(nn.ModuleDict):
    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__()
        for name in names:
            conv = Conv(3 if name == "appearance" else 2 * FLOW_STACK, 64, (1, 7, 7), 2)
            pool = nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1))
            self[name] = nn.Sequential(ConvNorm(conv), pool, nn.ReLU())

    def forward(self, streams: Layers) -> Layers:
        return {name: self[name](x) for name, x in streams.items()}


class Stage(nn.Module):
    def __init__(self, config: StinpConfig, stage: int) -> None:
        super().__init__()
        self.units, self.gates = nn.ModuleDict(), nn.ModuleDict()
        counts = {name: UNITS[config.depth(name)][stage] for name in stream_names(config.streams)}
        self.length, width = max(counts.values()), 64 << stage
        for name, count in counts.items():
            is_deep = config.depth(name) > 18
            channels = width * (4 if is_deep else 1) // 2 if stage else 64
            form = "T(S)" if name == "motion" else ("S+T", "S+T(S)")[config.version - 1]
            for index in range(count):
                is_changed = index == 1 or config.units == "all"
                if is_changed and name == "appearance" and index < counts.get("motion", 0):
                    self.gates[str(index)] = Gate(channels, not config.literal, multiply=True)
                stride = 2 if stage and not index else 1
                unit = Unit(
                    channels, width, stride, is_deep, form if is_changed else "S", config.time_norm
                )
                self.units[f"{name}_{index}"], channels = unit, unit.channels

    def forward(self, streams: Layers) -> Layers:
        for index in map(str, range(self.length)):
            gated = dict(streams)
            if index in self.gates:
                gated["appearance"] = self.gates[index](streams["appearance"], streams["motion"])
            streams = dict(streams)
            for name, x in streams.items():
                if (key := f"{name}_{index}") in self.units:  # the shallower ResNet ends sooner
                    streams[name] = self.units[key](x, gated[name])
        return streams


class Stinp(TwoStream):
    architecture = "stinp"
    config: StinpConfig

    def __init__(self, config: StinpConfig) -> None:
        super().__init__()
        self.config, self.names = config, stream_names(config.streams)
        flow = Sampling.flow if "motion" in self.names else None
        self.sampling = Sampling(frames=FRAMES, size=config.size, flow=flow, flow_stack=FLOW_STACK)
        self.stages = nn.Sequential(Stem(self.names), *(Stage(config, i) for i in range(4)))
        self.feature = tuple(f"{name}_pool" for name in self.names)
        self.classified = {BRANCHES[name]: (f"{name}_pool",) for name in self.names}

    def prepare(self, rgb: Tensor, flow: Tensor) -> Layers:
        streams = {"appearance": normalise(rgb)} if "appearance" in self.names else {}
        if "motion" in self.names:
            fields = squash(flow).transpose(1, 2).flatten(1, 2)  # u, v, u, v, ...
            fields = nn.functional.interpolate(fields, rgb.shape[3:], mode="bilinear")
            stacks = fields.movedim(1, -1).unfold(3, 2 * FLOW_STACK, 2)
            streams["motion"] = stacks.movedim(3, 1).contiguous().movedim(-1, 1)
        return streams

    def read_out(self, streams: Layers) -> Layers:
        return {f"{name}_pool": x.mean(dim=(2, 3, 4)) for name, x in streams.items()}
