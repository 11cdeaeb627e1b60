"""The processes that train one encoder together, as `torchrun` starts them. Often just one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from tbrnet.features.runtime.devices import pick_device
from tbrnet.features.runtime.errors import UserError

PATIENCE = timedelta(hours=24)  # the others wait while the main process decodes every video


@dataclass
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None  # the only lasting reference to it: see `join_group`

    @property
    def is_main(self) -> bool:
        """The main process alone writes the encoder's folder."""
        return self.rank == 0

    def broadcast[T](self, work: Callable[[], T]) -> T:
        """Do `work` in the main process, and give its result, or its refusal, to all."""
        if self.size == 1:
            return work()
        box: list[Any] = [None]
        try:
            box[0] = work() if self.is_main else None
        except UserError as refusal:
            box[0] = refusal
        distributed.broadcast_object_list(box, group=self.group)
        if isinstance(box[0], UserError):
            self.wait_for_all()
            raise box[0]
        result: T = box[0]
        return result

    def gather[T](self, own: T) -> list[T]:
        box: list[Any] = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(box, own, self.group)
        return box

    def wait_for_all(self) -> None:
        """Call before leaving, so that nobody hangs up while a message is on its way."""
        self.gather(None)


@contextmanager
def join_group(device_name: str) -> Iterator[DistributedContext]:
    """Join the caller's process group, or the one that the environment describes."""
    is_ours = (
        "WORLD_SIZE" in os.environ and "RANK" in os.environ and not distributed.is_initialized()
    )
    device = _own_device(device_name)
    if is_ours:
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE
        )
    if not distributed.is_initialized():
        yield DistributedContext(device)
        return
    # A group of our own, because only a group that nothing refers to stops its threads, and some
    # of torch's modules keep the default one for good. A Gloo thread that frees its last tensor
    # while Python shuts down aborts the process.
    rank, size = distributed.get_rank(), distributed.get_world_size()
    context = DistributedContext(device, rank, size, distributed.new_group(timeout=PATIENCE))
    # After an error the others may be inside a collective, and NCCL would wait for them here.
    can_leave = distributed.get_backend(context.group) == "gloo"
    try:
        yield context
        context.wait_for_all()
        can_leave = True
    finally:
        if can_leave:
            distributed.destroy_process_group(context.group)
            context.group = None
            if is_ours:
                distributed.destroy_process_group()


def _own_device(name: str) -> torch.device:
    """Under `torchrun` each process has a GPU of its own, and touches no other."""
    wants_gpu = name.startswith("cuda") or (name == "auto" and torch.cuda.is_available())
    if not wants_gpu or "LOCAL_RANK" not in os.environ:
        return pick_device(name)
    device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
    torch.cuda.set_device(device)
    return device
