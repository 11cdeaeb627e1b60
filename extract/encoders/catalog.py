"""Encoders by name. To add one, write its file and give it a line in `BUILDERS`."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from tbrnet.extract.encoders.base import Encoder, seed_weights
from tbrnet.extract.encoders.res_c3d import ResC3D, ResC3DConfig, tiny_config
from tbrnet.extract.settings import ENCODERS, Variant
from tbrnet.features.errors import OptionError
from tbrnet.features.options import flag

#: These come back from `build` unset: their weights are fitted on the user's videos.
WARM_STARTED = ("res-c3d", "c3d")


def varied(config: Any, variant: Variant, name: str) -> Any:
    """Apply `variant` to an encoder's config, which must have every field that is given."""
    for setting in variant.given().keys() - {field.name for field in fields(config)}:
        raise OptionError(f"{flag(setting)} does not apply to the encoder {name}.")
    return replace(config, **variant.given())


def _res_c3d(name: str, variant: Variant) -> Encoder:
    config = tiny_config() if name == "tiny" else ResC3DConfig(shortcuts=name != "c3d")
    encoder = ResC3D(varied(config, variant, name))
    if name not in WARM_STARTED:
        seed_weights(encoder, 0)
    return encoder


BUILDERS: dict[str, Callable[[str, Variant], Encoder]] = {
    "res-c3d": _res_c3d,
    "c3d": _res_c3d,
    "tiny": _res_c3d,
    "random": _res_c3d,
}


def _family(name: str) -> str:
    return "".join(name.partition(":")[:2])


def is_name(name: object) -> bool:
    return isinstance(name, str) and _family(name) in BUILDERS


def build(name: str, variant: Variant) -> Encoder:
    if not is_name(name):
        raise OptionError(f"{name} is neither an encoder's folder nor one of {ENCODERS}.")
    return BUILDERS[_family(name)](name, variant).eval()


def variant_of(encoder: Encoder) -> dict[str, Any]:
    """Return the `Variant` settings that `encoder` has, with their values."""
    config = getattr(encoder, "config", None)
    return {f.name: getattr(config, f.name) for f in fields(Variant) if hasattr(config, f.name)}
