"""Frames from a video file, through PyAV."""

import itertools
import struct
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from tbrnet.extract.video import colour
from tbrnet.extract.video.clock import Clock, Stamps, showing_order
from tbrnet.extract.video.colour import Levels, extremes, holds_counts, surveyed
from tbrnet.extract.video.containers import is_truncated, main_track, video_tracks
from tbrnet.extract.video.framing import MAX_SIDE, Frame, Image, check_resolution, window
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.spec import Sampling

MAX_HOURS = 48
MAX_FRAMES = 10_000_000
DECODE_WHOLE_FRAMES = 600  # up to here every frame is decoded, and so checked
# Where pieces of a transport stream are joined, FFmpeg flags a packet this near the next key frame.
JOINT_PACKETS = 2
UNDECODED = "the file is damaged: its frames do not decode"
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
        self.levels = Levels()
        self.damage: VideoError | None = None
        # Where decoding stands. A recording's windows go on from there, so it is read in one pass.
        self.opened = ExitStack()
        self.container: InputContainer | None = None
        self.decoding: Iterator[av.VideoFrame] = iter(())
        self.position: int | None = None  # the number of the last frame that it gave
        size = path.stat().st_size
        if size == 0:
            raise VideoError("the file is empty")
        with path.open("rb") as file:
            if is_truncated(file, size):
                raise VideoError("the file is damaged: it is truncated, shorter than it declares")
        with self._container() as container:
            tracks, self.track = video_tracks(container), main_track(container).index
            self.is_corrected = self.track != tracks[0].index
            if len(tracks) == 1:
                self._index(container)
        if len(tracks) > 1:
            with self._container() as container:
                self._index(container)
        if self.holds_counts:
            spans = self._read(surveyed(len(self.times)), lambda x: extremes(self._deep(x)))
            self.levels = Levels.fit(spans.values())
            self.is_corrected |= self.levels != Levels()

    def is_reinterpreted(self, end: float | None) -> bool:
        """See `Clip.is_reinterpreted`. The clock beyond a cut's `end` does not bear on it."""
        until = len(self.times) if end is None else int(np.searchsorted(self.times, end)) + 1
        return self.is_corrected or self.literal_frames < min(until, len(self.times))

    @contextmanager
    def _container(self) -> Iterator[InputContainer]:
        with self.path.open("rb") as file:
            try:
                container = av.open(file, "r", options=OPTIONS)
            except av.FFmpegError, OSError:
                raise VideoError("it is not a video, or its header is damaged") from None
            with container, _decoding_errors():
                yield container

    def _stream(self, container: InputContainer) -> av.VideoStream:
        stream = container.streams[self.track]
        assert isinstance(stream, av.VideoStream)
        if not stream.codec_context.is_open:
            stream.codec_context.thread_count = 1
        return stream

    def _index(self, container: InputContainer) -> None:
        """Read the track's header and every packet's time stamp, without decoding."""
        stream = self._stream(container)
        check_resolution(stream.codec_context.width, stream.codec_context.height)
        self.clock = Clock(container, stream, self.sampling.fps)
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self.holds_counts = holds_counts(stream.codec_context.format)
        declared = (container.duration or 0) / av.time_base
        _check_length(declared, 0)
        stamps, are_keys, keys, count, end = array("q"), array("b"), array("q"), 0, 0.0
        broken: int | None = None
        checks_end = container.format.name in ("flv", "asf", "nut", "mxf")
        for packet in container.demux():
            self.alive()
            if checks_end and packet.pts is not None and packet.time_base:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index != stream.index or not packet.size:
                continue
            if packet.is_corrupt and broken is None:
                broken = count
            if broken is not None:
                if not self.clock.may_jump or count > broken + JOINT_PACKETS:
                    break
                broken = None if packet.is_keyframe and count > broken else broken
            if packet.pts is not None and packet.is_keyframe:
                keys.append(packet.pts)
            if not packet.is_discard:
                count += 1
                _check_length(0, count)
                if packet.pts is not None:
                    stamps.append(packet.pts)
                    are_keys.append(packet.is_keyframe)
        if broken is not None:
            raise VideoError("the file is damaged or truncated: a packet is incomplete")
        if count == 0:
            raise VideoError("it has no frames")
        if checks_end and end < declared * 0.95 - 0.2:
            raise VideoError(f"the file is truncated: it ends at {end:.1f} of {declared:.1f} s")
        self.stamps, self.keys = np.unique(stamps), np.unique(keys)
        self.shown = showing_order(stamps, are_keys)
        if np.array_equal(self.shown, self.stamps):
            self.shown = self.stamps  # one copy
        self.is_one_piece = bool((np.diff(self.shown) >= 0).all())
        self.can_seek = len(self.stamps) == count and len(self.keys) > 0 and self.is_one_piece
        self._set_times(self.stamps, self.shown, count)

    def _set_times(self, stamps: Stamps, shown: Stamps, count: int) -> None:
        literal = self.clock.literal(stamps, count)
        self.times = self.clock.played(literal, shown)
        self.literal_frames = int(np.append(self.times != literal, True).argmax())
        _check_length(self.times[-1], count)

    def read(self, wanted: list[int]) -> dict[int, Frame]:
        """Return the frames with these rising numbers, as RGB windows."""
        return self._read(wanted, self._image)

    def _read[T](self, wanted: list[int], convert: Callable[[av.VideoFrame], T]) -> dict[int, T]:
        if self.damage:  # or each window of a recording would decode up to it
            raise self.damage
        try:
            count = len(self.times)
            is_sparse = count > DECODE_WHOLE_FRAMES or wanted[-1] - wanted[0] < count / 2
            if self.can_seek and is_sparse:
                try:
                    return self._seek(wanted, convert)
                except LookupError, VideoError, av.FFmpegError:  # decoding it all tells the cause
                    self.can_seek = False
                    self.rewind()
            if self.is_counted:
                return self._go_on(wanted, convert)
            return self._count(set(wanted), convert)
        except VideoError as error:
            self.damage = error
            raise
        finally:
            if self.damage or not self.sampling.stride:
                self.rewind()

    def rewind(self) -> None:
        """Close the file. The next `read` opens it again."""
        self.container, self.decoding, self.position = None, iter(()), None
        self.opened.close()

    def _open(self) -> tuple[InputContainer, av.VideoStream]:
        self.container = self.container or self.opened.enter_context(self._container())
        return self.container, self._stream(self.container)

    def _go_on[T](self, wanted: list[int], convert: Callable[[av.VideoFrame], T]) -> dict[int, T]:
        """Decode in order, from the start only if a wanted frame is behind."""
        if self.position is None or self.position >= wanted[0]:
            self.rewind()
            self.decoding, self.position = self._frames(*self._open()), -1
        images, numbers = {}, set(wanted)
        with _decoding_errors():
            for frame in self.decoding:
                self.position += 1
                if self.position in numbers:
                    images[self.position] = convert(frame)
                if self.position == wanted[-1]:
                    return images
        raise VideoError(UNDECODED)

    def _count[T](self, wanted: set[int], convert: Callable[[av.VideoFrame], T]) -> dict[int, T]:
        """Decode every frame, and correct `times` by them."""
        images, stamps, count = {}, array("q"), 0
        with self._container() as container:
            stream = self._stream(container)
            for frame in self._frames(container, stream):
                if count in wanted:
                    images[count] = convert(frame)
                if frame.pts is not None:
                    stamps.append(frame.pts)
                count += 1
        if count == 0:
            raise VideoError(UNDECODED)
        decoded = np.asarray(stamps, np.int64)
        if self.is_one_piece:
            shown = np.sort(decoded)
        else:  # where frames were lost between pieces, only their own stamps are left
            shown = self.shown if len(self.shown) == count else decoded
        self._set_times(decoded, shown, count)
        self.is_counted = True
        self.can_seek = self.can_seek and np.array_equal(stamps, self.stamps)
        return images

    def _seek[T](self, wanted: list[int], convert: Callable[[av.VideoFrame], T]) -> dict[int, T]:
        """Decode from the key frame before each wanted frame. LookupError if the stamps lie."""
        images: dict[int, T] = {}
        container, stream = self._open()
        for number in wanted:
            stamp = int(self.stamps[number])
            key = max(0, int(np.searchsorted(self.keys, stamp, side="right")) - 1)
            last = self.position
            if last is None or last >= number or self.keys[key] > self.stamps[last + 1]:
                self.decoding, self.position = self._from_key(container, stream, key, stamp), None
            for frame in self.decoding:
                found = int(np.searchsorted(self.stamps, frame.pts or 0))
                if self.stamps[found] != frame.pts or self.position not in (None, found - 1):
                    raise LookupError
                self.position = found
                if found >= number:
                    break
            if self.position != number:
                raise LookupError
            images[number] = convert(frame)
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
            if from_key:
                continue
            for frame in stream.decode(packet):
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
        image = self._rgb(frame, width, height)
        if order < 0:
            image, a, d = image.swapaxes(0, 1), c, b
        image = image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        return view.cut(image)

    def _rgb(self, frame: av.VideoFrame, width: int, height: int) -> Image:
        if self.levels == Levels():
            self.is_corrected |= not colour.is_plain(frame)
            return colour.to_rgb(frame, width, height, self.scaler)
        image = self.levels.show(self._deep(frame))
        image = np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA))
        return image if image.ndim == 3 else np.stack([image] * 3, axis=-1)

    def _deep(self, frame: av.VideoFrame) -> NDArray[Any]:
        check_resolution(frame.width, frame.height)
        return frame.to_ndarray(format="rgb48le" if frame.format.is_rgb else "gray16le", threads=1)


class FrameArray:
    """Frames in memory, as (frame, height, width, 3) bytes. They are scaled as a file's are."""

    def __init__(self, frames: Image, sampling: Sampling) -> None:
        self.frames, self.sampling = frames, sampling
        self.times = np.arange(len(frames), dtype=np.float64) / sampling.fps

    def is_reinterpreted(self, end: float | None) -> bool:
        return False

    def read(self, wanted: list[int]) -> dict[int, Frame]:
        _, height, width, _ = self.frames.shape
        check_resolution(width, height)
        view, scaler = window(width, height, self.sampling.size, self.sampling), VideoReformatter()
        frames = {}
        for number in wanted:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(self.frames[number]), "rgb24")
            frames[number] = view.cut(colour.to_rgb(frame, view.width, view.height, scaler))
        return frames


@contextmanager
def _decoding_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise VideoError(f"the file is damaged: {error.strerror}") from None


def _check_length(seconds: float, frames: int) -> None:
    if seconds > MAX_HOURS * 3600 or frames > MAX_FRAMES:
        raise VideoError(f"it is past the limit of {MAX_HOURS} hours or {MAX_FRAMES:,} frames")
