"""`train-encoder`: train stage one on one split, and score its own classifiers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tbrnet.extract.settings import EncoderTraining, Hardware, Reading, Variant
from tbrnet.extract.survey import surveyed_plan
from tbrnet.extract.training import checkpoint, teacher
from tbrnet.extract.training.checkpoint import (
    Checkpoint,
    as_begun,
    holds_whole,
    recall,
    refuse_other_training,
    remember,
)
from tbrnet.extract.training.data import ClipCache, cache_folder
from tbrnet.extract.training.distributed import DistributedContext, join_group
from tbrnet.extract.training.learner import Learner, classifiers, held_out_scores, trial_of
from tbrnet.extract.training.loop import Data, DivergedError, Trainer
from tbrnet.extract.training.recipe import recipe_for
from tbrnet.extract.training.start import NOTHING, Start, check_starts, start_from
from tbrnet.extract.training.teacher import Targets
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights import saved
from tbrnet.extract.weights.catalog import variant_of
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.protocol.plan import Plan
from tbrnet.features.protocol.planning import Planner, unlabelled_plan
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runs.experiment_file import EXPERIMENT, experiment_text
from tbrnet.features.runs.run import Manifest, Row, Run, RunSplit, Source
from tbrnet.features.runs.writer import RunWriter, check_destination
from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.runtime.files import digest, local_path
from tbrnet.features.runtime.progress import log
from tbrnet.features.store.spec import FeatureSpec


def train_encoder(
    videos: str | Path,
    folder: str | Path,
    *,
    encoder: str | None = None,
    variant: Variant = Variant(),
    reading: Reading = Reading(),
    training: EncoderTraining = EncoderTraining(),
    protocol: Protocol = Protocol(),
    hardware: Hardware = Hardware(),
    overwrite: bool = False,
) -> Run:
    """Train an encoder on one split, and score its own classifiers. A repeated call resumes.

    Args:
        videos: A folder of videos, or a list of them.
        folder: It becomes an encoder that `extract_features` takes, and a run.
        encoder: "res-c3d", the default, or "c3d", "tiny", "stinp-1" or "stinp-2".
        variant: Which form of it.
        reading: How videos are sampled and framed. The encoder keeps this.
        training: The recipe, the start and any teacher.
        protocol: The labels, groups and splits. The first split is used, unless it names another.
        hardware: Where the work runs.
        overwrite: Replace an encoder that was trained on other videos or settings.

    Returns:
        The run, with a row for each of the encoder's classifiers.

    Example:
        >>> tbrnet.train_encoder("videos", "encoder", training=tbrnet.EncoderTraining(epochs=4))
        >>> tbrnet.extract_features("videos", "features.zarr", encoder="encoder")
    """
    if reading.stride or protocol.annotations:
        raise OptionError(
            "An encoder trains on clips, so it takes no --stride or --annotations. "
            "Give it a list of cuts: path, start, end and label."
        )
    folder = local_path(folder)
    check_starts(folder, training)
    with ExitStack() as stack:
        context = stack.enter_context(join_group(hardware.device))
        context.broadcast(lambda: check_destination(folder))
        readers = stack.enter_context(Readers.feeding(context.device, hardware.workers))
        listed = list_videos(videos)
        if not overwrite:
            training, reading = context.broadcast(lambda: as_begun(folder, training, reading))
        start = start_from(encoder, variant, reading, training)
        job = _Job(folder, start, training, protocol, context, readers)
        known, plan = context.broadcast(lambda: job.prepare(listed, reading, overwrite))

        names, split = classifiers(start.network, plan), job.described(plan)
        rows = [Row(name=name, decoder=name, settings=job.settings) for name in names]
        writer = None
        if context.is_main:
            manifest = Manifest.of([plan], [split], rows, seeds=1)
            writer = stack.enter_context(RunWriter.open(folder, manifest, overwrite))
            remember(folder, known)
        if context.broadcast(lambda: job.needs_training(plan, writer, overwrite)):
            trainer = job.train(plan, job.targets(plan, reading, hardware))
            if writer:
                scores = held_out_scores(trainer.learner, plan, readers, context.device)
                for row in rows:
                    trial = trial_of(row.name, scores, plan, trainer.state.history)
                    writer.put(row.key(split, 0), trial, {})
        experiment = experiment_text(
            "train-encoder",
            {"videos": Path(videos), "encoder": encoder},
            {"variant": variant, "reading": reading, "training": training, "protocol": protocol},
        )
        return context.broadcast(lambda: _finish(writer, experiment))


class _Job:
    """What a training is made of, before its videos are known."""

    def __init__(
        self,
        folder: Path,
        start: Start,
        training: EncoderTraining,
        protocol: Protocol,
        context: DistributedContext,
        readers: Readers,
    ) -> None:
        self.folder, self.start, self.training, self.protocol = folder, start, training, protocol
        self.context, self.readers, network = context, readers, start.network
        is_pretrained = start.origin != NOTHING
        self.recipe = recipe_for(training, network.architecture, is_pretrained, context.device.type)
        if self.recipe.batch_size < context.size * self.recipe.accumulate:
            raise OptionError("--batch-size is less than --accumulate times the processes.")
        self.tutor = tutor = teacher.Teacher(training.teacher) if training.teacher else None
        self.past = start.source.provenance + (tutor.provenance if tutor else [])
        self.cache = ClipCache(cache_folder(training.cache), network.sampling, readers)
        self.settings = {"preset": training.preset} | self.recipe.to_json()
        self.spec = FeatureSpec(
            encoder=start.source.name,
            init=start.origin,
            teacher=tutor.identity if tutor else None,
            variant=variant_of(network),
            sampling=network.sampling,
        )

    def described(self, plan: Plan) -> RunSplit:
        source = Source(name=".", spec=self.spec, history=[e.summary() for e in self.past])
        return RunSplit.of(plan, plan.splits[0], [source])

    def key(self, plan: Plan) -> str:
        """`accumulate` is left out, so that a training can go on in less memory."""
        return digest([self.described(plan).key, self.settings | {"accumulate": 1}])

    def is_trained(self, plan: Plan) -> bool:
        return holds_whole(self.folder, self.key(plan))

    def needs_training(self, plan: Plan, writer: RunWriter | None, overwrite: bool) -> bool:
        if not self.is_trained(plan):
            return True
        if not (writer and writer.todo()):
            return False
        if not (overwrite or (self.folder / checkpoint.FILE).exists()):
            raise UserError(
                f"The scores in {self.folder} are damaged, but its encoder is whole and can be "
                "used. --overwrite trains it again, and so replaces both."
            )
        return True

    def prepare(
        self, listed: Sequence[Video], reading: Reading, overwrite: bool
    ) -> tuple[list[Video], Plan]:
        """Check everything, and then decode. Videos that turn out unreadable leave the plan."""
        reading = replace(reading, flow=self.cache.sampling.flow)
        known = recall(self.folder, listed, reading, self.readers, retry=overwrite)
        plan = self._plan(known, reading)
        if not overwrite:
            refuse_other_training(self.folder, self.key(plan))
        if self.is_trained(plan):
            if any(video.content and video.error for video in known):
                log.info("--overwrite tries the videos that failed again.")
            return known, plan
        used = [plan.videos[index] for part in _parts(plan) for index in part]
        failed = self.cache.fill(used, self.training.cache_limit * 1e9)
        known = [
            replace(v, status="failed", error=failed[v.name]) if v.name in failed else v
            for v in known
        ]
        return known, self._plan(known, reading) if failed else plan

    def _plan(self, videos: Sequence[Video], reading: Reading) -> Plan:
        protocol = self.protocol
        if self.tutor and not (protocol.labels or protocol.splits or any(v.label for v in videos)):
            return unlabelled_plan(videos, protocol)
        planner = Planner(videos, protocol, self.past)
        plan = surveyed_plan(planner, reading, self.readers, self.cache.folder, first_only=True)
        (split,) = plan.splits
        if protocol.final:
            split = replace(split, train=np.union1d(split.train, split.val), val=split.val[:0])
        return replace(plan, splits=[split])

    def targets(self, plan: Plan, reading: Reading, hardware: Hardware) -> Targets | None:
        if (tutor := self.tutor) is None:
            return None
        (train, val, _), cache = _parts(plan), self.cache
        taught = [plan.videos[index] for index in train + val]
        store = self.context.broadcast(
            lambda: tutor.extract(taught, cache.folder, reading, hardware)
        )
        return teacher.targets(store, plan.videos, train, train + val, cache.sampling.segments)

    def train(self, plan: Plan, targets: Targets | None) -> Trainer:
        """Train from the checkpoint, if there is one, and save the best epoch's encoder."""
        (split,), key = plan.splits, self.key(plan)
        width = len(targets(int(split.train[0]), 0)) if targets else 0
        learner = Learner(self.start.network, self.recipe, len(plan.classes), width)

        def first_state() -> Checkpoint:
            fitted_on = self.start.set_weights([plan.videos[i] for i in split.train], self.readers)
            return Checkpoint(key=key, weights=learner.state_dict(), fitted_on=fitted_on)

        data = Data(plan=plan, split=split, cache=self.cache, targets=targets)
        state = self.context.broadcast(lambda: checkpoint.load(self.folder, key) or first_state())
        trainer = Trainer(learner, data, self.context, state)
        del state  # a second copy of the weights

        def save_best(stopped: str | None) -> None:
            # The others wait: torchrun kills the main process as soon as one of them has left.
            self.context.broadcast(lambda: self._save_best(trainer, stopped))

        try:
            trainer.run(lambda latest: latest.save(self.folder))
        except DivergedError as error:
            save_best(stopped="NaN")
            raise UserError(
                f"{error}\nThe last good weights are kept in {self.folder}; "
                "--overwrite replaces them."
            ) from None
        except torch.OutOfMemoryError:
            raise UserError(
                f"A batch does not fit in {self.context.device}'s memory. Give --accumulate "
                f"{2 * self.recipe.accumulate}, which takes the same steps in smaller pieces."
            ) from None
        save_best(stopped=None)
        return trainer

    def _save_best(self, trainer: Trainer, stopped: str | None) -> None:
        state, plan = trainer.state, trainer.data.plan
        trainer.learner.load_state_dict(state.best, strict=False)
        trainer.learner.cpu().eval()
        trained = replace(
            self.start.source,
            weights=self.start.network.weights_hash(),
            provenance=[*self.past, _provenance(plan, self.folder)],
            fitted_on=state.fitted_on,
        )
        device, epochs = self.context.device.type, state.history.best_epochs
        record = {"key": state.key, "recipe": self.settings, "device": device, "epochs": epochs}
        saved.save(trained, self.folder, record | self.spec.to_json() | {"stopped": stopped})


def _parts(plan: Plan) -> list[list[int]]:
    (split,) = plan.splits
    return [part.tolist() for part in (split.train, split.val, split.test)]


def _provenance(plan: Plan, folder: Path) -> TrainingProvenance:
    (split,) = plan.splits
    used = {index for part in _parts(plan) for index in part}
    return replace(
        plan.provenance("/".join(folder.resolve().parts[-2:]), split.train),
        split=split.number if len(split.test) else None,
        val=plan.keys_of(split.val),
        test=plan.keys_of(split.test),
        unused=[
            v.name for i, v in enumerate(plan.videos) if i not in used and v.status != "failed"
        ],
        signatures=plan.grouping.signatures(),
    )


def _finish(writer: RunWriter | None, experiment: str) -> Run:
    assert writer is not None
    run = writer.finish(files={EXPERIMENT: experiment})
    (writer.folder / checkpoint.FILE).unlink(missing_ok=True)
    return run
