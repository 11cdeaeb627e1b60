"""A stronger encoder's features, as targets for distillation."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tbrnet.extract import sourcing
from tbrnet.extract.job import fill_store
from tbrnet.extract.settings import Hardware, Reading, Variant
from tbrnet.features.dataset.lists import stem
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import UserError, some
from tbrnet.features.outputs import digest
from tbrnet.features.segments import pooling
from tbrnet.features.store.store import Store

STATISTICS_VIDEOS = 500

#: A teacher's features for a video and a segment.
Targets = Callable[[int, int], Tensor]


class Teacher:
    """An encoder by name or folder, or a store that already holds its features."""

    def __init__(self, choice: str | Path) -> None:
        self.choice = choice
        self.store = (
            Store(choice) if "://" in str(choice) or Path(choice, "zarr.json").exists() else None
        )
        if self.store:
            self.exposures, self.identity = (
                self.store.header.exposures,
                self.store.header.fingerprint,
            )
        else:
            source = sourcing.obtain(choice, Variant())
            self.exposures, self.identity = source.exposures, source.weights or source.name

    def extract(
        self, videos: Sequence[Video], cache: Path, reading: Reading, hardware: Hardware
    ) -> str:
        """Return the store with the features of `videos`, making it in the cache if need be."""
        if self.store:
            return self.store.place.location
        taught = [(video.name, video.identity) for video in videos]  # no other job changes its rows
        location = cache / f"teacher-{digest([self.identity, reading.given(), taught])}.zarr"
        fill_store(videos, location, encoder=self.choice, reading=reading, hardware=hardware)
        return str(location)


def targets(
    location: str, videos: Sequence[Video], train: Sequence[int], used: Sequence[int], segments: int
) -> Targets:
    """Return a lookup by video and segment, standardised by the training videos."""
    store = Store(location)

    def known_by(video: Video) -> object:
        return (video.content, video.start, video.end) if store.knows_files else stem(video.name)

    held = {known_by(v): row for row, v in enumerate(store.videos) if v.status == "done"}
    rows = {index: held.get(known_by(videos[index]), -1) for index in used}
    if lacking := [videos[index].name for index, row in rows.items() if row < 0]:
        raise UserError(f"The teacher's store {location} has no features of {some(lacking)}.")
    sampled = [rows[index] for index in train[:: len(train) // STATISTICS_VIDEOS + 1]]
    sample = torch.from_numpy(store.read("features", sampled)).flatten(0, 1).float()
    centre, deviation = sample.mean(dim=0), sample.std(dim=0, correction=0)
    deviation = deviation.clamp(min=0.1 * float(deviation.mean()) + 1e-6)
    weights = pooling(store.header.segments, segments)

    def target(video: int, segment: int) -> Tensor:
        features = store.read("features", [rows[video]])[0].astype(np.float32)
        return (torch.from_numpy(weights[segment] @ features) - centre) / deviation

    return target
