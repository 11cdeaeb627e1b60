"""The recipe of a new store, and the refusal to grow a store by another one."""

from typing import Any

from tbrnet.extract import custom, sourcing
from tbrnet.extract.encoders.base import Encoder
from tbrnet.extract.encoders.catalog import is_name, local_model, variant_of
from tbrnet.extract.encoders.saved import Sourced
from tbrnet.extract.settings import Extraction, Reading, Variant
from tbrnet.extract.sourcing import Choice
from tbrnet.extract.video.sampling import UNSTATED
from tbrnet.features.errors import UserError
from tbrnet.features.store.header import has_mirrors, refuse_other_recipe
from tbrnet.features.store.writer import ENCODER_FOLDER, Writer

DEFAULTS = {"precision": "float32", "views": 0, "all_layers": False}
CODE = "encoder code"  # among a store's versions


def stored_settings(extraction: Extraction) -> dict[str, Any]:
    return {name: value for name, value in extraction.given().items() if name in DEFAULTS}


def new_recipe(
    source: Sourced, code: str | None, reading: Reading, extraction: Extraction
) -> dict[str, Any]:
    recipe: dict[str, Any] = {"encoder": source.name, "weights": source.weights}
    recipe |= DEFAULTS | stored_settings(extraction) | variant_of(source.network)
    recipe |= sourcing.sampling_for(source.network, reading).to_json()
    if recipe["views"]:
        recipe["mirror"] = bool(extraction.mirror)
    if source.revisions:
        recipe["revisions"] = source.revisions
    if code:
        recipe["code"] = code
    return recipe


def starts_anew(writer: Writer, encoder: Choice | None, code: str | None, overwrite: bool) -> bool:
    """Whether the user's own encoder has changed since it made the store, and may replace it."""
    recipe = writer.header.recipe
    if not (code and isinstance(encoder, Encoder)) or recipe["encoder"] != custom.name_of(encoder):
        return False
    known = [recipe.get("code"), *(versions.get(CODE) for versions in writer.versions)]
    if not sourcing.has_weights_of(recipe, sourcing.obtain(encoder, Variant())):
        what = "weights, sampling or code"
    elif custom.is_edited(code, known):
        what = "code or attributes"
    else:
        return False
    if not overwrite:
        raise UserError(
            f"{writer.place} holds features that were made otherwise: {type(encoder).__name__} has "
            f"other {what} now. Use a new store, or give overwrite=True to replace them."
        )
    return True


def refuse_other_settings(
    writer: Writer, wanted: dict[str, Any], encoder: Choice | None, mirror: bool | None
) -> None:
    recipe = writer.header.recipe
    if not writer.has_pictures:
        raise UserError(f"{writer.place} holds imported features. Extract into a new store.")
    if recipe.get("flow") is None:
        wanted.pop("flow", None)
    if recipe["views"] and mirror is not None:
        wanted["mirror"] = mirror
    if isinstance(encoder, Encoder):
        del wanted["weights"]  # `starts_anew` has compared them
    elif local_model(encoder):  # its folder may have moved: the weights decide
        wanted["encoder"] = recipe["encoder"]
        if not sourcing.has_weights_of(recipe, found := sourcing.obtain(str(encoder), Variant())):
            wanted["weights"] = found.weights
    elif is_name(encoder) and writer.header.encoder_path not in (None, ENCODER_FOLDER):
        wanted["weights"] = f"those of the plain {encoder}"
    refuse_other_recipe(UNSTATED | recipe | {"mirror": has_mirrors(recipe)}, wanted, writer.place)
