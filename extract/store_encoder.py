"""The encoder that fills a store, here or on a Dask cluster's workers.

Each worker loads the encoder once, and writes nothing.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from tbrnet.extract.inference.engine import Inference
from tbrnet.extract.models.base import Encoder
from tbrnet.extract.settings import Extraction, Hardware, Reading, Variant
from tbrnet.extract.versions import library_versions
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights import loading
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime import cluster
from tbrnet.features.runtime.devices import pick_device, use_one_core
from tbrnet.features.runtime.errors import UserError, VideoError
from tbrnet.features.runtime.files import digest
from tbrnet.features.store.encoder_folder import ENCODER_FOLDER
from tbrnet.features.store.spec import FeatureSpec
from tbrnet.features.store.writer import Extracted, Writer


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a caller asks of stage one. A setting that is None is left to the store."""

    encoder: Choice | None = None
    variant: Variant = field(default_factory=Variant)
    reading: Reading = field(default_factory=Reading)
    extraction: Extraction = field(default_factory=Extraction)
    hardware: Hardware = field(default_factory=Hardware)


@dataclass
class StoreEncoder:
    """Encodes videos as a store's header says. The network is loaded when it is first needed."""

    writer: Writer
    request: Request
    code: str | None  # of the user's own encoder
    readers: Readers
    inference: Inference | None = None
    is_checked: bool = False

    @cached_property
    def versions(self) -> dict[str, str]:
        scheduler = self.request.extraction.scheduler
        return versions_on(scheduler) if scheduler else library_versions()

    def one(self, video: Video) -> Extracted | VideoError:
        ((_, result),) = self.map([(0, video)])
        return result

    def map(
        self, videos: Sequence[tuple[int, Video]]
    ) -> Iterator[tuple[int, Extracted | VideoError]]:
        """Encode videos, each given with its row. On a cluster they end in any order."""
        if not (self.inference or self.is_checked):
            self._load()
        if scheduler := self.request.extraction.scheduler:
            folder = self._folder()
            order = Order(
                spec=self.writer.header.spec,
                folder=folder,
                choice=None if folder else self.request.encoder,
                hardware=self.request.hardware,
                versions=self.versions,
                code=self.code,
            )
            return extract_on(scheduler, order, videos)
        assert self.inference
        clips = self.readers.map([video for _, video in videos], self.inference.sampling)
        return zip([row for row, _ in videos], self.inference.map(clips), strict=True)

    def _folder(self) -> str | None:
        path = self.writer.header.encoder_path
        return path and self.writer.location.follow(path)

    def _load(self) -> None:
        writer, header = self.writer, self.writer.header
        source = loading.reopen(header.spec, self._folder(), self.request.encoder)
        if source.folder and header.encoder_path not in (None, ENCODER_FOLDER):  # it may have moved
            path = writer.location.refer_to(source.folder)
            writer.set_header(replace(header, encoder_path=path))
        if not self.request.extraction.scheduler:
            device = torch.device(self.readers.device)
            self.inference = Inference.for_spec(header.spec, source.network, device)
        self.is_checked = True


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a worker needs. The videos and the encoder's folder must have the same paths there."""

    spec: FeatureSpec
    folder: str | None
    choice: Choice | None
    hardware: Hardware
    versions: dict[str, str]  # of the libraries that the store has been checked against
    code: str | None = None  # of the user's own encoder


_loading = threading.Lock()
_loaded: dict[str, tuple[Inference, Readers]] = {}


def versions_on(address: str) -> dict[str, str]:
    """Return the versions of a worker's libraries. They make the features, not the caller's."""
    with cluster.connect(address) as client:
        return dict(client.submit(library_versions, pure=False).result())


def extract_on(
    address: str, order: Order, videos: Sequence[tuple[int, Video]]
) -> Iterator[tuple[int, Extracted | VideoError]]:
    with cluster.connect(address) as client:
        for (row, _), result in cluster.spread(client, _extract, videos, order):
            yield row, result


def _extract(item: tuple[int, Video], order: Order) -> Extracted | VideoError:
    use_one_core()
    key = digest([order.spec.fingerprint, order.hardware.given(), order.versions, order.code])
    with _loading:
        if key not in _loaded:
            _loaded.clear()
            _refuse_other_versions(order.versions)
            device = pick_device(order.hardware.device)
            network = order.choice  # the caller has checked one that is sent whole
            if not isinstance(network, Encoder):
                network = loading.reopen(order.spec, order.folder, network).network
            readers = Readers(order.hardware.workers or os.cpu_count() or 1, str(device))
            _loaded[key] = Inference.for_spec(order.spec, network, device), readers
        inference, readers = _loaded[key]
    return inference.encode([readers.read(item[1], inference.sampling)])[0]


def _refuse_other_versions(expected: dict[str, str]) -> None:
    for name, version in library_versions().items():
        if expected.get(name, version) != version:
            raise UserError(
                f"One worker has {name} {version} and another {expected[name]}, so their features "
                "may differ. Install the same versions on all of them."
            )
