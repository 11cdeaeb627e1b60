"""Bringing a store's rows up to date with the videos as they are now."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tbrnet.features.dataset.video import Video

FROM_READING = ("status", "error", "signature", "is_reinterpreted")


def reconcile(rows: Sequence[Video], listed: Sequence[Video], same_folder: bool) -> list[Video]:
    """Return the new rows. Features follow content, never names, and no row changes its place.

    Any mixture of old and new rows reconciles to the same content, so a kill midway is harmless.
    A file that was edited takes over its row. A namesake from another folder gets a new one.
    """
    updated = [replace(row, present=False) if row.present else row for row in rows]
    free, waiting = set(range(len(rows))), list(listed)

    are_edits = same_folder and not _is_another_collection(rows, listed)

    def match(key: Callable[[Video], Hashable], same_content: bool) -> None:
        nonlocal waiting
        candidates: dict[Hashable, list[int]] = {}
        for index in sorted(free, key=lambda index: (rows[index].present, -index)):
            row = rows[index]
            is_replaced = row.present and (are_edits or not row.content)
            if same_content or is_replaced or row.status != "done":
                candidates.setdefault(key(row), []).append(index)
        unmatched = []
        for video in waiting:
            fitting = candidates.get(key(video), [])
            if not fitting or (same_content and not video.content):
                unmatched.append(video)
                continue
            index = fitting.pop()
            if not video.content and rows[index].status == "done":
                unmatched.append(video)  # out of reach, perhaps for a moment: keep the features
                continue
            free.remove(index)
            old = rows[index]
            if same_content:
                video = replace(video, **{name: getattr(old, name) for name in FROM_READING})
            updated[index] = video
        waiting = unmatched

    match(lambda video: (video.name, video.identity), same_content=True)
    match(lambda video: video.identity, same_content=True)
    match(lambda video: video.name, same_content=False)
    return updated + waiting


def _is_another_collection(rows: Sequence[Video], listed: Sequence[Video]) -> bool:
    """Where most files differ, the folder has probably been filled anew, as a camera's card is."""
    held = {row.name: row.identity for row in rows if row.present and row.content}
    known = {row.identity for row in rows}
    differ = [v.identity not in known for v in listed if v.content and v.name in held]
    return sum(differ) > max(1, len(differ) / 2)
