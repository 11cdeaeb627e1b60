"""Measuring, once for a store, the range of each convolution's input in int8. It reads no label."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tbrnet.extract.inference import Inference, quantisable
from tbrnet.extract.samples import spread
from tbrnet.extract.video.clip import Clip, Crop
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import OptionError, UserError
from tbrnet.features.progress import progress

VIDEOS = 32
HEADROOM = 1.25  # later videos may be brighter or quicker than these


def calibrate(
    exact: Inference, videos: Sequence[Video], readers: Readers
) -> tuple[list[list[float]], list[str]]:
    """Return a range for each of `exact`'s convolutions, and the hashes of the videos used."""
    layers = quantisable(exact.network)
    if not layers:
        raise OptionError("--precision int8 is for Res-C3D and STINP. Try bfloat16.")
    ranges = {layer: [0.0, 0.0] for layer in layers}

    def observe(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        (low, high), seen = torch.aminmax(inputs[0]), ranges[layer]  # type: ignore[index]
        seen[:] = min(seen[0], float(low)), max(seen[1], float(high))

    for layer in layers:
        layer.register_forward_pre_hook(observe)
    sampling, used, cause = exact.sampling, [], ""
    for video in progress(spread(videos, VIDEOS), "Calibrating"):
        clip = readers.read(video, sampling, sampling.segments // 2)
        if isinstance(clip, Clip):
            exact.layers(*Crop().apply(clip.rgb, clip.flow, sampling.size))
            used.append(video.content)
        else:
            cause = f"{video.name}: {clip}"
    if not used:
        raise UserError(f"No video could be read ({cause}).")
    return [[float(f"{HEADROOM * end:.3g}") for end in ends] for ends in ranges.values()], used
