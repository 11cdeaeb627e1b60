"""Reading a store: a Zarr group with a row for each video."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import UserError, some
from tbrnet.features.outputs import check_format
from tbrnet.features.store.header import Header
from tbrnet.features.store.place import Place

ROWS_A_CHUNK = 128  # in the arrays that are small for each video
BLOCK_BYTES = 16 << 20


class DamagedError(UserError):
    """A chunk fails its checksum, or is gone."""


def to_record(video: Video) -> str:
    return json.dumps({name: value for name, value in vars(video).items() if name != "path"})


def read_attributes(place: Place) -> dict[str, Any] | None:
    """Return tbrnet's attributes, or None where there is no group of ours."""
    try:
        group = json.loads(place.files.cat_file(place / "zarr.json"))
    except FileNotFoundError, NotADirectoryError:
        return None
    except json.JSONDecodeError:
        raise UserError(f"{place}/zarr.json is damaged. Restore it from a copy.") from None
    except Exception as error:  # the S3 client's errors share no type with the system's
        raise UserError(f"Can't read {place}: {error}") from None
    ours = group.get("attributes", {}).get("tbrnet")
    return None if ours is None else check_format(ours, "store", place)


class Store:
    """A store, open for reading."""

    writable = False

    def __init__(self, location: str | Path | Place) -> None:
        self.place = location if isinstance(location, Place) else Place(location)
        attributes = read_attributes(self.place)
        if attributes is None:
            raise UserError(f"{self.place} is not a tbrnet store. `extract` or `import` makes one.")
        self.attributes = attributes
        self.group = zarr.open_group(self.place.for_zarr, mode="r+" if self.writable else "r")
        self._arrays: dict[str, zarr.Array[Any]] = {}

    @cached_property
    def header(self) -> Header:
        if "header" not in self.attributes:
            raise UserError(f"{self.place} has no features yet. Repeat the command that began it.")
        header = Header.from_json(self.attributes["header"])
        if header.fingerprint != self.attributes["header"]["fingerprint"]:
            raise UserError(f"{self.place}/zarr.json is damaged. Restore it from a copy.")
        return header

    def array(self, name: str) -> zarr.Array[Any]:
        if name not in self._arrays:
            try:
                array = self.group[name]
            except KeyError, ValueError:
                raise UserError(f"{self.place / name}/zarr.json is missing or damaged.") from None
            assert isinstance(array, zarr.Array)
            self._arrays[name] = array
        return self._arrays[name]

    @cached_property
    def videos(self) -> list[Video]:
        """Every row, with those that have left the videos' folder."""
        _ = self.header
        if self.attributes.get("updating"):
            raise UserError(f"{self.place} is being updated, or was left so. Run `extract` again.")
        try:
            records = np.asarray(self.array("record")[:]).tolist()
            return [Video(**json.loads(record)) for record in records]
        except ValueError:
            raise self._damaged("its table of videos") from None

    def rows(self) -> dict[str, int]:
        """The row of each video that is present, by name."""
        return {video.name: row for row, video in enumerate(self.videos) if video.present}

    def for_training(self) -> list[Video]:
        """The videos that are present. One without features counts as failed."""
        return [
            replace(v, status="failed", error="not extracted yet") if v.status == "missing" else v
            for v in self.videos
            if v.present
        ]

    def read(self, name: str, rows: Sequence[int] | NDArray[np.intp]) -> NDArray[Any]:
        """Return these rows of an array, checked."""
        try:
            values = np.asarray(self.array(name).oindex[np.asarray(rows, np.intp)])
            # A chunk that is gone reads as NaN throughout, and no stored value is NaN.
            if values.dtype.kind != "f" or not np.isnan(values.reshape(len(rows), -1)[:, 0]).any():
                return values
        except ValueError:
            pass
        if len(rows) > 1:
            for row in rows:
                self.read(name, [row])
        raise self._damaged(f"{name} of {some(self.videos[row].name for row in rows)}")

    def blocks(self, name: str, rows: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
        """Cut `rows` into runs that are quick to read and small to hold."""
        array = self.array(name)
        size = max(1, BLOCK_BYTES // (int(np.prod(array.shape[1:])) * array.dtype.itemsize))
        return (rows[start : start + size] for start in range(0, len(rows), size))

    @property
    def has_pictures(self) -> bool:
        return "weights" in self.header.recipe

    @property
    def knows_files(self) -> bool:
        """Whether its hashes are those of video files. Others' imported features have no such."""
        return self.has_pictures or bool(self.header.exposures)

    def _damaged(self, what: str) -> DamagedError:
        return DamagedError(
            f"{self.place} is damaged: {what}. Run `tbrnet inspect {self.place} --verify`, "
            "and then `extract` again to redo what it finds."
        )
