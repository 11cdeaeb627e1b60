"""From a picture as it is stored to the square that an encoder sees.

While it is decoded, a picture is scaled and cut to a window: its middle, or all of it. A whole
picture is then fitted into the square. A clip gets one box, around everything that moves in it. The
box is enlarged to fill the square, and the rest of the picture is pressed into its edges, so no
part is cut off. A clip in which nothing moves, or everything does, is simply squeezed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.settings import parse_region
from tbrnet.features.protocol import signatures
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.spec import Sampling

MAX_SIDE = 8192
MAX_SCALED_SIDE = 16_384
MOST_ZOOM = 2.5  # of the framing "follow"
HELD_SIDES = (128, 360)  # its pictures' short side: enough for a signature, and small to hold
MOST_HELD_ASPECT = 4

Image = NDArray[np.uint8]

SEARCH_SIDE = 72  # the short side at which motion is sought
NOISE_LEVELS, NOISE_SHARE = 6.0, 0.15  # smaller changes are noise: of 255, and of the largest
STRAY = 0.01  # the share of the motion that may lie beyond each edge of the box
ROOM = 1.2  # of the box, as a multiple of the motion's extent
MOST_ASPECT = 4 / 3  # of the box, where the picture has room for that
EDGE = 0.03  # of the square, on each side, for what lies outside the box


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


@dataclass(frozen=True)
class Box:
    """Edges as fractions of the picture: (left, right) and (top, bottom)."""

    across: tuple[float, float] = (0.0, 1.0)
    down: tuple[float, float] = (0.0, 1.0)


def box_around_motion(images: Sequence[Image]) -> Box:
    """`images` are RGB pictures of one shape, from all through a clip."""
    height, width = images[0].shape[:2]
    shrink = min(1.0, SEARCH_SIDE / min(height, width))
    size = max(1, round(width * shrink)), max(1, round(height * shrink))
    greys = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images]
    small = np.array([cv2.resize(g, size, interpolation=cv2.INTER_AREA) for g in greys], np.float32)
    changes = small - np.sort(small, axis=0)[len(small) // 2]
    changes -= np.median(changes[:, ::4, ::4], axis=(1, 2), keepdims=True)  # of the lighting
    motion = cv2.blur(np.abs(changes).max(axis=0), (3, 3))
    motion = np.maximum(motion - max(NOISE_LEVELS, NOISE_SHARE * float(motion.max())), 0)
    if not motion.any():
        return Box()
    spans = [_extent(motion.sum(axis=0)), _extent(motion.sum(axis=1))]
    lengths = np.array([width, height])
    sides = ROOM * np.diff(spans)[:, 0] * lengths
    sides = np.maximum(sides, max(sides.max() / MOST_ASPECT, lengths.min() / MOST_ZOOM))
    halves = np.minimum(sides / lengths, 1) / 2
    middles = np.clip(np.mean(spans, axis=1), halves, 1 - halves)
    across, down = zip((middles - halves).tolist(), (middles + halves).tolist(), strict=True)
    return Box(across, down)


def _extent(amounts: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the fractions of an axis between which all but the strays lie."""
    before = np.concatenate([[0], np.cumsum(amounts, dtype=np.float64)])
    places = np.linspace(0, 1, len(before))
    return np.asarray(np.interp([STRAY, 1 - STRAY], before / before[-1], places))


def _sources(span: tuple[float, float], length: int, side: int, border: int) -> NDArray[np.float32]:
    """Return where along one axis of the picture each of the square's pixels lies."""
    low, high = span
    edge = EDGE * min(1.0, 2 * (1 - high + low))
    places = (np.arange(-border, side + border) + 0.5) / side
    fractions = np.interp(places, [0, edge, 1 - edge, 1], [0, low, high, 1])
    return np.asarray(fractions * length - 0.5, np.float32)


@lru_cache(maxsize=2)  # a clip's frames ask for the same
def _grid(
    box: Box, shape: tuple[int, int], side: int, border: int
) -> tuple[NDArray[np.float32], NDArray[np.float32], list[float]]:
    """Return each pixel's column and row in the picture, and the blur that prevents aliasing."""
    axes = [(box.across, shape[1]), (box.down, shape[0])]
    columns, rows = np.meshgrid(*(_sources(span, length, side, border) for span, length in axes))
    strides = [(high - low) * length / side for (low, high), length in axes]
    return columns, rows, [0.4 * max(stride**2 - 1, 0.01) ** 0.5 for stride in strides]


def framed(image: NDArray[Any], box: Box, side: int, border: int) -> NDArray[Any]:
    """Return the square, with a `border` of its own edges for shifted crops to reach into."""
    columns, rows, (blur_x, blur_y) = _grid(box, image.shape[:2], side, border)
    if max(blur_x, blur_y) > 0.25:
        taps = 2 * round(2 * blur_x) + 1, 2 * round(2 * blur_y) + 1
        image = np.asarray(cv2.GaussianBlur(image, taps, blur_x, sigmaY=blur_y))
    return np.asarray(
        cv2.remap(image, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    )


def framed_flow(flow: NDArray[np.float32], box: Box, side: int, border: int) -> NDArray[np.float32]:
    """Frame (height, width, 2) flow. Where the picture is enlarged, so is its motion."""
    columns, rows, _ = _grid(box, flow.shape[:2], side, border)
    strides = np.stack([np.gradient(columns, axis=1), np.gradient(rows, axis=0)], axis=-1)
    moved = framed(flow, box, side, border)
    return np.asarray(np.divide(moved, strides, np.zeros_like(moved), where=strides > 1e-3))
