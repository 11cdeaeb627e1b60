"""Which images make a clip: a folder of frames with its flow, or one file of many pages."""

import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

IMAGE = re.compile(r"(?!\.)(.*?)(\d+)(?:_?ms)?\.(?:jpe?g|png|bmp|webp|tiff?)", re.IGNORECASE)
FLOW_PREFIXES = {"flow_x_": "u", "x_": "u", "flow_y_": "v", "y_": "v"}
RGB_ROOT, FLOW_ROOT = "jpegs_256", "tvl1_flow"
STACK_SUFFIXES = frozenset({".tif", ".tiff", ".png", ".apng", ".webp"})
FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF"]

Numbered = list[tuple[int, Path]]


@dataclass(frozen=True)
class FrameFiles:
    """Images in the order of their numbers. `rgb` has one sequence for each name prefix."""

    rgb: dict[str, Numbered]
    u: Numbered
    v: Numbered


def frame_files(folder: Path) -> FrameFiles:
    """Find flow beside the frames (TSN, MMAction2), or in `tvl1_flow/{u,v}` (the paper)."""
    rgb = _sequences(folder)
    flow = {axis: rgb.pop(prefix) for prefix, axis in FLOW_PREFIXES.items() if prefix in rgb}
    for root in folder.absolute().parents:
        if root.name == RGB_ROOT and not flow:
            for axis in "uv":
                twin = root.parent / FLOW_ROOT / axis / folder.absolute().relative_to(root)
                flow[axis] = next(iter(_sequences(twin).values()), []) if twin.is_dir() else []
    return FrameFiles(rgb, flow.get("u", []), flow.get("v", []))


def is_stack(path: Path) -> bool:
    """Tell a TIFF stack or an animation from one picture, which may carry a smaller preview."""
    if path.suffix.lower() not in STACK_SUFFIXES or not path.is_file():
        return False
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.format != "TIFF":
                return getattr(image, "n_frames", 1) > 1
            size = image.size
            image.seek(1)
            return image.size == size
    except EOFError, OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError:
        return False


def stacks_among(folder: Path, names: Iterable[str]) -> list[str]:
    """Return the names of stacks. Of a numbered sequence, only the ends are opened at first."""
    sequences: dict[str, list[str]] = {}
    for name in sorted(names):
        match = IMAGE.fullmatch(name)
        sequences.setdefault(match[1] if match else name, []).append(name)
    return [
        name
        for own in sequences.values()
        if any(is_stack(folder / end) for end in {own[0], own[-1]})
        for name in own
        if is_stack(folder / name)
    ]


def _sequences(folder: Path) -> dict[str, Numbered]:
    found: dict[str, Numbered] = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if match := IMAGE.fullmatch(entry.name):
                found.setdefault(match[1].lower(), []).append((int(match[2]), Path(entry)))
    return {prefix: sorted(images) for prefix, images in found.items()}
