"""The evaluation protocol: from labelled videos to splits that leak nothing that can be seen."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.folds import Indices, deal, hold_out
from tbrnet.features.dataset.groups import FILE, PUBLIC_NAMES, connect, group_keys, named_key
from tbrnet.features.dataset.leaks import Exposure, inherited_key, own_exposure, refuse_seen
from tbrnet.features.dataset.listing import check_labels
from tbrnet.features.dataset.lists import apply_labels, apply_splits
from tbrnet.features.dataset.lookalikes import look_alikes
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import LeakError, OptionError, UserError, some
from tbrnet.features.settings import DEFAULT_FOLDS, Protocol

#: Classes, and videos in one split, of the sets for which the papers give figures.
FULL_SETS = {"UCF101": (101, 13_320), "HMDB51": (51, 5_100)}

Parts = NDArray[np.str_]  # train, val, test or "" for each video
#: Gives the looks of these videos, or None where they can't be known.
Looks = Callable[[Sequence[Video]], NDArray[np.uint8] | None]


@dataclass(frozen=True, kw_only=True)
class Split:
    """Positions in `Plan.videos`. A final split has no test videos."""

    number: int
    train: Indices
    val: Indices
    test: Indices
    failed: int  # videos that belong to the split but have no features
    copies: int  # copies of test videos, dropped from training


@dataclass(frozen=True, kw_only=True)
class Plan:
    videos: list[Video]
    classes: list[str]
    labels: Indices  # positions in `classes`
    groups: Indices
    keys: list[set[str]]
    splits: list[Split]
    notes: list[str]  # what a reader of the scores should know
    data_set: str  # UCF101 or HMDB51, if it is the whole of it under the official lists


def make_plan(
    videos: Sequence[Video],
    protocol: Protocol,
    exposures: Sequence[Exposure] = (),
    looks: Looks = lambda _: None,
    first_only: bool = False,
) -> Plan:
    """Split `videos`. Failed ones take their place in a split, and are then counted out."""
    notes: list[str] = []
    videos, listed = _labelled(videos, protocol, notes)
    classes = sorted({video.label for video in videos})
    if len(classes) < 2:
        raise UserError(f"Every video has the label {classes[0]!r}; at least two are needed.")
    labels = np.searchsorted(classes, [video.label for video in videos])
    own = own_exposure(exposures, videos)
    keys = [group_keys(video, protocol) | inherited_key(video, own) for video in videos]
    plan = Plan(
        videos=videos,
        classes=classes,
        labels=labels,
        groups=connect(keys),
        keys=keys,
        splits=[],
        notes=notes,
        data_set=_full_set(classes, keys, listed),
    )
    all_parts, are_our_folds = _parts(plan, protocol, listed, own)
    chosen = _chosen(list(all_parts), protocol, own)
    if own and protocol.split is None and len(chosen) < len(all_parts):
        notes.append(
            f"Only split {chosen[0]} is scored: the encoder trained on the others' test videos."
        )
    for number in chosen[:1] if first_only else chosen:
        plan.splits.append(_split(plan, number, all_parts[number](), own, exposures))
    if not protocol.final:
        _check_ungrouped(plan, protocol, looks, are_our_folds)
    return plan


def unlabelled_plan(videos: Sequence[Video], protocol: Protocol) -> Plan:
    """For learning from a teacher alone: no classes and no test, but groups to validate on."""
    keys = [group_keys(video, protocol) for video in videos]
    groups, labels = connect(keys), np.zeros(len(videos), np.intp)
    usable = np.flatnonzero([video.status != "failed" and video.part != "test" for video in videos])
    if not len(usable):
        raise UserError("No video can be trained on: each is a test video, or can't be read.")
    held = hold_out(labels[usable], groups[usable]) & (not protocol.final)
    failed = sum(video.status == "failed" for video in videos)
    split = Split(
        number=1, train=usable[~held], val=usable[held], test=usable[:0], failed=failed, copies=0
    )
    return Plan(
        videos=list(videos),
        classes=[],
        labels=labels,
        groups=groups,
        keys=keys,
        splits=[split],
        notes=[],
        data_set="",
    )


def _labelled(
    videos: Sequence[Video], protocol: Protocol, notes: list[str]
) -> tuple[list[Video], dict[int, Parts]]:
    """Return the videos that have a label, and their parts in each given split."""
    if protocol.labels:
        videos = apply_labels(videos, Path(protocol.labels), notes)
    parts = {1: [video.part for video in videos]} if any(video.part for video in videos) else {}
    if protocol.splits:
        videos, parts = apply_splits(videos, Path(protocol.splits), notes)
    check_labels(videos)
    kept = sorted((i for i, v in enumerate(videos) if v.label), key=lambda i: videos[i].name)
    if not kept:
        raise UserError("No video has a label. Put each class in a folder, or give --labels CSV.")
    if unlabelled := [video.name for video in videos if not video.label]:
        notes.append(
            f"{len(unlabelled):,} videos have no label, and are left out: {some(unlabelled)}."
        )
    return [videos[i] for i in kept], {n: np.array(p, "U6")[kept] for n, p in parts.items()}


def _full_set(classes: list[str], keys: list[set[str]], listed: dict[int, Parts]) -> str:
    for name in PUBLIC_NAMES:
        sizes = {(len(classes), int(np.isin(p, ("train", "test")).sum())) for p in listed.values()}
        is_named = all(any(key.startswith(name) for key in own) for own in keys)
        if sizes == {FULL_SETS[name]} and is_named:
            return name
    return ""


def _parts(
    plan: Plan, protocol: Protocol, listed: dict[int, Parts], own: Exposure | None
) -> tuple[dict[int, Callable[[], Parts]], bool]:
    """Return a maker of each split's parts, and whether they are folds made here."""
    if protocol.final:
        return {1: lambda: np.full(len(plan.videos), "train")}, False
    if listed and protocol.folds:
        raise OptionError("The videos already have a train and a test part, so leave out --folds.")
    if listed:
        return {number: parts.copy for number, parts in listed.items()}, False
    if own and own.split and not protocol.folds and protocol.split in (None, own.split):
        unused = np.isin([video.name for video in plan.videos], own.unused)
        tested = _groups_with(replace(plan, groups=_groups_without(plan, unused)), own.test)
        parts = np.where(unused, "unused", np.where(tested, "test", "train"))
        plan.notes.append(f"The split is the encoder's own ({own.summary()}).")
        return {own.split: parts.copy}, False

    for label, name in enumerate(plan.classes):
        if len(np.unique(plan.groups[plan.labels == label])) == 1:
            raise UserError(
                f"All videos of the class {name!r} are one group (one file, recording, subfolder "
                "or person), so it can't be both trained and tested. Add videos of another group, "
                "or remove the class. If its subfolder is no person or place, give --ungrouped."
            )
    groups = int(plan.groups.max()) + 1
    folds = protocol.folds or min(DEFAULT_FOLDS, groups)
    if folds > groups:
        raise UserError(f"--folds is {folds}, but there are only {groups} groups.")
    fold = deal(plan.labels, plan.groups, folds)

    def maker(number: int) -> Callable[[], Parts]:
        return lambda: np.where(fold == number - 1, "test", "train")

    return {number: maker(number) for number in range(1, folds + 1)}, True


def _groups_with(plan: Plan, keys: Sequence[str]) -> NDArray[np.bool_]:
    wanted = set(keys)
    return np.isin(plan.groups, plan.groups[[not wanted.isdisjoint(own) for own in plan.keys]])


def _groups_without(plan: Plan, dropped: NDArray[np.bool_]) -> Indices:
    """A copy that is left out no longer ties its own group to its twin's."""
    if not dropped.any():
        return plan.groups
    return connect([set() if out else own for out, own in zip(dropped, plan.keys, strict=True)])


def _chosen(numbers: list[int], protocol: Protocol, own: Exposure | None) -> list[int]:
    if protocol.split is None:
        return [own.split] if own and own.split and own.split in numbers else numbers
    if protocol.split not in numbers:
        raise OptionError(f"There is no split {protocol.split}, only {some(numbers, 10)}.")
    return [protocol.split]


def _split(
    plan: Plan, number: int, parts: Parts, own: Exposure | None, exposures: Sequence[Exposure]
) -> Split:
    videos, name = plan.videos, f"Split {number}"
    if "val" in parts and "test" not in parts:
        parts[parts == "val"] = "test"
        plan.notes.append(f"{name} has no test part, so its val part is scored as the test.")
    if unlisted := int((parts == "").sum()):
        plan.notes.append(f"{name} leaves out {unlisted:,} videos that it does not list.")
    copies = _drop_copies(plan, parts, "test", ("train", "val"))
    _drop_copies(plan, parts, "val", ("train",))
    _refuse_shared_groups(plan, parts, name)
    test = np.flatnonzero(parts == "test")
    refuse_seen(number, [videos[i].name for i in test], [plan.keys[i] for i in test], exposures)

    failed = np.isin(parts, ("train", "val", "test")) & [v.status == "failed" for v in videos]
    parts[failed] = ""
    if own and (validated := _groups_with(plan, own.val) & np.isin(parts, ("train", "val"))).any():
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
        parts[train[hold_out(plan.labels[train], plan.groups[train])]] = "val"
    split = Split(
        number=number,
        train=np.flatnonzero(parts == "train"),
        val=np.flatnonzero(parts == "val"),
        test=np.flatnonzero(parts == "test"),
        failed=int(failed.sum()),
        copies=copies,
    )
    untested = sorted(set(plan.classes) - {videos[i].label for i in split.test})
    if len(split.test) and untested:
        plan.notes.append(f"{name} has no test video of {some(untested, 10)}: not in mean_class.")
    if copies:
        plan.notes.append(f"{name}: {copies:,} copies of test videos were dropped from training.")
    if not len(split.val):
        plan.notes.append(f"{name} has too few groups to validate on, so nothing is tuned.")
    return split


def _drop_copies(plan: Plan, parts: Parts, kept: str, others: tuple[str, ...]) -> int:
    held = {plan.videos[i].identity for i in np.flatnonzero(parts == kept)}
    is_copy = [bool(video.content) and video.identity in held for video in plan.videos]
    dropped = np.isin(parts, others) & is_copy
    parts[dropped] = "copy"
    return int(dropped.sum())


def _refuse_shared_groups(plan: Plan, parts: Parts, name: str) -> None:
    groups = _groups_without(plan, np.isin(parts, ("copy", "unused")))
    for held, others in (("test", ("train", "val")), ("val", ("train",))):
        learning = np.isin(parts, others)
        shared = np.flatnonzero((parts == held) & np.isin(groups, groups[learning]))
        if len(shared):
            other = np.flatnonzero(learning & (groups == groups[shared[0]]))[0]
            raise LeakError(
                f"{name} has {len(shared):,} {held} videos whose group (file, recording, subfolder "
                f"or person) is trained on too: {plan.videos[shared[0]].name} and "
                f"{plan.videos[other].name}, for one. Their score would be too high.\nKeep each "
                "group on one side, or drop the given split and let tbrnet make folds. If "
                "subfolders are no people or places, give --ungrouped."
            )


def _check_ungrouped(plan: Plan, protocol: Protocol, looks: Looks, are_our_folds: bool) -> None:
    """Where no group is known, say so, and stop if clips seem to share recordings."""
    if empty := [split.number for split in plan.splits if not len(split.test)]:
        raise UserError(f"Split {empty[0]} has no test video. To train without one, give --final.")
    files = Counter(folder for folder, _ in {(v.subfolder.casefold(), v.file) for v in plan.videos})

    def is_alone(video: Video, keys: set[str]) -> bool:
        """A subfolder that holds one clip names no person or place."""
        is_own = files[video.subfolder.casefold()] == 1 and not (protocol.group_by or video.group)
        own = named_key(video.subfolder, protocol.group_prefix) if is_own else None
        return all(key.startswith(FILE) or key == own for key in keys)

    alone = np.array(list(map(is_alone, plan.videos, plan.keys, strict=False)))
    if not alone.any():
        return
    plan.notes.append(
        f"No groups are known for {alone.sum():,} of {len(alone):,} videos, so each file counts as "
        "one. The score does not cover new people or places."
    )
    if protocol.ungrouped or (seen := looks(plan.videos)) is None:
        return
    for split in plan.splits[:1] if are_our_folds else plan.splits:
        probes, others = split.test, np.concatenate([split.train, split.val])
        if are_our_folds:
            probes = others = np.concatenate([probes, others])
        if pairs := look_alikes(seen, plan.labels, plan.groups, probes[alone[probes]], others):
            named = some(f"{plan.videos[a].name} and {plan.videos[b].name}" for a, b in pairs)
            raise LeakError(
                f"Over a tenth of the clips have a look-alike in their own class and in no other: "
                f"{named}. If they were cut from one recording, the score would be too high.\n"
                "Name the recordings with --group-by REGEX or a `group` column, or give "
                "--ungrouped if the clips are independent."
            )
