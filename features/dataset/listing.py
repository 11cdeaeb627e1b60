"""Finding the videos, with their labels, in a folder or a list."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tbrnet.features.dataset.frames import (
    FLOW_ROOT,
    IMAGE,
    RGB_ROOT,
    frame_files,
    is_stack,
    stacks_among,
)
from tbrnet.features.dataset.lists import DATA_FOLDERS, listed_videos
from tbrnet.features.dataset.parts import split_folders
from tbrnet.features.dataset.tables import LIST_SUFFIXES, MAX_ROWS
from tbrnet.features.dataset.video import Video, clean_text
from tbrnet.features.runtime.errors import UserError, some
from tbrnet.features.runtime.files import CLUTTER, FORMATS
from tbrnet.features.runtime.progress import log

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".flv", ".gif", ".h264", ".hevc", ".m2ts"}
    | {".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".ogv", ".qt"}
    | {".ts", ".vob", ".webm", ".wmv", ".y4m", ".264", ".265", ".h265"}
)
MANIFESTS = {"zarr.json": "store", **{f"{kind}.json": kind for kind in FORMATS}}
CACHE_TAG, CACHE_SIGNATURE = "CACHEDIR.TAG", b"Signature: 8a477f597d28d172789f06886806bc55"
SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", *CLUTTER}


def list_videos(source: Path | str) -> list[Video]:
    """List a folder or a table of videos, sorted by name. No video is decoded."""
    source = Path(source)
    if source.is_dir():
        videos = _from_folder(source)
    elif suffix(source.name) in VIDEO_SUFFIXES or is_stack(source):
        raise UserError(f"{source} is one video. Give its folder, or a CSV list.")
    elif source.exists():
        videos = listed_videos(source)
    else:
        raise UserError(f"{source} does not exist. Give a folder of videos, or a CSV list.")
    check_labels(videos)
    return sorted(videos, key=lambda video: video.name)


def names_several(path: Path) -> bool:
    """Tell a list or a folder of videos from one video, which may be a folder of frames."""
    if not path.is_dir():
        return path.is_file() and suffix(path.name) in LIST_SUFFIXES
    names = [entry.name for entry in path.iterdir()]
    if any((path / name).is_dir() or suffix(name) in VIDEO_SUFFIXES for name in names):
        return True
    return bool(stacks_among(path, names)) or not frame_files(path).rgb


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
    tops = {name.partition("/")[0] if "/" in name else "" for name in paths}
    return _from_data_set(paths, root) if tops <= set(DATA_FOLDERS) else from_layout(paths, root)


def _from_data_set(paths: dict[str, str], root: Path) -> list[Video]:
    """Read MMAction2's layout, where `videos/` is no class and `rawframes/` repeats it."""
    top = next(top for top in DATA_FOLDERS if any(name.startswith(top) for name in paths))
    inside = {name.partition("/")[2]: path for name, path in paths.items() if name.startswith(top)}
    if len(inside) < len(paths):
        log.info(f"Reading {root / top}, and not the frames in {root / DATA_FOLDERS[1]}.")
    return [replace(v, name=f"{top}/{v.name}") for v in from_layout(inside, root / top)]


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
    for name in stacks_among(Path(folder), rest):
        found = True
        rest.remove(name)
        yield prefix + name, str(Path(folder, name))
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
