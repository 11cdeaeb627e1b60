"""Noticing clips that were probably cut from one recording."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

LOOK_WIDTH, LOOK_HEIGHT = 16, 12
CORRELATION = 0.95
SHARE = 0.1
BLOCK = 100


def look_alikes(
    looks: NDArray[np.uint8],
    labels: NDArray[np.intp],
    groups: NDArray[np.intp],
    probes: NDArray[np.intp],
    others: NDArray[np.intp],
) -> list[tuple[int, int]]:
    """Return pairs of look-alikes if over a tenth of `probes` have one among `others`.

    A pair counts when it shares a class, is not known to be one group, and has no look-alike in
    another class: a fixed camera makes everything look alike, and gives no class away.
    """
    centred = looks.astype(np.float32) - looks.mean(axis=1, keepdims=True, dtype=np.float32)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-6)
    candidates = unit[others].T

    def pairs() -> Iterator[tuple[int, int]]:
        for block in np.array_split(probes, len(probes) // BLOCK + 1):
            for probe, is_close in zip(block, unit[block] @ candidates > CORRELATION, strict=True):
                close = others[is_close]
                close = close[groups[close] != groups[probe]]
                if len(close) and (labels[close] == labels[probe]).all():
                    yield int(probe), int(close[0])

    found = sorted(pairs())
    return found if len(found) > SHARE * len(probes) else []
