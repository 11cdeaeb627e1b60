"""Encoders around a frozen, pretrained backbone: an image model, DINOv2, or a video model."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tbrnet.extract.models.base import (
    Encoder,
    Layers,
    flow_picture,
    named_hash,
    normalise,
    stream_names,
)
from tbrnet.features.store.spec import Sampling

PATCH = 14
REACH = 2.5  # standard deviations of the motion's place that the zoom keeps, each way
MOST_ZOOM = 2


@dataclass(frozen=True)
class ImageConfig:
    streams: str


class Frozen(Encoder):
    """`blueprint` has all that it takes to build the backbone again with no download."""

    architecture: str
    model: Any
    mean: Any
    std: Any
    blueprint: dict[str, Any]

    def backbone_weights(self) -> dict[str, Tensor]:
        return dict(self.model.state_dict())


class ImageModel(Frozen):
    """Any timm model with its own preprocessing: the pooled output for one frame a segment."""

    architecture = "timm"

    def __init__(self, model: Any, config: ImageConfig) -> None:
        super().__init__()
        self.model, self.config, self.names = model, config, stream_names(config.streams)
        own = model.pretrained_cfg
        self.mean, self.std = own["mean"], own["std"]
        self.sampling = Sampling(
            frames=1,
            size=own["input_size"][-1],
            crop_share=min(1.0, own.get("crop_pct") or Sampling.crop_share),
            flow=Sampling.flow if "motion" in self.names else None,
        )

    def forward(self, rgb: Tensor, flow: Tensor) -> Layers:
        layers = {}
        for name in self.names:
            x = normalise(rgb, self.mean, self.std) if name == "appearance" else flow_picture(flow)
            images = x.transpose(1, 2).flatten(0, 1)
            images = nn.functional.interpolate(images, self.sampling.size, mode="bilinear")
            features = self.model(images)
            layers[f"{name}_pool"] = features.unflatten(0, (len(x), -1)).mean(dim=1)
        return layers


class Dinov2(ImageModel):
    """For a frame, and for four pictures of flow: the class token ‖ the mean moving token."""

    architecture = "dinov2"

    def __init__(self, model: Any, config: ImageConfig) -> None:
        super().__init__(model, config)
        self.sampling = Sampling(frames=1, size=224, flow=self.sampling.flow, flow_stack=4)

    def forward(self, rgb: Tensor, flow: Tensor) -> Layers:
        pictures, layers = flow_picture(flow), {}
        # Without flow this is zero, and every token counts alike.
        speed = pictures[:, 2:].detach().sum(dim=2) / max(1, flow.shape[2])
        if "appearance" in self.names:
            frames = normalise(rgb[:, :, 0], self.mean, self.std)
            layers["appearance_pool"] = self.pooled(frames, speed)
        if "motion" in self.names:
            zoomed = zoom_to_motion(pictures.transpose(1, 2).flatten(1, 2), speed[:, 0])
            zoomed = zoomed.unflatten(1, (-1, 3)).flatten(0, 1)
            each = self.pooled(zoomed, zoomed[:, 2:].detach())
            layers["motion_pool"] = each.unflatten(0, (len(flow), -1)).mean(dim=1)
        return layers

    def pooled(self, images: Tensor, speed: Tensor) -> Tensor:
        """`speed` is (image, 1, height, width), at any size. It weighs the patches' tokens."""
        tokens = self.model.forward_features(images).float()
        weights = nn.functional.adaptive_avg_pool2d(speed, images.shape[-1] // PATCH).flatten(1)
        weights = nn.functional.normalize(weights + 1e-3, p=1, dim=1)
        return torch.cat([tokens[:, 0], (tokens[:, 1:] * weights[..., None]).sum(dim=1)], dim=1)


def zoom_to_motion(images: Tensor, speed: Tensor) -> Tensor:
    """Enlarge each image around its (side, side) `speed`. A far person fills too few patches."""
    energy = speed**2 + 1e-4
    shares = nn.functional.normalize(torch.stack([energy.sum(1), energy.sum(2)], dim=1), p=1, dim=2)
    side = speed.shape[-1]
    places = (2 * torch.arange(side, device=speed.device) + 1) / side - 1  # pixels' middles
    centres = (shares * places).sum(dim=2, keepdim=True)  # (image, x or y, 1)
    spread = (shares * (places - centres) ** 2).sum(dim=2, keepdim=True).sqrt()
    half = (REACH * spread.amax(dim=1, keepdim=True)).clamp(1 / MOST_ZOOM, 1)
    x, y = (centres.clamp(half - 1, 1 - half) + half * places).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=-1)
    return nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


class VideoModel(Frozen):
    """A video model from transformers, such as VideoMAE or V-JEPA 2: its mean token."""

    architecture = "transformers"

    def __init__(self, model: Any, sampling: Sampling, mean: Any, std: Any) -> None:
        super().__init__()
        self.model, self.sampling, self.mean, self.std = model, sampling, mean, std
        can_skip = "skip_predictor" in inspect.signature(model.forward).parameters
        self.arguments = {"skip_predictor": True} if can_skip else {}

    def named_hashes(self) -> Iterator[str]:
        """An older transformers may have kept the names that the checkpoint has."""
        yield from super().named_hashes()
        as_saved = {f"model.{name}": x for name, x in self.backbone_weights().items()}
        yield named_hash(as_saved, self.fingerprinted)

    def backbone_weights(self) -> dict[str, Tensor]:
        """These have a checkpoint's names, which later versions of transformers still read."""
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self.model, self.model.state_dict()))

    def forward(self, rgb: Tensor, flow: Tensor) -> Tensor:
        frames = normalise(rgb, self.mean, self.std).transpose(1, 2)
        tokens: Tensor = self.model(frames, **self.arguments).last_hidden_state
        return tokens.mean(dim=1)


class ClipModel(Frozen):
    """A video classifier from torchvision, without its last layer."""

    architecture = "torchvision"

    def __init__(self, model: nn.Module, sampling: Sampling, mean: Any, std: Any) -> None:
        super().__init__()
        self.model, self.sampling, self.mean, self.std = model, sampling, mean, std
        self.fingerprinted = [mean, std]

    def forward(self, rgb: Tensor, flow: Tensor) -> Tensor:
        features: Tensor = self.model(normalise(rgb, self.mean, self.std))
        return features
