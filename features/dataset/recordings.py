"""A long recording, put together from the windows that a store holds of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.video import Span, Video


@dataclass(frozen=True)
class Recording:
    video: Video  # the whole file. It has failed if any window has
    windows: list[Video]  # in order

    @property
    def name(self) -> str:
        return self.video.name

    @property
    def span(self) -> Span:
        return self.windows[0].start or 0.0, self.windows[-1].end or 0.0

    def edges(self, stride: float) -> NDArray[np.float64]:
        """Return its segments' starts, and then its end."""
        start, end = self.span
        return np.append(start + stride * np.arange(segment_count(self.span, stride)), end)


def segment_count(span: Span, stride: float) -> int:
    """The last segment takes the remainder, so it is from a half to one and a half strides long."""
    return max(1, round(round(span[1] - span[0], 4) / stride - 1e-6))


def recordings_of(windows: Sequence[Video]) -> list[Recording]:
    """Recordings have no class, so `subfolder` gets all the folders that would begin with one."""
    by_file: dict[str, list[Video]] = {}
    for window in sorted(windows, key=lambda window: (window.file, window.start or 0)):
        by_file.setdefault(window.file, []).append(window)
    recordings = []
    for name, own in by_file.items():
        first = next((window for window in own if window.status == "failed"), own[0])
        folders = name.split("/")[:-1]
        folder = "/".join(folders[folders.index(first.label) :]) if first.label in folders else ""
        whole = replace(
            first, name=name, label="", subfolder=folder, start=None, end=None, signature=""
        )
        recordings.append(Recording(whole, own))
    return recordings
