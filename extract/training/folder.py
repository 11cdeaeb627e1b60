"""What an encoder's folder remembers of its training, so that a repeated call repeats no work."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tbrnet.extract.encoders import saved
from tbrnet.extract.training import checkpoint
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import UserError
from tbrnet.features.outputs import write_text

VIDEOS = "videos.json"
REMEMBERED = ("name", "stamp", "content", "flow_content", "start", "end", "status", "error")


def remember(folder: Path, videos: Sequence[Video]) -> None:
    records = [{name: getattr(video, name) for name in REMEMBERED} for video in videos]
    write_text(folder / VIDEOS, json.dumps(records))


def recall(folder: Path, listed: Sequence[Video], with_flow: bool = False) -> list[Video]:
    """Identify `listed`, reading only files that have changed. Those that failed still have."""
    path = folder / VIDEOS
    known = [Video(**record) for record in json.loads(path.read_bytes())] if path.exists() else []
    causes = {video.identity: video.error for video in known if video.content and video.error}
    return [
        replace(v, status="failed", error=causes[v.identity]) if v.identity in causes else v
        for v in identify(listed, known, with_flow=with_flow)
    ]


def trained_key(folder: Path) -> str | None:
    if not (folder / "encoder.json").exists():
        return None
    return str((saved.manifest_of(folder)["training"] or {}).get("key"))


def refuse_other_training(folder: Path, key: str) -> None:
    if {trained_key(folder), (checkpoint.facts_in(folder) or {}).get("key")} - {None, key}:
        raise UserError(
            f"{folder} holds an encoder that was trained, or begun, with other videos or settings "
            "(`tbrnet inspect` shows them). Give another folder, or --overwrite."
        )
