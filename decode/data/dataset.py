"""A store as a torch `Dataset`, for models and training loops of one's own."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from tbrnet.features.store.store import Store


class Features(Dataset[tuple[Tensor, int]]):
    """A store's videos. An item is (segment, width) features in float32, and a class's number.

    Attributes:
        videos: A line for each item: `video`, `label`, `group`, `split`, `start` and `end`.
        classes: The labels, sorted. A video that has none has the number -1.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rows = np.flatnonzero([v.present and v.status == "done" for v in store.videos])
        done = [store.videos[row] for row in self._rows]
        self.videos = pd.DataFrame(
            [(v.name, v.label, v.group or v.subfolder, v.part, v.start, v.end) for v in done],
            columns=["video", "label", "group", "split", "start", "end"],
        ).astype({"start": float, "end": float})
        self.classes = sorted({video.label for video in done} - {""})
        self._labels = pd.Index(self.classes).get_indexer(pd.Index(self.videos["label"]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, int]]:
        """A `DataLoader` calls this, as one read for a batch is far quicker than one an item."""
        features = torch.from_numpy(self._store.read("features", self._rows[list(indices)]))
        return list(zip(features.float(), self._labels[list(indices)].tolist(), strict=True))


def open_features(store: str | Path) -> Features:
    """Open a store's features as a torch `Dataset`. It makes no splits, so it guards no leak.

    Args:
        store: The store's folder, or its `s3://` address.

    Returns:
        The videos that are present and have features. `.videos` is their table.

    Example:
        >>> features = tbrnet.open_features("features.zarr")
        >>> x, label = features[0]
        >>> features.videos["label"].value_counts()
    """
    return Features(Store(store))
