"""`evaluate --annotations`: a model's scores on recordings that it has not learned from."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np

from tbrnet.decode.recordings.experiment import described
from tbrnet.decode.recordings.sequences import Segments
from tbrnet.extract.settings import Hardware
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.annotations import label_key
from tbrnet.features.dataset.recordings import Recording, recordings_of
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.leaks import TrainingProvenance, refuse_learned
from tbrnet.features.protocol.recording_plan import RecordingSplit, Stretch, Study, study_of
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runs.run import Manifest, Run, Trial
from tbrnet.features.runs.writer import RunWriter
from tbrnet.features.runtime.devices import pick_device
from tbrnet.features.runtime.errors import OptionError, UserError, VideoError, some
from tbrnet.prediction.bundle import learned_by
from tbrnet.prediction.decoders import model_row, row_named
from tbrnet.prediction.encoders import by_fingerprint
from tbrnet.prediction.recordings import Encode, RecordingModel, timed
from tbrnet.prediction.stored import StoredFeatures


def score_recordings(
    run: Run,
    source: StoredFeatures | Sequence[Video],
    out: Path,
    protocol: Protocol,
    decoder: str | None,
    encoders: Sequence[Choice],
    hardware: Hardware,
    overwrite: bool,
) -> Run:
    """Write a run with one split, which has only test stretches. See `evaluate`."""
    model, learned = RecordingModel.load(run, decoder), learned_by(run)
    encode: Encode
    with ExitStack() as stack:
        if isinstance(source, StoredFeatures):
            recordings, encode = recordings_of(source.videos), model.from_store(source)
        else:
            device = pick_device(hardware.device)
            readers = stack.enter_context(Readers.feeding(device, hardware.workers))
            voter = model.voter(run, by_fingerprint(encoders, run), readers)
            recordings = recordings_of([w for v in source for w in _windows(timed(v, voter))])
            encode = voter.encode
        names = {s.recording.name for s in _tested(recordings, protocol, learned)[1]}
        answers: dict[str, Segments] = {}
        for index, recording in enumerate(recordings):
            try:
                if recording.name in names:
                    recordings[index], answers[recording.name] = model.probabilities(
                        recording, encode
                    )
            except VideoError as error:
                failed = replace(recording.video, status="failed", error=str(error))
                recordings[index] = replace(recording, video=failed)
    study, tested = _tested(recordings, protocol, learned)  # now with what each window shows
    tested = _in_models_words(tested, run.manifest.classes, study.notes)

    split = RecordingSplit(number=1, learned=[], train=[], val=[], test=tested)
    manifest = Manifest(
        classes=run.manifest.classes,
        tracks=run.manifest.tracks,
        splits=[described(split, study, list(model.layers.sources.values()))],
        rows=[model_row(run, row_named(run, decoder))],
        seeds=1,
        notes=study.notes,
        failed=study.failed,
        data_set="",
    )
    intervals = []
    for stretch in tested:
        own = answers[stretch.recording.name].within(stretch.start, stretch.end)
        found = model.annotator.tracks.intervals(own.features, own.edges)
        intervals.append([list(astuple(interval)) for interval in found])
    scores = np.zeros((0, len(manifest.classes)), np.float32)
    with RunWriter.open(out, manifest, overwrite) as writer:
        trial = Trial(scores=scores, val_top1=None, val_loss=None, intervals=intervals)
        writer.put(manifest.rows[0].key(manifest.splits[0], 0), trial, {})
        return writer.finish()


def _windows(recording: Recording) -> list[Video]:
    return [recording.video] if recording.video.status == "failed" else recording.windows


def _tested(
    recordings: Sequence[Recording], protocol: Protocol, learned: Sequence[TrainingProvenance]
) -> tuple[Study, list[Stretch]]:
    """Return the stretches to score: a given split's test part, or all."""
    study = study_of(recordings, protocol, learned)
    tested = study.stretches
    if study.parts or protocol.split:
        if protocol.split not in study.parts and (protocol.split or len(study.parts) > 1):
            raise OptionError(f"Give --split as one of the recordings': {some(study.parts, 10)}.")
        parts = study.parts[protocol.split or min(study.parts)]
        part = "test" if "test" in parts.values() else "val"
        tested = [stretch for stretch in tested if parts[stretch.recording.name] == part]
        if not tested:
            raise UserError("The recordings have a split, but no test part. Give them without it.")
        study.notes.append(f"Only the {part} part of the recordings is scored.")
    videos = list({stretch.recording.name: stretch.recording.video for stretch in tested}.values())
    refuse_learned(videos, [study.keys[video.name] for video in videos], learned)
    return study, tested


def _in_models_words(tested: list[Stretch], known: list[str], notes: list[str]) -> list[Stretch]:
    """Spell behaviours as the model does. Those that it lacks become background."""
    spelled = {label_key(name): name for name in known}
    labels = {bout.label for stretch in tested for bout in stretch.bouts}
    unknown = sorted(label for label in labels if label_key(label) not in spelled)
    if labels and len(unknown) == len(labels):
        raise UserError(
            f"The model knows none of these behaviours ({some(unknown, 10)}), only "
            f"{some(known, 10)}. Name them alike."
        )
    if unknown:
        notes.append(
            f"The model lacks the behaviours {some(unknown, 30)}: they count as background."
        )
    if absent := [name for name in known if label_key(name) not in map(label_key, labels)]:
        notes.append(f"The recordings lack the model's behaviours {some(absent, 30)}.")
    return [
        replace(
            stretch,
            bouts=[
                replace(bout, label=spelled[label_key(bout.label)])
                for bout in stretch.bouts
                if bout.label not in unknown
            ],
        )
        for stretch in tested
    ]
