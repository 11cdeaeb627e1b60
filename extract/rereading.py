"""Reading stored videos again, without the encoder or flow, for what their rows lack.

A row of format 1 has no signature, and may hold a video that was misread. Any row may have a small
array that was damaged. A file that can't be read leaves its row as it is.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from tbrnet.extract.inference.engine import extracted
from tbrnet.extract.video.clip import Clip
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import some
from tbrnet.features.runtime.progress import log, progress
from tbrnet.features.runtime.threads import write_behind
from tbrnet.features.store.spec import Sampling
from tbrnet.features.store.writer import Writer

PICTURED = ("times", "look", "thumbnail")
WRITE_BATCH = 128


def _read(
    videos: Mapping[int, Video], sampling: Sampling, readers: Readers
) -> Iterator[tuple[int, Clip]]:
    rows = sorted(videos, key=lambda row: (videos[row].file, videos[row].start or 0))
    clips = readers.map([videos[row] for row in rows], replace(sampling, flow=None))
    for row, clip in zip(rows, progress(clips, "Reading again", len(rows)), strict=True):
        if isinstance(clip, Clip):
            yield row, clip


@dataclass(frozen=True)
class Upgrade:
    """What a second reading shows of the rows that format 1 wrote."""

    signatures: dict[int, str]  # of those that it read rightly
    misread: set[int]

    @classmethod
    def of(cls, writer: Writer, at_hand: Mapping[int, Video], readers: Readers) -> Self:
        """`at_hand` has, by row, the stored videos whose files are to be had."""
        unsigned = {row: v for row, v in at_hand.items() if not writer.videos[row].signature}
        sampling = replace(writer.header.spec.sampling, segments=1, frames=1)
        signatures, misread = {}, set()
        for row, clip in _read(unsigned, sampling, readers):
            if clip.is_reinterpreted:
                misread.add(row)
            else:
                signatures[row] = clip.signature
        return cls(signatures, misread)

    def apply(self, writer: Writer) -> list[str]:
        """Call after `Writer.update`. Return the misread videos, which now lack features."""
        redone = sorted(row for row in self.misread if writer.videos[row].present)
        names = [writer.videos[row].name for row in redone]
        if redone:
            log.info(f"Extracting again, as an earlier release misread them: {some(names)}.")
            writer.forget(redone)
        writer.sign({r: x for r, x in self.signatures.items() if writer.videos[r].status == "done"})
        return names


def mend_pictures(writer: Writer, readers: Readers) -> None:
    """Call after `Writer.update`, which gives the rows their paths."""
    lost = [row for name in PICTURED for row in writer.marked_lost.get(name, ())]
    videos = {row: writer.videos[row] for row in lost}
    videos = {row: v for row, v in videos.items() if v.present and v.status == "done"}
    clips = _read(videos, writer.header.spec.sampling, readers)
    write_behind(writer.mend, ((row, extracted(clip, {})) for row, clip in clips), WRITE_BATCH)
