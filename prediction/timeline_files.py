"""What `predict --timeline` writes for each recording."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from tbrnet.features.dataset.boris import boris_workbook
from tbrnet.features.dataset.events import Bout
from tbrnet.features.dataset.identity import file_hash
from tbrnet.features.runs.ethograms import Ethogram, time_budget
from tbrnet.features.runtime.csv_files import write_csv
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import replacing
from tbrnet.features.runtime.pictures import drawing

MOST_LABELS_DRAWN = 30


def refuse_to_replace(files: Sequence[Path], source: str) -> None:
    """Refuse if the timeline in `files` is of another video than `source`, or has been edited."""
    picture = files[1]
    if not picture.exists():
        return
    with Image.open(picture) as image:
        record = json.loads(image.info.get("Comment") or "{}")
    if record.get("source", source) != source:
        raise UserError(f"{picture} shows another video. Give another --out, or --overwrite.")
    for path in files:
        written = record.get("files", {}).get(path.name)
        if written and path.exists() and file_hash(path) != written:
            raise UserError(f"{path} has been edited. Give another --out, or --overwrite.")


def write_timeline(
    ethogram: Ethogram, labels: Sequence[str], files: Sequence[Path], source: str
) -> None:
    """`files` are the table, the picture, the time budget and the workbook for BORIS.

    The picture records the video's `source` and the others' hashes, for `refuse_to_replace`.
    """
    table, picture, budget_file, workbook = files
    columns = ["label", "seconds", "percent", "bouts", "mean_bout_seconds"]
    budget = pd.DataFrame(time_budget(ethogram, labels), columns=columns)
    longest = budget[budget["seconds"] > 0].nlargest(MOST_LABELS_DRAWN, "seconds")
    write_csv(table, pd.DataFrame(ethogram.intervals))
    write_csv(budget_file, budget.round(3))
    with replacing(workbook) as partial:
        bouts = [Bout(own.start, own.end, own.label) for own in ethogram.intervals]
        partial.write_bytes(boris_workbook(bouts))
    hashes = {path.name: file_hash(path) for path in (table, budget_file, workbook)}
    _draw(
        ethogram, sorted(longest["label"]), picture, json.dumps({"source": source, "files": hashes})
    )


def _draw(ethogram: Ethogram, labels: Sequence[str], path: Path, comment: str) -> None:
    with drawing(path, 11, 1.3 + 0.3 * len(labels), comment) as figure:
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
