"""What the report shows of a run on recordings: each behaviour's scores, and the ethograms."""

from dataclasses import dataclass

import numpy as np

from tbrnet.features.runs.ethograms import Agreement, Ethogram
from tbrnet.features.runs.run import Manifest, Run
from tbrnet.features.runs.scores import agreements

MOST_DRAWN = 60  # stretches
WIDTH = 1000  # of a lane, in the drawing's units


@dataclass(frozen=True)
class Behaviour:
    name: str
    bouts: int
    annotated: float  # seconds
    predicted: float
    f1: float | None


@dataclass(frozen=True)
class Drawing:
    stretch: Ethogram
    time_right: float
    lanes: list[tuple[str, str, str]]  # a behaviour, and SVG paths: annotated, then predicted


@dataclass(frozen=True)
class RecordingDetails:
    name: str
    manifest: Manifest
    models: list[str]  # each split's answer
    behaviours: list[Behaviour]
    drawings: list[Drawing]  # the weakest first
    undrawn: int


def recording_details(run: Run, name: str) -> RecordingDetails:
    manifest, row = run.manifest, run.rows[0]
    pairs = [
        pair
        for split in manifest.splits
        for pair in zip(split.annotated, run.ethograms(row, split, 0), strict=True)
    ]
    by_seed, behaviours = agreements(run, row), []
    for label in manifest.classes if pairs else ():
        annotated = by_seed[0].annotated.get(label, 0.0)
        behaviours.append(
            Behaviour(
                name=label,
                bouts=sum(own.label == label for truth, _ in pairs for own in truth.intervals),
                annotated=annotated,
                predicted=float(np.mean([own.predicted.get(label, 0.0) for own in by_seed])),
                f1=float(np.mean([own.f1(label) for own in by_seed])) if annotated else None,
            )
        )
    drawings = sorted((_drawing(*pair) for pair in pairs), key=lambda own: own.time_right)
    return RecordingDetails(
        name=name,
        manifest=manifest,
        models=[run.row_in(row, split).name for split in manifest.splits],
        behaviours=behaviours,
        drawings=drawings[:MOST_DRAWN],
        undrawn=len(drawings[MOST_DRAWN:]),
    )


def _drawing(truth: Ethogram, guess: Ethogram) -> Drawing:
    annotated, predicted = truth.bouts(), guess.bouts()

    def path(spans: np.ndarray | None) -> str:
        if spans is None:
            return ""
        places = (spans - truth.start) * WIDTH / (truth.end - truth.start)
        return "".join(f"M{start:.1f} 0h{max(end - start, 0.3):.1f}" for start, end in places)

    labels = sorted(annotated.keys() | predicted.keys())
    lanes = [(label, path(annotated.get(label)), path(predicted.get(label))) for label in labels]
    return Drawing(truth, Agreement.of([(truth, guess)]).time_right, lanes)
