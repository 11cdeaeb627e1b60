"""Filling a run: every row, on every split, with every seed."""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from tbrnet.decode.data.inputs import Inputs
from tbrnet.decode.models.catalog import Factory, build, check_decoder
from tbrnet.decode.review import review
from tbrnet.decode.rows import DecoderSpec, familiarity_key, keys_of, projection_key, rows_for
from tbrnet.decode.selection import choose_answer
from tbrnet.decode.settings import DecoderTraining, Running
from tbrnet.decode.trials import Task, Todo, TrialRunner
from tbrnet.features.protocol.leaks import DECODERS_SOURCE, TrainingProvenance
from tbrnet.features.protocol.planning import Planner
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runs.experiment_file import EXPERIMENT
from tbrnet.features.runs.run import (
    BASELINES,
    LEARNED,
    PROBE,
    REVIEW,
    TEMPORAL,
    THUMBNAILS,
    Manifest,
    Row,
    Run,
    RunSplit,
    Source,
)
from tbrnet.features.runs.scores import shown_videos
from tbrnet.features.runs.writer import RunWriter, check_destination
from tbrnet.features.runtime import cluster
from tbrnet.features.runtime.csv_files import csv_text
from tbrnet.features.runtime.devices import (
    free_bytes,
    pick_device,
)
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.spec import refuse_other_kind
from tbrnet.features.store.store import Store


def tasks_for(locations: Sequence[str | Path], protocol: Protocol) -> list[Task]:
    stores = [Store(location) for location in locations]
    for store in stores:
        refuse_other_kind(store.location, store.header.spec, protocol)
    inputs = Inputs(stores)
    provenance = [training for store in stores for training in store.header.provenance]
    planner = Planner(inputs.videos, protocol, provenance)
    plan = planner.plan(inputs.appearance(planner.compared) if planner.compared else None)
    return [Task(inputs, plan, split) for split in plan.splits]


def run_experiment(
    folder: Path,
    tasks: Sequence[Task],
    named: Mapping[str, DecoderTraining],
    running: Running,
    modules: Mapping[str, Factory],
    experiment: str,
    overwrite: bool,
) -> Run:
    """Train the trials that `folder` lacks.

    `named` gives each row's name and settings, and `experiment` is the text of its file.
    """
    check_destination(folder)
    # With a cluster, each worker picks its own device.
    device = running.device if running.scheduler else str(pick_device(running.device))
    rows, first = [], tasks[0]
    for name, settings in named.items():
        check_decoder(settings.decoder, modules)
        rows += rows_for(name, settings, first.inputs, first.split, modules.get(settings.decoder))
    splits = [_describe(task, folder) for task in tasks]
    manifest = Manifest.of([task.plan for task in tasks], splits, rows, running.seeds)
    if not running.scheduler:
        for row in rows:
            _check_memory(row, first, torch.device(device), modules)
    with ExitStack() as stack:
        writer = stack.enter_context(RunWriter.open(folder, manifest, overwrite))
        todo = _missing_trials(writer, modules)
        client = None
        if running.scheduler and todo:
            client = stack.enter_context(cluster.connect(running.scheduler))
        runner = TrialRunner(writer, device, modules, client)
        trials = (
            trial
            for task, split in zip(tasks, splits, strict=True)
            for trial in runner.run(task, split, todo)
        )
        for key, (trial, weights) in progress(trials, "Training", len(todo)):
            writer.put(key, trial, weights)
        return _finish(writer, tasks, experiment)


def _finish(writer: RunWriter, tasks: Sequence[Task], experiment: str) -> Run:
    """Select each split's answer, and write all that follows from the trials."""
    splits, answers = writer.manifest.splits, []
    if not writer.manifest.selected:
        for task, split in zip(tasks, splits, strict=True):
            labels, groups = task.plan.labels[task.split.val], task.plan.units[task.split.val]
            answers.append(choose_answer(writer.written(), split, labels, groups))
        writer.select(answers)
    run = writer.written()
    files = {
        THUMBNAILS: json.dumps(_thumbnails(tasks[0].inputs, shown_videos(run))),
        LEARNED: json.dumps([asdict(training) for training in _learned(tasks)]),
        REVIEW: csv_text(review(run, tasks)),
        EXPERIMENT: experiment,
    }
    needed = [keys_of(row, s, run.manifest.seeds) for row in run.manifest.rows for s in splits]
    return writer.finish(set[str]().union(*needed), files)


def _learned(tasks: Sequence[Task]) -> list[TrainingProvenance]:
    """Return what the run's decoders learned from, and what their encoders did."""
    learned = []
    for _, same_stores in itertools.groupby(tasks, key=lambda task: id(task.plan)):
        first, *others = same_stores
        parts = [part for task in (first, *others) for part in (task.split.train, task.split.val)]
        learned.append(first.plan.provenance(DECODERS_SOURCE, np.unique(np.concatenate(parts))))
        learned += [t for store in first.inputs.stores for t in store.header.provenance]
    return learned


def _missing_trials(writer: RunWriter, modules: Mapping[str, Factory]) -> Todo:
    todo: Todo = {}
    run = writer.written()
    for row, split, seed in writer.manifest.trials():
        is_whole = writer.has(row.key(split, seed))
        if row.decoder == TEMPORAL:
            is_whole &= writer.has(familiarity_key(row, split))
        elif row.decoder != PROBE:
            is_whole &= writer.has(projection_key(row, split))
        if not is_whole or (writer.overwrite and row.decoder in modules):  # it may read a file
            todo[row.key(split, seed)] = row, split, seed
        if not row.is_blend:
            continue
        for half in row.halves():
            key = half.key(split, seed)
            # A new blend needs its halves' validation scores, which format 1 did not keep.
            if writer.has(key) and (
                is_whole or run.trial(half, split, seed).val_scores is not None
            ):
                continue
            todo[key] = half, split, seed
    return todo


def _describe(task: Task, folder: Path) -> RunSplit:
    sources, seconds = [], None
    for store, rows in zip(task.inputs.stores, task.inputs.rows, strict=True):
        sources.append(Source.of(store.header, store.location, folder))
        if store.has_pictures:
            trained = [rows[task.plan.videos[index].name] for index in task.split.train]
            times, is_intact = store.salvage("times", trained)
            if len(times := times[is_intact]):
                seconds = round(float(np.median(times[:, -1, 1] - times[:, 0, 0])), 3)
    return RunSplit.of(task.plan, task.split, sources, seconds)


def _check_memory(
    row: Row, task: Task, device: torch.device, modules: Mapping[str, Factory]
) -> None:
    if row.decoder in (*BASELINES, *modules):
        return
    spec = DecoderSpec.of(row)
    settings, selection = spec.training, spec.selection
    width = settings.width or sum(selection.widths)
    with torch.device("meta"):
        weights = sum(p.numel() for p in build(settings, width, 2).parameters())
    copies = 6  # weights, gradients, the optimiser's state, the best epoch's, and kernels' own
    values = len(task.plan.videos) * (1 + spec.views) * selection.segments * width
    features = 4 * values * (2 if settings.retrain else 1)
    on_device = 4 * copies * weights
    if device.type == "cpu":
        on_device += features
    for place, needed in ((device, on_device), (torch.device("cpu"), features)):
        if needed > (free := free_bytes(place)):
            raise UserError(
                f"{row.name} has {weights / 1e6:,.0f} million weights and needs about "
                f"{needed / 2**30:,.1f} GiB with its features, but {place} has {free / 2**30:,.1f} "
                "GiB free. Lower --width or --hidden, or use the default preset."
            )


def _thumbnails(inputs: Inputs, names: list[str]) -> dict[str, str]:
    for store, rows in zip(inputs.stores, inputs.rows, strict=True):
        if store.has_pictures and (held := [name for name in names if name in rows]):
            pictures = store.salvage("thumbnail", [rows[name] for name in held])[0].tolist()
            return dict(zip(held, pictures, strict=True))
    return {}
