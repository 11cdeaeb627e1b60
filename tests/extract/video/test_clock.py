"""Time is counted as a player counts it."""

from datetime import datetime, timedelta
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from synthetic import moving_square, write_video

from tbrnet.extract.video.clip import read_clip
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.spec import Sampling

#: A frame's brightness is four times its number.
RAMP = [np.full((48, 64, 3), 4 * number, np.uint8) for number in range(60)]
MIDDLES = pytest.approx([7, 22, 37, 52], abs=0.6)


def read(path, fps=25, **cut):
    sampling = Sampling(segments=4, frames=1, size=56, flow=None, fps=fps)
    return read_clip(Video(name="x", path=str(path), **cut), sampling)


def shown(clip):
    return (clip.rgb.mean(axis=(1, 2, 3, 4)) / 4).tolist()


def span(clip):
    return pytest.approx([clip.times[0, 0], clip.times[-1, 1]], abs=0.011)


def write_stamped(path, milliseconds, codec="ffv1", rate=25, with_sound=False):
    """Put any stamps on the packets, where an encoder would refuse them."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, options={"bf": "0", "g": "10"})
        stream.codec_context.height, stream.codec_context.width = RAMP[0].shape[:2]
        if with_sound:
            sound = container.add_stream("mp2", 48000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 48000), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux([*sound.encode(silence), *sound.encode()])
        frames = [*(av.VideoFrame.from_ndarray(image, "rgb24") for image in RAMP), None]
        packets = [packet for frame in frames for packet in stream.encode(frame)]
        for packet, stamp in zip(packets, milliseconds, strict=True):
            packet.time_base, packet.pts, packet.dts = Fraction(1, 1000), stamp, stamp
            container.mux(packet)
    return path


@pytest.mark.parametrize("repeated", [[1], [30], [59], [20, 21, 40]])
def test_repeated_stamps_keep_the_length(tmp_path, repeated):
    stamps = [40 * number + number**2 % 13 for number in range(60)]
    for number in repeated:
        stamps[number] = stamps[number - 1]
    clip = read(write_stamped(tmp_path / "a.mkv", stamps, rate=1000))  # as browsers declare
    assert shown(clip) == pytest.approx([7, 22, 37, 52], abs=1.3)
    assert clip.times[-1, 1] == pytest.approx(2.4, abs=0.05)
    assert clip.is_reinterpreted


def test_a_repeated_stamp_keeps_a_variable_rate(tmp_path):
    stamps = [*range(0, 400, 10), 390, *range(500, 2400, 100)]
    clip = read(write_stamped(tmp_path / "a.mkv", stamps), start=1.0, end=1.4)
    assert shown(clip) == pytest.approx([46, 47, 48, 49], abs=0.6)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "ffv1"), ("a.mp4", "libx264"), ("a.ts", "libx264")]
)
def test_a_picture_that_starts_after_the_sound(tmp_path, name, codec):
    path = write_stamped(tmp_path / name, range(1000, 3400, 40), codec, with_sound=True)
    whole = read(path)
    assert shown(whole) == MIDDLES and span(whole) == [1, 3.4] and whole.is_reinterpreted
    assert shown(read(path, start=1.4, end=1.88)) == pytest.approx([11, 14, 17, 20], abs=0.6)
    assert span(read(path, start=0.0, end=2.0)) == [1, 2]
    with pytest.raises(VideoError, match="before the picture starts, at 1"):
        read(path, start=0.0, end=0.5)


@pytest.mark.parametrize(("delay", "with_sound"), [(40, True), (5000, False)])
def test_a_codecs_delay_or_a_late_clock_moves_nothing(tmp_path, delay, with_sound):
    stamps = range(delay, delay + 2400, 40)
    clip = read(write_stamped(tmp_path / "a.mkv", stamps, with_sound=with_sound))
    assert span(clip) == [0, 2.4] and not clip.is_reinterpreted


@pytest.mark.parametrize("starts", [(0, 3600), (3600, 0), (0, 0), (1, 0)])
def test_pieces_of_a_transport_stream_follow_one_another(tmp_path, starts):
    pieces = [
        write_video(tmp_path / "piece.ts", frames, "libx264", times=times).read_bytes()
        for start, frames in zip(starts, (RAMP[:30], RAMP[30:]), strict=True)
        for times in [range(1000 * start + 200, 1000 * start + 1400, 40)]
    ]
    (path := tmp_path / "a.ts").write_bytes(b"".join(pieces))
    assert shown(read(path, start=1.6, end=1.76)) == pytest.approx([40, 41, 42, 43], abs=0.6)
    assert shown(read(path)) == MIDDLES and span(read(path)) == [0, 2.4]
    if starts == (0, 3600):
        assert read(path).is_reinterpreted and not read(path, end=1.0).is_reinterpreted


def test_a_transport_stream_with_a_hole_is_damaged(tmp_path):
    path = write_video(tmp_path / "a.ts", moving_square("up", 0, 60), "libx264", gop_size=250)
    data = path.read_bytes()
    middle = len(data) // 376 * 188
    path.write_bytes(data[:middle] + data[middle + 5 * 188 :])
    with pytest.raises(VideoError, match="damaged"):
        read(path)


def test_a_long_gap_in_other_files_is_a_picture_that_stays(tmp_path):
    clip = read(write_stamped(tmp_path / "a.mkv", [*range(0, 2360, 40), 60_000]))
    assert span(clip) == [0, 60.04] and not clip.is_reinterpreted


@pytest.mark.parametrize(("states_rate", "seconds"), [(0, 1.2), (1, 6)])
def test_fps_serves_a_raw_stream_only_if_it_states_no_rate(tmp_path, states_rate, seconds):
    with av.open(tmp_path / "a.hevc", "w") as container:
        settings = f"log-level=none:vui-timing-info={states_rate}"
        stream = container.add_stream("libx265", 10, options={"x265-params": settings})
        stream.codec_context.height, stream.codec_context.width = RAMP[0].shape[:2]
        for frame in [*(av.VideoFrame.from_ndarray(image, "rgb24") for image in RAMP), None]:
            container.mux(stream.encode(frame))
    clip = read(tmp_path / "a.hevc", fps=50)
    assert span(clip) == [0, seconds] and clip.is_reinterpreted == (not states_rate)


def at(number):
    return datetime(2024, 5, 1, 12, 0, 59) + timedelta(milliseconds=40 * number)


@pytest.mark.parametrize(
    ("name", "seconds", "is_time"),
    [
        (lambda n: 1_700_000_000_000 + 40 * n, 2.4, True),
        (lambda n: 1_700_000_000_000_000_001 + 40_000_000 * n, 2.4, True),
        (lambda n: f"{1_305_031_102 + n / 25:.6f}", 2.4, True),
        (lambda n: f"cam_{round(n * 100 / 3):06}", 2, True),
        (lambda n: 40 * n, 2.4, True),
        (lambda n: f"{10 * n}ms", 0.6, True),
        (lambda n: f"cam2_{at(n):%Y-%m-%d_%H-%M-%S.%f}", 2.4, True),
        (lambda n: f"{at(n):%Y%m%d%H%M%S%f}"[:-3], 2.4, True),
        (lambda n: f"img_{5 * n}", 12, False),
        (lambda n: f"img_{30 * n}", 72, False),
        (lambda n: f"shot10.{n:02}", 2.4, False),
        (lambda n: f"20240501_120000_{n:02}", 2.4, False),
    ],
)
def test_frames_named_by_time_or_by_number(tmp_path, name, seconds, is_time):
    for number, image in enumerate(RAMP):
        Image.fromarray(image).save(tmp_path / f"{name(number)}.png")
    clip = read(tmp_path)
    assert shown(clip) == MIDDLES and span(clip) == [0, seconds]
    assert clip.is_reinterpreted == is_time


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(("name", "seconds"), [("a.tif", 1.2), ("a.png", 6), ("a.webp", 6)])
def test_a_stack_plays_at_fps_and_an_animation_at_its_own_pace(tmp_path, name, seconds):
    first, *rest = map(Image.fromarray, RAMP)
    path = tmp_path / f"take1{name[1:]}"
    first.save(path, save_all=True, append_images=rest, duration=100, lossless=True)
    clip = read(path, fps=50)
    assert shown(clip) == MIDDLES and span(clip) == [0, seconds]
    with pytest.raises(VideoError, match="a clip of its own"):
        read(tmp_path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(VideoError, match=r"damaged|not a video"):
        read(path)
