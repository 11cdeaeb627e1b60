"""Scoring cuts from a single recording, by keeping training and test apart in time."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.folds import Indices

CUT = "cut:"
FEWEST_CUTS = 3  # in a given split's average test stretch: shorter ones are shuffled cuts


def cut_key(video: Video) -> str:
    """Name a cut as `group_keys` names a file."""
    return f"{CUT}{video.content}:{video.start or 0.0}:{video.end or math.inf}"


class Timeline:
    """The times that some cuts cover, by recording."""

    def __init__(self, keys: Iterable[str]) -> None:
        spans: dict[str, list[list[float]]] = {}
        for key in keys:
            if key.startswith(CUT):
                _, content, *edges = key.split(":")
                spans.setdefault(content, []).append([float(edge) for edge in edges])
        self.spans = {content: np.array(own) for content, own in spans.items()}

    def overlaps(self, video: Video) -> bool:
        if video.content not in self.spans:
            return False
        starts, ends = self.spans[video.content].T
        return bool(((starts < (video.end or math.inf)) & ((video.start or 0) < ends)).any())


def _in_order(videos: Sequence[Video]) -> list[list[int]]:
    """Return each recording's cuts, from first to last."""
    recordings: dict[str, list[int]] = {}
    for index in sorted(range(len(videos)), key=lambda index: videos[index].start or 0):
        recordings.setdefault(videos[index].content, []).append(index)
    return list(recordings.values())


def stretches(videos: Sequence[Video], labels: Indices, count: int) -> Indices:
    """Return for each cut the first of its stretch.

    A recording has `count` stretches, or more where that takes a class into a second one.
    """
    recordings, firsts = _in_order(videos), np.arange(len(videos))
    while True:
        for cuts in recordings:
            for stretch in np.array_split(cuts, min(count, len(cuts))):
                firsts[stretch] = stretch[0]
        spans = np.bincount(np.unique([labels, firsts], axis=1)[0])
        if (spans >= np.minimum(2, np.bincount(labels))).all():
            return firsts
        count *= 2


def is_shuffled(videos: Sequence[Video], tested: NDArray[np.bool_]) -> bool:
    """Whether test cuts are strewn among the others, and not in stretches of their own."""
    recordings = _in_order(videos)
    runs = sum(int((np.diff(tested[cuts], prepend=0) == 1).sum()) for cuts in recordings)
    return runs > max(2 * len(recordings), int(tested.sum()) / FEWEST_CUTS)
