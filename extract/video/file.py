"""Frames from a video file, through PyAV."""

import itertools
import struct
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from tbrnet.extract.video.containers import is_truncated
from tbrnet.extract.video.geometry import MAX_SIDE, Frame, check_resolution, window
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.errors import VideoError

MAX_HOURS = 48
MAX_FRAMES = 10_000_000
DECODE_WHOLE_FRAMES = 600  # up to here every frame is decoded, and so checked
OPTIONS = {
    # Playlists (HLS, DASH, concat) name other files and addresses; these formats hold their own.
    "format_whitelist": "asf,avi,dv,flv,gif,h264,hevc,ivf,m4v,matroska,mov,mpeg,mpegts,mpegvideo,"
    "mxf,nut,ogg,rm,yuv4mpegpipe,aac,flac,mp3,wav",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_SIDE * MAX_SIDE),
}


class VideoFile:
    """One file. `times` starts as the packets' guess; `read` corrects it to what decodes."""

    def __init__(self, path: Path, sampling: Sampling, alive: Callable[[], None]) -> None:
        self.path, self.sampling, self.alive = path, sampling, alive
        self.scaler = VideoReformatter()
        self.is_counted = False
        size = path.stat().st_size
        if size == 0:
            raise VideoError("the file is empty")
        with path.open("rb") as file:
            if is_truncated(file, size):
                raise VideoError("the file is damaged: it is truncated, shorter than it declares")
        with self._open() as (container, stream):
            check_resolution(stream.codec_context.width, stream.codec_context.height)
            self.tick = float(stream.time_base or 0)
            self.rate = float(stream.guessed_rate or stream.average_rate or sampling.fps)
            self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
            self._index(container, stream)

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        with self.path.open("rb") as file:
            try:
                container = av.open(file, "r", options=OPTIONS)
            except av.FFmpegError, OSError:
                raise VideoError("it is not a video, or its header is damaged") from None
            with container:
                cover = av.stream.Disposition.attached_pic
                streams = [s for s in container.streams.video if not s.disposition & cover]
                if not streams:
                    only = ", only sound" if container.streams.audio else ""
                    raise VideoError(f"it has no video stream{only}")
                if streams[0].codec_context is None:
                    raise VideoError("FFmpeg has no decoder for its codec")
                streams[0].codec_context.thread_count = 1
                try:
                    yield container, streams[0]
                except av.FFmpegError as error:
                    raise VideoError(f"the file is damaged: {error.strerror}") from None

    def _index(self, container: InputContainer, stream: av.VideoStream) -> None:
        """Read every packet's time stamp, without decoding."""
        declared = (container.duration or 0) / av.time_base
        _check_length(declared, 0)
        stamps, keys, count, end = array("q"), array("q"), 0, 0.0
        for packet in container.demux():
            self.alive()
            if packet.pts is not None and packet.time_base:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index != stream.index or not packet.size:
                continue
            if packet.is_corrupt:
                raise VideoError("the file is damaged or truncated: a packet is incomplete")
            if packet.pts is not None and packet.is_keyframe:
                keys.append(packet.pts)
            if not packet.is_discard:
                count += 1
                _check_length(0, count)
                if packet.pts is not None:
                    stamps.append(packet.pts)
        if count == 0:
            raise VideoError("it has no frames")
        if container.format.name in ("flv", "asf", "nut", "mxf") and end < declared * 0.95 - 0.2:
            raise VideoError(f"the file is truncated: it ends at {end:.1f} of {declared:.1f} s")
        self.stamps, self.keys = np.unique(stamps), np.unique(keys)
        self.can_seek = len(self.stamps) == count and len(self.keys) > 0
        self.times = self._times(self.stamps, count)

    def _times(self, stamps: NDArray[np.int64], count: int) -> NDArray[np.float64]:
        """Trust time stamps only if every frame has one and they rise."""
        if len(stamps) == count and self.tick and (np.diff(stamps) > 0).all():
            times = (stamps - stamps[0]) * self.tick
        else:
            times = np.arange(count) / self.rate
        _check_length(times[-1], count)
        return np.asarray(times, np.float64)

    def read(self, wanted: list[int]) -> dict[int, Frame]:
        """Return the frames with these rising numbers, as RGB windows."""
        count = len(self.times)
        if self.can_seek and (count > DECODE_WHOLE_FRAMES or wanted[-1] - wanted[0] < count / 2):
            try:
                return self._seek(wanted)
            except LookupError, VideoError:  # decoding from the start tells whose fault it is
                self.can_seek = False
        return self._decode_in_order(set(wanted))

    def _decode_in_order(self, wanted: set[int]) -> dict[int, Frame]:
        images, stamps, count = {}, array("q"), 0
        with self._open() as (container, stream):
            for frame in self._frames(container, stream):
                if count in wanted:
                    images[count] = self._image(frame)
                if self.is_counted and len(images) == len(wanted):
                    return images
                if frame.pts is not None:
                    stamps.append(frame.pts)
                count += 1
        if count == 0 or self.is_counted:
            raise VideoError("the file is damaged: its frames do not decode")
        self.times, self.is_counted = self._times(np.asarray(stamps), count), True
        self.can_seek = self.can_seek and np.array_equal(stamps, self.stamps)
        return images

    def _seek(self, wanted: list[int]) -> dict[int, Frame]:
        """Decode from the key frame before each wanted frame. LookupError if the stamps lie."""
        images: dict[int, Frame] = {}
        with self._open() as (container, stream):
            frames: Iterator[av.VideoFrame] = iter(())
            position = None
            for number in wanted:
                stamp = int(self.stamps[number])
                key = max(0, int(np.searchsorted(self.keys, stamp, side="right")) - 1)
                if position is None or self.keys[key] > self.stamps[position + 1]:
                    frames, position = self._from_key(container, stream, key, stamp), None
                for frame in frames:
                    found = int(np.searchsorted(self.stamps, frame.pts or 0))
                    if self.stamps[found] != frame.pts or position not in (None, found - 1):
                        raise LookupError
                    position = found
                    if found >= number:
                        break
                if position != number:
                    raise LookupError
                images[number] = self._image(frame)
        return images

    def _from_key(
        self, container: InputContainer, stream: av.VideoStream, key: int, stamp: int
    ) -> Iterator[av.VideoFrame]:
        """Return frames from a key frame at or before `stamp`. Some formats seek too far."""
        for earlier in range(key, max(-1, key - 3), -1):
            container.seek(int(self.keys[earlier]), stream=stream)
            frames = self._frames(container, stream, from_key=True)
            first = next(frames, None)
            if first is not None and first.pts is not None and first.pts <= stamp:
                return itertools.chain([first], frames)
        raise LookupError

    def _frames(
        self, container: InputContainer, stream: av.VideoStream, from_key: bool = False
    ) -> Iterator[av.VideoFrame]:
        for packet in container.demux(stream):
            self.alive()
            from_key = from_key and not packet.is_keyframe
            for frame in () if from_key else stream.decode(packet):
                if frame.is_corrupt:
                    raise VideoError("the file is damaged: a frame does not decode whole")
                yield frame

    def _image(self, frame: av.VideoFrame) -> Frame:
        """Scale a frame, then turn it as its display matrix says."""
        check_resolution(frame.width, frame.height)
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        order = -1 if abs(b) > abs(a) else 1  # on its side
        shown_width, shown_height = (frame.width * self.pixel_aspect, frame.height)[::order]
        view = window(shown_width, shown_height, self.sampling.size, self.sampling)
        width, height = (view.width, view.height)[::order]
        scaled = self.scaler.reformat(
            frame, width, height, "rgb24", interpolation="AREA", threads=1
        )
        image = np.asarray(scaled.to_ndarray(), np.uint8)
        if order < 0:
            image, a, d = image.swapaxes(0, 1), c, b
        image = image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        return view.cut(image)


def _check_length(seconds: float, frames: int) -> None:
    if seconds > MAX_HOURS * 3600 or frames > MAX_FRAMES:
        raise VideoError(f"it is past the limit of {MAX_HOURS} hours or {MAX_FRAMES:,} frames")
