"""Saving a figure in which users' text stays text."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from tbrnet.features.runtime.files import MARK, replacing


@contextmanager
def drawing(
    path: Path, width_inches: float, height_inches: float, comment: str = ""
) -> Iterator[Figure]:
    """Yield a figure, and save it as a PNG."""
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # drawn as a box
        figure = Figure(figsize=(width_inches, height_inches), layout="constrained")
        yield figure
        with replacing(path) as partial:
            figure.savefig(
                partial, format="png", dpi=110, metadata={"Software": MARK, "Comment": comment}
            )
