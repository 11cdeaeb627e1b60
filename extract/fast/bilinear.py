"""Convolving with three taps in fewer multiplications (Winograd, Toom-Cook).

An algorithm turns a tile of inputs and the taps into a few "points" each, multiplies them point by
point, and turns the products into a tile of outputs.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

# These lose about a third as much to rounding as the usual 0, ±1, ±2.
NODES = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
TILE = len(NODES) - 1


@dataclass(frozen=True)
class Algorithm:
    inputs: Tensor  # (point, input)
    taps: Tensor  # (point, tap)
    outputs: Tensor  # (output, point)


@cache
@torch.inference_mode(False)  # training uses the cached result too
def winograd() -> Algorithm:
    """F(4, 3): four outputs from six inputs in six products, not twelve."""

    def evaluate(terms: int) -> Tensor:
        """A polynomial's values at the nodes, and at infinity."""
        powers = torch.tensor(NODES, dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])

    interpolate = torch.linalg.inv(evaluate(TILE + 2)).T
    return Algorithm(interpolate.float(), evaluate(3).float(), evaluate(TILE).T.float())


@cache
@torch.inference_mode(False)
def along_time(frames: int) -> Algorithm | None:
    """Return an algorithm for a whole zero-padded sequence, or None where there is none.

    `inputs` is (tile × point, frame), and `outputs` gives one tile.
    """
    if frames == 1:  # the outer taps see only padding
        return Algorithm(torch.ones(1, 1), torch.tensor([[0.0, 1, 0]]), torch.ones(1, 1))
    if frames == 2:  # a 2×2 Toeplitz product takes three multiplications, as in Karatsuba's
        return Algorithm(
            torch.tensor([[1.0, 1], [0, 1], [1, 0]]),
            torch.tensor([[0.0, 1, 0], [0, -1, 1], [1, -1, 0]]),
            torch.tensor([[1.0, 1, 0], [1, 0, 1]]),
        )
    if frames % TILE:
        return None
    tile, padded = winograd(), torch.eye(frames + 2)[:, 1:-1]
    inputs = [tile.inputs @ padded[start : start + TILE + 2] for start in range(0, frames, TILE)]
    return Algorithm(torch.cat(inputs), tile.taps, tile.outputs)
