"""Filling a run from annotated recordings: every row, on every split, with every seed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path

from tbrnet.decode.data.inputs import Inputs, Selection
from tbrnet.decode.recordings.annotator import Annotator
from tbrnet.decode.recordings.finishing import annotation_of, best_by_margin
from tbrnet.decode.recordings.sequences import StoredRecordings
from tbrnet.decode.recordings.suggestions import annotate_next
from tbrnet.decode.recordings.tracks import Tracks
from tbrnet.decode.recordings.trials import SplitTrainer, members_of
from tbrnet.decode.rows import keys_of, segments_key, stored_rows
from tbrnet.decode.settings import DecoderTraining, Running
from tbrnet.features.dataset.recordings import recordings_of
from tbrnet.features.protocol.leaks import DECODERS_SOURCE
from tbrnet.features.protocol.recording_plan import (
    RecordingSplit,
    Stretch,
    Study,
    plan_recordings,
    study_of,
)
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runs.experiment_file import EXPERIMENT
from tbrnet.features.runs.run import (
    ANNOTATE_NEXT,
    ANSWER,
    LEARNED,
    PROBE,
    Manifest,
    Row,
    Run,
    RunSplit,
    Source,
)
from tbrnet.features.runs.writer import RunWriter, check_destination
from tbrnet.features.runtime.csv_files import csv_text
from tbrnet.features.runtime.devices import pick_device
from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.runtime.files import digest
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.spec import refuse_other_kind
from tbrnet.features.store.store import Store


def run_on_recordings(
    folder: Path,
    locations: Sequence[str | Path],
    protocol: Protocol,
    named: Mapping[str, DecoderTraining],
    running: Running,
    experiment: str,
    overwrite: bool,
) -> Run:
    """Train the trials that `folder` lacks. The other arguments are as for `run_experiment`."""
    check_destination(folder)
    if running.scheduler:
        raise OptionError("Decoders of recordings train on this machine. Leave out --scheduler.")
    stored, device = _open(locations, protocol), str(pick_device(running.device))
    stores, rows = stored.inputs.stores, []
    for name, settings in named.items():
        settings = replace(settings, retrain=True) if protocol.final else settings
        rows += stored_rows(name, settings.for_recordings(), Selection.of(stores, settings), {})
    provenance = [training for store in stores for training in store.header.provenance]
    study = study_of(recordings_of(stored.inputs.videos), protocol, provenance)
    splits = plan_recordings(study, protocol, provenance)
    sources = [Source.of(store.header, store.location, folder) for store in stores]
    manifest = Manifest(
        classes=study.behaviours,
        tracks=Tracks.of(study.behaviours, study.stretches).numbers,
        splits=[described(split, study, sources) for split in splits],
        rows=rows,
        seeds=running.seeds,
        notes=study.notes,
        failed=study.failed,
        data_set="",
    )
    with RunWriter.open(folder, manifest, overwrite) as writer:
        for split, own in zip(progress(splits, "Training"), manifest.splits, strict=True):
            missing = [row for row in rows if not _is_whole(writer, row, own)]
            trainer = SplitTrainer(writer, stored, split, own, device)
            trainer.train(missing)
            for trial in (trial for row in missing for trial in trainer.trials(row)):
                writer.put(*trial)
        writer.select([(_answer(writer.written(), split), 1.0) for split in manifest.splits])
        learned = [stretch for split in splits for stretch in split.learned]
        past = [study.provenance(DECODERS_SOURCE, learned, protocol), *provenance]
        annotator = Annotator.load(writer.written(), ANSWER)
        files = {
            LEARNED: json.dumps([asdict(training) for training in past]),
            ANNOTATE_NEXT: csv_text(annotate_next(annotator, stored, study)),
            EXPERIMENT: experiment,
        }
        needed = [keys_of(row, split, manifest.seeds) for row in rows for split in manifest.splits]
        return writer.finish(set[str]().union(*needed), files)


def _open(locations: Sequence[str | Path], protocol: Protocol) -> StoredRecordings:
    stores = [Store(location) for location in locations]
    for store in stores:
        refuse_other_kind(store.location, store.header.spec, protocol)
    (stride, _), *others = {(s.header.spec.sampling.stride, s.header.segments) for s in stores}
    if others or not stride:
        raise UserError("The stores differ in --stride or --segments. Extract them alike.")
    return StoredRecordings(Inputs(stores), stride)


def described(split: RecordingSplit, study: Study, sources: list[Source]) -> RunSplit:
    def contents(stretches: Sequence[Stretch]) -> list[object]:
        return [
            (s.recording.name, s.recording.video.identity, s.start, s.end, [*map(astuple, s.bouts)])
            for s in stretches
        ]

    def names(stretches: Sequence[Stretch]) -> list[str]:
        return list(dict.fromkeys(stretch.recording.name for stretch in stretches))

    parts = [contents(part) for part in (split.learned, split.train, split.val, split.test)]
    groups = study.groups()
    return RunSplit(
        number=split.number,
        key=digest([[source.spec.to_json() for source in sources], study.behaviours, parts]),
        sources=sources,
        n_train=len(names(split.train)),
        n_val=len(names(split.val)),
        failed=len(study.failed),
        videos=names(split.test),
        labels=[],
        groups=[str(groups[name]) for name in names(split.test)],
        clip_seconds=None,
        annotated=[annotation_of(stretch) for stretch in split.test],
    )


def _is_whole(writer: RunWriter, row: Row, split: RunSplit) -> bool:
    keys = [row.key(split, seed) for seed in range(writer.manifest.seeds)]
    return all(map(writer.has, [*keys, *(segments_key(own, split) for own in members_of(row))]))


def _answer(run: Run, split: RunSplit) -> Row:
    """Return the first decoder, unless another row clearly beats it on the validation stretches."""
    rows = sorted(run.manifest.rows, key=lambda row: row.decoder == PROBE)
    return rows[best_by_margin([run.trial(row, split, 0).chosen["merit"] or 0 for row in rows])]
