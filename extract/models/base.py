"""What every encoder is: the frames and flow that it needs, and segments in, features out."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tbrnet.features.dataset.identity import bytes_hash
from tbrnet.features.runtime.files import digest
from tbrnet.features.store.spec import Sampling

Layers = dict[str, Tensor]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Encoder(nn.Module):
    """A network that turns a video's segments into features. Subclass it, and write `forward`.

    Attributes:
        sampling: The frames and the flow that `forward` gets.
        feature: The layers that are joined into the stored feature. Empty means all.
        trained_on: Which of "UCF101", "HMDB51" and "Kinetics" gave the weights their labels.
        fingerprinted: Whatever else than its weights and sampling shapes a feature, fit for JSON.

    Example:
        >>> class MeanColour(tbrnet.Encoder):
        ...     sampling = tbrnet.Sampling(frames=1, size=32, flow=None)
        ...
        ...     def forward(self, rgb, flow):
        ...         return rgb.mean(dim=(2, 3, 4))
        >>> tbrnet.extract_features("videos", "colour.zarr", encoder=MeanColour())
    """

    sampling: Sampling = Sampling()
    feature: tuple[str, ...] = ()
    trained_on: tuple[str, ...] = ()
    fingerprinted: object = None

    def forward(self, rgb: Tensor, flow: Tensor) -> Tensor | Layers:
        """Encode segments as (segment, width), or as several such layers by name.

        `rgb` is (segment, 3, frame, height, width), from 0 to 1.
        `flow` is (segment, 2, flow, height, width): pixels a step at a crop of 112.
        """
        raise NotImplementedError

    def weights_hash(self) -> str:
        """Hash the weights without their names or order, which libraries change."""
        each = [
            f"{tuple(x.shape)}{hashlib.sha256(_bytes(x)).hexdigest()}"
            for x in self.state_dict().values()
        ]
        return bytes_hash("".join([digest(self.fingerprinted), *sorted(each)]).encode())

    def named_hashes(self) -> Iterator[str]:
        """Yield the hashes, of names and weights, that a store of format 1 may know it by."""
        yield named_hash(self.state_dict(), self.fingerprinted)


def named_hash(weights: Mapping[str, Tensor], fingerprinted: object) -> str:
    hashed = hashlib.sha256()
    if fingerprinted is not None:
        hashed.update(digest(fingerprinted).encode())
    for name, tensor in sorted(weights.items()):
        hashed.update(f"{name}{tuple(tensor.shape)}".encode())
        hashed.update(_bytes(tensor))
    return hashed.hexdigest()[:32]


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class TwoStream(Encoder):
    """An encoder that can be trained: stages that carry an appearance and a motion stream."""

    architecture: str
    config: Any  # a dataclass that, with `architecture`, rebuilds the network
    stages: nn.Sequential  # each takes and gives activations by stream
    #: The layers that each classifier reads.
    classified: dict[str, tuple[str, ...]]

    def weights_hash(self) -> str:
        """These names are tbrnet's own, so they count."""
        return named_hash(self.state_dict(), self.fingerprinted)

    def prepare(self, rgb: Tensor, flow: Tensor) -> Layers:
        """Return the first stage's input."""
        raise NotImplementedError

    def read_out(self, streams: Layers) -> Layers:
        """Turn the last stage's activations into flat layers."""
        raise NotImplementedError

    def forward(self, rgb: Tensor, flow: Tensor) -> Layers:
        return self.read_out(self.stages(self.prepare(rgb, flow)))


def stream_names(streams: str) -> tuple[str, ...]:
    return ("appearance", "motion") if streams == "both" else (streams,)


def normalise(
    rgb: Tensor, mean: tuple[float, ...] = IMAGENET_MEAN, std: tuple[float, ...] = IMAGENET_STD
) -> Tensor:
    shape = (3, *[1] * (rgb.ndim - 2))
    return (rgb - rgb.new_tensor(mean).view(shape)) / rgb.new_tensor(std).view(shape)


def flow_picture(flow: Tensor) -> Tensor:
    """Draw flow as (u, v, length)."""
    u, v = flow.unbind(1)
    picture = torch.stack([u, v, (u * u + v * v).sqrt()], dim=-1).movedim(-1, 1)
    return squash(picture)


def squash(flow: Tensor) -> Tensor:
    """Bring flow into the range of a normalised photograph."""
    return 2.5 * torch.tanh(flow / 3)


def seed_weights(network: nn.Module, seed: int) -> None:
    """Draw He-uniform kernels from integers, so that every machine gets the same bits."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.Conv3d | nn.Linear):
                draws = torch.empty(layer.weight.shape).random_(
                    -(2**15), 2**15, generator=generator
                )
                bound = (6 / layer.weight[0].numel()) ** 0.5 * getattr(layer, "gain", 1.0)
                layer.weight.copy_(draws.add_(0.5).mul_(bound / 2**15))
                if layer.bias is not None:
                    layer.bias.zero_()
