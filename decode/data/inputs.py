"""What a decoder reads: chosen layers of one or several stores, joined, a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tbrnet.decode.settings import DecoderTraining
from tbrnet.features.dataset.matching import namesakes
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.folds import Indices
from tbrnet.features.protocol.repeats import Appearance
from tbrnet.features.runtime.errors import OptionError, UserError, some
from tbrnet.features.store.header import Part
from tbrnet.features.store.segments import pooling
from tbrnet.features.store.store import Store

BLOCK_VALUES = 6_000_000
HELD_VALUES = 150_000_000  # an array no larger than this is read from the store once


@dataclass(frozen=True)
class Selection:
    """Layers, each with the number of its store from 0, and the segments to pool them into."""

    parts: tuple[tuple[int, Part], ...]
    segments: int

    @classmethod
    def of(cls, stores: Sequence[Store], settings: DecoderTraining) -> Self:
        numbers = {str(number + 1): number for number in range(len(stores))}
        named = settings.stores.split("+") if settings.stores else list(numbers)
        if not set(named) <= numbers.keys():
            raise OptionError(f"--stores is {settings.stores}; join {some(numbers, 9)} with +.")
        headers = {numbers[name]: stores[numbers[name]].header for name in named}
        parts = [(n, p) for n, header in headers.items() for p in header.parts(settings.layers)]
        fewest = min(header.segments for header in headers.values())
        return cls(tuple(parts), settings.pool_segments or fewest)

    def to_json(self) -> dict[str, Any]:
        parts = [[n, p.name, p.array, p.start, p.width] for n, p in self.parts]
        return {"parts": parts, "segments": self.segments}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(tuple((n, Part(*part)) for n, *part in content["parts"]), content["segments"])

    @property
    def widths(self) -> list[int]:
        return [part.width for _, part in self.parts]

    def join(self, array: Callable[[int, str], Tensor]) -> Tensor:
        """Return (..., segment, width) in float32, given a store's arrays by number and name."""
        pieces = []
        for number, part in self.parts:
            x = array(number, part.array)[..., part.start : part.start + part.width].float()
            if x.shape[-2] != self.segments:
                x = torch.from_numpy(pooling(x.shape[-2], self.segments)) @ x
            pieces.append(x)
        return torch.cat(pieces, dim=-1)


class Inputs:
    """Several stores over the same videos."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores = stores
        self.videos = stores[0].for_training()
        self.knows_files = stores[0].knows_files
        self.rows = [store.rows() for store in stores[:1]]
        self.rows += [self._align(store) for store in stores[1:]]
        self.held: dict[tuple[int, str], NDArray[Any]] = {}

    def _align(self, store: Store) -> dict[str, int]:
        """Find each video in a further store. One that failed there has failed for all."""
        first, rows = self.stores[0], store.rows()
        theirs = {video.name: video for video in store.for_training()}
        pairs = namesakes((video.name for video in self.videos), theirs, store.location)
        found = {}
        for index, video in enumerate(self.videos):
            if video.name not in pairs:
                raise UserError(
                    f"{store.location} lacks {video.name}, which {first.location} has. "
                    "Extract both from the same videos."
                )
            twin = theirs[pairs[video.name]]
            if store.knows_files and not self.knows_files:  # the leak guard needs these hashes
                video = replace(video, content=twin.content, start=twin.start, end=twin.end)
            if store.knows_files and len({twin.content, video.content} - {""}) > 1:
                raise UserError(
                    f"{video.name} is another file in {store.location} than in {first.location}. "
                    "Extract both from the same videos."
                )
            video = _merged(video, twin)
            if twin.status == "failed":
                video = replace(video, status="failed", error=twin.error)
            self.videos[index], found[video.name] = video, rows[twin.name]
        if len(theirs) > len(found):
            raise UserError(
                f"{store.location} has {len(theirs):,} videos and {first.location} {len(found):,}. "
                "Extract both from the same videos."
            )
        self.knows_files |= store.knows_files
        return found

    def mirrored_views(self, selection: Selection) -> list[bool]:
        """For each augmented view that every chosen layer has, whether any has it mirrored."""
        by_layer = [
            self.stores[number].header.mirrored_views if part.array == "features" else []
            for number, part in selection.parts
        ]
        return [any(flags) for flags in zip(*by_layer, strict=False)]

    def views(self, selection: Selection, mirror: bool) -> list[int]:
        """Return the numbers of the views to train on."""
        return [n for n, flag in enumerate(self.mirrored_views(selection)) if mirror or not flag]

    def appearance(self, videos: Sequence[Video]) -> Appearance:
        """Describe videos by all their stored features, to look for repeats."""
        names, signatures = [video.name for video in videos], None
        blocks = self.blocks(Selection.of(self.stores, DecoderTraining()), names)
        for store, rows in zip(self.stores, self.rows, strict=True):
            if store.has_perceptual_signatures and signatures is None:
                signatures = store.salvage("look", [rows[name] for name in names])[0]
        return Appearance(torch.cat([x.mean(dim=1) for x in blocks]).numpy(), signatures)

    def blocks(
        self, selection: Selection, names: Sequence[str], views: Sequence[int] = ()
    ) -> Iterator[Tensor]:
        """Yield (video, segment, width), or with `views` (video, view, segment, width)."""
        headers = [self.stores[number].header for number, _ in selection.parts]
        values = sum(
            max(h.segments, selection.segments) * h.width * (h.views if views else 1)
            for h in headers
        )
        size = max(1, BLOCK_VALUES * len(headers) // values)
        for start in range(0, len(names), size):

            @cache
            def array(number: int, name: str, start: int = start) -> Tensor:
                rows = np.array([self.rows[number][video] for video in names[start : start + size]])
                if views:
                    return torch.from_numpy(self._read(number, "views", rows)[:, list(views)])
                return torch.from_numpy(self._read(number, name, rows))

            yield selection.join(array)
            array.cache_clear()

    def _read(self, number: int, name: str, rows: Indices) -> NDArray[Any]:
        store = self.stores[number]
        array = store.array(name)
        if array.size > HELD_VALUES:
            return store.read(name, rows)
        if (number, name) not in self.held:
            held = np.zeros(array.shape, array.dtype)
            done = np.flatnonzero([v.present and v.status == "done" for v in store.videos])
            for block in store.blocks(name, done):
                held[block] = store.read(name, block)
            self.held[number, name] = held
        return np.asarray(self.held[number, name][rows])


def _merged(video: Video, twin: Video) -> Video:
    """Return what two stores know of one video, whichever of them is named first."""
    known: dict[str, Any] = {}
    for name in ("label", "group", "subfolder", "part"):
        ours, theirs = getattr(video, name), getattr(twin, name)
        if ours and theirs and ours != theirs:
            raise UserError(
                f"{video.name}'s {name} is {ours!r} in one store and {theirs!r} in another. "
                "Run `extract` on both with the same list, which encodes nothing again."
            )
        known[name] = ours or theirs
    return replace(video, signature=video.signature or twin.signature, **known)
