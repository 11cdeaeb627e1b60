"""From videos to class probabilities: encoders, with the decoders that read their features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from tbrnet.extract.video.framing import Image
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.writer import Extracted
from tbrnet.prediction.decoders import Ensemble
from tbrnet.prediction.encoders import LiveEncoder, encoder_of


@dataclass(frozen=True)
class Encoded:
    """One video's features."""

    arrays: dict[tuple[int, str], Tensor]  # in float32, by the store's number and the array's name
    signature: str = ""
    thumbnail: str = ""  # a JPEG in base 64


@dataclass(frozen=True)
class Voter:
    """A run has one for each set of encoders that its splits use. Their votes add up."""

    decoders: Ensemble
    encoders: dict[int, LiveEncoder]  # by the number of the store

    @classmethod
    def load(
        cls, decoders: Ensemble, folder: Path, offered: dict[str, Choice], readers: Readers
    ) -> Self:
        encoders = {
            number: LiveEncoder(encoder_of(source, folder, offered), source.spec, readers)
            for number, source in decoders.sources.items()
        }
        return cls(decoders, encoders)

    @property
    def first_encoder(self) -> LiveEncoder:
        return next(iter(self.encoders.values()))

    def encode(
        self, clips: Sequence[Video | Image], fps: float | None = None
    ) -> Iterator[Encoded | VideoError]:
        streams = [encoder.map(clips, fps) for encoder in self.encoders.values()]
        for results in zip(*streams, strict=True):
            yield _joined(dict(zip(self.encoders, results, strict=True)))


def _joined(results: dict[int, Extracted | VideoError]) -> Encoded | VideoError:
    arrays = {}
    for number, result in results.items():
        if isinstance(result, VideoError):
            return result
        for name, array in result.arrays.items():
            arrays[number, name] = torch.from_numpy(array).float()
        signature, thumbnail = result.signature, result.by_array()["thumbnail"]
    return Encoded(arrays, signature, thumbnail)
