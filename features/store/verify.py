"""Reading a whole store, and marking what is damaged so that `extract` redoes it."""

from pathlib import Path
from typing import Any

import numpy as np

from tbrnet.features.dataset.video import Video
from tbrnet.features.progress import progress
from tbrnet.features.store.store import ROWS_A_CHUNK, DamagedError, Store, to_record
from tbrnet.features.store.writer import MIRRORS, Writer


def verify(location: str | Path) -> list[str]:
    """Return the names of the videos whose data was damaged. They are now marked as missing."""
    _ = Store(location).header
    with Writer.open(location) as store:
        lost = _restore_records(store)
        done = np.flatnonzero([video.status == "done" for video in store.videos])
        for name in store.large_arrays():
            for block in progress(list(store.blocks(name, done)), f"Verifying {name}"):
                if not _reads(store, name, block.tolist()):
                    lost |= {row for row in block.tolist() if not _reads(store, name, [row])}
        broken = [
            (name, chunk)
            for name in store.schema().keys() - store.large_arrays()
            for chunk in range(store.array(name).nchunks)
            if _chunk(store, name, chunk) is None
        ]
        for name, chunk in broken:
            if name not in MIRRORS:
                lost.update(done[done // ROWS_A_CHUNK == chunk].tolist())
        store.forget(sorted(lost))
        for name, chunk in broken:
            store.array(name).blocks[chunk] = store.array(name).fill_value
        store.write_mirrors()
        return [store.videos[row].name for row in sorted(lost)]


def _reads(store: Store, name: str, rows: list[int]) -> bool:
    try:
        store.read(name, rows)
    except DamagedError:
        return False
    return True


def _chunk(store: Store, name: str, chunk: int) -> list[Any] | None:
    try:
        return list(np.asarray(store.array(name).blocks[chunk]))
    except ValueError:
        return None


def _restore_records(store: Writer) -> set[int]:
    """Rebuild damaged chunks of `record` from `video` and `label`, and return their rows."""
    record, lost = store.array("record"), set[int]()
    for chunk in range(record.nchunks):
        held = _chunk(store, "record", chunk)
        if held is None or not (all(held) or store.attributes.get("updating")):
            rows = range(record.shape[0])[chunk * ROWS_A_CHUNK :][:ROWS_A_CHUNK]
            names, labels = (_chunk(store, name, chunk) or [""] * len(rows) for name in MIRRORS)
            videos = [Video(name=n, label=label) for n, label in zip(names, labels, strict=True)]
            record.blocks[chunk] = np.array(list(map(to_record, videos)), object)
            lost.update(rows)
    return lost
