"""Measuring, once for a store, the range of each convolution's input in int8. It reads no label."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from tbrnet.extract.inference import Inference, quantisable
from tbrnet.extract.samples import made_up_frames, readable, spread
from tbrnet.extract.video.clip import Crop
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import OptionError
from tbrnet.features.progress import progress

VIDEOS = 32
COVERED = 0.9  # the share of segments with no value clipped; the rarest peaks cost every step
MADE_UP = 4  # segments that move fast: still videos alone would leave motion no range
TOO_STILL = 1 / 3  # a range below this share of theirs is replaced by theirs


def calibrate(
    exact: Inference, videos: Sequence[Video], readers: Readers
) -> tuple[list[list[float]], list[str]]:
    """Return a range for each of `exact`'s convolutions, and the hashes of the videos used."""
    layers, sampling = quantisable(exact.network), replace(exact.sampling, segments=1)
    if not layers:
        raise OptionError("--precision int8 is for Res-C3D and STINP. Try bfloat16.")
    peaks: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def observe(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        peaks[layer].append(torch.stack([-inputs[0].min(), inputs[0].max()]).clamp(min=0))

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
    seen = torch.stack([torch.stack(own) for own in peaks.values()])  # (layer, segment, end)
    moving, usual = seen[:, :MADE_UP].amax(dim=1), seen[:, MADE_UP:].quantile(COVERED, dim=1)
    ends = torch.where(usual < TOO_STILL * moving, moving, usual).tolist()
    return [[-float(f"{below:.3g}"), float(f"{above:.3g}")] for below, above in ends], used
