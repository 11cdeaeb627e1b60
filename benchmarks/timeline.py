"""How much of a joined recording of an unseen person `predict --timeline` labels correctly.

python benchmarks/timeline.py VIDEOS STORE GROUP_BY SPLIT...
"""

import random
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
from synthetic import write_video

import tbrnet

videos, store, group_by, *numbers = sys.argv[1:]
shares = []
for number in map(int, numbers):
    with tempfile.TemporaryDirectory() as folder:
        protocol = tbrnet.Protocol(group_by=group_by, folds=9, split=number)
        run = tbrnet.train_decoder(store, Path(folder, "run"), protocol=protocol)
        (split,) = run.manifest.splits
        frames, truth = [], []
        clips = list(zip(split.videos, split.labels, strict=True))
        for name, label in random.Random(number).sample(clips, len(clips)):
            with av.open(Path(videos, name)) as clip:
                frames += [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)]
            truth += [run.manifest.classes[label]] * (len(frames) - len(truth))
        joined = write_video(Path(folder, "joined.mkv"), frames, "ffv1")
        (answer,) = tbrnet.predict(run, joined, timeline=True, out=folder)
    parts = np.searchsorted(
        [part.end for part in answer.intervals], (np.arange(len(truth)) + 0.5) / 25
    )
    shares.append(
        100 * np.mean([answer.intervals[p].label == y for p, y in zip(parts, truth, strict=True)])
    )
    print(f"split {number}: {shares[-1]:.0f}% of {len(truth) / 25:.0f} s", flush=True)
print(f"mean: {np.mean(shares):.1f}%")
