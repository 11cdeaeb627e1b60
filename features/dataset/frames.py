"""Where a folder of frames keeps its images, and its precomputed flow."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

IMAGE = re.compile(r"(?!\.)(.*?)(\d+)\.(?:jpe?g|png|bmp|webp|tiff?)", re.IGNORECASE)
FLOW_PREFIXES = {"flow_x_": "u", "x_": "u", "flow_y_": "v", "y_": "v"}
RGB_ROOT, FLOW_ROOT = "jpegs_256", "tvl1_flow"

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


def _sequences(folder: Path) -> dict[str, Numbered]:
    found: dict[str, Numbered] = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if match := IMAGE.fullmatch(entry.name):
                found.setdefault(match[1].lower(), []).append((int(match[2]), Path(entry)))
    return {prefix: sorted(images) for prefix, images in found.items()}
