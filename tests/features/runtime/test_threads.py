import threading

import pytest

from tbrnet.features.runtime.threads import map_ahead, write_behind


def test_what_has_arrived_is_written_before_an_interrupt_ends_the_job():
    def items():
        yield from range(50)
        raise KeyboardInterrupt

    batches = []
    with pytest.raises(KeyboardInterrupt):
        write_behind(batches.append, items(), 4)
    assert [item for batch in batches for item in batch] == list(range(50))
    assert max(map(len, batches)) <= 4


def test_a_failed_write_stops_the_job():
    def write(_):
        raise OSError("No space left on device")

    items = iter(range(1000))
    with pytest.raises(OSError, match="No space"):
        write_behind(write, items, 4)
    assert next(items) <= 8  # the batch that failed, and the one that waited for it


def test_reading_ahead_asks_for_an_item_after_each_that_it_gives():
    asked, release = [], threading.Event()

    def items():
        for item in range(8):
            asked.append(item)
            if item == 3:
                release.set()
            yield item

    ahead = [
        len(asked) - given
        for given, _ in enumerate(map_ahead(lambda _: release.wait(), items(), 2), 1)
    ]
    assert ahead[:5] == [3] * 5
