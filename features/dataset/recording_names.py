"""Telling which recording an annotation file means, by a name from another computer."""

import difflib
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

from tbrnet.features.dataset.events import Event
from tbrnet.features.dataset.listing import VIDEO_SUFFIXES, suffix
from tbrnet.features.dataset.matching import Matcher, stem
from tbrnet.features.dataset.video import Video, clean_text
from tbrnet.features.runtime.errors import UserError, some

TYPO_CHARACTERS = 2


def plain_path(name: str) -> str:
    """Return a typed path or a file URL with forward slashes, and without `./`."""
    if re.match(r"file:[/\\]", name, re.IGNORECASE):
        name = unquote(name[len("file:") :])
    return posixpath.normpath(clean_text(name).replace("\\", "/"))


def _folder(name: str) -> str:
    return PurePosixPath(plain_path(name)).parent.name.casefold().removeprefix("..")


def _bare(name: str) -> str:
    return stem(posixpath.basename(plain_path(name)))


class RecordingNames:
    """Finds a recording by its path, or else by a file name or stem that only it has."""

    def __init__(self, spans: Mapping[str, tuple[float, float]]) -> None:
        self.spans, self.names = spans, list(spans)
        self.folders = set(map(_folder, self.names)) - {""}
        self.matcher = Matcher([Video(name=name) for name in self.names], [])
        self.known: dict[str, str | None] = {}

    def find(self, name: str, where: str) -> str | None:
        if name not in self.known:
            path = plain_path(name)
            found = self.matcher.named(path, where)
            # day2/a.mp4 is not day1/a.mp4 or a.mp4, where day2 is a folder of recordings too.
            if _folder(path) in self.folders:
                found = [index for index in found if _folder(self.names[index]) == _folder(path)]
            elif not found:
                found = self.matcher.named(posixpath.basename(path), where)
            self.known[name] = self.names[found[0]] if found else None
        return self.known[name]

    def for_file(self, file: str, where: str) -> str:
        """Return the video that `a.csv` or `a.mp4.boris.xlsx` is named for."""
        name = whole = posixpath.splitext(file)[0]
        while not self.find(name, where):
            name, ending = posixpath.splitext(name)
            if not ending or ending[1:].isdigit():
                return whole
        return name

    def sort(
        self, events: Sequence[Event], source: object, notes: list[str]
    ) -> dict[str, list[Event]]:
        """Return each recording's events. Those of absent videos are noted, or refused."""
        found = {event.video: self.find(event.video, event.where) for event in events}
        surely = {ours for name, ours in found.items() if ours and _folder(name) == _folder(ours)}
        present: dict[str, list[Event]] = {}
        absent: list[Event] = []
        for event in events:
            ours = found[event.video]
            if ours and ours in surely and _folder(ours) and _is_elsewhere(event.video, ours):
                ours = None
            if ours:
                present.setdefault(ours, []).append(event)
            else:
                absent.append(event)
        if not present:
            raise UserError(
                f"{source} names none of the recordings: {events[0].where} is about "
                f"{events[0].video!r}, and they have names such as {some(self.names)}. Give each "
                "row its recording's name in a column named path, or rename the recordings."
            )
        if absent:
            self._refuse_typos(absent, present)
            names = list(dict.fromkeys(event.video for event in absent))
            notes.append(
                f"{source} has annotations of videos that are not among the recordings, and they "
                f"are left out: {some(names, 9)}."
            )
        return present

    def _refuse_typos(self, absent: Sequence[Event], present: dict[str, list[Event]]) -> None:
        counts = Counter(event.video for event in absent)
        stems = {_bare(name): name for name in self.names}
        for name, event in {event.video: event for event in reversed(absent)}.items():
            for close in difflib.get_close_matches(_bare(name), stems, cutoff=0.75):
                if not 0 < _changes(_bare(name), close) <= TYPO_CHARACTERS:
                    continue
                # mouse_01 beside mouse_02 is seldom a slip, least of all where many are absent.
                is_misspelt = _numbers(_bare(name)) == _numbers(close)
                if stems[close] in present:
                    is_typo = is_misspelt and counts[name] == 1
                else:
                    is_typo = is_misspelt or len(counts) == 1
                if is_typo:
                    raise UserError(
                        f"{event.where}: there is no recording {name!r}, but there is "
                        f"{stems[close]!r}. Correct the name, or remove its annotations."
                    )


def _is_elsewhere(name: str, recording: str) -> bool:
    """Tell `day2/a.mp4` from `day1/a.mp4`. A path from another computer's root may be either."""
    is_absolute = re.match(r"/|\w:", plain_path(name))
    return not is_absolute and _folder(name) not in {"", _folder(recording)}


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def _changes(first: str, second: str) -> int:
    steps = difflib.SequenceMatcher(None, first, second).get_opcodes()
    return sum(max(b - a, d - c) for step, a, b, c, d in steps if step != "equal")


def refuse_namesakes(recording: str, events: Sequence[Event]) -> None:
    """Refuse `day1/a.mp4` beside `day2/a.mp4`, or `a.avi` beside `a.mp4`, for one recording."""
    firsts: dict[tuple[str, str, str], tuple[str, Event]] = {}
    for event in {(e.video, e.rater, e.file): e for e in events}.values():
        ending = suffix(event.video) if suffix(event.video) in VIDEO_SUFFIXES else ""
        for kind, value in (("folder", _folder(event.video)), ("suffix", ending)):
            if not value:
                continue
            known, first = firsts.setdefault((kind, event.rater, event.file), (value, event))
            if known != value:
                raise UserError(
                    f"{event.where}: {event.video!r} and {first.video!r} both fit the recording "
                    f"{recording}. Spell them alike, or remove the rows of the one that isn't here."
                )
