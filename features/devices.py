"""Choosing the device, and sharing out its cores."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import psutil
import torch

from tbrnet.features.errors import OptionError
from tbrnet.features.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")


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
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)


def use_one_core() -> None:
    """Confine torch's work in the calling thread to that thread."""
    torch.get_num_threads()  # a thread's first call sets its count, and would undo ours
    torch.set_num_threads(1)


def map_on_cores(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Give each item one core. No core waits for another, and no bit depends on their number."""
    cores = torch.get_num_threads()
    try:
        yield from map_ahead(function, items, cores, use_one_core)
    finally:
        torch.set_num_threads(cores)  # the threads have changed the default too
