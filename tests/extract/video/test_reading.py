import os
import signal
import socket
import threading
import wave
from dataclasses import replace
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from synthetic import moving_square, texture, write_video

from tbrnet.extract.video import folder, readers
from tbrnet.extract.video.clip import Clip, Crop, read_clip
from tbrnet.extract.video.file import VideoFile
from tbrnet.extract.video.framing import Window
from tbrnet.extract.video.sampling import choose_frames
from tbrnet.features.dataset.identity import file_hash
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.spec import Sampling

STILLS = Sampling(segments=4, frames=1, size=56, flow=None, framing="centre")  # keeps the shape


def read(path, sampling=STILLS, **fields):
    return read_clip(Video(name="x", path=str(path), **fields), sampling)


def ramp(count, step=4, size=(48, 64)):
    """Frames whose brightness tells their number."""
    return (np.full((*size, 3), number * step % 256, np.uint8) for number in range(count))


def shown(clip, step=4):
    return (clip.rgb.mean(axis=(1, 2, 3, 4)) / step).tolist()


def marked():
    frame = np.zeros((64, 80, 3), np.uint8)
    frame[:32, :40] = 255
    return frame


def assert_upright(clip):
    assert clip.rgb.shape[2:4] == (64, 80)
    assert np.abs(clip.rgb[0, 0].astype(int) - marked()).mean() < 8


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [
        ("a.avi", "mpeg4", {"max_b_frames": 2}),
        ("a.mp4", "libx264", {}),
        ("a.mkv", "libx264", {"pix_fmt": "yuv420p10le"}),
        ("a.mkv", "ffv1", {"pix_fmt": "gray"}),
        ("a.h264", "libx264", {}),  # no time stamps
        ("a.ts", "mpeg2video", {}),  # starts late
        ("a.webm", "libvpx", {}),
    ],
)
def test_each_segment_shows_its_middle(tmp_path, name, codec, settings):
    clip = read(write_video(tmp_path / name, ramp(60), codec, **settings))
    assert shown(clip) == pytest.approx([7, 22, 37, 52], abs=0.6)
    assert clip.times[-1, 1] == pytest.approx(2.4, abs=0.01)
    assert not clip.is_reinterpreted


def test_a_variable_rate_is_sampled_by_time(tmp_path):
    times = [*range(0, 500, 10), *range(500, 2000, 150)]
    clip = read(write_video(tmp_path / "a.mkv", ramp(60), "ffv1", times=times))
    assert shown(clip) == pytest.approx([23, 51, 54, 57], abs=1.5)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_tags_are_applied(tmp_path, degrees):
    stored = np.rot90(marked(), -degrees // 90)
    assert_upright(read(write_video(tmp_path / "a.mp4", [stored] * 4, rotation=degrees)))


def test_non_square_pixels_and_odd_sizes(tmp_path):
    squeezed = [marked()[:, ::2]] * 4
    assert_upright(read(write_video(tmp_path / "a.mp4", squeezed, sample_aspect_ratio=Fraction(2))))
    assert_upright(
        read(write_video(tmp_path / "b.mkv", [cv2.resize(marked(), (121, 97))] * 4, "ffv1"))
    )


def write_tracks(path, tracks, default=None):
    """Write one track for each list of frames."""
    with av.open(path, "w") as container:
        streams = [container.add_stream("ffv1", 25) for _ in tracks]
        for number, (stream, frames) in enumerate(zip(streams, tracks, strict=True)):
            stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
            stream.disposition = av.stream.Disposition(number == default)
        for stream, frames in zip(streams, tracks, strict=True):
            for frame in [*(av.VideoFrame.from_ndarray(x, "rgb24") for x in frames), None]:
                container.mux(stream.encode(frame))
    return path


@pytest.mark.parametrize(
    ("preview", "default"),
    [([marked()], 1), ([marked()], 0), ([marked()] * 60, 1), ([marked()[::4, ::4]] * 60, None)],
)
def test_a_preview_track_is_not_the_video(tmp_path, preview, default):
    clip = read(write_tracks(tmp_path / "a.mkv", [preview, list(ramp(60))], default))
    assert shown(clip) == pytest.approx([7, 22, 37, 52], abs=0.6)
    assert clip.is_reinterpreted


def test_of_equal_tracks_the_first_is_read(tmp_path):
    clip = read(write_tracks(tmp_path / "a.mkv", [list(ramp(60)), list(ramp(60, 0))]))
    assert shown(clip) == pytest.approx([7, 22, 37, 52], abs=0.6)
    assert not clip.is_reinterpreted


@pytest.mark.parametrize("as_frames", [False, True])
@pytest.mark.parametrize("framing", ["centre", "squeeze"])
def test_each_part_of_a_clip_that_turns_is_framed_as_if_alone(tmp_path, as_frames, framing):
    parts = [list(moving_square("up", 0, 20, *shape)) for shape in ((64, 96), (96, 64))]

    def written(name, *pieces):
        if as_frames:
            (tmp_path / name).mkdir()
            for number, frame in enumerate(frame for piece in pieces for frame in piece):
                cv2.imwrite(str(tmp_path / name / f"{number}.png"), frame)
            return tmp_path / name
        encoded = [write_video(tmp_path / "x.h264", x, "libx264").read_bytes() for x in pieces]
        (tmp_path / f"{name}.h264").write_bytes(b"".join(encoded))
        return tmp_path / f"{name}.h264"

    sampling = Sampling(segments=1, frames=2, size=56, framing=framing)
    turned = read(written("turned", *parts), replace(sampling, segments=2))
    assert turned.is_reinterpreted
    for number, part in enumerate(parts):
        alone = read(written(f"part{number}", part), sampling)
        for own, whole in ((alone.rgb, turned.rgb), (alone.flow, turned.flow)):
            top, left = (np.subtract(whole.shape[2:4], own.shape[2:4]) // 2).tolist()
            inside = whole[number, :, top : top + own.shape[2], left : left + own.shape[3]]
            assert own.any() and np.array_equal(inside, own[0])


def test_a_region(tmp_path):
    path = write_video(tmp_path / "a.mp4", [marked()] * 4)
    assert read(path, replace(STILLS, region="0,0,0.45,0.45")).rgb.min() > 230
    assert read(path, replace(STILLS, region="0.55,0,1,1")).rgb.max() < 25


def test_a_wrong_frame_count_and_metadata_that_is_not_utf8(tmp_path):
    path = write_video(tmp_path / "a.avi", ramp(60))
    expected, data = shown(read(path)), bytearray(path.read_bytes())
    for offset in (data.index(b"avih") + 24, data.index(b"strh") + 40):
        data[offset : offset + 4] = (90).to_bytes(4, "little")
    (tmp_path / "b.avi").write_bytes(data.replace(b"Lavf", b"\xe9\xff\xfe\xe9"))
    assert shown(read(tmp_path / "b.avi")) == expected


def test_cover_art_is_not_the_video(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        cover, stream = container.add_stream("mjpeg"), container.add_stream("mpeg4", 25)
        cover.codec_context.pix_fmt = "yuvj420p"
        cover.disposition = av.stream.Disposition.attached_pic
        for own in (cover, stream):
            own.codec_context.width, own.codec_context.height = 64, 48
        for own, frames in ((cover, [marked()]), (stream, ramp(60))):
            for frame in [*(av.VideoFrame.from_ndarray(x, "rgb24") for x in frames), None]:
                container.mux(own.encode(frame))
    assert shown(read(tmp_path / "a.mp4")) == pytest.approx([7, 22, 37, 52], abs=0.6)


@pytest.mark.parametrize("count", [1, 3])
def test_fewer_frames_than_segments(tmp_path, count):
    clip = read(write_video(tmp_path / "a.mp4", ramp(count, 50)), Sampling())
    assert clip.rgb.shape[:2] == clip.flow.shape[:2] == (12, 8)
    numbers = (clip.rgb.mean(axis=(2, 3, 4)) / 50).round()
    assert all(set(segment) == set(range(count)) for segment in numbers)


@pytest.mark.parametrize("times", [np.arange(75) / 25, np.arange(40) ** 2 / 500])
def test_a_short_clip_gives_a_video_model_distinct_frames(times):
    frames = choose_frames(Sampling(frames=16), times, None, None).frames
    assert (np.diff(frames) > 0).all() and (frames.min(), frames.max()) == (0, len(times) - 1)


def test_the_spacings():
    def gaps(seconds, spacing):
        choice = choose_frames(Sampling(spacing=spacing), np.arange(seconds * 25) / 25, None, None)
        return set(np.diff(choice.frames).ravel().tolist())

    assert [gaps(3, spacing) for spacing in ("distinct", "within")] == [{1}, {0, 1}]
    assert [gaps(96, spacing) for spacing in ("distinct", "within", "even")] == [{2}, {2}, {25}]


def test_a_long_video_is_sought_not_decoded(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", ramp(1500, size=(32, 32)), "libx264", gop_size=20)
    decoded, real = [], VideoFile._frames
    monkeypatch.setattr(
        VideoFile, "_frames", lambda *a, **k: (decoded.append(1) or x for x in real(*a, **k))
    )
    assert shown(read(path)) == pytest.approx([n % 64 for n in (187, 562, 937, 1312)], abs=0.6)
    assert len(decoded) < 200  # for four segments and the twelve moments of the signature


def test_a_cut_sees_no_frame_outside_it(tmp_path):
    path = write_video(tmp_path / "a.mkv", ramp(60), "ffv1")
    levels = read(path, Sampling(size=56), start=0.4, end=0.8).rgb.mean(axis=(2, 3, 4)) / 4
    assert (levels.min(), levels.max()) == pytest.approx((10, 19), abs=0.5)
    with pytest.raises(VideoError, match="past the video's end"):
        read(path, start=5.0, end=9.0)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.mkv", "a.ts", "a.flv"])
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_truncated_file_is_never_whole(tmp_path, name, share):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    codec = "flv" if name == "a.flv" else "mpeg4"
    path = write_video(tmp_path / name, moving_square("up", 0, 60), codec, options=options)
    read(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share) | 1])
    with pytest.raises(VideoError, match="truncated"):
        read(path)


def test_a_file_must_be_the_one_that_was_hashed(tmp_path):
    path = write_video(tmp_path / "a.mp4", ramp(9))
    assert read(path, stamp="another machine's", content=file_hash(path)).rgb.any()
    with pytest.raises(VideoError, match="changed"):
        read(path, stamp="older", content="other")


def test_files_that_are_no_videos(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("Dear diary\n" * 500)
    with wave.open(str(tmp_path / "sound.mp4"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8000))
    os.mkfifo(tmp_path / "pipe.mp4")
    write_video(tmp_path / "wide.mkv", ramp(1, size=(16, 8200)), "ffv1")
    write_video(tmp_path / "long.mkv", ramp(2), "ffv1", times=[0, 49 * 3_600_000])
    causes = {"empty": "empty", "text": "not a video", "sound": "only sound", "pipe": "a pipe"}
    for stem, cause in (causes | {"wide": "8192 pixels", "long": "48 hours"}).items():
        with pytest.raises(VideoError, match=cause):
            read(next(tmp_path.glob(f"{stem}.*")))


def test_a_playlist_opens_nothing_that_it_names(tmp_path):
    write_video(tmp_path / "real.ts", ramp(9))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/real.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            "ffconcat version 1.0\nfile real.ts\n",
            *map(playlist.format, ("real.ts", address)),
        ):
            (tmp_path / "list.mp4").write_text(text)
            with pytest.raises(VideoError, match="not a video"):
                read(tmp_path / "list.mp4")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("harm", ["hung", "crashed"])
def test_a_reader_that_hangs_or_crashes_costs_one_video(tmp_path, monkeypatch, harm):
    video = Video(name="x", path=str(write_video(tmp_path / "a.mp4", ramp(9))))
    with readers.Readers(1) as pool:
        pool.read(video, STILLS)
        process = pool.all[0].process
        process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch:
            if harm == "hung":
                patch.setattr(readers, "STALL_SECONDS", 0.3)
            else:
                threading.Timer(0.3, process.kill).start()
            assert harm in str(pool.read(video, STILLS))
        assert isinstance(pool.read(video, STILLS), Clip)


def drifting(rate, pixels_a_second=25):
    """A band that moves right over a still ground, for two seconds."""
    random = np.random.default_rng(0)
    ground, band = texture(random, 128, 170), texture(random, 44, 170)
    for number in range(2 * rate):
        shift = np.float32([[1, 0, number * pixels_a_second / rate], [0, 1, 0]])
        ground[42:86] = cv2.warpAffine(band, shift, (170, 44), borderMode=cv2.BORDER_WRAP)
        yield ground.copy()


@pytest.mark.parametrize(
    ("rate", "flow"), [(10, "dis-medium"), (60, "dis-medium"), (25, "dis-fast"), (25, "tvl1")]
)
def test_flow_is_pixels_per_80_ms_at_any_rate(tmp_path, rate, flow):
    path = write_video(tmp_path / "a.mkv", drifting(rate), "ffv1", rate)
    with readers.Readers(1) as pool:
        clip = pool.read(
            Video(name="x", path=str(path)),
            Sampling(segments=2, frames=2, flow=flow, framing="centre"),
        )
    within = 0.7 if flow == "dis-fast" else 0.25  # it smooths across the band's edges
    for flip, u in ((False, 2), (True, -2)):
        field = Crop(flip=flip).apply(clip.rgb, clip.flow, 112)[1] / 8
        assert field[:, :, 48:64].mean(axis=(0, 1, 2, 3)) == pytest.approx([u, 0], abs=within)
        assert np.abs(field[:, :, :16]).mean() < 0.15


def test_precomputed_flow_is_stretched_with_the_picture(tmp_path, monkeypatch):
    for number in range(2):
        for prefix in ("img", "x", "y"):  # 255 is 20 pixels
            cv2.imwrite(str(tmp_path / f"{prefix}_{number}.png"), np.full((40, 160), 255, np.uint8))
    monkeypatch.setattr(folder, "window", lambda *_: Window(80, 80, slice(None), slice(None)))
    flow = folder.FrameFolder(tmp_path, Sampling(), lambda: None).stored_flow(0, 1)
    assert flow.mean(axis=(0, 1)) == pytest.approx([10, 40])


@pytest.mark.parametrize(
    "names",
    [
        ("clip/img_{:05}.jpg", "clip/flow_x_{:05}.jpg", "clip/flow_y_{:05}.jpg"),
        ("clip/img_{}.png", "clip/x_{}.png", "clip/y_{}.png"),
        tuple(
            f"{top}/clip/frame{{:06}}.jpg" for top in ("jpegs_256", "tvl1_flow/u", "tvl1_flow/v")
        ),
    ],
)
@pytest.mark.parametrize("first", [0, 1])
def test_frames_with_precomputed_flow(tmp_path, names, first):
    u, v = np.full((2, 256, 340), 128, np.uint8)
    u[100:156] = round(255 * (4 + 20) / 40)  # 4 pixels a frame, at twice the encoder's size
    for pattern, images in zip(names, (ramp(20, size=(256, 340)), [u] * 19, [v] * 19), strict=True):
        for number, image in enumerate(images, start=first):
            (tmp_path / pattern).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(tmp_path / pattern.format(number)), image)
    for framing, speed in (("centre", 4), ("squeeze", 8 * 112 / 340)):
        sampling = Sampling(segments=4, frames=1, flow="precomputed", framing=framing)
        clip = read((tmp_path / names[0]).parent, sampling)
        assert shown(clip) == pytest.approx([2, 7, 12, 17], abs=0.3)
        band = clip.flow[:, :, 58:70, 10:-10] / 8
        assert band.mean(axis=(0, 1, 2, 3)) == pytest.approx([speed, 0], abs=0.15)
