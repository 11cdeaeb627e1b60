"""Choosing the device, and sharing out its cores."""

import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import torch

from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.runtime.progress import log
from tbrnet.features.runtime.threads import map_ahead

ONE_THREAD = threading.RLock()


def pick_device(name: str) -> torch.device:
    """Return the device that `name` means. `auto` is the first CUDA GPU that works, or the CPU."""
    if name == "auto":
        return _first_usable()
    if fault := _fault(name):
        raise OptionError(f"--device {name} can't be used here: {fault}")
    return torch.device(name)


def _fault(name: str) -> str | None:
    """Run a kernel there: memory can be had on a GPU for which the wheel has no code."""
    try:
        torch.ones(1, device=name).add(1).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        return (str(error).strip() or type(error).__name__).splitlines()[0]
    return None


def _first_usable() -> torch.device:
    if not torch.cuda.is_available():
        # An old driver, or a wheel without CUDA, looks to torch like having no GPU.
        if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            _pass_over("the NVIDIA GPU", _fault("cuda") or "CUDA is not available")
        return torch.device("cpu")
    for name in ("cuda", *(f"cuda:{n}" for n in range(1, torch.cuda.device_count()))):
        if not (fault := _fault(name)):
            return torch.device(name)
        _pass_over(name, fault)
    return torch.device("cpu")


@cache  # every stage picks a device, and once is enough
def _pass_over(device: str, fault: str) -> None:
    log.warning(
        f"Not using {device}, as torch {torch.__version__} can't: {fault.rstrip('.')}. Install "
        "the build of torch for this GPU and driver (pytorch.org), or give --device cpu."
    )


def alone_on(device: torch.device) -> AbstractContextManager[object]:
    """Keep other threads off an Apple GPU, where two at once abort the process."""
    return ONE_THREAD if device.type == "mps" else nullcontext()


def sleep_until_done(device: torch.device) -> None:
    """Wait for a GPU's kernels. CUDA's own wait spins, on a core that a reader could use."""
    if device.type == "cuda":
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(device))
        done.synchronize()


class ExactFloat32:
    """While any thread is inside, torch rounds no float32 product to TF32 or bfloat16.

    The settings are the whole process's, so the last thread to leave puts the caller's back.
    """

    def __init__(self, *operations: Any) -> None:
        self.operations, self.lock = operations, threading.Lock()
        self.inside = 0
        self.callers: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self.lock:
            if not self.inside:
                settings = [(operation, operation.fp32_precision) for operation in self.operations]
                self.callers = [pair for pair in settings if pair[1] not in ("ieee", "none")]
                for operation, _ in self.callers:
                    operation.fp32_precision = "ieee"
            self.inside += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.inside -= 1
            if self.inside:
                return
            for operation, precision in self.callers:
                operation.fp32_precision = "none"  # it may have followed a wider setting
                if operation.fp32_precision != precision:
                    operation.fp32_precision = precision


_backends: Any = torch.backends
EXACT_FLOAT32 = {
    "cuda": ExactFloat32(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    "cpu": ExactFloat32(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
}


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


def map_on_cores[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int | None = None
) -> Iterator[R]:
    """Give each item one core. No core waits for another, and no bit depends on their number."""
    cores = torch.get_num_threads()
    try:
        yield from map_ahead(function, items, threads or cores, use_one_core)
    finally:
        torch.set_num_threads(cores)  # the threads have changed the default too


class CorePool:
    """A lasting thread for each core, for work so short that starting threads would show."""

    def __init__(self) -> None:
        self.size = torch.get_num_threads()
        self.threads = ThreadPoolExecutor(self.size, initializer=use_one_core)
        all_started = threading.Barrier(self.size)
        list(self.threads.map(lambda _: all_started.wait(), range(self.size)))
        torch.set_num_threads(self.size)  # the threads have changed the default too
