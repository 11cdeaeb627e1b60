"""TV-L1 optical flow (Zach, Pock and Bischof, 2007), batched in torch for any device.

The parameters are OpenCV's defaults. It leaves out OpenCV's early exit, so that a pair's flow does
not depend on the rest of its batch, and takes fewer iterations to make up for it.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tbrnet.extract.video.clip import Clip
from tbrnet.extract.video.flow import pack
from tbrnet.features.runtime.devices import Batcher

TAU, LAMBDA, THETA = 0.25, 0.15, 0.3
SCALES, SCALE_STEP, SMALLEST_SIDE = 5, 0.8, 16
WARPS, ITERATIONS, MEDIAN = 5, 30, 5
CPU_PAIRS = 4  # at a time, to stay in the cache
GPU_PAIRS = 256


@torch.inference_mode()
def tvl1(pairs: Tensor) -> Tensor:
    """Return (pair, 2, height, width) flow for grey (pair, 2, height, width) from 0 to 255."""
    pyramid = [pairs]
    for _ in range(SCALES - 1):
        size = [round(side * SCALE_STEP) for side in pyramid[-1].shape[2:]]
        if min(size) >= SMALLEST_SIDE:
            pyramid.append(functional.interpolate(pyramid[-1], size, mode="bilinear"))
    flow = torch.zeros_like(pyramid[-1])
    for images in reversed(pyramid):
        flow = functional.interpolate(flow, images.shape[2:], mode="bilinear") / SCALE_STEP
        flow = _refine(images[:, :1], images[:, 1:], flow)
    return flow


def _refine(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    height, width = first.shape[2:]
    edged = functional.pad(second, [1] * 4, mode="replicate")
    slopes = (
        edged[..., 1:-1, 2:] - edged[..., 1:-1, :-2],
        edged[..., 2:, 1:-1] - edged[..., :-2, 1:-1],
    )
    sampled = torch.cat([second, slopes[0] / 2, slopes[1] / 2], dim=1)
    rows, columns = (torch.arange(side, device=first.device) for side in (height, width))
    places = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))
    to_grid = 2 / first.new_tensor([width - 1, height - 1])
    dual_x, dual_y, along_x, along_y = (torch.zeros_like(flow) for _ in range(4))
    for _ in range(WARPS):
        grid = (places + flow).movedim(1, -1) * to_grid - 1
        warped = functional.grid_sample(sampled, grid, "bicubic", align_corners=True)
        slope = warped[:, 1:].contiguous()
        reach = -1 / slope.square().sum(dim=1, keepdim=True).clamp(min=1e-7)
        constant = warped[:, :1] - first - (slope * flow).sum(dim=1, keepdim=True)
        windows = functional.pad(flow, [MEDIAN // 2] * 4, mode="replicate")
        windows = windows.unfold(2, MEDIAN, 1).unfold(3, MEDIAN, 1).flatten(4)
        flow = windows.median(dim=4).values.contiguous()
        for _ in range(ITERATIONS):
            residual = constant.addcmul(slope[:, :1], flow[:, :1])
            residual.addcmul_(slope[:, 1:], flow[:, 1:])
            flow.addcmul_(slope, residual.mul_(reach).clamp_(-LAMBDA * THETA, LAMBDA * THETA))
            flow.add_(dual_x, alpha=THETA).add_(dual_y, alpha=THETA)  # and so on: the divergence
            flow[..., 1:].sub_(dual_x[..., :-1], alpha=THETA)
            flow[..., 1:, :].sub_(dual_y[..., :-1, :], alpha=THETA)
            torch.sub(flow[..., 1:], flow[..., :-1], out=along_x[..., :-1])
            torch.sub(flow[..., 1:, :], flow[..., :-1, :], out=along_y[..., :-1, :])
            damping = along_x.square().addcmul_(along_y, along_y).sqrt_().mul_(TAU / THETA).add_(1)
            dual_x.add_(along_x, alpha=TAU / THETA).div_(damping)
            dual_y.add_(along_y, alpha=TAU / THETA).div_(damping)
    return flow


def with_flow(clip: Clip, device: str) -> Clip:
    """Replace the grey pairs that a reader has left in `clip.flow` with their flow."""
    assert clip.pending is not None
    greys = torch.from_numpy(clip.flow.view(np.uint8)).flatten(0, 1).movedim(-1, 1)
    batcher = Batcher(CPU_PAIRS if device == "cpu" else GPU_PAIRS, "pair of frames")
    flows = batcher.map(lambda b: tvl1(greys[b].to(device).float().contiguous()).cpu(), len(greys))
    fields = torch.cat(flows).movedim(1, -1).contiguous().numpy()
    packed = [pack(field, scale) for field, scale in zip(fields, clip.pending.flat, strict=True)]
    return replace(clip, flow=np.reshape(packed, clip.flow.shape), pending=None)
