"""From the votes of a run's splits to one answer for each video."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.ethograms import Interval
from tbrnet.features.runtime.errors import VideoError
from tbrnet.prediction.decoders import Ensemble
from tbrnet.prediction.timeline import intervals_of
from tbrnet.prediction.voter import Encoded

if TYPE_CHECKING:  # slow to import
    import pandas as pd

FIRST_COLUMNS = ["video", "label", "score", "unfamiliar"]


@dataclass(frozen=True)
class Prediction:
    """One video's answer. Where it can't be read, only `video` and `error` are set.

    Attributes:
        video: Its name, as it was given or listed.
        label: The likeliest class.
        scores: Each class's probability, the highest first. From a model of recordings, each
            label's share of the time.
        intervals: A timeline's stretches, each with `start`, `end`, `label` and `score`.
        files: What a timeline or saliency wrote.
        error: Why it can't be read.
        unfamiliar: Whether it is unlike any video that the model learned from. It is None for a
            timeline, and for a run of format 1.
    """

    video: str
    label: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    intervals: list[Interval] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    error: str = ""
    unfamiliar: bool | None = None


@dataclass
class Tally:
    """The votes on one video."""

    video: Video
    files: list[Path] = field(default_factory=list)
    total: Tensor | None = None  # (moment, class)
    strangeness: list[float] = field(default_factory=list)  # by split; above 1 is unfamiliar
    seconds: tuple[float, float] | None = None  # of a timeline
    thumbnail: str = ""
    error: str = ""

    def add(self, votes: Tensor) -> None:
        self.total = votes if self.total is None else self.total + votes

    @torch.no_grad()
    def count(self, decoders: Ensemble, encoded: Encoded | VideoError) -> None:
        """Add the votes of `decoders` on the video as a whole."""
        if isinstance(encoded, VideoError):
            self.error = str(encoded)
            return
        x = decoders.features(encoded.arrays)[None]
        self.add(decoders(x))
        self.strangeness += [float(judge(x)) for judge in decoders.judges]
        self.video = replace(self.video, signature=self.video.signature or encoded.signature)
        self.thumbnail = encoded.thumbnail

    def probabilities(self) -> Tensor:
        assert self.total is not None
        return (self.total / self.total.sum(dim=1, keepdim=True)).mean(dim=0)

    def answer(self, classes: Sequence[str]) -> Prediction:
        if self.error or self.total is None:
            return Prediction(self.video.name, error=self.error)
        pairs = zip(classes, self.probabilities().tolist(), strict=True)
        scores = dict(sorted(pairs, key=lambda pair: -pair[1]))
        return Prediction(
            video=self.video.name,
            label=next(iter(scores)),
            scores=scores,
            intervals=intervals_of(self.total, *self.seconds, classes) if self.seconds else [],
            files=self.files,
            unfamiliar=statistics.fmean(self.strangeness) > 1 if self.strangeness else None,
        )


def as_table(answers: Sequence[Prediction]) -> pd.DataFrame:
    """Turn predictions into a data frame, as `predict --csv` writes it.

    Args:
        answers: What `predict` or `Model.predict` gave. Those with an error are left out.

    Returns:
        `video`, `label`, `score` and `unfamiliar`, and then each class's probability under its
        name. A class that is named like one of those four gets "class " before it.

    Example:
        >>> table = tbrnet.as_table(tbrnet.predict("model", "new_videos"))
        >>> table[~table["unfamiliar"]]["label"].value_counts()
    """
    import pandas as pd

    good = [answer for answer in answers if not answer.error]
    table = pd.DataFrame(
        [(a.video, a.label, a.scores[a.label], a.unfamiliar) for a in good], columns=FIRST_COLUMNS
    )
    scores = pd.DataFrame([answer.scores for answer in good]).sort_index(axis=1)
    scores = scores.rename(columns={name: f"class {name}" for name in FIRST_COLUMNS})
    return pd.concat([table, scores], axis=1)
