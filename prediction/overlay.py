"""`--overlay`: the video as a player shows it, without sound, under a strip with its labels."""

import itertools
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

import av
import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont, ImageOps

from tbrnet.extract.video.clip import open_source
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.ethograms import Ethogram
from tbrnet.features.runtime.files import replacing
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.spec import Sampling

SIDE = 720  # the short side of a larger video
NARROWEST = 480  # a smaller video is enlarged, so that its labels fit
FRAMES_AT_ONCE = 32
TICK = Fraction(1, 10_000)


def write_overlay(video: Video, ethogram: Ethogram, fps: float, path: Path) -> None:
    # A stride keeps the decoder going from one batch of frames to the next.
    sampling = replace(Sampling(size=SIDE, flow=None, framing="squeeze", stride=1.0), fps=fps)
    source = open_source(Path(video.path), sampling, lambda: None)
    first = max(0, int(np.searchsorted(source.times, ethogram.start + 1e-3)) - 1)
    (sample,) = source.read([first]).values()  # which may correct the times
    height, width = sample.image.shape[:2]
    scale = max(1.0, NARROWEST / max(height, width))
    size = 2 * round(width * scale / 2) or 2, 2 * round(height * scale / 2) or 2
    starts, ends = np.array([(own.start, own.end) for own in ethogram.intervals]).T
    numbers = range(first, int(np.searchsorted(source.times, ethogram.end)))
    with replacing(path) as partial, av.open(str(partial), "w", format="mp4") as container:
        stream = container.add_stream("libx264", options={"preset": "veryfast"}, time_base=TICK)
        context = stream.codec_context
        context.width, context.height = size[0], size[1] + _strip("", size[0]).height
        batches = itertools.batched(numbers, FRAMES_AT_ONCE, strict=False)
        for batch in progress(batches, "Overlay", len(numbers), size=len):
            for number, read in sorted(source.read(list(batch)).items()):
                time = float(source.times[number])
                shown = np.flatnonzero((starts <= time + 1e-3) & (time + 1e-3 < ends))
                strip = _strip(" + ".join(ethogram.intervals[i].label for i in shown), size[0])
                picture = ImageOps.pad(Image.fromarray(read.image), size)
                pixels = np.vstack([np.asarray(part, np.uint8) for part in (strip, picture)])
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame.pts, frame.time_base = round(time / TICK), TICK
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


@lru_cache(maxsize=64)
def _strip(text: str, width: int) -> Image.Image:
    height = 2 * max(16, width // 40)
    strip = Image.new("RGB", (width, height))
    font = ImageFont.truetype(findfont("DejaVu Sans"), 0.6 * height)
    line = " ".join(text.split())
    ImageDraw.Draw(strip).text((height / 4, height / 2), line, "white", font, anchor="lm")
    return strip
