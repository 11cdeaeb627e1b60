"""The groups of a set of videos: those that are given, copies, and those that are found."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.folds import Indices
from tbrnet.features.protocol.groups import (
    FILE,
    NAMED,
    connect,
    file_key,
    group_keys,
    named_key,
    regex_group,
)
from tbrnet.features.protocol.leaks import TrainingProvenance, inherited_key, own_training
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.protocol.signatures import find_copies
from tbrnet.features.protocol.stretches import CUT, cut_key, stretches
from tbrnet.features.protocol.twins import Mask
from tbrnet.features.runtime.errors import LeakError, some

FEWEST_SEARCHED = 4


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """Videos that share any key are one group."""

    videos: list[Video]
    keys: list[set[str]]
    copy_of: Indices  # a number that the copies of one video share
    own: (
        TrainingProvenance | None
    )  # the latest training of the encoder that used some of these videos
    is_by_time: bool = False  # cuts of one recording may lie on both sides
    found_by: str | None = None  # the field of the names that is among the keys

    @classmethod
    def of(
        cls, videos: list[Video], protocol: Protocol, provenance: Sequence[TrainingProvenance]
    ) -> Grouping:
        """A copy takes the key of what it copies, among `videos` or in an encoder's past."""
        keys = [group_keys(video, protocol) for video in videos]
        signed = [(file_key(video), video.signature) for video in videos]
        earlier = {(key, signature) for past in provenance for key, signature in past.signatures}
        signed += sorted(earlier.difference(signed))
        copies = [{str(v.identity) if v.content else v.name} for v in videos]
        for first, second in find_copies([signature for _, signature in signed]):
            if first < len(videos):
                keys[first].add(signed[second][0])
                copies[first].add(f"as {second}")
            if second < len(videos):
                copies[second].add(f"as {second}")
        own = own_training(provenance, keys)
        for video, held in zip(videos, keys, strict=True):
            held |= inherited_key(video, own)
        return cls(videos=videos, keys=keys, copy_of=connect(copies), own=own)

    @cached_property
    def groups(self) -> Indices:
        return connect(self.keys)

    def without(self, dropped: Mask) -> Indices:
        """Return the groups where a copy that is left out no longer ties its group to another."""
        if not dropped.any():
            return self.groups
        return connect([set() if out else own for out, own in zip(dropped, self.keys, strict=True)])

    def reached(self, keys: Sequence[str], groups: Indices) -> Mask:
        """Mark the videos of each group that has one of `keys`."""
        wanted = set(keys)
        return np.isin(groups, groups[[not wanted.isdisjoint(own) for own in self.keys]])

    def signatures(self) -> list[list[str]]:
        """Return what a `TrainingProvenance` keeps of each video to know its copies."""
        return [
            [
                cut_key(video) if self.is_by_time and video.is_cut else file_key(video),
                video.signature,
            ]
            for video in self.videos
        ]

    def by_time(self) -> Grouping:
        """Untie the cuts of each recording. Names that tell its cuts apart still hold."""
        whole: dict[str, set[str]] = {}
        for video, own in zip(self.videos, self.keys, strict=True):
            whole[video.content] = whole.get(video.content, own) & own
        keys = [
            own - whole[video.content] | {cut_key(video)} if video.is_cut else own
            for video, own in zip(self.videos, self.keys, strict=True)
        ]
        return replace(self, keys=keys, is_by_time=True)

    def in_stretches(self, labels: Indices, count: int) -> Grouping:
        """Tie the cuts that have no group into `count` stretches of each recording."""
        firsts = stretches(self.videos, labels, count)
        keys = [
            own | {cut_key(self.videos[first])} if all(k.startswith(CUT) for k in own) else own
            for first, own in zip(firsts, self.keys, strict=True)
        ]
        return replace(self, keys=keys)

    def unknown(self, protocol: Protocol) -> Mask:
        """Mark the videos of which it is not known whom or where they show."""
        named = Counter(key for own in self.keys for key in own if key.startswith(NAMED))
        files = {
            (key, v.file) for v, own in zip(self.videos, self.keys, strict=True) for key in own
        }
        spans = Counter(key for key, _ in files)
        is_given = np.array([bool(protocol.group_by or video.group) for video in self.videos])
        # A subfolder that holds one file names no person or place. Nor do groups given to nearly
        # each clip alone.
        is_lone = np.array(
            [
                all(
                    key.startswith(FILE) or (key in named and (named if given else spans)[key] == 1)
                    for key in own
                )
                for given, own in zip(is_given, self.keys, strict=True)
            ]
        )
        return np.asarray(is_lone & (~is_given | (is_lone.mean() > 0.5)))

    def searched(self, protocol: Protocol) -> Indices:
        """Return the videos among which to look for repeats: none, or those of unknown groups."""
        is_read = np.array([video.status != "failed" for video in self.videos])
        unknown = np.flatnonzero(self.unknown(protocol) & is_read)
        if protocol.ungrouped or self.is_by_time or len(unknown) < FEWEST_SEARCHED:
            return unknown[:0]
        return unknown

    def by_field(self, pattern: str, protocol: Protocol) -> Grouping:
        """Group the videos whose groups are unknown as `--group-by pattern` would."""
        keys = [set(own) for own in self.keys]
        for index in np.flatnonzero(self.unknown(protocol)):
            if name := regex_group(self.videos[index], pattern):
                keys[index].add(named_key(name, protocol.group_prefix))
        return replace(self, keys=keys, found_by=pattern)


def found_note(videos: Sequence[Video], pattern: str, shapes: str) -> str:
    names = sorted({regex_group(video, pattern) for video in videos} - {""})
    return (
        f"No groups were given. Clips that look alike share a field of their names ({some(names)}),"
        f" so it shapes {shapes}, as --group-by {shlex.quote(pattern)} would. Overrule that with "
        "--group-by REGEX or a `group` column, or with --ungrouped if the clips are independent."
    )


def refuse_twins(videos: Sequence[Video], pairs: list[tuple[int, int]], where: str) -> None:
    if pairs:
        once = [(a, b) for a, b in pairs if a < b or (b, a) not in pairs[:100]]
        named = some((f"{videos[a].name} and {videos[b].name}" for a, b in once[:3]), 3)
        raise LeakError(
            f"Many clips have a look-alike in their own class{where}, such as {named}. If they are "
            "takes of one person or cuts from one recording, the score would be too high.\n"
            "Name the people or recordings with --group-by REGEX or a `group` column, and keep "
            "each on one side. Or give --ungrouped if the clips are independent."
        )
