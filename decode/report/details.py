"""What the report shows of one run's answer."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.runs.run import BASELINES, BLEND, Manifest, Row, Run
from tbrnet.features.runs.scores import Mistake, confident_mistakes, examples, group_scores
from tbrnet.features.runtime.errors import UserError

CONFUSED_PAIRS = 10
MOST_CURVES = 30
MOST_GROUPS = 300


@dataclass(frozen=True, kw_only=True)
class ClassScore:
    name: str
    videos: int
    recall: float | None  # percent
    precision: float | None
    f1: float | None
    attention: list[float]  # the mean weight of each segment


@dataclass(frozen=True, kw_only=True)
class Details:
    name: str
    manifest: Manifest
    row: Row
    models: list[Row]  # what `row` stands for in each split
    networks: list[str]  # the rows whose curves and attention are shown
    #: Test videos by (label, prediction), summed over splits and averaged over seeds.
    confusion: dict[tuple[int, int], float]
    classes: list[ClassScore]
    groups: list[tuple[str, int, float]]  # name, test videos and top-1, the weakest first
    confused: list[tuple[str, str, float]]
    curves: dict[str, list[list[float]]]
    attention: list[float]
    examples: list[tuple[str, str, str]]  # video, label and thumbnail
    mistakes: list[tuple[Mistake, str | None]]  # each with its thumbnail


def details_of(run: Run, name: str) -> Details:
    manifest, row = run.manifest, run.rows[0]
    names, counts = manifest.classes, Counter[tuple[int, int]]()
    curves: dict[str, list[list[float]]] = {}
    weights: list[NDArray[np.float32]] = []
    labels: list[int] = []
    models = [run.row_in(row, split) for split in manifest.splits]
    # A baseline has no curves, so where one is selected the first decoder's are shown.
    networks = [manifest.rows[0] if model.decoder in BASELINES else model for model in models]
    for split, network in zip(manifest.splits, networks, strict=True):
        for seed in range(manifest.seeds):
            answers = run.trial(row, split, seed).scores.argmax(axis=1).tolist()
            counts.update(zip(split.labels, answers, strict=True))
            trial = run.trial(network, split, seed)
            for key, curve in trial.curves.items():
                curves[key] = [*curves.get(key, []), curve][:MOST_CURVES]
            if trial.attention is None:
                continue
            if (
                not weights or weights[0].shape[1] == trial.attention.shape[1]
            ):  # a sweep may vary it
                weights.append(trial.attention)
                labels += split.labels
    confusion = {pair: count / manifest.seeds for pair, count in sorted(counts.items())}
    truths, guesses = np.zeros((2, len(names)))
    for (label, guess), count in confusion.items():
        truths[label] += count
        guesses[guess] += count
    attention, owners = np.concatenate(weights or [np.empty((0, 0), np.float32)]), np.array(labels)

    def class_score(index: int) -> ClassScore:
        hits, own = 100 * confusion.get((index, index), 0), attention[owners == index]
        return ClassScore(
            name=names[index],
            videos=round(truths[index]),
            recall=hits / truths[index] if truths[index] else None,
            precision=hits / guesses[index] if guesses[index] else None,
            f1=2 * hits / (truths[index] + guesses[index]) if truths[index] else None,
            attention=own.mean(axis=0).tolist() if len(own) else [],
        )

    wrong = [(names[a], names[b], count) for (a, b), count in confusion.items() if a != b]
    thumbnails = {}
    with suppress(UserError):  # no score rests on them, and `inspect --verify` names the damage
        thumbnails = run.thumbnails()
    return Details(
        name=name,
        manifest=manifest,
        row=row,
        models=models,
        networks=list(dict.fromkeys(n.name.removesuffix(BLEND) for n in networks)),
        confusion=confusion,
        classes=[class_score(index) for index in range(len(names))],
        groups=group_scores(run, row)[:MOST_GROUPS],
        confused=sorted(wrong, key=lambda pair: -pair[2])[:CONFUSED_PAIRS],
        curves=curves,
        attention=attention.mean(axis=0).tolist() if len(attention) else [],
        examples=[
            (v, label, thumbnails[v]) for v, label in examples(run).items() if thumbnails.get(v)
        ],
        mistakes=[(m, thumbnails.get(m.video)) for m in confident_mistakes(run, row)],
    )
