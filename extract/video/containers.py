"""What a container declares: which track a player would show, and how long the file should be."""

import itertools
from collections import Counter
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from tbrnet.features.runtime.errors import VideoError

COUNTED_PACKETS = 300  # enough to tell a preview from a video

MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
TRANSPORT_PACKET_SIZES = (188, 192, 204)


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


def is_truncated(file: BinaryIO, size: int) -> bool:
    """Tell a cut-off file from a whole one by the sizes that its container declares.

    FFmpeg ends such a file early without an error, and a frame count can't tell: a whole MP4 with
    an edit list also gives fewer frames than its header says.
    """
    head = file.read(1024)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _mp4_end(file, size) > size
    if head[:4] == b"RIFF":
        return _riff_end(file) > size
    if head[:4] == b"\x1a\x45\xdf\xa3" and MATROSKA_SEGMENT in head:
        return _matroska_end(file, head.index(MATROSKA_SEGMENT), size) > size
    if head[:4] == b"GIF8":
        file.seek(max(0, size - 64))
        return not file.read().rstrip(b"\0\r\n").endswith(b";")
    for packet in TRANSPORT_PACKET_SIZES:
        if head[4 if packet == 192 else 0 :: packet][:4] == b"GGGG":
            return size % packet != 0
    return False


def _mp4_end(file: BinaryIO, size: int) -> int:
    position = 0
    while position + 8 <= size:
        file.seek(position)
        header = file.read(16)
        length, kind = int.from_bytes(header[:4]), header[4:8]
        if length == 1:
            length = int.from_bytes(header[8:])
        # Phones append data of their own, which is no box and may read as a huge one.
        if length < 8 or (position + length > size and kind not in (b"mdat", b"moov", b"moof")):
            break
        position += length
    return position


def _riff_end(file: BinaryIO) -> int:
    position = end = 0
    file.seek(0)
    while (header := file.read(8))[:4] == b"RIFF":  # an AVI over 1 GB has several
        length = int.from_bytes(header[4:], "little")
        if length in (0, 0xFFFFFFFF):  # written to a pipe
            break
        end = position + 8 + length
        position = file.seek(end + length % 2)
    return end


def _matroska_end(file: BinaryIO, position: int, size: int) -> int:
    """Step over elements of known size, and into those of unknown size, as browsers record."""
    is_segment = True
    while position < size:
        file.seek(position)
        header = file.read(12).ljust(12, b"\x80")
        id_bytes = 9 - header[0].bit_length()
        size_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or size_bytes > 8:
            break
        unknown = (1 << 7 * size_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown
        position += id_bytes + size_bytes + (0 if length == unknown else length)
        if is_segment and length != unknown:
            break
        is_segment = False
    return position
