"""The temporal decoder: ridge regression on the mean, the spread and the change of the features.

Each term of each layer is a block with a linear kernel. The kernels' mix, the penalty and the
softmax's temperature minimise the loss on whole groups that are left out, which has a closed form
too. All of that is settled on a sample. Further videos add only to one Gram matrix, in the sample's
principal components, so the cost grows linearly.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from tbrnet.decode.data.terms import Terms
from tbrnet.features.protocol.folds import Indices, stratified_group_folds
from tbrnet.features.runs.run import Arrays

MOST_COLUMNS = 3072  # of the Gram matrix, shared among the blocks
MOST_FOLDS = 30
STEPS = 25
# Priors on the logarithms, which keep a few dozen videos from choosing wildly.
USUAL_PENALTY, USUAL_SHARPNESS, PRIOR_DEVIATION = 0.1, 8.0, 1.5
LEAST_PENALTY = 1e-3  # less would be lost in float32's rounding
INTERCEPT = 3.0  # a constant column that is so large is all but free of the penalty


@dataclass(frozen=True)
class Temporal:
    terms: Terms
    weights: Tensor  # (2 + wave, width, class)
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Turn (video, segment, width) into (video, class) logits."""
        logits = self.bias
        for block, place in zip(self.terms(x), self.terms.places, strict=True):
            logits = logits + block @ self.weights[*place].flatten(0, 1)
        return logits

    def to_arrays(self) -> Arrays:
        tensors = vars(self.terms) | {"weights": self.weights, "bias": self.bias}
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        weights, bias = tensors.pop("weights"), tensors.pop("bias")
        return cls(Terms(**tensors), weights, bias)


@dataclass(frozen=True)
class Tuning:
    mix: Tensor  # each block's share
    penalty: float
    sharpness: float  # what turns the regression's outputs into logits
    loss: float | None  # on the groups that were left out
    logits: Tensor | None  # (video, class): the sample's, left out likewise


def left_out(kernel: Tensor, targets: Tensor, folds: list[Tensor]) -> Tensor:
    """Return what kernel regression predicts for each fold when it is fitted on the others.

    `kernel` has the penalty on its diagonal. The folds cover all videos.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    duals = inverse @ targets
    errors = [torch.linalg.solve(inverse[fold][:, fold], duals[fold]) for fold in folds]
    return targets - torch.cat(errors)[torch.cat(folds).argsort()]


@torch.enable_grad()
def tune(kernels: Tensor, labels: Tensor, groups: Indices, classes: int) -> Tuning:
    """`kernels` are (block, video, video)."""
    is_live = kernels.diagonal(dim1=1, dim2=2).mean(dim=1) > 0.01  # one segment has no change
    logits = torch.zeros(len(kernels), requires_grad=True)
    changes = torch.zeros(2, requires_grad=True)

    def values() -> tuple[Tensor, Tensor, Tensor]:
        mix = (logits - 1e4 * ~is_live).softmax(dim=0)
        factors = changes.clamp(-12, 12).exp()
        return mix, LEAST_PENALTY + USUAL_PENALTY * factors[0], USUAL_SHARPNESS * factors[1]

    fold = torch.from_numpy(stratified_group_folds(labels.numpy(), groups, MOST_FOLDS))
    folds = [torch.where(fold == number)[0] for number in fold.unique()]
    targets, identity = nn.functional.one_hot(labels, classes).float(), torch.eye(len(labels))

    def outputs() -> Tensor:
        mix, penalty, sharpness = values()
        kernel = torch.tensordot(mix, kernels, 1) + INTERCEPT**2 + penalty * identity
        return sharpness * left_out(kernel, targets, folds)

    optimiser = torch.optim.LBFGS(
        [logits, changes], max_iter=STEPS, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        prior = (logits.square().sum() + changes.square().sum()) / (2 * PRIOR_DEVIATION**2)
        total = nn.functional.cross_entropy(outputs(), labels) + prior / len(labels)
        total.backward()
        return total.detach()

    if len(folds) > 1:
        optimiser.step(objective)
    with torch.no_grad():
        mix, penalty, sharpness = values()
        tuning = Tuning(mix, float(penalty), float(sharpness), None, None)
        if len(folds) == 1:
            return tuning
        last = outputs()
    loss = float(nn.functional.cross_entropy(last, labels))
    return replace(tuning, loss=loss, logits=last)


def fit_temporal(
    terms: Terms,
    sample: list[Tensor],
    labels: Tensor,
    groups: Indices,
    rest: Iterable[tuple[Tensor, Tensor]],
    classes: int,
) -> tuple[Temporal, Tuning]:
    """Fit on a `sample`'s blocks, labels and groups, and on the `rest`: features with labels."""
    kernels = torch.stack([block @ block.T for block in sample])
    tuning = tune(kernels, labels, groups, classes)
    # A block's principal directions are sums of the sample's rows, with these coefficients.
    coefficients = [_components(kernel, MOST_COLUMNS // len(kernels)) for kernel in kernels]
    shares = tuning.mix.sqrt()
    sizes = [own.shape[1] for own in coefficients]
    gram = torch.eye(sum(sizes) + 1, dtype=torch.float64) * tuning.penalty
    class_sums = torch.zeros(classes, len(gram), dtype=torch.float64)

    def add(columns: list[Tensor], own_labels: Tensor) -> None:
        weighed = [share * x for share, x in zip(shares, columns, strict=True)]
        x = torch.cat([*weighed, torch.full((len(own_labels), 1), INTERCEPT)], dim=1)
        gram.add_(x.T @ x)
        class_sums.index_add_(0, own_labels, x.double())

    add([kernel @ own for kernel, own in zip(kernels, coefficients, strict=True)], labels)
    directions: list[Tensor] = []
    for x, own_labels in rest:
        directions = directions or [b.T @ own for b, own in zip(sample, coefficients, strict=True)]
        add([block @ own for block, own in zip(terms(x), directions, strict=True)], own_labels)

    solution = tuning.sharpness * torch.linalg.solve(gram, class_sums.T).float()
    *parts, intercept = solution.split([*sizes, 1])
    weights = torch.zeros(*terms.centre.shape, classes)
    for index, place in enumerate(terms.places):
        own = sample[index].T @ (coefficients[index] @ parts[index]) * shares[index]
        weights[*place] = own.view(weights[*place].shape)
    return Temporal(terms, weights, INTERCEPT * intercept[0]), tuning


def _components(kernel: Tensor, most: int) -> Tensor:
    """Return (video, component), which gives unit directions when it weighs a block's rows."""
    values, vectors = torch.linalg.eigh(kernel.double())
    kept = torch.where(values > 1e-5 * values[-1].clamp(min=1))[0][-most:]
    return torch.div(vectors[:, kept], values[kept].sqrt()).float()
