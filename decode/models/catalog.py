"""Decoders by name. To add one, write its file and give it a line in `NETWORKS`."""

from collections.abc import Callable, Mapping

from torch import nn

from tbrnet.decode.models.lstm import build_lstm
from tbrnet.decode.settings import DEFAULT_DECODER, TABLE_4, DecoderTraining
from tbrnet.features.runs.run import BASELINES
from tbrnet.features.runtime.errors import OptionError

#: A user's decoder: given the width and the number of classes, a module that turns
#: (video, segment, width) into (video, class) logits.
Factory = Callable[[int, int], nn.Module]

#: The decoders that are trained by gradient descent. Each gets the resolved settings too.
NETWORKS: dict[str, Callable[[DecoderTraining, int, int], nn.Module]] = {
    **dict.fromkeys(TABLE_4, build_lstm),
    f"{DEFAULT_DECODER}-unbounded": build_lstm,
}


def decoder_names() -> list[str]:
    return [*NETWORKS, *BASELINES]


def check_decoder(name: str, modules: Mapping[str, Factory]) -> None:
    if name not in (known := [*decoder_names(), *modules]):
        raise OptionError(f"--decoder is {name!r}; choose from {', '.join(known)}.")


def build(
    settings: DecoderTraining, width: int, classes: int, factory: Factory | None = None
) -> nn.Module:
    """Return an untrained network: the user's `factory`'s, or the one that `settings` name."""
    if factory is not None:
        return factory(width, classes)
    return NETWORKS[settings.decoder](settings, width, classes)
