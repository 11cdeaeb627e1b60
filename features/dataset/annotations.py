"""From annotation files to each recording's bouts."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tbrnet.features.dataset.boris import EXPORT_AGAIN, boris_events, is_boris
from tbrnet.features.dataset.elan import elan_events
from tbrnet.features.dataset.event_choice import choose_events
from tbrnet.features.dataset.event_tables import has_start, header_score, table_events
from tbrnet.features.dataset.events import ANNOTATED, BACKGROUND, Bout, Event, merged, union
from tbrnet.features.dataset.listing import SYSTEM_NAMES, suffix
from tbrnet.features.dataset.recording_names import RecordingNames, refuse_namesakes
from tbrnet.features.dataset.tables import LIST_SUFFIXES, read_grids
from tbrnet.features.dataset.video import clean_text
from tbrnet.features.runtime.errors import OptionError, UserError, some

__all__ = ["BACKGROUND", "Annotated", "Bout", "read_annotations"]

UNREAD_SUFFIXES = (".boris", ".xls", ".ods")


@dataclass(frozen=True)
class Annotated:
    """What is known of one recording. Within `stretches`, time without a bout is background."""

    bouts: list[Bout]  # sorted; those of different labels may overlap
    stretches: list[tuple[float, float]]
    group: str = ""
    part: str = ""


def read_annotations(
    source: Path,
    spans: Mapping[str, tuple[float, float]],
    notes: list[str],
    *,
    subject: str | None = None,
    rater: str | None = None,
    tier: str | None = None,
    point_seconds: float | None = None,
) -> dict[str, Annotated]:
    """Read a table, a BORIS export or an ELAN file, or a folder of them.

    Args:
        source: The file or folder.
        spans: Each recording's start and end in seconds, by its path below the recordings' folder.
            An end that isn't known yet is `math.inf`.
        notes: Gains what the user should be told.
        subject: Whose behaviour to read: a name, names with commas between, or `all`.
        rater: Whose annotations to read, likewise. It may name observations or files.
        tier: Which of ELAN's tiers to read, likewise.
        point_seconds: How long a point event lasts. Without it, they are left out.

    Returns:
        The recordings that have annotations, in the order of `spans`.
    """
    if point_seconds is not None and not 0 < point_seconds < math.inf:
        raise OptionError(f"--point-seconds is {point_seconds:g}. Give a number above 0.")
    names, own_notes = RecordingNames(spans), list[str]()
    events = [
        replace(event, file=file)
        for file, path in _files(source, own_notes).items()
        for event in _read_file(path, file, names, own_notes)
    ]
    if not events:
        raise UserError(f"{source} holds no annotations. Give rows of video, start, end and label.")
    recordings = names.sort(events, source, own_notes)
    recordings = choose_events(recordings, own_notes, tier=tier, rater=rater, subject=subject)
    for name, own in recordings.items():
        refuse_namesakes(name, own)
        for event in own:
            _check(event, name, spans[name])
    behaviours = [event for own in recordings.values() for event in own if event.is_behaviour]
    points = [event for event in behaviours if event.start == event.end]
    if point_seconds is None and points:
        labels = some(map(repr, dict.fromkeys(event.label for event in points)), 9)
        if len(points) == len(behaviours):
            raise UserError(
                f"{source} has only point events ({labels}). Say how long one lasts with "
                "--point-seconds."
            )
        own_notes.append(
            f"Point events are left out ({len(points):,}, of {labels}). To learn them, say how "
            "long one lasts with --point-seconds."
        )
    _refuse_near_labels(behaviours)
    if late := [
        e.where for name, own in recordings.items() for e in own if _is_late(e, spans[name])
    ]:
        own_notes.append(f"Clipped at the recording's end: {some(late)}.")
    annotated = {
        name: _annotated(name, recordings[name], span, point_seconds or 0.0)
        for name, span in spans.items()
        if name in recordings
    }
    notes += [note for note in dict.fromkeys(own_notes) if note not in notes]
    return annotated


def _files(source: Path, notes: list[str]) -> dict[str, Path]:
    """Return the annotation files by their names below `source`."""
    if not source.exists():
        raise UserError(
            f"{source} does not exist. Give a file of annotations, or a folder of them."
        )
    if not source.is_dir():
        return {clean_text(source.name): source}
    files, unread = {}, []
    for path in sorted(source.rglob("*")):
        below = path.relative_to(source)
        # Excel keeps `~$name` beside a workbook that is open.
        if any(part[0] in ".~" or part in SYSTEM_NAMES for part in below.parts) or path.is_dir():
            continue
        is_prose = suffix(path.name) == ".txt" and not read_grids(path, header_score)
        if is_prose or suffix(path.name) in UNREAD_SUFFIXES:
            unread.append(below)
        elif suffix(path.name) in {".eaf", *LIST_SUFFIXES}:
            files[clean_text(below.as_posix())] = path
    if not files:
        raise UserError(f"{source} has no annotations in .csv, .tsv, .xlsx or .eaf files.")
    if unread:
        notes.append(f"{source}: not read, as no table that tbrnet knows: {some(unread, 9)}.")
    return files


def _read_file(path: Path, file: str, names: RecordingNames, notes: list[str]) -> list[Event]:
    if suffix(path.name) == ".eaf":
        return elan_events(path, file, names, notes)
    if suffix(path.name) == ".boris":
        raise UserError(f"{path} is a BORIS project. Export its aggregated events, and give those.")
    grids = read_grids(path, header_score)
    if not grids:
        raise UserError(
            f"{path} has no header that names its columns. Add one such as video,start,end,label. "
            "From BORIS, give an export with its header; from ELAN, the .eaf file."
        )
    # A workbook's other sheets may list the videos or the behaviours.
    timed = [g for g in grids if is_boris(g) or has_start(g)]
    events = []
    for grid in timed or grids:
        read = boris_events if is_boris(grid) else table_events
        events += [
            replace(event, observation=event.observation or grid.sheet)
            for event in read(grid, file, names, notes)
        ]
    if timed and (others := [repr(grid.sheet) for grid in grids if grid not in timed]):
        notes.append(f"{path}: sheets without a column start are not read: {some(others)}.")
    return events


def _slack(span: tuple[float, float]) -> float:
    """Return how far past a recording's end a time may lie. Players disagree on the length."""
    return min(max(2.0, 0.01 * (span[1] - span[0])), 30.0)


def _is_late(event: Event, span: tuple[float, float]) -> bool:
    return event.is_behaviour and event.end > span[1] + 0.1


def _check(event: Event, recording: str, span: tuple[float, float]) -> None:
    said = f"{event.where}: {event.label!r}"
    if event.fault:
        raise UserError(f"{event.where}: {event.fault}")
    if event.end < event.start:
        raise UserError(
            f"{said} ends at {event.end:g} s, before its start at {event.start:g} s. "
            "Correct the times."
        )
    if event.media_seconds > span[1] + _slack(span):
        raise UserError(
            f"{event.where}: the observation lasts {event.media_seconds:g} s, but {recording} only "
            f"{span[1]:g} s, so its times may run over several files: {EXPORT_AGAIN}."
        )
    if event.start < -_slack(span):
        raise UserError(
            f"{said} starts {-event.start:g} s before {recording} does. Correct the time offset."
        )
    last = event.start if math.isinf(event.end) else event.end
    if last > span[1] + _slack(span):
        raise UserError(
            f"{said} reaches {last:g} s, but {recording} ends at {span[1]:g} s. The times may be "
            "frames or milliseconds, or another video's. Give seconds, or head the columns "
            "start_ms and end_ms."
        )


def label_key(label: str) -> str:
    """Return what labels share that differ only in case, spacing or punctuation."""
    plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".,;")
    return re.sub(r"(?<=[^\W\d])[ _/-]+(?=\w)", "", plain)


def _refuse_near_labels(events: Iterable[Event]) -> None:
    firsts: dict[str, Event] = {}
    for event in events:
        if (first := firsts.setdefault(label_key(event.label), event)).label != event.label:
            raise UserError(
                f"{event.where}: {event.label!r} and {first.label!r} ({first.where}) differ only "
                "in case, spacing or punctuation. Spell them alike, or name them further apart."
            )


def _only(recording: str, events: Sequence[Event], field: str, what: str) -> str:
    """Return the group or the part, which one row of a recording may give for all."""
    firsts = {getattr(event, field): event for event in events if getattr(event, field)}
    if len(firsts) > 1:
        first, second, *_ = firsts
        raise UserError(
            f"{firsts[second].where}: {recording} has two {what}, {first!r} and {second!r}. "
            "Keep one."
        )
    return str(next(iter(firsts), ""))


def _annotated(
    recording: str, events: Sequence[Event], span: tuple[float, float], point_seconds: float
) -> Annotated:
    marks = [event for event in events if event.label.casefold() == ANNOTATED]
    for mark in marks:
        if mark.start == mark.end or mark.start >= span[1] or mark.end <= span[0]:
            raise UserError(
                f"{mark.where}: the annotated stretch covers nothing of {recording}. Give it a "
                "start and a later end."
            )
    stretches = union((max(m.start, span[0]), min(m.end, span[1])) for m in marks) or [span]
    bouts = []
    for event in events:
        end = event.end if event.end > event.start else round(event.start + point_seconds, 6)
        start, end = max(event.start, span[0]), min(end, span[1])
        if not event.is_behaviour or end <= start:
            continue
        inside = [(max(start, a), min(end, b)) for a, b in stretches if a < end and start < b]
        if not inside:
            raise UserError(
                f"{event.where}: {event.label!r} at {start:g} s lies outside what the rows "
                f"labelled {ANNOTATED} cover of {recording}. Widen one, or remove this row."
            )
        bouts += [Bout(*times, event.label) for times in inside]
    return Annotated(
        merged(bouts),
        stretches,
        _only(recording, events, "group", "groups"),
        _only(recording, events, "part", "splits"),
    )
