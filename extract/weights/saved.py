"""An encoder's folder: `encoder.json`, and weights as safetensors, which can't run code."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tbrnet.extract.models.base import Encoder, TwoStream
from tbrnet.extract.models.frozen import Frozen
from tbrnet.extract.weights.catalog import ARCHITECTURES
from tbrnet.extract.weights.pretrained import rebuild
from tbrnet.features.dataset.identity import file_hash
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import replacing
from tbrnet.features.store.encoder_folder import ENCODER_FOLDER, MANIFEST, WEIGHTS, EncoderManifest
from tbrnet.features.store.store import Store


@dataclass(frozen=True, kw_only=True)
class LoadedEncoder:
    """An encoder with its past."""

    network: Encoder
    name: str
    weights: str  # their hash
    folder: str | None = None
    provenance: list[TrainingProvenance] = field(default_factory=list)
    fitted_on: list[str] = field(default_factory=list)
    revisions: dict[str, str] = field(default_factory=dict)  # the hub's commits, by repository


def save(encoder: LoadedEncoder, folder: Path, training: dict[str, Any] | None = None) -> None:
    network = encoder.network
    assert isinstance(network, TwoStream | Frozen)
    if isinstance(network, TwoStream):
        weights, config = network.state_dict(), asdict(network.config)
    else:
        weights = network.backbone_weights()
        config = {"blueprint": network.blueprint, "fingerprinted": network.fingerprinted}
    with replacing(folder / WEIGHTS) as partial:
        save_tensors(weights, partial)
    EncoderManifest(
        name=encoder.name,
        architecture=network.architecture,
        config=config,
        sampling=network.sampling,
        weights=encoder.weights,
        file_hash=file_hash(folder / WEIGHTS),
        provenance=encoder.provenance,
        fitted_on=encoder.fitted_on,
        training=training,
    ).write(folder)


def save_tensors(
    tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    try:
        save_file(
            {name: t.detach().cpu().contiguous() for name, t in tensors.items()}, path, metadata
        )
    except SafetensorError as error:  # how it reports a full disk
        raise UserError(f"Can't write in {path.parent}: {error}") from None


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Read the file rather than map it: Windows can't replace a file that is mapped."""
    return load_file(path, backend="pread")


def load(folder: Path) -> LoadedEncoder:
    manifest = EncoderManifest.read(folder)
    damaged = UserError(f"The encoder {folder} is damaged: its weights are not those it saved.")
    try:
        network = _network(manifest, load_tensors(folder / WEIGHTS))
    except (SafetensorError, RuntimeError, FileNotFoundError, KeyError) as error:
        raise damaged from error
    if network.weights_hash() != manifest.weights:
        raise damaged
    network.sampling = manifest.sampling
    return LoadedEncoder(
        network=network.eval(),
        name=manifest.name,
        weights=manifest.weights,
        folder=str(folder),
        provenance=manifest.provenance,
        fitted_on=manifest.fitted_on,
    )


def _network(manifest: EncoderManifest, weights: dict[str, torch.Tensor]) -> Encoder:
    if manifest.architecture not in ARCHITECTURES:
        return rebuild(manifest, weights)
    network_type, config_type = ARCHITECTURES[manifest.architecture]
    config = {k: tuple(v) if isinstance(v, list) else v for k, v in manifest.config.items()}
    network: Encoder = network_type(config_type(**config))
    network.load_state_dict(weights, assign=True)
    return network


def keep_with(store: Store, encoder: LoadedEncoder) -> None:
    """Save `encoder` inside the store, in a folder that Zarr's readers see as an empty group."""
    with staged(store, encoder):
        pass


@contextmanager
def staged(store: Store, encoder: LoadedEncoder) -> Iterator[None]:
    """Write `encoder` aside, and make it the store's once the block has ended well."""
    store.group.require_group(ENCODER_FOLDER)
    location = store.location
    aside = (
        Path(location / f"{ENCODER_FOLDER}/.next")
        if location.is_local
        else Path(tempfile.mkdtemp())
    )
    try:
        save(encoder, aside)
        yield
        for name in (WEIGHTS, MANIFEST):
            target = location / f"{ENCODER_FOLDER}/{name}"
            if location.is_local:
                (aside / name).replace(target)
            else:
                location.files.put_file(str(aside / name), target)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
