"""What one line of an annotation file says, and the bouts that such lines become."""

from collections.abc import Iterable
from dataclasses import dataclass

from tbrnet.features.dataset.video import clean_text

BACKGROUND = "background"
ANNOTATED = "annotated"  # the label of a stretch that someone went through


@dataclass(frozen=True)
class Bout:
    """One behaviour, in seconds on the recording's player clock."""

    start: float
    end: float
    label: str


@dataclass(frozen=True, kw_only=True)
class Event:
    """One annotation as its file gives it. A point event ends where it starts."""

    where: str
    video: str  # as the file spells it
    start: float
    end: float  # infinite for "to the recording's end"
    label: str
    subject: str = ""
    rater: str = ""
    tier: str = ""
    observation: str = ""  # BORIS's name for one pass through a video
    file: str = ""  # the annotation file, below the folder of such files
    group: str = ""
    part: str = ""
    media_seconds: float = 0.0  # the length of all that was played, where only that is known
    fault: str = ""  # why it can't be used; an error only if the event is chosen

    @property
    def is_behaviour(self) -> bool:
        return self.label.casefold() not in {BACKGROUND, ANNOTATED}


def tidy(text: str) -> str:
    """Make each run of spaces one space, and drop those that can't be seen."""
    return " ".join(clean_text(text).replace("\u200b", "").replace("\ufeff", "").split())


def union(intervals: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Join the intervals that overlap or touch."""
    joined: list[tuple[float, float]] = []
    for start, end in sorted(intervals):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def merged(bouts: Iterable[Bout]) -> list[Bout]:
    """Sort bouts, and join those of one label that overlap or touch."""
    by_label: dict[str, list[tuple[float, float]]] = {}
    for bout in bouts:
        by_label.setdefault(bout.label, []).append((bout.start, bout.end))
    joined = [Bout(*times, label) for label, own in by_label.items() for times in union(own)]
    return sorted(joined, key=lambda bout: (bout.start, bout.end, bout.label))
