"""Letting a store grow under other libraries only if they still make the same features."""

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import av
import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from tbrnet import __version__
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import UserError, VideoError
from tbrnet.features.progress import log
from tbrnet.features.store.store import Store
from tbrnet.features.store.writer import Extracted

SAMPLE_VIDEOS = 64  # from which the spread of the features is taken
TRIES = 3  # videos to try, where one can't be read
# How far a layer may move, as a share of the spread between segments or of its own length. From
# OpenCV 4 to 5 a Res-C3D's layers move by about 0.1 of the spread, DINOv2's motion by up to 0.4.
USUAL = 0.3, 0.02
LOOSE = 0.6, 0.02  # an image model that is shown pictures of flow
TIGHT = 0.05, 0.002  # float32 with no flow, where only rounding and resizing differ

type Encode = Callable[[Video], Extracted | VideoError]


def library_versions() -> dict[str, str]:
    """Return the version of everything that lies between a file and its features."""
    versions = {
        "tbrnet": __version__,
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "av": av.__version__,
        "opencv": cv2.__version__,
    }
    for name in ("timm", "transformers"):  # slow to import
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def comparable(store: Store, listed: Sequence[Video]) -> dict[int, Video]:
    """Return, by row, the stored videos whose files are still to be had."""
    done = {row: video for row, video in enumerate(store.videos) if video.status == "done"}
    files = {video.identity: video for video in listed if video.content}
    if store.videos_folder and files.keys().isdisjoint(v.identity for v in done.values()):
        last = (replace(v, path=str(Path(store.videos_folder, v.file))) for v in done.values())
        there = [video for video in last if video.present and Path(video.path).exists()]
        with_flow = store.header.recipe["flow"] == "precomputed"
        found = identify(there[:SAMPLE_VIDEOS], done.values(), with_flow=with_flow)
        files = {video.identity: video for video in found if video.status != "failed"}
    return {row: files[v.identity] for row, v in done.items() if v.identity in files}


def refuse_drift(
    store: Store, candidates: Mapping[int, Video], encode: Encode, versions: Mapping[str, str]
) -> None:
    """Encode one of `candidates` again, and refuse if its row holds clearly other features."""
    rows = np.array(sorted(candidates), np.intp)
    rows = rows[:: len(rows) // SAMPLE_VIDEOS + 1]
    stored, is_intact = store.salvage("features", rows)
    rows, stored = rows[is_intact], stored[is_intact].astype(np.float32)
    # A still video would hide a change in the flow, so the liveliest goes first.
    for index in np.argsort(-stored.var(axis=1).sum(axis=1), kind="stable")[:TRIES]:
        video = candidates[rows[index]]
        if isinstance(fresh := encode(video), VideoError):
            continue
        if layer := _moved_layer(store, stored, int(index), fresh.arrays["features"]):
            raise _refusal(store, video, layer, versions)
        return
    log.warning(
        f"{store.place} was not written by these versions ({_changes(store, versions)}), and none "
        "of its videos is at hand to check that they give the same features."
    )


def _moved_layer(
    store: Store, stored: NDArray[np.float32], index: int, fresh: NDArray[np.float16]
) -> str | None:
    """`stored` is (video, segment, width), and `fresh` should equal the one at `index`."""
    if fresh.shape != stored.shape[1:]:
        return "features"
    recipe = store.header.recipe
    is_steady = recipe["flow"] is None and recipe["precision"] == "float32"
    is_image_model = recipe["encoder"].partition(":")[0] in ("dinov2", "timm")
    for part in store.header.parts():
        limits = LOOSE if is_image_model and part.name == "motion_pool" else USUAL
        of_spread, of_length = TIGHT if is_steady else limits
        columns = slice(part.start, part.start + part.width)
        held = stored[..., columns]
        centred = held - held.mean(axis=(0, 1))
        spread = max(_size(centred), _size(centred[index]))
        allowed = max(of_spread * spread, of_length * _size(held[index]))
        if _size(fresh[:, columns] - held[index]) > allowed:
            return part.name
    return None


def _size(values: NDArray[np.floating]) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _changes(store: Store, versions: Mapping[str, str]) -> str:
    if not store.versions:
        return "it does not record which did"
    then = store.versions[-1]
    return "; ".join(
        f"{name} was {then.get(name, 'absent')} and is {version}"
        for name, version in versions.items()
        if then.get(name) != version
    )


def _refusal(store: Store, video: Video, layer: str, versions: Mapping[str, str]) -> UserError:
    return UserError(
        f"{video.name} now gives other {layer} values than {store.place} holds for it, so the "
        f"libraries or the encoder's code have changed ({_changes(store, versions)}). Features "
        "that differ never share a store: extract into a new one, or go back to the versions that "
        "wrote it. It still serves train-decoder and export as it is."
    )
