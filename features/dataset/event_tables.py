"""Tables of video, start, end and label, under the headings that people use."""

import math
import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace

from tbrnet.features.dataset.events import Event, tidy
from tbrnet.features.dataset.headings import (
    SPELLINGS,
    Heading,
    choose_columns,
    heading_of,
    joined,
    time_heading,
)
from tbrnet.features.dataset.listing import VIDEO_SUFFIXES, suffix
from tbrnet.features.dataset.lists import typed_parts
from tbrnet.features.dataset.parts import parts_of, words_of
from tbrnet.features.dataset.recording_names import RecordingNames
from tbrnet.features.dataset.tables import Grid, TableRow
from tbrnet.features.runtime.errors import UserError, some

RATERS = "rater annotator observer coder scorer experimenter labeler labeller"
#: The columns that a list of clips lacks.
EXTRAS = {
    "subject": SPELLINGS["group"][1] | joined("mouse rat", "id name no number"),
    "rater": joined(RATERS, "id name initials") | joined("annotated coded scored rated", "by"),
    "tier": joined("tier", "id name"),
    "id": {"id"},
}
LIKE_GROUPS = EXTRAS["subject"] | SPELLINGS["group"][0]
#: In order. They are the label only where no heading says so more surely.
VAGUE_LABELS = ("annotation", "event", "state", "behaviors", "behaviours", "code", "type")


def squeezed(text: str) -> str:
    """Return a heading without spaces, punctuation or capitals."""
    return "".join(words_of(text))


def _duration(text: str) -> Heading | None:
    return time_heading(text, "duration", 1, {"duration", "dur"})


def header_score(cells: Sequence[str]) -> tuple[int, int]:
    """Score a line as a header, by the columns that it names. One must be a time."""
    columns = {heading.column for cell in cells if (heading := heading_of(cell.strip()))}
    names = set(map(squeezed, cells))
    columns |= names & {"time", *VAGUE_LABELS}
    is_header = len(columns) > 1 and columns & {"start", "end", "time", "path"}
    return (len(columns), 0) if is_header else (0, 0)


def has_start(grid: Grid) -> bool:
    return any(heading.column == "start" for heading in filter(None, map(heading_of, grid.header)))


def _choose(
    table: str, texts: Sequence[str], values: Sequence[Collection[str]]
) -> dict[int, Heading]:
    """Take the columns that only annotations have, and leave the rest to a list's rules."""
    names = [squeezed(text) for text in texts]
    known = {heading.column for text in texts if (heading := heading_of(text))}
    extras: dict[int, Heading] = {}
    for column, spellings in EXTRAS.items():
        places = [place for place, name in enumerate(names) if name in spellings]
        if len(places) > 1:
            raise UserError(
                f"{table} has two columns that mean {column!r}: {texts[places[0]]!r} and "
                f"{texts[places[1]]!r}. Remove or rename one."
            )
        extras |= {place: Heading(texts[place], column, 1) for place in places}
    vague = [names.index(name) for name in VAGUE_LABELS if name in names]
    if "label" not in known and vague:
        extras[vague[0]] = Heading(texts[vague[0]], "label", 1)
    shown = ["" if place in extras else text for place, text in enumerate(texts)]
    durations = {place: h for place, text in enumerate(texts) if (h := _duration(text))}
    if "end" not in known and len(durations) == 1:
        ((place, heading),) = durations.items()
        if heading.unit_seconds:
            extras[place], shown[place] = heading, "end"  # so that the start isn't alone
    rest = [() if place in extras else own for place, own in enumerate(values)]
    chosen = choose_columns(table, shown, rest) | extras
    columns = {heading.column for heading in chosen.values()}
    if "duration" in columns:
        columns.add("end")
    if missing := [column for column in ("start", "end", "label") if column not in columns]:
        raise UserError(
            f"{table} has no column {' or '.join(missing)}: its header is "
            f"{some(map(repr, texts), 9)}. Give the columns video, start, end and label."
        )
    return {place: h for place, h in chosen.items() if h.column != "group" or not h.rank}


def described(row: TableRow, video: str, part: str) -> Event:
    """Return a row's event, but for its times."""
    cells = {column: tidy(text) for column, text in row.cells.items()}
    return Event(
        where=row.where,
        video=video,
        start=0.0,
        end=math.inf,
        label=cells["label"],
        subject=cells.get("subject", ""),
        rater=cells.get("rater", ""),
        tier=cells.get("tier", ""),
        observation=cells.get("observation", ""),
        group=cells.get("group", ""),
        part=part,
    )


def table_events(grid: Grid, file: str, names: RecordingNames, notes: list[str]) -> list[Event]:
    """Read a table. One without a column of videos is about the video that it is named for."""
    rows = grid.rows(_choose)
    if not rows:
        return []
    events = []
    videos = _videos(grid, rows, file, names, notes)
    for row, video, part in zip(rows, videos, typed_parts(rows), strict=True):
        event = described(row, video, part or (grid.sheet and _sheet_part(grid.sheet)))
        start, end = row.seconds("start"), row.seconds("end")
        if start is not None and (duration := row.seconds("duration")) is not None:
            end = round(start + duration, 6)
        if not event.label:
            raise UserError(f"{row.where} has no label. Write one, or background for none.")
        if event.is_behaviour and (start is None or end is None):
            raise UserError(
                f"{row.where}: {event.label!r} has no {'start' if start is None else 'end'}. "
                "Write both times; those of a point event are the same."
            )
        events.append(replace(event, start=start or 0.0, end=math.inf if end is None else end))
    _refuse_blanks(events)
    likely = [text for text in grid.header if squeezed(text) in LIKE_GROUPS]
    if likely and "group" not in rows[0].cells:
        notes.append(
            f"{grid.name}: {likely[0]!r} is not a group. To keep each one's recordings in one "
            "fold, name the column group."
        )
    return events


def _refuse_blanks(events: Sequence[Event]) -> None:
    """A blank among several names may mean the name above it, or everyone."""
    for field in ("subject", "rater"):
        names: dict[str, set[str]] = {}
        for event in events:
            names.setdefault(event.video, set()).add(getattr(event, field))
        for event in events:
            if event.is_behaviour and not getattr(event, field) and len(names[event.video]) > 2:
                raise UserError(
                    f"{event.where} has no {field}, and {event.video} has several. "
                    "Write one in each row."
                )


def _sheet_part(sheet: str) -> str:
    return parts_of([sheet]).get(sheet, "")


def _videos(
    grid: Grid, rows: Sequence[TableRow], file: str, names: RecordingNames, notes: list[str]
) -> list[str]:
    def fits(column: str) -> bool:
        return any(
            row.cells.get(column) and names.find(row.cells[column], row.where) for row in rows
        )

    paths = [row.cells["path"] for row in rows if "path" in row.cells]
    if not paths:
        is_named = grid.sheet and names.find(grid.sheet, grid.name)
        video = grid.sheet if is_named else names.for_file(file, grid.name)
        if names.find(video, grid.name):
            return [video] * len(rows)
        paths = [video] * len(rows)
    # ELAN's own table names the .eaf files, which are usually named for their videos.
    paths = [path.removesuffix(".eaf") for path in paths]
    # A column `file` may name the files that the table was joined from, and `ID` the videos.
    are_videos = any(suffix(posixpath.basename(path)) in VIDEO_SUFFIXES for path in paths)
    is_counter = all(row.cells.get("id", "").isdigit() for row in rows)
    if not are_videos and not is_counter and not fits("path") and fits("id"):
        notes.append(f"{grid.name}: the column {rows[0].headings['id'].text!r} names the videos.")
        return [row.cells["id"] for row in rows]
    return paths
