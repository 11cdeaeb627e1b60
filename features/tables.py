"""Reading tables as spreadsheets save them and people type them, and writing them safely."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tbrnet.features.errors import UserError, some
from tbrnet.features.outputs import write_text
from tbrnet.features.progress import log

MAX_ROWS = 2_000_000
MAX_BYTES = 500_000_000
HEADER_WITHIN_LINES = 50
HEADINGS = {
    "path": ("path", "video", "file", "filename", "filepath", "videopath"),
    "label": ("label", "class"),
    "group": ("group",),
    "split": ("split",),
    "start": ("start",),
    "end": ("end",),
}
COLUMNS = {heading: column for column, headings in HEADINGS.items() for heading in headings}
FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")


@dataclass(frozen=True)
class Row:
    """One line of a table. A column that the table lacks is missing from `cells`."""

    where: str
    cells: dict[str, str]
    decimal_comma: bool = False

    def seconds(self, column: str) -> float | None:
        """Read a time: `75.5`, `75,5`, `1:15.5` or `0:01:15.5`."""
        text = self.cells.get(column, "")
        if not text:
            return None
        if not self.decimal_comma and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise UserError(
                f"{self.where}: {column} is {text!r}, where the comma may mark thousands or "
                "decimals. Write seconds as 1234 or 1.234."
            )
        if not re.fullmatch(r"(\d+:){0,2}(\d+[.,]?\d*|[.,]\d+)([eE][+-]?0?\d)?", text):
            raise UserError(
                f"{self.where}: {column} is {text!r}. Write seconds (75.5) or h:mm:ss (0:01:15.5)."
            )
        places = reversed(text.replace(",", ".").split(":"))
        return round(sum(float(place) * 60.0**power for power, place in enumerate(places)), 6)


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


def read_table(path: Path, required: Sequence[str] = ()) -> list[Row]:
    """Read a table with a `path` column, or headerless `path label` lines."""
    lines = read_lines(path)
    try:
        header = _find_header(lines)
        rows = list(_with_header(path, lines, *header) if header else _headerless(path, lines))
    except csv.Error as error:
        raise UserError(f"{path} is not a well-formed table: {error}. Check its quotes.") from None
    if not rows:
        raise UserError(f"{path} lists no video.")
    if missing := [column for column in required if column not in rows[0].cells]:
        raise UserError(f"{path} needs a header with the columns path and {some(missing)}.")
    return rows


def _column(heading: str) -> str | None:
    return COLUMNS.get(re.sub(r"[\s_\-]|\(s\w*\)", "", heading.casefold()))


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """Return the line and the delimiter that name the most columns, `path` among them."""
    best, found = 0, None
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for delimiter in ",;\t| ":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = [_column(cell) for cell in cells if cell.strip()]
            known = set(columns) - {None}
            is_prose = delimiter == " " and None in columns
            if "path" in known and len(known) > best and not is_prose:
                best, found = len(known), (number, delimiter)
    return found


def _with_header(path: Path, lines: list[str], first: int, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    headings = [cell.strip() for cell in next(reader)]
    columns = [_column(heading) for heading in headings]
    for column in filter(None, columns):
        if columns.count(column) > 1:
            raise UserError(f"{path} has two columns that mean {column!r}. Remove or rename one.")
    if unused := [h for h, column in zip(headings, columns, strict=True) if h and not column]:
        log.warning(f"{path}: not using {some(unused, 9)}; the columns are {', '.join(HEADINGS)}.")
    line = first + 1
    for raw in reader:
        where, line = f"{path}, line {line + 1}", first + reader.line_num
        cells = [unescape(cell.strip()) for cell in raw]
        if not any(cells) or cells == headings or cells[0].startswith("# "):
            continue
        if any(cells[len(columns) :]):
            raise UserError(
                f"{where} has more cells than the header. Quote names that hold {delimiter!r}."
            )
        cells += [""] * len(columns)
        named = {column: cell for column, cell in zip(columns, cells, strict=False) if column}
        if any("\n" in cell for cell in named.values()):
            raise UserError(f"{where} has a cell that runs over a line's end. Check its quotes.")
        if not named["path"]:
            raise UserError(f"{where} has no path.")
        yield Row(where, named, decimal_comma=delimiter != ",")


def _headerless(path: Path, lines: list[str]) -> Iterator[Row]:
    """MMAction2's lists: `file label`, `folder frame-count label`, or a path alone."""
    for number, line in enumerate(lines, start=1):
        text, where = line.strip(), f"{path}, line {number}"
        if not text or text.startswith("# "):
            continue
        if re.search(r"\.\w{2,4}\"?\s*[,;|]", text):
            raise UserError(f"{where} has several cells, but no header names them. Add path,label.")
        if re.search(r"\.\w{2,4}\s+\d+\s+\d+(\s+\d+)*$", text):
            raise UserError(f"{where} gives a video several labels; tbrnet takes one.")
        found = (
            re.fullmatch(r"(.+\.[A-Za-z]\w{1,3})()", text)
            or re.fullmatch(r"(.+\.[A-Za-z]\w{1,3})\s+(.+)", text)
            or re.fullmatch(r"(.+?)(?:\s+\d+)?\s+(\S+)", text)
        )
        name, label = found.groups() if found else (text, "")
        yield Row(where, {"path": name.strip('"'), "label": label})


def escape(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + text if FORMULA.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([escape(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, csv_text(header, rows))


def read_csv(path: Path | str) -> list[dict[str, str]]:
    """Read a CSV file that tbrnet wrote, with each name as it was before `escape`."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [{key: unescape(cell) for key, cell in row.items()} for row in csv.DictReader(file)]
