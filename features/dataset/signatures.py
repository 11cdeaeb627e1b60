"""Knowing a video by what it shows, so that a resized or re-encoded copy is still that video.

A signature is a locality-sensitive hash (Charikar's SimHash): each bit is the sign of a fixed
random projection, so the share of bits in which two signatures differ estimates the angle between
the two videos. The scene and the motion are hashed apart, because clips from a fixed camera share
the first and only a copy shares both.
"""

import base64
import hashlib
from functools import cache

import numpy as np
from numpy.typing import NDArray

MOMENTS, HEIGHT, WIDTH = 12, 18, 24  # of the tiny grey video that is hashed
SCENE_BITS, MOTION_BITS = 128, 512
STILL_LEVELS = 4.0  # of 255: no pixel of a still video strays further from its mean


@cache
def _directions(count: int, width: int) -> NDArray[np.float32]:
    """Return (count, width) signs. They come from a hash, so no library's version changes them."""
    stream = hashlib.shake_128(b"tbrnet signature").digest(count * width // 8)
    bits = np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(count, width)
    return np.asarray(2 * bits.astype(np.float32) - 1, np.float32)


def _hashed(values: NDArray[np.float32], bits: int) -> bytes:
    return np.packbits(_directions(bits, values.size) @ values.ravel() > 0).tobytes()


def signature_of(moments: NDArray[np.float32]) -> str:
    """Hash a grey video of (MOMENTS, HEIGHT, WIDTH). A still one has a scene and no motion."""
    moments = moments - moments.mean(axis=(1, 2), keepdims=True)  # flicker is not motion
    scene = moments.mean(axis=0)
    motion = moments - scene
    code = _hashed(scene, SCENE_BITS)
    if np.abs(motion).max() > STILL_LEVELS:
        code += _hashed(motion, MOTION_BITS)
    return base64.b64encode(code).decode()
