"""The cells of an Excel workbook, as the text that a CSV list would hold."""

import datetime
import re
import warnings
import zipfile
from pathlib import Path

import pandas as pd
from openpyxl.worksheet.worksheet import Worksheet

from tbrnet.features.runtime.errors import UserError


def read_sheets(path: Path, max_bytes: int) -> dict[str, list[list[str]]]:
    """Return the rows of each visible sheet, from row 1."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise UserError(f"{path} is past the limit of {max_bytes:,} bytes, unpacked.")
        # Merged cells are known only outside openpyxl's read-only mode.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # styles that it drops
            pd.ExcelFile(path, "openpyxl", engine_kwargs={"read_only": False}) as file,
        ):
            sheets = [sheet for sheet in file.book.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: _rows(file, sheet) for sheet in sheets}
    except UserError:
        raise
    except zipfile.BadZipFile, OSError, LookupError, SyntaxError, TypeError, ValueError:
        raise UserError(
            f"{path} is damaged, has a password, or is no Excel workbook. "
            'Save it again, as .xlsx or as "CSV UTF-8".'
        ) from None


def _rows(file: pd.ExcelFile, sheet: Worksheet) -> list[list[str]]:
    table = pd.read_excel(file, sheet.title, header=None, dtype=object, na_filter=False)
    rows = [
        [_text(value, sheet.cell(row, column).number_format) for column, value in enumerate(own, 1)]
        for row, own in enumerate(table.to_numpy().tolist(), 1)
    ]
    for merged in sheet.merged_cells.ranges:  # a cell merged downwards speaks for each of its rows
        for cells in rows[merged.min_row : merged.max_row]:
            if merged.min_col <= len(cells):
                cells[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return rows


def _text(value: object, number_format: str) -> str:
    if isinstance(value, datetime.time | datetime.timedelta):
        if isinstance(value, datetime.time):
            value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
        if "s" not in number_format.lower():  # Excel takes a typed 1:15 for an hour and a quarter
            return f"{value} (shown as hours and minutes)"
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and re.fullmatch("0+", number_format):  # shown as 007
        return str(value).zfill(len(number_format))
    if isinstance(value, float):
        return "#N/A" if pd.isna(value) else f"{value:.15g}"
    return str(value)
