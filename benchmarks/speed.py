"""tbrnet against the plain baselines, as ratios in one run. See docs/performance.md."""

import collections
import itertools
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import plain
import torch
from measure import measure, pick, seconds_a_video
from synthetic import write_large_store, write_videos

import tbrnet
from tbrnet.extract.inference.engine import Inference, as_input
from tbrnet.extract.video.clip import Crop
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights import catalog
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.runtime.devices import pick_device

DEVICE = pick_device("auto")
UCF101_SIZE = {"frames": 180, "height": 240, "width": 320}
CASES = {
    "cpu": ("random,float32", "random,int8", "res-c3d,float32"),
    "cuda": ("random,float32", "random,bfloat16", "random,bfloat16,dis-fast"),
}


def show(name, seconds, baseline, unit, memory=None):
    peak = f", {memory:.1f} GiB" if memory else ""
    print(
        f"{name}: {seconds:.4g} s a {unit}, {baseline / seconds:.1f}× the baseline{peak}",
        flush=True,
    )


@click.group()
def main():
    name = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else DEVICE
    cores = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    print(f"{name}, {cores}, torch {torch.__version__}")


@main.command()
@click.argument("cases", nargs=-1)
@click.option("--videos", help="A folder or a list. Without it, videos are made up.")
@click.option("--count", default=36 if DEVICE.type == "cpu" else 800)
def extraction(cases, videos, count):
    """CASES are ENCODER,PRECISION or ENCODER,PRECISION,FLOW."""
    with tempfile.TemporaryDirectory() as folder:
        videos = videos or write_videos(Path(folder, "made"), 3, **UCF101_SIZE)
        chosen, listed = pick(videos, count, folder)
        print("| case | videos a second | ratio | GiB |\n|---|--:|--:|--:|")
        baseline = plain.extraction_seconds([video.path for video in chosen[::3]], DEVICE)
        print(f"| the baseline | {1 / baseline:.3g} | 1× | |", flush=True)
        for number, case in enumerate(cases or CASES[DEVICE.type]):
            store, names = Path(folder, str(number)), ("encoder", "precision", "flow")
            options = [f"--{name}={x}" for name, x in zip(names, case.split(","), strict=False)]
            _, memory = measure("extract", listed, store, *options)
            seconds = seconds_a_video(store)
            row = case, f"{1 / seconds:.3g}", f"{baseline / seconds:.1f}×", f"{memory:.1f}"
            print(f"| {' | '.join(row)} |", flush=True)


@main.command()
@click.argument("videos")
@click.option("--count", default=8 if DEVICE.type == "cpu" else 320)
def stages(videos, count):
    """Reading alone and encoding alone. The slower sets extraction's pace."""
    encoder = catalog.build("random", tbrnet.Variant())
    chosen = list(itertools.islice(itertools.cycle(list_videos(videos)), count))

    def show_pace(name, results):
        started = time.perf_counter()
        collections.deque(results, maxlen=0)
        print(f"{name}: {count / (time.perf_counter() - started):.3g} videos a second", flush=True)

    with Readers.feeding(DEVICE, None) as readers:
        clips = list(readers.map(chosen[: 2 * len(readers.all)], encoder.sampling))  # starts them
        for flow in ("dis-medium", "dis-fast"):
            show_pace(f"reading, {flow}", readers.map(chosen, replace(encoder.sampling, flow=flow)))
    for precision in ("float32", "bfloat16"):
        inference = Inference(encoder, encoder.sampling, DEVICE, precision=precision)
        list(inference.map(clips))
        stream = itertools.islice(itertools.cycle(clips), count)
        show_pace(f"encoding, {precision}", inference.map(stream))


@main.command()
@click.argument("videos")
def stinp(videos):
    """STINP's fast path against its own eager form. Every T and gate is in use."""
    from tbrnet.extract.models.base import seed_weights

    encoder = catalog.untrained("stinp-1", tbrnet.Variant()).eval()
    seed_weights(encoder, 0)
    with Readers(2) as readers:
        clips = list(readers.map(list_videos(videos)[:4], encoder.sampling))
    inference, started = Inference(encoder, encoder.sampling, DEVICE), time.perf_counter()
    list(inference.map(clips))
    ours, inputs = (
        (time.perf_counter() - started) / 4,
        Crop().apply(clips[0].rgb, clips[0].flow, 224),
    )
    with torch.no_grad():
        eager = (
            encoder.to(DEVICE)(*as_input(*inputs, DEVICE))["motion_pool"].cpu() for _ in range(3)
        )
        show("stinp-1", ours, plain.seconds_each(eager), "video")


@main.command("encoder-training")
@click.argument("videos")
@click.option("--batch-size", default=8)
def encoder_training(videos, batch_size):
    """Full steps: every layer of both streams trains."""
    from tbrnet.extract.training.loop import Trainer

    with tempfile.TemporaryDirectory() as folder:
        chosen, listed = pick(videos, 4 * batch_size, folder)
        baseline = plain.encoder_training_seconds([v.path for v in chosen], batch_size, DEVICE)
        show("baseline", baseline, baseline, "clip")
        ends, step = [], Trainer.step
        Trainer.step = lambda *arguments: (step(*arguments), ends.append(time.perf_counter()))[0]
        training = tbrnet.EncoderTraining(
            init="none", epochs=1, draws=1, batch_size=batch_size, cache=folder
        )
        tbrnet.train_encoder(
            listed, Path(folder, "encoder"), training=training, protocol=tbrnet.Protocol(final=True)
        )
        show("tbrnet", (ends[-1] - ends[0]) / (len(ends) - 1) / batch_size, baseline, "clip")


@main.command("decoder-training")
@click.option("--videos", default=6000)
@click.option("--epochs", default=20)
@click.option("--store", help="Keep the synthetic store here, or use the one that is here.")
def decoder_training(videos, epochs, store):
    """The whole command, start-up and probe included, for one split and one seed."""
    with tempfile.TemporaryDirectory() as folder:
        store, run = Path(store or f"{folder}/store"), Path(folder, "run")
        if not store.exists():
            write_large_store(store, videos)
        baseline = plain.decoder_training_seconds(store, DEVICE)
        show("baseline", baseline, baseline, "video")
        seconds, memory = measure(
            "train-decoder",
            store,
            run,
            "--epochs",
            epochs,
            "--patience",
            0,
            "--split",
            1,
            "--seeds",
            1,
        )
        trained = epochs * tbrnet.Run(run).manifest.splits[0].n_train
        show(f"tbrnet ({seconds:.0f} s)", seconds / trained, baseline, "video", memory)


@main.command()
def bookkeeping():
    """Listing, a call with nothing to do, and `inspect`, on 13,000 and 130,000 empty rows."""
    from synthetic import moving_square, write_video

    from tbrnet.features.dataset.identity import identify
    from tbrnet.features.store.writer import Writer

    for count in (13_000, 130_000):
        with tempfile.TemporaryDirectory() as folder:
            videos, store = Path(folder, "videos"), Path(folder, "store")
            write_video(videos / "0/first.mp4", moving_square("up", 0))
            tbrnet.extract_features(videos, store, encoder="tiny")
            for index in range(1, count):
                (videos / str(index % 101)).mkdir(exist_ok=True)
                (videos / f"{index % 101}/{index}.mp4").write_text(str(index))
            started = time.perf_counter()
            listed = list_videos(videos)
            listing = time.perf_counter() - started
            with Writer.open(store) as writer:
                writer.update([replace(video, status="done") for video in identify(listed)])
            resuming, inspecting = (
                measure("extract", videos, store)[0],
                measure("inspect", store)[0],
            )
            print(
                f"{count:,}: listing {listing:.2f} s, resuming {resuming:.1f} s, "
                f"inspect {inspecting:.1f} s"
            )


if __name__ == "__main__":
    main()
