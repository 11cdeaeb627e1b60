"""Choosing the device, and sharing out its cores."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import psutil
import torch

from tbrnet.features.errors import OptionError, UserError
from tbrnet.features.threads import map_ahead


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise OptionError(f"--device {name} can't be used here: {reason}") from None
    return device


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what an earlier stage has freed would count as taken
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)


@dataclass
class Batcher:
    """Cuts work into batches, and halves them when memory runs out. Threads may share one."""

    size: int
    item: str  # for the message

    def map[R](self, function: Callable[[slice], R], count: int) -> list[R]:
        results, done = [], 0
        while done < count:
            size = min(self.size, count - done)
            try:
                results.append(function(slice(done, done + size)))
                done += size
            except torch.OutOfMemoryError:
                if size == 1:
                    raise UserError(f"One {self.item} does not fit in the GPU's memory.") from None
                self.size = min(self.size, size // 2)
        return results


def use_one_core() -> None:
    """Confine torch's work in the calling thread to that thread."""
    torch.get_num_threads()  # a thread's first call sets its count, and would undo ours
    torch.set_num_threads(1)


def map_on_cores[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Give each item one core. No core waits for another, and no bit depends on their number."""
    cores = torch.get_num_threads()
    try:
        yield from map_ahead(function, items, cores, use_one_core)
    finally:
        torch.set_num_threads(cores)  # the threads have changed the default too
