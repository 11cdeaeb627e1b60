"""Knowing a video by its content, whatever its name."""

import hashlib
import stat
from collections.abc import Iterable, Sequence
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path

from tbrnet.features.dataset.frames import frame_files
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.runtime.files import digest
from tbrnet.features.runtime.progress import progress

HASH_CHARACTERS = 32


def identify(
    videos: Sequence[Video], known: Iterable[Video] = (), *, with_flow: bool = False
) -> list[Video]:
    """Fill in each video's hash. A file whose stamp is that of a `known` one is not read.

    A video that can't be read comes back as failed.
    """
    hashes = {v.stamp: (v.content, v.flow_content) for v in known if v.content}
    identified = []
    for video in progress(videos, "Checking files"):
        try:
            stamp = stamp_of(video.path)
            if stamp not in hashes:
                hashes[stamp] = hashes_of(Path(video.path), with_flow)
            content, flow = hashes[stamp]
            identified.append(replace(video, stamp=stamp, content=content, flow_content=flow))
        except (OSError, VideoError) as error:
            identified.append(replace(video, status="failed", error=cause(error)))
    return identified


def cause(error: Exception) -> str:
    """Say what went wrong, without the path."""
    if isinstance(error, FileNotFoundError):
        return "the file is missing, or is a broken link"
    return str(getattr(error, "strerror", None) or error)


def stamp_of(location: str) -> str:
    """Summarise what the system knows of a file. The change time catches `cp -p` and `touch`."""
    path = Path(location)
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        rgb, flow = _images(path)
        return digest([(image.name, stamp_of(str(image))) for image in rgb + flow])
    if not stat.S_ISREG(status.st_mode):
        raise VideoError("it is a pipe or a device, not a file")
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _images(folder: Path) -> tuple[list[Path], list[Path]]:
    files = frame_files(folder)
    rgb = [path for _, images in sorted(files.rgb.items()) for _, path in images]
    return rgb, [path for _, path in files.u + files.v]


def hashes_of(path: Path, with_flow: bool) -> tuple[str, str]:
    if not path.is_dir():
        return file_hash(path), ""
    rgb, flow = _images(path)
    return _joint_hash(rgb), _joint_hash(flow) if flow and with_flow else ""


def _joint_hash(files: list[Path]) -> str:
    return bytes_hash("".join(map(file_hash, files)).encode())


def bytes_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:HASH_CHARACTERS]


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return stream_hash(file)


def stream_hash(file: BufferedIOBase) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:HASH_CHARACTERS]
