"""Cutting whole recordings into windows, each of which is one row of a store.

A window is an ordinary cut, `segments` strides long. So a recording is encoded on all cores, in
flat memory, and a kill loses only the windows under way.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.recordings import segment_count
from tbrnet.features.dataset.video import Span, Video, cut_name
from tbrnet.features.runtime.errors import UserError, VideoError
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.spec import Sampling


def spans_of(
    videos: Sequence[Video], sampling: Sampling, readers: Readers
) -> list[Span | VideoError]:
    """Return where each video, or cut, starts and ends."""
    glance = Sampling(segments=1, frames=1, flow=None, fps=sampling.fps)
    return [
        clip if isinstance(clip, VideoError) else (float(clip.times[0, 0]), float(clip.times[0, 1]))
        for clip in progress(readers.map(videos, glance), "Timing recordings", len(videos))
    ]


def windows_of(recording: Video, span: Span, sampling: Sampling) -> list[Video]:
    assert sampling.stride
    start, end = span
    count = segment_count(span, sampling.stride)
    edges = [start + sampling.stride * first for first in range(0, count, sampling.segments)]
    return [
        replace(recording, name=cut_name(recording.file, a, b), start=a, end=b)
        for a, b in itertools.pairwise(round(edge, 6) for edge in [*edges, end])
    ]


def with_spans(
    recordings: Sequence[Video], known: Mapping[str, Span], sampling: Sampling, readers: Readers
) -> tuple[list[Video], dict[str, Span]]:
    """Return identified recordings, and their spans by content. `known` ones are not opened.

    One that can't be read comes back as failed.
    """
    if cuts := [video.name for video in recordings if video.is_cut]:
        raise UserError(
            f"--stride encodes whole recordings, but {cuts[0]} is a cut. Give the recordings' "
            "folder, and the table of times as --annotations."
        )
    unknown = {v.content: v for v in recordings if v.content and v.content not in known}
    found = dict(zip(unknown, spans_of(list(unknown.values()), sampling, readers), strict=True))
    errors = {content: str(x) for content, x in found.items() if isinstance(x, VideoError)}
    checked = [
        replace(v, status="failed", error=errors[v.content], content="")
        if v.content in errors
        else v
        for v in recordings
    ]
    return checked, {**known, **{c: x for c, x in found.items() if not isinstance(x, VideoError)}}


def in_windows(
    recordings: Sequence[Video], spans: Mapping[str, Span], sampling: Sampling
) -> list[Video]:
    """List each recording's windows. One that has failed stays whole."""
    listed = []
    for recording in recordings:
        span = spans.get(recording.content)
        listed += windows_of(recording, span, sampling) if span else [recording]
    return listed
