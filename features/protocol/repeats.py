"""Where no groups are given: finding the person or recording in the clips and in their names."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.folds import Indices
from tbrnet.features.protocol.groups import below_class, connect, regex_group
from tbrnet.features.protocol.signatures import scene_bits
from tbrnet.features.protocol.twins import Mask, Neighbours, look_alikes

MOST_CLIPS, MOST_OF_A_CLASS = 1500, 500  # that are compared, each with each
MOST_WORDS = 10  # of a name
MATCHED = 0.8  # the share of names that a field must be in
AGREEMENT = 0.25  # how far from chance towards always the nearest clip must share the field
STANDARD_ERRORS = 4.0
FEWEST_GROUPS = 4  # without twins, a field with fewer values is more likely a side or a direction
WORD, GAP = r"[^\W_]+", r"[\W_]+"


@dataclass(frozen=True)
class Appearance:
    """How some videos look, a row for each."""

    features: NDArray[np.floating]  # the mean over time
    perceptual_signatures: NDArray[np.uint8] | None = None


class Repeats:
    """Compares a sample of the videos. Arguments and results are positions in all of `videos`."""

    def __init__(
        self,
        videos: Sequence[Video],
        labels: Indices,
        groups: Indices,
        searched: Indices,
        sample: Indices,
        appearance: Appearance,
    ) -> None:
        """`groups` are those that are known, and `searched` the videos that may lack theirs.

        `appearance` describes a `sample` of those, as `comparison_sample` picks it.
        """
        self.videos, self.labels, self.groups, self.searched = videos, labels, groups, searched
        self.sample = sample
        sampled = [videos[index] for index in self.sample]
        self.perceptual_signatures = appearance.perceptual_signatures
        descriptions = [appearance.features]
        if all(video.signature for video in sampled):
            descriptions.append(scene_bits([video.signature for video in sampled]))
        self.views = [Neighbours.of(values, labels[self.sample]) for values in descriptions]

    def twins(self, groups: Indices, tested: Mask, trained: Mask) -> list[tuple[int, int]]:
        """Return `tested` videos with `trained` twins in other groups, if there are many."""
        groups, tested, trained = groups[self.sample], tested[self.sample], trained[self.sample]
        among = tested[:, None] & trained & (groups[:, None] != groups)
        pairs = next(filter(None, (view.twins(among) for view in self.views)), [])
        if not pairs and self.perceptual_signatures is not None and among.any():
            sides = np.flatnonzero(tested), np.flatnonzero(trained)
            pairs = look_alikes(
                self.perceptual_signatures, self.labels[self.sample], groups, *sides
            )
        return [(int(self.sample[a]), int(self.sample[b])) for a, b in pairs]

    def groups_by(self, pattern: str) -> Indices:
        """Return the known groups, joined by a field of the names."""
        keys = [{str(group)} for group in self.groups]
        for index in self.searched:
            if name := regex_group(self.videos[index], pattern):
                keys[index].add(f"field:{name.casefold()}")
        return connect(keys)

    def best_field(self) -> str | None:
        """Return a regular expression for the field of the names that tells who or where."""
        everything = np.ones(len(self.videos), np.bool_)
        has_twins = bool(self.twins(self.groups, everything, everything))
        for pattern in self._telling_fields():
            groups = self.groups_by(pattern)
            spans = np.bincount(np.unique([self.labels, groups], axis=1)[0])
            if (spans[self.labels[self.searched]] < 2).any():
                continue  # that class could not be both trained and tested
            if has_twins and not self.twins(groups, everything, everything):
                return pattern
            if not has_twins and len(np.unique(groups[self.searched])) >= FEWEST_GROUPS:
                return pattern
        return None

    def _telling_fields(self) -> list[str]:
        """Return the fields that a clip shares with its nearest beyond chance, the best first."""
        labels, groups = self.labels[self.sample], self.groups[self.sample]
        is_classmate, is_apart = labels[:, None] == labels, groups[:, None] != groups
        # A person shows in other takes of an action, and in other actions.
        circles = [is_apart & is_classmate, is_apart & ~is_classmate]
        nearest = [[view.nearest(circle) for view in self.views] for circle in circles]
        sampled, merits = [self.videos[index] for index in self.sample], {}
        for pattern, values in _fields(sampled):
            shares = (values[:, None] == values) & (values >= 0)
            agreements = [
                _agreement(shares, circle, own)
                for circle, by_view in zip(circles, nearest, strict=True)
                for own in by_view
            ]
            if max(agreements) >= AGREEMENT:
                merits[pattern] = sum(agreements)
        return sorted(merits, key=lambda pattern: -merits[pattern])


def _agreement(shares: Mask, circle: Mask, nearest: Indices) -> float:
    """Cohen's kappa of sharing a field with the nearest clip in a circle, or 0 within the noise."""
    has_circle = circle.any(axis=1)
    chances = (shares & circle).sum(axis=1)[has_circle] / circle.sum(axis=1)[has_circle]
    excess = shares[np.arange(len(shares)), nearest][has_circle].sum() - chances.sum()
    error = np.sqrt(2 * (chances * (1 - chances)).sum() + 1)  # neighbours are often mutual
    return float(excess / (1 - chances).sum()) if excess > STANDARD_ERRORS * error else 0.0


def _fields(videos: Sequence[Video]) -> Iterator[tuple[str, Indices]]:
    """Yield each field's expression, and its value in each name as a number: -1 for none."""
    names = [below_class(video) for video in videos]
    tags = Counter(tag for name in names for tag in set(re.findall(r"[A-Za-z]+[_-]?(?=\d)", name)))
    common = sorted(tag for tag, count in tags.items() if count >= MATCHED * len(names))
    patterns = [rf"{tag}\d+" for tag in common] + [rf"(?<![A-Za-z]){tag}\d+" for tag in common]
    patterns += [r"^[^\W\d_]+", r"^\d+"]
    for count in range(min(MOST_WORDS, max(len(re.findall(WORD, name)) for name in names))):
        rest = f"(?:{GAP}{WORD}){{{count}}}$"  # a name's last words, its suffix among them
        patterns += [f"^{WORD}(?:{GAP}{WORD}){{{count}}}", f"{WORD}(?={rest})"]
        patterns += [f"^.+(?={rest})", rf"[^\W\d_]+(?=\d+{rest})", rf"^.+?(?=\d+{rest})"]
        patterns += [rf"^.+\d(?=[A-Za-z]{rest})"]
    seen = set()
    for pattern in patterns:
        numbers: dict[str, int] = {}
        matches = (re.search(pattern, name) for name in names)
        values = [numbers.setdefault(m[0].casefold(), len(numbers)) if m else -1 for m in matches]
        matched = len(names) - values.count(-1)
        if matched >= MATCHED * len(names) and 1 < len(numbers) < matched:
            if tuple(values) not in seen:
                yield pattern, np.array(values)
            seen.add(tuple(values))


def comparison_sample(videos: Sequence[Video], labels: Indices, searched: Indices) -> Indices:
    """Take whole classes, or runs of like names: a clip's twins must be in the sample with it."""
    if len(searched) <= MOST_CLIPS:
        return searched
    random, chosen = np.random.default_rng(0), list[int]()
    for label in random.permutation(np.unique(labels[searched])):
        members = sorted(searched[labels[searched] == label], key=lambda i: below_class(videos[i]))
        chosen += members[: min(MOST_OF_A_CLASS, MOST_CLIPS - len(chosen))]
        if len(chosen) == MOST_CLIPS:
            break
    return np.sort(chosen)
