"""From the rows of a list to the videos that they name."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from tbrnet.features.dataset.parts import parts_of, words_of
from tbrnet.features.dataset.tables import TableRow, read_table, several_labels
from tbrnet.features.dataset.video import Video, clean_text, cut_name
from tbrnet.features.runtime.errors import UserError, some

# MMAction2 keeps a data set's clips in these, with its lists and `annotations/` beside them.
DATA_FOLDERS = ("videos", "rawframes")


def typed_path(row: TableRow) -> str:
    """Return a row's path with forward slashes, and without `./`."""
    return posixpath.normpath(clean_text(row.cells["path"]).replace("\\", "/"))


def typed_parts(rows: Sequence[TableRow]) -> list[str]:
    """Return each row's part. What `eval` means depends on the other rows."""
    parts = parts_of(row.cells.get("split", "") for row in rows) | {"": ""}
    for row in rows:
        if (part := row.cells.get("split", "")) not in parts:
            raise UserError(f"{row.where}: the split is {part!r}. Write train, val or test.")
    return [parts[row.cells.get("split", "")] for row in rows]


def refuse_several_labels(row: TableRow, exists: Callable[[str], object]) -> None:
    """Refuse `one 12 0 2` where there is a clip `one`. Call it when there is no clip `one 12`."""
    name = typed_path(row)
    while not row.headings and (shorter := re.fullmatch(r"(.*\S)\s+\d+", name)):
        if exists(name := shorter[1]):
            raise several_labels(row.where)


def agree(row: TableRow, name: str, what: str, first: str, second: str) -> None:
    """Refuse a video that two rows describe differently."""
    if first != second:
        raise UserError(
            f"{row.where}: {name} is listed with two {what}, {first!r} and {second!r}. Keep one."
        )


def listed_videos(table: Path) -> list[Video]:
    """Return the videos of a list, named from the first likely folder that holds any of them."""
    rows = read_table(table)

    @cache
    def entries(folder: Path) -> dict[str, list[Path]]:
        spelled: dict[str, list[Path]] = {}
        if folder.is_dir():
            for entry in folder.iterdir():
                spelled.setdefault(clean_text(entry.name).casefold(), []).append(entry)
        return spelled

    def on_disk(path: Path) -> Path:
        """Follow a path typed in another letter case, where only one file fits."""
        if os.path.lexists(path) or path == path.parent:
            return path
        parent = on_disk(path.parent)
        matches = entries(parent).get(path.name.casefold(), [])
        return matches[0] if len(matches) == 1 else parent / path.name

    for root in _roots(table.absolute()):
        paths = [on_disk(root / typed_path(row)) for row in rows]
        videos = _videos(rows, paths, root)
        if any(map(os.path.lexists, paths)):
            return videos
    raise UserError(
        f"None of the files in {table} exists ({some(map(typed_path, rows))}). Paths are read from "
        "the list's own folder, or from videos/ beside it, under a header such as path,label."
    )


def _roots(table: Path) -> list[Path]:
    """Return the list's own folder, then the places where MMAction2's data sets keep clips."""
    homes = [table.parent]
    if table.parent.name.casefold() == "annotations":
        homes.append(table.parent.parent)
    words = words_of(table.stem)
    kinds = DATA_FOLDERS[::-1] if "rawframes" in words else DATA_FOLDERS
    parts = sorted(parts_of(words))
    folders = ["", *(f"{kind}_{part}" for kind in kinds for part in parts), *kinds, *parts]
    return [home / folder for home in homes for folder in folders if (home / folder).is_dir()]


def _videos(rows: Sequence[TableRow], paths: Sequence[Path], root: Path) -> list[Video]:
    videos: dict[str, Video] = {}
    for row, path, part in zip(rows, paths, typed_parts(rows), strict=True):
        if not os.path.lexists(path):
            refuse_several_labels(row, lambda name: os.path.lexists(root / name))
        file = path.relative_to(root) if path.is_relative_to(root) else path
        start, end = row.seconds("start"), row.seconds("end")
        if end is not None and end <= (start or 0):
            raise UserError(f"{row.where}: the cut ends at {end:g} s, not after its start.")
        video = Video(
            name=cut_name(clean_text(file.as_posix()), start, end),
            path=str(path),
            label=clean_text(row.cells.get("label", "")),
            group=clean_text(row.cells.get("group", "")),
            part=part,
            start=start if end is None else start or 0.0,
            end=end,
        )
        first = videos.setdefault(video.name, video)
        for what, field in (("labels", "label"), ("splits", "part"), ("groups", "group")):
            agree(row, video.name, what, getattr(first, field), getattr(video, field))
    return list(videos.values())
