"""Encoding new videos exactly as a run's features were made, with no store."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from tbrnet.extract.inference.engine import Inference
from tbrnet.extract.models.base import Encoder
from tbrnet.extract.settings import Variant
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights import custom, loading
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.run import Run, Source
from tbrnet.features.runtime.devices import pick_device
from tbrnet.features.runtime.errors import UserError, VideoError
from tbrnet.features.store.location import StoreLocation
from tbrnet.features.store.spec import FeatureSpec, Sampling
from tbrnet.features.store.writer import Extracted


def by_fingerprint(offered: Sequence[Choice], run: Run) -> dict[str, Choice]:
    """Key encoders by the fingerprints of the run's stores that they made. Each must make one."""
    sources = (source for split in run.manifest.splits for source in split.sources)
    specs = {s.spec.fingerprint: s.spec for s in sources if s.spec.is_extracted}
    found: dict[str, Choice] = {}
    for choice in offered:
        made = _made_by(choice, list(specs.values()))
        if not made:
            name = choice if isinstance(choice, str | Path) else type(choice).__name__
            raise UserError(
                f"The encoder {name} is not one that made the features of {run.folder}: "
                "its weights or its code differ."
            )
        found |= {spec.fingerprint: choice for spec in made}
    return found


def _made_by(choice: Choice, specs: list[FeatureSpec]) -> list[FeatureSpec]:
    if isinstance(choice, Encoder):
        name, code = custom.name_of(choice), custom.code_of(choice)
        specs = [
            spec
            for spec in specs
            if spec.encoder == name and not custom.is_edited(code, [spec.code])
        ]
    elif weights := loading.describe(choice).get("weights"):  # a folder need not be loaded
        return [spec for spec in specs if spec.weights == weights]
    encoder = loading.load_encoder(choice, Variant(), {})
    return [spec for spec in specs if loading.has_weights_of(spec, encoder)]


class LiveEncoder:
    def __init__(
        self, source: Source, run: Path, offered: dict[str, Choice], readers: Readers
    ) -> None:
        """`offered` may hold the encoder, if it has moved or is the user's own."""
        if not source.spec.is_extracted:
            raise UserError(
                f"{run} was trained on imported features, so it has no encoder for videos."
            )
        spec = replace(source.spec, views=0)
        choice = offered.get(source.spec.fingerprint)
        folder = source.encoder_path and StoreLocation(run).follow(source.encoder_path)
        self.encoder, self.readers = loading.reopen(spec, folder, choice), readers
        self.inference = Inference.for_spec(spec, self.encoder.network, pick_device(readers.device))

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
