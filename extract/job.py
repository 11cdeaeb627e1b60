"""The extraction job: bring a store up to date with the videos."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tbrnet.extract import custom, sourcing
from tbrnet.extract.calibration import calibrate
from tbrnet.extract.drift import comparable, library_versions, refuse_drift
from tbrnet.extract.encoders.base import Encoder
from tbrnet.extract.encoders.catalog import local_model
from tbrnet.extract.encoders.saved import Sourced
from tbrnet.extract.inference import Inference
from tbrnet.extract.recipes import (
    CODE,
    new_recipe,
    refuse_other_settings,
    starts_anew,
    stored_settings,
)
from tbrnet.extract.remote import Order, extract_on, versions_on
from tbrnet.extract.settings import DEFAULT_ENCODER, Extraction, Hardware, Reading, Variant
from tbrnet.extract.sourcing import Choice, settings_in
from tbrnet.extract.upgrade import Upgrade, mend_pictures
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.sampling import UNSTATED, Sampling
from tbrnet.features.dataset.frames import frame_files
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.leaks import Exposure
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.video import Video
from tbrnet.features.devices import pick_device
from tbrnet.features.errors import OptionError, UserError, VideoError, some
from tbrnet.features.progress import log, progress
from tbrnet.features.store.generations import keep_generation
from tbrnet.features.store.header import Header
from tbrnet.features.store.writer import ENCODER_FOLDER, Extracted, Filled, Writer
from tbrnet.features.threads import write_behind

WRITE_BATCH = 32
FEW_VIDEOS = 40  # a warm start fitted on fewer is outgrown by
OUTGROWN = 5  # this many times as many

#: Sees the videos and the encoder's past before any costly work, and may refuse.
Check = Callable[[Sequence[Video], Sequence[Exposure], Writer, Readers], object]


def extract_features(
    videos: str | Path,
    store: str | Path,
    *,
    encoder: Choice | None = None,
    variant: Variant = Variant(),
    reading: Reading = Reading(),
    extraction: Extraction = Extraction(),
    hardware: Hardware = Hardware(),
    overwrite: bool = False,
) -> Filled:
    """Store the features of every video that `store` lacks.

    Settings that are left out are the store's own. A video that can't be read is reported in the
    result, and the others go on. `overwrite` lets a refit, or your own encoder after an edit,
    replace the features that the store has.
    """
    settings = encoder, variant, reading, extraction, hardware
    return fill_store(list_videos(videos), store, *settings, overwrite=overwrite)


def fill_store(
    listed: Sequence[Video],
    store: str | Path,
    encoder: Choice | None = None,
    variant: Variant = Variant(),
    reading: Reading = Reading(),
    extraction: Extraction = Extraction(),
    hardware: Hardware = Hardware(),
    check: Check | None = None,
    *,
    overwrite: bool = False,
) -> Filled:
    # With a cluster, each worker picks its own device.
    device = pick_device("cpu" if extraction.scheduler else hardware.device)
    encoder = local_model(encoder) or encoder
    sourcing.refuse_ambiguous(encoder)
    described = {} if encoder is None else sourcing.describe(encoder)
    code = custom.code_of(encoder) if isinstance(encoder, Encoder) else None
    with (
        Writer.open(store) as writer,
        Readers.feeding(device, hardware.workers) as readers,
    ):
        source: Sourced | None = None
        if writer.is_begun and not starts_anew(writer, encoder, code, overwrite):
            wanted = variant.given() | reading.given() | stored_settings(extraction) | described
            refuse_other_settings(writer, wanted, encoder, extraction.mirror)
            recipe, exposures = writer.header.recipe, writer.header.exposures
        else:
            source = sourcing.obtain(DEFAULT_ENCODER if encoder is None else encoder, variant)
            recipe, exposures = new_recipe(source, code, reading, extraction), source.exposures
            _mention_stored_flow(listed[0], Sampling.from_json(recipe))
        listed = identify(listed, writer.videos, with_flow=recipe["flow"] == "precomputed")
        if check:
            check(listed, exposures, writer, readers)

        if source is None and _wants_refit(writer, len(listed), extraction):
            source = sourcing.obtain(recipe["encoder"], Variant(**settings_in(recipe, Variant)))
        encoding = _Encoding(writer, encoder, code, extraction.scheduler, hardware, readers)
        if source is not None:
            encoding.inference = _begin(writer, source, recipe, listed, readers, overwrite)
            del source  # frees the kernels that the fast path has replaced
        return _said(_fill(writer, listed, encoding))


def _fill(writer: Writer, listed: Sequence[Video], encoding: _Encoding) -> Filled:
    """Encode the rows that lack features or were misread, and mend what is damaged."""

    def wanting(videos: Sequence[Video]) -> tuple[list[int], list[int]]:
        lost = {row for name in writer.large_arrays() for row in writer.marked_lost.get(name, ())}
        rows = [row for row, video in enumerate(videos) if video.present and video.content]
        rows.sort(key=lambda row: (videos[row].file, videos[row].start or 0))
        todo = [row for row in rows if videos[row].status != "done"]
        return todo, [row for row in rows if row in lost and videos[row].status == "done"]

    at_hand = comparable(writer, listed)
    upgrade = Upgrade.of(writer, at_hand, encoding.readers)
    # With nothing to add, a user's encoder is still compared: its old features may not come back.
    if any(wanting(writer.planned(listed))) or upgrade.misread or encoding.code:
        unchanged = {row: video for row, video in at_hand.items() if row not in upgrade.misread}
        _admit_versions(writer, unchanged, encoding)
    writer.update(listed)
    misread = upgrade.apply(writer)
    todo, damaged = wanting(writer.videos)
    for rows, write, what in (
        (todo, writer.record, "Extracting"),
        (damaged, writer.mend, "Mending"),
    ):
        if rows:
            results = encoding.map([(row, writer.videos[row]) for row in rows])
            write_behind(write, progress(results, what, len(rows)), WRITE_BATCH)
    mend_pictures(writer, encoding.readers)
    return replace(writer.summary(todo), misread=misread)


def _admit_versions(writer: Writer, unchanged: dict[int, Video], encoding: _Encoding) -> None:
    """Record the libraries that are about to write, once they are known to fit those that have."""
    versions = encoding.versions | ({CODE: encoding.code} if encoding.code else {})
    if not any(video.status == "done" for video in writer.videos):
        writer.note(versions=[versions])
    elif versions not in writer.versions:
        refuse_drift(writer, unchanged, encoding.one, versions)
        writer.note(versions=[*writer.versions, versions])


def _said(filled: Filled) -> Filled:
    if filled.changed:
        log.info(f"Extracted again, as their files have changed: {some(filled.changed)}.")
    if filled.absent:
        log.warning(
            f"Absent now, of the videos in {filled.store}: {some(filled.absent)}. "
            "Their features are kept, but new runs leave them out until they are listed again."
        )
    if filled.mended:
        log.info(f"Mended what was damaged of {some(filled.mended)}.")
    return filled


def _mention_stored_flow(video: Video, sampling: Sampling) -> None:
    path = Path(video.path)
    if sampling.flow not in (None, "precomputed") and path.is_dir() and frame_files(path).u:
        log.info(f"Computing {sampling.flow} flow. To read the flow images: --flow precomputed.")


def _wants_refit(writer: Writer, videos: int, extraction: Extraction) -> bool:
    header = writer.header
    if header.encoder_path != ENCODER_FOLDER:
        if extraction.refit:
            raise OptionError(f"{writer.place} has no warm start of its own to --refit.")
        return False
    if extraction.refit or not header.recipe["weights"]:  # empty: a refit was interrupted
        return True
    fitted = len(header.fitted_on)
    if extraction.keep_fit and not header.keep_fit:
        writer.set_header(replace(header, keep_fit=True))
    elif fitted < FEW_VIDEOS and videos >= OUTGROWN * max(fitted, 2) and not header.keep_fit:
        raise UserError(
            f"{writer.place}'s warm start was fitted on {fitted} videos, and there are now "
            f"{videos:,}. Give --refit to fit it on them and extract everything again, which "
            "usually scores better, or --keep-fit to go on with it."
        )
    return False


def _begin(
    writer: Writer,
    source: Sourced,
    recipe: dict[str, Any],
    videos: Sequence[Video],
    readers: Readers,
    overwrite: bool,
) -> Inference:
    """Fit the encoder if it needs that, and write the store's header."""
    path = writer.place.refer_to(source.folder) if source.folder else None
    device = torch.device(readers.device)
    if not source.weights:
        reading = Reading(**settings_in(UNSTATED | recipe, Reading))
        source, path = sourcing.fit(source, videos, reading, readers), ENCODER_FOLDER
        if writer.is_begun and source.weights == recipe["weights"]:  # the features stand
            sourcing.keep_with(writer, source)
            writer.set_header(replace(writer.header, fitted_on=source.fitted_on))
            return sourcing.inference_for(recipe, source.network, device)
    recipe = recipe | {"weights": source.weights}
    calibrated_on: list[str] = []
    if recipe["precision"] == "int8":
        exact = sourcing.inference_for(recipe | {"calibration": ()}, source.network, device)
        recipe["calibration"], calibrated_on = calibrate(exact, videos, readers)
        del exact
    inference = sourcing.inference_for(recipe, source.network, device)
    # Only now, with all that can fail behind it, does the store give up what it has.
    if path == ENCODER_FOLDER:
        with sourcing.staged(writer, source):
            if writer.is_begun:
                _retire(writer, overwrite)
    elif writer.is_begun:
        writer.clear()
    header = Header(
        recipe=recipe,
        segments=recipe["segments"],
        feature=inference.feature,
        extra=inference.extra,
        views=recipe["views"],
        encoder_path=path,
        exposures=source.exposures,
        fitted_on=source.fitted_on,
        calibrated_on=calibrated_on,
    )
    writer.set_header(header)
    return inference


def _retire(writer: Writer, overwrite: bool) -> None:
    """Set the warm start aside for the runs that rest on it, and its features with it."""
    header = writer.header
    writer.repair()
    if header.recipe["weights"]:  # empty: an interrupted refit has done this
        kept = keep_generation(writer, with_features=not overwrite)
        log.info(f"The old warm start{'' if overwrite else ', with its features,'} is in {kept}.")
    writer.forget(range(len(writer.videos)))
    writer.set_header(replace(header, recipe=header.recipe | {"weights": ""}))


@dataclass
class _Encoding:
    """The store's encoder, here or on a cluster. It is loaded when it is first needed."""

    writer: Writer
    choice: Choice | None
    code: str | None  # of the user's own encoder
    scheduler: str | None
    hardware: Hardware
    readers: Readers
    inference: Inference | None = None
    is_checked: bool = False

    @cached_property
    def versions(self) -> dict[str, str]:
        return versions_on(self.scheduler) if self.scheduler else library_versions()

    def one(self, video: Video) -> Extracted | VideoError:
        ((_, result),) = self.map([(0, video)])
        return result

    def map(
        self, videos: Sequence[tuple[int, Video]]
    ) -> Iterator[tuple[int, Extracted | VideoError]]:
        if not (self.inference or self.is_checked):
            self._load()
        if self.scheduler:
            folder = self._folder()
            choice = None if folder else self.choice
            recipe = self.writer.header.recipe
            order = Order(recipe, folder, choice, self.hardware, self.versions, self.code)
            return extract_on(self.scheduler, order, videos)
        assert self.inference
        clips = self.readers.map([video for _, video in videos], self.inference.sampling)
        return zip([row for row, _ in videos], self.inference.map(clips), strict=True)

    def _folder(self) -> str | None:
        path = self.writer.header.encoder_path
        return path and self.writer.place.follow(path)

    def _load(self) -> None:
        writer, header = self.writer, self.writer.header
        source = sourcing.reopen(header.recipe, self._folder(), self.choice)
        if source.folder and header.encoder_path not in (None, ENCODER_FOLDER):  # it may have moved
            writer.set_header(replace(header, encoder_path=writer.place.refer_to(source.folder)))
        if not self.scheduler:
            device = torch.device(self.readers.device)
            self.inference = sourcing.inference_for(header.recipe, source.network, device)
        self.is_checked = True
