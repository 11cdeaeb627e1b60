"""Getting the encoder that the user named, or the one that made a store."""

import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tbrnet.extract.models.base import Encoder
from tbrnet.extract.settings import Reading, Variant
from tbrnet.extract.weights import catalog, custom, hub, saved
from tbrnet.extract.weights.saved import LoadedEncoder
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.store.encoder_folder import ENCODER_FOLDER, MANIFEST, WEIGHTS, EncoderManifest
from tbrnet.features.store.generations import generations
from tbrnet.features.store.location import StoreLocation
from tbrnet.features.store.spec import FeatureSpec, Sampling

#: A name, an encoder's folder, or the user's own network.
Choice = str | Path | Encoder


def describe(choice: Choice) -> dict[str, Any]:
    """Return what is known of an encoder without building it, by the names of `FeatureSpec`."""
    if isinstance(choice, Encoder):
        return {"encoder": custom.name_of(choice), "weights": custom.weights_of(choice)}
    if catalog.is_name(choice):
        return {"encoder": catalog.local_model(choice) or choice}
    if not Path(choice).is_dir():
        raise catalog.unknown_encoder(choice)
    manifest = EncoderManifest.read(Path(choice))
    return {"encoder": manifest.name, "weights": manifest.weights}


def refuse_ambiguous(choice: object) -> None:
    if catalog.is_name(choice) and Path(str(choice), "encoder.json").exists():
        raise OptionError(
            f"{choice} is both a built-in encoder and a folder here. Write ./{choice} for the "
            "folder, or rename it."
        )


def sampling_for(network: Encoder, reading: Reading) -> Sampling:
    """Apply the user's settings. A flow that the encoder does not read is not computed."""
    sampling = replace(replace(network.sampling, stride=None), **reading.given())
    return sampling if network.sampling.flow else replace(sampling, flow=None)


def load_encoder(
    choice: Choice, variant: Variant, revisions: Mapping[str, str] | None = None
) -> LoadedEncoder:
    """Build or load an encoder. A warm start comes back with no weights hash: see `fitted`.

    `revisions` are given for a store that has begun: the hub's commits that it recorded.
    """
    if isinstance(choice, Encoder) or catalog.is_name(choice):
        with hub.pinning(revisions) as commits:
            network = choice if isinstance(choice, Encoder) else catalog.build(str(choice), variant)
        described = describe(choice)
        name, weights = described["encoder"], described.get("weights")
        encoder = LoadedEncoder(
            network=network,
            name=name,
            weights="" if name in catalog.WARM_STARTED else weights or network.weights_hash(),
            provenance=[
                TrainingProvenance(source=name, data_set=public) for public in network.trained_on
            ],
            revisions=commits,
        )
    else:
        describe(choice)
        encoder = saved.load(Path(choice))
    has = catalog.variant_of(encoder.network)
    for setting, value in variant.given().items():
        if has.get(setting) != value:
            raise OptionError(
                f"The encoder has {setting} {has.get(setting)}; leave the option out."
            )
    return encoder


def has_weights_of(spec: FeatureSpec, encoder: LoadedEncoder) -> bool:
    if encoder.weights == spec.weights:
        return True
    if not (spec.weights and encoder.weights):
        return False
    if encoder.name.startswith(custom.PREFIX):
        return spec.weights in custom.format_1_weights(encoder.network)
    return spec.weights in encoder.network.named_hashes()


def reopen(spec: FeatureSpec, folder: str | None, choice: Choice | None = None) -> LoadedEncoder:
    """Return the encoder of `spec`: `choice` if given, else the one in `folder` or by name."""
    name = spec.encoder
    if choice is None or (choice == name and folder):
        folder = folder and _generation_with(spec.weights, folder)
        choice = folder or name
    if isinstance(choice, str) and choice.startswith("s3://"):
        location = StoreLocation(choice)
        with tempfile.TemporaryDirectory() as local:
            for file in (WEIGHTS, MANIFEST):
                location.files.get_file(location / file, f"{local}/{file}")
            return replace(reopen(spec, None, Path(local)), folder=choice)
    if choice == name and name.startswith(custom.PREFIX):
        raise UserError(f"The features come from {name}. Pass that encoder through the Python API.")
    if choice == folder and not Path(str(folder)).is_dir():
        raise UserError(f"The encoder is no longer at {folder}. Give its folder with --encoder.")
    is_same_name = isinstance(choice, str) and choice.partition(":")[0] == name.partition(":")[0]
    variant = Variant(**spec.variant) if is_same_name else Variant()
    try:
        encoder = load_encoder(choice, variant, spec.revisions)
    except UserError:
        if not spec.revisions:
            raise
        # A mirror or a cache may have only another commit.
        encoder = load_encoder(choice, variant, {})
    if not has_weights_of(spec, encoder):
        raise UserError(
            f"The encoder {encoder.folder or encoder.name} is not the one that made the features: "
            f"its weights are {encoder.weights or 'not fitted'}, and theirs {spec.weights}."
        )
    return encoder


def _generation_with(weights: str | None, folder: str) -> str:
    """Follow a store's warm start to where a refit has put it."""
    home, name = folder.rpartition("/")[::2] if "://" in folder else os.path.split(folder)
    if name != ENCODER_FOLDER:
        return folder
    store = StoreLocation(home or ".")
    for candidate in (folder, *(f"{kept}/{name}" for kept in generations(store)[::-1])):
        with suppress(FileNotFoundError, ValueError):
            if json.loads(store.files.cat_file(f"{candidate}/encoder.json"))["weights"] == weights:
                return candidate
    return folder
