"""The processes that train one encoder together, as `torchrun` starts them. Often just one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from tbrnet.features.errors import UserError

T = TypeVar("T")

PATIENCE = timedelta(hours=24)  # the others wait while the leader decodes every video


@dataclass
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None  # the only lasting reference to it: see `join`

    @property
    def leads(self) -> bool:
        """The leader alone writes the encoder's folder."""
        return self.rank == 0

    def share(self, work: Callable[[], T]) -> T:
        """Do `work` in the leader, and give its result, or its refusal, to all."""
        if self.size == 1:
            return work()
        box: list[Any] = [None]
        try:
            box[0] = work() if self.leads else None
        except UserError as refusal:
            box[0] = refusal
        distributed.broadcast_object_list(box, group=self.group)
        if isinstance(box[0], UserError):
            self.wait_for_all()
            raise box[0]
        result: T = box[0]
        return result

    def gather(self, own: T) -> list[T]:
        box: list[Any] = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(box, own, self.group)
        return box

    def wait_for_all(self) -> None:
        """Call before leaving, so that nobody hangs up while a message is on its way."""
        self.gather(None)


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
    if not distributed.is_initialized():
        yield Team(device)
        return
    # A group of our own, because only a group that nothing refers to stops its threads, and some
    # of torch's modules keep the default one for good. A Gloo thread that frees its last tensor
    # while Python shuts down aborts the process.
    rank, size = distributed.get_rank(), distributed.get_world_size()
    team = Team(device, rank, size, distributed.new_group(timeout=PATIENCE))
    try:
        yield team
        team.wait_for_all()
    finally:
        distributed.destroy_process_group(team.group)
        team.group = None
        if is_ours:
            distributed.destroy_process_group()
