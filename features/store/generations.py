"""Keeping what a store held before a refit: each generation is a store in `earlier/N`."""

import os
import shutil
from pathlib import Path

from tbrnet.features.store.place import Place
from tbrnet.features.store.writer import EARLIER_FOLDER, ENCODER_FOLDER, Writer


def generations(store: Place) -> list[str]:
    """Return the folders of a store's earlier generations, the oldest first."""
    numbers = sorted(int(name) for name in store.names(EARLIER_FOLDER) if name.isdecimal())
    folders = (store / f"{EARLIER_FOLDER}/{number}" for number in numbers)
    return [folder for folder in folders if store.files.exists(f"{folder}/zarr.json")]


def keep_generation(writer: Writer, *, with_features: bool) -> str:
    """Copy the store's encoder, and perhaps all its arrays, to a new generation. Return that."""
    place, kept = writer.place, generations(writer.place)
    writer.group.require_group(EARLIER_FOLDER)
    home = f"{EARLIER_FOLDER}/{int(Path(kept[-1]).name) + 1 if kept else 1}"
    if place.files.exists(place / home):  # a copy that was interrupted
        place.files.rm(place / home, recursive=True)
    for folder in (ENCODER_FOLDER, *(writer.schema() if with_features else ())):
        for name in place.names(folder):
            if not name.startswith("."):
                _copy(place, f"{folder}/{name}", f"{home}/{folder}/{name}")
    if with_features:  # last, because it makes the generation count
        _copy(place, "zarr.json", f"{home}/zarr.json")
    else:
        writer.group.create_group(home)
    return f"{place}/{home}"


def _copy(place: Place, source: str, target: str) -> None:
    if not place.is_local:
        place.files.cp_file(place / source, place / target)
        return
    Path(place / target).parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(place / source, place / target)  # files are replaced whole, never changed in place
    except OSError:
        shutil.copyfile(place / source, place / target)
