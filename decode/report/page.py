"""`report`: one HTML page that loads nothing from outside, and its table as Markdown and LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tbrnet.decode.report.details import details_of
from tbrnet.decode.report.table import (
    Line,
    as_latex,
    as_markdown,
    as_text,
    grid,
    lines_of,
    run_names,
)
from tbrnet.features.errors import OptionError
from tbrnet.features.outputs import MARK, local_path, refuse_others_file, write_text
from tbrnet.features.runs.run import Run

MOST_SPLITS_PRINTED = 12


@dataclass(frozen=True)
class Report:
    path: Path
    lines: list[Line]
    notes: list[str]
    failed: dict[str, str]  # the cause, by video

    def __str__(self) -> str:
        parts = [as_text(grid(self.lines)), "* best on validation, the probe aside"]
        return "\n".join(parts + self.notes)


def report_files(out: Path) -> list[Path]:
    """Return the page and its two tables, having checked that they are ours to write."""
    paths = [out, *(out.with_name(f"{out.stem}-table.{suffix}") for suffix in ("md", "tex"))]
    for path in paths:
        refuse_others_file(path)
    return paths


def summarise(runs: Sequence[Run], path: Path) -> Report:
    notes = list(dict.fromkeys(note for run in runs for note in run.manifest.notes))
    lines, splits = lines_of(runs), runs[0].manifest.splits
    if lines[0].by_split and len(splits) <= MOST_SPLITS_PRINTED:
        each = (
            f"split {s.number}: {lines[0].by_split[s.number]:.1f} "
            f"({s.n_train:,} train, {s.n_val:,} val, {len(s.videos):,} test)"
            for s in splits
        )
        notes = [f"{lines[0].name}:", *(f"  {line}" for line in each), *notes]
    failed = {name: cause for run in runs for name, cause in run.manifest.failed.items()}
    return Report(path, lines, notes, failed)


def report(*runs: str | Path | Run, out: str | Path | None = None) -> Report:
    """Write the page for one run, or for several side by side. It goes in the first by default."""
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
    details = [details_of(run, name) for run, name in zip(opened, run_names(opened), strict=True)]
    html = templates.get_template("page.html").render(
        mark=MARK, cells=cells, lines=summary.lines, runs=details
    )
    write_text(page, html)
    write_text(markdown, f"<!-- {MARK} -->\n\n{as_markdown(cells)}")
    write_text(latex, f"% {MARK}\n{as_latex(cells)}")
    return summary
