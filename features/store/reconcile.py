"""Bringing a store's rows up to date with the videos as they are now."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tbrnet.features.dataset.video import Video


def reconcile(rows: Sequence[Video], listed: Sequence[Video]) -> list[Video]:
    """Return the new rows. Features follow content, never names, and no row changes its place.

    Any mixture of old and new rows reconciles to the same content, so a kill midway is harmless.
    """
    updated = [replace(row, present=False) if row.present else row for row in rows]
    free, waiting = set(range(len(rows))), list(listed)

    def match(key: Callable[[Video], Hashable], same_content: bool) -> None:
        nonlocal waiting
        candidates: dict[Hashable, list[int]] = {}
        for index in sorted(free, key=lambda index: (rows[index].present, -index)):
            # New content takes over a row only from the file that it has replaced.
            if same_content or rows[index].present or rows[index].status != "done":
                candidates.setdefault(key(rows[index]), []).append(index)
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
                video = replace(video, status=old.status, error=old.error, signature=old.signature)
            updated[index] = video
        waiting = unmatched

    match(lambda video: (video.name, video.identity), same_content=True)
    match(lambda video: video.identity, same_content=True)
    match(lambda video: video.name, same_content=False)
    return updated + waiting
