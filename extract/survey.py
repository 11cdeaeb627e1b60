"""A quick first look at each video, for the checks that come before any costly work."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tbrnet.extract.settings import Reading
from tbrnet.extract.video.clip import Clip
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.dataset.lookalikes import LOOK_HEIGHT, LOOK_WIDTH
from tbrnet.features.dataset.video import Video
from tbrnet.features.progress import progress
from tbrnet.features.store.store import Store


def read_looks(
    videos: Sequence[Video], reading: Reading, readers: Readers, store: Store | None = None
) -> NDArray[np.uint8]:
    """Return each video's look: from `store` where it has it, and blank if it can't be read."""
    looks = np.zeros((len(videos), LOOK_WIDTH * LOOK_HEIGHT), np.uint8)
    held = {
        v.identity: r for r, v in enumerate(store.videos if store else ()) if v.status == "done"
    }
    known = {index: held[v.identity] for index, v in enumerate(videos) if v.identity in held}
    if store and known:
        looks[list(known)] = store.read("look", list(known.values()))
    unknown = [index for index, video in enumerate(videos) if index not in known and video.content]
    sampling = replace(Sampling(**reading.given()), frames=1, flow=None)
    clips = readers.map([videos[index] for index in unknown], sampling)
    for index, clip in zip(unknown, progress(clips, "Comparing clips", len(unknown)), strict=True):
        if isinstance(clip, Clip):
            looks[index] = clip.look()
    return looks
