"""Writing tables so that users' text stays text in a spreadsheet, and reading them back."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tbrnet.features.runtime.files import write_text

if TYPE_CHECKING:  # slow to import
    import pandas as pd

DECIMALS = 4  # of scores and probabilities
FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")


def escape(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + text if FORMULA.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def csv_text(table: pd.DataFrame) -> str:
    safe = table.rename(columns=escape)
    for name in safe.columns:
        if safe[name].dtype == "str":
            safe[name] = safe[name].map(escape, na_action="ignore")
    return safe.to_csv(index=False, lineterminator="\r\n")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    write_text(path, csv_text(table))


def read_frame(path: Path, text_columns: Sequence[str]) -> pd.DataFrame:
    """Read what `write_csv` wrote. A class named `NA` or `007` stays so."""
    import pandas as pd

    return pd.read_csv(path, converters=dict.fromkeys(text_columns, unescape))


def read_csv(path: Path | str) -> list[dict[str, str]]:
    """Read a CSV file that tbrnet wrote.

    Args:
        path: The file, such as a run's `results.csv`.

    Returns:
        Each row's cells by column, without the apostrophe that guards names like `=1`.

    Example:
        >>> rows = tbrnet.read_csv("out/run/predictions.csv")
        >>> wrong = [row["video"] for row in rows if row["predicted"] != row["label"]]
    """
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        return [{unescape(key): unescape(cell) for key, cell in row.items()} for row in rows]
