"""Which segments each step sees, cropped how. It depends on the seed and the epoch alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tbrnet.extract.inference import as_input
from tbrnet.extract.training.cache import ClipCache
from tbrnet.extract.training.recipe import Recipe
from tbrnet.extract.video.clip import Crop
from tbrnet.features.dataset.folds import Indices
from tbrnet.features.dataset.mirroring import can_mirror
from tbrnet.features.dataset.plan import Plan
from tbrnet.features.dataset.video import Video
from tbrnet.features.threads import map_ahead

GPU_LOADERS = 4  # each keeps two batches in the GPU's memory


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
