"""Reading tables as spreadsheets save them and people type them."""

import csv
import io
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tbrnet.features.dataset.headings import Heading, choose_columns, heading_of, likeness
from tbrnet.features.dataset.parts import part_word
from tbrnet.features.runtime.csv_files import unescape
from tbrnet.features.runtime.errors import UserError, some
from tbrnet.features.runtime.progress import log

MAX_ROWS = 2_000_000
MAX_BYTES = 500_000_000
HEADER_WITHIN_LINES = 50
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
LIST_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|sum|summe|gesamt|count|average|合计)"
    r"( (videos|clips|files))?\s*(:.*|\(.*\))?|\d+ (videos|clips|files)( in total)?",
    re.IGNORECASE,
)
COMMENTS = ("# ", "```")

#: How much a line is like the header. (0, 0) is not at all.
type Score = Callable[[Sequence[str]], tuple[int, int]]
#: From a table's name, its headings and the values under each, to the headings to use.
type Choose = Callable[[str, Sequence[str], Sequence[Collection[str]]], dict[int, Heading]]


@dataclass(frozen=True)
class TableRow:
    """One line of a table. A column that the table lacks is missing from `cells`."""

    where: str
    cells: dict[str, str]
    decimal_comma: bool = False
    headings: Mapping[str, Heading] = field(default_factory=dict)  # none in a headerless list

    def seconds(self, column: str) -> float | None:
        """Read a time: `75.5`, `75,5`, `1:15.5` or `0:01:15.5`."""
        text = self.cells.get(column, "")
        if not text:
            return None
        heading = self.headings[column]
        unit = heading.unit_seconds or 1
        # Milliseconds run into thousands, which some countries mark with a point.
        marks = "," if not self.decimal_comma else ".," if unit < 1 else ""
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text) and text[-4] in marks:
            raise UserError(
                f"{self.where}: {column} is {text!r}, where {text[-4]!r} may mark thousands or "
                "decimals. Write it as 1234 or 1.2340."
            )
        if ":" in text and unit != 1:
            raise UserError(
                f"{self.where}: {text!r} under {heading.text!r} can be read in two ways. "
                f"Write a plain number, or h:mm:ss under the heading {column}."
            )
        time = re.sub(r"\s*(s|secs?)$", "", text) if unit == 1 else text
        if not re.fullmatch(r"(\d+:){0,2}(\d+[.,]?\d*|[.,]\d+)([eE][+-]?0?\d)?", time):
            raise UserError(
                f"{self.where}: {column} is {text!r}. Write seconds (75.5) or h:mm:ss (0:01:15.5)."
            )
        places = reversed(time.replace(",", ".").split(":"))
        return round(unit * sum(float(x) * 60.0**power for power, x in enumerate(places)), 6)


@dataclass(frozen=True)
class Grid:
    """The cells of a text table or of one sheet, before their columns have a meaning."""

    path: Path
    sheet: str
    above: list[list[str]]  # the lines before the header
    records: list[tuple[str, list[str]]]  # (place, cells), of which the first is the header
    delimiter: str

    @property
    def name(self) -> str:
        return f"{self.path}, sheet {self.sheet!r}" if self.sheet else str(self.path)

    @property
    def header(self) -> list[str]:
        return [cell.strip() for cell in self.records[0][1]]

    def rows(self, choose: Choose) -> list[TableRow]:
        """Name the cells of the columns that `choose` picks. Comments and totals are left out."""
        texts, body = self.header, []
        for where, raw in self.records[1:]:
            cells = [unescape(cell.strip()) for cell in raw]
            if not any(cells) or cells == texts or cells[0].startswith(COMMENTS):
                continue
            if any(cells[len(texts) :]):
                raise UserError(
                    f"{where} has more cells than the header. "
                    f"Quote names that hold {self.delimiter!r}."
                )
            body.append((where, cells + [""] * (len(texts) - len(cells))))
        values = [{cells[place] for _, cells in body} for place in range(len(texts))]
        chosen = choose(self.name, texts, values)
        headings = {heading.column: heading for heading in chosen.values()}
        rows = []
        for where, cells in body:
            named = {heading.column: cells[place] for place, heading in chosen.items()}
            is_last = cells is body[-1][1]
            if _is_total(self.path, where, named.get("path", ""), cells, is_last):
                continue
            if any("\n" in cell for cell in named.values()):
                raise UserError(
                    f"{where} has a cell that runs over a line's end. Check its quotes."
                )
            if named.get("path") == "":
                raise UserError(f"{where} has no path.")
            rows.append(TableRow(where, named, self.delimiter != ",", headings))
        return rows


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 text file that is within the limits."""
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    too_long = UserError(f"{path} is past the limit of {MAX_ROWS:,} lines or {MAX_BYTES:,} bytes.")
    if path.stat().st_size > MAX_BYTES:
        raise too_long
    with path.open("rb") as raw:
        if sum(block.count(b"\n") for block in iter(lambda: raw.read(1 << 20), b"")) > MAX_ROWS:
            raise too_long
    not_text = UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".')
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return io.StringIO(text).readlines()


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads("".join(read_lines(path)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not TOML: {error}. Write lines like hidden = [64, 128]."
        ) from None


def read_table(path: Path, required: Sequence[str] = ()) -> list[TableRow]:
    """Read a text table or a workbook with a `path` column, or headerless `path label` lines."""
    grids = read_grids(path, likeness)
    if _is_workbook(path):
        rows = _from_sheets(path, grids)
    else:
        rows = grids[0].rows(choose_columns) if grids else list(_headerless(path, read_lines(path)))
    if not rows:
        raise UserError(f"{path} lists no video.")
    if missing := [column for column in required if any(column not in row.cells for row in rows)]:
        raise UserError(f"{path} needs a header with the columns path and {some(missing)}.")
    return rows


def read_grids(path: Path, score: Score) -> list[Grid]:
    """Return a text file's table, or each sheet's. The line that scores best is the header."""
    return list(_workbook_grids(path, score) if _is_workbook(path) else _text_grids(path, score))


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES and path.is_file()


def _text_grids(path: Path, score: Score) -> Iterator[Grid]:
    lines = read_lines(path)
    try:
        header = _find_header(lines, score)
        if header is None:
            return
        first, delimiter = header
        above = [next(csv.reader([line], delimiter=delimiter), []) for line in lines[:first]]
        reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
        records, line = [], first
        for cells in reader:
            records.append((f"{path}, line {line + 1}", cells))
            line = first + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path} is not a well-formed table: {error}. Check its quotes.") from None
    yield Grid(path, "", above, records, delimiter)


def _find_header(lines: list[str], score: Score) -> tuple[int, str] | None:
    """Return the line and the delimiter that score best."""
    best, found = (0, 0), None
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for delimiter in ",;\t| ":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            is_prose = delimiter == " " and not all(heading_of(c) for c in cells if c.strip())
            if (own := score(cells)) > best and not is_prose:
                best, found = own, (number, delimiter)
    return found


def _workbook_grids(path: Path, score: Score) -> Iterator[Grid]:
    from tbrnet.features.dataset.sheets import read_sheets  # pandas takes a second to import

    for name, cells in read_sheets(path, MAX_BYTES).items():
        scores = [score(row) for row in cells[:HEADER_WITHIN_LINES]]
        if scores and max(scores) > (0, 0):
            first, sheet = scores.index(max(scores)), f"{path}, sheet {name!r}"
            records = [(f"{sheet}, row {number}", row) for number, row in enumerate(cells, 1)]
            yield Grid(path, name, cells[:first], records[first:], ",")


def _from_sheets(path: Path, grids: Sequence[Grid]) -> list[TableRow]:
    """Read the one sheet that is a list, or sheets that are named for the parts of a split."""
    lists = {grid.sheet: rows for grid in grids if (rows := grid.rows(choose_columns))}
    if not lists:
        raise UserError(f"No sheet of {path} lists videos under a header such as path, label.")
    if len(lists) == 1:
        return next(iter(lists.values()))
    if not all(map(part_word, lists)):
        raise UserError(
            f"{path} has lists on several sheets: {some(map(repr, lists))}. Join them, hide all "
            "but one, or name them train, val and test."
        )
    return [
        replace(row, cells=row.cells | {"split": row.cells.get("split") or name})
        for name, rows in lists.items()
        for row in rows
    ]


def _is_total(table: Path, where: str, name: str, cells: list[str], is_last: bool) -> bool:
    """Tell a sum under a list from a video, and say so. A clip may be named `total` or `12`."""
    first = next(filter(None, cells))
    if TOTAL.fullmatch(name):
        found = is_last or "total" in name.casefold()
    elif not name or (name.isdigit() and is_last):
        is_figures = not any(re.search(r"[^\d\s.,:]", cell) for cell in cells)
        found = bool(TOTAL.fullmatch(first)) or (is_last and is_figures and not name)
    else:
        return False
    if not found or (name and os.path.lexists(table.parent / name)):
        return False
    log.info(f"{where} ({first}) is taken for a total, not for a video.")
    return True


def _headerless(path: Path, lines: list[str]) -> Iterator[TableRow]:
    """MMAction2's lists: `file label`, `folder frame-count label`, or a path alone."""
    last = max((number for number, line in enumerate(lines, start=1) if line.strip()), default=0)
    for number, line in enumerate(lines, start=1):
        text, where = line.strip(), f"{path}, line {number}"
        if not text or text.startswith(COMMENTS):
            continue
        if re.search(r"\.\w{2,4}\"?\s*[,;|]", text):
            raise UserError(f"{where} has several cells, but no header names them. Add path,label.")
        if re.search(r"\.\w{2,4}\s+\d+\s+\d+(\s+\d+)*$", text):
            raise several_labels(where)
        found = (
            re.fullmatch(r"(.+\.[A-Za-z]\w{1,3})()", text)
            or re.fullmatch(r"(.+\.[A-Za-z]\w{1,3})\s+(.+)", text)
            or re.fullmatch(r"(.+?)(?:\s+\d+)?\s+(\S+)", text)
        )
        name, label = found.groups() if found else (text, "")
        if not _is_total(path, where, name, [text], is_last=number == last):
            yield TableRow(where, {"path": name.strip('"'), "label": label})


def several_labels(where: str) -> UserError:
    return UserError(f"{where} gives a video several labels; tbrnet takes one.")
