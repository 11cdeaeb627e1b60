"""`review.csv`: the videos whose labels are most likely wrong, first."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tbrnet.decode.trials import Task
from tbrnet.features.runs.run import ANSWER, TEMPORAL, Run
from tbrnet.features.runtime.csv_files import DECIMALS


def review(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """Rank videos by how likely their label is to models that never saw them or their group.

    A test video is judged by the run's answer. One that is tested in no split is judged by the
    temporal decoder's cross-validation, if that took it in.
    """
    manifest = run.manifest
    temporal = next(row for row in manifest.rows if row.decoder == TEMPORAL)
    tested: dict[str, list[NDArray[np.float32]]] = {}
    trained: dict[str, list[NDArray[np.float32]]] = {}
    for task, split in zip(tasks, manifest.splits, strict=True):
        trials = (run.trial(ANSWER, split, seed) for seed in range(manifest.seeds))
        for name, scores in zip(split.videos, np.mean([t.scores for t in trials], 0), strict=True):
            tested.setdefault(name, []).append(scores)
        trial = run.trial(temporal, split, 0)
        if trial.left_out_scores is not None:
            videos = np.concatenate([task.split.train, task.split.val])[trial.left_out_videos]
            for index, scores in zip(videos, trial.left_out_scores, strict=True):
                trained.setdefault(task.plan.videos[index].name, []).append(scores)

    labels = {v.name: y for t in tasks for v, y in zip(t.plan.videos, t.plan.labels, strict=True)}
    lines = []
    for name, answers in (trained | tested).items():
        scores, label = np.mean(answers, axis=0), labels[name]
        classes = manifest.classes[label], manifest.classes[scores.argmax()]
        lines.append((name, *classes, float(scores[label]), float(scores.max())))
    columns = ["video", "label", "predicted", "label_probability", "probability"]
    table = pd.DataFrame(lines, columns=columns).sort_values(["label_probability", "video"])
    return table.round(DECIMALS)
