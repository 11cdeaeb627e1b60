"""Features from stores, in place of an encoder's, for videos that are extracted already."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tbrnet.decode.data.inputs import Inputs
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.run import Source
from tbrnet.features.runtime.errors import UserError, VideoError, some
from tbrnet.features.store.store import Store
from tbrnet.prediction.decoders import Ensemble
from tbrnet.prediction.voter import Encoded

#: These differ between stores whose features are the same to a decoder.
INCIDENTAL = {"views", "mirror", "all_layers", "revisions", "code", "encoder"}
BATCH = 64


class StoredFeatures:
    """Stores over the same videos: one for each encoder that a model reads."""

    def __init__(self, locations: Sequence[str | Path]) -> None:
        self.inputs = Inputs([Store(location) for location in locations])
        self.videos = self.inputs.videos

    def encode(self, decoders: Ensemble, videos: Sequence[Video]) -> Iterator[Encoded | VideoError]:
        """Yield what `Voter.encode` would, for some of `self.videos`."""
        places = {number: self._fitting(source) for number, source in decoders.sources.items()}
        wanted = {(number, part.array) for number, part in decoders.selection.parts}
        for batch in itertools.batched(videos, BATCH, strict=False):
            names = [video.name for video in batch if video.status == "done"]
            arrays = {(n, array): iter(self._read(places[n], array, names)) for n, array in wanted}
            for video in batch:
                if video.status == "done":
                    yield Encoded({key: next(rows) for key, rows in arrays.items()})
                else:
                    yield VideoError(video.error)

    def _read(self, place: int, array: str, names: Sequence[str]) -> Tensor:
        store, rows = self.inputs.stores[place], self.inputs.rows[place]
        if array not in store.large_arrays():
            raise UserError(f"{store.location} lacks {array}. Extract it with --all-layers.")
        return torch.from_numpy(store.read(array, [rows[name] for name in names])).float()

    def _fitting(self, source: Source) -> int:
        """Return the place of the store whose features were made as `source`'s were."""
        wanted = source.spec.settings()
        for place, store in enumerate(self.inputs.stores):
            held = store.header.spec.settings()
            names = sorted((wanted.keys() | held.keys()) - INCIDENTAL)
            differing = [name for name in names if wanted.get(name) != held.get(name)]
            if not differing:
                return place
        raise UserError(
            f"The features in {store.location} were not made as the model's were: they differ in "
            f"{some(differing, 9)}. Give the videos themselves, or extract them with the model's "
            f"encoder ({source.encoder_path or source.spec.encoder}) and its settings."
        )
