"""Optical flow, and the one byte per value in which it travels."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.video.framing import Image

LEVELS_PER_PIXEL = 8  # so ±16 pixels; encoders squash flow well before that
DIS_PRESETS = {
    "dis-medium": cv2.DISOPTICAL_FLOW_PRESET_MEDIUM,
    "dis-fast": cv2.DISOPTICAL_FLOW_PRESET_FAST,
}


def estimator(method: str) -> Callable[[Image, Image], NDArray[np.float32]]:
    """Return flow between two grey images. Make one for each video: DIS keeps state."""
    dis = cv2.DISOpticalFlow.create(DIS_PRESETS[method])
    return lambda first, second: np.asarray(dis.calc(first, second, None))  # type: ignore[call-overload]


def pack(flow: NDArray[np.float32], scale: float) -> NDArray[np.int8]:
    """Take away the median, which is mostly the camera's motion, then scale and round."""
    sample = np.sort(flow[::4, ::4].reshape(-1, 2), axis=0)
    pairs = flow.view(np.complex64) - sample[len(sample) // 2].view(np.complex64)  # one fast loop
    levels = pairs.view(np.float32)
    levels *= np.float32(scale * LEVELS_PER_PIXEL)
    return np.asarray(np.rint(levels, out=levels).clip(-127, 127, out=levels), np.int8)
