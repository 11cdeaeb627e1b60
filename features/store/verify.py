"""Reading a whole store, and marking what is damaged so that `extract` redoes just that."""

from pathlib import Path

from tbrnet.features.runtime.errors import some
from tbrnet.features.runtime.progress import log
from tbrnet.features.store.store import MIRRORS, RECORDS, Store
from tbrnet.features.store.writer import Writer


def verify(location: str | Path) -> list[str]:
    """Return the videos whose features are damaged, and a line for any other damaged array.

    Only videos whose features are damaged become missing. A store that is whole is not written to.
    """
    store = Store(location)
    videos = store.rows_so_far()
    done = [row for row, video in enumerate(videos) if video.status == "done"]
    present = [row for row in done if videos[row].present]  # `extract` can mend no others
    lost = {
        name: store.lost_rows(name, done if name == "features" else present)
        for name in store.schema()
        if name not in (*RECORDS, *MIRRORS)
    }
    damaged = [videos[row].name for row in lost["features"]]
    for name, rows in (lost | {"record": store.rows_with_damaged_records()}).items():
        if rows and name != "features":
            damaged.append(f"{name} of {some(videos[row].name for row in rows)}")
    if damaged or not store.has_true_mirrors():
        try:
            _mark(location, lost)
        except OSError as error:
            log.warning(f"{location} can't be written, so the damage is not marked: {error}")
    return damaged


def _mark(location: str | Path, lost: dict[str, list[int]]) -> None:
    with Writer.open(location) as writer:
        writer.repair()
        for name, rows in lost.items():
            # Another process may have written since these were read.
            done = [row for row in rows if writer.videos[row].status == "done"]
            writer.mark_lost(name, writer.lost_rows(name, done))
