"""What an exported file says of where it came from, so that the leak guard follows it anywhere.

A `.npy` file says it after its array, where NumPy does not look.
"""

import base64
import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import digest
from tbrnet.features.store.header import Header

FIELDS = ("name", "label", "group", "subfolder", "part", "start", "end", "content", "signature")
TRAILER = b"\ntbrnet\n"
INLINE_BYTES = 8192  # a longer list of training videos is kept once, in export.json


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What all the files of one export share."""

    fingerprint: str
    feature: list[tuple[str, int]]
    provenance: list[TrainingProvenance]
    knows_files: bool

    @classmethod
    def of(cls, header: Header) -> Self:
        return cls(
            fingerprint=header.fingerprint,
            feature=header.feature,
            provenance=header.provenance,
            knows_files=header.knows_files,
        )

    @property
    def key(self) -> str:
        trainings = [(e.source, e.data_set, e.train, e.val) for e in self.provenance]
        return digest([self.fingerprint, trainings])

    def packed(self) -> str | None:
        content = asdict(self)
        content["exposures"] = content.pop("provenance")
        text = base64.b64encode(zlib.compress(json.dumps(content).encode())).decode()
        return text if len(text) <= INLINE_BYTES else None

    @classmethod
    def unpacked(cls, text: str) -> Self:
        content = json.loads(zlib.decompress(base64.b64decode(text)))
        content["feature"] = [tuple(layer) for layer in content["feature"]]
        content["provenance"] = [TrainingProvenance(**x) for x in content.pop("exposures")]
        return cls(**content)


@dataclass(frozen=True)
class ExportedVideo:
    """One exported video."""

    video: Video
    perceptual_signature: NDArray[np.uint8] | None
    origin: Origin

    @classmethod
    def from_record(cls, record: dict[str, Any], origin: Origin) -> Self:
        video = Video(**{name: record[name] for name in FIELDS if name in record})
        if "look" not in record:
            return cls(video, None, origin)
        return cls(video, np.frombuffer(base64.b64decode(record["look"]), np.uint8), origin)


@dataclass(frozen=True)
class ExportManifest:
    """What an export says of itself."""

    header: Header
    records: dict[str, dict[str, Any]]  # by file name, as `record_of` makes them

    def to_json(self) -> dict[str, Any]:
        return {"header": self.header.to_json(), "records": self.records}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(Header.from_json(content["header"]), content["records"])

    def holds_same_as(self, other: ExportManifest) -> bool:
        """Whether both have the same features of the same videos, labelled alike."""
        stated = [name for name in FIELDS if name != "signature"]
        ours, theirs = (
            {file: [record[name] for name in stated] for file, record in own.records.items()}
            for own in (self, other)
        )
        return ours == theirs and self.header.fingerprint == other.header.fingerprint


def record_of(video: Video, perceptual_signature: NDArray[np.uint8] | None) -> dict[str, Any]:
    record = {name: getattr(video, name) for name in FIELDS}
    if perceptual_signature is not None:
        record["look"] = base64.b64encode(perceptual_signature.tobytes()).decode()
    return record


def trailers(records: Iterable[dict[str, Any]], origin: Origin) -> Iterable[bytes]:
    shared = {"key": origin.key, "origin": origin.packed()}
    return (TRAILER + json.dumps(shared | {"record": record}).encode() for record in records)


def read_trailer(path: Path, offset: int, origins: dict[str, Origin]) -> ExportedVideo | None:
    """Read what follows the array that ends at `offset`. `origins` are those known, by key."""
    with path.open("rb") as file:
        file.seek(offset)
        start = file.read(len(TRAILER))
        if not start or not TRAILER.startswith(start):
            return None
        try:
            content = json.loads(file.read())
            if content["key"] not in origins and content["origin"]:
                origins[content["key"]] = Origin.unpacked(content["origin"])
            origin, record = origins.get(content["key"]), content["record"]
        except ValueError, KeyError, zlib.error:
            raise UserError(f"{path} is damaged at its end. Export it again.") from None
    if origin is None:
        raise UserError(
            f"{path} comes from a trained encoder, and only its export.json says which videos that "
            "saw, and so may not be scored. Copy that file into the folder that you import."
        )
    return ExportedVideo.from_record(record, origin)
