"""A quick first look at each video, for the checks that come before any costly work."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tbrnet.extract.inference.engine import Inference
from tbrnet.extract.settings import Reading, Variant
from tbrnet.extract.video.clip import Clip
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights import catalog
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.plan import Plan
from tbrnet.features.protocol.planning import Planner
from tbrnet.features.protocol.repeats import Appearance
from tbrnet.features.protocol.signatures import PERCEPTUAL_HEIGHT, PERCEPTUAL_WIDTH
from tbrnet.features.runtime.files import digest, replacing
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.spec import Sampling
from tbrnet.features.store.writer import Extracted

CHEAP_ENCODER, CHEAP_SEGMENTS = "tiny", 4


def _for_these_videos(sampling: Sampling, reading: Reading) -> Sampling:
    return replace(sampling, fps=reading.fps or sampling.fps, region=reading.region)


def sign(
    videos: Sequence[Video], reading: Reading, readers: Readers, known: Sequence[Video] = ()
) -> list[Video]:
    """Give each video its signature. One with the content of a `known` one is not read."""
    signatures = {video.identity: video.signature for video in known if video.signature}
    unread = [v for v in videos if v.status != "failed" and v.identity not in signatures]
    sampling = _for_these_videos(Sampling(segments=1, frames=1, flow=None), reading)
    clips = progress(readers.map(unread, sampling), "Comparing clips", len(unread))
    for video, clip in zip(unread, clips, strict=True):
        if isinstance(clip, Clip):
            signatures[video.identity] = clip.signature
    return [replace(video, signature=signatures.get(video.identity, "")) for video in videos]


def surveyed_plan(
    planner: Planner, reading: Reading, readers: Readers, cache: Path, *, first_only: bool = False
) -> Plan:
    """Finish a plan before there are any features, with a cheap encoder's in their place."""
    appearance = None
    if planner.compared:
        appearance = _cheap_appearance(planner.compared, reading, readers, cache)
    return planner.plan(appearance, first_only=first_only)


def _cheap_appearance(
    videos: Sequence[Video], reading: Reading, readers: Readers, cache: Path
) -> Appearance:
    """Encode videos with a small untrained encoder, once. One that can't be read is blank."""
    encoder = catalog.build(CHEAP_ENCODER, Variant())
    sampling = _for_these_videos(replace(encoder.sampling, segments=CHEAP_SEGMENTS), reading)
    name = digest([[video.identity for video in videos], sampling.to_json()])
    path = cache / f"survey-{name}.safetensors"
    with suppress(OSError, SafetensorError):
        arrays = load_file(path)
        return Appearance(arrays["features"], arrays["looks"])

    inference = Inference(encoder, sampling)
    features = np.zeros((len(videos), sum(width for _, width in inference.feature)), np.float32)
    signatures = np.zeros((len(videos), PERCEPTUAL_WIDTH * PERCEPTUAL_HEIGHT), np.uint8)
    results = inference.map(readers.map(videos, sampling))
    for index, result in enumerate(progress(results, "Looking for repeats", len(videos))):
        if isinstance(result, Extracted):
            features[index] = result.arrays["features"].mean(axis=0, dtype=np.float32)
            signatures[index] = result.perceptual_signature
    with suppress(OSError), replacing(path) as partial:  # a full disk only costs time
        partial.write_bytes(save({"features": features, "looks": signatures}))
    return Appearance(features, signatures)
