"""`annotate-next.csv`: the stretches that nobody has annotated, the most helpful first."""

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tbrnet.decode.recordings.annotator import Annotator
from tbrnet.decode.recordings.sequences import Segments, StoredRecordings
from tbrnet.features.dataset.events import BACKGROUND
from tbrnet.features.dataset.recordings import Recording
from tbrnet.features.dataset.video import Span
from tbrnet.features.protocol.recording_plan import Study

SECONDS = 30.0  # about the length of a suggestion
SHORTEST_STRIDES = 3
MOST = 100
COLUMNS = ["video", "start", "end", "priority", "uncertainty", "likely"]


def annotate_next(annotator: Annotator, stored: StoredRecordings, study: Study) -> pd.DataFrame:
    """Rank stretches by how unsure the models are, and more so where a rare behaviour is likely.

    Each further one of the same recording and likely behaviour counts for less.
    """
    tracks, lines = annotator.tracks, []
    bouts = Counter(bout.label for stretch in study.stretches for bout in stretch.bouts)
    rarity = np.array([bouts[name] for name in tracks.behaviours]) ** -0.5
    for recording in study.recordings:
        spans = list(_open_spans(recording, study, SHORTEST_STRIDES * stored.stride))
        if not spans:
            continue
        windows = stored.inputs.blocks(annotator.selection, [w.name for w in recording.windows])
        whole = Segments(annotator(recording, windows), recording.edges(stored.stride))
        for start, end in spans:
            probabilities = whole.within(start, end).features
            outputs = tracks.with_background(probabilities)
            doubt = float((outputs * (1 - outputs)).sum(dim=1).mean())  # the Gini impurity
            expected = probabilities.mean(dim=0).numpy() * rarity / rarity.max()
            is_any = bool((probabilities > 1 / 3).any())
            likely = tracks.behaviours[expected.argmax()] if is_any else BACKGROUND
            lines.append((recording.name, start, end, doubt * (1 + expected.sum()), doubt, likely))
    table = pd.DataFrame(lines, columns=COLUMNS).sort_values("priority", ascending=False)
    table["priority"] /= np.sqrt(1 + table.groupby(["video", "likely"]).cumcount())
    return table.sort_values("priority", ascending=False, kind="stable").head(MOST).round(3)


def _open_spans(recording: Recording, study: Study, shortest: float) -> Iterator[Span]:
    """Cut what is not annotated into pieces of about `SECONDS`."""
    done = [s for s in study.stretches if s.recording.name == recording.name]
    first, last = recording.span
    edges = [first, *(edge for stretch in done for edge in (stretch.start, stretch.end)), last]
    for start, end in itertools.batched(edges, 2, strict=True):
        if end - start >= shortest:
            count = max(1, round((end - start) / SECONDS))
            yield from itertools.pairwise(np.linspace(start, end, count + 1).tolist())
