"""The extraction job: bring a store up to date with the videos."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from tbrnet.extract.compatibility import (
    admit_versions,
    comparable,
    refuse_other_settings,
    starts_anew,
)
from tbrnet.extract.inference.calibration import calibrate
from tbrnet.extract.inference.engine import Inference
from tbrnet.extract.models.base import Encoder
from tbrnet.extract.rereading import Upgrade, mend_pictures
from tbrnet.extract.settings import DEFAULT_ENCODER, Extraction, Hardware, Reading, Variant
from tbrnet.extract.store_encoder import Request, StoreEncoder
from tbrnet.extract.survey import sign
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.windows import in_windows, with_spans
from tbrnet.extract.weights import custom, loading, saved
from tbrnet.extract.weights.catalog import local_model, variant_of
from tbrnet.extract.weights.loading import Choice
from tbrnet.extract.weights.saved import LoadedEncoder
from tbrnet.extract.weights.warm_start import fitted
from tbrnet.features.dataset.frames import frame_files
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.recordings import recordings_of
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.planning import Planner
from tbrnet.features.protocol.recording_plan import plan_recordings, study_of
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runtime.devices import pick_device
from tbrnet.features.runtime.errors import OptionError, UserError, some
from tbrnet.features.runtime.progress import log, progress
from tbrnet.features.runtime.threads import write_behind
from tbrnet.features.store.encoder_folder import ENCODER_FOLDER
from tbrnet.features.store.generations import keep_generation
from tbrnet.features.store.header import Header
from tbrnet.features.store.spec import FeatureSpec, Sampling, refuse_other_kind
from tbrnet.features.store.writer import Filled, Writer

WRITE_BATCH = 32
FEW_VIDEOS = 40  # a warm start fitted on fewer is outgrown by
OUTGROWN = 5  # this many times as many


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
    """Store the features of every video that a store lacks.

    Settings that are left out are the store's own. A video that can't be read is reported in the
    result, and the others go on.

    Args:
        videos: A folder of videos, or a list of them.
        store: The store's folder, or its `s3://` address. It is begun if there is none.
        encoder: A name such as "dinov2", an encoder's folder, or your own `Encoder`.
        variant: Which form of a named encoder.
        reading: How videos are sampled and framed. With a `stride`, they are long recordings.
        extraction: What the store holds.
        hardware: Where the work runs.
        overwrite: Let a refit, or your own encoder after an edit, replace the store's features.

    Returns:
        The counts, and the videos that failed, changed or went absent.

    Example:
        >>> filled = tbrnet.extract_features("videos", "features.zarr", encoder="dinov2")
        >>> filled.added, filled.failed
    """
    request = Request(
        encoder=encoder, variant=variant, reading=reading, extraction=extraction, hardware=hardware
    )
    return fill_store(list_videos(videos), store, request, overwrite=overwrite)


def fill_store(
    listed: Sequence[Video],
    store: str | Path,
    request: Request,
    *,
    protocol: Protocol | None = None,
    overwrite: bool = False,
) -> Filled:
    """Bring `store` up to date. A `protocol` that can't be met is refused before costly work."""
    # With a cluster, each worker picks its own device.
    device = pick_device("cpu" if request.extraction.scheduler else request.hardware.device)
    choice = local_model(request.encoder) or request.encoder
    request = replace(request, encoder=choice)
    loading.refuse_ambiguous(choice)
    if choice is not None:
        loading.describe(choice)  # an unknown one must not leave an empty store behind
    code = custom.code_of(choice) if isinstance(choice, Encoder) else None
    with (
        Writer.open(store) as writer,
        Readers.feeding(device, request.hardware.workers) as readers,
    ):
        source: LoadedEncoder | None = None
        if writer.is_begun and not starts_anew(writer, choice, code, overwrite):
            refuse_other_settings(writer, request)
            spec, provenance = writer.header.spec, writer.header.provenance
        else:
            source = loading.load_encoder(
                DEFAULT_ENCODER if choice is None else choice, request.variant
            )
            spec, provenance = _new_spec(source, code, request), source.provenance
            _mention_stored_flow(listed[0], spec.sampling)
        listed = identify(listed, writer.videos, with_flow=spec.sampling.flow == "precomputed")
        if spec.sampling.stride:
            listed, spans = with_spans(listed, writer.spans, spec.sampling, readers)
            writer.note(spans={content: list(span) for content, span in spans.items()})
            listed = in_windows(listed, spans, spec.sampling)
        if protocol is not None and (protocol.annotations or spec.sampling.stride):
            refuse_other_kind(writer.location, spec, protocol)
            study = study_of(recordings_of(listed), protocol, provenance)
            plan_recordings(study, protocol, provenance)
        elif protocol is not None:
            signed = listed
            if any(training.signatures for training in provenance):
                signed = sign(listed, request.reading, readers, writer.videos)
            Planner(signed, protocol, provenance).plan()

        if source is None and _wants_refit(writer, len(listed), request.extraction):
            source = loading.load_encoder(spec.encoder, Variant(**spec.variant))
        encoder = StoreEncoder(writer, request, code, readers)
        if source is not None:
            encoder.inference = _begin(writer, source, spec, listed, readers, overwrite)
            del source  # frees the kernels that the fast path has replaced
        filled = _fill(writer, listed, encoder)
    _log_changes(filled)
    return filled


def _new_spec(source: LoadedEncoder, code: str | None, request: Request) -> FeatureSpec:
    extraction = request.extraction
    return FeatureSpec(
        encoder=source.name,
        weights=source.weights,
        variant=variant_of(source.network),
        sampling=loading.sampling_for(source.network, request.reading),
        mirror=bool(extraction.mirror) if extraction.views else None,
        revisions=source.revisions,
        code=code,
        **extraction.stored(),
    )


def _fill(writer: Writer, listed: Sequence[Video], encoder: StoreEncoder) -> Filled:
    """Encode the rows that lack features or were misread, and mend what is damaged."""

    def wanting(videos: Sequence[Video]) -> tuple[list[int], list[int]]:
        lost = {row for name in writer.large_arrays() for row in writer.marked_lost.get(name, ())}
        rows = [row for row, video in enumerate(videos) if video.present and video.content]
        rows.sort(key=lambda row: (videos[row].file, videos[row].start or 0))
        todo = [row for row in rows if videos[row].status != "done"]
        return todo, [row for row in rows if row in lost and videos[row].status == "done"]

    at_hand = comparable(writer, listed)
    upgrade = Upgrade.of(writer, at_hand, encoder.readers)
    # With nothing to add, a user's encoder is still compared: its old features may not come back.
    if any(wanting(writer.planned(listed))) or upgrade.misread or encoder.code:
        unchanged = {row: video for row, video in at_hand.items() if row not in upgrade.misread}
        admit_versions(writer, unchanged, encoder)
    writer.update(listed)
    misread = upgrade.apply(writer)
    todo, damaged = wanting(writer.videos)
    for rows, write, what in (
        (todo, writer.record, "Extracting"),
        (damaged, writer.mend, "Mending"),
    ):
        if rows:
            results = encoder.map([(row, writer.videos[row]) for row in rows])
            write_behind(write, progress(results, what, len(rows)), WRITE_BATCH)
    mend_pictures(writer, encoder.readers)
    return replace(writer.summary(todo), misread=misread)


def _log_changes(filled: Filled) -> None:
    if filled.changed:
        log.info(f"Extracted again, as their files have changed: {some(filled.changed)}.")
    if filled.absent:
        log.warning(
            f"Absent now, of the videos in {filled.store}: {some(filled.absent)}. "
            "Their features are kept, but new runs leave them out until they are listed again."
        )
    if filled.mended:
        log.info(f"Mended what was damaged of {some(filled.mended)}.")


def _mention_stored_flow(video: Video, sampling: Sampling) -> None:
    path = Path(video.path)
    if sampling.flow not in (None, "precomputed") and path.is_dir() and frame_files(path).u:
        log.info(f"Computing {sampling.flow} flow. To read the flow images: --flow precomputed.")


def _wants_refit(writer: Writer, videos: int, extraction: Extraction) -> bool:
    header = writer.header
    if header.encoder_path != ENCODER_FOLDER:
        if extraction.refit:
            raise OptionError(f"{writer.location} has no warm start of its own to --refit.")
        return False
    if extraction.refit or not header.spec.weights:  # empty: a refit was interrupted
        return True
    fitted = len(header.fitted_on)
    if extraction.keep_fit and not header.keep_fit:
        writer.set_header(replace(header, keep_fit=True))
    elif fitted < FEW_VIDEOS and videos >= OUTGROWN * max(fitted, 2) and not header.keep_fit:
        raise UserError(
            f"{writer.location}'s warm start was fitted on {fitted} videos, and there are now "
            f"{videos:,}. Give --refit to fit it on them and extract everything again, which "
            "usually scores better, or --keep-fit to go on with it."
        )
    return False


def _begin(
    writer: Writer,
    source: LoadedEncoder,
    spec: FeatureSpec,
    videos: Sequence[Video],
    readers: Readers,
    overwrite: bool,
) -> Inference:
    """Fit the encoder if it needs that, and write the store's header."""
    path = writer.location.refer_to(source.folder) if source.folder else None
    device = torch.device(readers.device)
    if not source.weights:
        source, path = fitted(source, videos, spec.sampling, readers), ENCODER_FOLDER
        if writer.is_begun and source.weights == spec.weights:  # the features stand
            saved.keep_with(writer, source)
            writer.set_header(replace(writer.header, fitted_on=source.fitted_on))
            return Inference.for_spec(spec, source.network, device)
    spec = replace(spec, weights=source.weights)
    calibrated_on: list[str] = []
    if spec.precision == "int8":
        exact = Inference.for_spec(replace(spec, calibration=()), source.network, device)
        calibration, calibrated_on = calibrate(exact, videos, readers)
        spec = replace(spec, calibration=calibration)
        del exact
    inference = Inference.for_spec(spec, source.network, device)
    # Only now, with all that can fail behind it, does the store give up what it has.
    if path == ENCODER_FOLDER:
        with saved.staged(writer, source):
            if writer.is_begun:
                _retire(writer, overwrite)
    elif writer.is_begun:
        writer.clear()
    header = Header(
        spec=spec,
        segments=spec.sampling.segments,
        feature=inference.feature,
        extra=inference.extra,
        views=spec.views,
        encoder_path=path,
        provenance=source.provenance,
        fitted_on=source.fitted_on,
        calibrated_on=calibrated_on,
    )
    writer.set_header(header)
    return inference


def _retire(writer: Writer, overwrite: bool) -> None:
    """Set the warm start aside for the runs that rest on it, and its features with it."""
    header = writer.header
    writer.repair()
    if header.spec.weights:  # empty: an interrupted refit has done this
        kept = keep_generation(writer, with_features=not overwrite)
        log.info(f"The old warm start{'' if overwrite else ', with its features,'} is in {kept}.")
    writer.forget(range(len(writer.videos)))
    writer.set_header(replace(header, spec=replace(header.spec, weights="")))
