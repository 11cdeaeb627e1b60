"""The options that say which videos train, validate and test."""

import re
from dataclasses import dataclass
from pathlib import Path

from tbrnet.features.runtime.errors import OptionError
from tbrnet.features.runtime.options import Settings, flag, option

DEFAULT_FOLDS = 5
ANNOTATION_OPTIONS = ("subject", "rater", "tier", "point_seconds")


@dataclass(frozen=True, kw_only=True)
class Protocol(Settings):
    """How labelled videos are split. With no options, folds that keep each group whole."""

    title = "Labels, splits and groups"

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
    annotations: str | Path | None = option(
        None,
        "What happens when in long recordings: a table, or files of BORIS or ELAN.",
        metavar="FILE",
    )
    subject: str | None = option(None, "Of BORIS's subjects, use this one, or all.", metavar="NAME")
    rater: str | None = option(None, "Of several raters, use this one.", metavar="NAME")
    tier: str | None = option(None, "Of ELAN's tiers, use this one.", metavar="NAME")
    point_seconds: float | None = option(
        None, "Take each point event for a bout so long.", within=(0.01, 3600)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.splits and self.folds:
            raise OptionError("Give --splits or --folds, not both.")
        if self.final and (self.split or self.folds):
            raise OptionError("--final trains on everything, so it takes no --split or --folds.")
        if self.group_by and self.ungrouped:
            raise OptionError("Give --group-by or --ungrouped, not both.")
        if self.annotations and self.labels:
            raise OptionError("Give --annotations for recordings or --labels for clips, not both.")
        for name in ANNOTATION_OPTIONS:
            if getattr(self, name) is not None and not self.annotations:
                raise OptionError(f"{flag(name)} goes with --annotations.")
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            raise OptionError(f"--group-by is not a regular expression: {error}.") from None
