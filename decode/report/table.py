"""The main table: each row's scores with their uncertainty, as text, Markdown and LaTeX."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tbrnet.decode.report.papers import paper_figure
from tbrnet.features.runs.run import Row, Run
from tbrnet.features.runs.scores import Outcomes, outcomes, pooled_mean_class, score

LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
}


@dataclass(frozen=True, kw_only=True)
class Line:
    """Scores in percent, averaged over seeds and splits. A final run has only `val_top1`."""

    name: str
    is_best: bool  # it is its run's answer
    encoder: str
    failed: int
    val_top1: float | None
    top1: float | None = None
    top5: float | None = None
    mean_class: float | None = None
    by_split: dict[int, float] | None = None
    spread: float | None = None  # the standard deviation over splits and seeds
    interval: tuple[float, float] | None = None
    difference: float | None = None  # from the first line, where both have the same test videos
    difference_interval: tuple[float, float] | None = None
    paper: float | None = None


def run_names(runs: Sequence[Run]) -> list[str]:
    """Name runs by the part of their paths that tells them apart."""
    paths = [run.folder.resolve() for run in runs]
    shared = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(shared).as_posix() for path in paths]


def lines_of(runs: Sequence[Run]) -> list[Line]:
    lines: list[Line] = []
    first = runs[0].manifest
    baseline = outcomes(runs[0], runs[0].rows[0]) if first.splits[0].videos else None
    for run, prefix in zip(runs, run_names(runs), strict=True):
        for row in run.rows:
            name = f"{prefix}: {row.name}" if len(runs) > 1 else row.name
            lines.append(_line(name, run, row, baseline if lines else None))
    return lines


def _line(name: str, run: Run, row: Row, baseline: Outcomes | None) -> Line:
    manifest, validation = run.manifest, run.validation(row, run.manifest.splits)
    splits, seeds = manifest.splits, range(manifest.seeds)
    val_top1, failed = validation and validation[0], len(manifest.failed)
    encoders = dict.fromkeys(manifest.encoders(run.row_in(row, s), s) for s in splits)
    unscored = Line(
        name=name,
        is_best=row is run.rows[0],
        encoder=" or ".join(encoders),
        failed=failed,
        val_top1=val_top1,
    )
    if not splits[0].videos:
        return unscored
    scores = [[score(run.trial(row, s, seed).scores, s.labels) for seed in seeds] for s in splits]
    values = np.array([[(c.top1, c.top5) for c in own] for own in scores])
    top1, top5 = values.mean(axis=(0, 1)).tolist()
    own = outcomes(run, row)
    paired = baseline if baseline and baseline.videos == own.videos else None
    paper = paper_figure(manifest.data_set, row.decoder, splits[0].sources[0].spec)
    return replace(
        unscored,
        top1=top1,
        top5=top5,
        mean_class=pooled_mean_class(run, row),
        by_split={s.number: float(v[:, 0].mean()) for s, v in zip(splits, values, strict=True)},
        spread=float(values[..., 0].std(ddof=1)) if values[..., 0].size > 1 else None,
        interval=own.interval(),
        difference=own.top1 - paired.top1 if paired else None,
        difference_interval=own.interval(paired) if paired else None,
        paper=None if row.is_blend else paper,
    )


def grid(lines: Sequence[Line]) -> list[list[str]]:
    """Return the header and the rows as text, without the columns that are empty."""

    def number(value: float | None, form: str = ".1f") -> str:
        return "" if value is None else format(round(value, 1) + 0.0, form)

    def span(ends: tuple[float, float] | None, form: str = ".1f") -> str:
        return " to ".join(number(end, form) for end in ends or ())

    rows = [
        {
            "model": line.name,
            "top-1": number(line.top1),
            "sd": number(line.spread),
            "95% interval": span(line.interval),
            "vs first": number(line.difference, "+.1f"),
            "its interval": span(line.difference_interval, "+.1f"),
            "top-5": number(line.top5),
            "mean class": number(line.mean_class),
            "validation": number(line.val_top1),
            "paper": number(line.paper),
            "failed videos": str(line.failed or ""),
            "encoder": line.encoder,
        }
        for line in lines
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return [header, *([row[name] for name in header] for row in rows)]


def as_text(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=False)]).rstrip()
        for name, *rest in cells
    )


def markdown_text(text: str) -> str:
    """Keep a user's text from being read as markup."""
    return re.sub(r"([\\`*_\[\]<>|&$~!#@:])", r"\\\1", text.replace("\n", " "))


def as_markdown(cells: list[list[str]]) -> str:
    header, *rows = (f"| {' | '.join(map(markdown_text, row))} |" for row in cells)
    return "\n".join([header, "|---" + "|--:" * (len(cells[0]) - 1) + "|", *rows]) + "\n"


def as_latex(cells: list[list[str]]) -> str:
    table = str.maketrans(LATEX)
    header, *rows = (" & ".join(cell.translate(table) for cell in row) + r" \\" for row in cells)
    begin = r"\begin{tabular}{l" + "r" * (len(cells[0]) - 1) + "}"
    rule = r"\hline"
    return "\n".join([begin, rule, header, rule, *rows, rule, r"\end{tabular}"]) + "\n"
