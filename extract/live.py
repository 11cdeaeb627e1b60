"""Encoding new videos exactly as a run's features were made, with no store."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tbrnet.extract import custom, sourcing
from tbrnet.extract.encoders.base import Encoder
from tbrnet.extract.settings import Variant
from tbrnet.extract.sourcing import Choice
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.dataset.listing import list_videos, names_several
from tbrnet.features.dataset.video import Video
from tbrnet.features.devices import pick_device
from tbrnet.features.errors import UserError, VideoError
from tbrnet.features.outputs import digest
from tbrnet.features.runs.run import Run, Source
from tbrnet.features.store.place import Place
from tbrnet.features.store.writer import Extracted


def named_videos(paths: Sequence[str | Path]) -> list[Video]:
    """Each path is a video, a folder of frames, a folder of videos, or a list of them."""
    videos = []
    for path in map(Path, paths):
        if names_several(path):
            videos += list_videos(path)
        else:
            videos.append(Video(name=os.fspath(path), path=str(path.absolute())))
    return videos


def by_weights(offered: Sequence[Choice], run: Run) -> dict[str, Choice]:
    """Key encoders by the fingerprints of the run's stores that they made. Each must make one."""
    recipes = {digest(s.recipe): s.recipe for split in run.manifest.splits for s in split.sources}
    found: dict[str, Choice] = {}
    for choice in offered:
        made = _made_by(choice, [recipe for recipe in recipes.values() if "weights" in recipe])
        if not made:
            name = choice if isinstance(choice, str | Path) else type(choice).__name__
            raise UserError(
                f"The encoder {name} is not one that made the features of {run.folder}: "
                "its weights or its code differ."
            )
        found |= dict.fromkeys(map(digest, made), choice)
    return found


def _made_by(choice: Choice, recipes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(choice, Encoder):
        name, code = custom.name_of(choice), custom.code_of(choice)
        recipes = [
            recipe
            for recipe in recipes
            if recipe["encoder"] == name and not custom.is_edited(code, [recipe.get("code")])
        ]
    elif weights := sourcing.describe(choice).get("weights"):  # a folder need not be loaded
        return [recipe for recipe in recipes if recipe["weights"] == weights]
    encoder = sourcing.obtain(choice, Variant(), {})
    return [recipe for recipe in recipes if sourcing.has_weights_of(recipe, encoder)]


class LiveEncoder:
    def __init__(
        self, source: Source, run: Path, offered: dict[str, Choice], readers: Readers
    ) -> None:
        """`offered` may hold the encoder, if it has moved or is the user's own."""
        if "weights" not in source.recipe:
            raise UserError(
                f"{run} was trained on imported features, so it has no encoder for videos."
            )
        recipe: dict[str, Any] = source.recipe | {"views": 0}
        choice = offered.get(digest(source.recipe))
        folder = source.encoder_path and Place(run).follow(source.encoder_path)
        self.encoder, self.readers = sourcing.reopen(recipe, folder, choice), readers
        self.inference = sourcing.inference_for(
            recipe, self.encoder.network, pick_device(readers.device)
        )

    @property
    def sampling(self) -> Sampling:
        return self.inference.sampling

    def map(self, videos: Sequence[Video]) -> Iterator[Extracted | VideoError]:
        clips = self.readers.map(videos, self.sampling)
        are_few = 2 * len(videos) <= torch.get_num_threads()
        if are_few and self.inference.device.type == "cpu":  # a core each would leave most idle
            return (self.inference.encode([clip])[0] for clip in clips)
        return self.inference.map(clips)

    def seconds(self, video: Video) -> tuple[float, float]:
        """Return where a video, or a cut, starts and ends."""
        clip = self.readers.read(
            video, Sampling(segments=1, frames=1, flow=None, fps=self.sampling.fps)
        )
        if isinstance(clip, VideoError):
            raise clip
        return float(clip.times[0, 0]), float(clip.times[0, 1])
