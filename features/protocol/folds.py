"""Dealing whole groups into folds with like shares of each class.

scikit-learn's StratifiedGroupKFold can leave a fold empty, and slows down badly with many groups.
"""

import itertools
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]

VALIDATION_FOLDS = 6


def stratified_group_folds(labels: Indices, groups: Indices, folds: int) -> Indices:
    """Return each video's fold. With as many folds as groups, fold k is group k."""
    groups = np.unique(groups, return_inverse=True)[1]
    if folds > groups.max():
        return groups
    members: list[Counter[int]] = [Counter() for _ in range(groups.max() + 1)]
    for label, group in zip(labels.tolist(), groups.tolist(), strict=True):
        members[group][label] += 1
    shuffled = np.random.RandomState(0).permutation(len(members))  # a stream that NumPy keeps fixed
    held, sizes = np.zeros((labels.max() + 1, folds)), np.zeros(folds)
    fold_of = np.zeros(len(members), np.intp)
    for group in sorted(shuffled.tolist(), key=lambda group: -members[group].total()):
        crowding = sum(count * held[label] for label, count in members[group].items())
        fold = fold_of[group] = np.argmin(crowding + sizes / (len(labels) + 1))
        for label, count in members[group].items():
            held[label, fold] += count
            sizes[fold] += count
    _spread_rare_classes(fold_of, members, folds)
    return fold_of[groups]


def _spread_rare_classes(fold_of: Indices, members: list[Counter[int]], folds: int) -> None:
    """Move groups until no class lies wholly in one fold, whose split could not train it."""
    homes: dict[int, list[int]] = {}
    for group, counts in enumerate(members):
        for label in counts:
            homes.setdefault(label, []).append(group)

    def confined(labels: Iterable[int]) -> int:
        return sum(len(homes[label]) > 1 and np.ptp(fold_of[homes[label]]) == 0 for label in labels)

    totals = np.array([counts.total() for counts in members])
    for label, own in homes.items():
        if not confined([label]):
            continue
        emptiest = np.argsort(np.bincount(fold_of, totals, folds), kind="stable")
        for group, fold in itertools.product(sorted(own, key=lambda g: totals[g]), emptiest):
            before, home = confined(members[group]), fold_of[group]
            fold_of[group] = fold
            if confined(members[group]) < before:
                break
            fold_of[group] = home


def hold_out(labels: Indices, groups: Indices) -> NDArray[np.bool_]:
    """Mark about a sixth of the groups for validation, but never a class's last."""
    fold = stratified_group_folds(labels, groups, VALIDATION_FOLDS)
    misfit = abs(np.bincount(fold) - len(fold) / VALIDATION_FOLDS)
    for candidate in np.argsort(misfit, kind="stable"):
        held = fold == candidate
        for label in np.unique(labels):
            if held[labels == label].all():
                held &= groups != groups[labels == label][0]
        if held.any():
            break
    return np.asarray(held)
