"""The table of encoders in docs/encoders.md: scores, speed and memory. A repeated call resumes.

python benchmarks/encoders.py UCF10 UCF_LISTS WEIZMANN OUT [ENCODER...]
"""

import json
import re
from pathlib import Path

import click
from measure import measure, seconds_a_video

import tbrnet


@click.command()
@click.argument("ucf10")
@click.argument("lists")
@click.argument("weizmann")
@click.argument("out", type=Path)
@click.argument("encoders", nargs=-1)
def main(ucf10, lists, weizmann, out, encoders):
    """Each ENCODER is a name, perhaps with options: "stinp-1 --segments 3"."""
    sets = {
        "ucf10": (ucf10, tbrnet.Protocol(splits=lists)),
        "weizmann": (weizmann, tbrnet.Protocol(group_by="^[a-z]+", folds=9)),
    }
    print(
        "| encoder | ucf10 | its probe | Weizmann | its probe | s a video | GiB |\n|---"
        + "|--:" * 6
        + "|"
    )
    for encoder in encoders or ("res-c3d", "dinov2"):
        home, scores = out / re.sub(r"\W+", "-", encoder), []
        for name, (videos, protocol) in sets.items():
            store, cost = home / name / "features.zarr", home / name / "cost.json"
            if not cost.exists():
                _, memory = measure("extract", videos, store, "--encoder", *encoder.split())
                cost.write_text(json.dumps([seconds_a_video(store), memory]))
            run = tbrnet.train_decoder(
                store, home / name / "run", protocol=protocol, overwrite=True
            )
            decoder, probe = tbrnet.report(run).lines
            low, high = decoder.interval
            scores += [f"{decoder.top1:.1f} ({low:.0f} to {high:.0f})", f"{probe.top1:.1f}"]
        seconds, memory = json.loads((home / "ucf10/cost.json").read_text())
        print(f"| `{encoder}` | {' | '.join(scores)} | {seconds:.2f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
