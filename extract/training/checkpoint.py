"""What an encoder's folder remembers of its training, so that a repeated call resumes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tbrnet.extract.settings import EncoderTraining, Reading
from tbrnet.extract.survey import sign
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights.saved import load_tensors, save_tensors
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.video import Video
from tbrnet.features.runs.run import Manifest
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import replacing, write_text
from tbrnet.features.runtime.schedule import History
from tbrnet.features.store.encoder_folder import EncoderManifest, has_whole_weights
from tbrnet.features.store.spec import UNSTATED

FILE = "checkpoint.safetensors"
SECTIONS = ("weights", "best", "optimiser")

VIDEOS = "videos.json"
REMEMBERED = (
    *("name", "stamp", "content", "flow_content", "signature"),
    *("start", "end", "status", "error"),
)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The state of a training after an epoch, in one file that is replaced whole."""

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


def remember(folder: Path, videos: Sequence[Video]) -> None:
    records = [{name: getattr(video, name) for name in REMEMBERED} for video in videos]
    write_text(folder / VIDEOS, json.dumps(records))


def recall(
    folder: Path, listed: Sequence[Video], reading: Reading, readers: Readers, retry: bool
) -> list[Video]:
    """Identify and sign `listed`, reading only files that have changed.

    Those that failed are tried again with `retry`, or if no training rests on their absence.
    """
    known: list[Video] = []
    with suppress(FileNotFoundError, ValueError, TypeError):  # it only saves work
        known = [Video(**record) for record in json.loads((folder / VIDEOS).read_bytes())]
    is_begun = any((folder / name).exists() for name in ("encoder.json", FILE))
    causes = {v.identity: v.error for v in known if v.content and v.error}
    if retry or not is_begun:
        causes = {}
    videos = [
        replace(v, status="failed", error=causes[v.identity]) if v.identity in causes else v
        for v in identify(listed, known, with_flow=reading.flow == "precomputed")
    ]
    return sign(videos, reading, readers, known)


def as_begun(
    folder: Path, training: EncoderTraining, reading: Reading
) -> tuple[EncoderTraining, Reading]:
    """Fill in how the training in `folder` mirrored and framed, so that new defaults leave it."""
    if not (folder / "run.json").exists():
        return training, reading
    run = Manifest.read(folder)
    if run.splits[0].sources[0].spec.init is None:  # another kind of run
        return training, reading
    began = run.splits[0].sources[0].spec.settings()
    reading = Reading(**{name: began[name] for name in (*UNSTATED, "flow")} | reading.given())
    if training.mirror is None:
        training = replace(training, mirror=bool(run.rows[0].settings["flip"]))
    return training, reading


def trained_key(folder: Path) -> str | None:
    if not (folder / "encoder.json").exists():
        return None
    return str(EncoderManifest.read(folder).training_key)


def holds_whole(folder: Path, key: str) -> bool:
    """Whether `folder` has the finished and undamaged encoder of this training."""
    with suppress(UserError, FileNotFoundError):
        if trained_key(folder) == key:
            return has_whole_weights(str(folder))
    return False


def refuse_other_training(folder: Path, key: str) -> None:
    if {trained_key(folder), (facts_in(folder) or {}).get("key")} - {None, key}:
        raise UserError(
            f"{folder} holds an encoder that was trained, or begun, with other videos or settings "
            "(`tbrnet inspect` shows them). Give another folder, or --overwrite."
        )
