"""Giving each video its part in a split, so that no group or copy lies on both sides."""

from collections.abc import Callable, Sequence

import numpy as np

from tbrnet.features.protocol.folds import hold_out, stratified_group_folds
from tbrnet.features.protocol.labels import Parts
from tbrnet.features.protocol.leaks import TrainingProvenance, refuse_seen
from tbrnet.features.protocol.plan import Plan, Split
from tbrnet.features.protocol.settings import DEFAULT_FOLDS, Protocol
from tbrnet.features.protocol.stretches import Timeline, cut_key
from tbrnet.features.runtime.errors import LeakError, OptionError, UserError, some


def takes_own_split(own: TrainingProvenance | None, protocol: Protocol) -> bool:
    return bool(own and own.split and not protocol.folds and protocol.split in (None, own.split))


def parts_by_split(
    plan: Plan, protocol: Protocol, given: dict[int, Parts]
) -> dict[int, Callable[[], Parts]]:
    """Return a maker of each split's parts."""
    grouping, own = plan.grouping, plan.grouping.own
    if protocol.final:
        return {1: lambda: np.full(len(plan.videos), "train")}
    if given and protocol.folds:
        raise OptionError("The videos already have a train and a test part, so leave out --folds.")
    if given:
        return {number: parts.copy for number, parts in given.items()}
    if own and own.split and takes_own_split(own, protocol):
        unused = np.isin([video.name for video in plan.videos], own.unused)
        tested = grouping.reached(own.test, grouping.without(unused))
        parts = np.where(unused, "unused", np.where(tested, "test", "train"))
        plan.notes.append(f"The split is the encoder's own ({own.summary()}).")
        return {own.split: parts.copy}

    for name in plan.confined_classes():
        members = [video for video in plan.videos if video.label == name]
        remedy = "Add videos of another group, or remove the class."
        if len(members) > 1 and all(video.is_cut for video in members):
            remedy += " --ungrouped scores each recording on separate stretches of time."
        elif len(members) > 1 and members[0].subfolder and not protocol.ungrouped:
            remedy += " If its subfolder is no person or place, give --ungrouped."
        raise UserError(
            f"All videos of the class {name!r} are one group (one file, recording, subfolder or "
            f"person), so it can't be both trained and tested. {remedy}"
        )
    groups = int(grouping.groups.max()) + 1
    folds = protocol.folds or min(DEFAULT_FOLDS, groups)
    if folds > groups:
        found = f" {plan.notes[-1]}" if grouping.found_by else ""
        raise UserError(f"--folds is {folds}, but there are only {groups} groups.{found}")
    fold = stratified_group_folds(plan.labels, grouping.groups, folds)

    def maker(number: int) -> Callable[[], Parts]:
        return lambda: np.where(fold == number - 1, "test", "train")

    return {number: maker(number) for number in range(1, folds + 1)}


def chosen_splits(
    numbers: list[int], protocol: Protocol, own: TrainingProvenance | None
) -> list[int]:
    if protocol.split is None:
        return [own.split] if own and own.split and own.split in numbers else numbers
    if protocol.split not in numbers:
        raise OptionError(f"There is no split {protocol.split}, only {some(numbers, 10)}.")
    return [protocol.split]


def make_split(
    plan: Plan, number: int, parts: Parts, provenance: Sequence[TrainingProvenance]
) -> Split:
    videos, grouping, name = plan.videos, plan.grouping, f"Split {number}"
    if "val" in parts and "test" not in parts:
        parts[parts == "val"] = "test"
        plan.notes.append(f"{name} has no test part, so its val part is scored as the test.")
    if unlisted := int((parts == "").sum()):
        plan.notes.append(f"{name} leaves out {unlisted:,} videos that it does not list.")
    copies = _drop_copies(plan, parts, "test", ("train", "val"))
    _drop_copies(plan, parts, "val", ("train",))
    _refuse_shared_groups(plan, parts, name)
    test = np.flatnonzero(parts == "test")
    refuse_seen(number, [videos[i] for i in test], [grouping.keys[i] for i in test], provenance)

    failed = np.isin(parts, ("train", "val", "test")) & [v.status == "failed" for v in videos]
    parts[failed] = ""
    validated = grouping.reached(grouping.own.val if grouping.own else (), grouping.groups)
    if (validated := validated & np.isin(parts, ("train", "val"))).any():
        parts[parts == "val"] = "train"
        parts[validated] = "val"
    train = np.flatnonzero(parts == "train")
    if untrained := sorted(set(plan.classes) - {videos[i].label for i in train}):
        why = f" {failed.sum()} of its videos could not be read." if failed.any() else ""
        raise UserError(
            f"{name} has no training video of {some(map(repr, untrained))}.{why} "
            "Add some, or remove the class."
        )
    if "val" not in parts:
        parts[train[hold_out(plan.labels[train], plan.units[train])]] = "val"
    split = Split(
        number=number,
        train=np.flatnonzero(parts == "train"),
        val=np.flatnonzero(parts == "val"),
        test=np.flatnonzero(parts == "test"),
        failed=int(failed.sum()),
        copies=copies,
    )
    if copies:
        plan.notes.append(
            f"{name}: {copies:,} copies of test videos, or cuts that overlap them, were "
            "dropped from training."
        )
    if not len(split.val):
        plan.notes.append(f"{name} has too few groups to validate on, so nothing is tuned.")
    return split


def _drop_copies(plan: Plan, parts: Parts, kept: str, others: tuple[str, ...]) -> int:
    is_copy = np.isin(plan.grouping.copy_of, plan.grouping.copy_of[parts == kept])
    if plan.grouping.is_by_time:
        times = Timeline(cut_key(plan.videos[i]) for i in np.flatnonzero(parts == kept))
        is_copy |= [times.overlaps(video) for video in plan.videos]
    dropped = np.isin(parts, others) & is_copy
    parts[dropped] = "copy"
    return int(dropped.sum())


def _refuse_shared_groups(plan: Plan, parts: Parts, name: str) -> None:
    groups = plan.grouping.without(np.isin(parts, ("copy", "unused")))
    for held, others in (("test", ("train", "val")), ("val", ("train",))):
        learning = np.isin(parts, others)
        shared = np.flatnonzero((parts == held) & np.isin(groups, groups[learning]))
        if len(shared):
            other = np.flatnonzero(learning & (groups == groups[shared[0]]))[0]
            raise LeakError(
                f"{name} has {len(shared):,} {held} videos whose group (file, recording, subfolder "
                f"or person) is trained on too: {plan.videos[shared[0]].name} and "
                f"{plan.videos[other].name}, for one. Their score would be too high.\nKeep each "
                "group on one side, or drop the given split and let tbrnet make folds. --ungrouped "
                "declares that subfolders and recordings are no groups."
            )
