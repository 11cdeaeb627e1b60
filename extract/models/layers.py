"""The building blocks that Res-C3D and STINP share."""

import torch
from torch import Tensor, nn

Triple = tuple[int, int, int]


class Conv(nn.Conv3d):
    """A convolution that keeps the size, and leaves drawing its weights to `seed_weights`."""

    def __init__(
        self, channels_in: int, channels_out: int, kernel: Triple, stride: int = 1, gain: float = 1
    ) -> None:
        padding = (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
        super().__init__(
            channels_in, channels_out, kernel, (1, stride, stride), padding, bias=False
        )
        self.gain = gain

    def reset_parameters(self) -> None:
        pass


class Dense(nn.Linear):
    """A linear layer that leaves drawing its weights to `seed_weights`."""

    def reset_parameters(self) -> None:
        pass


class ConvNorm(nn.Module):
    """A convolution and its batch norm: the unit that the fast paths replace."""

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.conv: nn.Module = conv
        self.norm = nn.BatchNorm3d(conv.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.norm(self.conv(x))
        return out

    def folded(self) -> tuple[Tensor, Tensor]:
        """Return the kernel and bias of the one convolution that equals this in inference."""
        norm = self.norm
        assert norm.running_var is not None and norm.running_mean is not None
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        kernel = self.conv.get_parameter("weight") * scale.view(-1, 1, 1, 1, 1)
        return kernel.detach(), (norm.bias - norm.running_mean * scale).detach()


class Strength(nn.Module):
    """A factor for each channel. At 1 a formula is the paper's; at 0 it changes nothing."""

    def __init__(self, channels: int, learned: bool) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.ones(channels, 1, 1, 1), requires_grad=learned)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.value


class PaddedIdentity(nn.Module):
    """Passes its input on, with zeros as the further channels (He et al.'s option A)."""

    def __init__(self, channels_out: int) -> None:
        super().__init__()
        self.channels_out = channels_out

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x, [0] * 7 + [self.channels_out - x.shape[1]])


class Gate(Strength):
    """Lets the other stream into this one."""

    def __init__(self, channels: int, learned: bool, multiply: bool) -> None:
        super().__init__(channels, learned)
        self.multiply = multiply

    def forward(self, own: Tensor, other: Tensor) -> Tensor:  # type: ignore[override]
        if self.multiply:
            return own * torch.addcmul(1 - self.value, other, self.value)  # equation 5
        return torch.addcmul(own, other, self.value)  # equation 2
