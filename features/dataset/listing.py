"""Finding the videos, with their labels, in a folder or a list."""

import json
import os
import posixpath
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from tbrnet.features.dataset.frames import FLOW_ROOT, IMAGE, RGB_ROOT
from tbrnet.features.dataset.parts import split_folders
from tbrnet.features.dataset.video import PARTS, Video, clean_text, cut_name
from tbrnet.features.errors import UserError, some
from tbrnet.features.outputs import CLUTTER, FORMATS
from tbrnet.features.progress import log
from tbrnet.features.tables import MAX_ROWS, Row, read_table

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".flv", ".gif", ".h264", ".hevc", ".m2ts"}
    | {".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".ogv", ".qt"}
    | {".ts", ".vob", ".webm", ".wmv", ".y4m"}
)
MANIFESTS = {"zarr.json": "store", **{f"{kind}.json": kind for kind in FORMATS}}
CACHE_TAG, CACHE_SIGNATURE = "CACHEDIR.TAG", b"Signature: 8a477f597d28d172789f06886806bc55"
SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", *CLUTTER}


def list_videos(source: Path | str) -> list[Video]:
    """List a folder or a table of videos, sorted by name. No video is opened."""
    source = Path(source)
    if source.is_dir():
        videos = _from_folder(source)
    elif suffix(source.name) in VIDEO_SUFFIXES:
        raise UserError(f"{source} is one video. Give its folder, or a CSV list.")
    elif source.exists():
        videos = _from_table(source)
    else:
        raise UserError(f"{source} does not exist. Give a folder of videos, or a CSV list.")
    check_labels(videos)
    return sorted(videos, key=lambda video: video.name)


def suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def check_labels(videos: Iterable[Video]) -> None:
    spellings: dict[str, Video] = {}
    for video in videos:
        first = spellings.setdefault(video.label.casefold(), video)
        if first.label != video.label:
            raise UserError(
                f"The labels {first.label!r} ({first.name}) and {video.label!r} ({video.name}) "
                "differ only in letter case. Spell them alike, or name them apart."
            )


def from_layout(paths: dict[str, str], root: Path) -> list[Video]:
    """Read `[split/][class/][subfolder/]file` from each name. `paths` maps names to paths."""
    parts = split_folders(paths, root)
    videos = []
    for name, path in paths.items():
        folders = name.split("/")[:-1]
        part = parts[folders.pop(0)] if folders and parts else ""
        label, subfolder = [*folders, "", ""][:2]
        videos.append(Video(name=name, path=path, label=label, subfolder=subfolder, part=part))
    return videos


def _from_folder(root: Path) -> list[Video]:
    if (root / RGB_ROOT).is_dir():
        root /= RGB_ROOT
    paths: dict[str, str] = {}
    others: list[str] = []
    for raw_name, path in _walk(str(root.absolute()), "", frozenset(), others):
        name = clean_text(raw_name)
        if paths.setdefault(name, path) != path:
            raise UserError(f"Two files in {root} are both spelled {name}. Rename one.")
        if len(paths) > MAX_ROWS:
            raise UserError(f"{root} is past the limit of {MAX_ROWS:,} videos.")
    if not paths:
        raise UserError(
            f"{root} holds no video. tbrnet looks for folders of numbered frames, and for files "
            f"that end in {' '.join(sorted(VIDEO_SUFFIXES))}."
        )
    if others:
        log.info(f"Left out, as not named like videos: {some(map(clean_text, sorted(others)))}.")
    return from_layout(paths, root)


def _walk(
    folder: str, prefix: str, above: frozenset[tuple[int, int]], others: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield (name, path). Links are followed, but not back into a folder `above`."""
    status = Path(folder).stat()
    here = (status.st_dev, status.st_ino)
    with os.scandir(folder) as scan:
        entries = [e for e in scan if not e.name.startswith(".") and e.name not in SYSTEM_NAMES]
    if here in above or any(map(_marks_our_folder, entries)):
        return
    found, rest = False, []
    for entry in entries:
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            if entry.name != FLOW_ROOT:
                for item in _walk(entry.path, f"{prefix}{entry.name}/", above | {here}, others):
                    found = True
                    yield item
        elif suffix(entry.name) in VIDEO_SUFFIXES:
            found = True
            yield prefix + entry.name, entry.path
        else:
            rest.append(entry.name)
    if prefix and not found and any(IMAGE.fullmatch(name) for name in rest):
        yield prefix[:-1], folder
    else:
        others += [prefix + name for name in rest]


def _marks_our_folder(entry: os.DirEntry[str]) -> bool:
    """Go by what a file says: a camera's sidecar for `run.mp4` is named `run.json` too."""
    if entry.name not in (CACHE_TAG, *MANIFESTS) or not entry.is_file():
        return False
    try:
        content = Path(entry).read_bytes()
        if entry.name == CACHE_TAG:
            return content.startswith(CACHE_SIGNATURE)
        manifest = json.loads(content)
        if entry.name == "zarr.json":
            manifest = manifest["attributes"]["tbrnet"]
        return manifest["kind"] == MANIFESTS[entry.name] and isinstance(manifest["format"], int)
    except OSError, ValueError, LookupError, TypeError:
        return False


def typed_path(row: Row) -> str:
    """Return a row's path with forward slashes, and without `./`."""
    return posixpath.normpath(clean_text(row.cells["path"]).replace("\\", "/"))


def typed_part(row: Row) -> str:
    part = row.cells.get("split", "")
    if part and part.casefold() not in PARTS:
        raise UserError(f"{row.where}: the split is {part!r}. Write train, val or test.")
    return PARTS.get(part.casefold(), "")


def _from_table(table: Path) -> list[Video]:
    root = table.absolute().parent

    @cache
    def entries(folder: Path) -> dict[str, list[Path]]:
        spelled: dict[str, list[Path]] = {}
        for entry in folder.iterdir() if folder.is_dir() else ():
            spelled.setdefault(clean_text(entry.name).casefold(), []).append(entry)
        return spelled

    def on_disk(path: Path) -> Path:
        """Follow a path typed in another letter case, where only one file fits."""
        if os.path.lexists(path) or path == path.parent:
            return path
        parent = on_disk(path.parent)
        matches = entries(parent).get(path.name.casefold(), [])
        return matches[0] if len(matches) == 1 else parent / path.name

    videos: dict[str, Video] = {}
    for row in read_table(table):
        path = on_disk(root / typed_path(row))
        file = path.relative_to(root) if path.is_relative_to(root) else path
        start, end = row.seconds("start"), row.seconds("end")
        if end is not None and end <= (start or 0):
            raise UserError(f"{row.where}: the cut ends at {end:g} s, not after its start.")
        video = Video(
            name=cut_name(clean_text(file.as_posix()), start, end),
            path=str(path),
            label=clean_text(row.cells.get("label", "")),
            group=clean_text(row.cells.get("group", "")),
            part=typed_part(row),
            start=start if end is None else start or 0.0,
            end=end,
        )
        first = videos.setdefault(video.name, video)
        for what, field in (("labels", "label"), ("splits", "part"), ("groups", "group")):
            agree(row, video.name, what, getattr(first, field), getattr(video, field))
    if not any(os.path.lexists(video.path) for video in videos.values()):
        raise UserError(
            f"None of the files in {table} exists ({some(videos)}). "
            "Paths are read from the list's own folder, under a header such as path,label."
        )
    return list(videos.values())


def agree(row: Row, name: str, what: str, first: str, second: str) -> None:
    """Refuse a video that two rows describe differently."""
    if first != second:
        raise UserError(
            f"{row.where}: {name} is listed with two {what}, {first!r} and {second!r}. Keep one."
        )
