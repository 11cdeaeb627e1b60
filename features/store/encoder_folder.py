"""What an encoder's folder says of itself. A store keeps its warm start in such a folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from tbrnet.features.dataset.identity import stream_hash
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import read_manifest, write_manifest
from tbrnet.features.store.location import StoreLocation
from tbrnet.features.store.spec import Sampling

ENCODER_FOLDER = "encoder"  # inside a store
MANIFEST, WEIGHTS = "encoder.json", "weights.safetensors"


@dataclass(frozen=True, kw_only=True)
class EncoderManifest:
    name: str
    architecture: str
    config: dict[str, Any]  # the fields of that architecture's config
    sampling: Sampling
    weights: str  # the hash of their values
    file_hash: str  # and of their file
    provenance: list[TrainingProvenance]
    fitted_on: list[str]  # the videos of its warm start
    training: dict[str, Any] | None  # how it was trained, for people to read

    @property
    def training_key(self) -> str | None:
        """The hash of the data and the recipe that trained it."""
        return self.training["key"] if self.training else None

    def write(self, folder: Path) -> None:
        content = asdict(self) | {"sampling": self.sampling.to_json()}
        content["exposures"] = content.pop("provenance")
        write_manifest(folder, "encoder", content)

    @classmethod
    def read(cls, folder: Path) -> Self:
        if (folder / "run.json").exists() and not (folder / MANIFEST).exists():
            raise UserError(
                f"{folder} has no finished encoder. If train-encoder began it, repeat that."
            )
        content = read_manifest(folder, "encoder")
        try:
            content["provenance"] = [TrainingProvenance(**x) for x in content.pop("exposures")]
            content["sampling"] = Sampling.from_json(content["sampling"])
            return cls(**content)
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / MANIFEST} is damaged ({error}).") from error


def has_whole_weights(folder: str) -> bool:
    """Whether the weights' file in `folder`, which may lie on S3, is the one that was saved."""
    location = StoreLocation(folder)
    try:
        expected = json.loads(location.files.cat_file(location / MANIFEST))["file_hash"]
        with location.files.open(location / WEIGHTS, "rb") as file:
            return bool(stream_hash(file) == expected)
    except FileNotFoundError, ValueError, KeyError:
        return False
