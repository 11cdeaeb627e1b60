"""One video as an encoder needs it: the sampled frames and their flow."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.video.file import FrameArray, VideoFile
from tbrnet.extract.video.flow import DIS_PRESETS, estimator, pack
from tbrnet.extract.video.folder import FrameFolder, ImageStack
from tbrnet.extract.video.framing import Box, Frame, Image, box_around_motion, framed, framed_flow
from tbrnet.extract.video.sampling import ChosenFrames, choose_frames
from tbrnet.features.dataset.frames import is_stack
from tbrnet.features.dataset.identity import hashes_of, stamp_of
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol import signatures
from tbrnet.features.protocol.signatures import PERCEPTUAL_HEIGHT, PERCEPTUAL_WIDTH
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.spec import FLOW_CROP, Sampling

THUMBNAIL_SIDE = 96
# The frames of a signature, whatever the encoder. Most are among the default encoder's own.
SIGNED = Sampling(segments=signatures.MOMENTS, frames=4, flow=None, spacing="within")

Source = VideoFile | FrameFolder | ImageStack | FrameArray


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
    size: int  # the side of the encoder's square
    signature: str
    perceptual_signature: (
        Image  # the median picture, tiny and grey: what clips of one recording share
    )
    #: For TV-L1, which runs on the encoder's device: `flow` holds grey pairs, and this their scale.
    pending: NDArray[np.float64] | None = None
    #: Whether a store of format 1 holds other frames, flow or times for this video or cut.
    is_reinterpreted: bool = False

    def thumbnail(self) -> bytes:
        """Return the middle frame, as the encoder sees it, as a JPEG."""
        middle = len(self.rgb) // 2
        frame, _ = Crop().apply(self.rgb[middle, 0], self.flow[middle], self.size)
        small = cv2.resize(frame, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
        return cv2.imencode(".jpg", small[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 70])[1].tobytes()


def read_clip(
    video: Video,
    sampling: Sampling,
    segments: Sequence[int] | None = None,
    alive: Callable[[], None] = lambda: None,
) -> Clip:
    """Decode one video, or some of its segments. `alive` is called whenever the work advances."""
    stamp = stamp_of(video.path)
    clip = clip_of(_open(video.path, stamp, sampling, alive), video, sampling, segments, alive)
    # Another machine's copy of the file has another stamp, but the same content.
    is_same = video.stamp in ("", stamp) or _content(video.path, stamp) == video.content
    if not is_same or stamp_of(video.path) != stamp:
        raise VideoError("the file changed while it was being read")
    return clip


def clip_of(
    source: Source,
    video: Video,
    sampling: Sampling,
    segments: Sequence[int] | None = None,
    alive: Callable[[], None] = lambda: None,
) -> Clip:
    """Sample, frame and compute flow. Of `video`, only the start and the end count."""
    frames: dict[int, Frame] = {}
    while True:  # a second time if decoding shows the header's count or times wrong
        choice = choose_frames(sampling, source.times, video.start, video.end)
        signed = choose_frames(SIGNED, source.times, video.start, video.end).frames
        opening = choice.first_pair()
        if segments is not None:
            choice = choice.only(segments)
        seen = set(choice.frames.ravel().tolist()) | set(choice.pairs.ravel().tolist())
        if not (lacking := seen.union(signed.ravel().tolist()) - frames.keys()):
            break
        frames |= source.read(sorted(lacking))

    boxes = _boxes(frames, signed, sampling)
    images = {number: frames[number].image for number in seen}
    for number, box in boxes.items():
        if number in seen:
            images[number] = framed(images[number], box, *_square(sampling.size, sampling))
    flow, pending = _flow(source, frames, images, boxes, choice, opening, sampling, alive)
    shape = _largest(image.shape for image in images.values())
    rgb = np.array([[_padded(images[number], shape) for number in own] for own in choice.frames])
    glances = np.array([[frames[n].glance for n in own] for own in signed], np.float32).mean(axis=1)
    size = PERCEPTUAL_WIDTH, PERCEPTUAL_HEIGHT
    median = cv2.resize(np.median(glances, axis=0), size, interpolation=cv2.INTER_AREA)
    changes_shape = len({frame.image.shape for frame in frames.values()}) > 1
    return Clip(
        rgb=rgb,
        flow=flow,
        times=choice.bounds,
        size=sampling.size,
        signature=signatures.signature_of(glances),
        perceptual_signature=median.astype(np.uint8).ravel(),
        pending=pending,
        is_reinterpreted=changes_shape or source.is_reinterpreted(video.end),
    )


def _boxes(
    frames: dict[int, Frame], signed: NDArray[np.intp], sampling: Sampling
) -> dict[int, Box]:
    """Return each frame's box, unless the centre is cropped. A clip that turns has one a shape."""
    if not sampling.is_whole:
        return {}
    shown: dict[tuple[int, ...], list[Image]] = {}
    if sampling.framing == "follow":
        for number in np.unique(signed[:, 1::2]).tolist():
            shown.setdefault(frames[number].image.shape, []).append(frames[number].image)
    boxes = {shape: box_around_motion(images) for shape, images in shown.items()}
    return {number: boxes.get(frame.image.shape, Box()) for number, frame in frames.items()}


def _square(size: int, sampling: Sampling) -> tuple[int, int]:
    """Return the square's side, and the border around it."""
    return size, round(size * (1 / sampling.crop_share - 1) / 2)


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


_opened: dict[tuple[object, ...], Source] = {}


def _open(path: str, stamp: str, sampling: Sampling, alive: Callable[[], None]) -> Source:
    """Keep the last source, as cuts of one long recording come one after another."""
    key = path, stamp, sampling, alive
    if (source := _opened.get(key)) is None:
        while _opened:  # first, since a long recording's index is large
            if isinstance(last := _opened.popitem()[1], VideoFile):
                last.rewind()
            del last
        source = _opened[key] = open_source(Path(path), sampling, alive)
    return source


def open_source(path: Path, sampling: Sampling, alive: Callable[[], None]) -> Source:
    if path.is_dir():
        return FrameFolder(path, sampling, alive)
    return (ImageStack if is_stack(path) else VideoFile)(path, sampling, alive)


def _flow(
    source: Source,
    frames: dict[int, Frame],
    images: dict[int, Image],
    boxes: dict[int, Box],
    choice: ChosenFrames,
    opening: list[int],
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
    if estimate and (own := choice.first_pair()) not in (opening, []):
        # On small pictures DIS's first call changes its settings. That call is the whole clip's
        # `opening` pair, so a reading of only some segments has to make up for it.
        estimate(grey(own[0]), grey(own[0]))

    def field(first: int, second: int, scale: float) -> NDArray[np.int8]:
        if estimate:
            return pack(estimate(grey(first), grey(second)), scale)
        if sampling.flow == "tvl1":
            return np.stack([grey(first), grey(second)], axis=-1).view(np.int8)
        if not isinstance(source, FrameFolder):
            raise VideoError("--flow precomputed needs a folder of frames with flow images")
        stored = source.stored_flow(first, second)
        if boxes:
            stored = framed_flow(stored, boxes[first], *_square(sampling.flow_size, sampling))
        return pack(np.asarray(cv2.resize(stored, size(first))), scale)

    scales = np.zeros(choice.pairs.shape[:2])
    for first, second in np.unique(choice.pairs.reshape(-1, 2), axis=0).tolist():
        alive()
        has_turned = frames[first].image.shape != frames[second].image.shape  # which is no motion
        if first != second and not has_turned:
            steps = (source.times[second] - source.times[first]) / sampling.step_seconds
            where = (choice.pairs == (first, second)).all(axis=-1)
            scale = FLOW_CROP / sampling.flow_size / steps
            packed[where], scales[where] = _padded(field(first, second, scale), shape), scale
    return packed, scales if sampling.flow == "tvl1" else None
