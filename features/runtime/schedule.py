"""The arithmetic of epochs that both stages use: the paper's decay, and early stopping."""

import math
from dataclasses import dataclass, field

PAPER_STEADY_STEPS, PAPER_DECAY_STEPS = 2000, 100
PLATEAU_EPOCHS = 3
PAPER_STEEPEST, PAPER_LAST_SHARE = 0.95, 0.01


def paper_factor(step: int, steps: int) -> float:
    """Hold the rate, and then lower it by a fixed ratio, which the paper does not give.

    Ours leaves a hundredth of the rate at the last of `steps`, so a long training still learns.
    """

    def drops(at: int) -> int:
        return max(0, (at - PAPER_STEADY_STEPS) // PAPER_DECAY_STEPS + 1)

    ratio = max(PAPER_STEEPEST, PAPER_LAST_SHARE ** (1 / max(1, drops(steps - 1))))
    return float(ratio ** drops(step))


def cosine_factor(step: int, steps: int) -> float:
    """Rise over the first twentieth of the steps, and fall to nothing along a cosine."""
    return min(1.0, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


@dataclass
class History:
    """The learning curves, a value for each epoch."""

    curves: dict[str, list[float]] = field(default_factory=dict)

    def add(self, **values: float) -> None:
        for name, value in values.items():
            self.curves.setdefault(name, []).append(value)

    @property
    def epochs(self) -> int:
        return len(self.curves.get("train_loss", []))

    @property
    def best_epochs(self) -> int:
        """How many epochs gave the lowest validation loss. With no validation, all so far."""
        losses = self.curves.get("val_loss")
        return losses.index(min(losses)) + 1 if losses else self.epochs

    def has_stalled(self, patience: int) -> bool:
        return 0 < patience <= self.epochs - self.best_epochs


def plateau_factor(history: History) -> float:
    """STINP's schedule: a tenth of the rate when the validation loss stalls, at most twice."""
    best, waited, drops = math.inf, 0, 0
    for loss in history.curves.get("val_loss", []):
        best, waited = min(best, loss), 0 if loss < best else waited + 1
        if waited == PLATEAU_EPOCHS and drops < 2:
            waited, drops = 0, drops + 1
    return 0.1**drops
