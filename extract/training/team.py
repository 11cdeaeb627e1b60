"""The processes that train one encoder together, as `torchrun` starts them. Often just one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")

PATIENCE = timedelta(hours=24)  # the others wait while the leader decodes every video


@dataclass(frozen=True)
class Team:
    rank: int
    size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        """The leader alone writes the encoder's folder."""
        return self.rank == 0

    def share(self, work: Callable[[], T]) -> T:
        """Do `work` in the leader, and give its result to all."""
        box: list[Any] = [work() if self.leads else None]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        result: T = box[0]
        return result

    def gather(self, own: T) -> list[T]:
        box: list[Any] = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(box, own)
        return box


@contextmanager
def join(device: torch.device) -> Iterator[Team]:
    """Join the caller's process group, or the one that the environment describes."""
    is_ours = (
        "WORLD_SIZE" in os.environ and "RANK" in os.environ and not distributed.is_initialized()
    )
    if device.type == "cuda" and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if is_ours:
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE
        )
    try:
        together = distributed.is_initialized()
        yield Team(
            *(distributed.get_rank(), distributed.get_world_size()) if together else (0, 1), device
        )
    finally:
        if is_ours:
            distributed.destroy_process_group()
