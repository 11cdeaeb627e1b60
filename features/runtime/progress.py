"""Telling the user what is going on: notes through `logging`, and bars with the time left."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sized

from tqdm import tqdm

log = logging.getLogger("tbrnet")


def progress[T](
    items: Iterable[T],
    what: str,
    total: int | None = None,
    size: Callable[[T], int] = lambda _: 1,
    is_shown: bool = True,
) -> Iterator[T]:
    """Yield `items` under a bar, which appears once the work has taken two seconds."""
    seconds = 0.2 if sys.stderr.isatty() else 15.0  # between updates: a job's log stays short
    total = len(items) if total is None and isinstance(items, Sized) else total
    if not is_shown:
        yield from items
        return
    with tqdm(desc=what, total=total, delay=2, mininterval=seconds, smoothing=0.05) as bar:
        for item in items:
            count = size(item)
            yield item
            bar.update(count)
