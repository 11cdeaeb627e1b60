"""Which frames of a video an encoder sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.recordings import segment_count
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.spec import Sampling

MOST_PERIODS = 20_000


@dataclass(frozen=True, kw_only=True)
class ChosenFrames:
    """Frame numbers, from 0."""

    frames: NDArray[np.intp]  # (segment, frame)
    pairs: NDArray[np.intp]  # (segment, flow, 2): the two frames of each flow field
    bounds: NDArray[np.float64]  # (segment, 2): seconds

    def first_pair(self) -> list[int]:
        """Return the earliest two frames between which there is flow, if any."""
        return min((p for p in self.pairs.reshape(-1, 2).tolist() if p[0] != p[1]), default=[])

    def only(self, segments: Sequence[int]) -> ChosenFrames:
        return ChosenFrames(**{name: array[list(segments)] for name, array in vars(self).items()})


def choose_frames(
    sampling: Sampling, times: NDArray[np.float64], start: float | None, end: float | None
) -> ChosenFrames:
    """Pick frames from those shown at `times`, which rise. A cut is on the same clock.

    A segment's frames lie `step_seconds` apart around its middle, or closer if it is short.
    Where it has too few, `spacing` "distinct" reaches into its neighbours, and "within"
    repeats frames. With "even" they are spread over the whole segment, however long, and
    flow is between neighbouring frames, as in the papers.
    """
    period = _period(times) if len(times) > 1 else sampling.step_seconds
    duration = times[-1] + period
    if end is not None and end <= times[0]:
        raise VideoError(f"the cut ends before the picture starts, at {times[0]:.2f} s")
    start = max(start or 0.0, float(times[0]))
    if start >= duration or (end or 0) > duration + max(1.0, period):
        raise VideoError(f"the cut lies past the video's end, at {duration:.2f} s")
    end = min(end or duration, duration)
    # A cut never sees a frame outside it: that one may show the next action.
    first = min(int(np.searchsorted(times, start - 1e-6)), len(times) - 1)
    inside = times[first : max(first + 1, int(np.searchsorted(times, end - 1e-6)))]

    edges = _edges(start, end, sampling)
    middles = (edges[:-1] + edges[1:] - period)[:, None] / 2
    step = (sampling.stride or (end - start) / sampling.segments) / sampling.frames
    if sampling.spacing != "even":
        step = min(step, sampling.step_seconds)
    if sampling.spacing == "distinct":
        step = max(step, period)

    def around_middles(count: int) -> NDArray[np.intp]:
        numbers = _nearest(inside, middles + step * (np.arange(count) - (count - 1) / 2))
        return _distinct(numbers, len(inside)) if sampling.spacing == "distinct" else numbers

    origin, last = around_middles(sampling.flows), len(inside) - 1
    reach = 0.0 if sampling.spacing == "even" else sampling.step_seconds
    target = np.maximum(_nearest(inside, inside[origin] + reach), origin + 1)
    target = np.minimum(target, last)
    earlier = np.minimum(_nearest(inside, inside[target] - reach), target - 1)
    origin = np.where(target == last, np.maximum(earlier, 0), origin)
    return ChosenFrames(
        frames=first + around_middles(sampling.frames),
        pairs=first + np.stack([origin, target], axis=-1),
        bounds=np.stack([edges[:-1], edges[1:]], axis=-1),
    )


def _period(times: NDArray[np.float64]) -> float:
    """Return the usual time between frames. Each window of a long recording asks for it."""
    step = len(times) // MOST_PERIODS + 1
    return float(np.median(times[1::step] - times[:-1:step]))


def _edges(start: float, end: float, sampling: Sampling) -> NDArray[np.float64]:
    """With a stride, the last segment takes the remainder, and any after it are empty."""
    if sampling.stride is None:
        return np.linspace(start, end, sampling.segments + 1)
    places = np.arange(sampling.segments + 1)
    count = min(sampling.segments, segment_count((start, end), sampling.stride))
    return np.where(places < count, start + sampling.stride * places, end)


def _distinct(numbers: NDArray[np.intp], available: int) -> NDArray[np.intp]:
    """Make each segment's rising frame numbers differ, unless the whole video has too few."""
    places = np.arange(numbers.shape[1])
    if len(places) > available:
        return numbers
    offsets = np.maximum.accumulate(numbers - places, axis=1)
    return np.asarray(offsets.clip(0, available - len(places)) + places)


def _nearest(times: NDArray[np.float64], wanted: NDArray[np.float64]) -> NDArray[np.intp]:
    # The millisecond settles ties alike in containers that round time stamps differently.
    return np.searchsorted((times[:-1] + times[1:]) / 2 + 1e-3, wanted)
