"""Which class each video has, and what the classes' names say."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.listing import check_labels
from tbrnet.features.dataset.matching import apply_labels, apply_splits
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.groups import PUBLIC_NAMES
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runtime.errors import UserError, some

DIRECTION = re.compile(
    r"(left|right|east|west)(wards?|hand(ed)?|bound)?|(anti|counter)?clockwise|a?c?cw|ltr|rtl"
)

Parts = NDArray[np.str_]  # train, val, test or "" for each video


#: Classes, and videos in one split, of the sets for which the papers give figures.
FULL_SETS = {"UCF101": (101, 13_320), "HMDB51": (51, 5_100)}


def labelled_videos(
    videos: Sequence[Video], protocol: Protocol, notes: list[str]
) -> tuple[list[Video], dict[int, Parts]]:
    """Return the videos that have a label, and their parts in each given split."""
    if protocol.labels:
        videos = apply_labels(videos, Path(protocol.labels), notes)
    parts = {1: [video.part for video in videos]} if any(video.part for video in videos) else {}
    if protocol.splits:
        videos, parts = apply_splits(videos, Path(protocol.splits), notes)
    check_labels(videos)
    kept = sorted((i for i, v in enumerate(videos) if v.label), key=lambda i: videos[i].name)
    if not kept:
        raise UserError("No video has a label. Put each class in a folder, or give --labels CSV.")
    kept = _without_contradictions(videos, kept, notes)
    if unlabelled := [video.name for video in videos if not video.label]:
        notes.append(
            f"{len(unlabelled):,} videos have no label, and are left out: {some(unlabelled)}."
        )
    return [videos[i] for i in kept], {n: np.array(p, "U6")[kept] for n, p in parts.items()}


def _without_contradictions(
    videos: Sequence[Video], kept: list[int], notes: list[str]
) -> list[int]:
    """Leave out a file that lies in several classes."""
    labels: dict[object, set[str]] = {}
    for index in kept:
        labels.setdefault(videos[index].identity, set()).add(videos[index].label)
    torn = {i for i in kept if videos[i].content and len(labels[videos[i].identity]) > 1}
    names = some(videos[i].name for i in sorted(torn, key=lambda i: (videos[i].content, i)))
    if len(torn) == len(kept):
        raise UserError(f"Every file lies in several classes ({names}). Give each one label.")
    if torn:
        notes.append(f"The same file lies in several classes, and is left out: {names}.")
    return [index for index in kept if index not in torn]


def full_set(classes: list[str], keys: list[set[str]], listed: dict[int, Parts]) -> str:
    """Name the public set that this is. A few of its files may have been left out as copies."""
    for name in PUBLIC_NAMES:
        count, size = FULL_SETS[name]
        sizes = [np.isin(parts, ("train", "test")).sum() for parts in listed.values()]
        is_whole = len(classes) == count and all(0.999 * size <= own <= size for own in sizes)
        is_named = all(any(key.startswith(name) for key in own) for own in keys)
        if listed and is_whole and is_named:
            return name
    return ""


def can_mirror(label: str) -> bool:
    """Mirroring is only ever done on request, and even then not to `swipe_left` or `circleCW`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", label)
    return not any(DIRECTION.fullmatch(word.lower()) for word in words)
