"""A plan: the labelled videos, their groups, and the splits that they lie in."""

from dataclasses import dataclass

import numpy as np

from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.folds import Indices
from tbrnet.features.protocol.grouping import Grouping
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.protocol.settings import Protocol


@dataclass(frozen=True, kw_only=True)
class Split:
    """Positions in `Plan.videos`. A final split has no test videos."""

    number: int
    train: Indices
    val: Indices
    test: Indices
    failed: int  # videos that belong to the split but have no features
    copies: int  # copies of test videos, dropped from training


@dataclass(frozen=True, kw_only=True)
class Plan:
    classes: list[str]
    labels: Indices  # positions in `classes`
    grouping: Grouping
    #: What validation keeps whole: the groups, and those found that a given split overrules.
    units: Indices
    splits: list[Split]
    protocol: Protocol
    notes: list[str]  # what a reader of the scores should know
    data_set: str = ""  # UCF101 or HMDB51, if it is the whole of it under the official lists

    @property
    def videos(self) -> list[Video]:
        return self.grouping.videos

    @property
    def groups(self) -> Indices:
        return self.grouping.groups

    def confined_classes(self) -> list[str]:
        """Return the classes that lie in one group."""
        spans = np.bincount(np.unique([self.labels, self.groups], axis=1)[0])
        return [self.classes[label] for label in np.flatnonzero(spans == 1)]

    def provenance(self, source: str, learned: Indices) -> TrainingProvenance:
        """Record that `source` learned from these videos, so that they are known again."""
        grouping = self.grouping
        naming = grouping.own if grouping.own and not self.protocol.group_by else self.protocol
        signatures = grouping.signatures()
        return TrainingProvenance(
            source=source,
            train=self.keys_of(learned),
            signatures=[signatures[index] for index in learned],
            group_by=naming.group_by or grouping.found_by,
            group_prefix=naming.group_prefix,
        )

    def keys_of(self, videos: Indices) -> list[str]:
        return sorted({key for index in videos for key in self.grouping.keys[index]})
