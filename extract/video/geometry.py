"""From a picture as it is stored to the window that is kept of it."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.settings import parse_region
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.dataset import signatures
from tbrnet.features.errors import VideoError

MAX_SIDE = 8192
MAX_SCALED_SIDE = 16_384
MOST_ZOOM = 2.5  # of the framing "follow"
HELD_SIDES = (128, 360)  # its pictures' short side: enough for a signature, and small to hold
MOST_HELD_ASPECT = 4

Image = NDArray[np.uint8]


def check_resolution(width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise VideoError(f"it is {width}×{height}, past the limit of {MAX_SIDE} pixels a side")


@dataclass(frozen=True)
class Frame:
    image: Image  # (height, width, 3): the window
    glance: Image  # the whole picture, tiny and grey, whatever the encoder: for the signature


@dataclass(frozen=True)
class Window:
    """Scale the upright picture to `width` × `height`, then keep `rows` and `columns`."""

    width: int
    height: int
    rows: slice
    columns: slice

    def cut(self, scaled: Image) -> Frame:
        """Take the window from the upright RGB picture, scaled to `width` × `height`."""
        grey, size = cv2.cvtColor(scaled, cv2.COLOR_RGB2GRAY), (signatures.WIDTH, signatures.HEIGHT)
        glance = np.asarray(cv2.resize(grey, size, interpolation=cv2.INTER_AREA), np.uint8)
        return Frame(scaled[self.rows, self.columns].copy(), glance)


@lru_cache(maxsize=1)  # a video's frames ask for the same
def window(width: float, height: float, crop: int, sampling: Sampling) -> Window:
    if sampling.is_whole:
        return _whole_region(width, height, crop, sampling)
    return _middle(width, height, crop, sampling)


def _whole_region(width: float, height: float, crop: int, sampling: Sampling) -> Window:
    """Keep all of the region, with enough pixels to enlarge a part of it later."""
    left, top, right, bottom = parse_region(sampling.region)
    short, long = sorted((width * (right - left), height * (bottom - top)))
    side = max(crop, np.clip(MOST_ZOOM * crop, *HELD_SIDES))
    scale = min(1.0, side / max(short, long / MOST_HELD_ASPECT))

    def span(length: float, low: float, high: float) -> tuple[int, slice]:
        whole = max(1, round(length * scale))
        start = min(round(whole * low), whole - 1)
        return whole, slice(start, max(start + 1, round(whole * high)))

    scaled_width, columns = span(width, left, right)
    scaled_height, rows = span(height, top, bottom)
    return Window(scaled_width, scaled_height, rows, columns)


def _middle(width: float, height: float, crop: int, sampling: Sampling) -> Window:
    """Fit the region's short side to the crop, and keep its middle, at most 4:3.

    The framing "paper" first gives the region the shape of TBRNet's 171×128.
    """
    left, top, right, bottom = parse_region(sampling.region)
    side = round(crop / sampling.crop_share)
    if sampling.framing == "paper":
        width, height = 4 / 3 / (right - left), 1 / (bottom - top)
    scale = side / min(width * (right - left), height * (bottom - top))
    if max(width, height) * scale > MAX_SCALED_SIDE:
        raise VideoError("the picture, or its --region, is too thin or small to enlarge")

    def span(length: float, low: float, high: float) -> tuple[int, slice]:
        whole = max(side, round(length * scale))
        kept = min(max(side, round(length * scale * (high - low))), round(side * 4 / 3), whole)
        start = min(max(0, int(whole * (low + high) / 2 - kept / 2)), whole - kept)
        return whole, slice(start, start + kept)

    scaled_width, columns = span(width, left, right)
    scaled_height, rows = span(height, top, bottom)
    return Window(scaled_width, scaled_height, rows, columns)
