"""Pictures look as a viewer shows them. The inputs follow the standards' own formulas."""

from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from synthetic import moving_square

from tbrnet.extract.video.clip import read_clip
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.spec import Sampling

STILLS = Sampling(segments=4, frames=1, size=56, flow=None)
COLOURS = np.array(
    [[255, 255, 255], [0, 0, 0], [128, 128, 128], [200, 60, 50], [60, 180, 90], [70, 80, 210]]
)
PQ, HLG, UNTAGGED = 16, 18, 2


def read(path, sampling=STILLS, segments=None, **cut):
    return read_clip(Video(name="x", path=str(path), **cut), sampling, segments)


def write_frames(path, frames, **tags):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 25)
        sizes = {"width": frames[0].width, "height": frames[0].height}
        for name, value in (sizes | {"pix_fmt": frames[0].format.name} | tags).items():
            setattr(stream.codec_context, name, value)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def seen(tmp_path, signal, size=(48, 64), **tags):
    """Write a frame for each row of luma (0 to 1) and chroma (±0.5), and read their colours."""
    codes = np.rint(256 * (signal * (219, 224, 224) + (16, 128, 128))).astype(np.uint16)
    planes = [np.tile(code, (*size, 1)) for code in codes]
    frames = [av.VideoFrame.from_ndarray(x, "yuv444p16le", channel_last=True) for x in planes]
    path = write_frames(tmp_path / "a.mkv", frames, **tags)
    clip = read(path, replace(STILLS, segments=len(signal)))
    return clip.rgb.mean(axis=(1, 2, 3)), clip.is_reinterpreted


def ycbcr(rgb, red, blue):
    luma = rgb @ (red, 1 - red - blue, blue)
    chroma = [(rgb[:, 2] - luma) / (2 - 2 * blue), (rgb[:, 0] - luma) / (2 - 2 * red)]
    return np.stack([luma, *chroma], axis=1)


def hdr_signal(transfer, mixing=None):
    """BT.2408: an ordinary display's light, with white at 203 nits, in BT.2020's primaries."""
    wide = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (COLOURS / 255) ** 2.4 @ np.transpose(wide)
    mixing = np.eye(3) if mixing is None else mixing
    if transfer == PQ:
        y = (nits @ mixing.T / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * y) / (1 + 18.6875 * y)) ** 78.84375
    luminance = (nits @ (0.2627, 0.6780, 0.0593) / 1000).clip(1e-9)[:, None]
    scene = nits / 1000 * luminance ** (-0.2 / 1.2) @ mixing.T
    upper = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_at_203_nits_is_white(tmp_path, transfer):
    signal = ycbcr(hdr_signal(transfer), 0.2627, 0.0593)
    colours, is_new = seen(tmp_path, signal, colorspace=9, color_primaries=9, color_trc=transfer)
    assert colours == pytest.approx(COLOURS, abs=6) and is_new


def test_ictcp(tmp_path):
    to_lms = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
    to_ictcp = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
    signal = hdr_signal(PQ, to_lms) @ to_ictcp.T
    colours, _ = seen(tmp_path, signal, colorspace=14, color_primaries=9, color_trc=PQ)
    assert colours == pytest.approx(COLOURS, abs=6)


def test_ycgco(tmp_path):
    signal = COLOURS / 255 @ np.transpose([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) / 4
    assert seen(tmp_path, signal, (47, 63), colorspace=8)[0] == pytest.approx(COLOURS, abs=2)


def test_colours_that_cannot_be_converted_are_not_called_damage(tmp_path):
    with pytest.raises(VideoError, match="can't convert its colours"):
        seen(tmp_path, np.zeros((1, 3)), colorspace=11)


@pytest.mark.parametrize(
    ("size", "tag", "is_bt709"),
    [
        ((36, 1280), UNTAGGED, True),
        ((1280, 36), UNTAGGED, True),
        ((640, 480), UNTAGGED, False),
        ((36, 1280), 6, False),
    ],
)
def test_untagged_hd_is_bt709(tmp_path, size, tag, is_bt709):
    weights = (0.2126, 0.0722) if is_bt709 else (0.299, 0.114)
    colours, is_new = seen(tmp_path, ycbcr(COLOURS[3:] / 255, *weights), size, colorspace=tag)
    assert colours == pytest.approx(COLOURS[3:], abs=2) and is_new == is_bt709


def fading_in():
    """Grey frames from 0 to 255 that brighten, which a scale for each frame would undo."""
    greys = np.array(list(moving_square("up", 0, 12, 48, 64)))[..., 0]
    greys[:, :8, :8], greys[:, -8:, -8:] = 0, 255
    return (greys * np.linspace(0.3, 1, 12)[:, None, None]).astype(np.uint8)


def write_deep(path, frames):
    """Write a folder of images (`png/`), a TIFF stack or a video."""
    if path.suffix == ".mkv":
        return write_frames(path, [av.VideoFrame.from_ndarray(x, "gray16le") for x in frames])
    if path.suffix == ".tif":
        cv2.imwritemulti(str(path), list(frames))
        return path
    path.mkdir()
    for number, frame in enumerate(frames):
        cv2.imwrite(str(path / f"{number}.{path.name}"), frame)
    return path


@pytest.mark.parametrize("name", ["png", "stack.tif", "video.mkv"])
@pytest.mark.parametrize(("gain", "offset"), [(257, 0), (16, 0), (4, 0), (1, 7400), (9, 29_000)])
def test_deep_pictures_have_one_scale_for_the_clip(tmp_path, name, gain, offset):
    greys = fading_in()
    deep = greys.astype(np.uint16) * gain + offset
    if offset:
        deep[:, 20, 30], deep[:, 30, 20] = 0, 65535  # a dead pixel and a hot one
    path = write_deep(tmp_path / name, deep)
    clip, twin = read(path), read(write_deep(tmp_path / "bmp", greys))
    means = [x.rgb.mean(axis=(1, 2, 3, 4)) for x in (clip, twin)]
    assert means[0] == pytest.approx(means[1], abs=1.5)
    assert clip.is_reinterpreted == (gain != 257 or name == "stack.tif")
    assert np.array_equal(read(path, segments=[0]).rgb[0], clip.rgb[0])
    cut = read(path, replace(STILLS, segments=1, size=56), start=0.04, end=0.08)
    assert np.array_equal(cut.rgb[0], clip.rgb[0])


@pytest.mark.parametrize(("gain", "offset"), [(1 / 255, 0), (0.05, -5)])
def test_pictures_of_floats(tmp_path, gain, offset):
    greys = fading_in()
    floats = (greys * gain + offset).astype(np.float32)
    floats[:, 0, 0] = np.nan
    clip, twin = (read(write_deep(tmp_path / x, y)) for x, y in (("tif", floats), ("bmp", greys)))
    assert np.abs(clip.rgb.astype(int) - twin.rgb).max() <= 1 and clip.is_reinterpreted


@pytest.mark.parametrize("name", ["png", "tif", "stack.tif"])
@pytest.mark.parametrize("gain", [16, 257])
def test_deep_colour_pictures(tmp_path, name, gain):
    frames = np.array(list(moving_square("up", 0, 4, 48, 64)))
    clip = read(write_deep(tmp_path / name, frames.astype(np.uint16) * gain))
    assert np.array_equal(clip.rgb, read(write_deep(tmp_path / "bmp", frames)).rgb)


def test_a_dim_ordinary_picture_stays_dim(tmp_path):
    Image.fromarray(fading_in()[0] // 4).save(tmp_path / "1.png")
    clip = read(tmp_path)
    assert clip.rgb.max() == 76 // 4 and not clip.is_reinterpreted
