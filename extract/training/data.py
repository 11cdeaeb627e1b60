"""What an encoder trains on: decoded clips, cached on disk, and the crops that each step draws.

The draws depend on the seed and the epoch alone.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor, nn

from tbrnet.extract.inference.engine import as_input
from tbrnet.extract.training.recipe import Recipe
from tbrnet.extract.video.clip import Clip, Crop
from tbrnet.extract.video.framing import Image
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.folds import Indices
from tbrnet.features.protocol.labels import can_mirror
from tbrnet.features.protocol.plan import Plan
from tbrnet.features.runtime.errors import UserError, VideoError
from tbrnet.features.runtime.files import PARTIAL, digest, local_path
from tbrnet.features.runtime.progress import log, progress
from tbrnet.features.runtime.threads import map_ahead
from tbrnet.features.store.spec import Sampling

TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"  # backup tools, and our listing, pass over it
OURS = re.compile(r"clip-[0-9a-f]{16}\..*")
SPARE_BYTES = 5 << 30  # left free on the disk, for checkpoints

GPU_LOADERS = 4  # each keeps two batches in the GPU's memory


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
        self, video: Video, sampling: Sampling, segments: Sequence[int] | None = None
    ) -> Clip | VideoError:
        """Try twice: one slow moment of a disk must not cost a video its place in a training."""
        clip = self.readers.read(video, sampling, segments)
        return clip if isinstance(clip, Clip) else self.readers.read(video, sampling, segments)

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
        clip = self._read(video, self.sampling, [number])
        if isinstance(clip, VideoError):
            raise UserError(f"{video.name} can no longer be read: {clip}. Mend it, and resume.")
        return clip.rgb[0], clip.flow[0]


@dataclass(frozen=True)
class Draw:
    video: int  # a position in the plan
    segment: int
    crop: Crop
    zoom: float = 1.0  # the share of the crop's side that is kept


def training_draws(plan: Plan, segments: int, recipe: Recipe, epoch: int) -> list[list[Draw]]:
    """Return full batches. A video's segments take turns, so that few epochs still see them all."""
    videos = plan.splits[0].train
    flips = [recipe.flip * can_mirror(plan.videos[index].label) for index in videos]
    turns = np.random.default_rng(recipe.seed).random((len(videos), segments)).argsort()
    random = np.random.default_rng([recipe.seed, epoch + 1])
    order = random.permutation(len(videos) * recipe.draws)
    batches = np.resize(order, (-(-len(order) // recipe.batch_size), recipe.batch_size))

    def draw(number: int) -> Draw:
        index, turn = divmod(number, recipe.draws)
        x, y, flip, zoom = random.random(4).tolist()
        segment = int(turns[index, (epoch * recipe.draws + turn) % segments])
        return Draw(
            int(videos[index]), segment, Crop(x, y, flip < flips[index]), 1 - zoom * recipe.zoom
        )

    return [[draw(number) for number in batch] for batch in batches.tolist()]


def even_draws(videos: Indices, segments: int, count: int) -> list[Draw]:
    """Centre crops of `count` evenly spaced segments of each video."""
    count = min(count, segments)
    return [
        Draw(int(v), int((k + 0.5) * segments / count), Crop())
        for v in videos
        for k in range(count)
    ]


def load(
    batches: Iterable[list[Draw]], videos: Sequence[Video], cache: ClipCache, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield an encoder's input for each batch, reading ahead."""

    def read(draws: list[Draw]) -> tuple[Tensor, Tensor]:
        size = cache.sampling.size
        crops = [d.crop.apply(*cache.segment(videos[d.video], d.segment), size) for d in draws]
        rgb, flow = as_input(
            np.stack([c[0] for c in crops]), np.stack([c[1] for c in crops]), device
        )
        for index, draw in enumerate(draws):
            if draw.zoom < 1:
                rgb[index] = _zoomed(rgb[index], draw.zoom)
                flow[index] = _zoomed(flow[index], draw.zoom) / draw.zoom
        return rgb, flow

    threads = 1 if device.type == "cpu" else min(GPU_LOADERS, len(cache.readers.all))
    return map_ahead(read, batches, threads)


def _zoomed(x: Tensor, share: float) -> Tensor:
    """Enlarge the middle of (channel, frame, side, side)."""
    side = x.shape[-1]
    edge = round(side * (1 - share) / 2)
    middle = x.transpose(0, 1)[..., edge : side - edge, edge : side - edge]
    return nn.functional.interpolate(middle, side, mode="bilinear").transpose(0, 1)
