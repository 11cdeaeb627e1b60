"""The paper's whole protocol: an encoder and a store for each split."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from tbrnet.extract import sourcing
from tbrnet.extract.encoders.saved import exposures_of
from tbrnet.extract.job import fill_store
from tbrnet.extract.settings import EncoderTraining, Extraction, Hardware, Reading, Variant
from tbrnet.extract.sourcing import Choice
from tbrnet.extract.survey import cheap_appearance
from tbrnet.extract.training.cache import cache_folder
from tbrnet.extract.training.folder import recall
from tbrnet.extract.training.job import train_encoder
from tbrnet.extract.training.team import Team
from tbrnet.extract.video.readers import Readers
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
    team: Team,
    encoder: Choice | None,
    variant: Variant,
    reading: Reading,
    extraction: Extraction,
    hardware: Hardware,
) -> list[tuple[Path, Protocol]]:
    """Return each split's store, with the protocol that picks that split.

    All of `team` trains, and its leader alone extracts.
    """
    if not (encoder is None or isinstance(encoder, str)):
        raise OptionError("With --train-encoder, --encoder is a name. Give a folder as --init.")
    listed, stores = list_videos(videos), []

    def split_numbers() -> list[int]:
        starts = [Path(given) for given in (training.init, training.teacher) if given]
        past = [
            e for path in starts if (path / "encoder.json").exists() for e in exposures_of(path)
        ]
        first = out / f"split-{protocol.split or 1}" / "encoder"
        with Readers.feeding(team.device, hardware.workers) as readers:
            cache = cache_folder(training.cache)
            survey = partial(cheap_appearance, reading=reading, readers=readers, cache=cache)
            known = recall(first, listed, reading, readers, retry=overwrite)
            return [split.number for split in make_plan(known, protocol, past, survey).splits]

    def extract(folder: Path, store: Path) -> None:
        with Writer.open(store) as writer:
            weights = sourcing.describe(folder)["weights"]
            if overwrite and writer.is_begun and writer.header.recipe.get("weights") != weights:
                writer.clear()
        fill_store(listed, store, folder, extraction=extraction, hardware=hardware)

    for number in team.share(split_numbers):
        if team.leads:
            log.info(f"Split {number}: training its encoder.")
        own = protocol if protocol.final else replace(protocol, split=number)
        folder, store = (out / f"split-{number}" / name for name in ("encoder", "features.zarr"))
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
        team.share(partial(extract, folder, store))
        stores.append((store, own))
    return stores
