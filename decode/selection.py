"""Choosing a split's answer among its rows, and calibrating it. No test video is looked at.

The temporal decoder is judged on every training group in turn, and the other rows only on the
validation videos, which are often a few dozen. Whichever row did best on so few would mostly be
the luckiest. So the temporal decoder is the answer, unless another row clearly beats it there.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import stdtrit

from tbrnet.features.protocol.folds import Indices
from tbrnet.features.runs.run import BASELINES, TEMPORAL, Row, Run, RunSplit

CONFIDENCE = 0.99  # by Student's t, that the best of several challengers has the lower loss
FEWEST_GROUPS = 5  # to tell the error by groups, and not by videos
PRIOR_DEVIATION = 0.3  # of a sharpness's logarithm, which few videos therefore leave near 0


@dataclass(frozen=True)
class Candidate:
    row: Row
    sharpness: float
    losses: NDArray[np.float64]  # of each validation video, once calibrated
    cross_validated: float  # the temporal decoder's loss on training groups that were left out


def choose_answer(run: Run, split: RunSplit, labels: Indices, groups: Indices) -> tuple[Row, float]:
    """Return a row and its sharpness, given the validation videos' `labels` and `groups`."""
    candidates = [_candidate(run, row, split, labels) for row in run.manifest.rows]
    baselines = [c for c in candidates if c.row.decoder in BASELINES]
    holder = min(baselines, key=lambda c: (c.cross_validated, c.row.decoder != TEMPORAL))
    challenger = min(candidates, key=lambda candidate: candidate.losses.sum())
    if _is_clear(holder.losses - challenger.losses, groups):
        return challenger.row, challenger.sharpness
    return holder.row, holder.sharpness


def _candidate(run: Run, row: Row, split: RunSplit, labels: Indices) -> Candidate:
    trials = [run.trial(row, split, seed) for seed in range(run.manifest.seeds)]
    chosen = trials[0].chosen
    if any(trial.val_scores is None for trial in trials):  # format 1 kept none
        return Candidate(row, 1.0, np.full(len(labels), np.inf), np.inf)
    scores = np.array([trial.val_scores for trial in trials])
    logits = np.log(np.maximum(scores, np.finfo(np.float32).tiny))
    logits -= logits.max(axis=2, keepdims=True)

    def losses(sharpness: float) -> NDArray[np.float64]:
        scaled = np.float32(sharpness) * logits
        each = np.log(np.exp(scaled).sum(axis=2)) - scaled[:, np.arange(len(labels)), labels]
        return np.asarray(each.mean(axis=0), np.float64)

    def cost(log_sharpness: float) -> float:
        prior = (log_sharpness / PRIOR_DEVIATION) ** 2 / 2
        return float(losses(np.exp(log_sharpness)).sum() + prior)

    fitted = float(np.exp(minimize_scalar(cost, bounds=(-3, 3), options={"xatol": 0.01}).x))
    # Calibrated on all of its groups, the temporal decoder has nothing to learn from a few.
    sharpness = 1.0 if chosen.get("is_calibrated") or not len(labels) else round(fitted, 3)
    return Candidate(row, sharpness, losses(fitted), chosen.get("loss") or np.inf)


def _is_clear(gains: NDArray[np.float64], groups: Indices) -> bool:
    """Whether the mean of each video's gain is clearly above 0."""
    numbers = np.unique(groups, return_inverse=True)[1]
    if len(set(numbers)) >= FEWEST_GROUPS:
        gains = np.bincount(numbers, gains)
    if len(gains) < 2:
        return False
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5
    return bool(gains.mean() > stdtrit(len(gains) - 1, CONFIDENCE) * standard_error)
