"""Copy a folder of clips, each playing at its own size in a corner of a wide or an upright frame.

python benchmarks/off_centre.py VIDEOS OUT REGEX

Clips with the same match of REGEX, such as a person's, get the same frame and corner.
"""

import re
import sys
from pathlib import Path

import av
import cv2
import numpy as np
from synthetic import texture, write_video

SHAPES = [(252, 448), (448, 252)]
SIDE = 180  # larger clips are shrunk to this width first


def in_corner(frames, place):
    """There are eight places. Each has a still background of its own."""
    (height, width), corner = SHAPES[place % 2], place // 2 % 4
    ground = texture(np.random.default_rng(place), height, width, 40) // 2 + 64
    for frame in frames:
        if (shrink := SIDE / frame.shape[1]) < 1:
            frame = cv2.resize(frame, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        top, left = (height - len(frame)) * (corner // 2), (width - frame.shape[1]) * (corner % 2)
        ground[top : top + len(frame), left : left + frame.shape[1]] = frame
        yield ground


def write_off_centre(files, root, out, pattern):
    places = sorted({re.search(pattern, file.name)[0] for file in files})
    for file in files:
        with av.open(file) as container:
            rate = container.streams.video[0].average_rate
            frames = (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
            place = places.index(re.search(pattern, file.name)[0])
            path = Path(out, file.relative_to(root)).with_suffix(".mp4")
            write_video(path, in_corner(frames, place), rate=rate)


if __name__ == "__main__":
    videos, out, pattern = sys.argv[1:]
    write_off_centre(sorted(Path(videos).glob("*/*.*")), videos, out, pattern)
