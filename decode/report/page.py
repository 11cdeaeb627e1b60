"""`report`: one HTML page that loads nothing from outside, and its table as Markdown and LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tbrnet.decode.report.details import details_of
from tbrnet.decode.report.ethograms import recording_details
from tbrnet.decode.report.table import (
    Line,
    as_latex,
    as_markdown,
    as_text,
    grid,
    lines_of,
    run_names,
)
from tbrnet.features.runs.run import Run
from tbrnet.features.runs.scores import commonest_class
from tbrnet.features.runtime.errors import OptionError, some
from tbrnet.features.runtime.files import MARK, local_path, refuse_others_file, write_text
from tbrnet.features.store.spec import TEST_ENCODERS

if TYPE_CHECKING:  # slow to import
    import pandas as pd

MOST_SPLITS_PRINTED = 12


@dataclass(frozen=True)
class Report:
    """A report's main table. Printing it gives that table as text.

    Attributes:
        path: The HTML page.
        lines: Each row's scores. The first is `selected`, the run's answer.
        notes: What a reader needs to judge them.
        failed: Why a video is in no score, by its name.
    """

    path: Path
    lines: list[Line]
    notes: list[str]
    failed: dict[str, str]

    @property
    def table(self) -> pd.DataFrame:
        """The `lines` as a data frame, indexed by name."""
        import pandas as pd

        return pd.DataFrame(self.lines).set_index("name")

    def __str__(self) -> str:
        return "\n".join([as_text(grid(self.lines)), *self.notes])


def report_files(out: Path) -> list[Path]:
    """Return the page and its two tables, having checked that they are ours to write."""
    paths = [out, *(out.with_name(f"{out.stem}-table.{suffix}") for suffix in ("md", "tex"))]
    for path in paths:
        refuse_others_file(path)
    return paths


def notes_on(run: Run) -> list[str]:
    """Return what a reader needs, beside the table, to judge a run's scores."""
    manifest, notes = run.manifest, []
    if manifest.splits[0].labels:
        name, top1, mean_class = commonest_class(run)
        notes.append(
            f"Always answering the commonest class, {name!r}, would score {top1:.1f} "
            f"(mean class {mean_class:.1f})."
        )
    encoders = {source.encoder for split in manifest.splits for source in split.sources}
    for name in sorted(encoders.intersection(TEST_ENCODERS)):
        notes.append(f"The encoder {name} has random weights. It is for tests, and scores poorly.")
    if not manifest.selected and any(row.is_blend for row in manifest.rows):
        notes.append("This run has format 1, whose decoders' rows are blended with the probe.")
    return notes + manifest.notes


def summarise(runs: Sequence[Run], path: Path) -> Report:
    """Return what `report` does, without writing anything.

    Args:
        runs: One finished run, or several to lay side by side.
        path: What the result gives as its page.

    Returns:
        The table and its notes.

    Example:
        >>> run = tbrnet.Run("out/run")
        >>> print(tbrnet.summarise([run], run.folder))
    """
    lines, first, notes = lines_of(runs), runs[0], []
    splits = first.manifest.splits
    if len(splits) <= MOST_SPLITS_PRINTED and splits[0].n_train:
        notes.append(f"{lines[0].name}:")
        for split in splits:
            score = f"{lines[0].by_split[split.number]:.1f} " if lines[0].by_split else ""
            notes.append(
                f"  split {split.number}: {score}({split.n_train:,} train, {split.n_val:,} val, "
                f"{len(split.videos):,} test), {first.row_in(first.rows[0], split).name}"
            )
    if first.manifest.tracks and splits[0].videos:
        each = recording_details(first, "").behaviours
        scores = (f"{own.name} {own.f1:.1f}" for own in each if own.f1 is not None)
        notes.append(f"F1 by behaviour: {some(scores, 30)}.")
    notes += dict.fromkeys(note for run in runs for note in notes_on(run))
    failed = {name: cause for run in runs for name, cause in run.manifest.failed.items()}
    return Report(path, lines, notes, failed)


def report(*runs: str | Path | Run, out: str | Path | None = None) -> Report:
    """Write one HTML page, with its main table beside it as Markdown and LaTeX.

    Args:
        runs: One finished run, or several to lay side by side, as folders or as `Run`s.
        out: The page. By default it is `report.html` in the first run.

    Returns:
        The table, its notes and the page's path.

    Example:
        >>> summary = tbrnet.report("with-flow", "without-flow", out="both.html")
        >>> summary.lines[0].top1
    """
    if not runs:
        raise OptionError("Give a run to report on.")
    opened = [run if isinstance(run, Run) else Run(run) for run in runs]
    page, markdown, latex = report_files(local_path(out or opened[0].folder / "report.html"))
    summary = summarise(opened, page)
    cells = grid(summary.lines)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    is_recordings = bool(opened[0].manifest.tracks)
    describe = recording_details if is_recordings else details_of
    details = [describe(run, name) for run, name in zip(opened, run_names(opened), strict=True)]
    html = templates.get_template("recordings.html" if is_recordings else "clips.html").render(
        mark=MARK,
        cells=cells,
        lines=summary.lines,
        runs=details,
        notes=[notes_on(run) for run in opened],
    )
    write_text(page, html)
    write_text(markdown, f"<!-- {MARK} -->\n\n{as_markdown(cells)}")
    write_text(latex, f"% {MARK}\n{as_latex(cells)}")
    return summary
