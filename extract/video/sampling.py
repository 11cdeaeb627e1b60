"""Which frames of a video an encoder sees."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.errors import VideoError

FLOW_CROP = 112  # flow is computed at no larger a size, and is given in pixels of this size


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Frame numbers, from 0."""

    frames: NDArray[np.intp]  # (segment, frame)
    pairs: NDArray[np.intp]  # (segment, flow, 2): the two frames of each flow field
    bounds: NDArray[np.float64]  # (segment, 2): seconds

    def only(self, segment: int) -> Choice:
        return Choice(**{name: array[[segment]] for name, array in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The frames and the flow that an encoder needs."""

    segments: int = 12
    frames: int = 8  # in each segment
    step_seconds: float = 0.08
    size: int = 112  # the side of the square crop
    crop_share: float = 0.875  # of the short side: the paper crops 112 from 128
    flow: str | None = "dis-medium"
    flow_stack: int = 1  # flow fields that start at each frame
    flow_bound: float = 20.0  # the range of precomputed flow images
    fps: float = 25.0  # of folders of frames
    region: str | None = None  # left,top,right,bottom as fractions of the frame

    @property
    def flow_size(self) -> int:
        return min(self.size, FLOW_CROP)

    @property
    def flows(self) -> int:
        return self.frames + self.flow_stack - 1 if self.flow else 0

    def choose(self, times: NDArray[np.float64], start: float | None, end: float | None) -> Choice:
        """Pick frames from those shown at `times`, which rise from 0. A short video repeats."""
        period = float(np.median(np.diff(times))) if len(times) > 1 else self.step_seconds
        duration = times[-1] + period
        start = start or 0.0
        if start >= duration or (end or 0) > duration + max(1.0, period):
            raise VideoError(f"the cut lies past the video's end, at {duration:.2f} s")
        end = min(end or duration, duration)
        # A cut never sees a frame outside it: that one may show the next action.
        first = min(int(np.searchsorted(times, start - 1e-6)), len(times) - 1)
        inside = times[first : max(first + 1, int(np.searchsorted(times, end - 1e-6)))]

        edges = np.linspace(start, end, self.segments + 1)
        middles = (edges[:-1] + edges[1:] - period)[:, None] / 2
        step = min(self.step_seconds, (end - start) / self.segments / self.frames)

        def around_middles(count: int) -> NDArray[np.intp]:
            return _nearest(inside, middles + step * (np.arange(count) - (count - 1) / 2))

        origin, last = around_middles(self.flows), len(inside) - 1
        target = np.maximum(_nearest(inside, inside[origin] + self.step_seconds), origin + 1)
        target = np.minimum(target, last)
        earlier = np.minimum(_nearest(inside, inside[target] - self.step_seconds), target - 1)
        origin = np.where(target == last, np.maximum(earlier, 0), origin)
        return Choice(
            frames=first + around_middles(self.frames),
            pairs=first + np.stack([origin, target], axis=-1),
            bounds=np.stack([edges[:-1], edges[1:]], axis=-1),
        )


def _nearest(times: NDArray[np.float64], wanted: NDArray[np.float64]) -> NDArray[np.intp]:
    # The millisecond settles ties alike in containers that round time stamps differently.
    return np.searchsorted((times[:-1] + times[1:]) / 2 + 1e-3, wanted)
