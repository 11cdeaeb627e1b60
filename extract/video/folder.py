"""Frames from images, through Pillow: a folder with its precomputed flow, or a stack's pages."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow
from PIL import ImageFile, ImageOps, ImageSequence

from tbrnet.extract.video.clock import Times
from tbrnet.extract.video.colour import Levels, extremes, surveyed
from tbrnet.extract.video.framing import Frame, Image, Window, check_resolution, window
from tbrnet.features.dataset.frames import FORMATS, Numbered, frame_files, is_stack
from tbrnet.features.runtime.errors import VideoError, some
from tbrnet.features.store.spec import Sampling

DATE_AND_TIME = re.compile(r"(.*?)(?<!\d)((?:19|20)\d\d)" + r"\D?(\d\d)" * 5 + r"\D?(\d*)")
DECIMAL_SECONDS = re.compile(r"(.*?)(\d+\.\d+)")
SAYS_TIME = re.compile(r"(?<![a-z])(ms|msec|millis|time|timestamp|ts)(?![a-z])", re.IGNORECASE)
UNIX_SECONDS = range(1_200_000_000, 2_500_000_000)  # 2008 to 2049
SHORTEST_STEP = Decimal("0.002")  # `shot10.0001.png` is no time
FEWEST_MILLISECONDS = 16  # 60 frames a second
STRIDES = {16, 24, 25, 30, 32, 48, 50, 60}  # every so many frames, as people thin a video


class Images(ABC):
    """A clip of still images. A subclass says where they are and when they are shown."""

    times: Times

    def __init__(self, sampling: Sampling, alive: Callable[[], None]) -> None:
        self.sampling, self.alive = sampling, alive
        self.is_corrected = False

    def is_reinterpreted(self, end: float | None) -> bool:
        """See `Clip.is_reinterpreted`."""
        return self.is_corrected

    def read(self, wanted: list[int]) -> dict[int, Frame]:
        frames = {}
        for number, picture in zip(wanted, self._pictures(wanted), strict=True):
            if isinstance(picture, np.ndarray):
                self.is_corrected |= self.levels != Levels() or picture.dtype.itemsize != 2
                picture = Pillow.fromarray(self.levels.show(picture))
            scaled, view = self._scaled(picture.convert("RGB"), self.sampling.size)
            frames[number] = view.cut(scaled)
        return frames

    @cached_property
    def levels(self) -> Levels:
        spans, is_float = [], False
        for picture in self._pictures(surveyed(len(self.times))):
            if isinstance(picture, np.ndarray):
                spans.append(extremes(picture))
                is_float = picture.dtype.kind == "f"
        return Levels.fit(spans, is_float) if spans else Levels()

    @abstractmethod
    def _pictures(self, wanted: list[int]) -> Iterator[Pillow.Image | NDArray[Any]]:
        """Yield upright pictures: arrays where they have more than 8 bits."""

    def _scaled(self, upright: Pillow.Image, crop: int) -> tuple[Image, Window]:
        view = window(upright.width, upright.height, crop, self.sampling)
        scaled = upright.resize((view.width, view.height), Pillow.Resampling.BILINEAR)
        return np.asarray(scaled), view


class FrameFolder(Images):
    """Images that are named by their numbers or their times. A gap in either is a gap in time."""

    def __init__(self, path: Path, sampling: Sampling, alive: Callable[[], None]) -> None:
        super().__init__(sampling, alive)
        self.files = frame_files(path)
        self.paths, self.times, self.is_corrected = timed_images(self.files.rgb, sampling.fps)
        if is_stack(self.paths[0]):
            raise VideoError(f"{self.paths[0].name} is a clip of its own; list it, not its folder")

    def _pictures(self, wanted: list[int]) -> Iterator[Pillow.Image | NDArray[Any]]:
        for number in wanted:
            self.alive()
            with _opened(self.paths[number]) as stored:
                picture = _upright(stored, self.paths[number])
            yield picture

    def stored_flow(self, first: int, second: int) -> NDArray[np.float32]:
        """Add up the flow images from one frame to another: (height, width, 2) in pixels."""
        u, v, needed = self.files.u, self.files.v, len(self.paths) - 1
        if len(u) != len(v) or not needed <= len(u) <= needed + 1:
            raise VideoError(
                f"its {needed + 1} frames need {needed} flow images for each axis, "
                f"but there are {len(u)} and {len(v)}"
            )
        sums = [
            sum(self._flow(path, axis) for _, path in images[first:second])
            for axis, images in enumerate((u, v))
        ]
        return np.asarray(np.stack(sums, axis=-1), np.float32)

    def _flow(self, path: Path, axis: int) -> NDArray[np.float32]:
        self.alive()
        with _opened(path) as stored:
            picture = _upright(stored, path)
        if isinstance(picture, np.ndarray):
            picture = Pillow.fromarray(Levels().show(picture))
        scaled, view = self._scaled(picture.convert("L"), self.sampling.flow_size)
        scale = view.width / picture.width
        # Rounding the sides to whole pixels is no stretch.
        if axis == 1 and abs(view.height - picture.height * scale) > 1 + view.height / view.width:
            scale = view.height / picture.height
        levels = scaled[view.rows, view.columns]
        return np.asarray((levels * (2 / 255) - 1) * self.sampling.flow_bound * scale, np.float32)


class ImageStack(Images):
    """The pages of a TIFF at `sampling.fps`, or an animated PNG or WebP at its own pace."""

    def __init__(self, path: Path, sampling: Sampling, alive: Callable[[], None]) -> None:
        super().__init__(sampling, alive)
        self.path, self.is_corrected = path, True
        self.pages, seconds = [], []
        with _opened(path) as stored:
            size = stored.size
            for page in ImageSequence.Iterator(stored):
                alive()
                if stored.format == "WEBP":  # it tells a frame's duration only once loaded
                    page.load()
                is_cover = page.tell() == 0 and page.info.get("default_image")
                if page.size == size and not is_cover:
                    self.pages.append(page.tell())
                    seconds.append(page.info.get("duration", 0) / 1000 or 1 / sampling.fps)
        self.times = np.cumsum([0.0, *seconds[:-1]])

    def _pictures(self, wanted: list[int]) -> Iterator[Pillow.Image | NDArray[Any]]:
        with _opened(self.path) as stored:
            for number in wanted:
                self.alive()
                stored.seek(self.pages[number])
                yield _upright(stored, self.path)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Pillow.open(path, formats=FORMATS) as stored:
            check_resolution(*stored.size)
            yield stored
    except (OSError, EOFError, SyntaxError, TypeError, Pillow.DecompressionBombError) as error:
        raise VideoError(f"{path.name} is damaged, too large or not an image") from error


def _upright(stored: ImageFile.ImageFile, path: Path) -> Pillow.Image | NDArray[Any]:
    if stored.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in stored.tile):
        # Pillow would keep only the high bytes, which leaves 16 levels of a 12-bit camera's.
        page, flags = stored.tell(), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB
        _, pages = cv2.imdecodemulti(np.memmap(path, mode="r"), flags, range=(page, page + 1))
        if pages and pages[0].dtype == np.uint16:
            return pages[0]
    upright = ImageOps.exif_transpose(stored)
    return np.asarray(upright) if upright.mode.startswith(("I", "F")) else upright


def timed_images(sequences: dict[str, Numbered], fps: float) -> tuple[list[Path], Times, bool]:
    """Return the images in order, their seconds from the first, and whether the names are times."""
    if not sequences:
        raise VideoError("the folder holds no numbered frames")
    numbers, paths = map(list, zip(*itertools.chain(*sequences.values()), strict=True))
    steps = [later - earlier for earlier, later in itertools.pairwise(numbers)]
    if written := _written_times(paths, is_counted=len(sequences) == 1 and set(steps) <= {1}):
        seconds, paths = map(list, zip(*sorted(zip(written, paths, strict=True)), strict=True))
        return paths, np.array([float(second - seconds[0]) for second in seconds]), True
    if len(sequences) > 1:
        names = some(images[0][1].name for images in sequences.values())
        raise VideoError(f"the folder holds several sequences ({names}); give each its own")
    if 0 in steps:
        raise VideoError("two frames in the folder have the same number")
    rate = _ticks_a_second(paths[0].stem, numbers[0], steps) if steps else None
    return (
        paths,
        np.array([n - numbers[0] for n in numbers], np.float64) / (rate or fps),
        bool(rate),
    )


def _written_times(paths: list[Path], is_counted: bool) -> list[Decimal] | None:
    """Read names such as `2024-05-01_12-00-59.960` or `1305031102.175304`, if all are such."""
    prefixes, seconds = set(), []
    for path in paths:
        if match := DATE_AND_TIME.fullmatch(path.stem):
            try:
                moment = datetime.strptime("".join(match.groups()[1:7]), "%Y%m%d%H%M%S")
            except ValueError:
                return None
            if is_counted and match[8]:  # when the recording began, then the frame's number
                return None
            seconds.append(int((moment - datetime.min).total_seconds()) + Decimal(f"0.{match[8]}"))
        elif not is_counted and (match := DECIMAL_SECONDS.fullmatch(path.stem)):
            seconds.append(Decimal(match[2]))
        else:
            return None
        prefixes.add(match[1])
    steps = sorted(later - earlier for earlier, later in itertools.pairwise(sorted(seconds)))
    is_a_clock = steps and steps[0] > 0 and steps[len(steps) // 2] >= SHORTEST_STEP
    return seconds if is_a_clock and len(prefixes) == 1 else None


def _ticks_a_second(name: str, first: int, steps: list[int]) -> int | None:
    """Return the rate of the clock that whole numbers count, or None if they count frames."""
    usual = float(np.median(steps))
    for rate in (1, 10**3, 10**6, 10**9):
        if first // rate in UNIX_SECONDS and (rate == 1 or usual > 1):
            return rate
    if not (SAYS_TIME.search(name) and usual > 1):
        is_steady = np.mean([abs(step - usual) < usual / 2 for step in steps]) >= 0.75
        if usual < FEWEST_MILLISECONDS or not is_steady or math.gcd(*steps) in STRIDES:
            return None
    return 10**3 if usual <= 2e3 else 10**6 if usual <= 2e6 else 10**9
