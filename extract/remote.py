"""Extraction on a Dask cluster's workers. Each loads the encoder once, and writes nothing."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tbrnet.extract import sourcing
from tbrnet.extract.drift import library_versions
from tbrnet.extract.encoders.base import Encoder
from tbrnet.extract.inference import Inference
from tbrnet.extract.settings import Hardware
from tbrnet.extract.sourcing import Choice
from tbrnet.extract.video.readers import Readers
from tbrnet.features import cluster
from tbrnet.features.dataset.video import Video
from tbrnet.features.devices import pick_device, use_one_core
from tbrnet.features.errors import UserError, VideoError
from tbrnet.features.outputs import digest
from tbrnet.features.store.writer import Extracted


@dataclass(frozen=True)
class Order:
    """What a worker needs. The videos and the encoder's folder must have the same paths there."""

    recipe: dict[str, Any]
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
    key = digest([order.recipe, order.hardware.given(), order.versions, order.code])
    with _loading:
        if key not in _loaded:
            _loaded.clear()
            _refuse_other_versions(order.versions)
            device = pick_device(order.hardware.device)
            network = order.choice  # the caller has checked one that is sent whole
            if not isinstance(network, Encoder):
                network = sourcing.reopen(order.recipe, order.folder, network).network
            readers = Readers(order.hardware.workers or os.cpu_count() or 1, str(device))
            _loaded[key] = sourcing.inference_for(order.recipe, network, device), readers
        inference, readers = _loaded[key]
    return inference.encode([readers.read(item[1], inference.sampling)])[0]


def _refuse_other_versions(expected: dict[str, str]) -> None:
    for name, version in library_versions().items():
        if expected.get(name, version) != version:
            raise UserError(
                f"One worker has {name} {version} and another {expected[name]}, so their features "
                "may differ. Install the same versions on all of them."
            )
