"""A run's two tables: its scores, and its answer for each test video."""

import itertools
from dataclasses import asdict, astuple

import numpy as np
import pandas as pd

from tbrnet.features.dataset.events import BACKGROUND
from tbrnet.features.runs.ethograms import Agreement
from tbrnet.features.runs.run import TABLES, Row, Run, RunSplit
from tbrnet.features.runs.scores import Scores, score
from tbrnet.features.runtime.csv_files import DECIMALS, csv_text


def tables_of(run: Run) -> dict[str, str]:
    """Return the text of each of a run's tables, by its file's name."""
    makers = (recording_results, predicted_bouts) if run.manifest.tracks else (results, predictions)
    return {name: csv_text(make(run)) for name, make in zip(TABLES, makers, strict=True)}


def _trials(run: Run) -> itertools.product[tuple[Row, RunSplit, int]]:
    return itertools.product(run.rows, run.manifest.splits, range(run.manifest.seeds))


def results(run: Run) -> pd.DataFrame:
    """Return a line for each row, split and seed."""
    lines = []
    for row, split, seed in _trials(run):
        trial, model = run.trial(row, split, seed), run.row_in(row, split)
        scores = Scores(top1=np.nan, top5=np.nan, mean_class=np.nan)
        if split.videos:
            scores = score(trial.scores, split.labels)
        lines.append(
            {
                "decoder": row.name,
                "split": split.number,
                "seed": seed,
                **asdict(scores),
                "n_train": split.n_train,
                "n_val": split.n_val,
                "n_test": len(split.videos),
                "n_failed": split.failed,
                "val_top1": np.nan if trial.val_top1 is None else trial.val_top1,
                "encoder": run.manifest.encoders(model, split),
                "model": model.name,
            }
        )
    return pd.DataFrame(lines).round(DECIMALS)


def predictions(run: Run) -> pd.DataFrame:
    """Return a line for each row, split, seed and test video."""
    classes, parts = pd.array(run.manifest.classes or [""], "str"), []
    for row, split, seed in _trials(run):
        scores = run.trial(row, split, seed).scores
        columns = {
            "decoder": row.name,
            "split": split.number,
            "seed": seed,
            "video": pd.array(split.videos, "str"),
            "label": classes.take(split.labels),
            "predicted": classes.take(scores.argmax(axis=1)),
            "probability": scores.max(axis=1).astype(np.float64),
        }
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True).round(DECIMALS)


def recording_results(run: Run) -> pd.DataFrame:
    """Return a line for each row, split and seed, and then those of always saying background."""
    lines = []
    for row, split, seed in _trials(run):
        model, pairs = (
            run.row_in(row, split),
            zip(split.annotated, run.ethograms(row, split, seed), strict=True),
        )
        validation = run.trial(row, split, seed).val_top1
        lines.append(
            _agreement_line(row.name, split, seed, Agreement.of(pairs), run)
            | {
                "val_time_right": np.nan if validation is None else validation,
                "encoder": run.manifest.encoders(model, split),
                "model": model.name,
            }
        )
    for split in run.manifest.splits:
        lines.append(
            _agreement_line(BACKGROUND, split, 0, Agreement.of_silence(split.annotated), run)
        )
    return pd.DataFrame(lines).round(DECIMALS)


def _agreement_line(
    name: str, split: RunSplit, seed: int, agreement: Agreement, run: Run
) -> dict[str, object]:
    return {
        "decoder": name,
        "split": split.number,
        "seed": seed,
        **agreement.scores(),
        "seconds": agreement.seconds,
        "n_train": split.n_train,
        "n_val": split.n_val,
        "n_test": len(split.videos),
        "n_failed": split.failed,
        **{f"f1 {label}": agreement.f1(label) for label in run.manifest.classes},
    }


def predicted_bouts(run: Run) -> pd.DataFrame:
    """Return a line for each row, split, seed and predicted interval of a test stretch."""
    lines = [
        (row.name, split.number, seed, ethogram.video, *astuple(interval))
        for row, split, seed in _trials(run)
        for ethogram in run.ethograms(row, split, seed)
        for interval in ethogram.intervals
    ]
    columns = ["decoder", "split", "seed", "video", "start", "end", "label", "score"]
    return pd.DataFrame(lines, columns=columns)
