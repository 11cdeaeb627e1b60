"""BORIS's aggregated and tabular exports, and the events that it imports."""

import io
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from tbrnet.features.dataset.event_tables import EXTRAS, described, squeezed
from tbrnet.features.dataset.events import BACKGROUND, Bout, Event, merged, tidy
from tbrnet.features.dataset.headings import Heading
from tbrnet.features.dataset.lists import typed_parts
from tbrnet.features.dataset.recording_names import RecordingNames
from tbrnet.features.dataset.tables import Grid, TableRow
from tbrnet.features.runtime.errors import UserError, some

IMPORT_HEADER = ("time", "subject", "code", "modifier", "comment")
NO_SUBJECT = "No focal subject"
#: Each column's headings, squeezed. Where several are present, the first is used.
COLUMNS = {
    "observation": ["observationid"],
    "media": ["source", "mediafile", "mediafilepath", "mediafilename"],
    "lengths": ["mediadurations", "mediaduration"],
    "total": ["totallength"],
    "offset": ["timeoffsets", "timeoffset"],
    "subject": ["subject"],
    "label": ["behavior", "behaviour", "code"],
    "modifier": ["modifiers", "modifier1", "modifier"],
    "status": ["status", "behaviortype", "behaviourtype"],
    "start": ["starts", "start"],
    "end": ["stops", "stop"],
    "time": ["time"],
    "rater": sorted(EXTRAS["rater"]),
    "group": ["group"],
    "split": ["split"],
}
LENGTH_SLACK_SECONDS = 0.5
EXPORT_AGAIN = "export the aggregated events again with BORIS 8 or later"


def is_boris(grid: Grid) -> bool:
    columns = {heading.column for heading in _choose(grid.name, grid.header, []).values()}
    if columns >= {"time", "label", "status"}:
        return bool(columns & {"media", "observation"})
    is_aggregated = columns >= {"media", "label", "start", "end"} and bool(
        columns & {"observation", "offset", "lengths", "total"}
    )
    return is_aggregated or set(map(squeezed, grid.header)) >= set(IMPORT_HEADER)


def _choose(
    table: str, texts: Sequence[str], values: Sequence[Collection[str]]
) -> dict[int, Heading]:
    # A user's own variable may have any name. BORIS's columns of events come after those.
    places = {squeezed(text): place for place, text in enumerate(texts)}
    chosen = {}
    for column, spellings in COLUMNS.items():
        found = [places[name] for name in spellings if name in places]
        if found:
            place = max(found) if column == "status" else found[0]
            chosen[place] = Heading(texts[place], column, 0)
    return chosen


def boris_events(grid: Grid, file: str, names: RecordingNames, notes: list[str]) -> list[Event]:
    """Read an export, or the table of `boris_workbook`, with each time on its own file's clock."""
    above = [[cell.strip() for cell in cells] for cells in grid.above if len(cells) > 1]
    # Before version 8, a tabular export describes its observation above the header.
    stated = {squeezed(cells[0]): cells[1] for cells in above}
    defaults = {c: stated[n] for c, own in COLUMNS.items() for n in own if n in stated}
    defaults = {
        c: defaults[c] for c in ("observation", "offset", "rater", "group") if c in defaults
    }
    playlist = [cells[1] for cells in above if squeezed(cells[0]) == "player1"]

    observations: dict[str, list[TableRow]] = {}
    for own in grid.rows(_choose):
        row = replace(own, cells=defaults | own.cells)
        observations.setdefault(row.cells.get("observation", ""), []).append(row)
    events: list[Event] = []
    for rows in observations.values():
        videos = _playlist(rows, playlist, notes) or [names.for_file(file, grid.name)]
        timed = _paired(rows) if "start" not in rows[0].cells else _aggregated(rows)
        events += _on_own_clocks(timed, rows[0], videos, names)
    modifiers = {row.cells.get("modifier", "") for rows in observations.values() for row in rows}
    if modifiers - {"", "None"}:
        notes.append("BORIS's modifiers are not used: a behaviour is one label with any of them.")
    return events


def _number(row: TableRow, column: str, text: str | None = None) -> float:
    """Read seconds, which a time offset can make negative."""
    text = row.cells[column] if text is None else text
    cell = TableRow(
        row.where,
        {column: text.removeprefix("-")},
        row.decimal_comma,
        {column: Heading(column, column, 0)},
    )
    if (seconds := cell.seconds(column)) is None:
        raise UserError(f"{row.where} has no {column}. Write it in seconds, or export again.")
    return -seconds if text.startswith("-") else seconds


def _events(rows: Sequence[TableRow]) -> Iterator[tuple[TableRow, Event]]:
    for row, part in zip(rows, typed_parts(rows), strict=True):
        event = described(row, "", part)
        if not event.label:
            raise UserError(f"{row.where} has no behaviour. Write it, or remove the row.")
        is_anyones = not event.is_behaviour and event.subject in {"", NO_SUBJECT}
        yield row, replace(event, subject="" if is_anyones else event.subject or NO_SUBJECT)


def _unpaired(event: Event, lacking: str) -> UserError:
    return UserError(
        f"{event.where}: {event.label!r} has no {lacking}. Add it, or use BORIS's "
        '"Fix unpaired events" and export again.'
    )


def _aggregated(rows: Sequence[TableRow]) -> Iterator[Event]:
    for row, event in _events(rows):
        start = _number(row, "start")
        if row.cells.get("status", "").upper() == "POINT":
            yield replace(event, start=start, end=start)
        elif row.cells.get("end", "").upper() in {"", "NA", "UNPAIRED"}:
            raise _unpaired(event, "STOP")
        else:
            yield replace(event, start=start, end=_number(row, "end"))


def _paired(rows: Sequence[TableRow]) -> Iterator[Event]:
    """Join each START to its STOP. Without a status, a behaviour's rows turn it on and off."""
    begun: dict[tuple[str, str], list[Event]] = {}
    for row, event in sorted(_events(rows), key=lambda pair: _number(pair[0], "time")):
        time, own = _number(row, "time"), begun.setdefault((event.subject, event.label), [])
        status = row.cells.get("status", "STOP" if own else "START")
        match status.upper():
            case "POINT":
                yield replace(event, start=time, end=time)
            case "START":
                own.append(replace(event, start=time))
            case "STOP" if own:
                yield replace(own.pop(), end=time)
            case "STOP":
                raise _unpaired(event, "START")
            case _:
                raise UserError(
                    f"{row.where}: the status is {status!r}. Write START, STOP or POINT."
                )
    for own in begun.values():
        if own:
            raise _unpaired(own[0], "STOP")


def _playlist(rows: Sequence[TableRow], listed: list[str], notes: list[str]) -> list[str]:
    """Return the files that the first player showed in turn, or none if the table doesn't say."""
    if "media" not in rows[0].cells:
        return listed
    videos = dict.fromkeys(listed if len(listed) > 1 else [])
    time = "start" if "start" in rows[0].cells else "time"
    in_turn = sorted(rows, key=lambda row: _number(row, time))
    for media, row in {row.cells["media"]: row for row in in_turn}.items():
        if media.upper() in {"", "NA", "LIVE"}:
            raise UserError(
                f"{row.where} names no media file, as in a live observation. Write the "
                f"recording's name under {row.headings['media'].text!r}, if the times are its own."
            )
        first, *others = re.split(r"(?i)[|\s]*player #\d+:\s*", media)[1:] or [media]
        if others:
            notes.append(f"{row.where}: of several players, only the first one's video is used.")
        videos |= dict.fromkeys(name.strip() for name in first.split(";"))
    return list(videos)


def _total(row: TableRow) -> float:
    """Return the length of all the files together, which is all that older exports state."""
    text = "" if "lengths" in row.cells else row.cells.get("total", "")
    return float(text) if re.fullmatch(r"\d+\.?\d*", text) else 0.0


def _lengths(row: TableRow, videos: Sequence[str], names: RecordingNames) -> list[float]:
    """Return each file's length: as stated, or else the recordings', if those add up."""
    stated = row.cells.get("lengths", "").split("|")[0].split(";")
    if len(stated) == len(videos) and "NA" not in stated:
        return [_number(row, "lengths", text.strip()) for text in stated]
    found = [names.find(video, row.where) for video in videos]
    lengths = [names.spans[name][1] for name in found if name]
    add_up = math.inf in lengths or abs(sum(lengths) - _total(row)) <= LENGTH_SLACK_SECONDS
    if len(lengths) == len(videos) and _total(row) and add_up:
        return lengths
    raise UserError(
        f"{row.where}: the observation runs over several files ({some(videos)}), and the export "
        f"lacks their lengths. Put all of them among the recordings, uncut. Or {EXPORT_AGAIN}."
    )


def _on_own_clocks(
    events: Iterable[Event], row: TableRow, videos: Sequence[str], names: RecordingNames
) -> Iterator[Event]:
    """BORIS's clock starts at the time offset, and runs on from one file to the next."""
    offset = _number(row, "offset") if row.cells.get("offset") else 0.0
    joins, total = [], _total(row)
    if len(videos) > 1:
        lengths = _lengths(row, videos, names)
        if math.inf in lengths:  # not known before extraction, when the file is only checked
            lengths = [total / len(videos)] * len(videos)
        joins, total = list(accumulate(lengths[:-1])), 0.0
    for event in events:
        start, end = event.start - offset, event.end - offset
        for video, low, high in zip(videos, [-math.inf, *joins], [*joins, math.inf], strict=True):
            if low <= start < high or start < low < end:
                zero = max(low, 0.0)
                times = round(max(start, low) - zero, 6), round(min(end, high) - zero, 6)
                yield replace(event, video=video, start=times[0], end=times[1], media_seconds=total)


def _switches(bouts: Sequence[Bout]) -> list[tuple[float, str]]:
    """Return (time, code) rows. BORIS takes a code's rows for its starts and stops in turn."""
    rounded = [Bout(round(b.start, 3), round(b.end, 3), tidy(b.label)) for b in bouts]
    kept = merged(bout for bout in rounded if bout.label != BACKGROUND and bout.start < bout.end)
    rows = [(bout.end, 0, bout.label) for bout in kept] + [(b.start, 1, b.label) for b in kept]
    return [(time, label) for time, _, label in sorted(rows)]


def boris_workbook(bouts: Sequence[Bout]) -> bytes:
    """Return the `.xlsx` file that BORIS's "Import observations" adds to an open observation."""
    from openpyxl import Workbook  # slow to import
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = Workbook()
    sheet = book.worksheets[0]
    sheet.append(IMPORT_HEADER)
    for number, (time, label) in enumerate(_switches(bouts), start=2):
        sheet.cell(number, 1, time)
        code = sheet.cell(number, 3, ILLEGAL_CHARACTERS_RE.sub("", label))
        code.data_type = "s"  # so that a label such as =1+1 is no formula
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()
