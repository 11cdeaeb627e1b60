"""Writing a store so that a kill at any moment leaves it true.

A video's whole state is one string in `record`, and Zarr replaces a chunk atomically. A record
says `done` only after the video's data is written, and stops saying so before that data changes.
"""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import Crc32cCodec

from tbrnet.features.dataset.lookalikes import LOOK_HEIGHT, LOOK_WIDTH
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import UserError, VideoError
from tbrnet.features.outputs import PARTIAL, refuse_foreign, versioned
from tbrnet.features.store.header import Header
from tbrnet.features.store.place import Place
from tbrnet.features.store.reconcile import reconcile
from tbrnet.features.store.store import (
    ROWS_A_CHUNK,
    Store,
    read_attributes,
    to_record,
)

ENCODER_FOLDER = "encoder"
MIRRORS = {"video": "name", "label": "label"}  # arrays that repeat a field of `record`


@dataclass(frozen=True, kw_only=True)
class Extracted:
    """What is stored for one video."""

    arrays: dict[str, NDArray[Any]]  # `features`, and any other layers and `views`
    times: NDArray[np.float64]
    look: NDArray[np.uint8]
    thumbnail: bytes
    signature: str

    def by_array(self) -> dict[str, Any]:
        thumbnail = base64.b64encode(self.thumbnail).decode()
        return self.arrays | {"times": self.times, "look": self.look, "thumbnail": thumbnail}


@dataclass(frozen=True, kw_only=True)
class Filled:
    """What an extraction or an import did."""

    store: str
    added: int
    kept: int  # were in the store already
    failed: dict[str, str]  # the cause, by video


class Writer(Store):
    """A store, open for its one writer."""

    writable = True

    @classmethod
    @contextmanager
    def open(cls, location: str | Path) -> Iterator[Self]:
        """Open a store, or begin one in a new or empty folder."""
        place = Place(location)
        if read_attributes(place) is None:
            if place.files.isfile(place.root):
                raise UserError(f"{place} is a file. A store is a folder.")
            names = place.names()
            refuse_foreign(place, [n for n in names if n != "record"], "store")
            refuse_foreign(place, place.names("record") if "record" in names else [], "store")
        with place.writing("record"):  # inside an array, where Zarr's readers don't look
            if read_attributes(place) is None:
                zarr.create_group(place.for_zarr, attributes={"tbrnet": versioned("store", {})})
            if place.is_local:
                for folder in ("", *place.names()):
                    for leftover in Path(place / folder).glob(f"*{PARTIAL}"):
                        leftover.unlink()
            yield cls(place)

    @property
    def is_begun(self) -> bool:
        return "header" in self.attributes

    def _set_attributes(self, **attributes: Any) -> None:
        self.place.check_lease()
        self.group.attrs["tbrnet"] = versioned("store", attributes)
        self.attributes = attributes

    def set_header(self, header: Header) -> None:
        """Say what the features are. The first call makes the arrays."""
        self.header = header
        if not self.is_begun:
            for name, (dimensions, dtype) in self.schema().items():
                if name == "record" and "zarr.json" in self.place.names(name):
                    continue  # made before a kill; overwriting it would remove the lock
                is_large = name in self.large_arrays()
                self.group.create_array(
                    name,
                    shape=(0, *dimensions.values()),
                    chunks=(1 if is_large else ROWS_A_CHUNK, *dimensions.values()),
                    dtype=dtype,
                    fill_value=np.nan if np.dtype(dtype).kind == "f" else None,
                    compressors=[Crc32cCodec()],
                    dimension_names=("video", *dimensions),
                    chunk_key_encoding={"name": "default", "separator": "."},  # no folder a video
                    overwrite=name != "record",
                )
        self._set_attributes(**self.attributes | {"header": header.to_json()})

    def large_arrays(self) -> list[str]:
        extra = [name for name, _ in self.header.extra]
        return ["features", *extra, *(["views"] if self.header.views else [])]

    def schema(self) -> dict[str, tuple[dict[str, int], Any]]:
        header = self.header
        segment, feature = {"segment": header.segments}, {"feature": header.width}
        schema: dict[str, tuple[dict[str, int], Any]] = {
            "record": ({}, str),
            "video": ({}, str),
            "label": ({}, str),
            "features": (segment | feature, header.dtype),
        }
        for name, width in header.extra:
            schema[name] = (segment | {f"{name}_feature": width}, header.dtype)
        if header.views:
            schema["views"] = ({"view": header.views} | segment | feature, header.dtype)
        if self.has_pictures:
            schema["times"] = (segment | {"edge": 2}, "float64")
            schema["look"] = ({"pixel": LOOK_WIDTH * LOOK_HEIGHT}, "uint8")
            schema["thumbnail"] = ({}, str)
        return schema

    @cached_property
    def videos(self) -> list[Video]:
        """Every row. Those that an interrupted update had not reached are left off."""
        if not self.is_begun:
            return []
        try:
            records = np.asarray(self.array("record")[:]).tolist()
        except ValueError:
            raise self._damaged("its table of videos") from None
        while records and not records[-1] and self.attributes.get("updating"):
            records.pop()
        if not all(records):
            raise self._damaged("its table of videos")
        return [Video(**json.loads(record)) for record in records]

    def update(self, listed: Sequence[Video]) -> None:
        """Follow the videos as they are now: new, changed, renamed, moved or gone."""
        self._replace_rows(reconcile(self.videos, listed))

    def forget(self, rows: Sequence[int]) -> None:
        """Mark rows as missing, so that they are extracted again."""
        videos = list(self.videos)
        for row in rows:
            videos[row] = replace(videos[row], status="missing", error="")
        self._replace_rows(videos)

    def clear(self) -> None:
        """Drop every row and the header, so that the store can begin anew."""
        self.array("record").resize((0,))
        self._set_attributes()

    def summary(self, tried: Sequence[int]) -> Filled:
        present = [video for video in self.videos if video.present]
        added = sum(self.videos[row].status == "done" for row in tried)
        failed = {video.name: video.error for video in present if video.status == "failed"}
        kept = len(present) - added - len(failed)
        return Filled(store=str(self.place), added=added, kept=kept, failed=failed)

    def _replace_rows(self, videos: list[Video]) -> None:
        old, was_interrupted = self.videos, self.attributes.get("updating", False)
        changed = [
            row
            for row, video in enumerate(videos)
            if row >= len(old) or vars(video) | {"path": ""} != vars(old[row]) | {"path": ""}
        ]
        self.videos = videos
        if not changed and not was_interrupted:
            return
        self._set_attributes(**self.attributes | {"updating": True})
        for name in self.schema():
            if (array := self.array(name)).shape[0] != len(videos):
                array.resize((len(videos), *array.shape[1:]))
        for chunk in sorted({row // ROWS_A_CHUNK for row in changed}):  # in order: no holes
            self._write_records(chunk)
        self.write_mirrors()
        stale = range(len(old)) if was_interrupted else [row for row in changed if row < len(old)]
        for row in stale:
            if videos[row].status != "done":
                self._erase(row)
        self._set_attributes(header=self.attributes["header"])

    def _write_records(self, chunk: int) -> None:
        self.place.check_lease()
        rows = slice(chunk * ROWS_A_CHUNK, (chunk + 1) * ROWS_A_CHUNK)
        self.array("record")[rows] = np.array(list(map(to_record, self.videos[rows])), object)

    def write_mirrors(self) -> None:
        for name, field in MIRRORS.items():
            self.array(name)[:] = np.array([getattr(v, field) for v in self.videos], object)

    def _erase(self, row: int) -> None:
        for name in self.large_arrays():
            self.array(name)[row] = np.nan

    def put(self, rows: Sequence[int], arrays: dict[str, Sequence[Any]]) -> None:
        """Store videos: `arrays` has, for each array, a value for each of `rows`."""
        self.place.check_lease()
        for name, values in arrays.items():
            array = self.array(name)
            array.oindex[np.asarray(rows)] = np.asarray(values, array.dtype)
        self._mark(rows, status="done", error="")

    def record(self, results: Sequence[tuple[int, Extracted | VideoError]]) -> None:
        """Store each row's features, or why it has none."""
        good = {row: x.by_array() for row, x in results if isinstance(x, Extracted)}
        names = next(iter(good.values()), {})
        for row, result in results:
            if isinstance(result, Extracted):
                self.videos[row] = replace(self.videos[row], signature=result.signature)
        self.put(list(good), {name: [arrays[name] for arrays in good.values()] for name in names})
        for row, result in results:
            if isinstance(result, VideoError):
                self._mark([row], status="failed", error=str(result))
                self._erase(row)

    def _mark(self, rows: Sequence[int], **state: Any) -> None:
        for row in rows:
            self.videos[row] = replace(self.videos[row], **state)
        for chunk in {row // ROWS_A_CHUNK for row in rows}:
            self._write_records(chunk)
