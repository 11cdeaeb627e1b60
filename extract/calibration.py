"""Measuring, once for a store, the range of each convolution's input in int8. It reads no label."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tbrnet.extract.inference import Inference, quantisable
from tbrnet.extract.samples import made_up_frames, spread
from tbrnet.extract.video.clip import Clip, Crop
from tbrnet.extract.video.geometry import Image
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import OptionError, UserError
from tbrnet.features.progress import progress

VIDEOS = 32
MADE_UP = 8  # segments beside theirs: still videos alone would leave motion no range
COVERED = 0.9  # the share of segments with no value clipped; the rarest peaks cost every step


def calibrate(
    exact: Inference, videos: Sequence[Video], readers: Readers
) -> tuple[list[list[float]], list[str]]:
    """Return a range for each of `exact`'s convolutions, and the hashes of the videos used."""
    layers = quantisable(exact.network)
    if not layers:
        raise OptionError("--precision int8 is for Res-C3D and STINP. Try bfloat16.")
    peaks: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def observe(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        peaks[layer].append(torch.stack([-inputs[0].min(), inputs[0].max()]).clamp(min=0))

    for layer in layers:
        layer.register_forward_pre_hook(observe)
    segments, used = _segments(exact, videos, readers)
    for segment in progress(segments, "Calibrating"):
        exact.layers(*segment)
    ends = [torch.stack(seen).quantile(COVERED, dim=0).tolist() for seen in peaks.values()]
    return [[-float(f"{below:.3g}"), float(f"{above:.3g}")] for below, above in ends], used


def _segments(
    exact: Inference, videos: Sequence[Video], readers: Readers
) -> tuple[list[tuple[Image, NDArray[np.int8]]], list[str]]:
    """Return the middle segments of some videos, cropped, and those videos' hashes."""
    sampling, chosen = replace(exact.sampling, segments=1), spread(videos, VIDEOS)
    segments, used, cause = [], [], ""
    for video, clip in zip(chosen, readers.map(chosen, sampling), strict=True):
        if isinstance(clip, Clip):
            segments.append(Crop().apply(clip.rgb, clip.flow, sampling.size))
            used.append(video.content)
        else:
            cause = f"{video.name}: {clip}"
    if not used:
        raise UserError(f"No video could be read ({cause}).")
    for rgb, flow in made_up_frames(MADE_UP, sampling, np.random.default_rng(0)):
        segments.append(
            (rgb.repeat(sampling.frames, 0)[None], flow.repeat(sampling.flows, 0)[None])
        )
    return segments, used
