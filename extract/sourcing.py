"""Getting the encoder that the user named, or the one that made a store."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from tbrnet.extract import custom
from tbrnet.extract.encoders import catalog, hub, saved
from tbrnet.extract.encoders.base import Encoder
from tbrnet.extract.encoders.hub import weights_file
from tbrnet.extract.encoders.res_c3d import ResC3D
from tbrnet.extract.encoders.saved import Sourced
from tbrnet.extract.encoders.warm_start import VGG, warm_start
from tbrnet.extract.inference import Inference, as_input
from tbrnet.extract.samples import sample_frames
from tbrnet.extract.settings import ENCODERS, Reading, Variant
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.dataset.leaks import Exposure
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import OptionError, UserError
from tbrnet.features.store.generations import generations
from tbrnet.features.store.header import has_mirrors
from tbrnet.features.store.place import Place
from tbrnet.features.store.store import Store
from tbrnet.features.store.writer import ENCODER_FOLDER

#: A name, an encoder's folder, or the user's own network.
Choice = str | Path | Encoder


def describe(choice: Choice) -> dict[str, Any]:
    """Return what is known of an encoder's recipe without building it."""
    if isinstance(choice, Encoder):
        return {"encoder": custom.name_of(choice), "weights": custom.weights_of(choice)}
    if catalog.is_name(choice):
        return {"encoder": catalog.local_model(choice) or choice}
    if not Path(choice).is_dir():
        raise OptionError(f"{choice} is neither an encoder's folder nor one of {ENCODERS}.")
    manifest = saved.manifest_of(Path(choice))
    return {"encoder": manifest["name"], "weights": manifest["weights"]}


def refuse_ambiguous(choice: object) -> None:
    if catalog.is_name(choice) and Path(str(choice), "encoder.json").exists():
        raise OptionError(
            f"{choice} is both a built-in encoder and a folder here. Write ./{choice} for the "
            "folder, or rename it."
        )


def sampling_for(network: Encoder, reading: Reading) -> Sampling:
    """Apply the user's settings. A flow that the encoder does not read is not computed."""
    given: dict[str, Any] = reading.given() | ({} if network.sampling.flow else {"flow": None})
    return replace(network.sampling, **given)


def obtain(choice: Choice, variant: Variant, revisions: Mapping[str, str] | None = None) -> Sourced:
    """Build or load an encoder. A warm start comes back with no weights hash: `fit` it.

    `revisions` are given for a store that has begun: the hub's commits that it recorded.
    """
    if isinstance(choice, Encoder) or catalog.is_name(choice):
        with hub.pinning(revisions) as commits:
            network = choice if isinstance(choice, Encoder) else catalog.build(str(choice), variant)
        name, weights = (described := describe(choice))["encoder"], described.get("weights")
        encoder = Sourced(
            network=network,
            name=name,
            weights="" if name in catalog.WARM_STARTED else weights or network.weights_hash(),
            exposures=[Exposure(source=name, data_set=public) for public in network.trained_on],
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


def fit(encoder: Sourced, videos: Sequence[Video], reading: Reading, readers: Readers) -> Sourced:
    """Warm-start `encoder` from ImageNet on frames of `videos`. It reads no label."""
    network = encoder.network
    assert isinstance(network, ResC3D)
    vgg_file = weights_file(VGG)
    samples = sample_frames(videos, sampling_for(network, reading), readers)
    warm_start(network, *as_input(samples.rgb, samples.flow), vgg_file)
    return replace(encoder, weights=network.weights_hash(), fitted_on=samples.contents)


def keep_with(store: Store, encoder: Sourced) -> None:
    """Save `encoder` inside the store, in a folder that Zarr's readers see as an empty group."""
    with staged(store, encoder):
        pass


@contextmanager
def staged(store: Store, encoder: Sourced) -> Iterator[None]:
    """Write `encoder` aside, and make it the store's once the block has ended well."""
    store.group.require_group(ENCODER_FOLDER)
    place = store.place
    aside = Path(place / f"{ENCODER_FOLDER}/.next") if place.is_local else Path(tempfile.mkdtemp())
    try:
        saved.save(encoder, aside)
        yield
        for name in saved.FILES:
            target = place / f"{ENCODER_FOLDER}/{name}"
            if place.is_local:
                (aside / name).replace(target)
            else:
                place.files.put_file(str(aside / name), target)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def settings_in(recipe: dict[str, Any], kind: type) -> dict[str, Any]:
    return {field.name: recipe[field.name] for field in fields(kind) if field.name in recipe}


def inference_for(recipe: dict[str, Any], network: Encoder, device: torch.device) -> Inference:
    """Return the fast path that makes the features of `recipe`."""
    names = ("precision", "views", "all_layers", "calibration")
    sampling = Sampling.from_json(recipe)
    settings = {name: recipe[name] for name in names if name in recipe}
    return Inference(network, sampling, device, mirror=has_mirrors(recipe), **settings)


def has_weights_of(recipe: dict[str, Any], encoder: Sourced) -> bool:
    if encoder.weights == recipe["weights"]:
        return True
    if encoder.name.startswith(custom.PREFIX):
        return recipe["weights"] in custom.format_1_weights(encoder.network)
    return bool(encoder.weights) and recipe["weights"] in encoder.network.named_hashes()


def reopen(recipe: dict[str, Any], folder: str | None, choice: Choice | None = None) -> Sourced:
    """Return the encoder of `recipe`: `choice` if given, else the one in `folder` or by name."""
    name = recipe["encoder"]
    if choice is None or (choice == name and folder):
        folder = folder and _generation_with(recipe["weights"], folder)
        choice = folder or name
    if isinstance(choice, str) and choice.startswith("s3://"):
        place = Place(choice)
        with tempfile.TemporaryDirectory() as local:
            for file in saved.FILES:
                place.files.get_file(place / file, f"{local}/{file}")
            return replace(reopen(recipe, None, Path(local)), folder=choice)
    if choice == name and name.startswith(custom.PREFIX):
        raise UserError(f"The features come from {name}. Pass that encoder through the Python API.")
    if choice == folder and not Path(str(folder)).is_dir():
        raise UserError(f"The encoder is no longer at {folder}. Give its folder with --encoder.")
    is_same_name = isinstance(choice, str) and choice.partition(":")[0] == name.partition(":")[0]
    variant = Variant(**settings_in(recipe, Variant) if is_same_name else {})
    try:
        encoder = obtain(choice, variant, recipe.get("revisions", {}))
    except UserError:
        if not recipe.get("revisions"):
            raise
        encoder = obtain(choice, variant, {})  # a mirror or a cache may have only another commit
    if not has_weights_of(recipe, encoder):
        raise UserError(
            f"The encoder {encoder.folder or encoder.name} is not the one that made the features: "
            f"its weights are {encoder.weights or 'not fitted'}, and theirs {recipe['weights']}."
        )
    return encoder


def _generation_with(weights: str, folder: str) -> str:
    """Follow a store's warm start to where a refit has put it."""
    home, name = folder.rpartition("/")[::2] if "://" in folder else os.path.split(folder)
    if name != ENCODER_FOLDER:
        return folder
    store = Place(home or ".")
    for candidate in (folder, *(f"{kept}/{name}" for kept in generations(store)[::-1])):
        with suppress(FileNotFoundError, ValueError):
            if json.loads(store.files.cat_file(f"{candidate}/encoder.json"))["weights"] == weights:
                return candidate
    return folder
