"""Telling from their names when the images of a folder are shown."""

import itertools
import math
import re
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np

from tbrnet.extract.video.clock import Times
from tbrnet.features.dataset.frames import Numbered
from tbrnet.features.errors import VideoError, some

DATE_AND_TIME = re.compile(r"(.*?)(?<!\d)((?:19|20)\d\d)" + r"\D?(\d\d)" * 5 + r"\D?(\d*)")
DECIMAL_SECONDS = re.compile(r"(.*?)(\d+\.\d+)")
SAYS_TIME = re.compile(r"(?<![a-z])(ms|msec|millis|time|timestamp|ts)(?![a-z])", re.IGNORECASE)
UNIX_SECONDS = range(1_200_000_000, 2_500_000_000)  # 2008 to 2049
SHORTEST_STEP = Decimal("0.002")  # `shot10.0001.png` is no time
FEWEST_MILLISECONDS = 16  # 60 frames a second
STRIDES = {16, 24, 25, 30, 32, 48, 50, 60}  # every so many frames, as people thin a video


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
