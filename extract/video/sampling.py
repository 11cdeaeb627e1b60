"""Which frames of a video an encoder sees."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.errors import VideoError

FLOW_CROP = 112  # flow is computed at no larger a size, and is given in pixels of this size
# What a stored sampling means where it is silent. Leaving these out keeps format 1's fingerprints.
UNSTATED: dict[str, Any] = {"spacing": "within", "framing": "centre"}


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
    crop_share: float = 0.875  # of the window that shifted crops move in: 112 of 128
    flow: str | None = "dis-medium"
    flow_stack: int = 1  # flow fields that start at each frame
    flow_bound: float = 20.0  # the range of precomputed flow images
    fps: float = 25.0  # of folders of frames
    region: str | None = None  # left,top,right,bottom as fractions of the frame
    spacing: str = "distinct"  # see `choose`
    framing: str = "follow"  # or "squeeze", or the centre crops "centre" and "paper"

    def to_json(self) -> dict[str, Any]:
        return {name: x for name, x in asdict(self).items() if (name, x) not in UNSTATED.items()}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Read what `to_json` gave. Other entries, such as the rest of a recipe, are ignored."""
        stated = {field.name: content[field.name] for field in fields(cls) if field.name in content}
        return cls(**UNSTATED | stated)

    @property
    def is_whole(self) -> bool:
        """Whether all of the picture is fitted into the square."""
        return self.framing in ("follow", "squeeze")

    @property
    def flow_size(self) -> int:
        return min(self.size, FLOW_CROP)

    @property
    def flows(self) -> int:
        return self.frames + self.flow_stack - 1 if self.flow else 0

    def choose(self, times: NDArray[np.float64], start: float | None, end: float | None) -> Choice:
        """Pick frames from those shown at `times`, which rise. A cut is on the same clock.

        A segment's frames lie `step_seconds` apart around its middle, or closer if it is short.
        Where it has too few, `spacing` "distinct" reaches into its neighbours, and "within"
        repeats frames. With "even" they are spread over the whole segment, however long, and
        flow is between neighbouring frames, as in the papers.
        """
        period = float(np.median(np.diff(times))) if len(times) > 1 else self.step_seconds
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

        edges = np.linspace(start, end, self.segments + 1)
        middles = (edges[:-1] + edges[1:] - period)[:, None] / 2
        step = (end - start) / self.segments / self.frames
        if self.spacing != "even":
            step = min(step, self.step_seconds)
        if self.spacing == "distinct":
            step = max(step, period)

        def around_middles(count: int) -> NDArray[np.intp]:
            numbers = _nearest(inside, middles + step * (np.arange(count) - (count - 1) / 2))
            return _distinct(numbers, len(inside)) if self.spacing == "distinct" else numbers

        origin, last = around_middles(self.flows), len(inside) - 1
        reach = 0.0 if self.spacing == "even" else self.step_seconds
        target = np.maximum(_nearest(inside, inside[origin] + reach), origin + 1)
        target = np.minimum(target, last)
        earlier = np.minimum(_nearest(inside, inside[target] - reach), target - 1)
        origin = np.where(target == last, np.maximum(earlier, 0), origin)
        return Choice(
            frames=first + around_middles(self.frames),
            pairs=first + np.stack([origin, target], axis=-1),
            bounds=np.stack([edges[:-1], edges[1:]], axis=-1),
        )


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
