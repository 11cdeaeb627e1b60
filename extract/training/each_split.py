"""The paper's whole protocol: an encoder and a store for each split."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from tbrnet.extract.extraction import fill_store
from tbrnet.extract.settings import EncoderTraining
from tbrnet.extract.store_encoder import Request
from tbrnet.extract.survey import surveyed_plan
from tbrnet.extract.training.checkpoint import recall
from tbrnet.extract.training.data import cache_folder
from tbrnet.extract.training.distributed import DistributedContext
from tbrnet.extract.training.job import train_encoder
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.protocol.planning import Planner
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runtime.errors import OptionError
from tbrnet.features.runtime.progress import log
from tbrnet.features.store.encoder_folder import MANIFEST, EncoderManifest
from tbrnet.features.store.writer import Writer


def encoder_for_each_split(
    videos: str | Path,
    out: Path,
    request: Request,
    training: EncoderTraining,
    protocol: Protocol,
    context: DistributedContext,
    overwrite: bool,
) -> list[tuple[Path, Protocol]]:
    """Return each split's store, with the protocol that picks that split.

    All processes train, and the main one alone extracts.
    """
    encoder = request.encoder
    if not (encoder is None or isinstance(encoder, str)):
        raise OptionError("With --train-encoder, --encoder is a name. Give a folder as --init.")
    listed, stores = list_videos(videos), []

    def split_numbers() -> list[int]:
        past = []
        for start in (training.init, training.teacher):
            if start and Path(start, MANIFEST).exists():
                past += EncoderManifest.read(Path(start)).provenance
        first = out / f"split-{protocol.split or 1}" / "encoder"
        with Readers.feeding(context.device, request.hardware.workers) as readers:
            known = recall(first, listed, request.reading, readers, retry=overwrite)
            planner = Planner(known, protocol, past)
            plan = surveyed_plan(planner, request.reading, readers, cache_folder(training.cache))
        return [split.number for split in plan.splits]

    def extract(folder: Path, store: Path) -> None:
        with Writer.open(store) as writer:
            weights = EncoderManifest.read(folder).weights
            if overwrite and writer.is_begun and writer.header.spec.weights != weights:
                writer.clear()
        own = Request(encoder=folder, extraction=request.extraction, hardware=request.hardware)
        fill_store(listed, store, own)

    for number in context.broadcast(split_numbers):
        if context.is_main:
            log.info(f"Split {number}: training its encoder.")
        own = protocol if protocol.final else replace(protocol, split=number)
        folder, store = (out / f"split-{number}" / name for name in ("encoder", "features.zarr"))
        train_encoder(
            videos,
            folder,
            encoder=encoder,
            variant=request.variant,
            reading=request.reading,
            training=training,
            protocol=own,
            hardware=request.hardware,
            overwrite=overwrite,
        )
        context.broadcast(partial(extract, folder, store))
        stores.append((store, own))
    return stores
