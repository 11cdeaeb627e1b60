"""Running a tbrnet command as a user would, with its time and its peak memory."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tbrnet.features.dataset.listing import list_videos


def measure(*words):
    """Return the seconds, and the most GiB that the command and its workers held at once."""
    command = [sys.executable, Path(__file__).parents[1] / "cli.py", *map(str, words)]
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
    assert process.returncode == 0, words
    return time.perf_counter() - started, peak / 2**30


def seconds_a_video(store):
    """Read an extraction's pace, start-up left out, from when its chunks were written."""
    ends = sorted(path.stat().st_mtime for path in Path(store, "features").glob("c.*"))
    cores = min(os.process_cpu_count(), len(ends) // 2)  # videos end in waves, one for each core
    return (sum(ends[-cores:]) - sum(ends[:cores])) / cores / (len(ends) - cores)


def pick(videos, count, folder):
    """Return evenly spread videos, and a list of them. Where there are too few, they are copied."""
    listed = list_videos(videos)
    if len(listed) < count:
        copies = Path(folder, "copies")
        copies.mkdir()
        for index, video in zip(range(count), itertools.cycle(listed)):
            shutil.copy(video.path, copies / f"{index:06}{Path(video.path).suffix}")
        listed = list_videos(copies)
    chosen = listed[:: max(1, len(listed) // count)][:count]
    rows = (f'"{video.path}",{index % 2}\n' for index, video in enumerate(chosen))
    Path(folder, "list.csv").write_text("path,label\n" + "".join(rows))
    return chosen, Path(folder, "list.csv")
