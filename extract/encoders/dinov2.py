"""A frozen DINOv2-S that looks where things move."""

import torch
from torch import Tensor, nn

from tbrnet.extract.encoders.base import Layers, flow_picture, normalise
from tbrnet.extract.encoders.image_models import ImageConfig, ImageModel
from tbrnet.extract.video.sampling import Sampling

NAME = "vit_small_patch14_dinov2.lvd142m"
PATCH = 14
REACH = 2.5  # standard deviations of the motion's place that the zoom keeps, each way
MOST_ZOOM = 2


class Dinov2(ImageModel):
    """For a frame, and for four pictures of flow: the class token ‖ the mean moving token."""

    reads_card = False  # it learned from no labels

    def __init__(self, config: ImageConfig) -> None:
        super().__init__(NAME, config, dynamic_img_size=True)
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
