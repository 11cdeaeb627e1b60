"""From labelled videos to a plan that leaks nothing that can be seen."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.folds import VALIDATION_FOLDS, hold_out
from tbrnet.features.protocol.grouping import Grouping, found_note, refuse_twins
from tbrnet.features.protocol.groups import refuse_idle_grouping
from tbrnet.features.protocol.labels import Parts, full_set, labelled_videos
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.protocol.plan import Plan, Split
from tbrnet.features.protocol.repeats import Appearance, Repeats, comparison_sample
from tbrnet.features.protocol.settings import DEFAULT_FOLDS, Protocol
from tbrnet.features.protocol.splits import (
    chosen_splits,
    make_split,
    parts_by_split,
    takes_own_split,
)
from tbrnet.features.protocol.stretches import Timeline, is_shuffled
from tbrnet.features.runtime.errors import LeakError, UserError, some


class Planner:
    """Plans in two steps, because the search for repeats needs to see some of the videos.

    The first step finds the labels and the groups that are known, and names the videos to be
    `compared`. The caller finds out how they look, and gives that to `plan`.
    """

    def __init__(
        self,
        videos: Sequence[Video],
        protocol: Protocol,
        provenance: Sequence[TrainingProvenance] = (),
    ) -> None:
        self.protocol, self.provenance = protocol, provenance
        notes: list[str] = []
        videos, listed = labelled_videos(videos, protocol, notes)
        classes = sorted({video.label for video in videos})
        if len(classes) < 2:
            raise UserError(f"Every video has the label {classes[0]!r}; at least two are needed.")
        if not protocol.final:
            refuse_idle_grouping(videos, protocol)
        grouping = Grouping.of(videos, protocol, provenance)
        self.draft = Plan(
            classes=classes,
            labels=np.searchsorted(classes, [video.label for video in videos]),
            grouping=grouping,
            units=grouping.groups,
            splits=[],
            protocol=protocol,
            notes=notes,
            data_set=full_set(classes, grouping.keys, listed),
        )
        self.given = {} if protocol.final else listed
        has_own_split = bool(grouping.own and grouping.own.split)
        self.is_split_given = not protocol.final and (bool(listed) or has_own_split)
        if _needs_stretches(self.draft, protocol, self.given):
            self.draft = _in_stretches(self.draft, protocol, self.given)
        self.searched = self.draft.grouping.searched(protocol)
        self.sample = comparison_sample(videos, self.draft.labels, self.searched)
        self.compared = [videos[index] for index in self.sample]

    def plan(self, appearance: Appearance | None = None, *, first_only: bool = False) -> Plan:
        """Split the videos. Failed ones take their place in a split, and are then counted out.

        With the `appearance` of the videos in `compared`, repeats are looked for among them.
        """
        plan, protocol, repeats = self.draft, self.protocol, None
        if appearance is not None:
            repeats = Repeats(
                plan.videos, plan.labels, plan.groups, self.searched, self.sample, appearance
            )
        plan = _with_found_groups(plan, protocol, repeats, self.is_split_given)
        all_parts, own = parts_by_split(plan, protocol, self.given), plan.grouping.own
        chosen = chosen_splits(list(all_parts), protocol, own)
        if own and protocol.split is None and len(chosen) < len(all_parts):
            plan.notes.append(
                f"Only split {chosen[0]} is scored: the encoder trained on the others' test videos."
            )
        if first_only:
            chosen = chosen[:1]
        for number in chosen:
            plan.splits.append(make_split(plan, number, all_parts[number](), self.provenance))
        if not protocol.final:
            _check_tests(plan, repeats, self.is_split_given)
            _note_what_is_known(plan, protocol, self.provenance)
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
        protocol=protocol,
        notes=[],
    )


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
    return protocol.ungrouped and (is_crossed if given else bool(plan.confined_classes()))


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
    if given or takes_own_split(grouping.own, protocol):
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


def _note_what_is_known(
    plan: Plan, protocol: Protocol, provenance: Sequence[TrainingProvenance]
) -> None:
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
    if any(training.train and not training.signatures for training in provenance):
        notes.append(
            "The encoder knows its training videos only by their bytes, so a re-encoded copy of "
            "one would pass unseen. One that is trained now knows them by what they show."
        )
