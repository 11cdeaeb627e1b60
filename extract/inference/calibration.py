"""Measuring, once for a store, each convolution's input for int8. It reads no label."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tbrnet.extract.inference.engine import Inference, quantisable
from tbrnet.extract.inference.int8 import Calibration
from tbrnet.extract.video.clip import Crop
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.samples import made_up_frames, readable, spread
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import OptionError
from tbrnet.features.runtime.progress import progress

VIDEOS = 32
COVERED = 0.9  # the share of segments with no value clipped; the rarest peaks cost every step
MADE_UP = 4  # segments that move fast: still videos alone would leave motion no range
TOO_STILL = 1 / 3  # a range below this share of theirs is replaced by theirs
QUIETEST = 1 / 32  # of the loudest channel: one that is silent here may not be in other videos


def calibrate(
    exact: Inference, videos: Sequence[Video], readers: Readers
) -> tuple[tuple[list[Any], ...], list[str]]:
    """Return the calibration of each of `exact`'s convolutions, and the videos' hashes."""
    layers, sampling = quantisable(exact.network), replace(exact.sampling, segments=1)
    if not layers:
        raise OptionError("--precision int8 is for Res-C3D and STINP. Try bfloat16.")
    seen: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def observe(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].movedim(1, -1).flatten(0, -2)
        seen[layer].append(torch.stack([-x.amin(dim=0), x.amax(dim=0), x.mean(dim=0)]).cpu())

    for layer in layers:
        layer.register_forward_pre_hook(observe)
    real, used = [], []
    for video, clip in readable(videos, spread(videos, VIDEOS), sampling, readers):
        real.append(Crop().apply(clip.rgb, clip.flow, sampling.size))
        used.append(video.content)
    made_up = [
        (rgb.repeat(sampling.frames, 0)[None], flow.repeat(sampling.flows, 0)[None])
        for rgb, flow in made_up_frames(MADE_UP, sampling, np.random.default_rng(0))
    ]
    for segment in progress(made_up + real, "Calibrating"):
        exact.layers(*segment)
    measured = (summed_up(torch.stack(seen[x]), x.largest_weights) for x in layers)
    return tuple(calibration.to_json() for calibration in measured), used


def summed_up(seen: Tensor, largest_weights: Tensor) -> Calibration:
    """`seen` is (segment, 3, channel): the depth below 0, the height above it, and the mean.

    A few loud channels would leave the rest few levels. The scales share that unevenness out
    between the inputs and the weights (Xiao et al.'s SmoothQuant).
    """

    def evened(sizes: Tensor) -> Tensor:
        return sizes.clamp(min=QUIETEST * float(sizes.max()) + 1e-12)

    peaks = seen[:, :2].clamp(min=0)
    scales = (evened(peaks.amax(dim=(0, 1))) / evened(largest_weights)).sqrt()
    scales /= scales.max()
    ends = (peaks / scales).amax(dim=2)
    moving, usual = ends[:MADE_UP].amax(dim=0), ends[MADE_UP:].quantile(COVERED, dim=0)
    ends = torch.where(usual < TOO_STILL * moving, moving, usual)
    below, above = (float(f"{end:.3g}") for end in ends.tolist())
    above = max(above, 1e-6)
    means = seen[MADE_UP:, 2].mean(dim=0) / scales / (above + below)
    return Calibration(-below, above, scales, means.clamp(-1, 1))
