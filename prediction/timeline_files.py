"""What `predict --timeline` writes for each recording."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tbrnet.features.dataset.boris import boris_workbook
from tbrnet.features.dataset.events import Bout
from tbrnet.features.runs.ethograms import Ethogram, time_budget
from tbrnet.features.runtime.csv_files import write_csv
from tbrnet.features.runtime.files import replacing
from tbrnet.features.runtime.pictures import drawing

MOST_LABELS_DRAWN = 30


def write_timeline(ethogram: Ethogram, labels: Sequence[str], files: Sequence[Path]) -> None:
    """`files` are the table, the picture, the time budget and the workbook for BORIS."""
    table, picture, budget_file, workbook = files
    columns = ["label", "seconds", "percent", "bouts", "mean_bout_seconds"]
    budget = pd.DataFrame(time_budget(ethogram, labels), columns=columns)
    longest = budget[budget["seconds"] > 0].nlargest(MOST_LABELS_DRAWN, "seconds")
    _draw(ethogram, sorted(longest["label"]), picture)  # first, as it marks the others as ours
    write_csv(table, pd.DataFrame(ethogram.intervals))
    write_csv(budget_file, budget.round(3))
    with replacing(workbook) as partial:
        bouts = [Bout(own.start, own.end, own.label) for own in ethogram.intervals]
        partial.write_bytes(boris_workbook(bouts))


def _draw(ethogram: Ethogram, labels: Sequence[str], path: Path) -> None:
    with drawing(path, 11, 1.3 + 0.3 * len(labels)) as figure:
        axes = figure.subplots()
        for row, label in enumerate(labels):
            own = [interval for interval in ethogram.intervals if interval.label == label]
            colours = [(0.12, 0.37, 0.66, 0.25 + 0.75 * interval.score) for interval in own]
            axes.broken_barh(
                [(i.start, i.end - i.start) for i in own], (row - 0.4, 0.8), facecolors=colours
            )
        axes.set_yticks(np.arange(len(labels)), [label[:40] for label in labels])
        axes.set(
            xlabel="seconds (darker is surer)",
            xlim=(ethogram.start, ethogram.end),
            title=ethogram.video[-90:],
        )
        axes.invert_yaxis()
