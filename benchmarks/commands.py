"""Every command and its Python call, on a small and a large made-up input.

python benchmarks/commands.py

The encoder is `tiny`, so that the times show all that surrounds its arithmetic. A command's time
includes starting Python and torch; a call's does not.
"""

import tempfile
import time
from pathlib import Path

from measure import measure
from synthetic import write_large_store, write_videos

import tbrnet

SIZES = {"small": (24, 200), "large": (240, 4000)}  # videos, and rows of 12 × 8,192 features
SPLIT, ONE_SEED = {"protocol": tbrnet.Protocol(split=1)}, {"running": tbrnet.Running(seeds=1)}


def cases(videos, store, out):
    """Yield each case's name, its command, and the same as a call."""
    brief = {"training": tbrnet.DecoderTraining(epochs=2)} | SPLIT | ONE_SEED
    tiny = {"training": tbrnet.DecoderTraining(preset="tiny")} | SPLIT | ONE_SEED
    once = {"training": tbrnet.EncoderTraining(preset="tiny", epochs=1, cache=out)} | SPLIT
    one = "--split 1 --seeds 1"
    for name in ("extract", "extract, nothing to do"):
        yield (
            name,
            f"extract {videos} {out}/features.zarr --encoder tiny",
            lambda: tbrnet.extract_features(videos, out / "features.zarr", encoder="tiny"),
        )
    yield (
        "run, on that store",
        f"run {videos} {out} --preset tiny {one}",
        lambda: tbrnet.run(videos, out, **tiny),
    )
    yield "predict", f"predict {out}/run {videos}", lambda: tbrnet.predict(out / "run", videos)
    yield (
        "train-encoder",
        f"train-encoder {videos} {out}/encoder --preset tiny --epochs 1 --split 1 --cache {out}",
        lambda: tbrnet.train_encoder(videos, out / "encoder", **once),
    )
    yield (
        "train-decoder",
        f"train-decoder {store} {out}/one --epochs 2 {one}",
        lambda: tbrnet.train_decoder(store, out / "one", **brief),
    )
    yield (
        "ablate",
        f"ablate {store} {out}/all --epochs 2 {one}",
        lambda: tbrnet.ablate(store, out / "all", **brief),
    )
    yield "report", f"report {out}/all", lambda: tbrnet.report(out / "all")
    yield (
        "inspect --verify",
        f"inspect {store} --verify",
        lambda: tbrnet.inspect(store, verify=True),
    )
    yield (
        "export",
        f"export {store} {out}/x.h5",
        lambda: tbrnet.export_features(store, out / "x.h5"),
    )
    yield (
        "import",
        f"import {out}/x.h5 {out}/back",
        lambda: tbrnet.import_features(out / "x.h5", out / "back"),
    )


def times(videos, rows):
    """Return, by case, the seconds of the command and of the call."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = write_videos(Path(folder, "videos"), videos // 4), Path(folder, "store")
        write_large_store(inputs[1], rows, classes=10)
        typed = {n: measure(*line.split())[0] for n, line, _ in cases(*inputs, Path(folder, "a"))}
        called = {}
        for name, _, call in cases(*inputs, Path(folder, "b")):
            started = time.perf_counter()
            call()
            called[name] = time.perf_counter() - started
    return {name: f"{typed[name]:.1f} | {called[name]:.1f}" for name in typed}


if __name__ == "__main__":
    for name in tbrnet.__all__:
        getattr(tbrnet, name)  # imports it
    small, large = (times(*size) for size in SIZES.values())
    print("| seconds | small, command | call | large, command | call |\n|---|--:|--:|--:|--:|")
    for name in small:
        print(f"| {name} | {small[name]} | {large[name]} |")
