"""Writing a store so that a kill at any moment leaves it true.

A video's whole state is one string in `record`, and Zarr replaces a chunk atomically. A record
says `done` only after the video's data is written, and stops saying so before that data changes.
"""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import Crc32cCodec

from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import UserError, VideoError
from tbrnet.features.runtime.files import PARTIAL, refuse_foreign, versioned
from tbrnet.features.store.header import Header
from tbrnet.features.store.location import StoreLocation
from tbrnet.features.store.reconcile import reconcile
from tbrnet.features.store.store import (
    MIRRORS,
    RECORDS,
    ROWS_A_CHUNK,
    DamagedError,
    Store,
    finish_transfers,
    read_attributes,
    to_record,
)

EARLIER_FOLDER = "earlier"


@dataclass(frozen=True, kw_only=True)
class Extracted:
    """What is stored for one video."""

    arrays: dict[str, NDArray[Any]]  # `features`, and any other layers and `views`
    times: NDArray[np.float64]
    perceptual_signature: NDArray[np.uint8]
    thumbnail: bytes
    signature: str
    is_reinterpreted: bool

    def by_array(self) -> dict[str, Any]:
        thumbnail = base64.b64encode(self.thumbnail).decode()
        return self.arrays | {
            "times": self.times,
            "look": self.perceptual_signature,
            "thumbnail": thumbnail,
        }


@dataclass(frozen=True, kw_only=True)
class Filled:
    """What an extraction or an import did.

    Attributes:
        store: Where the store lies.
        added: The number of videos that got features.
        kept: The number that had them already.
        failed: Why a video has none, by its name.
        absent: Videos that were listed last time, and are not now. Their features stay.
        changed: Videos that were edited, and so were extracted again.
        misread: Videos that an earlier release misread, and so were extracted again.
        mended: Videos that had a damaged array beside intact features.
    """

    store: str
    added: int
    kept: int
    failed: dict[str, str]
    absent: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    misread: list[str] = field(default_factory=list)
    mended: list[str] = field(default_factory=list)


def folder_of(listed: Sequence[Video]) -> Path | None:
    """Return the folder that the videos' names are relative to."""
    for video in listed:
        above, depth = Path(video.path).parents, video.file.count("/")
        if depth < len(above) and not Path(video.name).is_absolute() and "../" not in video.name:
            return above[depth].resolve()
    return None


class Writer(Store):
    """A store, open for its one writer."""

    writable = True
    gone: Sequence[str] = ()  # the names that the last `update` found absent, and edited
    changed: Sequence[str] = ()
    mended: frozenset[str] = frozenset()

    @classmethod
    @contextmanager
    def open(cls, store: str | Path) -> Iterator[Self]:
        """Open a store, or begin one in a new or empty folder."""
        location = StoreLocation(store)
        if read_attributes(location) is None:
            if location.files.isfile(location.root):
                raise UserError(f"{location} is a file. A store is a folder.")
            names = location.names()
            refuse_foreign(location, [n for n in names if n != "record"], "store")
            refuse_foreign(location, location.names("record") if "record" in names else [], "store")
        with location.writing("record"):  # inside an array, where Zarr's readers don't look
            if read_attributes(location) is None:
                zarr.create_group(location.for_zarr, attributes={"tbrnet": versioned("store", {})})
            if location.is_local:
                for folder in ("", *location.names()):
                    for leftover in Path(location / folder).glob(f"*{PARTIAL}"):
                        leftover.unlink()
            try:
                yield cls(location)
            except KeyboardInterrupt:
                finish_transfers()  # none may outlast the lock
                raise

    @property
    def is_begun(self) -> bool:
        return "header" in self.attributes

    def note(self, **changes: Any) -> None:
        """Change attributes. An empty value removes one."""
        attributes = {name: x for name, x in (self.attributes | changes).items() if x}
        if attributes != self.attributes or "header" in changes:
            self.location.check_lease()
            self.group.attrs["tbrnet"] = versioned("store", attributes)
            self.attributes = attributes

    def set_header(self, header: Header) -> None:
        """Say what the features are. The first call makes the arrays."""
        self.header = header
        if not self.is_begun:
            for name in self.schema():
                # One that was made before a kill stays, as overwriting it would remove the lock.
                if name != "record" or "zarr.json" not in self.location.names(name):
                    self._create(name, 0, overwrite=name != "record")
        self.note(header=header.to_json())

    def _create(self, name: str, rows: int, *, overwrite: bool = False) -> None:
        dimensions, dtype = self.schema()[name]
        self._arrays.pop(name, None)
        self.group.create_array(
            name,
            shape=(rows, *dimensions.values()),
            chunks=(1 if name in self.large_arrays() else ROWS_A_CHUNK, *dimensions.values()),
            dtype=dtype,
            fill_value=np.nan if np.dtype(dtype).kind == "f" else None,
            compressors=[Crc32cCodec()],
            dimension_names=("video", *dimensions),
            chunk_key_encoding={"name": "default", "separator": "."},  # no folder a video
            overwrite=overwrite,
        )

    @cached_property
    def videos(self) -> list[Video]:
        """Every row. Those that an interrupted update had not reached are left off."""
        return self.rows_so_far() if self.is_begun else []

    def repair(self) -> None:
        """Make every array fit to be written to, and mark what the small ones have lost."""
        for name in self.schema():
            try:
                self.array(name)
            except DamagedError:  # the header says all that its zarr.json did
                count = self._row_count()
                self.note(header=self.attributes["header"])
                with suppress(FileNotFoundError):
                    self.location.files.rm_file(self.location / f"{name}/zarr.json")
                self._create(name, count)
                vars(self).pop("videos", None)
        if self.attributes.get("updating"):
            self._replace_rows(self.videos)
        for chunk, start in enumerate(range(0, len(self.videos), ROWS_A_CHUNK)):
            rows = range(start, min(len(self.videos), start + ROWS_A_CHUNK))
            record, copy = (self._texts(name, rows) for name in RECORDS)
            if record != copy or not all(record):
                self._write_records(chunk)
        if not self.has_true_mirrors():
            self._write_mirrors()
        done = [row for row, video in enumerate(self.videos) if video.status == "done"]
        for name in self.schema().keys() - {*RECORDS, *MIRRORS, *self.large_arrays()}:
            self.mark_lost(name, self.lost_rows(name, done))
            array = self.array(name)
            for chunk in range(array.nchunks):
                try:
                    array.blocks[chunk]
                except ValueError:  # no row could be written into it
                    self._remove_chunk(name, chunk)

    def mark_lost(self, name: str, rows: Sequence[int]) -> None:
        """Have `extract` make these damaged rows of one array again. Nothing else is touched."""
        if not rows:
            return
        if name == "features":
            self._mark(rows, status="missing", error="")
        else:
            lost = self.marked_lost
            self.note(lost=lost | {name: sorted({*lost.get(name, []), *rows})})
        if name in self.large_arrays():
            for row in rows:
                self._remove_chunk(name, row)

    def _remove_chunk(self, name: str, chunk: int) -> None:
        key = ".".join(["c", str(chunk), *"0" * len(self.schema()[name][0])])
        with suppress(FileNotFoundError):
            self.location.files.rm_file(self.location / f"{name}/{key}")

    def planned(self, listed: Sequence[Video]) -> list[Video]:
        """Return the rows as `update` would leave them."""
        folder = folder_of(listed)
        if self.videos_folder:
            same_folder = folder is not None and Path(self.videos_folder) == folder
        else:  # format 1 does not say, but a stamp holds only for the very same file
            stamps = {video.stamp for video in self.videos if video.present}
            same_folder = not stamps.isdisjoint(video.stamp for video in listed)
        return reconcile(self.videos, listed, same_folder)

    def update(self, listed: Sequence[Video]) -> None:
        """Follow the videos as they are now: new, changed, renamed, moved or gone."""
        self.repair()
        before, after = self.videos, self.planned(listed)
        pairs = list(zip(before, after, strict=False))
        self.gone = [old.name for old, new in pairs if old.present and not new.present]
        self.changed = [
            new.name
            for old, new in pairs
            if old.status == "done" and old.content and old.identity != new.identity
        ]
        self._replace_rows(after)
        if self.has_pictures and (folder := folder_of(listed)):
            self.note(folder=self.location.refer_to(str(folder)))

    def forget(self, rows: Sequence[int]) -> None:
        """Mark rows as missing and erase their features, so that they are extracted again."""
        videos = list(self.videos)
        for row in rows:
            videos[row] = replace(videos[row], status="missing", error="")
        self._replace_rows(videos)

    def clear(self) -> None:
        """Drop every row and the header, so that the store can begin anew."""
        for name in RECORDS[::-1]:
            with suppress(DamagedError):
                self.array(name).resize((0,))
        self.note(**dict.fromkeys(self.attributes))
        self.videos = []

    def summary(self, tried: Sequence[int]) -> Filled:
        """Count videos. A recording counts once, however many windows it has."""
        is_strided = bool(self.header.spec.sampling.stride)

        def whole(names: Iterable[str]) -> list[str]:
            return list(
                dict.fromkeys(files.get(name, name) if is_strided else name for name in names)
            )

        files = {video.name: video.file for video in self.videos}
        present = [video for video in self.videos if video.present]
        failed = {whole([v.name])[0]: v.error for v in present if v.status == "failed"}
        added = set(whole(self.videos[row].name for row in tried)) - failed.keys()
        listed = set(whole(video.name for video in present))
        return Filled(
            store=str(self.location),
            added=len(added),
            kept=len(listed) - len(added) - len(failed),
            failed=failed,
            absent=[name for name in whole(self.gone) if not (is_strided and name in listed)],
            changed=whole(self.changed),
            mended=whole(sorted(self.mended)),
        )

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
        self.note(updating=True)
        for name in self.schema():
            if (array := self.array(name)).shape[0] != len(videos):
                array.resize((len(videos), *array.shape[1:]))
        for chunk in sorted({row // ROWS_A_CHUNK for row in changed}):  # in order: no holes
            self._write_records(chunk)
        self._write_mirrors()
        stale = range(len(old)) if was_interrupted else [row for row in changed if row < len(old)]
        for row in stale:
            if videos[row].status != "done":
                self._erase(row)
        self.note(updating=False)

    def _write_records(self, chunk: int) -> None:
        self.location.check_lease()
        rows = slice(chunk * ROWS_A_CHUNK, (chunk + 1) * ROWS_A_CHUNK)
        records = np.array(list(map(to_record, self.videos[rows])), object)
        for name in RECORDS:
            self.array(name)[rows] = records

    def _write_mirrors(self) -> None:
        for name, source in MIRRORS.items():
            self.array(name)[:] = np.array([getattr(v, source) for v in self.videos], object)

    def _erase(self, row: int) -> None:
        for name in self.large_arrays():
            self.array(name)[row] = np.nan

    def put(self, rows: Sequence[int], arrays: Mapping[str, Sequence[Any]]) -> None:
        """Store videos: `arrays` has, for each array, a value for each of `rows`."""
        self.location.check_lease()
        for name, values in arrays.items():
            array = self.array(name)
            array.oindex[np.asarray(rows)] = np.asarray(values, array.dtype)
        self._mark(rows, status="done", error="")
        written = set(rows)
        lost = {
            name: [row for row in held if name not in arrays or row not in written]
            for name, held in self.marked_lost.items()
        }
        self.note(lost={name: held for name, held in lost.items() if held})

    def mend(self, results: Sequence[tuple[int, Extracted | VideoError]]) -> None:
        """Store just the arrays that each row has lost. Its features stay as they are."""
        good = {row: x.by_array() for row, x in results if isinstance(x, Extracted)}
        for name, lost in self.marked_lost.items():
            if rows := [row for row in lost if name in good.get(row, ())]:
                self.put(rows, {name: [good[row][name] for row in rows]})
                self.mended |= {self.videos[row].name for row in rows}

    def sign(self, signatures: Mapping[int, str]) -> None:
        """Give rows their signatures."""
        for row, signature in signatures.items():
            self.videos[row] = replace(self.videos[row], signature=signature)
        self._mark(list(signatures))

    def record(self, results: Sequence[tuple[int, Extracted | VideoError]]) -> None:
        """Store each row's features, or why it has none."""
        good = {row: x.by_array() for row, x in results if isinstance(x, Extracted)}
        names = next(iter(good.values()), {})
        for row, result in results:
            if isinstance(result, Extracted):
                self.videos[row] = replace(
                    self.videos[row],
                    signature=result.signature,
                    is_reinterpreted=result.is_reinterpreted,
                )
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
