"""The linear probe: logistic regression on the standardised, full-width mean over time.

scikit-learn's needs every row in memory, twice. This one reads them a block at a time.
"""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

PENALTIES = (1e4, 1e3, 1e2, 1e1, 1.0)  # on half the squared weights, beside the summed loss
UNTUNED_PENALTY = 1e2
ITERATIONS = 40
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


def spread(deviation: Tensor, centre: Tensor, widths: list[int]) -> Tensor:
    """Floor each layer's deviations, so that a unit that is all but constant is not blown up."""
    pieces = []
    for piece, offset in zip(deviation.split(widths), centre.split(widths), strict=True):
        varying = piece > 1e-5 * offset.abs()
        floor = 0.1 * piece[varying].median() if varying.any() else piece.new_zeros(())
        pieces.append(torch.where(varying, piece.clamp(min=floor), torch.inf))
    return torch.cat(pieces)


@dataclass(frozen=True)
class Probe:
    """`logits = (mean - centre) @ weights + bias`, on features as they are stored."""

    centre: Tensor
    weights: Tensor
    bias: Tensor

    def __call__(self, means: Tensor) -> Tensor:
        return torch.addmm(self.bias, means - self.centre, self.weights)

    def losses(self, table: Table) -> Tensor:
        loss = nn.CrossEntropyLoss(reduction="none")
        return torch.cat([loss(self(x), labels) for x, labels in table])

    def validate(self, table: Table) -> tuple[float, float]:
        """Return top-1 in percent, and the mean loss."""
        return quality(torch.cat([self(x) for x, _ in table]), table.labels)


def quality(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    top1 = 100 * (logits.argmax(dim=1) == labels).double().mean()
    return float(top1), float(nn.functional.cross_entropy(logits, labels))


def fit(
    tables: list[Table],
    classes: int,
    widths: list[int],
    penalty: float,
    balance: list[float] | None = None,
    start: Probe | None = None,
    iterations: int = ITERATIONS,
) -> Probe:
    """Fit by L-BFGS. `balance` scales each layer after standardising."""
    count = sum(len(table.labels) for table in tables)
    mean, square = sum((table.sums for table in tables if table.blocks), torch.zeros(1)) / count
    centre = mean.float()
    deviation = spread((square - mean**2).clamp(min=0).sqrt().float(), centre, widths)
    factors = torch.tensor(balance or [1.0] * len(widths)).repeat_interleave(torch.tensor(widths))
    scale = (factors / deviation)[:, None]
    # In these units a step in the weights moves the logits about as far as one in the bias.
    unit = len(centre) ** -0.25
    weights, bias = torch.zeros(len(centre), classes), torch.zeros(classes)
    if start is not None:
        weights = (start.weights / (scale * unit)).nan_to_num(0.0, 0.0, 0.0)
        bias = start.bias.clone()

    def objective() -> Tensor:
        raw = weights * (scale * unit)
        offset = bias - centre @ raw
        loss, gradient, total = torch.zeros(()), torch.zeros_like(raw), torch.zeros(classes)
        for x, labels in (block for table in tables for block in table):
            logs = torch.addmm(offset, x, raw).log_softmax(dim=1)
            loss += nn.functional.nll_loss(logs, labels, reduction="sum")
            errors = logs.clamp(min=-40).exp()  # smaller ones would be slow denormals
            errors[torch.arange(len(x)), labels] -= 1
            gradient.addmm_(x.T, errors)
            total += errors.sum(dim=0)
        gradient.addr_(centre, total, alpha=-1).mul_(scale * unit)
        weights.grad = gradient.add_(weights, alpha=penalty * unit**2).div_(count)
        bias.grad = total / count
        return loss.add(weights.square().sum(), alpha=penalty / 2 * unit**2) / count

    torch.optim.LBFGS(
        [weights, bias],
        max_iter=iterations,
        history_size=8,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    ).step(objective)
    return Probe(centre, weights * (scale * unit), bias)


def tune(train: Table, val: Table, classes: int, widths: list[int]) -> tuple[Probe, float]:
    """Weaken the penalty while the validation loss falls. Return the best, and its penalty."""
    if not len(val.labels):
        return fit([train], classes, widths, UNTUNED_PENALTY), UNTUNED_PENALTY
    best, chosen = fit([train], classes, widths, PENALTIES[0]), PENALTIES[0]
    for penalty in PENALTIES[1:]:
        probe = fit([train], classes, widths, penalty, start=best)
        if probe.validate(val)[1] >= best.validate(val)[1]:
            break
        best, chosen = probe, penalty
    return best, chosen
