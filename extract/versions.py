"""The versions of the libraries, which a store records so that an upgrade never mixes features."""

import platform
from contextlib import suppress
from importlib import metadata

import av
import cv2
import numpy as np
import torch

from tbrnet import __version__


def library_versions() -> dict[str, str]:
    """Return the version of everything that lies between a file and its features."""
    versions = {
        "tbrnet": __version__,
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "av": av.__version__,
        "opencv": cv2.__version__,
    }
    for name in ("timm", "transformers"):  # slow to import
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
