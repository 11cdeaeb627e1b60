"""`train-encoder`: train stage one on one split, and score its own classifiers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from tbrnet.extract.encoders import saved
from tbrnet.extract.encoders.catalog import variant_of
from tbrnet.extract.settings import EncoderTraining, Hardware, Reading, Variant
from tbrnet.extract.survey import read_looks
from tbrnet.extract.training import checkpoint, teacher
from tbrnet.extract.training.cache import ClipCache, cache_folder
from tbrnet.extract.training.checkpoint import Checkpoint
from tbrnet.extract.training.folder import recall, refuse_other_training, remember, trained_key
from tbrnet.extract.training.learner import Learner
from tbrnet.extract.training.loop import Data, DivergedError, Trainer
from tbrnet.extract.training.recipe import recipe_for
from tbrnet.extract.training.scoring import cell_of, classifiers, held_out_scores
from tbrnet.extract.training.start import NOTHING, check_starts, start_from
from tbrnet.extract.training.team import join
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.leaks import Exposure, own_exposure
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.plan import Looks, Plan, make_plan, unlabelled_plan
from tbrnet.features.dataset.video import Video
from tbrnet.features.devices import pick_device, reader_count
from tbrnet.features.errors import OptionError, UserError
from tbrnet.features.outputs import digest
from tbrnet.features.runs.run import Manifest, Row, Run, RunSplit, Source
from tbrnet.features.runs.writer import RunWriter, check_destination
from tbrnet.features.settings import Protocol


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
    """Train an encoder on one split: the first, unless `protocol` names another.

    `folder` becomes an encoder that `extract_features` takes, and a run. A repeated call resumes.
    """
    folder = Path(folder)
    check_starts(folder, training)
    with ExitStack() as stack:
        team = stack.enter_context(join(pick_device(hardware.device)))
        team.share(lambda: check_destination(folder))
        count = reader_count(hardware.workers, team.device)
        readers = stack.enter_context(Readers(count, str(team.device)))
        listed = list_videos(videos)
        start = start_from(encoder, variant, reading, training)
        network, sampling = start.network, start.network.sampling
        recipe = recipe_for(
            training, network.architecture, start.origin != NOTHING, team.device.type
        )
        if recipe.batch_size < team.size * recipe.accumulate:
            raise OptionError("--batch-size is less than --accumulate times the processes.")
        tutor = teacher.Teacher(training.teacher) if training.teacher else None
        past = start.source.exposures + (tutor.exposures if tutor else [])
        cache = ClipCache(cache_folder(training.cache), sampling, readers)

        made_of = {"encoder": start.source.name, "init": start.origin} | variant_of(network)
        made_of |= {"teacher": tutor and tutor.identity} | asdict(sampling)
        source = Source(name=".", recipe=made_of, history=[e.summary() for e in past])
        settings = {"preset": training.preset} | asdict(recipe)

        def key_of(plan: Plan) -> str:
            return digest([RunSplit.of(plan, plan.splits[0], [source]).key, settings])

        def prepare() -> tuple[list[Video], Plan]:
            """Check everything, and then decode. Videos that turn out unreadable leave the plan."""
            known = recall(folder, listed, sampling.flow == "precomputed")
            plan = _plan(known, protocol, past, bool(tutor), lambda _: None)
            if not overwrite:
                refuse_other_training(folder, key_of(plan))
            if trained_key(folder) == key_of(plan):
                return known, plan
            _plan(known, protocol, past, bool(tutor), lambda v: read_looks(v, reading, readers))
            used = [plan.videos[i] for part in _parts(plan) for i in part]
            failed = cache.fill(used, training.cache_limit * 1e9)
            known = [
                replace(v, status="failed", error=failed[v.name]) if v.name in failed else v
                for v in known
            ]
            return known, _plan(known, protocol, past, bool(tutor), lambda _: None)

        known, plan = team.share(prepare)
        (split,), key = plan.splits, key_of(plan)
        described = RunSplit.of(plan, split, [source])
        rows = [Row(name=n, decoder=n, settings=settings) for n in classifiers(network, plan)]
        manifest, writer = Manifest.of([plan], [described], rows, seeds=1), None
        if team.leads:
            writer = stack.enter_context(RunWriter.open(folder, manifest, overwrite))
            remember(folder, known)
        if team.share(lambda: bool(writer and not writer.todo() and trained_key(folder) == key)):
            return team.share(lambda: _finish(writer))

        targets = None
        if tutor:
            used = [*split.train.tolist(), *split.val.tolist()]
            taught = [plan.videos[index] for index in used]
            store = team.share(lambda: tutor.extract(taught, cache.folder, reading, hardware))
            targets = teacher.targets(
                store, plan.videos, split.train.tolist(), used, sampling.segments
            )
        width = len(targets(int(split.train[0]), 0)) if targets else 0
        learner = Learner(network, recipe, len(plan.classes), width)

        def first_state() -> Checkpoint:
            fitted_on = start.set_weights([plan.videos[index] for index in split.train], readers)
            weights = {name: x.clone() for name, x in learner.state_dict().items()}
            return Checkpoint(key=key, weights=weights, fitted_on=fitted_on)

        state = team.share(lambda: checkpoint.load(folder, key) or first_state())
        trainer = Trainer(
            learner, Data(plan=plan, split=split, cache=cache, targets=targets), team, state
        )

        def keep_best(stopped: str | None) -> None:
            learner.load_state_dict(state.weights | trainer.state.best)
            learner.cpu().eval()
            trained = replace(
                start.source,
                weights=network.weights_hash(),
                exposures=[*past, _exposure(plan, protocol, folder, past)],
                fitted_on=state.fitted_on,
            )
            epochs = trainer.state.history.best_epochs
            record = {"key": key, "recipe": settings, "device": team.device.type, "epochs": epochs}
            saved.save(trained, folder, record | made_of | {"stopped": stopped})

        try:
            trainer.run(lambda latest: latest.save(folder))
        except DivergedError as error:
            if team.leads:
                keep_best("NaN")
            raise UserError(
                f"{error}\nThe last good weights are kept in {folder}; --overwrite replaces them."
            ) from None
        if writer:
            keep_best(None)
            scores = held_out_scores(learner, plan, readers, team.device)
            for row in rows:
                writer.put(
                    row.key(described, 0),
                    cell_of(row.name, scores, plan, trainer.state.history),
                    {},
                )
        return team.share(lambda: _finish(writer))


def _plan(
    videos: Sequence[Video],
    protocol: Protocol,
    past: list[Exposure],
    has_teacher: bool,
    looks: Looks,
) -> Plan:
    if has_teacher and not (protocol.labels or protocol.splits or any(v.label for v in videos)):
        return unlabelled_plan(videos, protocol)
    plan = make_plan(videos, protocol, past, looks, first_only=True)
    (split,) = plan.splits
    if protocol.final:
        split = replace(split, train=np.union1d(split.train, split.val), val=split.val[:0])
    return replace(plan, splits=[split])


def _parts(plan: Plan) -> list[list[int]]:
    (split,) = plan.splits
    return [part.tolist() for part in (split.train, split.val, split.test)]


def _exposure(plan: Plan, protocol: Protocol, folder: Path, past: list[Exposure]) -> Exposure:
    earlier = own_exposure(past, plan.videos)
    grouping = earlier if earlier and not protocol.group_by else protocol
    train, val, test = (sorted({k for i in part for k in plan.keys[i]}) for part in _parts(plan))
    used = {index for part in _parts(plan) for index in part}
    return Exposure(
        source="/".join(folder.resolve().parts[-2:]),
        split=plan.splits[0].number if test else None,
        train=train,
        val=val,
        test=test,
        unused=[
            v.name for i, v in enumerate(plan.videos) if i not in used and v.status != "failed"
        ],
        group_by=grouping.group_by,
        group_prefix=grouping.group_prefix,
    )


def _finish(writer: RunWriter | None) -> Run:
    assert writer is not None
    run = writer.finish()
    (writer.folder / checkpoint.FILE).unlink(missing_ok=True)
    return run
