"""Time and memory of extracting a recording of one hour, and of ten.

python benchmarks/long_recording.py [EXTRACT_OPTION...]
"""

import sys
import tempfile
from pathlib import Path

import av
from measure import measure
from synthetic import moving_square, write_video

SECONDS = 10  # of the piece that is repeated


def repeated(piece, path, hours):
    path.parent.mkdir()
    with av.open(piece) as source, av.open(path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        for turn in range(hours * 3600 // SECONDS):
            for original in packets:
                packet, shift = av.Packet(bytes(original)), int(turn * SECONDS / original.time_base)
                packet.pts, packet.dts = original.pts + shift, original.dts + shift
                packet.time_base, packet.is_keyframe = original.time_base, original.is_keyframe
                packet.stream = stream
                target.mux(packet)
    return path.parent


with tempfile.TemporaryDirectory() as scratch:
    piece = write_video(
        Path(scratch, "piece.mp4"), moving_square("bounce", 0, 25 * SECONDS, 48, 64)
    )
    for hours in (1, 10):
        folder = repeated(piece, Path(scratch, str(hours), "recording.mp4"), hours)
        words = "--encoder", "tiny", "--stride", "0.64", *sys.argv[1:]
        seconds, memory = measure("extract", folder, f"{folder}.zarr", *words)
        print(f"{hours} h: {seconds:.0f} s, {memory:.2f} GiB", flush=True)
