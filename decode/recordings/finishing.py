"""From a network's logits to bouts: class weights and smoothing, chosen on validation stretches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tbrnet.decode.recordings.networks import around
from tbrnet.decode.recordings.sequences import Segments
from tbrnet.decode.recordings.tracks import Tracks
from tbrnet.decode.recordings.training import BALANCE
from tbrnet.features.protocol.recording_plan import Stretch
from tbrnet.features.runs.ethograms import Agreement, Ethogram, Interval

#: The first of each is the usual one, which another must beat by `MARGIN` points of `merit`.
BALANCES, REACHES = (BALANCE, 0.0, 0.25, 0.75), (1, 0, 2, 4)
MARGIN = 2.0
NEVER = -1e4  # the logit of a behaviour that was not trained


@dataclass(frozen=True)
class Finish:
    balance: float  # a class weighs one over its time, to this power
    reach: int  # segments to each side, over which probabilities are averaged

    def probabilities(self, logits: Tensor, amounts: Tensor, tracks: Tracks) -> Tensor:
        """Return (segment, behaviour). `amounts` are the outputs' numbers of training segments.

        Shifting the logits does what training with other class weights would.
        """
        shift = (BALANCE - self.balance) * amounts.clamp(min=1).log()
        shifted = logits + torch.where(amounts > 0, shift, NEVER)
        return around(tracks.log_softmax(shifted).exp(), self.reach)[:, : len(tracks.behaviours)]


def annotation_of(stretch: Stretch) -> Ethogram:
    intervals = [Interval(bout.start, bout.end, bout.label, 1.0) for bout in stretch.bouts]
    return Ethogram(stretch.recording.name, stretch.start, stretch.end, intervals)


def merit(agreement: Agreement) -> float:
    """What validation goes by: the mean of the time that is right, macro F1 and bout F1."""
    return float(np.nanmean([agreement.time_right, agreement.macro_f1, agreement.bout_f1(25)]))


def choose_finish(
    logits: Sequence[Tensor],
    val: Sequence[tuple[Segments, Stretch]],
    amounts: Tensor,
    tracks: Tracks,
) -> tuple[Finish, Agreement | None]:
    """`logits` has (segment, output) for each validation stretch."""
    finishes = [Finish(*pair) for pair in itertools.product(BALANCES, REACHES)]
    if not val:
        return finishes[0], None
    annotations, agreements = [annotation_of(stretch) for _, stretch in val], []
    for finish in finishes:
        pairs = []
        for own, (segments, _), truth in zip(logits, val, annotations, strict=True):
            intervals = tracks.intervals(finish.probabilities(own, amounts, tracks), segments.edges)
            pairs.append((truth, Ethogram(truth.video, truth.start, truth.end, intervals)))
        agreements.append(Agreement.of(pairs))
    best = best_by_margin([merit(agreement) for agreement in agreements])
    return finishes[best], agreements[best]


def best_by_margin(merits: Sequence[float]) -> int:
    """Return 0, unless another is clearly higher. Few validation bouts would pick by luck."""
    best = int(np.argmax(merits))
    return best if merits[best] > merits[0] + MARGIN else 0
