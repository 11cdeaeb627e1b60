"""The options that say which videos train, validate and test."""

import re
from dataclasses import dataclass
from pathlib import Path

from tbrnet.features.runtime.errors import OptionError
from tbrnet.features.runtime.options import Settings, option

DEFAULT_FOLDS = 5


@dataclass(frozen=True, kw_only=True)
class Protocol(Settings):
    """How labelled videos are split. With no options, folds that keep each group whole."""

    title = "Splits and groups"

    splits: str | Path | None = option(
        None, "A folder of official lists, or a CSV with path and split.", metavar="PATH"
    )
    split: int | None = option(None, "Use this split alone, from 1.", within=(1, 1_000_000))
    folds: int | None = option(
        None, f"Make this many folds ({DEFAULT_FOLDS} if no split is given).", within=(2, 1_000_000)
    )
    labels: str | Path | None = option(
        None, "A table with path and label, and perhaps group and split.", metavar="CSV"
    )
    group_by: str | None = option(
        None, "Its first match below the class folder names the group.", metavar="REGEX"
    )
    group_prefix: str = option("", "Tells these group names from another data set's.")
    ungrouped: bool = option(
        False, "Declare that clips share no person or recording: look for none."
    )
    final: bool = option(False, "Train on every labelled video, and give no test score.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.splits and self.folds:
            raise OptionError("Give --splits or --folds, not both.")
        if self.final and (self.split or self.folds):
            raise OptionError("--final trains on everything, so it takes no --split or --folds.")
        if self.group_by and self.ungrouped:
            raise OptionError("Give --group-by or --ungrouped, not both.")
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            raise OptionError(f"--group-by is not a regular expression: {error}.") from None
