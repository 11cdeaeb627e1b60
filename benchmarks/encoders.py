"""The table of encoders in docs/scores.md: scores, speed and memory. A repeated call resumes.

python benchmarks/encoders.py UCF10 UCF_LISTS WEIZMANN OUT [ENCODER...]
"""

import re
import tempfile
from pathlib import Path

import click
from measure import measure, pick, seconds_a_video

import tbrnet

ENCODERS = (
    "dinov2",
    "hf:facebook/vjepa2-vitl-fpc64-256 --segments 1",
    "res-c3d",
    "stinp-1 --segments 3",
    "timm:resnet50.a1_in1k",
    "random",
    "tiny",
)
COLUMNS = ("encoder", "ucf10", "its probe", "Weizmann", "its probe", "s a video", "GiB")


def scores(videos, protocol, home, words):
    measure("extract", videos, home / "features.zarr", *words)
    run = tbrnet.train_decoder(home / "features.zarr", home / "run", protocol=protocol)
    decoder, probe = tbrnet.summarise([run], home).lines
    low, high = decoder.interval
    return [f"{decoder.top1:.1f} ({low:.0f} to {high:.0f})", f"{probe.top1:.1f}"]


def cost(videos, count, words):
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        _, memory = measure("extract", pick(videos, count, folder)[1], store, *words)
        return [f"{seconds_a_video(store):.2f}", f"{memory:.1f}"]


@click.command()
@click.argument("ucf10")
@click.argument("lists")
@click.argument("weizmann")
@click.argument("out", type=Path)
@click.argument("encoders", nargs=-1)
@click.option("--timed", default=36, help="Time this many of ucf10's videos; 0 times none.")
def main(ucf10, lists, weizmann, out, encoders, timed):
    """Each ENCODER is a name, perhaps with options: "stinp-1 --segments 3"."""
    official, by_person = (
        tbrnet.Protocol(splits=lists),
        tbrnet.Protocol(group_by="^[a-z]+", folds=9),
    )
    print(f"| {' | '.join(COLUMNS)} |\n|---{'|--:' * (len(COLUMNS) - 1)}|")
    for encoder in encoders or ENCODERS:
        home, words = out / re.sub(r"\W+", "-", encoder), ["--encoder", *encoder.split()]
        cells = scores(ucf10, official, home / "ucf10", words)
        cells += scores(weizmann, by_person, home / "weizmann", words)
        cells += cost(ucf10, timed, words) if timed else []
        print(f"| `{encoder}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
