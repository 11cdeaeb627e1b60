"""The record of one video, as a listing finds it and as a store keeps it."""

import unicodedata
from dataclasses import dataclass
from typing import Literal

PARTS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "validate": "val",
    "dev": "val",
    "devel": "val",
    "development": "val",
    "test": "test",
    "testing": "test",
    "tests": "test",
    "eval": "test",  # val where there is a test as well: see `parts.parts_of`
    "evaluation": "test",
    "holdout": "test",
    "heldout": "test",
}

Status = Literal["missing", "done", "failed"]
type Span = tuple[float, float]  # start and end in seconds


@dataclass(frozen=True, kw_only=True)
class Video:
    """A file, a folder of frames, or a cut from either."""

    name: str
    path: str = ""  # where it is on this machine; never stored
    label: str = ""
    group: str = ""  # from a list's `group` column
    subfolder: str = ""  # the folder below the class folder: often a person
    part: str = ""  # train, val or test, where the listing says
    start: float | None = None  # seconds
    end: float | None = None
    content: str = ""  # hash of the whole file, so cuts of one file share it
    flow_content: str = ""  # hash of its precomputed flow, where that is read
    signature: str = ""  # of what it shows, once it has been read: see `signatures`
    is_reinterpreted: bool = False  # its features are not those that format 1 would hold
    stamp: str = ""  # size and times of the file: while they hold, so does `content`
    status: Status = "missing"
    error: str = ""
    present: bool = True

    @property
    def identity(self) -> tuple[str, str, float | None, float | None]:
        """What its features depend on. Copies and renamed files share it."""
        return self.content, self.flow_content, self.start, self.end

    @property
    def file(self) -> str:
        """The name without the range of a cut."""
        return self.name.rpartition("#")[0] if self.is_cut else self.name

    @property
    def is_cut(self) -> bool:
        return self.start is not None or self.end is not None


def cut_name(file: str, start: float | None, end: float | None) -> str:
    if start is None and end is None:
        return file
    return f"{file}#{start or 0:.12g}-{'' if end is None else f'{end:.12g}'}"


def clean_text(text: str) -> str:
    """Spell accents one way (macOS splits them), and show bytes that are not UTF-8 as escapes."""
    readable = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", readable)
