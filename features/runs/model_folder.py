"""What a bundled model's folder says of itself: a run, cut down to what predicts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tbrnet.features.dataset.identity import file_hash
from tbrnet.features.runs.run import Manifest, Run
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import digest, read_manifest, write_manifest

MODEL_MANIFEST = "model.json"


@dataclass(frozen=True)
class ModelManifest:
    run: Manifest
    files: dict[str, str]  # each file's hash, by its path in the folder

    def write(self, folder: Path) -> None:
        content = {"run": self.run.to_json(), "files": self.files}
        write_manifest(folder, "model", content | {"checksum": digest(content)})

    @classmethod
    def read(cls, folder: Path) -> Self:
        content = read_manifest(folder, "model")
        if content.pop("checksum", None) != digest(content):
            raise UserError(f"{folder / MODEL_MANIFEST} is damaged. Restore it from a copy.")
        return cls(Manifest.from_json(content["run"], folder / MODEL_MANIFEST), content["files"])

    def damaged(self, folder: Path) -> list[str]:
        return [
            name
            for name, expected in self.files.items()
            if not (folder / name).is_file() or file_hash(folder / name) != expected
        ]


def open_model(model: str | Path | Run) -> Run:
    """Open a run or a bundled model. Both predict alike."""
    if isinstance(model, Run):
        return model
    folder = Path(model)
    if (folder / MODEL_MANIFEST).exists():
        return Run(folder, ModelManifest.read(folder).run)
    return Run(folder)
