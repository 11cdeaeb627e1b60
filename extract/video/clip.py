"""One video as an encoder needs it: the sampled frames and their flow."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.video.file import VideoFile
from tbrnet.extract.video.flow import DIS_PRESETS, estimator, pack
from tbrnet.extract.video.folder import FrameFolder, ImageStack
from tbrnet.extract.video.geometry import Frame, Image
from tbrnet.extract.video.sampling import FLOW_CROP, Choice, Sampling
from tbrnet.features.dataset import signatures
from tbrnet.features.dataset.frames import is_stack
from tbrnet.features.dataset.identity import hashes_of, stamp_of
from tbrnet.features.dataset.lookalikes import LOOK_HEIGHT, LOOK_WIDTH
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import VideoError

THUMBNAIL_HEIGHT = 96
# The frames of a signature, whatever the encoder. Most are among the default encoder's own.
SIGNED = Sampling(segments=signatures.MOMENTS, frames=4, flow=None, spacing="within")

Source = VideoFile | FrameFolder | ImageStack


@dataclass(frozen=True)
class Crop:
    """Where the square lies in the window, from 0 to 1 each way, and whether it is mirrored."""

    x: float = 0.5
    y: float = 0.5
    flip: bool = False

    def apply(
        self, rgb: Image, flow: NDArray[np.int8], size: int
    ) -> tuple[Image, NDArray[np.int8]]:
        """Crop arrays of shape (..., height, width, channel)."""
        flow = flow[self._square(flow.shape, min(size, FLOW_CROP))]
        rgb = rgb[self._square(rgb.shape, size)]
        if self.flip:
            rgb, flow = rgb[..., ::-1, :], flow[..., ::-1, :].copy()
            flow[..., 0] *= -1
        return np.ascontiguousarray(rgb), np.ascontiguousarray(flow)

    def _square(self, shape: tuple[int, ...], side: int) -> tuple[slice, ...]:
        top, left = int((shape[-3] - side) * self.y), int((shape[-2] - side) * self.x)
        leading = [slice(None)] * (len(shape) - 3)
        return (*leading, slice(top, top + side), slice(left, left + side))


@dataclass(frozen=True, kw_only=True)
class Clip:
    rgb: Image  # (segment, frame, height, width, 3)
    flow: NDArray[np.int8]  # (segment, flow, height, width, 2), as `flow.pack` gives it
    times: NDArray[np.float64]  # (segment, 2): start and end in seconds
    signature: str  # empty for a single segment
    #: For TV-L1, which runs on the encoder's device: `flow` holds grey pairs, and this their scale.
    pending: NDArray[np.float64] | None = None
    #: Whether a store of format 1 holds other frames, flow or times for this video or cut.
    is_reinterpreted: bool = False

    def thumbnail(self) -> bytes:
        """Return the middle frame as a JPEG."""
        frame = self.rgb[len(self.rgb) // 2, 0]
        size = (round(THUMBNAIL_HEIGHT * frame.shape[1] / frame.shape[0]), THUMBNAIL_HEIGHT)
        small = cv2.resize(frame, size, interpolation=cv2.INTER_AREA)
        return cv2.imencode(".jpg", small[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 70])[1].tobytes()

    def look(self) -> Image:
        """Return the median frame, tiny and grey: what clips of one recording share."""
        greys = [cv2.cvtColor(s[len(s) // 2], cv2.COLOR_RGB2GRAY) for s in self.rgb]
        size = (LOOK_WIDTH, LOOK_HEIGHT)
        tiny = [cv2.resize(grey, size, interpolation=cv2.INTER_AREA) for grey in greys]
        return np.asarray(np.median(np.array(tiny), axis=0), np.uint8).ravel()


def read_clip(
    video: Video,
    sampling: Sampling,
    segment: int | None = None,
    alive: Callable[[], None] = lambda: None,
) -> Clip:
    """Decode one video, or one of its segments. `alive` is called whenever the work advances."""
    stamp = stamp_of(video.path)
    source = _open(video.path, stamp, sampling, alive)
    frames: dict[int, Frame] = {}
    while True:  # a second time if decoding shows the header's count or times wrong
        choice = sampling.choose(source.times, video.start, video.end)
        signed = SIGNED.choose(source.times, video.start, video.end).frames
        if segment is not None:
            choice, signed = choice.only(segment), signed[:0]
        seen = set(choice.frames.ravel().tolist()) | set(choice.pairs.ravel().tolist())
        if not (lacking := seen.union(signed.ravel().tolist()) - frames.keys()):
            break
        frames |= source.read(sorted(lacking))

    images = {number: frames[number].image for number in seen}
    flow, pending = _flow(source, images, choice, sampling, alive)
    # Another machine's copy of the file has another stamp, but the same content.
    is_same = video.stamp in ("", stamp) or _content(video.path, stamp) == video.content
    if not is_same or stamp_of(video.path) != stamp:
        raise VideoError("the file changed while it was being read")
    shape = _largest(image.shape for image in images.values())
    rgb = np.array([[_padded(images[number], shape) for number in own] for own in choice.frames])
    signature = ""
    if len(signed):
        glances = np.array([[frames[n].glance for n in moment] for moment in signed], np.float32)
        signature = signatures.signature_of(glances.mean(axis=1))
    changes_shape = len({frame.image.shape for frame in frames.values()}) > 1
    return Clip(
        rgb=rgb,
        flow=flow,
        times=choice.bounds,
        signature=signature,
        pending=pending,
        is_reinterpreted=changes_shape or source.is_reinterpreted(video.end),
    )


def _largest(shapes: Iterable[tuple[int, ...]]) -> tuple[int, int]:
    heights, widths = zip(*(shape[:2] for shape in shapes), strict=True)
    return max(heights), max(widths)


def _padded[T: np.generic](image: NDArray[T], shape: tuple[int, int]) -> NDArray[T]:
    """Centre a picture on black. Where a clip turns midway, each part keeps its own framing."""
    if image.shape[:2] == shape:
        return image
    rows, columns = shape[0] - image.shape[0], shape[1] - image.shape[1]
    return np.pad(image, [(n // 2, n - n // 2) for n in (rows, columns, 0)])


@lru_cache(maxsize=1024)
def _content(path: str, stamp: str) -> str:
    return hashes_of(Path(path), with_flow=False)[0]


@lru_cache(maxsize=1)  # cuts of one long recording come one after another
def _open(path: str, stamp: str, sampling: Sampling, alive: Callable[[], None]) -> Source:
    if Path(path).is_dir():
        return FrameFolder(Path(path), sampling, alive)
    return (ImageStack if is_stack(Path(path)) else VideoFile)(Path(path), sampling, alive)


def _flow(
    source: Source,
    images: dict[int, Image],
    choice: Choice,
    sampling: Sampling,
    alive: Callable[[], None],
) -> tuple[NDArray[np.int8], NDArray[np.float64] | None]:
    shrink = sampling.flow_size / sampling.size

    def size(number: int) -> tuple[int, int]:
        height, width = images[number].shape[:2]
        return round(width * shrink), round(height * shrink)

    shape = _largest(size(number)[::-1] for number in images)
    packed = np.zeros((*choice.pairs.shape[:2], *shape, 2), np.int8)
    if sampling.flow is None:
        return packed, None

    @cache
    def grey(number: int) -> Image:
        image = cv2.cvtColor(images[number], cv2.COLOR_RGB2GRAY)
        return np.asarray(cv2.resize(image, size(number), interpolation=cv2.INTER_AREA))

    estimate = estimator(sampling.flow) if sampling.flow in DIS_PRESETS else None

    def field(first: int, second: int, scale: float) -> NDArray[np.int8]:
        if estimate:
            return pack(estimate(grey(first), grey(second)), scale)
        if sampling.flow == "tvl1":
            return np.stack([grey(first), grey(second)], axis=-1).view(np.int8)
        if not isinstance(source, FrameFolder):
            raise VideoError("--flow precomputed needs a folder of frames with flow images")
        return pack(np.asarray(cv2.resize(source.stored_flow(first, second), size(first))), scale)

    scales = np.zeros(choice.pairs.shape[:2])
    for first, second in np.unique(choice.pairs.reshape(-1, 2), axis=0).tolist():
        alive()
        if first != second and size(first) == size(second):  # a turn of the picture is no motion
            steps = (source.times[second] - source.times[first]) / sampling.step_seconds
            where, scale = (
                (choice.pairs == (first, second)).all(axis=-1),
                FLOW_CROP / sampling.flow_size / steps,
            )
            packed[where], scales[where] = _padded(field(first, second, scale), shape), scale
    return packed, scales if sampling.flow == "tvl1" else None
