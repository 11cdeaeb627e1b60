"""`train-encoder`: train stage one on one split, and score its own classifiers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from tbrnet.extract.encoders import saved
from tbrnet.extract.encoders.base import TwoStream
from tbrnet.extract.encoders.catalog import variant_of
from tbrnet.extract.inference import Inference
from tbrnet.extract.settings import EncoderTraining, Hardware, Reading, Variant
from tbrnet.extract.survey import read_looks
from tbrnet.extract.training import checkpoint, teacher
from tbrnet.extract.training.cache import ClipCache, cache_folder
from tbrnet.extract.training.checkpoint import Checkpoint
from tbrnet.extract.training.learner import TEACHER, Learner, video_scores
from tbrnet.extract.training.loop import Data, DivergedError, Trainer
from tbrnet.extract.training.recipe import recipe_for
from tbrnet.extract.training.start import NOTHING, refuse_overwriting_own_start, start_from
from tbrnet.extract.training.team import join
from tbrnet.extract.video.clip import Clip, Crop
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.leaks import Exposure
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.plan import Looks, Plan, make_plan, unlabelled_plan
from tbrnet.features.dataset.video import Video
from tbrnet.features.devices import map_on_cores, pick_device, reader_count
from tbrnet.features.errors import OptionError, UserError, VideoError
from tbrnet.features.outputs import digest
from tbrnet.features.progress import progress
from tbrnet.features.runs.run import Cell, Manifest, Row, Run, RunSplit, Source
from tbrnet.features.runs.writer import RunWriter, check_destination
from tbrnet.features.schedule import History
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
    refuse_overwriting_own_start(folder, training)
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

        def prepare() -> Plan:
            known = identify(listed, with_flow=sampling.flow == "precomputed")
            plan = _plan(
                known, protocol, past, bool(tutor), lambda v: read_looks(v, reading, readers)
            )
            used = [plan.videos[i] for part in _parts(plan) for i in part]
            failed = cache.fill(used, training.cache_limit * 1e9)
            known = [
                replace(v, status="failed", error=failed[v.name].error) if v.name in failed else v
                for v in known
            ]
            return _plan(known, protocol, past, bool(tutor), lambda _: None)

        plan = team.share(prepare)
        (split,) = plan.splits
        made_of = {"encoder": start.source.name, "init": start.origin} | variant_of(network)
        made_of |= {"teacher": tutor and tutor.identity} | asdict(sampling)
        history = [exposure.summary() for exposure in past]
        described = RunSplit.of(plan, split, [Source(name=".", recipe=made_of, history=history)])
        settings = {"preset": training.preset} | asdict(recipe)
        rows = [Row(name=n, decoder=n, settings=settings) for n in _classifiers(network, plan)]
        manifest = Manifest.of([plan], [described], rows, seeds=1)
        key = digest([described.key, settings])

        team.share(lambda: _make_way(folder, key, overwrite))
        writer = (
            stack.enter_context(RunWriter.open(folder, manifest, overwrite)) if team.leads else None
        )
        if team.share(lambda: bool(writer and not writer.todo() and _trained_key(folder) == key)):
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
                exposures=[*past, _exposure(plan, protocol, folder)],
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
            scores = _test_scores(learner, plan, readers, team.device)
            for row in rows:
                writer.put(
                    row.key(described, 0), _cell(row.name, scores, plan, trainer.state.history), {}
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


def _classifiers(network: TwoStream, plan: Plan) -> list[str]:
    names = [name for name in network.classified if name != "fused"]
    return ["fused"] * (len(names) > 1) + names if plan.classes else [TEACHER]


def _exposure(plan: Plan, protocol: Protocol, folder: Path) -> Exposure:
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
        group_by=protocol.group_by,
        group_prefix=protocol.group_prefix,
    )


def _trained_key(folder: Path) -> str | None:
    if not (folder / "encoder.json").exists():
        return None
    return str((saved.manifest_of(folder)["training"] or {}).get("key"))


def _make_way(folder: Path, key: str, overwrite: bool) -> None:
    held = {_trained_key(folder), (checkpoint.facts_in(folder) or {}).get("key")}
    if held - {None, key} and not overwrite:
        raise UserError(
            f"{folder} holds an encoder that was trained, or begun, with other videos or settings "
            f"(`tbrnet inspect` shows them). Give another folder, or --overwrite."
        )


def _test_scores(
    learner: Learner, plan: Plan, readers: Readers, device: torch.device
) -> dict[str, torch.Tensor]:
    """Score every segment of the test videos, through the path that extraction takes."""
    tested = [plan.videos[index] for index in plan.splits[0].test]
    if not tested:
        return {}
    sampling = learner.network.sampling
    inference = Inference(learner.network, sampling, device, all_layers=True)

    @torch.no_grad()
    def score(pair: tuple[Video, Clip | VideoError]) -> dict[str, torch.Tensor]:
        video, clip = pair
        if isinstance(clip, VideoError):
            raise UserError(f"{video.name} can no longer be read: {clip}. Mend it, and resume.")
        layers = inference.layers(*Crop().apply(clip.rgb, clip.flow, sampling.size))
        return video_scores({name: x[None] for name, x in learner.outputs(layers).items()})

    pairs = zip(tested, readers.map(tested, sampling), strict=True)
    scored = map_on_cores(score, pairs) if device.type == "cpu" else map(score, pairs)
    parts = list(progress(scored, "Scoring", len(tested)))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _cell(name: str, scores: dict[str, torch.Tensor], plan: Plan, history: History) -> Cell:
    curves: dict[str, list[float]] = {
        key: history.curves[key] for key in ("train_loss", "val_loss") if key in history.curves
    }
    if f"{name}.top1" in history.curves:
        curves |= {f"val_{key}": history.curves[f"{name}.{key}"] for key in ("top1", "loss")}
    best = {key: curve[history.best_epochs - 1] for key, curve in curves.items()}
    return Cell(
        scores=scores.get(name, torch.empty(0, max(1, len(plan.classes)))).numpy(),
        val_top1=best.get("val_top1"),
        val_loss=best.get("val_loss"),
        curves=curves,
        chosen={"epochs": history.best_epochs},
    )


def _finish(writer: RunWriter | None) -> Run:
    assert writer is not None
    run = writer.finish()
    (writer.folder / checkpoint.FILE).unlink(missing_ok=True)
    return run
