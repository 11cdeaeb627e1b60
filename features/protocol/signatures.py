"""Knowing a video by what it shows, so that a resized or re-encoded copy is still that video.

A signature is a locality-sensitive hash (Charikar's SimHash): each bit is the sign of a fixed
random projection, so the share of bits in which two signatures differ estimates the angle between
the two videos. The scene and the motion are hashed apart, because clips from a fixed camera share
the first, and only a copy shares both.

Signatures are stored, so a change to how they are made is a change of format.
"""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

MOMENTS, HEIGHT, WIDTH = 12, 36, 48  # of the tiny grey video that is hashed

PERCEPTUAL_WIDTH, PERCEPTUAL_HEIGHT = 16, 12  # of the median frame, which is stored as `look`
SCENE_BYTES, MOTION_BYTES = 32, 128
STILL_LEVELS = 2.0  # of 255: no detail of a still video changes by more
NOISE_SHARE = 0.1  # of the largest change: smaller ones are mostly the codec's

# Shares of bits that differ. Copies mostly stay below 0.1, and two takes of one gesture above 0.15.
SAME_MOTION, SAME_SCENE, LIKE_SCENE = 0.125, 0.08, 0.2
MOST_COPIES = 3  # a still picture that more videos show is a fixed camera's
NEIGHBOURS = 16  # compared in each band, so that the search stays linear

Codes = NDArray[np.uint8]  # (video, byte)


def signature_of(moments: NDArray[np.float32]) -> str:
    """Hash a grey video of (MOMENTS, HEIGHT, WIDTH). A still one has a scene and no motion."""
    detail = moments - _blur(HEIGHT) @ moments @ _blur(WIDTH).T  # lighting is not content
    code = _hashed(detail.mean(axis=0).round(2), SCENE_BYTES)
    changes = np.diff(detail, axis=0)
    if (largest := np.abs(changes).max()) > STILL_LEVELS:
        noise = NOISE_SHARE * largest
        code += _hashed(changes - changes.clip(-noise, noise), MOTION_BYTES)
    return base64.b64encode(code).decode()


@cache
def _blur(side: int) -> NDArray[np.float64]:
    """Return a Gaussian of one pixel, as a matrix."""
    weights = np.exp(-0.5 * (np.arange(side)[:, None] - np.arange(side)) ** 2)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


@cache
def _scrambling(size: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return an order and signs. They come from a hash, so no library's version changes them."""
    draws = np.frombuffer(hashlib.shake_128(b"tbrnet signature").digest(4 * size), "<u4")
    return np.argsort(draws, kind="stable"), np.where(draws % 2, 1.0, -1.0)


def _hashed(values: NDArray[np.floating], size: int) -> bytes:
    """A Fourier transform of scrambled values is a random projection that needs no matrix."""
    order, signs = _scrambling(values.size)
    terms = np.fft.rfft(values.ravel()[order] * signs)[1 : 1 + 4 * size]
    return np.packbits(terms.view(np.float64) > 0).tobytes()


def _decoded(signatures: Sequence[str]) -> tuple[Codes, Codes]:
    """Return the scenes' codes and the motions'. One that is absent is all zero."""
    size = SCENE_BYTES + MOTION_BYTES
    joined = b"".join(base64.b64decode(text).ljust(size, b"\0") for text in signatures)
    codes = np.frombuffer(joined, np.uint8).reshape(-1, size)
    return codes[:, :SCENE_BYTES], codes[:, SCENE_BYTES:]


def scene_bits(signatures: Sequence[str]) -> NDArray[np.float32]:
    """Return (video, bit), in which takes of one person in one place lie close together."""
    return np.unpackbits(_decoded(signatures)[0], axis=1).astype(np.float32)


def find_copies(signatures: Sequence[str]) -> list[tuple[int, int]]:
    """Return pairs of positions whose videos show the same. An empty signature matches none."""
    scenes, motions = _decoded(signatures)
    moving = _close_pairs(motions, SAME_MOTION)
    copies = moving[_distances(scenes, moving) <= LIKE_SCENE]
    is_still = scenes.any(axis=1) & ~motions.any(axis=1)
    if is_still.any():
        alike = _close_pairs(scenes, SAME_SCENE)
        is_rare = np.bincount(alike.ravel(), minlength=len(scenes)) <= MOST_COPIES
        copies = np.concatenate([copies, alike[(is_still & is_rare)[alike].all(axis=1)]])
    return [(first, second) for first, second in copies.tolist()]


def _distances(codes: Codes, pairs: NDArray[np.intp]) -> NDArray[np.float64]:
    words = np.ascontiguousarray(codes).view(np.uint64)
    differing = np.bitwise_count(words[pairs[:, 0]] ^ words[pairs[:, 1]]).sum(axis=1)
    return np.asarray(differing / (8 * codes.shape[1]))


def _close_pairs(codes: Codes, share: float) -> NDArray[np.intp]:
    """Compare only codes that agree in some band of 16 bits, as close ones all but surely do."""
    codes, known = np.ascontiguousarray(codes), np.flatnonzero(codes.any(axis=1))
    found = [np.empty((0, 2), np.intp)]
    for band in codes.view(np.uint16).T:
        order = known[np.argsort(band[known], kind="stable")]
        values = band[order]
        for gap in range(1, NEIGHBOURS + 1):
            places = np.flatnonzero(values[gap:] == values[:-gap])
            if not len(places):
                break
            pairs = np.stack([order[places], order[places + gap]], axis=1)
            found.append(pairs[_distances(codes, pairs) <= share])
    return np.unique(np.concatenate(found), axis=0)
