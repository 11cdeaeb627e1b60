import pytest

from tbrnet.features.threads import write_behind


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
    assert next(items) <= 5
