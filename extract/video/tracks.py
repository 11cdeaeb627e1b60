"""Choosing the track that a player would show."""

import itertools
from collections import Counter

import av
from av.container import InputContainer
from av.stream import Disposition

from tbrnet.features.errors import VideoError

COUNTED_PACKETS = 300  # enough to tell a preview from a video


def video_tracks(container: InputContainer) -> list[av.VideoStream]:
    """Return the tracks of pictures, without cover art."""
    tracks = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not tracks:
        only = ", only sound" if container.streams.audio else ""
        raise VideoError(f"it has no video stream{only}")
    return tracks


def main_track(container: InputContainer) -> av.VideoStream:
    """Pass over previews of few frames. Then prefer the default track, then the largest.

    Where there are several tracks, this uses up the container's first packets.
    """
    tracks = [track for track in video_tracks(container) if track.codec_context is not None]
    if not tracks:
        raise VideoError("FFmpeg has no decoder for its codec")
    if len(tracks) == 1:
        return tracks[0]
    packets = itertools.islice(container.demux(*tracks), COUNTED_PACKETS)
    counts = Counter(packet.stream_index for packet in packets if packet.size)
    fewest = max(2, max(counts.values(), default=0) / 10)

    def merit(track: av.VideoStream) -> tuple[bool, bool, int]:
        area = track.codec_context.width * track.codec_context.height
        return counts[track.index] >= fewest, bool(track.disposition & Disposition.default), area

    return max(tracks, key=merit)
