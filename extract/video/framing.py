"""Fitting a whole picture into an encoder's square, with most of the room for what moves.

A clip gets one box, around everything that moves in it. The box is enlarged to fill the square, and
the rest of the picture is pressed into its edges, so no part is cut off. A clip in which nothing
moves, or everything does, is simply squeezed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.video.geometry import MOST_ZOOM, Image

SEARCH_SIDE = 72  # the short side at which motion is sought
NOISE_LEVELS, NOISE_SHARE = 6.0, 0.15  # smaller changes are noise: of 255, and of the largest
STRAY = 0.01  # the share of the motion that may lie beyond each edge of the box
ROOM = 1.2  # of the box, as a multiple of the motion's extent
MOST_ASPECT = 4 / 3  # of the box, where the picture has room for that
EDGE = 0.03  # of the square, on each side, for what lies outside the box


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
