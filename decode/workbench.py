"""Filling a run: every row, on every split, with every seed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tbrnet.decode.decoders import Factory, build
from tbrnet.decode.inputs import Inputs, Selection
from tbrnet.decode.preparation import Narrowed, Preparation
from tbrnet.decode.settings import DECODERS, SMALL_SET, DecoderTraining, Running
from tbrnet.decode.training import Job, train_cell
from tbrnet.features import cluster
from tbrnet.features.dataset.plan import Plan, Split, make_plan
from tbrnet.features.devices import free_bytes, map_on_cores, pick_device, use_one_core
from tbrnet.features.errors import OptionError, UserError
from tbrnet.features.outputs import code_digest, digest
from tbrnet.features.progress import progress
from tbrnet.features.runs.run import PROBE, Arrays, Cell, Manifest, Row, Run, RunSplit, Source
from tbrnet.features.runs.writer import RunWriter, check_destination
from tbrnet.features.settings import Protocol
from tbrnet.features.store.place import Place
from tbrnet.features.store.store import Store

PROBE_SETTINGS = ("retrain", "selection")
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
    pictured = next((number for number, s in enumerate(stores) if s.has_pictures), None)

    def looks(videos: Sequence[Any]) -> Any:
        rows = [inputs.rows[pictured or 0][video.name] for video in videos]
        return None if pictured is None else stores[pictured].read("look", rows)

    plan = make_plan(inputs.videos, protocol, exposures, looks)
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
    rows = [_row(name, settings, tasks[0], modules) for name, settings in named.items()]
    splits = [_describe(task, folder) for task in tasks]
    manifest = Manifest.of([task.plan for task in tasks], splits, rows, running.seeds)
    for row in rows if not running.scheduler else ():
        _check_memory(row, tasks[0], torch.device(device), modules)
    with ExitStack() as stack:
        writer = stack.enter_context(RunWriter.open(folder, manifest, overwrite))
        shared = {narrowing_key(r, s) for r in rows for s in splits if r.decoder != PROBE}
        todo = writer.todo() | {
            row.key(split, seed)
            for row, split, seed in manifest.cells()
            if (overwrite and row.decoder in modules)  # its code may have changed
            or (row.decoder != PROBE and not writer.has(narrowing_key(row, split)))
        }
        client = (
            running.scheduler and todo and stack.enter_context(cluster.connect(running.scheduler))
        )
        bench = _Bench(writer, todo, device, modules, client or None)
        cells = (
            c for task, split in zip(tasks, splits, strict=True) for c in bench.run(task, split)
        )
        for key, (cell, weights) in progress(cells, "Training", len(todo)):
            writer.put(key, cell, weights)
        return writer.finish(list(shared), lambda names: _thumbnails(tasks, names))


def check_decoder(name: str, modules: Mapping[str, Factory]) -> None:
    if name not in (known := (*DECODERS, *modules)):
        raise OptionError(f"--decoder is {name!r}; choose from {', '.join(known)}.")


def _row(name: str, settings: DecoderTraining, task: Task, modules: Mapping[str, Factory]) -> Row:
    check_decoder(settings.decoder, modules)
    selection, split = Selection.of(task.inputs.stores, settings), task.split
    settings = settings.resolved(len(split.train), sum(selection.widths), not len(split.test))
    values = asdict(settings) | {"selection": selection.to_json()}
    values["views"] = task.inputs.views(selection) if settings.use_views else 0
    for folded_in in ("decoder", "layers", "stores", "pool_segments", "use_views"):
        del values[folded_in]
    if settings.decoder == PROBE:
        values = {setting: values[setting] for setting in PROBE_SETTINGS}
    elif factory := modules.get(settings.decoder):
        values |= {"code": code_digest(factory), "add_probe": False}
    return Row(name=name, decoder=settings.decoder, settings=values)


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
            times = store.read("times", [rows[task.plan.videos[i].name] for i in task.split.train])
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
            pictures = store.read("thumbnail", [rows[name] for name in held]).tolist()
            return dict(zip(held, pictures, strict=True))
    return {}


@dataclass(frozen=True)
class _Bench:
    writer: RunWriter
    todo: set[str]
    device: str
    modules: Mapping[str, Factory]
    client: Any

    def run(self, task: Task, split: RunSplit) -> Iterator[tuple[str, tuple[Cell, Arrays]]]:
        """Yield one split's missing cells. Rows that read the same layers share their loading."""
        waiting: dict[Selection, dict[str, tuple[Row, int]]] = {}
        for row, own, seed in self.writer.manifest.cells():
            if own.key == split.key and (key := row.key(split, seed)) in self.todo:
                selection = Selection.from_json(row.settings["selection"])
                waiting.setdefault(selection, {})[key] = row, seed
        for selection, cells in waiting.items():
            with Preparation(task.inputs, selection, task.plan, task.split) as preparation:
                alike: dict[tuple[str, int], dict[str, tuple[Row, int]]] = {}
                for key, (row, seed) in cells.items():
                    if row.decoder == PROBE:
                        yield key, preparation.probe_cell(row.settings["retrain"])
                    else:
                        kind = narrowing_key(row, split), row.settings["views"]
                        alike.setdefault(kind, {})[key] = row, seed
                for (shared, _), group in alike.items():
                    yield from self._train(preparation, shared, group)

    def _train(
        self, preparation: Preparation, shared: str, cells: dict[str, tuple[Row, int]]
    ) -> Iterator[tuple[str, tuple[Cell, Arrays]]]:
        settings = next(iter(cells.values()))[0].settings
        again = settings["retrain"] and len(preparation.split.val) > 0
        shape = settings["width"], settings["views"]
        first = preparation.narrowed(*shape, with_val=False, with_test=not again)
        second = preparation.narrowed(*shape, with_val=True, with_test=True) if again else None
        narrowing = vars((second or first).narrowing)
        self.writer.put(shared, None, {k: x.numpy() for k, x in narrowing.items() if x is not None})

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
    return _work((key, replace(own, device=str(pick_device(own.device)))), first, second)
