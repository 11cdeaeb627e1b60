"""Labelling a long recording: a window slides over its segments, one segment at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.csv_files import write_csv
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.runtime.progress import progress
from tbrnet.prediction.decoders import Classifier
from tbrnet.prediction.voter import Voter

MOST_CLASSES_DRAWN = 30


@dataclass(frozen=True)
class Interval:
    start: float  # seconds
    end: float
    label: str
    score: float  # the label's mean probability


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


def write_timeline(intervals: list[Interval], title: str, table: Path, picture: Path) -> None:
    import pandas as pd  # this and matplotlib are slow to import

    from tbrnet.features.runtime.pictures import drawing

    lengths: dict[str, float] = {}
    for interval in intervals:
        lengths[interval.label] = lengths.get(interval.label, 0) + interval.end - interval.start
    shown = sorted(sorted(lengths, key=lambda label: -lengths[label])[:MOST_CLASSES_DRAWN])
    with drawing(picture, 11, 1.3 + 0.3 * len(shown)) as figure:
        axes = figure.subplots()
        for row, label in enumerate(shown):
            own = [interval for interval in intervals if interval.label == label]
            colours = [(0.12, 0.37, 0.66, 0.25 + 0.75 * interval.score) for interval in own]
            axes.broken_barh(
                [(i.start, i.end - i.start) for i in own], (row - 0.4, 0.8), facecolors=colours
            )
        axes.set_yticks(np.arange(len(shown)), [label[:40] for label in shown])
        axes.set(
            xlabel="seconds (darker is surer)",
            xlim=(intervals[0].start, intervals[-1].end),
            title=title[-90:],
        )
        axes.invert_yaxis()
    write_csv(table, pd.DataFrame(intervals))
