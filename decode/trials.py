"""Training one split's trials, so that they share all the work that they can."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tbrnet.decode.data.inputs import Inputs, Selection
from tbrnet.decode.data.projection import stored_projection
from tbrnet.decode.models.catalog import Factory
from tbrnet.decode.models.probe import blended_trial
from tbrnet.decode.preparation import Preparation, ProjectedSplit
from tbrnet.decode.rows import DecoderSpec, familiarity_key, projection_key
from tbrnet.decode.settings import SMALL_SET
from tbrnet.decode.training import Job, train_trial
from tbrnet.features.protocol.plan import Plan, Split
from tbrnet.features.runs.run import PROBE, TEMPORAL, Arrays, Row, RunSplit, Trial
from tbrnet.features.runs.writer import RunWriter
from tbrnet.features.runtime import cluster
from tbrnet.features.runtime.devices import alone_on, map_on_cores, pick_device, use_one_core


@dataclass(frozen=True)
class Task:
    """One split, with the stores that it reads."""

    inputs: Inputs
    plan: Plan
    split: Split


Todo = dict[str, tuple[Row, RunSplit, int]]  # trials by their keys


@dataclass(frozen=True)
class TrialRunner:
    """Trains trials here, or with `client` on a Dask cluster."""

    writer: RunWriter
    device: str
    modules: Mapping[str, Factory]
    client: Any

    def run(
        self, task: Task, split: RunSplit, todo: Todo
    ) -> Iterator[tuple[str, tuple[Trial, Arrays]]]:
        """Yield one split's missing trials. Rows that read the same layers share their loading."""
        own = {key: (row, seed) for key, (row, at, seed) in todo.items() if at.key == split.key}
        waiting: dict[Selection, dict[str, tuple[Row, int]]] = {}
        for key, (row, seed) in own.items():
            if not row.is_blend:
                selection = DecoderSpec.of(row).selection
                waiting.setdefault(selection, {})[key] = row, seed
        for selection, trials in waiting.items():
            with Preparation(task.inputs, selection, task.plan, task.split) as preparation:
                alike: dict[tuple[str, tuple[int, ...]], dict[str, tuple[Row, int]]] = {}
                for key, (row, seed) in trials.items():
                    spec = DecoderSpec.of(row)
                    if row.decoder == PROBE:
                        yield key, preparation.probe_trial(bool(spec.training.retrain))
                    elif row.decoder == TEMPORAL:
                        arrays = {n: x.numpy() for n, x in vars(preparation.familiarity()).items()}
                        self.writer.put(familiarity_key(row, split), None, arrays)
                        yield key, preparation.temporal_trial(bool(spec.training.retrain))
                    else:
                        views = task.inputs.views(selection, bool(spec.training.mirror))
                        kind = projection_key(row, split), tuple(views[: spec.views])
                        alike.setdefault(kind, {})[key] = row, seed
                for kind, group in alike.items():
                    yield from self._train(preparation, *kind, group)
        written = self.writer.written()
        for key, (row, seed) in own.items():
            if row.is_blend:
                decoder, probe = (written.trial(half, split, seed) for half in row.halves())
                yield key, (blended_trial(decoder, probe, task.plan.labels[task.split.val]), {})

    def _train(
        self,
        preparation: Preparation,
        shared: str,
        views: Sequence[int],
        trials: dict[str, tuple[Row, int]],
    ) -> Iterator[tuple[str, tuple[Trial, Arrays]]]:
        settings = DecoderSpec.of(next(iter(trials.values()))[0]).training
        again = bool(settings.retrain) and len(preparation.split.val) > 0
        shape = settings.width or 0, views
        stored = None
        if self.writer.has(shared):  # other trials rest on it, and a new fit may differ in sign
            stored = stored_projection(self.writer.written().weights(shared))
        last = preparation.projected(*shape, with_val=again, with_test=True, given=stored)
        first, second = last, None
        if again:
            first, second = preparation.projected(*shape, with_val=False, with_test=False), last
        if stored is None:
            self.writer.put(shared, None, last.projection.to_arrays())

        classes = preparation.classes
        jobs = [
            (
                key,
                Job(
                    DecoderSpec.of(row).training,
                    seed,
                    classes,
                    self.device,
                    self.modules.get(row.decoder),
                ),
            )
            for key, (row, seed) in trials.items()
        ]
        if self.client:
            for _, result in cluster.spread(self.client, _work_alone, jobs, first, second):
                yield result
            return
        ours = [job for job in jobs if _takes_one_core(job[1], first)]
        yield from map_on_cores(lambda job: _work(job, first, second), ours)
        yield from (_work(job, first, second) for job in jobs if job not in ours)


def _takes_one_core(job: Job, data: ProjectedSplit) -> bool:
    """Small trials train side by side. A user's module may draw from the one global stream."""
    is_small = len(data.train.labels) <= SMALL_SET and (job.settings.hidden or 0) <= 512
    return is_small and job.device == "cpu" and job.factory is None


def _work(
    job: tuple[str, Job], first: ProjectedSplit, second: ProjectedSplit | None
) -> tuple[str, tuple[Trial, Arrays]]:
    return job[0], train_trial(job[1], first, second)


def _work_alone(
    job: tuple[str, Job], first: ProjectedSplit, second: ProjectedSplit | None
) -> tuple[str, tuple[Trial, Arrays]]:
    """Train in one thread of a cluster's worker."""
    use_one_core()
    key, own = job
    device = pick_device(own.device)
    with alone_on(device):
        return _work((key, replace(own, device=str(device))), first, second)
