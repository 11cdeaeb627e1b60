"""An encoder's folder: `encoder.json`, and weights as safetensors, which can't run code."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tbrnet.extract.encoders.base import Encoder, TwoStream
from tbrnet.extract.encoders.catalog import ARCHITECTURES
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.dataset.identity import file_hash
from tbrnet.features.dataset.leaks import Exposure
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import read_manifest, replacing, write_manifest

WEIGHTS = "weights.safetensors"
FILES = (WEIGHTS, "encoder.json")  # in the order in which they are written


@dataclass(frozen=True, kw_only=True)
class Sourced:
    """An encoder with its past."""

    network: Encoder
    name: str
    weights: str  # their hash
    folder: str | None = None
    exposures: list[Exposure] = field(default_factory=list)
    fitted_on: list[str] = field(default_factory=list)
    revisions: dict[str, str] = field(default_factory=dict)  # the hub's commits, by repository


def save(encoder: Sourced, folder: Path, training: dict[str, Any] | None = None) -> None:
    network = encoder.network
    assert isinstance(network, TwoStream)
    with replacing(folder / WEIGHTS) as partial:
        save_tensors(network.state_dict(), partial)
    content = {
        "name": encoder.name,
        "architecture": network.architecture,
        "config": asdict(network.config),
        "sampling": network.sampling.to_json(),
        "weights": encoder.weights,
        "file_hash": file_hash(folder / WEIGHTS),
        "exposures": [asdict(exposure) for exposure in encoder.exposures],
        "fitted_on": encoder.fitted_on,
        "training": training,
    }
    write_manifest(folder, "encoder", content)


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


def manifest_of(folder: Path) -> dict[str, Any]:
    if (folder / "run.json").exists() and not (folder / "encoder.json").exists():
        raise UserError(
            f"{folder} has no finished encoder. If train-encoder began it, repeat that."
        )
    return read_manifest(folder, "encoder")


def exposures_of(folder: Path) -> list[Exposure]:
    return [Exposure(**exposure) for exposure in manifest_of(folder)["exposures"]]


def load(folder: Path) -> Sourced:
    manifest = manifest_of(folder)
    damaged = UserError(f"The encoder {folder} is damaged: its weights are not those it saved.")
    try:
        network_type, config_type = ARCHITECTURES[manifest["architecture"]]
        config = {k: tuple(v) if isinstance(v, list) else v for k, v in manifest["config"].items()}
        network: TwoStream = network_type(config_type(**config))
        network.load_state_dict(load_tensors(folder / WEIGHTS), assign=True)
    except (SafetensorError, RuntimeError, FileNotFoundError, KeyError) as error:
        raise damaged from error
    if network.weights_hash() != manifest["weights"]:
        raise damaged
    network.sampling = Sampling.from_json(manifest["sampling"])
    return Sourced(
        network=network.eval(),
        name=manifest["name"],
        weights=manifest["weights"],
        folder=str(folder),
        exposures=exposures_of(folder),
        fitted_on=manifest["fitted_on"],
    )
