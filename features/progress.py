"""Telling the user what is going on: notes through `logging`, and bars with the time left."""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("tbrnet")


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a bar, which appears once the work has taken a second."""
    interval_seconds = 0.2 if sys.stderr.isatty() else 15.0  # keeps a job's log file short
    with tqdm(items, what, total, delay=1, mininterval=interval_seconds, smoothing=0.05) as bar:
        yield from bar
