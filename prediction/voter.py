"""From videos to class probabilities: encoders, with the decoders that read their features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.writer import Extracted
from tbrnet.prediction.decoders import Ensemble
from tbrnet.prediction.encoders import LiveEncoder

#: One video's arrays in float32, by the number of the store and the array's name.
type Encoded = dict[tuple[int, str], Tensor]


@dataclass(frozen=True)
class Voter:
    """A run has one for each set of encoders that its splits use. Their votes add up."""

    decoders: Ensemble
    encoders: dict[int, LiveEncoder]  # by the number of the store

    @classmethod
    def load(
        cls, decoders: Ensemble, folder: Path, offered: dict[str, Choice], readers: Readers
    ) -> Self:
        sources = decoders.sources.items()
        return cls(decoders, {n: LiveEncoder(s, folder, offered, readers) for n, s in sources})

    @property
    def first_encoder(self) -> LiveEncoder:
        return next(iter(self.encoders.values()))

    def encode(self, videos: Sequence[Video]) -> Iterator[Encoded | VideoError]:
        streams = [encoder.map(videos) for encoder in self.encoders.values()]
        for results in zip(*streams, strict=True):
            yield _joined(dict(zip(self.encoders, results, strict=True)))

    def votes(self, encoded: Encoded) -> Tensor:
        """Return (1, class): the sum of the splits' probabilities."""
        return self.decoders(self.decoders.features(encoded)[None])


def _joined(results: dict[int, Extracted | VideoError]) -> Encoded | VideoError:
    encoded = {}
    for number, result in results.items():
        if isinstance(result, VideoError):
            return result
        for name, array in result.arrays.items():
            encoded[number, name] = torch.from_numpy(array).float()
    return encoded
