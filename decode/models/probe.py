"""The linear probe: logistic regression on the standardised, full-width mean over time.

scikit-learn's needs every row in memory, twice. This one reads them a block at a time.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tbrnet.decode.data.table import Table, floored, moments
from tbrnet.features.protocol.folds import Indices
from tbrnet.features.runs.run import Trial

PENALTIES = (1e4, 1e3, 1e2, 1e1, 1.0)  # on half the squared weights, beside the summed loss
UNTUNED_PENALTY = 1e2
ITERATIONS = 40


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
    centre, deviation = moments(tables)
    deviation = floored(deviation, centre, widths)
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


def blended_logits(decoder: Tensor, probe: Tensor) -> Tensor:
    """Return the mean logits of a decoder and the probe. Both give (video, class) probabilities."""
    smallest = torch.finfo(decoder.dtype).tiny
    return (decoder.clamp(min=smallest).log() + probe.clamp(min=smallest).log()) / 2


def blended_trial(decoder: Trial, probe: Trial, val_labels: Indices) -> Trial:
    """A blend trains nothing, so its results follow from those of its halves."""
    test = blended_logits(torch.tensor(decoder.scores), torch.tensor(probe.scores))
    val = blended_logits(torch.tensor(decoder.val_scores), torch.tensor(probe.val_scores))
    top1, loss = quality(val, torch.from_numpy(val_labels)) if len(val) else (None, None)
    return replace(
        decoder,
        scores=test.softmax(dim=1).numpy(),
        val_scores=val.softmax(dim=1).numpy(),
        val_top1=top1,
        val_loss=loss,
    )
