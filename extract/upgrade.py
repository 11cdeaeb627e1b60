"""Reading stored videos again, without the encoder or flow, for what their rows lack.

That is a signature, which format 1 has not, or a small array that was damaged. The features keep
their bits, and a file that can't be read leaves its row as it is.
"""

from collections.abc import Sequence
from dataclasses import replace

from tbrnet.extract.inference import extracted
from tbrnet.extract.video.clip import Clip
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.sampling import Sampling
from tbrnet.features.progress import progress
from tbrnet.features.store.writer import Extracted, Writer
from tbrnet.features.threads import write_behind

PICTURED = ("times", "look", "thumbnail")
WRITE_BATCH = 128


def complete_rows(writer: Writer, readers: Readers) -> None:
    """Call after `Writer.update`, which gives the rows their paths."""
    damaged = {row for name in PICTURED for row in writer.marked_lost.get(name, ())}
    rows = [
        row
        for row, video in enumerate(writer.videos)
        if video.present and video.status == "done" and (row in damaged or not video.signature)
    ]
    rows.sort(key=lambda row: (writer.videos[row].file, writer.videos[row].start or 0))
    sampling = replace(Sampling.from_json(writer.header.recipe), flow=None)
    clips = readers.map([writer.videos[row] for row in rows], sampling)
    read = (
        (row, extracted(clip, {}))
        for row, clip in zip(rows, progress(clips, "Reading again", len(rows)), strict=True)
        if isinstance(clip, Clip)
    )

    def write(batch: Sequence[tuple[int, Extracted]]) -> None:
        writer.mend(batch)
        writer.sign({row: x.signature for row, x in batch if not writer.videos[row].signature})

    write_behind(write, read, WRITE_BATCH)
