"""Extraction on a Dask cluster's workers. Each loads the encoder once, and writes nothing."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tbrnet.extract import sourcing
from tbrnet.extract.encoders.base import Encoder
from tbrnet.extract.inference import Inference
from tbrnet.extract.settings import Hardware
from tbrnet.extract.sourcing import Choice
from tbrnet.extract.video.readers import Readers
from tbrnet.features import cluster
from tbrnet.features.dataset.video import Video
from tbrnet.features.devices import pick_device, use_one_core
from tbrnet.features.errors import VideoError
from tbrnet.features.outputs import digest
from tbrnet.features.store.writer import Extracted


@dataclass(frozen=True)
class Order:
    """What a worker needs. The videos and the encoder's folder must have the same paths there."""

    recipe: dict[str, Any]
    folder: str | None
    choice: Choice | None
    hardware: Hardware


_loading = threading.Lock()
_loaded: dict[str, tuple[Inference, Readers]] = {}


def extract_on(
    address: str, order: Order, videos: Sequence[tuple[int, Video]]
) -> Iterator[tuple[int, Extracted | VideoError]]:
    with cluster.connect(address) as client:
        for (row, _), result in cluster.spread(client, _extract, videos, order):
            yield row, result


def _extract(item: tuple[int, Video], order: Order) -> Extracted | VideoError:
    use_one_core()
    key = digest([order.recipe, order.hardware.given()])
    with _loading:
        if key not in _loaded:
            _loaded.clear()
            device = pick_device(order.hardware.device)
            network = order.choice  # the caller has checked one that is sent whole
            if not isinstance(network, Encoder):
                network = sourcing.reopen(order.recipe, order.folder, network).network
            readers = Readers(order.hardware.workers or os.cpu_count() or 1, str(device))
            _loaded[key] = sourcing.inference_for(order.recipe, network, device), readers
        inference, readers = _loaded[key]
    return inference.encode([readers.read(item[1], inference.sampling)])[0]
