"""The main table: each row's scores with their uncertainty, as text, Markdown and LaTeX."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tbrnet.decode.report.papers import paper_figure
from tbrnet.features.dataset.events import BACKGROUND
from tbrnet.features.runs.ethograms import OVERLAPS, Agreement
from tbrnet.features.runs.run import Row, Run
from tbrnet.features.runs.scores import (
    Outcomes,
    agreements,
    outcomes,
    pooled_mean_class,
    score,
    time_outcomes,
)
from tbrnet.features.runtime.errors import UserError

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
    """Scores in percent, averaged over seeds and splits. A final run has only `val_top1`.

    For recordings, `time_right`, `macro_f1` and `bout_f1` stand in place of the top-1 and its kin.
    They pool the splits, and the intervals and the validation score are those of `time_right`.
    """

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
    time_right: float | None = None
    macro_f1: float | None = None
    bout_f1: dict[int, float] | None = None  # by the least overlap


def run_names(runs: Sequence[Run]) -> list[str]:
    """Name runs by the part of their paths that tells them apart."""
    paths = [run.folder.resolve() for run in runs]
    shared = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(shared).as_posix() for path in paths]


def lines_of(runs: Sequence[Run]) -> list[Line]:
    lines: list[Line] = []
    first = runs[0].manifest
    if len({bool(run.manifest.tracks) for run in runs}) > 1:
        raise UserError("Runs on clips and runs on recordings can't share a report.")
    judge = time_outcomes if first.tracks else outcomes
    baseline = judge(runs[0], runs[0].rows[0]) if first.splits[0].videos else None
    for run, name in zip(runs, run_names(runs), strict=True):
        prefix = f"{name}: " if len(runs) > 1 else ""
        for row in run.rows:
            lines.append(_line(prefix + row.name, run, row, baseline if lines else None))
        if annotated := [truth for split in run.manifest.splits for truth in split.annotated]:
            silence = Line(
                name=prefix + BACKGROUND, is_best=False, encoder="", failed=0, val_top1=None
            )
            lines.append(_with_agreement(silence, [Agreement.of_silence(annotated)]))
    return lines


def _with_agreement(line: Line, by_seed: Sequence[Agreement]) -> Line:
    return replace(
        line,
        time_right=float(np.mean([own.time_right for own in by_seed])),
        macro_f1=float(np.mean([own.macro_f1 for own in by_seed])),
        bout_f1={n: float(np.mean([own.bout_f1(n) for own in by_seed])) for n in OVERLAPS},
    )


def _with_intervals(line: Line, own: Outcomes, baseline: Outcomes | None) -> Line:
    paired = baseline if baseline and baseline.videos == own.videos else None
    return replace(
        line,
        interval=own.interval(),
        difference=own.top1 - paired.top1 if paired else None,
        difference_interval=own.interval(paired) if paired else None,
    )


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
    if manifest.tracks:
        own = time_outcomes(run, row)
        numbers = np.array([number for number, _ in own.videos])
        by_split = {
            s.number: 100
            * float(np.average(own.correct, weights=own.weights * (numbers == s.number)))
            for s in splits
        }
        scored = _with_agreement(replace(unscored, by_split=by_split), agreements(run, row))
        return _with_intervals(scored, own, baseline)
    scores = [[score(run.trial(row, s, seed).scores, s.labels) for seed in seeds] for s in splits]
    values = np.array([[(c.top1, c.top5) for c in own] for own in scores])
    top1, top5 = values.mean(axis=(0, 1)).tolist()
    paper = paper_figure(manifest.data_set, row.decoder, splits[0].sources[0].spec)
    return replace(
        _with_intervals(unscored, outcomes(run, row), baseline),
        top1=top1,
        top5=top5,
        mean_class=pooled_mean_class(run, row),
        by_split={s.number: float(v[:, 0].mean()) for s, v in zip(splits, values, strict=True)},
        spread=float(values[..., 0].std(ddof=1)) if values[..., 0].size > 1 else None,
        paper=None if row.is_blend else paper,
    )


def grid(lines: Sequence[Line]) -> list[list[str]]:
    """Return the header and the rows as text, without the columns that are empty."""

    def number(value: float | None, form: str = ".1f") -> str:
        return "" if value is None or np.isnan(value) else format(round(value, 1) + 0.0, form)

    def span(ends: tuple[float, float] | None, form: str = ".1f") -> str:
        return " to ".join(number(end, form) for end in ends or ())

    rows = [
        {
            "model": line.name,
            "top-1": number(line.top1),
            "time right": number(line.time_right),
            "sd": number(line.spread),
            "95% interval": span(line.interval),
            "vs first": number(line.difference, "+.1f"),
            "its interval": span(line.difference_interval, "+.1f"),
            "top-5": number(line.top5),
            "mean class": number(line.mean_class),
            "macro F1": number(line.macro_f1),
            **{f"bout F1@{n}": number((line.bout_f1 or {}).get(n)) for n in OVERLAPS},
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
