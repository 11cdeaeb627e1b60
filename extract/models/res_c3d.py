"""TBRNet's encoder: two Res-C3D streams, with motion gating appearance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tbrnet.extract.models.base import Layers, TwoStream, flow_picture, normalise, stream_names
from tbrnet.extract.models.layers import Conv, ConvNorm, Dense, Gate, PaddedIdentity, Strength
from tbrnet.features.store.spec import Sampling

CONVOLUTIONS = (1, 1, 2, 2, 2)  # in each stage


@dataclass(frozen=True, kw_only=True)
class ResC3DConfig:
    widths: tuple[int, ...] = (64, 128, 256, 512, 512)
    fc_width: int = 4096
    size: int = 112
    streams: str = "both"
    shortcuts: bool = True
    connection: str = "multiply"
    literal: bool = False  # hold gates and identity shortcuts at 1, as the paper writes them
    padded_shortcuts: bool = False  # where a stage widens, add zero channels and not a projection


def tiny_config() -> ResC3DConfig:
    return ResC3DConfig(widths=(8, 16, 16, 32, 32), fc_width=64, size=48)


class Unit(nn.Module):
    """One stream's part of a stage: `relu(pool(shortcut(x) + branch(x')))`."""

    def __init__(self, config: ResC3DConfig, stage: int) -> None:
        super().__init__()
        channels, width = (3, *config.widths)[stage], config.widths[stage]
        layers: list[nn.Module] = [ConvNorm(Conv(channels, width, (3, 3, 3)))]
        for _ in range(CONVOLUTIONS[stage] - 1):
            layers += [nn.ReLU(inplace=True), ConvNorm(Conv(width, width, (3, 3, 3)))]
        self.branch = nn.Sequential(*layers)
        self.shortcut: nn.Module | None = None
        if config.shortcuts and stage > 0:
            if channels == width:
                self.shortcut = Strength(width, learned=not config.literal)
            elif config.padded_shortcuts:
                self.shortcut = PaddedIdentity(width)
            else:
                self.shortcut = Conv(channels, width, (1, 1, 1), gain=0.5)
        self.pool: nn.Module = nn.MaxPool3d((2 if stage else 1, 2, 2), ceil_mode=True)

    def forward(self, x: Tensor, branch_input: Tensor) -> Tensor:
        total = self.branch(branch_input)
        if self.shortcut is not None:
            total += self.shortcut(x)
        return torch.relu(self.pool(total))  # the two commute, and pooling first is less work


class Stage(nn.Module):
    """Both streams' units, and the connection between them (Table 2)."""

    def __init__(self, config: ResC3DConfig, stage: int) -> None:
        super().__init__()
        self.units = nn.ModuleDict({n: Unit(config, stage) for n in stream_names(config.streams)})
        self.gates = nn.ModuleDict()
        words = config.connection.split("-")
        self.direct = "direct" in words  # the shortcut carries the gated input too
        if stage > 0 and config.streams == "both" and config.connection != "none":
            gated = next((word for word in words if word in ("motion", "both")), "appearance")
            for name in stream_names(gated):
                channels = config.widths[stage - 1]
                self.gates[name] = Gate(channels, not config.literal, "multiply" in words)

    def forward(self, streams: Layers) -> Layers:
        outputs = {}
        for name, unit in self.units.items():
            x = gated = streams[name]
            if name in self.gates:
                gated = self.gates[name](x, streams["motion" if name != "motion" else "appearance"])
            outputs[name] = unit(gated if self.direct else x, gated)
        return outputs


class ResC3D(TwoStream):
    architecture = "res-c3d"
    config: ResC3DConfig

    def __init__(self, config: ResC3DConfig) -> None:
        super().__init__()
        self.config, names = config, stream_names(config.streams)
        flow = Sampling.flow if "motion" in names else None
        self.sampling = Sampling(size=config.size, flow=flow)
        self.stages = nn.Sequential(*(Stage(config, i) for i in range(len(CONVOLUTIONS))))
        flat, width = config.widths[-1] * math.ceil(config.size / 32) ** 2, config.fc_width
        self.fc6 = nn.ModuleDict({name: Dense(flat, width) for name in names})
        self.fc7 = nn.ModuleDict({name: Dense(width, width) for name in names})
        self.dropout = nn.Dropout(0.0)  # a training recipe sets the rate
        self.classified = {name: (f"{name}_fc7",) for name in names}
        self.feature = (f"{names[0]}_fc7",)
        if len(names) == 2:
            self.feature = self.classified["fused"] = ("appearance_fc6", "motion_fc7")

    def prepare(self, rgb: Tensor, flow: Tensor) -> Layers:
        streams = {}
        if "appearance" in self.fc6:
            streams["appearance"] = normalise(rgb)
        if "motion" in self.fc6:
            streams["motion"] = flow_picture(flow)
        return streams

    def read_out(self, streams: Layers) -> Layers:
        layers = {}
        for name, x in streams.items():
            layers[f"{name}_conv5"] = x = x.flatten(1)
            layers[f"{name}_fc6"] = x = self.fc6[name](x).relu()
            if name in self.fc7:
                layers[f"{name}_fc7"] = self.fc7[name](self.dropout(x)).relu()
        return layers
