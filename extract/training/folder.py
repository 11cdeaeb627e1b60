"""What an encoder's folder remembers of its training, so that a repeated call repeats no work."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tbrnet.extract.encoders import saved
from tbrnet.extract.settings import EncoderTraining, Reading
from tbrnet.extract.survey import sign
from tbrnet.extract.training import checkpoint
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.sampling import UNSTATED
from tbrnet.features.dataset.identity import file_hash, identify
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import write_text
from tbrnet.features.runs.run import Manifest

VIDEOS = "videos.json"
REMEMBERED = (
    *("name", "stamp", "content", "flow_content", "signature"),
    *("start", "end", "status", "error"),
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
    is_begun = any((folder / name).exists() for name in ("encoder.json", checkpoint.FILE))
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
    if not (folder / "run.json").exists() or not (run := Manifest.read(folder)).is_encoder:
        return training, reading
    began = UNSTATED | run.splits[0].sources[0].recipe
    reading = Reading(**{name: began[name] for name in (*UNSTATED, "flow")} | reading.given())
    if training.mirror is None:
        training = replace(training, mirror=bool(run.rows[0].settings["flip"]))
    return training, reading


def trained_key(folder: Path) -> str | None:
    if not (folder / "encoder.json").exists():
        return None
    return str((saved.manifest_of(folder)["training"] or {}).get("key"))


def holds_whole(folder: Path, key: str) -> bool:
    """Whether `folder` has the finished and undamaged encoder of this training."""
    with suppress(UserError, FileNotFoundError):
        if trained_key(folder) == key:
            return bool(file_hash(folder / saved.WEIGHTS) == saved.manifest_of(folder)["file_hash"])
    return False


def refuse_other_training(folder: Path, key: str) -> None:
    if {trained_key(folder), (checkpoint.facts_in(folder) or {}).get("key")} - {None, key}:
        raise UserError(
            f"{folder} holds an encoder that was trained, or begun, with other videos or settings "
            "(`tbrnet inspect` shows them). Give another folder, or --overwrite."
        )
