"""Keeping what a store held before a refit: each generation is a store in `earlier/N`."""

import os
import shutil
from pathlib import Path

from tbrnet.features.store.encoder_folder import ENCODER_FOLDER
from tbrnet.features.store.location import StoreLocation
from tbrnet.features.store.writer import EARLIER_FOLDER, Writer


def generations(store: StoreLocation) -> list[str]:
    """Return the folders of a store's earlier generations, the oldest first."""
    numbers = sorted(int(name) for name in store.names(EARLIER_FOLDER) if name.isdecimal())
    folders = (store / f"{EARLIER_FOLDER}/{number}" for number in numbers)
    return [folder for folder in folders if store.files.exists(f"{folder}/zarr.json")]


def keep_generation(writer: Writer, *, with_features: bool) -> str:
    """Copy the store's encoder, and perhaps all its arrays, to a new generation. Return that."""
    location, kept = writer.location, generations(writer.location)
    writer.group.require_group(EARLIER_FOLDER)
    home = f"{EARLIER_FOLDER}/{int(Path(kept[-1]).name) + 1 if kept else 1}"
    if location.files.exists(location / home):  # a copy that was interrupted
        location.files.rm(location / home, recursive=True)
    folders = [ENCODER_FOLDER]
    if with_features:
        folders += writer.schema()
    for folder in folders:
        for name in location.names(folder):
            if not name.startswith("."):
                _copy(location, f"{folder}/{name}", f"{home}/{folder}/{name}")
    if with_features:  # last, because it makes the generation count
        _copy(location, "zarr.json", f"{home}/zarr.json")
    else:
        writer.group.create_group(home)
    return f"{location}/{home}"


def _copy(location: StoreLocation, source: str, target: str) -> None:
    if not location.is_local:
        location.files.cp_file(location / source, location / target)
        return
    Path(location / target).parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(
            location / source, location / target
        )  # files are replaced whole, never changed in location
    except OSError:
        shutil.copyfile(location / source, location / target)
