"""What the headings of a list mean, as people and annotation tools write them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from tbrnet.features.dataset.parts import part_word, words_of
from tbrnet.features.runtime.errors import UserError, some
from tbrnet.features.runtime.progress import log


def joined(heads: str, tails: str = "") -> set[str]:
    """Return each head alone, and followed by each tail."""
    return {head + tail for head, tail in product(heads.split(), ["", *tails.split()])}


PEOPLE = "subject participant person actor patient performer signer individual animal"
#: For each column, its other spellings: those that are sure first, those of last resort last.
SPELLINGS = {
    "path": (
        joined("video file filename filepath videopath"),
        joined("video file clip movie media recording", "path file name filepath filename")
        - joined("clip movie media recording")
        | joined("videos files paths fullpath relativepath framedir"),
        joined("clip movie media recording name folder videoid clipid"),
    ),
    "label": (
        joined("class"),
        joined("labels label class action activity behavior behaviour gesture", "name label"),
        joined("category exercise classid labelid actionid classindex"),
    ),
    "group": (joined("group", "id name"), joined(PEOPLE, "id name no number code")),
    "split": (joined("subset partition splitname datasplit traintest set dataset phase usage"),),
    "start": (joined("start"), joined("begin beginning onset"), joined("from in first")),
    "end": (joined("end"), joined("stop finish"), joined("to out until offset last")),
}
TIMES = ("start", "end")
LAST_RESORT = 3
TIME_FILLERS = {"time", "timestamp", "stamp", "t", "clip", "segment", "cut", "event", "action"}
SECONDS_IN = {
    # A clock's pattern, such as hh:mm:ss.ms, ends in seconds.
    r"((h+ )?(m+|min) )?(ss?|secs?|seconds?)( (s+|ms|msec|m{3}|f{3}))?|hms|": 1.0,
    r"ms|msecs?|millis|millisec(ond)?s?": 1e-3,
    r"us|μs|microsec(ond)?s?": 1e-6,
    r"(h+ )?(mins?|minutes?)|h+ m+": 60.0,
    r"h|hrs?|hours?": 3600.0,
}
COUNTS = {"f", "fr", "frame", "frames", "idx", "index", "sample", "samples", "tick", "ticks"} | {
    "%",
    "#",
}


@dataclass(frozen=True)
class Heading:
    text: str
    column: str
    rank: int  # 0 for the column's own name; the lowest wins
    unit_seconds: float | None = 1.0  # of a time; None for frames, or a unit that we don't know

    @property
    def order(self) -> tuple[bool, int, bool]:
        return self.unit_seconds is None, self.rank, self.unit_seconds != 1


def heading_of(text: str) -> Heading | None:
    if text.casefold() in SPELLINGS:
        return Heading(text, text.casefold(), 0)
    plain = "".join(words_of(re.sub(r"\(.*\)", "", text)))
    for column, ranks in SPELLINGS.items():
        for rank, spellings in enumerate(({column}, *ranks)):
            if column in TIMES:
                if found := time_heading(text, column, max(rank, 1), spellings):
                    return found
            elif plain in spellings:
                return Heading(text, column, max(rank, 1))
    return None


def time_heading(text: str, column: str, rank: int, spellings: set[str]) -> Heading | None:
    """Read `Stop (s)`, `time_end`, `startFrame` or `Begin Time - msec`."""
    run_together = r"(?i)\b(t|time|frame)?(start|begin|end|stop)(time|frame|ms|sec)?"
    words = words_of(re.sub(run_together + r"(?![a-z])", r"\1 \2 \3", text))
    words += re.findall("[%#]", text)
    marker = next((word for word in words if word in spellings), None)
    if marker is None or (rank == LAST_RESORT and marker != words[0]):
        return None
    rest = [word for word in words if word not in {marker, "in", *TIME_FILLERS}]
    for pattern, seconds in SECONDS_IN.items():
        if re.fullmatch(pattern, " ".join(rest)):
            return Heading(text, column, rank, seconds)
    has_unit = set(rest) <= set(words_of("".join(re.findall(r"[(\[].*", text))))
    return Heading(text, column, rank, None) if has_unit or COUNTS & set(rest) else None


def likeness(cells: Sequence[str]) -> tuple[int, int]:
    """Score a line as the header: by the columns that it names, then by how surely `path`."""
    known = [heading for cell in cells if (heading := heading_of(cell.strip()))]
    count = len({heading.column for heading in known})
    ranks = [heading.rank for heading in known if heading.column == "path"]
    if not ranks or (count == 1 and min(ranks) == LAST_RESORT):  # a folder may be named `clip`
        return 0, 0
    return count, -min(ranks)


def choose_columns(
    where: Path | str, texts: Sequence[str], values: Sequence[Collection[str]]
) -> dict[int, Heading]:
    """Return the headings to use, by position. `values` are the distinct cells under each."""
    found = {place: heading for place, text in enumerate(texts) if (heading := heading_of(text))}
    has_both = {heading.column for heading in found.values()} >= set(TIMES)
    for place, heading in list(found.items()):
        # `set` may count an exercise's sets, and `offset` alone may be anything.
        is_no_split = heading.column == "split" and not any(map(part_word, values[place]))
        is_no_time = heading.column in TIMES and heading.rank == LAST_RESORT and not has_both
        if heading.rank and (is_no_split or is_no_time):
            del found[place]

    chosen = {}
    for column in SPELLINGS:
        rivals = sorted((h.order, place) for place, h in found.items() if h.column == column)
        if len(rivals) > 1 and rivals[0][0] == rivals[1][0]:
            raise UserError(
                f"{where} has two columns that mean {column!r}: {texts[rivals[0][1]]!r} and "
                f"{texts[rivals[1][1]]!r}. Name the right one {column}, and only that one."
            )
        if rivals:
            chosen[rivals[0][1]] = found[rivals[0][1]]
    unused = {
        place: repr(text) if text else f"column {place + 1}"
        for place, text in enumerate(texts)
        if place not in chosen and (text or (place and any(values[place])))
    }
    _check_times(where, chosen.values(), [unused[place] for place in unused if place not in found])
    if unused:
        columns = ", ".join(SPELLINGS)
        log.warning(f"{where}: not using {some(unused.values(), 9)}; the columns are {columns}.")
    return chosen


def _check_times(where: Path | str, chosen: Collection[Heading], unknown: list[str]) -> None:
    times = [heading for heading in chosen if heading.column in TIMES]
    for heading in times:
        if heading.unit_seconds is None:
            raise UserError(
                f"{where}: the column {heading.text!r} does not count seconds, minutes or "
                "milliseconds. Give seconds (frames divided by the frame rate) under start and end."
            )
    if len(times) == 1 and unknown:
        (lacking,) = set(TIMES) - {times[0].column}
        raise UserError(
            f"{where} has {times[0].text!r} but no {lacking}, beside {some(unknown, 9)}, which "
            f"tbrnet does not know. Name the column of each cut's {lacking} {lacking!r}, or add "
            f"an empty one to mean the video's own {lacking}."
        )
