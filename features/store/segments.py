"""Averaging a sequence of any length into a given number of segments."""

import numpy as np
from numpy.typing import NDArray


def pooling(length: int, segments: int) -> NDArray[np.float32]:
    """Return (segment, step) weights: each step's share of each of the equal segments."""
    edges, steps = np.linspace(0, length, segments + 1)[:, None], np.arange(length)
    overlap = (np.minimum(edges[1:], steps + 1) - np.maximum(edges[:-1], steps)).clip(min=0)
    return np.asarray(overlap / overlap.sum(axis=1, keepdims=True), np.float32)
