"""The network that a training starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tbrnet.extract.models.base import TwoStream, seed_weights
from tbrnet.extract.models.stinp import Stinp
from tbrnet.extract.settings import DEFAULT_ENCODER, EncoderTraining, Reading, Variant
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights import catalog, loading
from tbrnet.extract.weights.pretrained import load_resnets
from tbrnet.extract.weights.saved import LoadedEncoder
from tbrnet.extract.weights.warm_start import fitted
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import OptionError

IMAGENET, NOTHING = "imagenet", "none"


@dataclass(frozen=True)
class Start:
    source: LoadedEncoder
    network: TwoStream
    origin: str  # imagenet, none, or the hash of the weights
    seed: int

    def set_weights(self, videos: Sequence[Video], readers: Readers) -> list[str]:
        """Do the costly part. Return the videos that a warm start was fitted on."""
        if self.origin == NOTHING:
            seed_weights(self.network, self.seed)
        elif self.origin == IMAGENET and isinstance(self.network, Stinp):
            load_resnets(self.network)
        elif self.origin == IMAGENET:
            return fitted(self.source, videos, self.network.sampling, readers).fitted_on
        return self.source.fitted_on


def start_from(
    name: str | None, variant: Variant, reading: Reading, training: EncoderTraining
) -> Start:
    init, is_paper = training.init, training.preset == "paper"
    if init is not None and init not in (IMAGENET, NOTHING):
        source = loading.load_encoder(init, variant)
        if name not in (None, source.name):
            raise OptionError(f"--init is a {source.name}, so leave out --encoder {name}.")
        origin = source.weights or IMAGENET
    else:
        name = name or ("tiny" if training.preset == "tiny" else DEFAULT_ENCODER)
        source = LoadedEncoder(
            network=catalog.untrained(name, variant, is_paper), name=name, weights=""
        )
        has_imagenet = name not in ("tiny", "random")
        if init == IMAGENET and not has_imagenet:
            raise OptionError(f"The encoder {name} has no ImageNet start.")
        from_nothing = not has_imagenet or (is_paper and name in catalog.WARM_STARTED)
        origin = str(init or (NOTHING if from_nothing else IMAGENET))
    network = source.network
    if not isinstance(network, TwoStream):
        raise OptionError(f"{source.name} is frozen, and can't be trained. It can be a --teacher.")
    network.sampling = loading.sampling_for(network, reading.for_preset(training.preset))
    return Start(replace(source, folder=None), network, origin, training.seed)


def check_starts(folder: Path, training: EncoderTraining) -> None:
    for given in filter(None, (training.init, training.teacher)):
        loading.refuse_ambiguous(given)
        if Path(given).resolve() == folder.resolve():
            raise OptionError(f"{folder} is what this training starts from. Give it a new folder.")
