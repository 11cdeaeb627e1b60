"""`run`: the stages in order."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

from tbrnet.decode.experiment import run_experiment, tasks_for
from tbrnet.decode.models.catalog import check_decoder
from tbrnet.decode.recordings.experiment import run_on_recordings
from tbrnet.decode.report.page import Report, report, report_files
from tbrnet.decode.settings import DecoderTraining, Running
from tbrnet.decode.sweeps import rows_of
from tbrnet.extract.extraction import fill_store
from tbrnet.extract.settings import (
    DEFAULT_STRIDE,
    EncoderTraining,
    Extraction,
    Hardware,
    Reading,
    Variant,
)
from tbrnet.extract.store_encoder import Request
from tbrnet.extract.training.distributed import join_group
from tbrnet.extract.training.each_split import encoder_for_each_split
from tbrnet.extract.weights.catalog import is_name
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runs.experiment_file import experiment_text
from tbrnet.features.runs.writer import check_destination
from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.runtime.files import local_path
from tbrnet.features.runtime.options import Settings
from tbrnet.features.store.encoder_folder import ENCODER_FOLDER
from tbrnet.features.store.location import StoreLocation
from tbrnet.features.store.spec import TEST_ENCODERS
from tbrnet.features.store.store import Store, read_attributes


def run(
    videos: str | Path,
    out: str | Path,
    *,
    encoder: Choice | None = None,
    variant: Variant = Variant(),
    reading: Reading = Reading(),
    extraction: Extraction = Extraction(),
    hardware: Hardware = Hardware(),
    protocol: Protocol = Protocol(),
    training: DecoderTraining = DecoderTraining(),
    running: Running = Running(),
    train_encoder: EncoderTraining | None = None,
    overwrite: bool = False,
) -> Report:
    """Extract features, train a decoder and write a report. A repeated call resumes.

    Args:
        videos: A folder with a folder for each class, or a list of videos. With the protocol's
            `annotations`, a folder of long recordings.
        out: The folder that gets `features.zarr`, `run` and `report.html`.
        encoder: A name such as "dinov2", an encoder's folder, or your own `Encoder`.
        variant: Which form of a named encoder.
        reading: How videos are sampled and framed.
        extraction: What the store holds.
        hardware: Where stage one runs.
        protocol: The labels, groups and splits.
        training: The decoder, and how it is trained.
        running: How many seeds, and where they train.
        train_encoder: If given, each split gets an encoder that is trained so, and its own store.
        overwrite: Replace results that were made with other videos or settings.

    Returns:
        The report's table, its notes and its path.

    Example:
        >>> summary = tbrnet.run("videos", "out", encoder="dinov2")
        >>> summary.lines[0].top1
    """
    out = local_path(out)
    check_decoder(training.decoder, {})
    rows = rows_of(training, {}, protocol)
    if protocol.annotations:
        training.for_recordings()  # refuses what is for clips, before any costly work
    if train_encoder and (protocol.annotations or reading.stride):
        raise OptionError("--train-encoder is for clips: it takes no --annotations or --stride.")
    check_destination(out / "run")
    if extraction.refit and (out / "run" / "run.json").exists() and not overwrite:
        raise UserError(f"--refit would replace the scores in {out / 'run'}. Add --overwrite.")
    report_files(out / "report.html")
    own_store = out / "features.zarr"
    if not train_encoder:
        encoder, reading = _stage_one_defaults(
            own_store, encoder, reading, training.preset, protocol
        )
    request = Request(
        encoder=encoder, variant=variant, reading=reading, extraction=extraction, hardware=hardware
    )

    def extract() -> list[tuple[Path, Protocol]]:
        fill_store(list_videos(videos), own_store, request, protocol=protocol, overwrite=overwrite)
        return [(own_store, protocol)]

    def decode() -> Report:
        groups = {"protocol": protocol, "training": training, "running": running}
        experiment = _experiment(videos, request, Store(stores[0][0]), train_encoder, groups)
        if protocol.annotations:
            trained = run_on_recordings(
                out / "run", [own_store], protocol, rows, running, experiment, overwrite
            )
            return report(trained, out=out / "report.html")
        tasks = [task for store, own in stores for task in tasks_for([store], own)]
        trained = run_experiment(out / "run", tasks, rows, running, {}, experiment, overwrite)
        summary = report(trained, out=out / "report.html")
        listed = (video for task in tasks for video in task.inputs.videos)
        return replace(summary, failed={v.name: v.error for v in listed if v.status == "failed"})

    # Under torchrun, all processes train the encoders, and the main one does the rest.
    device = "cpu" if extraction.scheduler and not train_encoder else hardware.device
    with join_group(device) as context:
        if train_encoder:
            stores = encoder_for_each_split(
                videos, out, request, train_encoder, protocol, context, overwrite
            )
        else:
            stores = context.broadcast(extract)
        return context.broadcast(decode)


def _experiment(
    videos: str | Path,
    request: Request,
    store: Store,
    train_encoder: EncoderTraining | None,
    stage_two: Mapping[str, Settings],
) -> str:
    """Return the text of `experiment.toml`. What the call left to its store is spelled out."""
    encoder, path, spec = request.encoder, store.header.encoder_path, store.header.spec
    if not train_encoder:
        is_named = path in (None, ENCODER_FOLDER)
        encoder = spec.encoder if is_named else Path(store.location.follow(str(path)))
    stored = spec.settings()

    def as_stored(group: type[Settings]) -> Settings:
        return group(**{own.name: stored.get(own.name, own.default) for own in fields(group)})

    groups = {
        "variant": as_stored(Variant),
        "reading": as_stored(Reading),
        "extraction": as_stored(Extraction),
        "train_encoder": train_encoder,
    }
    arguments = {"videos": Path(videos), "encoder": encoder}
    return experiment_text("run", arguments, {**groups, **stage_two})


def _stage_one_defaults(
    store: Path, encoder: Choice | None, reading: Reading, preset: str, protocol: Protocol
) -> tuple[Choice | None, Reading]:
    """Apply the preset to a new store. One that is begun keeps its own settings."""
    if encoder is None and preset == "tiny":
        encoder = "tiny"
    if "header" not in (read_attributes(StoreLocation(store)) or {}):
        if protocol.annotations:
            reading = replace(reading, stride=reading.stride or DEFAULT_STRIDE)
        is_untrained = encoder is None or is_name(encoder)  # others know how they must be fed
        return encoder, reading.for_preset(preset) if is_untrained else reading
    header = Store(store).header
    name = header.spec.encoder
    if encoder is None and name in TEST_ENCODERS and not header.provenance:
        raise UserError(
            f"{store} holds features of the test encoder {name}, which has random weights. For "
            f"real scores, give another folder as OUT. To go on with them, give --encoder {name}."
        )
    return encoder, reading
