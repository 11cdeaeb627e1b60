"""The extraction job: bring a store up to date with the videos."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tbrnet.extract import sourcing
from tbrnet.extract.calibration import calibrate
from tbrnet.extract.encoders.catalog import is_name, local_model, variant_of
from tbrnet.extract.encoders.saved import Sourced
from tbrnet.extract.inference import Inference
from tbrnet.extract.remote import Order, extract_on
from tbrnet.extract.settings import DEFAULT_ENCODER, Extraction, Hardware, Reading, Variant
from tbrnet.extract.sourcing import Choice, settings_in
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.sampling import UNSTATED, Sampling
from tbrnet.features.dataset.frames import frame_files
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.leaks import Exposure
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.video import Video
from tbrnet.features.devices import pick_device
from tbrnet.features.errors import OptionError, UserError, VideoError
from tbrnet.features.progress import log, progress
from tbrnet.features.store.header import Header, has_mirrors, refuse_other_recipe
from tbrnet.features.store.writer import ENCODER_FOLDER, Extracted, Filled, Writer
from tbrnet.features.threads import write_behind

WRITE_BATCH = 32
FEW_VIDEOS = 40  # a warm start fitted on fewer is outgrown by
OUTGROWN = 5  # this many times as many
DEFAULTS = {"precision": "float32", "views": 0, "all_layers": False}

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
) -> Filled:
    """Store the features of every video that `store` lacks.

    Settings that are left out are the store's own. A video that can't be read is reported in the
    result, and the others go on.
    """
    return fill_store(list_videos(videos), store, encoder, variant, reading, extraction, hardware)


def fill_store(
    listed: Sequence[Video],
    store: str | Path,
    encoder: Choice | None = None,
    variant: Variant = Variant(),
    reading: Reading = Reading(),
    extraction: Extraction = Extraction(),
    hardware: Hardware = Hardware(),
    check: Check | None = None,
) -> Filled:
    # With a cluster, each worker picks its own device.
    device = pick_device("cpu" if extraction.scheduler else hardware.device)
    encoder = local_model(encoder) or encoder
    sourcing.refuse_ambiguous(encoder)
    stored = {name: value for name, value in extraction.given().items() if name in DEFAULTS}
    wanted = variant.given() | reading.given() | stored
    wanted |= {} if encoder is None else sourcing.describe(encoder)
    with (
        Writer.open(store) as writer,
        Readers.feeding(device, hardware.workers) as readers,
    ):
        source: Sourced | None = None
        if writer.is_begun:
            recipe, exposures = writer.header.recipe, writer.header.exposures
            if recipe.get("flow") is None:
                wanted.pop("flow", None)
            if not writer.has_pictures:
                raise UserError(f"{store} holds imported features. Extract into a new store.")
            if local_model(encoder):  # its folder may have moved: the weights decide
                weights = sourcing.obtain(str(encoder), Variant()).weights
                wanted |= {"encoder": recipe["encoder"], "weights": weights}
            elif is_name(encoder) and writer.header.encoder_path not in (None, ENCODER_FOLDER):
                wanted["weights"] = f"those of the plain {encoder}"
            if recipe["views"] and extraction.mirror is not None:
                wanted["mirror"] = extraction.mirror
            refuse_other_recipe(UNSTATED | recipe | {"mirror": has_mirrors(recipe)}, wanted, store)
        else:
            source = sourcing.obtain(DEFAULT_ENCODER if encoder is None else encoder, variant)
            sampling = sourcing.sampling_for(source.network, reading)
            recipe = {"encoder": source.name, "weights": source.weights} | DEFAULTS | stored
            recipe |= variant_of(source.network) | sampling.to_json()
            if recipe["views"]:
                recipe["mirror"] = bool(extraction.mirror)
            exposures = source.exposures
            _mention_stored_flow(listed[0], sampling)
        listed = identify(listed, writer.videos, with_flow=recipe["flow"] == "precomputed")
        if check:
            check(listed, exposures, writer, readers)

        if writer.is_begun and _wants_refit(writer, len(listed), extraction):
            source = sourcing.obtain(recipe["encoder"], Variant(**settings_in(recipe, Variant)))
        inference = None
        if source is not None:
            inference = _begin(writer, source, recipe, listed, readers, device)
            del source  # frees the kernels that the fast path has replaced
        writer.update(listed)
        rows = [r for r in writer.rows().values() if writer.videos[r].status != "done"]
        rows.sort(key=lambda row: (writer.videos[row].file, writer.videos[row].start or 0))
        todo = [row for row in rows if writer.videos[row].content]
        if todo:
            where = extraction.scheduler, hardware, readers
            results = _results(writer, todo, inference, encoder, *where)
            write_behind(writer.record, progress(results, "Extracting", len(todo)), WRITE_BATCH)
        return writer.summary(todo)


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
    device: torch.device,
) -> Inference:
    """Fit the encoder if it needs that, and write the store's header."""
    path = writer.place.refer_to(source.folder) if source.folder else None
    if not source.weights:
        source = sourcing.fit(
            source, videos, Reading(**settings_in(UNSTATED | recipe, Reading)), readers
        )
        if writer.is_begun:  # only now, with the new fit in hand, do the old features go
            writer.forget(range(len(writer.videos)))
            writer.set_header(replace(writer.header, recipe=recipe | {"weights": ""}))
        sourcing.keep_with(writer, source)
        path = ENCODER_FOLDER
    recipe = recipe | {"weights": source.weights}
    calibrated_on: list[str] = []
    if recipe["precision"] == "int8":
        exact = sourcing.inference_for(recipe | {"calibration": ()}, source.network, device)
        recipe["calibration"], calibrated_on = calibrate(exact, videos, readers)
        del exact
    inference = sourcing.inference_for(recipe, source.network, device)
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


def _results(
    writer: Writer,
    rows: list[int],
    inference: Inference | None,
    choice: Choice | None,
    scheduler: str | None,
    hardware: Hardware,
    readers: Readers,
) -> Iterator[tuple[int, Extracted | VideoError]]:
    header, videos = writer.header, [writer.videos[row] for row in rows]
    folder = header.encoder_path and writer.place.follow(header.encoder_path)
    if inference is None:
        source = sourcing.reopen(header.recipe, folder, choice)
        if source.folder and folder and header.encoder_path != ENCODER_FOLDER:  # it may have moved
            writer.set_header(replace(header, encoder_path=writer.place.refer_to(source.folder)))
            folder = str(Path(source.folder).resolve())
        if not scheduler:
            device = torch.device(readers.device)
            inference = sourcing.inference_for(header.recipe, source.network, device)
        del source
    if inference is None or scheduler:
        order = Order(header.recipe, folder, None if folder else choice, hardware)
        return extract_on(str(scheduler), order, list(zip(rows, videos, strict=True)))
    return zip(rows, inference.map(readers.map(videos, inference.sampling)), strict=True)
