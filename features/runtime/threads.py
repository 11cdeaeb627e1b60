"""Mapping a function over a long stream, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_ahead[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int,
    initializer: Callable[[], object] | None = None,
) -> Iterator[R]:
    """Yield `function(item)` in order, with at most `2 * threads` results under way."""
    pool = ThreadPoolExecutor(threads, initializer=initializer)
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) >= 2 * threads or waiting[0].done():
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def write_behind[T](write: Callable[[list[T]], None], items: Iterable[T], most: int) -> None:
    """Pass each item to `write` in another thread. Those that arrive meanwhile go in one call."""
    waiting: list[T] = []
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: None)
        try:
            for item in items:
                waiting.append(item)
                if writing.done() or len(waiting) >= most:
                    writing.result()
                    writing, waiting = pool.submit(write, waiting), []
        finally:
            writing.result()
            write(waiting)
