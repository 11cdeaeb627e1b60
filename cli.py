"""The command line. Each command parses, makes one Python call, and prints."""

import importlib.util
import json
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click

if __name__ == "__main__":  # `python cli.py` runs this checkout, installed or not
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    _spec = importlib.util.spec_from_file_location(
        "tbrnet", Path(__file__).resolve().with_name("__init__.py")
    )
    assert _spec and _spec.loader
    sys.modules["tbrnet"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["tbrnet"])

import tbrnet
from tbrnet.decode.settings import DecoderTraining, Running
from tbrnet.extract.settings import (
    ENCODERS,
    EncoderTraining,
    Extraction,
    Hardware,
    Reading,
    Variant,
)
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runtime.command_line import SectionedCommand, options, take
from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.runtime.options import flag

# In `run`, the decoder keeps these names, and the encoder's are --encoder-epochs and so on.
ENCODER_NAMES = {
    n: f"encoder_{n}" for n in ("epochs", "patience", "batch_size", "learning_rate", "seed")
}
DECODER_NAMES = {"pool_segments": "segments"}


def stage_one(given: dict[str, Any]) -> dict[str, Any]:
    groups = {"variant": Variant, "reading": Reading, "hardware": Hardware}
    return {"encoder": given["encoder"]} | {
        name: take(group, given) for name, group in groups.items()
    }


def finish(failed: Mapping[str, str]) -> None:
    for name, cause in failed.items():
        click.echo(f"Failed: {name}: {cause}", err=True)
    sys.exit(1 if failed else 0)


def show(run: tbrnet.Run) -> None:
    click.echo(tbrnet.summarise([run], run.folder))
    click.echo(f"The run is in {run.folder}. For its page: tbrnet report RUN")


def show_filled(filled: tbrnet.Filled) -> None:
    click.echo(
        f"{filled.store}: {filled.added:,} videos added, {filled.kept:,} kept, "
        f"{len(filled.failed):,} failed."
    )
    finish(filled.failed)


def show_facts(facts: Mapping[str, Any]) -> None:
    for name, value in facts.items():
        if isinstance(value, dict):
            value = [f"{key}: {item}" for key, item in value.items()]
        if isinstance(value, list):
            value = "".join(f"\n  {item}" for item in value) or "none"
        click.echo(f"{name.replace('_', ' ')}: {value}")


@contextmanager
def interruptible() -> Iterator[None]:
    """End in one line at Ctrl-C."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > 1:  # a signal to a whole job arrives twice
            last = time.monotonic()
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        with suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except BaseException as error:
        # A library that is cut off halfway may turn the interrupt into an error of its own.
        if not isinstance(error, KeyboardInterrupt) and last == -math.inf:
            raise
        if store := sys.modules.get("tbrnet.features.store.store"):
            store.finish_transfers()  # Python would report each one that it cuts off
        click.echo("Interrupted. The same command goes on from here.", err=True)
        sys.exit(130)
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt and last == -math.inf:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class Commands(click.Group):
    command_class = SectionedCommand

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with interruptible():
                return super().invoke(ctx)
        except OptionError as error:
            raise click.UsageError(str(error)) from None
        except BrokenPipeError:
            raise
        except (UserError, OSError) as error:
            raise click.ClickException(str(error)) from None


encoder_option = click.option(
    "--encoder", metavar="NAME|PATH", help=f"{ENCODERS}, or an encoder's folder."
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace a finished result.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(tbrnet.__version__)
def main() -> None:
    """Recognise actions in video: extract features once, then train decoders in seconds."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's large tensors fault in far quicker
    log = logging.getLogger("tbrnet")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)


@main.command(first=["labels", "splits", "group_by", "folds", "final", "device"])
@click.argument("videos")
@click.argument("out")
@encoder_option
@options(Protocol, Variant, Reading, Extraction, Hardware, DecoderTraining, Running)
@click.option("--train-encoder", is_flag=True, help="Train an encoder for each split first.")
@options(EncoderTraining, names=ENCODER_NAMES, skip=["preset", "mirror"])
@overwrite_option
def run(videos: str, out: str, train_encoder: bool, overwrite: bool, **given: Any) -> None:
    """Extract, train a decoder and write a report, all into OUT."""
    encoder_training = take(EncoderTraining, given, ENCODER_NAMES)
    unset = asdict(EncoderTraining(preset=given["preset"], mirror=given["mirror"]))
    for name, value in encoder_training.given().items():
        if value != unset[name] and not train_encoder:
            raise OptionError(f"{flag(ENCODER_NAMES.get(name, name))} needs --train-encoder.")
    settings: dict[str, Any] = stage_one(given) | {
        "extraction": take(Extraction, given),
        "protocol": take(Protocol, given),
        "training": take(DecoderTraining, given),
        "running": take(Running, given),
        "train_encoder": encoder_training if train_encoder else None,
    }
    summary = tbrnet.run(videos, out, overwrite=overwrite, **settings)
    if os.environ.get("RANK", "0") == "0":
        click.echo(f"{summary}\nReport: {summary.path}")
        finish(summary.failed)


@main.command("train-encoder", first=["init", "epochs", "splits", "split", "group_by", "device"])
@click.argument("videos")
@click.argument("folder", metavar="ENCODER")
@click.option("--encoder", metavar="NAME", help="res-c3d, c3d, tiny, stinp-1 or stinp-2.")
@options(EncoderTraining, Protocol, Variant, Reading, Hardware)
@overwrite_option
def train_encoder(videos: str, folder: str, overwrite: bool, **given: Any) -> None:
    """Train stage one on one split, and score its own classifiers."""
    settings: dict[str, Any] = {
        "training": take(EncoderTraining, given),
        "protocol": take(Protocol, given),
    }
    trained = tbrnet.train_encoder(
        videos, folder, overwrite=overwrite, **stage_one(given) | settings
    )
    if os.environ.get("RANK", "0") == "0":
        show(trained)
        finish(trained.failed)


@main.command(first=["segments", "precision", "device"])
@click.argument("videos")
@click.argument("store")
@encoder_option
@options(Extraction, Variant, Reading, Hardware)
@click.option("--overwrite", is_flag=True, help="With --refit: don't keep the old features.")
def extract(videos: str, store: str, overwrite: bool, **given: Any) -> None:
    """Store the features of every video that STORE lacks."""
    settings: dict[str, Any] = stage_one(given) | {"extraction": take(Extraction, given)}
    show_filled(tbrnet.extract_features(videos, store, overwrite=overwrite, **settings))


@main.command("train-decoder", first=["decoder", "labels", "splits", "group_by", "folds", "final"])
@click.argument("paths", metavar="STORE...", nargs=-1, required=True)
@click.argument("run")
@options(DecoderTraining, Running, Protocol, names=DECODER_NAMES)
@overwrite_option
def train_decoder(paths: tuple[str, ...], run: str, overwrite: bool, **given: Any) -> None:
    """Train and score a decoder, and the linear probe. Several stores are joined."""
    training = take(DecoderTraining, given, DECODER_NAMES)
    settings: dict[str, Any] = {"protocol": take(Protocol, given), "running": take(Running, given)}
    show(tbrnet.train_decoder(paths, run, training=training, overwrite=overwrite, **settings))


@main.command(first=["decoder", "labels", "splits", "group_by", "seeds"])
@click.argument("paths", metavar="STORE...", nargs=-1, required=True)
@click.argument("run")
@click.option("--sweep", metavar="TOML", help="A file of lines such as: hidden = [64, 128]")
@options(DecoderTraining, names=DECODER_NAMES, sweep=True)
@options(Running, Protocol)
@overwrite_option
def ablate(
    paths: tuple[str, ...], run: str, sweep: str | None, overwrite: bool, **given: Any
) -> None:
    """Compare decoders and settings: the paper's Table 4, or every combination given."""
    names = [DECODER_NAMES.get(setting.name, setting.name) for setting in fields(DecoderTraining)]
    axes = {name: [x for values in given[name] for x in values] for name in names if given[name]}
    settings: dict[str, Any] = {"protocol": take(Protocol, given), "running": take(Running, given)}
    axes = (tbrnet.read_sweep(sweep) if sweep else {}) | axes
    show(tbrnet.ablate(paths, run, sweep=axes, overwrite=overwrite, **settings))


@main.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help="The page. By default, report.html in the first run.")
def report(runs: tuple[str, ...], out: str | None) -> None:
    """Write one HTML page for these runs, and print its main table."""
    summary = tbrnet.report(*runs, out=out)
    click.echo(f"{summary}\nReport: {summary.path}")


@main.command()
@click.argument("run")
@click.argument("videos", metavar="VIDEO...", nargs=-1, required=True)
@click.option("--decoder", metavar="NAME", help="A row of the run. By default, selected.")
@click.option(
    "--encoder",
    "encoders",
    metavar="PATH",
    multiple=True,
    help="The run's encoder, if it has moved.",
)
@click.option("--timeline", is_flag=True, help="Label a long recording's intervals.")
@click.option(
    "--window",
    "window_seconds",
    type=float,
    help="Its window in seconds. By default, as long as a training clip.",
)
@click.option("--saliency", is_flag=True, help="Draw where and when the model looked.")
@click.option("--out", default=".", metavar="FOLDER", help="Where those two write their files.")
@options(Hardware)
@json_option
def predict(run: str, videos: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Label new videos with a run's decoder."""
    hardware = Hardware(device=given.pop("device"), workers=given.pop("workers"))
    answers = tbrnet.predict(run, *videos, hardware=hardware, **given)
    good = [answer for answer in answers if not answer.error]
    if as_json:
        keys = ["video", "label", "scores"]
        if given["timeline"]:
            keys.append("intervals")
        click.echo(json.dumps([{key: asdict(a)[key] for key in keys} for a in good], indent=2))
    for answer in good:
        if not as_json:
            click.echo(f"{answer.video}: {answer.label} ({answer.scores[answer.label]:.0%})")
            for part in answer.intervals:
                click.echo(f"  {part.start:9.2f} {part.end:9.2f}  {part.label} ({part.score:.0%})")
        for path in answer.files:
            click.echo(f"Wrote {path}", err=True)
    finish({answer.video: answer.error for answer in answers if answer.error})


@main.command()
@click.argument("path")
@click.option(
    "--verify", is_flag=True, help="Read everything, and mark damage for extract to mend."
)
@json_option
def inspect(path: str, verify: bool, as_json: bool) -> None:
    """Say what a store, encoder or run holds, and what made it."""
    facts = tbrnet.inspect(path, verify=verify)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
    else:
        show_facts(facts)
    finish(dict.fromkeys(facts.get("damaged", []), "damaged"))


@main.command()
@click.argument("store")
@click.argument("path")
@overwrite_option
def export(store: str, path: str, overwrite: bool) -> None:
    """Write STORE's features as one HDF5 file (PATH.h5), or a folder of .npy files."""
    click.echo(f"{path}: {tbrnet.export_features(store, path, overwrite=overwrite):,} videos.")


@main.command("import")
@click.argument("path")
@click.argument("store")
@click.option("--segments", type=int, help="Average each video's steps into this many.")
def import_(path: str, store: str, segments: int | None) -> None:
    """Fill STORE from an HDF5 file or a folder of .npy files."""
    show_filled(tbrnet.import_features(path, store, segments=segments))


if __name__ == "__main__":
    main()
