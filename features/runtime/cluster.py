"""Spreading work over a Dask cluster. Workers only compute: the caller writes every result."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tbrnet.features.runtime.errors import UserError

CONNECT_SECONDS = 10
WORKER_SECONDS = 600  # a batch system may take a while to start the first


@contextmanager
def connect(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise UserError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, WORKER_SECONDS)
        except TimeoutError:
            raise UserError(f"The scheduler at {address} has no worker. Start one.") from None
        yield client


def spread[R, T](
    client: Any, function: Callable[..., R], items: Iterable[T], *shared: object
) -> Iterator[tuple[T, R]]:
    """Yield each item with `function(item, *shared)` as it ends, a few ahead for each thread.

    The scheduler keeps what is `shared`, so it outlives any worker, and runs a dead worker's
    items again.
    """
    from distributed import KilledWorker, as_completed

    held = [client.submit(_same, value, pure=False) for value in shared]
    waiting, under_way = iter(items), dict[Any, T]()
    finished = as_completed(loop=client.loop)

    def top_up() -> None:
        wanted = 3 * max(1, sum(client.nthreads().values())) - len(under_way)
        for item in itertools.islice(waiting, max(0, wanted)):
            future = client.submit(function, item, *held, pure=False)
            under_way[future] = item
            finished.add(future)

    top_up()
    for future in finished:
        try:
            result = future.result()
        except KilledWorker as error:
            raise UserError(
                f"One task killed worker after worker. See their logs. {error}"
            ) from None
        yield under_way.pop(future), result
        top_up()


def _same[T](value: T) -> T:
    return value
