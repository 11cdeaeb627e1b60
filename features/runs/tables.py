"""A run's two tables: its scores, and its answer for each test video."""

import itertools
from dataclasses import asdict

import numpy as np
import pandas as pd

from tbrnet.features.runs.run import TABLES, Row, Run, RunSplit
from tbrnet.features.runs.scores import Scores, score
from tbrnet.features.runtime.csv_files import DECIMALS, csv_text


def tables_of(run: Run) -> dict[str, str]:
    """Return the text of each of a run's tables, by its file's name."""
    return dict(zip(TABLES, (csv_text(results(run)), csv_text(predictions(run))), strict=True))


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
