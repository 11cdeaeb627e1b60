"""A timeline from a model of clips: a window slides over the recording, a segment at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.ethograms import Interval
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.runtime.progress import progress
from tbrnet.prediction.decoders import Classifier
from tbrnet.prediction.voter import Voter


def votes_over_time(
    voter: Voter, video: Video, start: float, end: float, window_seconds: float, classes: int
) -> Tensor:
    """Cut `start` to `end` into windows, and return (window, segment, class) votes."""
    count = max(1, round((end - start) / window_seconds))
    edges = np.linspace(start, end, count + 1).tolist()
    cuts = [replace(video, start=a, end=b) for a, b in itertools.pairwise(edges)]

    def windows() -> Iterator[Tensor]:
        for encoded in voter.encode(cuts):
            if isinstance(encoded, VideoError):
                raise encoded
            yield voter.decoders.features(encoded.arrays)

    votes = torch.zeros(count, voter.decoders.selection.segments, classes)
    slide(progress(windows(), "Timeline", count), voter.decoders, votes.flatten(0, 1))
    return votes


@torch.no_grad()
def slide(blocks: Iterable[Tensor], model: Classifier, total: Tensor) -> None:
    """Add each segment's probabilities to `total`, of (segment, class).

    `blocks` are consecutive windows of (segment, width). A window's vote counts most at its middle.
    """
    previous, start = torch.empty(0), 0
    for block in blocks:
        size = len(block)
        joined = torch.cat([previous, block])
        windows = joined.unfold(0, size, 1).transpose(1, 2)
        weights = torch.hann_window(size + 2, periodic=False)[1:-1, None] ** 2
        for scores in model(windows):
            total[start : start + size] += weights * scores
            start += 1
        previous = block[1:]


def intervals_of(
    total: Tensor, first: float, last: float, classes: Sequence[str]
) -> list[Interval]:
    scores, step = total / total.sum(dim=1, keepdim=True), (last - first) / len(total)
    found, start = [], 0
    for label, run in itertools.groupby(scores.argmax(dim=1).tolist()):
        end = start + len(list(run))
        score = round(float(scores[start:end, label].mean()), 4)
        times = round(first + start * step, 3), round(first + end * step, 3)
        found.append(Interval(*times, classes[label], score))
        start = end
    return found
