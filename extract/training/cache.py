"""Decoded clips on disk, so that frames and flow are computed once."""

import os
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tbrnet.extract.video.clip import Clip
from tbrnet.extract.video.geometry import Image
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import UserError, VideoError
from tbrnet.features.outputs import PARTIAL, digest, local_path
from tbrnet.features.progress import log, progress
from tbrnet.features.threads import map_ahead

TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"  # backup tools, and our listing, pass over it
OURS = re.compile(r"clip-[0-9a-f]{16}\..*")
SPARE_BYTES = 5 << 30  # left free on the disk, for checkpoints


def cache_folder(given: str | Path | None) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = local_path(given or home) / ("tbrnet" if given is None else "tbrnet-cache")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "CACHEDIR.TAG").write_text(TAG)
    return folder


class ClipCache:
    def __init__(self, folder: Path, sampling: Sampling, readers: Readers) -> None:
        self.folder, self.sampling, self.readers = folder, sampling, readers

    def _path(self, video: Video) -> Path:
        return self.folder / f"clip-{digest([video.identity, asdict(self.sampling)])}.safetensors"

    def clip_bytes(self) -> int:
        """At most this much for each video."""
        s = self.sampling
        values = 3 * s.frames * s.size**2 + 2 * s.flows * s.flow_size**2
        return round(s.segments * values * (1 if s.is_whole else 4 / 3) / s.crop_share**2 * 1.03)

    def fill(self, videos: Sequence[Video], limit_bytes: float) -> dict[str, str]:
        """Cache as many of `videos` as fit, first ones first. Return why any can't be read."""
        wanted = {self._path(video) for video in videos}
        held = {path: path.stat() for path in self.folder.iterdir() if OURS.fullmatch(path.name)}
        used, each = sum(status.st_size for status in held.values()), self.clip_bytes()
        limit = min(limit_bytes, used + shutil.disk_usage(self.folder).free - SPARE_BYTES)
        missing = [video for video in videos if self._path(video) not in held]
        for path in sorted(held.keys() - wanted, key=lambda path: held[path].st_mtime):
            if used + each * len(missing) > limit:  # others' clips make room, the oldest first
                used -= held[path].st_size
                path.unlink(missing_ok=True)
        room = min(len(missing), max(0, int((limit - used) // each)))
        log.info(
            f"Decoded, the {len(videos):,} videos take {len(videos) * each / 1e9:,.2f} GB. "
            f"The cache {self.folder} (limit {limit_bytes / 1e9:g} GB) has "
            f"{len(videos) - len(missing):,} and will get {room:,}; "
            f"{len(missing) - room:,} are decoded anew in each epoch."
        )

        is_computed = self.sampling.flow != "precomputed"

        def visit(index: int) -> Clip | VideoError:
            checked_only = replace(self.sampling, flow=None) if is_computed else self.sampling
            clip = self._read(missing[index], self.sampling if index < room else checked_only)
            if index < room and isinstance(clip, Clip):
                self._keep(self._path(missing[index]), clip)
            return clip

        clips = map_ahead(visit, range(len(missing)), len(self.readers.all))
        return {
            video.name: str(clip)
            for video, clip in zip(missing, progress(clips, "Decoding", len(missing)), strict=True)
            if isinstance(clip, VideoError)
        }

    def _read(
        self, video: Video, sampling: Sampling, segment: int | None = None
    ) -> Clip | VideoError:
        """Try twice: one slow moment of a disk must not cost a video its place in a training."""
        clip = self.readers.read(video, sampling, segment)
        return clip if isinstance(clip, Clip) else self.readers.read(video, sampling, segment)

    def _keep(self, path: Path, clip: Clip) -> None:
        partial = path.with_suffix(f".{uuid.uuid4().hex}{PARTIAL}")  # other jobs may write it too
        with suppress(OSError):  # a full disk only makes training slower
            partial.write_bytes(save({"rgb": clip.rgb, "flow": clip.flow}))
            partial.replace(path)
        partial.unlink(missing_ok=True)

    def segment(self, video: Video, number: int) -> tuple[Image, NDArray[np.int8]]:
        """Return (frame, height, width, channel) frames and flow."""
        with suppress(OSError, SafetensorError), safe_open(self._path(video), "numpy") as file:
            flow = (
                file.get_slice("flow")[number]
                if self.sampling.flows
                else file.get_tensor("flow")[0]
            )
            return file.get_slice("rgb")[number], flow
        clip = self._read(video, self.sampling, number)
        if isinstance(clip, VideoError):
            raise UserError(f"{video.name} can no longer be read: {clip}. Mend it, and resume.")
        return clip.rgb[0], clip.flow[0]
