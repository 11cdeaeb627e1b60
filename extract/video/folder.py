"""Frames, and precomputed flow, from a folder of numbered images."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow
from PIL import ImageOps

from tbrnet.extract.video.geometry import Frame, Image, Window, check_resolution, window
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.dataset.frames import frame_files
from tbrnet.features.errors import VideoError, some


class FrameFolder:
    """One clip, shown at `sampling.fps`. A gap in the numbers is a gap in time."""

    def __init__(self, path: Path, sampling: Sampling, alive: Callable[[], None]) -> None:
        self.sampling, self.alive, self.files = sampling, alive, frame_files(path)
        if not self.files.rgb:
            raise VideoError("the folder holds no numbered frames")
        if len(self.files.rgb) > 1:
            names = some(images[0][1].name for images in self.files.rgb.values())
            raise VideoError(f"the folder holds several sequences ({names}); give each its own")
        (self.images,) = self.files.rgb.values()
        numbers = np.array([number for number, _ in self.images], np.float64)
        if (np.diff(numbers) == 0).any():
            raise VideoError("two frames in the folder have the same number")
        self.times = (numbers - numbers[0]) / sampling.fps

    def read(self, wanted: list[int]) -> dict[int, Frame]:
        frames = {}
        for number in wanted:
            scaled, view, _ = self._load(self.images[number][1], "RGB", self.sampling.size)
            frames[number] = view.cut(scaled)
        return frames

    def stored_flow(self, first: int, second: int) -> NDArray[np.float32]:
        """Add up the flow images from one frame to another: (height, width, 2) in pixels."""
        u, v, needed = self.files.u, self.files.v, len(self.images) - 1
        if len(u) != len(v) or not needed <= len(u) <= needed + 1:
            raise VideoError(
                f"its {needed + 1} frames need {needed} flow images for each axis, "
                f"but there are {len(u)} and {len(v)}"
            )
        sums = [sum(map(self._flow, axis[first:second])) for axis in (u, v)]
        return np.asarray(np.stack(sums, axis=-1), np.float32)

    def _flow(self, image: tuple[int, Path]) -> NDArray[np.float32]:
        scaled, view, scale = self._load(image[1], "L", self.sampling.flow_size)
        levels = scaled[view.rows, view.columns]
        return np.asarray((levels * (2 / 255) - 1) * self.sampling.flow_bound * scale, np.float32)

    def _load(self, path: Path, mode: str, crop: int) -> tuple[Image, Window, float]:
        """Return an image, upright and scaled, with its window and by how much it was scaled."""
        self.alive()
        try:
            with Pillow.open(path, formats=["JPEG", "PNG", "BMP", "WEBP", "TIFF"]) as stored:
                check_resolution(*stored.size)
                upright = ImageOps.exif_transpose(stored)
                if upright.mode.startswith("I;16"):  # `convert` would clip at 255
                    upright = Pillow.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
                view = window(upright.width, upright.height, crop, self.sampling)
                scaled = upright.convert(mode).resize(
                    (view.width, view.height), Pillow.Resampling.BILINEAR
                )
        except (OSError, SyntaxError, Pillow.DecompressionBombError) as error:
            raise VideoError(f"{path.name} is damaged, too large or not an image") from error
        return np.asarray(scaled), view, view.width / upright.width
