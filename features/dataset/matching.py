"""Applying label tables and split lists to the videos that are present."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tbrnet.features.dataset.listing import VIDEO_SUFFIXES, suffix
from tbrnet.features.dataset.lists import agree, refuse_several_labels, typed_parts, typed_path
from tbrnet.features.dataset.parts import parts_of
from tbrnet.features.dataset.tables import LIST_SUFFIXES, TableRow, read_lines, read_table
from tbrnet.features.dataset.video import Video, clean_text, cut_name
from tbrnet.features.runtime.errors import UserError, some

HMDB_LIST = re.compile(r"(.+)_test_split(\d+)\.txt", re.IGNORECASE)
HMDB_TAGS = {"0": "unused", "1": "train", "2": "test"}
PART_LIST = re.compile(r"(?:.*[_.-])?(train|val|test)\D*(\d*)\D*", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """What one row says of a video."""

    row: TableRow
    label: str = ""
    group: str = ""
    part: str = ""


def stem(name: str) -> str:
    """Return a name without letter case or a video's suffix."""
    return (name.rpartition(".")[0] if suffix(name) in VIDEO_SUFFIXES else name).casefold()


def namesakes(ours: Iterable[str], theirs: Iterable[str], where: object) -> dict[str, str]:
    """Pair each of `ours` with the same name in `theirs`, or else with the only one of its stem."""
    sides = set(ours), set(theirs)
    pairs = {name: name for name in sides[0] & sides[1]}
    by_stem: dict[str, tuple[list[str], list[str]]] = {}
    for side, names in enumerate(sides):
        for name in sorted(names - pairs.keys()):
            by_stem.setdefault(stem(name), ([], []))[side].append(name)
    for own, other in filter(all, by_stem.values()):
        if len(own + other) > 2:
            raise UserError(
                f"Can't tell which of {some(own)} is which of {some(other)} in {where}. "
                "Give them names that differ in more than suffix and letter case."
            )
        pairs[own[0]] = other[0]
    return pairs


def _tails(name: str) -> list[str]:
    """Return the stems of `a/b/c`, `b/c` and `c`."""
    parts = stem(name).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class Matcher:
    """Finds a row's videos by class and stem: people convert .avi to .mp4, and move trees."""

    def __init__(self, videos: Sequence[Video], notes: list[str]) -> None:
        self.videos, self.notes = videos, notes
        self.ending: dict[str, list[int]] = {}
        self.whole: dict[str, list[int]] = {}
        for index, video in enumerate(videos):
            tails = _tails(video.file)
            self.whole.setdefault(tails[0], []).append(index)
            for tail in {*tails, f"{video.label.casefold()}/{tails[-1]}"}:
                self.ending.setdefault(tail, []).append(index)

    def find(self, row: TableRow) -> list[int]:
        """A row that names a file matches all its cuts."""
        name = typed_path(row)
        name, cut = re.fullmatch(r"(.*?)((?:#[\d.]+-[\d.]*)?)", name).groups()  # type: ignore[union-attr]
        cut = cut or cut_name("", row.seconds("start"), row.seconds("end"))
        found = self.named(name, row.where, cut)
        if not found:
            refuse_several_labels(row, lambda shorter: self.ending.get(_tails(shorter)[-1]))
        return found

    def named(self, name: str, where: str, cut: str = "") -> list[int]:
        """Return the videos of the one file that a path with forward slashes fits."""
        tails = _tails(name)
        found = self.whole.get(tails[0]) or self.ending.get(tails[0])
        found = found or next((self.whole[tail] for tail in tails if tail in self.whole), [])
        found = [index for index in found if self.videos[index].name.endswith(cut)]
        found = [index for index in found if self.videos[index].file == name] or found
        if len(files := {self.videos[index].file for index in found}) > 1:
            raise UserError(f"{where}: {name} fits {some(sorted(files))}. Give the whole path.")
        return found

    def assign(self, entries: Sequence[Entry], source: object) -> dict[int, Entry]:
        """Return each listed video's entry. Rows that disagree are an error, present or not."""
        assigned: dict[int, Entry] = {}
        absent: dict[object, Entry] = {}
        for entry in entries:
            name, found = typed_path(entry.row), self.find(entry.row)
            firsts = [assigned.setdefault(index, entry) for index in found]
            place = (_tails(name)[0], entry.row.cells.get("start"), entry.row.cells.get("end"))
            for first in firsts or [absent.setdefault(place, entry)]:
                agree(entry.row, name, "splits", first.part, entry.part)
                agree(entry.row, name, "labels", first.label, entry.label)
                agree(entry.row, name, "groups", first.group, entry.group)
        if not entries:
            raise UserError(f"{source} has a split whose lists are empty. Restore or remove them.")
        if not assigned:
            raise UserError(
                f"{source} names none of the videos: it has {typed_path(entries[0].row)}, "
                f"and they have names such as {self.videos[0].name}."
            )
        if absent or len(assigned) < len(self.videos):
            self.notes.append(
                f"{source}: {len(assigned):,} listed videos are here and {len(absent):,} are not; "
                f"{len(self.videos) - len(assigned):,} here are not listed."
            )
        return assigned


def _cell(row: TableRow, column: str) -> str:
    return clean_text(row.cells.get(column, ""))


def _table_entries(path: Path, required: str) -> list[Entry]:
    rows = read_table(path, [required])
    return [
        Entry(row, _cell(row, "label"), _cell(row, "group"), part)
        for row, part in zip(rows, typed_parts(rows), strict=True)
    ]


def apply_labels(videos: Sequence[Video], table: Path, notes: list[str]) -> list[Video]:
    """Give each video the table's label. One that the table leaves out has none."""
    entries = Matcher(videos, notes).assign(_table_entries(table, "label"), table.name)
    labelled = [replace(video, label="") for video in videos]
    for index, entry in entries.items():
        video = videos[index]
        group, part = entry.group or video.group, entry.part or video.part
        labelled[index] = replace(video, label=entry.label, group=group, part=part)
    return labelled


def apply_splits(
    videos: Sequence[Video], source: Path, notes: list[str]
) -> tuple[list[Video], dict[int, list[str]]]:
    """Return the videos, unlabelled ones taking the lists' labels, and each split's parts."""
    lists = _folder_entries(source) if source.is_dir() else {1: _table_entries(source, "split")}
    matcher, labelled, parts = Matcher(videos, notes), list(videos), {}
    for number, entries in sorted(lists.items()):
        parts[number] = [""] * len(videos)
        for index, entry in matcher.assign(entries, source.name).items():
            video, parts[number][index] = labelled[index], entry.part
            if not source.is_dir() and video.label and entry.label:
                agree(entry.row, video.name, "labels", video.label.lower(), entry.label.lower())
            label, group = video.label or entry.label, entry.group or video.group
            labelled[index] = replace(video, label=label, group=group)
    return labelled, parts


def _folder_entries(folder: Path) -> dict[int, list[Entry]]:
    """Read UCF101's, HMDB51's or MMAction2's lists, also from the folder that they unpack to."""
    # MMAction2 keeps the official lists in `annotations/`, below its own.
    files = _part_lists(folder.glob("*")) or _part_lists(folder.glob("*/*"))
    if len(homes := {path.parent for path in files}) != 1:
        found = f"lists in {some(sorted(homes))}" if homes else "no split lists"
        raise UserError(
            f"{folder} has {found}. Give one folder with trainlist01.txt and testlist01.txt, with "
            "CLASS_test_split1.txt, or with train.txt and test.txt."
        )
    lists: dict[int, list[Entry]] = {}
    for path, (part, number) in files.items():
        if match := HMDB_LIST.fullmatch(path.name):
            lists.setdefault(int(match[2]), []).extend(_hmdb_entries(path, match[1]))
            continue
        for row in read_table(path):
            named, own = Path(typed_path(row)).parent.name, _cell(row, "label")
            # UCF101's test lists have no label, and its training lists a number.
            label = named if "list" in path.name[:9].lower() and named else own or named
            lists.setdefault(number, []).append(Entry(row, label, _cell(row, "group"), part))
    return lists


def _part_lists(paths: Iterable[Path]) -> dict[Path, tuple[str, int]]:
    """Return the part and the split's number of each file that is named like a split's list."""
    # Excel keeps `~$name` beside a workbook that is open.
    tables = [p for p in paths if suffix(p.name) in LIST_SUFFIXES and p.name[0] not in ".~"]
    parts, found = parts_of(path.stem for path in tables), {}
    for path in sorted(tables):
        if path.stem in parts:
            found[path] = parts[path.stem], 1
        elif match := PART_LIST.fullmatch(path.stem):
            found[path] = match[1].lower(), int(match[2] or 1)
    return found


def _hmdb_entries(path: Path, label: str) -> list[Entry]:
    entries = []
    for number, line in enumerate(read_lines(path), start=1):
        if words := line.strip().rsplit(maxsplit=1):
            row = TableRow(f"{path}, line {number}", {"path": f"{label}/{words[0]}"})
            if words[-1] not in HMDB_TAGS:
                raise UserError(f"{row.where} should be a file's name and then 0, 1 or 2.")
            entries.append(Entry(row, label, part=HMDB_TAGS[words[-1]]))
    return entries
