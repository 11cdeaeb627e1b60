"""A row of values for each video, read a block at a time, and the scale of its columns."""

import tempfile
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

BLOCK_VALUES = 8_000_000
HELD_VALUES = 40_000_000


class Table:
    """Rows of (video, width) with their labels. A large one spills to a file."""

    def __init__(self, blocks: Iterable[Tensor], labels: Tensor) -> None:
        self.labels, self.blocks = labels, list[Tensor | torch.Size]()
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.sums, held, waiting = torch.zeros(2, 1, dtype=torch.float64), 0, list[Tensor]()
        rows = 0
        for block in blocks:
            self.sums = self.sums + torch.stack([block.double(), block.double() ** 2]).sum(dim=1)
            waiting.append(block)
            rows += len(block)
            if sum(x.numel() for x in waiting) >= BLOCK_VALUES or rows == len(labels):
                joined, waiting = torch.cat(waiting), []
                held += joined.numel()
                if held > HELD_VALUES:
                    self.file.write(joined.numpy().data)
                self.blocks.append(joined.shape if held > HELD_VALUES else joined)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        self.file.seek(0)
        start, buffer = 0, torch.empty(0)
        for block in self.blocks:
            if not isinstance(block, Tensor):
                block = buffer = buffer.resize_(block)
                self.file.readinto(block.numpy().data)
            yield block, self.labels[start : start + len(block)]
            start += len(block)

    def close(self) -> None:
        self.file.close()


def floored(deviation: Tensor, centre: Tensor, widths: list[int], share: float = 0.1) -> Tensor:
    """Raise each layer's deviations to a `share` of their median, so that quiet units stay quiet.

    A constant unit's becomes infinite.
    """
    pieces = []
    for piece, offset in zip(deviation.split(widths), centre.split(widths), strict=True):
        varying = piece > 1e-5 * offset.abs()
        floor = share * piece[varying].median() if varying.any() else piece.new_zeros(())
        pieces.append(torch.where(varying, piece.clamp(min=floor), torch.inf))
    return torch.cat(pieces)


def moments(tables: list[Table]) -> tuple[Tensor, Tensor]:
    """Return each column's mean and standard deviation, over all of `tables`."""
    count = sum(len(table.labels) for table in tables)
    mean, square = sum((table.sums for table in tables if table.blocks), torch.zeros(1)) / count
    return mean.float(), (square - mean**2).clamp(min=0).sqrt().float()
