"""The state of a training after an epoch, in one file that is replaced whole."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tbrnet.extract.encoders.saved import load_tensors, save_tensors
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import replacing
from tbrnet.features.schedule import History

FILE = "checkpoint.safetensors"
SECTIONS = ("weights", "best", "optimiser")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    key: str  # of the data and the recipe
    weights: dict[str, Tensor]
    best: dict[str, Tensor] = field(default_factory=dict)  # of the tensors that training changes
    optimiser: dict[str, Tensor] = field(default_factory=dict)
    history: History = field(default_factory=History)
    fitted_on: list[str] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        tensors = {f"{s}/{name}": x for s in SECTIONS for name, x in getattr(self, s).items()}
        facts = {"key": self.key, "curves": self.history.curves, "fitted_on": self.fitted_on}
        with replacing(folder / FILE) as partial:
            save_tensors(tensors, partial, {"facts": json.dumps(facts)})


def facts_in(folder: Path) -> dict[str, Any] | None:
    if not (folder / FILE).exists():
        return None
    try:
        with safe_open(folder / FILE, "pt", backend="pread") as file:
            return dict(json.loads(file.metadata()["facts"]))
    except SafetensorError, ValueError, KeyError, TypeError:
        raise UserError(f"{folder / FILE} is damaged. Remove it to train from the start.") from None


def load(folder: Path, key: str) -> Checkpoint | None:
    facts = facts_in(folder)
    if facts is None or facts["key"] != key:
        return None
    sections: dict[str, Any] = {section: {} for section in SECTIONS}
    for name, tensor in load_tensors(folder / FILE).items():
        section, _, name = name.partition("/")
        sections[section][name] = tensor
    return Checkpoint(
        key=key, history=History(facts["curves"]), fitted_on=facts["fitted_on"], **sections
    )
