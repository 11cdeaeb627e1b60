import numpy as np
import pytest
from synthetic import moving_square, write_video

from tbrnet.extract.video.clip import clip_of, read_clip
from tbrnet.extract.video.file import VideoFile
from tbrnet.extract.video.windows import windows_of
from tbrnet.features.dataset.video import Video
from tbrnet.features.store.spec import Sampling

SAMPLING = Sampling(segments=4, frames=2, size=32, flow=None, stride=0.5)


@pytest.mark.parametrize("name", ["one_key_frame.mp4", "raw.h264"])
def test_windows_are_decoded_in_one_pass_and_as_if_each_were_alone(name, tmp_path):
    frames = moving_square("bounce", 0, 650, 32, 32)
    path = write_video(tmp_path / name, frames, "libx264", gop_size=10_000)
    packets = []
    source = VideoFile(path, SAMPLING, lambda: packets.append(None))
    windows = windows_of(Video(name=name), (0, 26), SAMPLING)
    clips = [clip_of(source, window, SAMPLING) for window in windows]
    assert len(windows) == 13 and len(packets) < 3.1 * 650  # the index, any count, and the pass
    for index in (5, 12):
        alone = clip_of(VideoFile(path, SAMPLING, lambda: None), windows[index], SAMPLING)
        np.testing.assert_array_equal(clips[index].rgb, alone.rgb)


@pytest.mark.parametrize(("end", "edges"), [(0.1, [0, 0.1]), (2.2, [0, 2.2]), (2.3, [0, 2, 2.3])])
def test_a_short_remainder_joins_the_last_window(end, edges):
    windows = windows_of(Video(name="a"), (0, end), SAMPLING)
    assert [windows[0].start, *(window.end for window in windows)] == edges


@pytest.mark.parametrize("size", [32, 112])
def test_some_segments_are_read_as_in_the_whole_clip(size, tmp_path):
    video = Video(name="a", path=str(write_video(tmp_path / "a.mp4", moving_square("up", 0))))
    sampling = Sampling(segments=3, frames=2, size=size)
    whole = read_clip(video, sampling)
    for segments in ([0], [1, 2]):
        np.testing.assert_array_equal(
            read_clip(video, sampling, segments).flow, whole.flow[segments]
        )
