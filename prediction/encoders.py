"""Encoding new videos exactly as a run's features were made, with no store."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tbrnet.extract.inference.engine import Inference
from tbrnet.extract.models.base import Encoder
from tbrnet.extract.settings import Variant
from tbrnet.extract.video.clip import Clip
from tbrnet.extract.video.framing import Image
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.windows import spans_of
from tbrnet.extract.weights import custom, loading
from tbrnet.extract.weights.loading import Choice
from tbrnet.extract.weights.saved import LoadedEncoder
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.run import Run, Source
from tbrnet.features.runtime.devices import CorePool, pick_device
from tbrnet.features.runtime.errors import UserError, VideoError
from tbrnet.features.runtime.threads import map_ahead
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


def encoder_of(source: Source, run: Path, offered: Mapping[str, Choice]) -> LoadedEncoder:
    """Load what made a run's features. `offered` may hold it, if it has moved or is the user's."""
    if not source.spec.is_extracted:
        raise UserError(f"{run} was trained on imported features, so it has no encoder for videos.")
    folder = source.encoder_path and StoreLocation(run).follow(source.encoder_path)
    return loading.reopen(source.spec, folder, offered.get(source.spec.fingerprint))


class LiveEncoder:
    """Threads may share one."""

    def __init__(self, encoder: LoadedEncoder, spec: FeatureSpec, readers: Readers) -> None:
        self.encoder, self.readers, self.cores = encoder, readers, CorePool()
        device = pick_device(readers.device)
        self.inference = Inference.for_spec(replace(spec, views=0), encoder.network, device)

    @property
    def sampling(self) -> Sampling:
        return self.inference.sampling

    def map(
        self, clips: Sequence[Video | Image], fps: float | None = None
    ) -> Iterator[Extracted | VideoError]:
        """Encode videos, or arrays of frames. `fps` serves those that state no rate."""
        sampling = replace(self.sampling, fps=fps or self.sampling.fps)
        if self.inference.device.type == "cpu" and len(clips) < self.cores.size:
            return (self._on_all_cores(clip, sampling) for clip in clips)
        read = map_ahead(lambda clip: self._read(clip, sampling), clips, len(self.readers.all))
        return self.inference.map(read)

    def _read(
        self, clip: Video | Image, sampling: Sampling, segments: Sequence[int] | None = None
    ) -> Clip | VideoError:
        if isinstance(clip, Video):
            return self.readers.read(clip, sampling, segments)
        return self.readers.read_frames(clip, sampling, segments)

    def _on_all_cores(self, clip: Video | Image, sampling: Sampling) -> Extracted | VideoError:
        """Give each core some of the segments, so that their flow is shared out too."""

        def encode(segments: Sequence[int] | None) -> Extracted | VideoError:
            return self.inference.encode([self._read(clip, sampling, segments)])[0]

        if 2 * sampling.segments <= self.cores.size:  # most cores would be idle
            return encode(None)
        shares = np.array_split(range(sampling.segments), min(self.cores.size, sampling.segments))
        parts = []
        for part in self.cores.threads.map(encode, (share.tolist() for share in shares)):
            if isinstance(part, VideoError):
                return part
            parts.append(part)
        arrays = {name: np.concatenate([p.arrays[name] for p in parts]) for name in parts[0].arrays}
        times = np.concatenate([part.times for part in parts])
        return replace(parts[len(parts) // 2], arrays=arrays, times=times)

    def seconds(self, video: Video) -> tuple[float, float]:
        """Return where a video, or a cut, starts and ends."""
        (span,) = spans_of([video], self.sampling, self.readers)
        if isinstance(span, VideoError):
            raise span
        return span
