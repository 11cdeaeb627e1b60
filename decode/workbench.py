"""Filling a run: every row, on every split, with every seed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tbrnet.decode.blending import blended_cell
from tbrnet.decode.decoders import Factory, build
from tbrnet.decode.inputs import Inputs, Selection
from tbrnet.decode.narrowing import Narrowing
from tbrnet.decode.preparation import Narrowed, Preparation
from tbrnet.decode.settings import DECODERS, SMALL_SET, DecoderTraining, Running
from tbrnet.decode.training import Job, train_cell
from tbrnet.features import cluster
from tbrnet.features.dataset.plan import Plan, Split, make_plan
from tbrnet.features.definitions import code_digest
from tbrnet.features.devices import alone_on, free_bytes, map_on_cores, pick_device, use_one_core
from tbrnet.features.errors import OptionError, UserError
from tbrnet.features.outputs import digest
from tbrnet.features.progress import log, progress
from tbrnet.features.runs.run import (
    BLEND,
    PROBE,
    PROBE_SETTINGS,
    Arrays,
    Cell,
    Manifest,
    Row,
    Run,
    RunSplit,
    Source,
)
from tbrnet.features.runs.writer import RunWriter, check_destination
from tbrnet.features.settings import Protocol
from tbrnet.features.store.place import Place
from tbrnet.features.store.store import Store

NARROWING_SETTINGS = ("retrain", "selection", "width")


@dataclass(frozen=True)
class Task:
    """One split, with the stores that it reads."""

    inputs: Inputs
    plan: Plan
    split: Split


def tasks_for(locations: Sequence[str | Path], protocol: Protocol) -> list[Task]:
    stores = [Store(location) for location in locations]
    inputs = Inputs(stores)
    exposures = [exposure for store in stores for exposure in store.header.exposures]
    plan = make_plan(inputs.videos, protocol, exposures, inputs.appearance)
    return [Task(inputs, plan, split) for split in plan.splits]


def narrowing_key(row: Row, split: RunSplit) -> str:
    return digest([split.key, {name: row.settings[name] for name in NARROWING_SETTINGS}])


def settings_of(row: Row) -> DecoderTraining:
    known = {k: v for k, v in row.settings.items() if k in DecoderTraining.__dataclass_fields__}
    return DecoderTraining(decoder=row.decoder, **known)


def fill(
    folder: Path,
    tasks: Sequence[Task],
    named: Mapping[str, DecoderTraining],
    running: Running,
    modules: Mapping[str, Factory],
    overwrite: bool,
) -> Run:
    """Train the cells that `folder` lacks. `named` gives each row's name and settings."""
    check_destination(folder)
    # With a cluster, each worker picks its own device.
    device = running.device if running.scheduler else str(pick_device(running.device))
    rows = [row for name, own in named.items() for row in _rows(name, own, tasks[0], modules)]
    splits = [_describe(task, folder) for task in tasks]
    manifest = Manifest.of([task.plan for task in tasks], splits, rows, running.seeds)
    for row in rows if not running.scheduler else ():
        _check_memory(row, tasks[0], torch.device(device), modules)
    with ExitStack() as stack:
        writer = stack.enter_context(RunWriter.open(folder, manifest, overwrite))
        todo = _missing_cells(writer, modules)
        client = (
            running.scheduler and todo and stack.enter_context(cluster.connect(running.scheduler))
        )
        bench = _Bench(writer, device, modules, client or None)
        cells = (
            cell
            for task, split in zip(tasks, splits, strict=True)
            for cell in bench.run(task, split, todo)
        )
        for key, (cell, weights) in progress(cells, "Training", len(todo)):
            writer.put(key, cell, weights)
        shared = [narrowing_key(r, s) for r in rows for s in splits if r.decoder != PROBE]
        shared += [r.halves()[1].key(s, 0) for r in rows for s in splits if r.is_blend]
        return writer.finish(shared, lambda names: _thumbnails(tasks, names))


Todo = dict[str, tuple[Row, RunSplit, int]]  # cells by their keys


def _missing_cells(writer: RunWriter, modules: Mapping[str, Factory]) -> Todo:
    todo: Todo = {}
    run = Run(writer.folder, writer.manifest)
    for row, split, seed in writer.manifest.cells():
        is_whole = writer.has(row.key(split, seed))
        if row.decoder != PROBE:
            is_whole &= writer.has(narrowing_key(row, split))
        if not is_whole or (writer.overwrite and row.decoder in modules):  # it may read a file
            todo[row.key(split, seed)] = row, split, seed
        for half in row.halves() if row.is_blend else ():
            key = half.key(split, seed)
            if not writer.has(key) or (
                not is_whole and run.cell(half, split, seed).val_scores is None
            ):
                todo[key] = half, split, seed
    return todo


def check_decoder(name: str, modules: Mapping[str, Factory]) -> None:
    if name not in (known := (*DECODERS, *modules)):
        raise OptionError(f"--decoder is {name!r}; choose from {', '.join(known)}.")


def _rows(
    name: str, settings: DecoderTraining, task: Task, modules: Mapping[str, Factory]
) -> list[Row]:
    """Return a decoder's row, and then its blend with the probe if that is wanted."""
    check_decoder(settings.decoder, modules)
    inputs, split = task.inputs, task.split
    selection = Selection.of(inputs.stores, settings)
    settings = settings.resolved(len(split.train), sum(selection.widths), not len(split.test))
    values = asdict(settings) | {"selection": selection.to_json()}
    if settings.decoder == PROBE:
        return [
            Row(name=name, decoder=PROBE, settings={key: values[key] for key in PROBE_SETTINGS})
        ]
    for folded_in in ("decoder", "layers", "stores", "pool_segments", "use_views", "mirror"):
        del values[folded_in]
    mirror = settings.mirror
    if settings.use_views and any(inputs.mirrored_views(selection)):
        if mirror is None:  # format 1 mirrored its views unasked
            mirror = any(store.header.recipe.get("mirror") for store in inputs.stores)
        if not mirror:
            log.info(
                "The store's mirrored views are left out. If no class is a direction: --mirror."
            )
        values["mirror"] = mirror
    values["views"] = len(inputs.views(selection, bool(mirror))) if settings.use_views else 0
    if factory := modules.get(settings.decoder):
        values["code"] = code_digest(factory)
    elif settings.preset == "paper":
        values["dropout_on"] = "states"
    alone = Row(name=name, decoder=settings.decoder, settings=values | {"add_probe": False})
    blend = Row(name=name + BLEND, decoder=settings.decoder, settings=values)
    return [alone, blend] if settings.add_probe else [alone]


def _describe(task: Task, folder: Path) -> RunSplit:
    sources, seconds = [], None
    for store, rows in zip(task.inputs.stores, task.inputs.rows, strict=True):
        header, here = store.header, Place(folder)
        encoder = header.encoder_path and here.refer_to(store.place.follow(header.encoder_path))
        source = Source(
            name=here.refer_to(store.place.location),
            recipe=header.recipe,
            encoder_path=encoder,
            history=[exposure.summary() for exposure in header.exposures],
        )
        sources.append(source)
        if store.has_pictures:
            trained = [rows[task.plan.videos[index].name] for index in task.split.train]
            times, is_intact = store.salvage("times", trained)
            if len(times := times[is_intact]):
                seconds = round(float(np.median(times[:, -1, 1] - times[:, 0, 0])), 3)
    return RunSplit.of(task.plan, task.split, sources, seconds)


def _check_memory(
    row: Row, task: Task, device: torch.device, modules: Mapping[str, Factory]
) -> None:
    if row.decoder == PROBE or row.decoder in modules:
        return
    settings, selection = settings_of(row), Selection.from_json(row.settings["selection"])
    width = settings.width or sum(selection.widths)
    with torch.device("meta"):
        weights = sum(p.numel() for p in build(settings, width, 2).parameters())
    copies = 6  # weights, gradients, the optimiser's state, the best epoch's, and kernels' own
    values = len(task.plan.videos) * (1 + row.settings["views"]) * selection.segments * width
    features = 4 * values * (1 + bool(settings.retrain))
    on_device = 4 * copies * weights + features * (device.type == "cpu")
    for place, needed in ((device, on_device), (torch.device("cpu"), features)):
        if needed > (free := free_bytes(place)):
            raise UserError(
                f"{row.name} has {weights / 1e6:,.0f} million weights and needs about "
                f"{needed / 2**30:,.1f} GiB with its features, but {place} has {free / 2**30:,.1f} "
                "GiB free. Lower --width or --hidden, or use the default preset."
            )


def _thumbnails(tasks: Sequence[Task], names: list[str]) -> dict[str, str]:
    inputs = tasks[0].inputs
    for store, rows in zip(inputs.stores, inputs.rows, strict=True):
        if store.has_pictures and (held := [name for name in names if name in rows]):
            pictures = store.salvage("thumbnail", [rows[name] for name in held])[0].tolist()
            return dict(zip(held, pictures, strict=True))
    return {}


@dataclass(frozen=True)
class _Bench:
    writer: RunWriter
    device: str
    modules: Mapping[str, Factory]
    client: Any

    def run(
        self, task: Task, split: RunSplit, todo: Todo
    ) -> Iterator[tuple[str, tuple[Cell, Arrays]]]:
        """Yield one split's missing cells. Rows that read the same layers share their loading."""
        own = {key: (row, seed) for key, (row, at, seed) in todo.items() if at.key == split.key}
        waiting: dict[Selection, dict[str, tuple[Row, int]]] = {}
        for key, (row, seed) in own.items():
            if not row.is_blend:
                selection = Selection.from_json(row.settings["selection"])
                waiting.setdefault(selection, {})[key] = row, seed
        for selection, cells in waiting.items():
            with Preparation(task.inputs, selection, task.plan, task.split) as preparation:
                alike: dict[tuple[str, tuple[int, ...]], dict[str, tuple[Row, int]]] = {}
                for key, (row, seed) in cells.items():
                    if row.decoder == PROBE:
                        yield key, preparation.probe_cell(row.settings["retrain"])
                    else:
                        views = task.inputs.views(selection, row.settings.get("mirror", False))
                        kind = narrowing_key(row, split), tuple(views[: row.settings["views"]])
                        alike.setdefault(kind, {})[key] = row, seed
                for kind, group in alike.items():
                    yield from self._train(preparation, *kind, group)
        written = Run(self.writer.folder, self.writer.manifest)
        for key, (row, seed) in own.items():
            if row.is_blend:
                decoder, probe = (written.cell(half, split, seed) for half in row.halves())
                yield key, (blended_cell(decoder, probe, task.plan.labels[task.split.val]), {})

    def _train(
        self,
        preparation: Preparation,
        shared: str,
        views: Sequence[int],
        cells: dict[str, tuple[Row, int]],
    ) -> Iterator[tuple[str, tuple[Cell, Arrays]]]:
        settings = next(iter(cells.values()))[0].settings
        again = settings["retrain"] and len(preparation.split.val) > 0
        shape = settings["width"], views
        stored = None
        if self.writer.has(shared):  # other cells rest on it, and a new fit may differ in sign
            stored = Narrowing.from_arrays(
                Run(self.writer.folder, self.writer.manifest).weights(shared)
            )
        last = preparation.narrowed(*shape, with_val=again, with_test=True, given=stored)
        first, second = last, None
        if again:
            first, second = preparation.narrowed(*shape, with_val=False, with_test=False), last
        if stored is None:
            self.writer.put(shared, None, last.narrowing.to_arrays())

        classes = preparation.classes
        jobs = [
            (key, Job(settings_of(row), seed, classes, self.device, self.modules.get(row.decoder)))
            for key, (row, seed) in cells.items()
        ]
        if self.client:
            for _, result in cluster.spread(self.client, _work_alone, jobs, first, second):
                yield result
            return
        ours = [job for job in jobs if _takes_one_core(job[1], first)]
        yield from map_on_cores(lambda job: _work(job, first, second), ours)
        yield from (_work(job, first, second) for job in jobs if job not in ours)


def _takes_one_core(job: Job, data: Narrowed) -> bool:
    """Small cells train side by side. A user's module may draw from the one global stream."""
    is_small = len(data.train.labels) <= SMALL_SET and (job.settings.hidden or 0) <= 512
    return is_small and job.device == "cpu" and job.factory is None


def _work(
    job: tuple[str, Job], first: Narrowed, second: Narrowed | None
) -> tuple[str, tuple[Cell, Arrays]]:
    return job[0], train_cell(job[1], first, second)


def _work_alone(
    job: tuple[str, Job], first: Narrowed, second: Narrowed | None
) -> tuple[str, tuple[Cell, Arrays]]:
    """Train in one thread of a cluster's worker."""
    use_one_core()
    key, own = job
    device = pick_device(own.device)
    with alone_on(device):
        return _work((key, replace(own, device=str(device))), first, second)
