"""Finding videos whose values are no features at all, such as -9999 for "not measured".

One such video would set the scale of every column. Honest features can have any scale, and long
tails, so only a gap counts: a few videos far beyond all of the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

FEWEST_OTHERS = 3
#: The gap, and the largest share of the videos that may lie beyond it.
ANY_VALUE = 1000, 0.02
REPEATED_VALUE = 30, 0.25  # a measurement is seldom the very same number twice


@dataclass(frozen=True)
class Peak:
    """A video's value that lies furthest from zero."""

    value: float
    is_repeated: bool

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        value = values.flat[np.abs(values).argmax()]
        return cls(float(value), bool(np.count_nonzero(values == value) > 1))


def fillers(peaks: Sequence[Peak]) -> dict[int, str]:
    """Return the cause, by index, for the videos that lie wildly outside the others."""
    order = sorted((i for i, p in enumerate(peaks) if p.value), key=lambda i: -abs(peaks[i].value))
    found, all_repeat = {}, True
    for count, index in enumerate(order[:-FEWEST_OTHERS], start=1):
        all_repeat &= peaks[index].is_repeated
        rest = abs(peaks[order[count]].value)
        for gap, share in (ANY_VALUE, REPEATED_VALUE)[: 1 + all_repeat]:
            if abs(peaks[index].value) > gap * rest and count <= max(1, share * len(order)):
                found = {
                    beyond: f"it holds {peaks[beyond].value:g}, and the other videos nothing "
                    f"beyond ±{rest:.3g}. If that stands for a gap, fill it and import again"
                    for beyond in order[:count]
                }
    return found
