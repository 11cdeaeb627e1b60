"""A stronger encoder's features, as targets for distillation."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tbrnet.extract.extraction import fill_store
from tbrnet.extract.settings import Hardware, Reading, Variant
from tbrnet.extract.store_encoder import Request
from tbrnet.extract.weights import loading
from tbrnet.features.dataset.matching import namesakes
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import UserError, some
from tbrnet.features.runtime.files import digest
from tbrnet.features.store.location import is_store
from tbrnet.features.store.segments import pooling
from tbrnet.features.store.store import Store

STATISTICS_VIDEOS = 500

#: A teacher's features for a video and a segment.
Targets = Callable[[int, int], Tensor]


class Teacher:
    """An encoder by name or folder, or a store that already holds its features."""

    def __init__(self, choice: str | Path) -> None:
        self.choice = choice
        self.store = None
        if is_store(choice):
            self.store = Store(choice)
            header = self.store.header
            self.provenance, self.identity = header.provenance, header.fingerprint
        else:
            source = loading.load_encoder(choice, Variant())
            self.provenance, self.identity = source.provenance, source.weights or source.name

    def extract(
        self, videos: Sequence[Video], cache: Path, reading: Reading, hardware: Hardware
    ) -> str:
        """Return the store with the features of `videos`, making it in the cache if need be."""
        if self.store:
            return str(self.store.location)
        taught = [(video.name, video.identity) for video in videos]  # no other job changes its rows
        location = cache / f"teacher-{digest([self.identity, reading.given(), taught])}.zarr"
        fill_store(
            videos, location, Request(encoder=self.choice, reading=reading, hardware=hardware)
        )
        return str(location)


def _rows_of(videos: Sequence[Video], store: Store) -> list[int]:
    """Find videos by their files, or in imported features by name. One that is absent is at -1."""
    done = {row: video for row, video in enumerate(store.videos) if video.status == "done"}
    if store.knows_files:
        by_file = {(v.content, v.start, v.end): row for row, v in done.items()}
        return [by_file.get((v.content, v.start, v.end), -1) for v in videos]
    by_name = {video.name: row for row, video in done.items()}
    pairs = namesakes((video.name for video in videos), by_name, store.location)
    return [by_name[pairs[v.name]] if v.name in pairs else -1 for v in videos]


def targets(
    location: str, videos: Sequence[Video], train: Sequence[int], used: Sequence[int], segments: int
) -> Targets:
    """Return a lookup by video and segment, standardised by the training videos."""
    store = Store(location)
    found = _rows_of(videos, store)
    rows = {index: found[index] for index in used}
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
