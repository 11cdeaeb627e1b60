"""From a decoded frame to the 8-bit RGB that a player shows, through FFmpeg's filters."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, Self

import av
import cv2
import numpy as np
from av.filter import Graph
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter
from numpy.typing import NDArray

from tbrnet.extract.video.framing import Image
from tbrnet.features.runtime.errors import VideoError

# Colour matrices, by their numbers in ITU-T H.273.
BT709, UNTAGGED, YCGCO, BT2020, ICTCP = 1, 2, 8, 9, 14
SCALER_MATRICES = {0, BT709, UNTAGGED, 4, 5, 6, 7, BT2020}
RESERVED, BT2020_CONSTANT, FROM_PRIMARIES = 3, 10, (12, 13)
PQ, HLG = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67

# ITU-R BT.2100's ICtCp, which FFmpeg can't convert, and BT.2087's change of primaries.
LMS_TO_ICTCP = {
    PQ: np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096,
    HLG: np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096,
}
BT2020_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)
DISPLAY_GAMMA = 2.4
TILE = 64

SURVEYED_FRAMES = 64
SENSOR_RANGES = (2**8, 2**10, 2**12, 2**14, 2**16)
FILLED = 0.25  # a picture that spans less of its sensor's range is stretched


def is_plain(frame: av.VideoFrame) -> bool:
    """Tell whether the scaler, left to itself, gives this frame's true colours."""
    return (
        frame.color_trc not in (PQ, HLG) and _matrix(frame) == frame.colorspace in SCALER_MATRICES
    )


def to_rgb(frame: av.VideoFrame, width: int, height: int, scaler: VideoReformatter) -> Image:
    """Return (height, width, 3). HDR's 203 nits become white."""

    def scaled(pixel_format: str, **settings: Any) -> NDArray[Any]:
        return scaler.reformat(
            frame, width, height, pixel_format, interpolation="AREA", threads=1, **settings
        ).to_ndarray(channel_last=True)

    if is_plain(frame):
        return scaled("rgb24")
    matrix, transfer = _matrix(frame), frame.color_trc
    if matrix not in {*SCALER_MATRICES, YCGCO, ICTCP}:
        raise VideoError(
            f"FFmpeg can't convert its colours (matrix {matrix} of H.273); export it as BT.709"
        )
    # The scaler refuses a frame with another matrix, even where it converts no colour.
    frame.colorspace = matrix if matrix in SCALER_MATRICES else BT709
    if matrix in SCALER_MATRICES:
        if transfer not in (PQ, HLG):
            return scaled("rgb24")
        rgb = scaled("rgb48le")
    else:
        is_full = frame.color_range == ColorRange.JPEG
        planes = scaled(
            "yuv444p16le",
            src_color_range=ColorRange.JPEG if is_full else ColorRange.MPEG,
            dst_color_range=ColorRange.MPEG,
        )
        if matrix == ICTCP:
            return _from_ictcp(planes, HLG if transfer == HLG else PQ)
        to_bt709 = "colorspace=all=bt709:iall=bt709:ispace=ycgco:irange=tv:fast=1:format=yuv444p12"
        rgb = _filtered(planes, "yuv444p16le", to_bt709)
    if transfer in (PQ, HLG):
        rgb = _tone_mapped(rgb, transfer, frame.color_primaries)
    return np.asarray(np.rint(rgb / 257), np.uint8)


def _matrix(frame: av.VideoFrame) -> int:
    """Return the frame's matrix. Where it states none, guess from its size, as players do."""
    is_wide = frame.color_trc in (PQ, HLG) or frame.color_primaries == ColorPrimaries.BT2020
    if frame.colorspace == BT2020_CONSTANT or frame.colorspace in FROM_PRIMARIES:
        return BT2020 if is_wide or frame.colorspace == BT2020_CONSTANT else BT709  # the nearest
    if frame.colorspace not in (UNTAGGED, RESERVED):
        return frame.colorspace
    short, long = sorted((frame.width, frame.height))
    if not (is_wide or long >= 1280 or short > 576):
        return UNTAGGED
    if frame.format.is_rgb or len(frame.format.components) < 3:
        return UNTAGGED
    return BT2020 if is_wide else BT709


def _tone_mapped(rgb: NDArray[Any], transfer: int, primaries: int) -> NDArray[Any]:
    """Map 16-bit HDR to 16-bit BT.709. The colorimetric intent keeps all below white as it is."""
    if primaries not in set(ColorPrimaries) - {ColorPrimaries.UNSPECIFIED}:
        primaries = ColorPrimaries.BT2020
    return _filtered(
        rgb,
        "rgb48le",
        f"scale=in_transfer={transfer:d}:in_primaries={primaries:d}:out_transfer=bt709:"
        "out_primaries=bt709:intent=relative_colorimetric",
    )


def _from_ictcp(planes: NDArray[Any], transfer: ColorTrc) -> Image:
    """Tone-map the cone responses as if they were RGB, and then make them RGB."""
    ictcp = (planes / 256 - (16, 128, 128)) / (219, 224, 224)
    lms = (ictcp @ np.linalg.inv(LMS_TO_ICTCP[transfer]).T).clip(0, 1)
    shown = _tone_mapped(np.rint(lms * 65535).astype(np.uint16), transfer, ColorPrimaries.BT709)
    light = (shown / 65535) ** DISPLAY_GAMMA @ np.linalg.inv(BT2020_TO_LMS @ BT709_TO_BT2020).T
    return np.asarray(np.rint(255 * light.clip(0, 1) ** (1 / DISPLAY_GAMMA)), np.uint8)


def _filtered(pixels: NDArray[Any], pixel_format: str, step: str) -> NDArray[Any]:
    """Pass (height, width, 3) through a filter that works on single pixels, to 16-bit RGB.

    They go in tiles of one size: the tone mapper spends seconds on its table for each new size.
    """
    graph, count = _graph(pixel_format, step), pixels.size // 3
    tiles = np.resize(pixels, (-(-count // TILE**2), TILE, TILE, 3))
    for tile in tiles:
        graph.vpush(av.VideoFrame.from_ndarray(tile, pixel_format, channel_last=True))
        tile[...] = graph.vpull().to_ndarray()
    return tiles.reshape(-1, 3)[:count].reshape(pixels.shape)


@cache
def _graph(pixel_format: str, step: str) -> Graph:
    graph = Graph()
    graph.threads = 1
    graph.link_nodes(
        graph.add_buffer(width=TILE, height=TILE, format=pixel_format, time_base=Fraction(1)),
        graph.add(*step.split("=", 1)),
        graph.add("format", "rgb48le"),
        graph.add("buffersink"),
    ).configure()
    return graph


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
    """How to show a deep picture whose file does not say which values are black and white.

    The values from `black` up to `white` become 0 to 255. The default suits 16 bits.
    """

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
