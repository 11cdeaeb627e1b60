"""Compare ways to fit a frame into the encoder's square, on training videos alone.

python benchmarks/framings.py ENCODER UCF10 WEIZMANN UTD SCRATCH

Each set is scored as it is and off-centre, by a ridge classifier on two segments, with whole
groups left out. The test videos of each set's first split are not used.
"""

import re
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import av
import cv2
import numpy as np
from off_centre import write_off_centre
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tbrnet.extract.inference.engine import Inference
from tbrnet.extract.video import clip
from tbrnet.extract.weights import saved
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.devices import map_on_cores

# Which files, their group, and the folds.
SETS = {
    "ucf10": (r"_g(0[89]|1[0-7])", r"_g\d\d", 10),
    "weizmann": (r"^(?!daria)", r"^[a-z]+", 8),
    "utd": (r"s[1357]_t1", r"s\d", 4),
}


def letterboxed(image, _, side, border):
    shrink = side / max(image.shape[:2])
    small = cv2.resize(image, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
    rows, columns = (side + 2 * border - length for length in small.shape[:2])
    return np.pad(small, [(n // 2, n - n // 2) for n in (rows, columns, 0)])


def end_squares(file):
    """Return the regions of the two squares at the ends of the frame."""
    with av.open(file) as container:
        context = container.streams.video[0].codec_context
        share = min(context.width, context.height) / max(context.width, context.height)
        if context.width > context.height:
            return [f"0,0,{share},1", f"{1 - share},0,1,1"]
        return [f"0,0,1,{share}", f"0,{1 - share},1,1"]


def features(inference, files, framing):
    def encoded(file):
        settings = [{"framing": "squeeze" if framing == "pad" else framing}]
        if framing == "two crops":
            settings = [{"framing": "squeeze", "region": region} for region in end_squares(file)]
        video = Video(name=file.name, path=str(file))
        return [clip.read_clip(video, replace(inference.sampling, **own)) for own in settings]

    def described(clips):
        x = np.sqrt(np.mean([e.arrays["features"] for e in inference.encode(clips)], 0, np.float32))
        return np.concatenate([x.mean(axis=0), x[-1] - x[0]])

    with mock.patch.object(clip, "framed", letterboxed if framing == "pad" else clip.framed):
        return np.array(list(map_on_cores(described, map(encoded, files))))


def top1(x, files, pattern, folds):
    labels = np.array([file.parent.name for file in files])
    groups = [re.search(pattern, file.name)[0] for file in files]
    model = make_pipeline(StandardScaler(), RidgeClassifier(alpha=0.1 * x.shape[1]))
    answers = cross_val_predict(model, x, labels, groups=groups, cv=GroupKFold(folds))
    return 100 * np.mean(answers == labels)


def compare(encoder, roots, scratch, framings):
    network = saved.load(Path(encoder)).network
    inference = Inference(network, replace(network.sampling, segments=2, spacing="distinct"))
    sets = []
    for root, (name, (wanted, pattern, folds)) in zip(roots, SETS.items(), strict=True):
        moved = Path(scratch, name)

        def listed(folder, wanted=wanted):
            return [f for f in sorted(Path(folder).glob("*/*.*")) if re.search(wanted, f.name)]

        if not moved.exists():
            write_off_centre(listed(root), root, moved, pattern)
        sets += [(listed(folder), pattern, folds) for folder in (root, moved)]
    print("framing", *(name + end for name in SETS for end in ("", " off-centre")), sep=" | ")
    for framing in framings:
        scores = [top1(features(inference, own[0], framing), *own) for own in sets]
        print(framing, *(f"{score:.1f}" for score in scores), sep=" | ", flush=True)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    encoder, *roots, scratch = sys.argv[1:]
    compare(encoder, roots, scratch, ["follow", "centre", "squeeze", "pad", "two crops"])
