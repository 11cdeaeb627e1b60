"""`evaluate`: a model's score on labelled videos that it has not learned from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tbrnet.decode.models.catalog import Factory
from tbrnet.decode.report.page import Report, report, report_files
from tbrnet.extract.settings import Hardware
from tbrnet.extract.weights.loading import Choice
from tbrnet.features.dataset.identity import identify
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.grouping import Grouping
from tbrnet.features.protocol.labels import labelled_videos
from tbrnet.features.protocol.leaks import (
    DECODERS_SOURCE,
    TrainingProvenance,
    inherited_key,
    refuse_learned,
)
from tbrnet.features.protocol.plan import Plan, Split
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runs.model_folder import open_model
from tbrnet.features.runs.run import THUMBNAILS, Manifest, Row, Run, RunSplit, Trial
from tbrnet.features.runs.scores import shown_videos
from tbrnet.features.runs.writer import RunWriter, check_destination
from tbrnet.features.runtime.errors import OptionError, UserError, some
from tbrnet.features.runtime.files import local_path
from tbrnet.features.store.location import is_store
from tbrnet.prediction.answers import Tally
from tbrnet.prediction.bundle import learned_by
from tbrnet.prediction.decoders import MODEL_ROW, Ensemble, load_ensembles, model_row, row_named
from tbrnet.prediction.predict import vote_on_clips, vote_on_stores, voters
from tbrnet.prediction.recording_evaluation import score_recordings
from tbrnet.prediction.stored import StoredFeatures


def evaluate(
    model: str | Path | Run,
    videos: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    protocol: Protocol = Protocol(),
    decoder: str | None = None,
    encoders: Sequence[Choice] = (),
    hardware: Hardware = Hardware(),
    modules: Mapping[str, Factory] | None = None,
    overwrite: bool = False,
) -> Report:
    """Score a model on labelled videos. Videos and groups that it learned from are refused.

    Where the videos have a split, only its test part is scored. Videos of a class that the model
    lacks are left out, and the notes say so.

    Args:
        model: The folder of a bundled model or of a run, or a `Run`.
        videos: A folder of videos, a list of them, or the store or stores of their features.
        out: The folder that gets `results.csv`, `predictions.csv` and `report.html`.
        protocol: The labels or annotations, the groups, and any split.
        decoder: The row to use. By default it is `selected`.
        encoders: The model's encoders, where they have moved or are your own.
        hardware: Where the work runs.
        modules: Your own decoders, as they were given to `train_decoder` or `ablate`.
        overwrite: Replace the scores of another model, or of other videos, in `out`.

    Returns:
        The report's table, its notes and its path.

    Example:
        >>> summary = tbrnet.evaluate("model", "next_month", "scores")
        >>> summary.lines[0].top1
    """
    if protocol.folds or protocol.final:
        raise OptionError("evaluate trains nothing, so it takes no --folds or --final.")
    run, out = open_model(model), local_path(out)
    if bool(protocol.annotations) != bool(run.manifest.tracks):
        raise OptionError("--annotations goes with a model of recordings, and only with such.")
    _check_destination(out)
    locations = [videos] if isinstance(videos, str | Path) else list(videos)
    stored = StoredFeatures(locations) if all(map(is_store, locations)) else None
    if stored is None and len(locations) > 1:
        raise OptionError("Give one folder or list of videos, or only stores.")
    listed = stored.videos if stored else list_videos(locations[0])
    if protocol.annotations:
        source = stored or identify(listed)
        return report(
            score_recordings(run, source, out, protocol, decoder, encoders, hardware, overwrite)
        )
    ensembles, learned = load_ensembles(run, decoder, modules or {}), learned_by(run)
    notes: list[str] = []
    tested = _tested(listed if stored else identify(listed), protocol, run.manifest.classes, notes)
    _refuse_learned(tested, protocol, learned)

    tallies = [Tally(video) for video in tested]
    if stored:
        vote_on_stores(ensembles, stored, tallies)
    else:
        for voter in voters(run, ensembles, encoders, hardware):
            vote_on_clips(voter, tallies)
    tested = [
        replace(t.video, status="failed" if t.error else "done", error=t.error) for t in tallies
    ]
    grouping = _refuse_learned(tested, protocol, learned)  # now with what each video shows
    if all(tally.error for tally in tallies):
        raise UserError(f"No video could be read ({tested[0].name}: {tested[0].error}).")

    manifest = _manifest(run, row_named(run, decoder), ensembles, grouping, protocol, notes)
    scores = torch.stack([tally.probabilities() for tally in tallies if not tally.error])
    with RunWriter.open(out, manifest, overwrite) as writer:
        key = manifest.rows[0].key(manifest.splits[0], 0)
        writer.put(key, Trial(scores=scores.numpy(), val_top1=None, val_loss=None), {})
        shown = set(shown_videos(writer.written()))
        thumbnails = {t.video.name: t.thumbnail for t in tallies if t.video.name in shown}
        scored = writer.finish(files={THUMBNAILS: json.dumps(thumbnails)})
    return report(scored)


def _check_destination(out: Path) -> None:
    check_destination(out)
    report_files(out / "report.html")
    if (out / "run.json").exists() and Manifest.read(out).rows[0].decoder != MODEL_ROW:
        raise UserError(f"{out} holds a trained run. Give evaluate another folder.")


def _tested(
    listed: Sequence[Video], protocol: Protocol, classes: Sequence[str], notes: list[str]
) -> list[Video]:
    """Return the videos to score, with their labels as the model spells them."""
    videos, splits = labelled_videos(listed, protocol, notes)
    if protocol.split is not None and protocol.split not in splits:
        raise OptionError(f"There is no split {protocol.split} among the videos.")
    if len(splits) > 1 and protocol.split is None:
        raise OptionError(f"Say which split to score, with --split: {some(splits, 10)}.")
    if splits:
        parts = splits[protocol.split or min(splits)]
        part = next((name for name in ("test", "val") if name in parts), None)
        if part is None:
            raise UserError("The videos have a split, but no test part. Give them without it.")
        notes.append(f"Only the {part} part of the {len(videos):,} videos is scored.")
        videos = [videos[index] for index in np.flatnonzero(parts == part)]

    spelled = {name.casefold(): name for name in classes}
    known = [
        replace(v, label=spelled[v.label.casefold()])
        for v in videos
        if v.label.casefold() in spelled
    ]
    unknown = sorted({video.label for video in videos if video.label.casefold() not in spelled})
    if not known:
        raise UserError(
            f"The model knows none of these classes ({some(unknown, 10)}), only "
            f"{some(classes, 10)}. Name them alike, or give --labels CSV."
        )
    if unknown:
        notes.append(
            f"The model lacks the classes {some(unknown, 30)}. Their "
            f"{len(videos) - len(known):,} videos are left out of the score."
        )
    if absent := sorted(set(classes) - {video.label for video in known}):
        notes.append(f"The videos lack the model's classes {some(absent, 30)}.")
    return known


def _refuse_learned(
    videos: list[Video], protocol: Protocol, learned: Sequence[TrainingProvenance]
) -> Grouping:
    """Return the videos' groups. The model's own way of naming groups holds for them too."""
    grouping = Grouping.of(videos, protocol, learned)
    for training in learned:
        if training.source == DECODERS_SOURCE and not protocol.group_prefix:
            for video, keys in zip(videos, grouping.keys, strict=True):
                keys |= inherited_key(video, training)
    refuse_learned(videos, grouping.keys, learned)
    return grouping


def _manifest(
    run: Run,
    row: Row,
    ensembles: Sequence[Ensemble],
    grouping: Grouping,
    protocol: Protocol,
    notes: list[str],
) -> Manifest:
    """Describe the evaluation as a run with one split, which has only test videos."""
    videos, classes = grouping.videos, run.manifest.classes
    done = np.flatnonzero([video.status == "done" for video in videos])
    split = Split(
        number=1, train=done[:0], val=done[:0], test=done, failed=len(videos) - len(done), copies=0
    )
    plan = Plan(
        classes=classes,
        labels=np.searchsorted(classes, [video.label for video in videos]),
        grouping=grouping,
        units=grouping.groups,
        splits=[split],
        protocol=protocol,
        notes=notes,
    )
    sources = {s.spec.fingerprint: s for ensemble in ensembles for s in ensemble.sources.values()}
    return Manifest.of(
        [plan],
        [RunSplit.of(plan, split, list(sources.values()))],
        [model_row(run, row)],
        seeds=1,
    )
