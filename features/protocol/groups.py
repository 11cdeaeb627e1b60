"""Which videos belong together, and so may never lie on both sides of a split."""

import re
import shlex
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runtime.errors import UserError, some

FILE, NAMED = "file:", "group:"
# An HMDB51 name is source video, class, five tags and a number; the first two make its group.
PUBLIC_NAMES = {
    "UCF101": re.compile(r"(?:^|/)(v_[a-z]+_g\d\d)_c\d\d[^/]*$", re.IGNORECASE),
    "HMDB51": re.compile(
        r"([^/]+)_[a-z]_(?:cm|nm)_np\d+_[a-z]{2}_[a-z]{3}_\d+[^/]*$", re.IGNORECASE
    ),
}
# A YouTube video, and the seconds at which a cut of ten starts and ends.
KINETICS_NAME = re.compile(r"(?:^|/)([\w-]{11})_(0\d{5})_(0\d{5})(?:\.\w+)?$")


def file_key(video: Video) -> str:
    return FILE + (video.content or video.file)


def group_keys(video: Video, protocol: Protocol) -> set[str]:
    """Return everything that ties `video` to others: its bytes, its public name, its group."""
    keys = {file_key(video)}
    for data_set, pattern in PUBLIC_NAMES.items():
        if match := next(filter(None, map(pattern.search, video.file.split("/"))), None):
            # UCF101's copies vary in letter case. HMDB51 has sources that differ in nothing else.
            keys.add(f"{data_set}:{match[1].casefold() if data_set == 'UCF101' else match[1]}")
    if (match := KINETICS_NAME.search(video.file)) and int(match[3]) - int(match[2]) == 10:
        keys.add(f"Kinetics:{match[1]}")
    names = [video.group]
    if protocol.group_by:
        if not (name := regex_group(video, protocol.group_by)):
            raise UserError(
                f"--group-by {shlex.quote(protocol.group_by)} matches nothing in "
                f"{below_class(video)!r} "
                f"({video.name}). It must name a group for every video."
            )
        names.append(name)
    elif not (protocol.ungrouped or video.group):
        names.append(video.subfolder)
    return keys | {named_key(name, protocol.group_prefix) for name in names if name}


def refuse_idle_grouping(videos: Sequence[Video], protocol: Protocol) -> None:
    """Groups of one video each would pass for known ones, and so switch off the search."""
    pattern = protocol.group_by
    names = [regex_group(video, pattern) if pattern else video.group for video in videos]
    if protocol.ungrouped or not all(names) or len(set(map(str.casefold, names))) < len(names):
        return
    what = (
        f"The whole match of --group-by {shlex.quote(pattern)}" if pattern else "The group column"
    )
    raise UserError(
        f"{what} puts each video in a group of its own ({some(names)}), so it groups nothing. "
        "Name only the person or recording, or give --ungrouped if the clips are independent."
    )


def named_key(name: str, prefix: str) -> str:
    return NAMED + f"{prefix}/{name}".lstrip("/").casefold()


def regex_group(video: Video, pattern: str) -> str:
    match = re.search(pattern, below_class(video))
    return match[0] if match else ""


def below_class(video: Video) -> str:
    *folders, file = video.file.split("/")
    start = video.part != "" and folders[1:2] == [video.label]  # a class may be named "train"
    if video.label in folders:
        folders = folders[folders.index(video.label, start) + 1 :]
    return "/".join([*folders, file])


def connect(keys: Sequence[set[str]]) -> NDArray[np.intp]:
    """Number the groups, in order of first appearance. Videos that share any key are one."""
    from scipy import sparse  # slow to import, and reading a store or a run never gets here

    first_with: dict[str, int] = {}
    links = [(i, first_with.setdefault(key, i)) for i, own in enumerate(keys) for key in own]
    ends = np.array(links, np.intp).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(links)), ends), shape=(len(keys), len(keys)))
    return np.asarray(sparse.csgraph.connected_components(graph, directed=False)[1], np.intp)
