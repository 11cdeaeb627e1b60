"""Which stretches of which annotated recordings train, validate and test."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from tbrnet.features.dataset.annotations import Annotated, Bout, read_annotations
from tbrnet.features.dataset.matching import apply_splits
from tbrnet.features.dataset.recordings import Recording
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.folds import VALIDATION_FOLDS, hold_out, stratified_group_folds
from tbrnet.features.protocol.groups import NAMED, connect, file_key, group_keys, named_key
from tbrnet.features.protocol.leaks import TrainingProvenance, inherited_key, refuse_seen
from tbrnet.features.protocol.settings import ANNOTATION_OPTIONS, DEFAULT_FOLDS, Protocol
from tbrnet.features.protocol.signatures import find_copies
from tbrnet.features.runtime.errors import LeakError, OptionError, UserError, some

GAP_SECONDS = 30.0  # left unused on each side of a stretch that is held out in time
GAP_SHARE = 0.25  # of that stretch, where this is less
COPIED_SHARE, COPIED_WINDOWS = 0.3, 20  # of a recording's windows: either makes it a copy


@dataclass(frozen=True)
class Stretch:
    """An annotated part of a recording, with its bouts cut to it."""

    recording: Recording
    start: float
    end: float
    bouts: list[Bout]

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def within(self, start: float, end: float) -> list[Stretch]:
        """Return the part between two times, or nothing."""
        start, end = max(start, self.start), min(end, self.end)
        bouts = [
            replace(bout, start=max(bout.start, start), end=min(bout.end, end))
            for bout in self.bouts
            if bout.start < end and start < bout.end
        ]
        return [Stretch(self.recording, start, end, bouts)] if end - start > 1e-3 else []


@dataclass(frozen=True, kw_only=True)
class RecordingSplit:
    number: int
    learned: list[Stretch]  # all that its models learn from
    train: list[Stretch]  # and the two parts of that on which settings are chosen
    val: list[Stretch]
    test: list[Stretch]


@dataclass(frozen=True, kw_only=True)
class Study:
    """Recordings with their annotations and groups."""

    recordings: list[Recording]  # those that can be read, annotated or not
    stretches: list[Stretch]
    keys: dict[str, set[str]]  # by recording, as `group_keys` makes them
    parts: dict[int, dict[str, str]]  # in each given split, by recording
    failed: dict[str, str]
    notes: list[str]

    @property
    def behaviours(self) -> list[str]:
        return behaviours_in(self.stretches)

    def groups(self) -> dict[str, int]:
        """Number the annotated recordings' groups."""
        names = list(dict.fromkeys(stretch.recording.name for stretch in self.stretches))
        return dict(zip(names, connect([self.keys[n] for n in names]).tolist(), strict=True))

    def provenance(
        self, source: str, learned: Sequence[Stretch], protocol: Protocol
    ) -> TrainingProvenance:
        recordings = {stretch.recording.name: stretch.recording for stretch in learned}
        return TrainingProvenance(
            source=source,
            train=sorted({key for name in recordings for key in self.keys[name]}),
            signatures=[[file_key(w), w.signature] for r in recordings.values() for w in r.windows],
            group_by=protocol.group_by,
            group_prefix=protocol.group_prefix,
        )


def behaviours_in(stretches: Sequence[Stretch]) -> list[str]:
    return sorted({bout.label for stretch in stretches for bout in stretch.bouts})


def study_of(
    recordings: Sequence[Recording], protocol: Protocol, provenance: Sequence[TrainingProvenance]
) -> Study:
    """Read the annotations, and find which recordings belong together."""
    assert protocol.annotations
    notes: list[str] = []
    failed = {r.name: r.video.error for r in recordings if r.video.status == "failed"}
    spans = {r.name: (0.0, np.inf) if r.name in failed else r.span for r in recordings}
    options = {name: getattr(protocol, name) for name in ANNOTATION_OPTIONS}
    annotated = read_annotations(Path(protocol.annotations), spans, notes, **options)
    readable = [r for r in recordings if r.name not in failed]
    readable = _as_annotated(readable, annotated, protocol, notes)
    stretches = [
        stretch
        for recording in readable
        if (own := annotated.get(recording.name))
        for span in own.stretches
        for stretch in Stretch(recording, *recording.span, own.bouts).within(*span)
    ]
    if not stretches:
        causes = some(f"{name}: {cause}" for name, cause in failed.items())
        raise UserError(f"No annotated recording could be read ({causes}).")
    if unlabelled := [r.name for r in readable if r.name not in annotated]:
        notes.append(f"Without annotations, and so in no score: {some(unlabelled)}.")

    videos = [recording.video for recording in readable if recording.name in annotated]
    parts = {1: [video.part for video in videos]} if any(video.part for video in videos) else {}
    if protocol.splits:
        parts = apply_splits(videos, Path(protocol.splits), notes)[1]
    names = [video.name for video in videos]
    return Study(
        recordings=readable,
        stretches=stretches,
        keys=_keys([r for r in readable if r.name in annotated], protocol, provenance),
        parts={number: dict(zip(names, own, strict=True)) for number, own in parts.items()},
        failed=failed,
        notes=notes,
    )


def _as_annotated(
    recordings: list[Recording],
    known: Mapping[str, Annotated],
    protocol: Protocol,
    notes: list[str],
) -> list[Recording]:
    """Take groups and parts from the annotations, and failing those, groups from the folders."""
    videos = {
        video.name: replace(video, group=own.group or video.group, part=own.part or video.part)
        for video in (recording.video for recording in recordings)
        if (own := known.get(video.name))
    }
    folders = {}
    if not (protocol.group_by or protocol.ungrouped):
        folders = _folder_groups([video for video in videos.values() if not video.group])
    if named := sorted(set(folders.values()) - {""}):
        notes.append(
            f"Each folder is a group: {some(named, 6)}. --group-by or --ungrouped overrules."
        )
    return [
        replace(r, video=replace(videos.get(r.name, r.video), subfolder=folders.get(r.name, "")))
        for r in recordings
    ]


def _folder_groups(videos: Sequence[Video]) -> dict[str, str]:
    """Return each recording's first folder, below any that holds them all."""
    paths = {video.name: PurePosixPath(video.subfolder).parts for video in videos}
    while all(paths.values()) and len({parts[0] for parts in paths.values()}) == 1:
        paths = {name: parts[1:] for name, parts in paths.items()}
    homes: dict[str, str] = {}
    for top, *inner in filter(None, paths.values()):
        for folder in inner:
            if homes.setdefault(folder, top) != top:
                raise UserError(
                    f"The folders {homes[folder]} and {top} both hold a folder {folder}. Which "
                    "names the person or animal? Say so with --group-by REGEX, or give --ungrouped."
                )
    return {name: parts[0] if parts else "" for name, parts in paths.items()}


def _keys(
    recordings: list[Recording], protocol: Protocol, provenance: Sequence[TrainingProvenance]
) -> dict[str, set[str]]:
    """A recording also takes the key of any file that many of its windows are copies of."""
    signed = {(file_key(w), w.signature) for r in recordings for w in r.windows}
    signed |= {(key, signature) for past in provenance for key, signature in past.signatures}
    files, signatures = zip(*sorted(signed), strict=True)
    sizes, copied = Counter(files), set[tuple[int, str]]()
    for first, second in find_copies(signatures):
        copied |= {(first, files[second]), (second, files[first])}
    originals: dict[str, set[str]] = {}
    for (file, other), count in Counter((files[index], key) for index, key in copied).items():
        if count >= min(COPIED_WINDOWS, COPIED_SHARE * min(sizes[file], sizes[other])):
            originals.setdefault(file, set()).add(other)
    keys = {}
    for video in (recording.video for recording in recordings):
        keys[video.name] = group_keys(video, protocol) | originals.get(file_key(video), set())
        folders = [] if protocol.ungrouped else video.name.split("/")[:-1]
        by_folder = {named_key(folder, protocol.group_prefix) for folder in folders}
        for past in provenance:  # the groups that a model learned from are known by their names
            keys[video.name] |= by_folder.intersection(past.train)
            if not protocol.group_prefix:
                keys[video.name] |= inherited_key(video, past)
    return keys


def plan_recordings(
    study: Study, protocol: Protocol, provenance: Sequence[TrainingProvenance]
) -> list[RecordingSplit]:
    """Split by group, or in time where there is only one. What is worth knowing joins the notes."""
    if not study.behaviours:
        raise UserError(f"{protocol.annotations} has no bout of any behaviour.")
    groups = study.groups()
    if protocol.final:
        sides = {1: (study.stretches, list[Stretch]())}
    elif study.parts:
        if protocol.folds:
            raise OptionError("The recordings have a train and a test part, so leave out --folds.")
        sides = {number: _given(study, number) for number in study.parts}
    elif len(set(groups.values())) == 1:
        sides = _folds_in_time(study, protocol.folds or DEFAULT_FOLDS)
    else:
        sides = _folds_by_group(study, protocol.folds)
    if protocol.split is not None and protocol.split not in sides:
        raise OptionError(f"There is no split {protocol.split}, only {some(sides, 10)}.")

    splits = []
    for number in [protocol.split] if protocol.split else sides:
        learned, test = sides[number]
        videos = list({s.recording.name: s.recording.video for s in test}.values())
        refuse_seen(number, videos, [study.keys[video.name] for video in videos], provenance)
        if not behaviours_in(learned):
            raise UserError(
                f"All the bouts lie in or beside split {number}'s test part, which leaves none to "
                "train on. Annotate more, or give --final, which trains on all and gives no score."
            )
        if untrained := sorted(set(behaviours_in(test)) - set(behaviours_in(learned))):
            study.notes.append(
                f"Split {number} has no training bout of {some(untrained, 10)}, so it misses all."
            )
        train, val = _validation(learned, groups, study.parts.get(number, {}), bool(test))
        splits.append(
            RecordingSplit(number=number, learned=learned, train=train, val=val, test=test)
        )
    return splits


type Sides = tuple[list[Stretch], list[Stretch]]  # what is learned from, and what is held out


def _given(study: Study, number: int) -> Sides:
    parts, groups = study.parts[number], study.groups()
    scored = "test" if "test" in parts.values() else "val"
    tested = [name for name, part in parts.items() if part == scored]
    learned = [name for name, part in parts.items() if part in ("train", "val") and part != scored]
    if not tested:
        raise UserError(f"Split {number} has no test recording. To train without, give --final.")
    for first, second in itertools.product(tested, learned):
        if groups[first] == groups[second]:
            raise LeakError(
                f"Split {number} tests on {first} and trains on {second}, which are copies or of "
                "one group, so the score would be too high.\nKeep each group on one side."
            )
    if unlisted := [name for name, part in parts.items() if not part]:
        study.notes.append(f"Split {number} leaves out what it does not list: {some(unlisted)}.")
    return (
        [stretch for stretch in study.stretches if stretch.recording.name in learned],
        [stretch for stretch in study.stretches if stretch.recording.name in tested],
    )


def _bouts_by_group(
    stretches: Sequence[Stretch], groups: Mapping[str, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each bout's behaviour and group, as numbers. A stretch counts as one of background."""
    numbers = {name: number for number, name in enumerate(behaviours_in(stretches), start=1)}
    pairs = [
        (label, groups[stretch.recording.name])
        for stretch in stretches
        for label in (0, *(numbers[bout.label] for bout in stretch.bouts))
    ]
    labels, owners = np.array(pairs).T
    return labels, owners


def _apart(stretches: Sequence[Stretch], groups: Mapping[str, int], held: np.ndarray) -> Sides:
    chosen = set(held.tolist())
    return (
        [stretch for stretch in stretches if groups[stretch.recording.name] not in chosen],
        [stretch for stretch in stretches if groups[stretch.recording.name] in chosen],
    )


def _folds_by_group(study: Study, folds: int | None) -> dict[int, Sides]:
    groups = study.groups()
    count = len(set(groups.values()))
    if folds and folds > count:
        raise UserError(f"--folds is {folds}, but the recordings are only {count} groups.")
    sizes = Counter(groups.values())
    if lone := [name for name, group in groups.items() if sizes[group] == 1]:
        study.notes.append(
            f"{len(lone):,} of {len(groups):,} recordings are each a group of their own. If "
            "several show one person or animal, the score does not cover new ones: name those with "
            "--group-by, or a `group` column."
        )
    labels, owners = _bouts_by_group(study.stretches, groups)
    fold = stratified_group_folds(labels, owners, folds or min(DEFAULT_FOLDS, count))
    return {
        number: _apart(study.stretches, groups, owners[fold == own])
        for number, own in enumerate(np.unique(fold), start=1)
    }


def _folds_in_time(study: Study, folds: int) -> dict[int, Sides]:
    names = list(study.groups())
    files = [{key for key in study.keys[name] if not key.startswith(NAMED)} for name in names]
    firsts = np.unique(connect(files), return_index=True)[1]
    kept = {names[index] for index in firsts}
    if copies := sorted(set(names) - kept):
        study.notes.append(f"Left out, as copies of another recording: {some(copies)}.")
    study.notes.append(
        "There is one recording or group, so it is split in time, with a gap. The score does not "
        "cover new recordings, people or animals."
    )
    stretches = [stretch for stretch in study.stretches if stretch.recording.name in kept]
    return {fold + 1: _in_time(stretches, fold, folds) for fold in range(folds)}


def _in_time(stretches: Sequence[Stretch], fold: int, folds: int) -> Sides:
    """Hold out one of `folds` equal parts of each recording's annotated time."""
    learned, held = [], []
    for _, same in itertools.groupby(stretches, key=lambda stretch: stretch.recording.name):
        own = list(same)
        ends = np.cumsum([stretch.seconds for stretch in own])
        annotated = np.stack([np.append(0, ends[:-1]), ends], axis=1).ravel()
        clock = [edge for stretch in own for edge in (stretch.start, stretch.end)]
        length = ends[-1] / folds
        start, end = np.interp([fold * length, (fold + 1) * length], annotated, clock).tolist()
        gap = min(GAP_SECONDS, GAP_SHARE * length)
        for stretch in own:
            held += stretch.within(start, end)
            learned += stretch.within(-np.inf, start - gap) + stretch.within(end + gap, np.inf)
    return learned, held


def _validation(
    learned: list[Stretch], groups: Mapping[str, int], parts: Mapping[str, str], has_test: bool
) -> Sides:
    """Hold out the given part, else some groups, else the end of each recording."""
    given = [groups[s.recording.name] for s in learned if parts.get(s.recording.name) == "val"]
    labels, owners = _bouts_by_group(learned, groups)
    held = np.array(given) if given and has_test else owners[hold_out(labels, owners)]
    train, val = _apart(learned, groups, held)
    if behaviours_in(train) and val:
        return train, val
    train, val = _in_time(learned, VALIDATION_FOLDS - 1, VALIDATION_FOLDS)
    return (train, val) if behaviours_in(train) else (learned, [])
