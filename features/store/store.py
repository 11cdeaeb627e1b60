"""Reading a store: a Zarr group with a row for each video."""

import asyncio
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.core.sync import sync

from tbrnet.features.dataset.video import Span, Video
from tbrnet.features.protocol.signatures import PERCEPTUAL_HEIGHT, PERCEPTUAL_WIDTH
from tbrnet.features.runtime.errors import UserError, some
from tbrnet.features.runtime.files import check_format
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.header import Header
from tbrnet.features.store.location import StoreLocation

ROWS_A_CHUNK = 128  # in the arrays that are small for each video
BLOCK_BYTES = 16 << 20
FINISH_SECONDS = 30
TEXT_BYTES = 4096  # about a thumbnail's
#: Nothing else says which file a row's features are of, so the records are kept twice.
RECORDS = ("record", "record_copy")
MIRRORS = {"video": "name", "label": "label"}  # arrays that repeat a field of `record`

type Rows = Sequence[int] | NDArray[np.intp]


class DamagedError(UserError):
    """A chunk fails its checksum, or is gone."""


def to_record(video: Video) -> str:
    return json.dumps({name: value for name, value in vars(video).items() if name != "path"})


def _lacks_record(video: Video) -> bool:
    return video.status == "done" and not video.content


def finish_transfers() -> None:
    """Wait for the reads and writes that Zarr's own thread goes on with after Ctrl-C."""

    async def others() -> None:
        while pending := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(pending)

    with suppress(TimeoutError):
        sync(others(), timeout=FINISH_SECONDS)


def read_attributes(location: StoreLocation) -> dict[str, Any] | None:
    """Return tbrnet's attributes, or None where there is no group of ours."""
    try:
        group = json.loads(location.files.cat_file(location / "zarr.json"))
    except FileNotFoundError, NotADirectoryError:
        return None
    except json.JSONDecodeError:
        raise UserError(f"{location}/zarr.json is damaged. Restore it from a copy.") from None
    except Exception as error:  # the S3 client's errors share no type with the system's
        raise UserError(f"Can't read {location}: {error}") from None
    ours = group.get("attributes", {}).get("tbrnet")
    return None if ours is None else check_format(ours, "store", location)


class Store:
    """A store, open for reading."""

    writable = False

    def __init__(self, location: str | Path | StoreLocation) -> None:
        self.location = location if isinstance(location, StoreLocation) else StoreLocation(location)
        attributes = read_attributes(self.location)
        if attributes is None:
            raise UserError(
                f"{self.location} is not a tbrnet store. `extract` or `import` makes one."
            )
        self.attributes = attributes
        self.group = zarr.open_group(self.location.for_zarr, mode="r+" if self.writable else "r")
        self._arrays: dict[str, zarr.Array[Any]] = {}

    @cached_property
    def header(self) -> Header:
        if "header" not in self.attributes:
            raise UserError(
                f"{self.location} has no features yet. Repeat the command that began it."
            )
        header = Header.from_json(self.attributes["header"])
        if header.fingerprint != self.attributes["header"]["fingerprint"]:
            raise UserError(f"{self.location}/zarr.json is damaged. Restore it from a copy.")
        return header

    def array(self, name: str) -> zarr.Array[Any]:
        if name not in self._arrays:
            try:
                array = self.group[name]
            except KeyError, ValueError:
                raise self._damaged(f"{name}/zarr.json") from None
            assert isinstance(array, zarr.Array)
            if name == "look":  # so that a chunk of dark videos is not taken for one that is gone
                array = array.with_config({"write_empty_chunks": True})
            self._arrays[name] = array
        return self._arrays[name]

    def large_arrays(self) -> list[str]:
        extra = [name for name, _ in self.header.extra]
        return ["features", *extra, *(["views"] if self.header.views else [])]

    def schema(self) -> dict[str, tuple[dict[str, int], Any]]:
        """Return each array's type, and its dimensions after the first."""
        header = self.header
        segment, feature = {"segment": header.segments}, {"feature": header.width}
        schema: dict[str, tuple[dict[str, int], Any]] = {n: ({}, str) for n in (*RECORDS, *MIRRORS)}
        schema["features"] = (segment | feature, header.dtype)
        for name, width in header.extra:
            schema[name] = (segment | {f"{name}_feature": width}, header.dtype)
        if header.views:
            schema["views"] = ({"view": header.views} | segment | feature, header.dtype)
        if self.has_perceptual_signatures:
            schema["look"] = ({"pixel": PERCEPTUAL_WIDTH * PERCEPTUAL_HEIGHT}, "uint8")
        if self.has_pictures:
            schema["times"] = (segment | {"edge": 2}, "float64")
            schema["thumbnail"] = ({}, str)
        return schema

    @cached_property
    def videos(self) -> list[Video]:
        """Every row, with those that have left the videos' folder."""
        _ = self.header
        if self.attributes.get("updating"):
            raise UserError(
                f"{self.location} is being updated, or was left so. Run `extract` again."
            )
        return self.rows_so_far()

    def rows_so_far(self) -> list[Video]:
        """Every row, but for those that an interrupted update had not reached."""
        count, videos = self._row_count(), []
        for start in range(0, count, ROWS_A_CHUNK):
            rows = range(start, min(count, start + ROWS_A_CHUNK))
            records = self._texts(RECORDS[0], rows)
            if not all(records):
                copies = self._texts(RECORDS[1], rows)
                records = [record or copy for record, copy in zip(records, copies, strict=True)]
            guesses = [] if all(records) else self._guessed(rows)
            videos += [Video(**json.loads(r)) if r else guesses[i] for i, r in enumerate(records)]
        while videos and not videos[-1].name and self.attributes.get("updating"):
            videos.pop()
        last = {video.name: row for row, video in enumerate(videos)}
        return [
            replace(video, present=False)
            if _lacks_record(video) and last[video.name] > row
            else video
            for row, video in enumerate(videos)
        ]

    def _row_count(self) -> int:
        for name in (*RECORDS, "features"):
            with suppress(DamagedError):
                return self.array(name).shape[0]
        raise self._damaged("its table of videos")

    def _texts(self, name: str, rows: range) -> list[str]:
        """Return rows of an array of text, or empty ones where they can't be read."""
        texts = []
        with suppress(ValueError):
            texts = np.asarray(self.array(name)[rows.start : rows.stop]).tolist()
        return texts + [""] * (len(rows) - len(texts))

    def _guessed(self, rows: range) -> list[Video]:
        """Where no copy of the records is left, the other arrays still give names and labels."""
        names, labels = (self._texts(name, rows) for name in MIRRORS)
        if not self.attributes.get("updating"):
            names = [name or f"row-{row}" for name, row in zip(names, rows, strict=True)]
        lost = set(self.lost_rows("features", rows))
        return [
            Video(name=name, label=label, status="missing" if row in lost else "done")
            for row, name, label in zip(rows, names, labels, strict=True)
        ]

    def rows_with_damaged_records(self) -> list[int]:
        """Return the rows of which a copy of the record, or the whole record, is lost."""
        videos, damaged = self.rows_so_far(), list[int]()
        has_copy = "zarr.json" in self.location.names(RECORDS[1])  # format 1 has none
        copies = RECORDS if has_copy else RECORDS[:1]
        for start in range(0, len(videos), ROWS_A_CHUNK):
            rows = range(start, min(len(videos), start + ROWS_A_CHUNK))
            if not all(all(self._texts(name, rows)) for name in copies):
                damaged += rows
        if self.attributes.get("updating"):  # then a blank is only not yet written
            damaged = []
        return sorted({*damaged, *(row for row, v in enumerate(videos) if _lacks_record(v))})

    def has_true_mirrors(self) -> bool:
        videos = self.rows_so_far()
        return all(
            self._texts(name, range(len(videos))) == [getattr(video, field) for video in videos]
            for name, field in MIRRORS.items()
        )

    def rows(self) -> dict[str, int]:
        """The row of each video that is present, by name."""
        return {video.name: row for row, video in enumerate(self.videos) if video.present}

    def for_training(self) -> list[Video]:
        """The videos that are present. One without features counts as failed."""
        if lost := [video.name for video in self.videos if video.present and _lacks_record(video)]:
            raise self._damaged(f"the hashes, groups and splits of {some(lost)}")
        return [
            replace(v, status="failed", error="not extracted yet") if v.status == "missing" else v
            for v in self.videos
            if v.present
        ]

    def read(self, name: str, rows: Rows) -> NDArray[Any]:
        """Return these rows of an array, checked."""
        values, is_intact = self.salvage(name, rows)
        if not is_intact.all():
            lost = np.asarray(rows)[~is_intact]
            raise self._damaged(f"{name} of {some(self.videos[row].name for row in lost)}")
        return values

    def salvage(self, name: str, rows: Rows) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return these rows of an array, and which are intact. The others are NaN, 0 or empty."""
        rows = np.asarray(rows, np.intp)
        dimensions, dtype = self.schema()[name]
        chunks = rows // (1 if name in self.large_arrays() else ROWS_A_CHUNK)
        try:
            values = np.asarray(self.array(name).oindex[rows])
            is_intact = np.ones(len(rows), bool)
        except ValueError, IndexError:
            values = np.zeros((len(rows), *dimensions.values()), "T" if dtype is str else dtype)
            is_intact = np.zeros(len(rows), bool)
            if values.dtype.kind == "f":
                values.fill(np.nan)
            for chunk in np.unique(chunks):
                with suppress(ValueError, IndexError):
                    values[chunks == chunk] = self.array(name).oindex[rows[chunks == chunk]]
                    is_intact[chunks == chunk] = True
        # A chunk that is gone reads as the fill value throughout.
        if values.dtype.kind == "f":
            is_intact &= ~np.isnan(values.reshape(len(rows), math.prod(dimensions.values()))[:, 0])
        elif name == "thumbnail":
            is_intact &= values != ""
        elif name == "look":  # a dark video's is all zeros too
            is_blank = ~values.any(axis=1)
            for chunk in np.unique(chunks[is_blank]):
                if not self.location.files.exists(self.location / f"look/c.{chunk}.0"):
                    is_intact[chunks == chunk] = False
            is_intact &= ~np.isin(rows, self.marked_lost.get(name, []))
        return values, is_intact

    def lost_rows(self, name: str, rows: Rows) -> list[int]:
        """Read these rows of an array, and return those that are damaged or gone."""
        blocks = self.blocks(name, np.asarray(rows, np.intp))
        return [
            row
            for block in progress(blocks, f"Verifying {name}", len(rows), size=len)
            for row in block[~self.salvage(name, block)[1]].tolist()
        ]

    @property
    def marked_lost(self) -> dict[str, list[int]]:
        """By array, the rows that `extract` is to mend, though their features are intact."""
        return dict(self.attributes.get("lost", {}))

    @property
    def versions(self) -> list[dict[str, str]]:
        """Each set of libraries that has written features, the oldest first. Format 1 has none."""
        return list(self.attributes.get("versions", []))

    @property
    def spans(self) -> dict[str, Span]:
        """With a stride: where each recording starts and ends, by its content."""
        return {content: (a, b) for content, (a, b) in self.attributes.get("spans", {}).items()}

    @property
    def videos_folder(self) -> str | None:
        """Where the videos were at the last extraction."""
        folder = self.attributes.get("folder")
        return folder and self.location.follow(folder)

    def blocks(self, name: str, rows: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
        """Cut `rows` into runs that are quick to read and small to hold."""
        dimensions, dtype = self.schema()[name]
        each = TEXT_BYTES if dtype is str else np.dtype(dtype).itemsize
        size = max(1, BLOCK_BYTES // (math.prod(dimensions.values()) * each))
        return (rows[start : start + size] for start in range(0, len(rows), size))

    @property
    def has_pictures(self) -> bool:
        return self.header.spec.is_extracted

    @property
    def has_perceptual_signatures(self) -> bool:
        """Whether it has `look`: it was extracted, or imported from an export that had it."""
        return self.has_pictures or self.header.imported_looks

    @property
    def knows_files(self) -> bool:
        """Whether its hashes are those of video files. Others' imported features have no such."""
        return self.header.knows_files

    def _damaged(self, what: str) -> DamagedError:
        return DamagedError(
            f"{self.location} is damaged: {what}. Run `tbrnet inspect {self.location} --verify`, "
            "and then `extract` again to redo what it finds."
        )
