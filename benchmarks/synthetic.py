"""Made-up data for the demo, the benchmarks and the tests.

python benchmarks/synthetic.py FOLDER     writes videos whose classes differ only in motion
"""

import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

MOTIONS = {
    "left": lambda t: (-t, 0),
    "right": lambda t: (t, 0),
    "up": lambda t: (0, -t),
    "bounce": lambda t: (0, np.sin(6 * t)),
}


def texture(random, height, width, grain=6):
    coarse = random.integers(0, 256, (height // grain + 2, width // grain + 2, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def moving_square(motion, seed, frames=40, height=120, width=160):
    """A textured square that moves over a textured ground. Both differ from seed to seed."""
    random, side = np.random.default_rng(seed), height // 3
    ground, square = texture(random, height, width), texture(random, side, side, 4)
    reach = random.uniform(0.7, 1) * (height - side) / 2
    for t in np.linspace(-1, 1, frames):
        x, y = MOTIONS[motion](t)
        top, left = int((height - side) / 2 + y * reach), int((width - side) / 2 + x * reach)
        frame = ground.copy()
        frame[top : top + side, left : left + side] = square
        yield frame


def write_video(path, frames, codec="mpeg4", rate=25, times=None, options=None, **settings):
    """Encode RGB frames. `times` are in milliseconds; `settings` are set on the stream."""
    path, frames = Path(path), iter(frames)
    path.parent.mkdir(parents=True, exist_ok=True)
    first, rotation = next(frames), settings.pop("rotation", None)
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, rate=rate)
        context = stream.codec_context
        context.height, context.width = first.shape[:2]
        context.bit_rate = int(10 * rate * first[..., 0].size)
        if times is not None:
            stream.time_base = context.time_base = Fraction(1, 1000)
        for name, value in ({"pix_fmt": "yuv420p"} | settings).items():
            setattr(context, name, value)
        if rotation is not None:
            stream.set_display_rotation(rotation)
        image, number = first, 0
        while image is not None:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            if times is not None:
                frame.pts, frame.time_base = int(times[number]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
            image, number = next(frames, None), number + 1
        container.mux(stream.encode())
    return path


def write_videos(folder, each=10, motions=tuple(MOTIONS), seed=0, **size):
    for row, motion in enumerate(motions):
        for number in range(each):
            frames = moving_square(motion, [seed, row, number], **size)
            write_video(Path(folder, motion, f"take{number}_{motion}.mp4"), frames)
    return Path(folder)


def write_recordings(folder, count=4, bouts=9, seed=0, height=48, width=64):
    """Write recordings in which a square moves now and then, and `annotations.csv` beside them."""
    random, lines = np.random.default_rng(seed), ["video,start,end,label"]
    for number in range(count):
        name, frames = f"recording{number}.mp4", []
        for motion in random.permutation(np.resize(["left", "up", "bounce"], bouts)):
            length, pause = random.integers(20, 36), random.integers(12, 24)
            moving = list(moving_square(motion, [seed, number], length, height, width))
            start = len(frames) + pause
            frames += [moving[0]] * pause + moving
            lines.append(f"{name},{start / 25},{len(frames) / 25},{motion}")
        write_video(Path(folder, "recordings", name), frames)
    Path(folder, "annotations.csv").write_text("\n".join(lines) + "\n")
    return Path(folder, "recordings"), Path(folder, "annotations.csv")


def write_store(path, features, labels, groups=None, shape=None):
    """Fill a store directly. `features` gives a (segment, width) array for each label."""
    from tbrnet.features.dataset.video import Video
    from tbrnet.features.store.header import Header
    from tbrnet.features.store.spec import FeatureSpec
    from tbrnet.features.store.writer import Writer

    segments, width = shape or features.shape[1:]
    halves = [("appearance_x", width // 2), ("motion_x", width - width // 2)]
    spec = FeatureSpec(encoder="synthetic", imported=Path(path).name)
    videos = [
        Video(
            name=f"{label}/{i:06}",
            label=label,
            content=f"{i:032}",
            group=groups[i] if groups else "",
        )
        for i, label in enumerate(labels)
    ]
    with Writer.open(path) as writer:
        writer.set_header(Header(spec=spec, segments=segments, feature=halves))
        writer.update(videos)
        stream = iter(features)
        for rows in writer.blocks("features", np.arange(len(videos))):
            writer.put(rows.tolist(), {"features": [next(stream) for _ in rows]})
    return path


def write_large_store(path, videos, classes=101, segments=12, width=8192):
    """Rectified features with a class signal, nuisance directions and noise, in little memory."""
    random = np.random.default_rng(0)
    mixing = random.standard_normal((256, width), np.float32) / 16
    centres = 0.25 * random.standard_normal((classes, 256), np.float32)
    noise = random.standard_normal((1000, width), np.float32)

    def features():
        for index in range(videos):
            latent = centres[index % classes] + random.standard_normal(256, np.float32)
            yield np.maximum(latent @ mixing + noise[random.integers(1000, size=segments)], 0)

    labels = [f"class{index % classes:03}" for index in range(videos)]
    return write_store(path, features(), labels, shape=(segments, width))


if __name__ == "__main__":
    if not Path(sys.argv[1]).exists():
        write_videos(sys.argv[1])
