"""The paper's whole protocol: an encoder and a store for each split."""

from dataclasses import replace
from pathlib import Path

from tbrnet.extract import sourcing
from tbrnet.extract.encoders.saved import exposures_of
from tbrnet.extract.job import fill_store
from tbrnet.extract.settings import EncoderTraining, Extraction, Hardware, Reading, Variant
from tbrnet.extract.sourcing import Choice
from tbrnet.extract.training.folder import recall
from tbrnet.extract.training.job import train_encoder
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.plan import make_plan
from tbrnet.features.errors import OptionError
from tbrnet.features.progress import log
from tbrnet.features.settings import Protocol
from tbrnet.features.store.writer import Writer


def encoder_for_each_split(
    videos: str | Path,
    out: Path,
    training: EncoderTraining,
    protocol: Protocol,
    overwrite: bool,
    encoder: Choice | None,
    variant: Variant,
    reading: Reading,
    extraction: Extraction,
    hardware: Hardware,
) -> list[tuple[Path, Protocol]]:
    """Return each split's store, with the protocol that picks that split."""
    if not (encoder is None or isinstance(encoder, str)):
        raise OptionError("With --train-encoder, --encoder is a name. Give a folder as --init.")
    listed, stores = list_videos(videos), []
    starts = [Path(given) for given in (training.init, training.teacher) if given]
    past = [e for path in starts if (path / "encoder.json").exists() for e in exposures_of(path)]
    for split in make_plan(
        recall(out / f"split-{protocol.split or 1}" / "encoder", listed), protocol, past
    ).splits:
        log.info(f"Split {split.number}: training its encoder.")
        own = protocol if protocol.final else replace(protocol, split=split.number)
        home = out / f"split-{split.number}"
        folder, store = home / "encoder", home / "features.zarr"
        train_encoder(
            videos,
            folder,
            encoder=encoder,
            variant=variant,
            reading=reading,
            training=training,
            protocol=own,
            hardware=hardware,
            overwrite=overwrite,
        )
        with Writer.open(store) as writer:
            weights = sourcing.describe(folder)["weights"]
            if overwrite and writer.is_begun and writer.header.recipe.get("weights") != weights:
                writer.clear()
        fill_store(listed, store, folder, extraction=extraction, hardware=hardware)
        stores.append((store, own))
    return stores
