"""Letting a store grow only by the same settings, encoder and, in effect, libraries."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.models.base import Encoder
from tbrnet.extract.settings import Variant
from tbrnet.extract.store_encoder import Request, StoreEncoder
from tbrnet.extract.weights import custom, loading
from tbrnet.extract.weights.catalog import is_name, local_model
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import UserError, VideoError
from tbrnet.features.runtime.progress import log
from tbrnet.features.store.encoder_folder import ENCODER_FOLDER
from tbrnet.features.store.store import Store
from tbrnet.features.store.writer import Writer

CODE = "encoder code"  # among a store's versions

SAMPLE_VIDEOS = 64  # from which the spread of the features is taken
TRIES = 3  # videos to try, where one can't be read
# How far a layer may move, as a share of the spread between segments or of its own length. From
# OpenCV 4 to 5 a Res-C3D's layers move by about 0.1 of the spread, DINOv2's motion by up to 0.4.
USUAL = 0.3, 0.02
LOOSE = 0.6, 0.02  # an image model that is shown pictures of flow
TIGHT = 0.05, 0.002  # float32 with no flow, where only rounding and resizing differ


def starts_anew(writer: Writer, encoder: Choice | None, code: str | None, overwrite: bool) -> bool:
    """Whether the user's own encoder has changed since it made the store, and may replace it."""
    spec = writer.header.spec
    if not (code and isinstance(encoder, Encoder)) or spec.encoder != custom.name_of(encoder):
        return False
    known = [spec.code, *(versions.get(CODE) for versions in writer.versions)]
    if not loading.has_weights_of(spec, loading.load_encoder(encoder, Variant())):
        what = "weights, sampling or code"
    elif custom.is_edited(code, known):
        what = "code or attributes"
    else:
        return False
    if not overwrite:
        raise UserError(
            f"{writer.location} holds features that were made otherwise: {type(encoder).__name__} "
            f"has other {what} now. Use a new store, or give overwrite=True to replace them."
        )
    return True


def refuse_other_settings(writer: Writer, request: Request) -> None:
    """Name each setting that differs from what the store's features were made with."""
    spec, encoder = writer.header.spec, request.encoder
    if not spec.is_extracted:
        raise UserError(f"{writer.location} holds imported features. Extract into a new store.")
    wanted = request.variant.given() | request.reading.given() | request.extraction.stored()
    if encoder is not None:
        wanted |= loading.describe(encoder)
    if spec.sampling.flow is None:
        wanted.pop("flow", None)
    if spec.views and request.extraction.mirror is not None:
        wanted["mirror"] = request.extraction.mirror
    if isinstance(encoder, Encoder):
        del wanted["weights"]  # `starts_anew` has compared them
    elif local_model(encoder):  # its folder may have moved: the weights decide
        wanted["encoder"] = spec.encoder
        found = loading.load_encoder(str(encoder), Variant())
        if not loading.has_weights_of(spec, found):
            wanted["weights"] = found.weights
    elif is_name(encoder) and writer.header.encoder_path not in (None, ENCODER_FOLDER):
        wanted["weights"] = f"those of the plain {encoder}"
    held = spec.settings()
    differences = [
        f"{name} is {held.get(name)} in the store and {value} here"
        for name, value in wanted.items()
        if held.get(name) != value
    ]
    if differences:
        raise UserError(
            f"{writer.location} holds features that were made otherwise: {'; '.join(differences)}. "
            "Features that differ never share a store: use a new one, or leave the option out."
        )


def admit_versions(writer: Writer, unchanged: Mapping[int, Video], encoder: StoreEncoder) -> None:
    """Record the libraries that are about to write, once they are known to fit those that have."""
    versions = dict(encoder.versions)
    if encoder.code:
        versions[CODE] = encoder.code
    if not any(video.status == "done" for video in writer.videos):
        writer.note(versions=[versions])
    elif versions not in writer.versions:
        refuse_drift(writer, unchanged, encoder, versions)
        writer.note(versions=[*writer.versions, versions])


def comparable(store: Store, listed: Sequence[Video]) -> dict[int, Video]:
    """Return, by row, the stored videos whose files are still to be had."""
    done = {row: video for row, video in enumerate(store.videos) if video.status == "done"}
    files = {video.identity: video for video in listed if video.content}
    if store.videos_folder and files.keys().isdisjoint(v.identity for v in done.values()):
        last = (replace(v, path=str(Path(store.videos_folder, v.file))) for v in done.values())
        there = [video for video in last if video.present and Path(video.path).exists()]
        with_flow = store.header.spec.sampling.flow == "precomputed"
        found = identify(there[:SAMPLE_VIDEOS], done.values(), with_flow=with_flow)
        files = {video.identity: video for video in found if video.status != "failed"}
    return {row: files[v.identity] for row, v in done.items() if v.identity in files}


def refuse_drift(
    store: Store,
    candidates: Mapping[int, Video],
    encoder: StoreEncoder,
    versions: Mapping[str, str],
) -> None:
    """Encode one of `candidates` again, and refuse if its row holds clearly other features."""
    rows = np.array(sorted(candidates), np.intp)
    rows = rows[:: len(rows) // SAMPLE_VIDEOS + 1]
    stored, is_intact = store.salvage("features", rows)
    rows, stored = rows[is_intact], stored[is_intact].astype(np.float32)
    # A still video would hide a change in the flow, so the liveliest goes first.
    for index in np.argsort(-stored.var(axis=1).sum(axis=1), kind="stable")[:TRIES]:
        video = candidates[rows[index]]
        if isinstance(fresh := encoder.one(video), VideoError):
            continue
        if layer := _moved_layer(store, stored, int(index), fresh.arrays["features"]):
            raise _refusal(store, video, layer, versions)
        return
    log.warning(
        f"{store.location} was not written by these versions ({_changes(store, versions)}), and "
        "none of its videos is at hand to check that they give the same features."
    )


def _moved_layer(
    store: Store, stored: NDArray[np.float32], index: int, fresh: NDArray[np.float16]
) -> str | None:
    """`stored` is (video, segment, width), and `fresh` should equal the one at `index`."""
    if fresh.shape != stored.shape[1:]:
        return "features"
    spec = store.header.spec
    is_steady = spec.sampling.flow is None and spec.precision == "float32"
    is_image_model = spec.encoder.partition(":")[0] in ("dinov2", "timm")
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
        f"{video.name} now gives other {layer} values than {store.location} holds for it, so the "
        f"libraries or the encoder's code have changed ({_changes(store, versions)}). Features "
        "that differ never share a store: extract into a new one, or go back to the versions that "
        "wrote it. It still serves train-decoder and export as it is."
    )
