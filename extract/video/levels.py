"""Showing pictures of more than 8 bits, whose files don't say which values are black and white."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.video.geometry import Image

SURVEYED_FRAMES = 64
SENSOR_RANGES = (2**8, 2**10, 2**12, 2**14, 2**16)
FILLED = 0.25  # a picture that spans less of its sensor's range is stretched


def holds_counts(pixels: av.VideoFormat | None) -> bool:
    """Tell the video formats in which instruments keep raw counts. Others state their white."""
    if pixels is None:
        return False
    bits = pixels.components[0].bits
    return bits >= 16 if pixels.is_rgb else bits >= 12 and len(pixels.components) == 1


def surveyed(count: int) -> list[int]:
    """Return the frames that settle a clip's levels, whichever frames are sampled."""
    return sorted(set(np.linspace(0, count - 1, SURVEYED_FRAMES).round().astype(int).tolist()))


def extremes(values: NDArray[Any]) -> tuple[float, float]:
    """Return a picture's lowest and highest value, apart from dead and hot pixels."""
    values = values.astype(np.float32)
    is_known = np.isfinite(values)
    if not is_known.any():
        return np.inf, -np.inf
    smooth = cv2.medianBlur(np.where(is_known, values, values[is_known].mean()), 3)
    low, high = float(smooth.min()), float(smooth.max())
    margin = (high - low) / 10  # the filter also trims fine detail
    kept = values[(values >= low - margin) & (values <= high + margin)]
    return float(kept.min(initial=low)), float(kept.max(initial=high))


@dataclass(frozen=True)
class Levels:
    """The values from `black` up to `white` become 0 to 255. The default suits 16 bits."""

    black: float = 0
    white: float = 2**16

    @classmethod
    def fit(cls, spans: Iterable[tuple[float, float]], is_float: bool = False) -> Self:
        """Take the range of the sensor, such as 12 bits, or else the clip's own, as for heat."""
        lows, highs = zip(*spans, strict=True)
        low, high = min(lows), max(highs)
        ranges = (1, *SENSOR_RANGES) if is_float else SENSOR_RANGES
        top = next((top for top in ranges if high <= top), None)
        if low >= high:  # a blank clip
            return cls()
        if top and low >= 0 and high - low >= FILLED * top:
            return cls(0, top)
        if 128 <= high - low < 256:  # a level for each count: stretching would add only gaps
            return cls(low, low + 256)
        return cls(low, high)

    def show(self, values: NDArray[Any]) -> Image:
        shown = (values.astype(np.float32) - self.black) * (256 / (self.white - self.black))
        return np.asarray(np.nan_to_num(shown).clip(0, 255), np.uint8)
