"""Telling a cut-off file from a whole one by the sizes that its container declares.

FFmpeg ends such a file early without an error, and a frame count can't tell: a whole MP4 with an
edit list also gives fewer frames than its header says.
"""

from typing import BinaryIO

MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
TRANSPORT_PACKET_SIZES = (188, 192, 204)


def is_truncated(file: BinaryIO, size: int) -> bool:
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
