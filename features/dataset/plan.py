"""The evaluation protocol: from labelled videos to splits that leak nothing that can be seen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.folds import VALIDATION_FOLDS, Indices, deal, hold_out
from tbrnet.features.dataset.grouping import Grouping, found_note, refuse_twins
from tbrnet.features.dataset.groups import PUBLIC_NAMES, refuse_idle_grouping
from tbrnet.features.dataset.leaks import Exposure, refuse_seen
from tbrnet.features.dataset.listing import check_labels
from tbrnet.features.dataset.lists import apply_labels, apply_splits
from tbrnet.features.dataset.repeats import Repeats, Survey
from tbrnet.features.dataset.stretches import Timeline, cut_key, is_shuffled
from tbrnet.features.dataset.video import Video
from tbrnet.features.errors import LeakError, OptionError, UserError, some
from tbrnet.features.settings import DEFAULT_FOLDS, Protocol

#: Classes, and videos in one split, of the sets for which the papers give figures.
FULL_SETS = {"UCF101": (101, 13_320), "HMDB51": (51, 5_100)}

Parts = NDArray[np.str_]  # train, val, test or "" for each video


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
    classes: list[str]
    labels: Indices  # positions in `classes`
    grouping: Grouping
    #: What validation keeps whole: the groups, and those found that a given split overrules.
    units: Indices
    splits: list[Split]
    notes: list[str]  # what a reader of the scores should know
    data_set: str = ""  # UCF101 or HMDB51, if it is the whole of it under the official lists

    @property
    def videos(self) -> list[Video]:
        return self.grouping.videos

    @property
    def groups(self) -> Indices:
        return self.grouping.groups


def make_plan(
    videos: Sequence[Video],
    protocol: Protocol,
    exposures: Sequence[Exposure] = (),
    survey: Survey | None = None,
    first_only: bool = False,
) -> Plan:
    """Split `videos`. Failed ones take their place in a split, and are then counted out.

    With a `survey`, repeats are looked for among the videos whose groups are unknown.
    """
    notes: list[str] = []
    videos, listed = _labelled(videos, protocol, notes)
    classes = sorted({video.label for video in videos})
    if len(classes) < 2:
        raise UserError(f"Every video has the label {classes[0]!r}; at least two are needed.")
    if not protocol.final:
        refuse_idle_grouping(videos, protocol)
    labels = np.searchsorted(classes, [video.label for video in videos])
    grouping = Grouping.of(videos, protocol, exposures)
    plan = Plan(
        classes=classes,
        labels=labels,
        grouping=grouping,
        units=grouping.groups,
        splits=[],
        notes=notes,
        data_set=_full_set(classes, grouping.keys, listed),
    )
    own = grouping.own
    given = {} if protocol.final else listed
    is_split_given = bool(given or (own and own.split and not protocol.final))
    if _needs_stretches(plan, protocol, given):
        plan = _in_stretches(plan, protocol, given)
    repeats = plan.grouping.repeats(labels, protocol, survey) if survey else None
    plan = _with_found_groups(plan, protocol, repeats, is_split_given)

    all_parts = _parts(plan, protocol, given)
    chosen = _chosen(list(all_parts), protocol, own)
    if own and protocol.split is None and len(chosen) < len(all_parts):
        notes.append(
            f"Only split {chosen[0]} is scored: the encoder trained on the others' test videos."
        )
    for number in chosen[:1] if first_only else chosen:
        plan.splits.append(_split(plan, number, all_parts[number](), exposures))
    if not protocol.final:
        _check_tests(plan, repeats, is_split_given)
        _note_what_is_known(plan, protocol, exposures)
    return plan


def unlabelled_plan(videos: Sequence[Video], protocol: Protocol) -> Plan:
    """For learning from a teacher alone: no classes and no test, but groups to validate on."""
    grouping, labels = Grouping.of(list(videos), protocol, ()), np.zeros(len(videos), np.intp)
    usable = np.flatnonzero([video.status != "failed" and video.part != "test" for video in videos])
    if not len(usable):
        raise UserError("No video can be trained on: each is a test video, or can't be read.")
    held = hold_out(labels[usable], grouping.groups[usable]) & (not protocol.final)
    failed = sum(video.status == "failed" for video in videos)
    split = Split(
        number=1, train=usable[~held], val=usable[held], test=usable[:0], failed=failed, copies=0
    )
    return Plan(
        classes=[],
        labels=labels,
        grouping=grouping,
        units=grouping.groups,
        splits=[split],
        notes=[],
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
    kept = _without_contradictions(videos, kept, notes)
    if unlabelled := [video.name for video in videos if not video.label]:
        notes.append(
            f"{len(unlabelled):,} videos have no label, and are left out: {some(unlabelled)}."
        )
    return [videos[i] for i in kept], {n: np.array(p, "U6")[kept] for n, p in parts.items()}


def _without_contradictions(
    videos: Sequence[Video], kept: list[int], notes: list[str]
) -> list[int]:
    """Leave out a file that lies in several classes."""
    labels: dict[object, set[str]] = {}
    for index in kept:
        labels.setdefault(videos[index].identity, set()).add(videos[index].label)
    torn = {i for i in kept if videos[i].content and len(labels[videos[i].identity]) > 1}
    names = some(videos[i].name for i in sorted(torn, key=lambda i: (videos[i].content, i)))
    if len(torn) == len(kept):
        raise UserError(f"Every file lies in several classes ({names}). Give each one label.")
    if torn:
        notes.append(f"The same file lies in several classes, and is left out: {names}.")
    return [index for index in kept if index not in torn]


def _full_set(classes: list[str], keys: list[set[str]], listed: dict[int, Parts]) -> str:
    """Name the public set that this is. A few of its files may have been left out as copies."""
    for name in PUBLIC_NAMES:
        count, size = FULL_SETS[name]
        sizes = [np.isin(parts, ("train", "test")).sum() for parts in listed.values()]
        is_whole = len(classes) == count and all(0.999 * size <= own <= size for own in sizes)
        is_named = all(any(key.startswith(name) for key in own) for own in keys)
        if listed and is_whole and is_named:
            return name
    return ""


def _confined_classes(plan: Plan) -> list[str]:
    """Return the classes that lie in one group."""
    spans = np.bincount(np.unique([plan.labels, plan.groups], axis=1)[0])
    return [plan.classes[label] for label in np.flatnonzero(spans == 1)]


def _needs_stretches(plan: Plan, protocol: Protocol, given: dict[int, Parts]) -> bool:
    """Cuts of a recording stay together, unless it is the only one or the user waives that."""
    videos, own = plan.videos, plan.grouping.own
    if not any(video.is_cut for video in videos):
        return False
    if len({video.content for video in videos}) == 1 or (own and Timeline(own.train).spans):
        return True
    groups = plan.groups
    is_crossed = any(
        np.isin(groups[parts == "train"], groups[np.isin(parts, ("val", "test"))]).any()
        for parts in given.values()
    )
    return protocol.ungrouped and (is_crossed if given else bool(_confined_classes(plan)))


def _in_stretches(plan: Plan, protocol: Protocol, given: dict[int, Parts]) -> Plan:
    grouping = plan.grouping.by_time()
    for number, parts in given.items():
        tested = parts == ("test" if "test" in parts else "val")
        if is_shuffled(plan.videos, tested) and not protocol.ungrouped:
            raise LeakError(
                f"Split {number}'s test cuts are strewn among training cuts of the same recording, "
                "so their score would be too high.\nTest on a stretch of its own, or drop the "
                "given split and let tbrnet make folds. --ungrouped scores it as it is."
            )
    if not protocol.final:
        plan.notes.append(
            "Cuts of one recording are scored on separate stretches of time. The score does not "
            "cover new recordings, people or places."
        )
    if given or _takes_own_split(grouping.own, protocol):
        units = grouping.in_stretches(plan.labels, VALIDATION_FOLDS).groups
        return replace(plan, grouping=grouping, units=units)
    grouping = grouping.in_stretches(plan.labels, protocol.folds or DEFAULT_FOLDS)
    return replace(plan, grouping=grouping, units=grouping.groups)


def _with_found_groups(
    plan: Plan, protocol: Protocol, repeats: Repeats | None, is_split_given: bool
) -> Plan:
    if repeats is None or (pattern := repeats.best_field()) is None:
        return plan
    shapes = "validation" if is_split_given or protocol.final else "the folds"
    plan.notes.append(found_note([plan.videos[i] for i in repeats.searched], pattern, shapes))
    found = plan.grouping.by_field(pattern, protocol)
    return replace(plan, grouping=plan.grouping if is_split_given else found, units=found.groups)


def _takes_own_split(own: Exposure | None, protocol: Protocol) -> bool:
    return bool(own and own.split and not protocol.folds and protocol.split in (None, own.split))


def _parts(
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
    if own and own.split and _takes_own_split(own, protocol):
        unused = np.isin([video.name for video in plan.videos], own.unused)
        tested = grouping.reached(own.test, grouping.without(unused))
        parts = np.where(unused, "unused", np.where(tested, "test", "train"))
        plan.notes.append(f"The split is the encoder's own ({own.summary()}).")
        return {own.split: parts.copy}

    for name in _confined_classes(plan):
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
    fold = deal(plan.labels, grouping.groups, folds)

    def maker(number: int) -> Callable[[], Parts]:
        return lambda: np.where(fold == number - 1, "test", "train")

    return {number: maker(number) for number in range(1, folds + 1)}


def _chosen(numbers: list[int], protocol: Protocol, own: Exposure | None) -> list[int]:
    if protocol.split is None:
        return [own.split] if own and own.split and own.split in numbers else numbers
    if protocol.split not in numbers:
        raise OptionError(f"There is no split {protocol.split}, only {some(numbers, 10)}.")
    return [protocol.split]


def _split(plan: Plan, number: int, parts: Parts, exposures: Sequence[Exposure]) -> Split:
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
    refuse_seen(number, [videos[i] for i in test], [grouping.keys[i] for i in test], exposures)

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


def _check_tests(plan: Plan, repeats: Repeats | None, is_split_given: bool) -> None:
    """Refuse a split with nothing to test, and twins that no group keeps on one side."""
    if empty := [split.number for split in plan.splits if not len(split.test)]:
        raise UserError(f"Split {empty[0]} has no test video. To train without one, give --final.")
    if repeats is None:
        return
    positions, groups = np.arange(len(plan.videos)), plan.groups
    if not is_split_given:
        refuse_twins(plan.videos, repeats.twins(groups, positions >= 0, positions >= 0), "")
        return
    for split in plan.splits:
        tested, trained = (np.isin(positions, p) for p in (split.test, [*split.train, *split.val]))
        where = f" across split {split.number}"
        refuse_twins(plan.videos, repeats.twins(groups, tested, trained), where)
        if np.isin(plan.units[tested], plan.units[trained]).any():
            plan.notes.append(
                f"Split {split.number} has those groups on both sides, so its score does not cover "
                "new people or places."
            )


def _note_what_is_known(plan: Plan, protocol: Protocol, exposures: Sequence[Exposure]) -> None:
    grouping, notes = plan.grouping, plan.notes
    tested = {plan.videos[index].label for split in plan.splits for index in split.test}
    if untested := sorted(set(plan.classes) - tested):
        notes.append(f"There is no test video of {some(untested, 10)}: not in mean class.")
    if copies := len(plan.videos) - len(np.unique(grouping.copy_of)):
        notes.append(f"{copies:,} videos are copies of others. No copy lies across a split.")
    is_found = not np.array_equal(plan.units, grouping.groups)
    if (unknown := grouping.unknown(protocol)).any() and not is_found:
        notes.append(
            f"No groups are known for {unknown.sum():,} of {len(unknown):,} videos, so each file "
            "counts as one. The score does not cover new people or places."
        )
    if any(exposure.train and not exposure.signatures for exposure in exposures):
        notes.append(
            "The encoder knows its training videos only by their bytes, so a re-encoded copy of "
            "one would pass unseen. One that is trained now knows them by what they show."
        )
