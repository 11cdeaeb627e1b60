"""Telling which names stand for the parts of a split: train, val and test."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from tbrnet.features.dataset.video import PARTS
from tbrnet.features.runtime.errors import UserError, some

FILLER = r"(?:sets?|data|splits?|videos?|vids|clips?|files|frames|images|samples)*"
PART_NAME = re.compile(rf"\d*{FILLER}({'|'.join(PARTS)}){FILLER}")
# Seldom a class, yet they don't say which part they are.
HINTS = {"unseen", "public", "private", "query", "inference", "predict", "unlabeled", "unlabelled"}


def words_of(name: str) -> list[str]:
    """Split at punctuation, digits and capitals: `UCF101_trainSet` gives ucf, 101, train, set."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def part_word(name: str) -> str:
    """Return the key of `PARTS` that a name such as `Training data` spells, or nothing."""
    match = PART_NAME.fullmatch("".join(words_of(name)))
    return match[1] if match else ""


def parts_of(names: Iterable[str]) -> dict[str, str]:
    """Return the part of each name that spells one. The names are those of one split."""
    return _parts({name: word for name in set(names) if (word := part_word(name))})


def _parts(words: dict[str, str]) -> dict[str, str]:
    evals = {name for name, word in words.items() if word.startswith("eval")}
    parts = {name: PARTS[word] for name, word in words.items() if name not in evals}
    return parts | dict.fromkeys(evals, "val" if "test" in parts.values() else "test")


def split_folders(names: Collection[str], root: Path) -> dict[str, str]:
    """Return each top folder's part, or nothing if they are classes. Refuse if it may be either."""
    below: dict[str, set[str]] = {}
    for top, *folders in (name.split("/")[:-1] for name in names if "/" in name):
        below.setdefault(top, set()).update(folders[:1])
    named = parts_of(below)
    if len(named) == len(below):
        return named

    hinted = {top: word for top in below for word in words_of(top) if word in {*PARTS, *HINTS}}
    hinted |= {top: part_word(top) for top in named}
    kinds = {PARTS.get(word, word) for word in hinted.values()}
    all_hint = len(hinted) == len(below) and len(kinds) > 1
    rests = {tuple(w for w in words_of(top) if w != word) for top, word in hinted.items()}
    if all_hint and len(rests) == 1 and not kinds & HINTS:  # ucf_train beside ucf_test
        return _parts(hinted)

    # Splits hold the same classes. But so do classes hold the same people.
    are_alike = bool(set.intersection(*below.values()))
    is_few = len(kinds) > 1 or (bool(named) and len(below) == 2)
    if len(named) > 1 or all_hint or (are_alike and is_few):
        first = sorted(named or list(hinted)[:1])
        raise UserError(
            f"{root} has {some(first)} beside {some(sorted(below.keys() - first))}, so its folders "
            "may be splits or classes. For splits, name them train, val and test, and move the "
            "others out. For classes, give a CSV list with the columns path and label."
        )
    return {}
