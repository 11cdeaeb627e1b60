"""Encoders by name. To add one, write its file and give it a line in `BUILDERS`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tbrnet.extract.models.base import Encoder, TwoStream, seed_weights
from tbrnet.extract.models.frozen import ImageConfig
from tbrnet.extract.models.res_c3d import ResC3D, ResC3DConfig, tiny_config
from tbrnet.extract.models.stinp import Stinp, StinpConfig
from tbrnet.extract.settings import Variant
from tbrnet.extract.weights.pretrained import (
    load_dinov2,
    load_image_model,
    load_resnets,
    load_torchvision_model,
    load_video_model,
)
from tbrnet.features.runtime.errors import OptionError
from tbrnet.features.runtime.options import flag
from tbrnet.features.store.spec import VARIANT_NAMES

#: These come back from `build` unset: their weights are fitted on the user's videos.
WARM_STARTED = ("res-c3d", "c3d")
ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "res-c3d": (ResC3D, ResC3DConfig),
    "stinp": (Stinp, StinpConfig),
}
TRAINABLE: dict[str, tuple[Any, Any]] = {
    "res-c3d": (ResC3D, ResC3DConfig()),
    "c3d": (ResC3D, ResC3DConfig(shortcuts=False)),
    "tiny": (ResC3D, tiny_config()),
    "random": (ResC3D, ResC3DConfig()),
    "stinp-1": (Stinp, StinpConfig(version=1)),
    "stinp-2": (Stinp, StinpConfig(version=2)),
}
#: Beside `literal`, the setting that makes each network the one in its paper's text.
AS_WRITTEN = {ResC3D: "padded_shortcuts", Stinp: "time_norm"}


def varied(config: Any, variant: Variant, name: str) -> Any:
    """Apply `variant` to an encoder's config, which must have every field that is given."""
    _refuse_options(variant.given().keys() - vars(config).keys(), name)
    return replace(config, **variant.given())


def _refuse_options(settings: Iterable[str], name: str) -> None:
    if unknown := sorted(settings):
        raise OptionError(f"{flag(unknown[0])} does not apply to the encoder {name}.")


def untrained(name: str, variant: Variant, literal: bool = False) -> TwoStream:
    """Build a network that can be trained. Its weights are not set."""
    if name not in TRAINABLE:
        raise OptionError(
            f"Can't train {name}; choose from {', '.join(TRAINABLE)}, or give --init."
        )
    kind, config = TRAINABLE[name]
    as_written = dict.fromkeys(("literal", AS_WRITTEN[kind]), literal)
    network: TwoStream = kind(replace(varied(config, variant, name), **as_written))
    return network


def _two_stream(name: str, variant: Variant) -> Encoder:
    network = untrained(name, variant)
    if isinstance(network, Stinp):
        load_resnets(network)
    elif name not in WARM_STARTED:
        seed_weights(network, 0)
    return network


def _dinov2(name: str, variant: Variant) -> Encoder:
    return load_dinov2(varied(ImageConfig("both"), variant, name))


def _image_model(name: str, variant: Variant) -> Encoder:
    config = varied(ImageConfig("appearance"), variant, name)
    return load_image_model(name.removeprefix("timm:"), config)


def _video_model(name: str, variant: Variant) -> Encoder:
    _refuse_options(variant.given(), name)
    return load_video_model(name.removeprefix("hf:"))


def _torchvision_model(name: str, variant: Variant) -> Encoder:
    _refuse_options(variant.given(), name)
    return load_torchvision_model(name.removeprefix("torchvision:"))


#: Each gets the whole name and the options. A key that ends in a colon stands for a family.
BUILDERS: dict[str, Callable[[str, Variant], Encoder]] = {
    **dict.fromkeys(TRAINABLE, _two_stream),
    "dinov2": _dinov2,
    "timm:": _image_model,
    "hf:": _video_model,
    "torchvision:": _torchvision_model,
}


def _family(name: str) -> str:
    return "".join(name.partition(":")[:2])


def is_name(name: object) -> bool:
    return isinstance(name, str) and _family(name) in BUILDERS


def local_model(name: object) -> str | None:
    """Return `timm:FOLDER` or `hf:FOLDER` with its whole path, or None for any other choice."""
    family, colon, folder = str(name).partition(":")
    is_local = is_name(name) and family in ("timm", "hf") and folder and Path(folder).is_dir()
    return f"{family}{colon}{Path(folder).resolve()}" if is_local else None


def unknown_encoder(name: object) -> OptionError:
    names = ", ".join(f"{key}NAME" if key.endswith(":") else key for key in BUILDERS)
    return OptionError(f"{name} is neither an encoder's folder nor one of {names}.")


def build(name: str, variant: Variant) -> Encoder:
    if not is_name(name):
        raise unknown_encoder(name)
    with torch.random.fork_rng([]):  # a store knows an encoder by the hash of its weights
        torch.manual_seed(0)
        return BUILDERS[_family(name)](name, variant).eval()


def variant_of(encoder: Encoder) -> dict[str, Any]:
    """Return the `Variant` settings that `encoder` has, with their values."""
    config = getattr(encoder, "config", None)
    return {name: getattr(config, name) for name in VARIANT_NAMES if hasattr(config, name)}
