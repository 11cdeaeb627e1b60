"""Choosing the device, and sharing out its cores."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tbrnet.extract.settings import Hardware
from tbrnet.features.errors import OptionError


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


def reader_count(hardware: Hardware, device: torch.device) -> int:
    """Beside a GPU, reading sets the pace. On a CPU a reader feeds two encoding cores or more."""
    cores = torch.get_num_threads()
    return hardware.workers or (max(2, cores // 2) if device.type == "cpu" else cores)


def use_one_core() -> None:
    """Confine torch's work in the calling thread to that thread."""
    torch.get_num_threads()  # a thread's first call sets its count, and would undo ours
    torch.set_num_threads(1)


@contextmanager
def cores_restored() -> Iterator[int]:
    """Yield torch's thread count, and put it back: `use_one_core` also changes the default."""
    cores = torch.get_num_threads()
    try:
        yield cores
    finally:
        torch.set_num_threads(cores)
