"""A tree of tiny made-up videos with the names in the official lists, to rehearse docs/papers.md.

python benchmarks/official_lists.py UCF_LISTS HMDB_LISTS OUT
"""

import sys
from pathlib import Path

from synthetic import MOTIONS, moving_square, write_video

ucf_lists, hmdb_lists, out = map(Path, sys.argv[1:])
names = {
    f"UCF-101/{line.split()[0]}"
    for path in ucf_lists.glob("*list01.txt")
    for line in path.read_text().splitlines()
} | {
    f"hmdb51/{path.name.partition('_test_')[0]}/{line.split()[0]}"
    for path in hmdb_lists.glob("*_test_split1.txt")
    for line in path.read_text().splitlines()
}
for number, name in enumerate(sorted(names)):
    motion = list(MOTIONS)[len(Path(name).parent.name) % len(MOTIONS)]
    write_video(out / name, moving_square(motion, number, frames=2, height=32, width=32))
print(f"{len(names):,} videos")
