import cv2
import numpy as np
import pytest
from off_centre import in_corner
from synthetic import moving_square, texture, write_video

import tbrnet
from tbrnet.extract.video.clip import Crop, read_clip
from tbrnet.extract.video.framing import Box, box_around_motion, framed_flow
from tbrnet.features.dataset.video import Video
from tbrnet.features.store.spec import Sampling
from tbrnet.features.store.store import Store


def seen(path, segment=None, **settings):
    """Return the frames and the flow, in pixels, that reach an encoder."""
    sampling = Sampling(**{"segments": 3, "frames": 2} | settings)
    clip = read_clip(Video(name="x", path=str(path)), sampling, segment)
    rgb, flow = Crop().apply(clip.rgb, clip.flow, sampling.size)
    return rgb.astype(int), flow / 8


@pytest.mark.parametrize("place", [0, 3, 6])
def test_a_small_subject_is_enlarged_wherever_it_is(tmp_path, place):
    action = np.full((16, 120, 160, 3), 100, np.uint8)
    for time, frame in enumerate(action):  # 0.8% of the whole frame
        frame[70 - 2 * time : 100 - 2 * time, 20:50] = 255
    video = write_video(tmp_path / "a.mkv", in_corner(action, place), "ffv1")
    share = (seen(video)[0] > 240).all(axis=-1).mean()
    assert share == pytest.approx((30 * 2.5 * 0.94 / 252) ** 2, rel=0.2)
    assert (seen(video, framing="squeeze")[0] > 240).all(axis=-1).mean() < 0.01


@pytest.mark.parametrize("framing", ["follow", "squeeze"])
@pytest.mark.parametrize("corner", [np.s_[:30, :30], np.s_[-30:, -30:]])
def test_every_corner_reaches_the_encoder(tmp_path, framing, corner):
    frames = np.zeros((12, 252, 448, 3), np.uint8)
    frames[:, 100:160, 180:260, 1] = np.array(list(moving_square("up", 0, 12, 60, 80)))[..., 1]
    frames[:, *corner, 0] = 255
    rgb, _ = seen(write_video(tmp_path / "a.mkv", frames, "ffv1"), framing=framing)
    assert rgb[..., 0].max() > 200


def test_a_still_clip_and_a_moving_camera_are_squeezed():
    ground = texture(np.random.default_rng(0), 90, 400)
    assert box_around_motion([ground[:, :160]] * 6) == Box()
    assert box_around_motion([ground[:, 20 * t : 20 * t + 160] for t in range(6)]) == Box()


def test_the_box_holds_the_motion_with_room_around_it():
    frames = np.zeros((2, 200, 400, 3), np.uint8)
    frames[0, 50:150, 250:350] = 255
    box = box_around_motion(list(frames))
    assert [*box.across, *box.down] == pytest.approx([0.6, 0.9, 0.2, 0.8], abs=0.02)


def test_stored_flow_is_enlarged_with_the_picture():
    flow = np.ones((100, 200, 2), np.float32)
    assert framed_flow(flow, Box(), 50, 4)[29, 29] == pytest.approx([0.25, 0.5])
    zoomed = framed_flow(flow, Box((0.1, 0.335), (0.3, 0.77)), 50, 4)
    assert zoomed[29, 29] == pytest.approx([1, 1]) and np.isfinite(zoomed).all()


def test_one_segment_is_framed_as_its_clip(tmp_path):
    video = write_video(tmp_path / "a.mp4", in_corner(moving_square("left", 0, 30), 1))
    for whole, one in zip(seen(video), seen(video, segment=[2]), strict=True):
        assert (whole[2] == one[0]).all()


def test_the_papers_framing_crops_112_from_171_by_128(tmp_path):
    frame = texture(np.random.default_rng(0), 180, 480, 30)
    rgb, _ = seen(write_video(tmp_path / "a.mkv", [frame] * 4, "ffv1"), framing="paper")
    expected = cv2.resize(frame, (171, 128), interpolation=cv2.INTER_AREA)[8:120, 29:141]
    assert np.abs(rgb[0, 0] - expected).mean() < 5


class Brightest(tbrnet.Encoder):
    sampling = tbrnet.Sampling(segments=1, frames=1, size=32, flow=None)

    def forward(self, rgb, flow):
        return rgb.amax(dim=(2, 3, 4))


@pytest.mark.parametrize(("framing", "level"), [(None, 1), ("centre", 0)])
def test_a_users_encoder_sees_the_side_unless_told_not_to(tmp_path, framing, level):
    frame = np.zeros((90, 320, 3), np.uint8)
    frame[:, :40] = 255
    write_video(tmp_path / "v/a.mp4", [frame] * 3)
    reading = tbrnet.Reading(framing=framing)
    tbrnet.extract_features(tmp_path / "v", tmp_path / "s", encoder=Brightest(), reading=reading)
    assert Store(tmp_path / "s").read("features", [0]) == pytest.approx(level, abs=0.05)
