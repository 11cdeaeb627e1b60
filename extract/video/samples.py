"""Unlabelled frames on which to fit the warm start, and to calibrate int8."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.video.clip import Clip, Crop
from tbrnet.extract.video.flow import estimator, pack
from tbrnet.extract.video.framing import Image
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import digest
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.spec import Sampling

FRAMES = 480
MOST_VIDEOS = 240
MOST_FRAMES_A_VIDEO = 12


@dataclass(frozen=True)
class Samples:
    rgb: Image  # (image, 1, size, size, 3)
    flow: NDArray[np.int8]  # (image, 1, size, size, 2)
    contents: list[str]  # the hashes of the videos that they came from


def spread(videos: Sequence[Video], count: int) -> list[Video]:
    """Pick readable videos by their hashes, which know nothing of names, labels or order."""
    distinct = {video.identity: video for video in videos if video.content}
    order = {key: digest(key) if v.is_cut else v.content for key, v in distinct.items()}
    return sorted(distinct.values(), key=lambda video: order[video.identity])[:count]


def readable(
    videos: Sequence[Video], chosen: Sequence[Video], sampling: Sampling, readers: Readers
) -> Iterator[tuple[Video, Clip]]:
    """Yield those `chosen` from `videos` that can be read. If none can, say why."""
    has_read, cause = False, next((video.error for video in videos if video.error), "")
    clips = progress(readers.map(chosen, sampling), "Sampling frames", len(chosen))
    for video, clip in zip(chosen, clips, strict=True):
        if isinstance(clip, Clip):
            has_read = True
            yield video, clip
        else:
            cause = f"{video.name}: {clip}"
    if not has_read:
        raise UserError(f"No video could be read ({cause}).")


def sample_frames(videos: Sequence[Video], sampling: Sampling, readers: Readers) -> Samples:
    """Draw frames from `videos`, topped up with photographs where the videos are few."""
    chosen, random = spread(videos, MOST_VIDEOS), np.random.default_rng(0)
    each = min(MOST_FRAMES_A_VIDEO, -(-FRAMES // max(1, len(chosen))))
    frames, contents = [], []
    for video, clip in readable(
        videos, chosen, replace(sampling, segments=each, frames=1), readers
    ):
        contents.append(video.content)
        for rgb, flow in zip(clip.rgb, clip.flow, strict=True):
            crop = Crop(random.random(), random.random(), random.random() < 0.5)
            frames.append(crop.apply(rgb, flow, sampling.size))
    frames = [frames[index] for index in random.permutation(len(frames))[:FRAMES]]
    frames += made_up_frames(FRAMES - len(frames), sampling, random)
    return Samples(np.stack([f[0] for f in frames]), np.stack([f[1] for f in frames]), contents)


def made_up_frames(
    count: int, sampling: Sampling, random: np.random.Generator
) -> list[tuple[Image, NDArray[np.int8]]]:
    """Return frames and their flow, each (1, size, size, channel), that need no video."""
    if count <= 0:
        return []
    from sklearn.datasets import load_sample_images  # a second to import

    photographs = load_sample_images().images
    return [_cut_outs(photographs, sampling, random) for _ in range(count)]


def _cut_outs(
    photographs: list[Image], sampling: Sampling, random: np.random.Generator
) -> tuple[Image, NDArray[np.int8]]:
    """Return a piece of a photograph, and the flow of other pieces moving across it."""
    size = sampling.size

    def piece() -> Image:
        photograph = photographs[random.integers(len(photographs))]
        side = random.integers(size // 2, min(photograph.shape[:2]))
        top, left = (random.integers(length - side + 1) for length in photograph.shape[:2])
        part = photograph[top : top + side, left : left + side, random.permutation(3)]
        return np.asarray(cv2.resize(part, (size, size), interpolation=cv2.INTER_AREA), np.uint8)

    first = piece()
    second = first.copy()
    rows, columns = np.ogrid[:size, :size]
    for _ in range(random.integers(1, 5)):
        (y, x), (height, width) = random.uniform(0, size, 2), random.uniform(4, size / 3, 2)
        inside = (((rows - y) / height) ** 2 + ((columns - x) / width) ** 2 < 1)[..., None]
        texture, shift = piece(), tuple(random.integers(-5, 6, 2))
        first = np.where(inside, texture, first)
        second = np.where(np.roll(inside, shift, (0, 1)), np.roll(texture, shift, (0, 1)), second)
    greys = [
        np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), np.uint8) for image in (first, second)
    ]
    flow = pack(estimator("dis-medium")(*greys), 1.0)
    return first[None], flow[None][: sampling.flows]
