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
from tbrnet.features.protocol.settings import ANNOTATION_OPTIONS, Protocol
from tbrnet.features.runtime.command_line import SectionedCommand, options, take
from tbrnet.features.runtime.errors import OptionError, UserError
from tbrnet.features.runtime.options import Settings, flag

# In `run`, the decoder keeps these names, and the encoder's are --encoder-epochs and so on.
ENCODER_NAMES = {
    n: f"encoder_{n}" for n in ("epochs", "patience", "batch_size", "learning_rate", "seed")
}
FOR_RECORDINGS = ("stride", "annotations", *ANNOTATION_OPTIONS)
DECODER_NAMES = {"pool_segments": "segments"}
STAGE_ONE: dict[str, Any] = {"variant": Variant, "reading": Reading, "hardware": Hardware}
STAGE_TWO: dict[str, Any] = {"protocol": Protocol, "running": Running}


def arguments(command: str, config: str | None, **groups: type[Settings]) -> dict[str, Any]:
    """Return a Python call's settings: those of `config`, overruled by any that were typed."""
    taken = tbrnet.read_config(config, command) if config else {}
    names = DECODER_NAMES if command == "train-decoder" else {}
    taken |= {name: take(group, taken.get(name), names) for name, group in groups.items()}
    if encoder := click.get_current_context().params.get("encoder"):
        taken["encoder"] = encoder
    return taken


def with_source(settings: dict[str, Any], name: str, typed: Any) -> dict[str, Any]:
    """Add the videos or the stores, which `--config` may have given."""
    if not (typed or name in settings):
        raise OptionError(f"Give the {name}, and then the folder for the results.")
    return settings | {name: typed or settings[name]}


def one_or_none(paths: tuple[str, ...]) -> str | None:
    if len(paths) > 1:
        raise OptionError(f"Give one folder or list of videos, not {len(paths)}.")
    return paths[0] if paths else None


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
config_option = click.option(
    "--config", metavar="TOML", help="Repeat a run's experiment.toml. Options overrule it."
)
decoder_option = click.option(
    "--decoder", metavar="NAME", help="A row of the run. By default, selected."
)
moved_encoder_option = click.option(
    "--encoder", "encoders", metavar="PATH", multiple=True, help="Its encoder, if that has moved."
)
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


@main.command(first=["labels", "annotations", "splits", "group_by", "folds", "final"])
@click.argument("videos", metavar="VIDEOS", nargs=-1)
@click.argument("out")
@encoder_option
@config_option
@options(Protocol, Variant, Reading, Extraction, Hardware, DecoderTraining, Running)
@click.option("--train-encoder", is_flag=True, help="Train an encoder for each split first.")
@options(EncoderTraining, names=ENCODER_NAMES, skip=["preset", "mirror"])
@overwrite_option
def run(
    videos: tuple[str, ...], out: str, config: str | None, overwrite: bool, **given: Any
) -> None:
    """Extract, train a decoder and write a report, all into OUT."""
    groups = STAGE_ONE | STAGE_TWO | {"extraction": Extraction, "training": DecoderTraining}
    settings = with_source(arguments("run", config, **groups), "videos", one_or_none(videos))
    encoder_training = take(EncoderTraining, settings.get("train_encoder"), ENCODER_NAMES)
    if given["train_encoder"] or "train_encoder" in settings:
        settings["train_encoder"] = encoder_training
    else:
        unset = asdict(EncoderTraining(preset=given["preset"], mirror=given["mirror"]))
        for name, value in encoder_training.given().items():
            if value != unset[name]:
                raise OptionError(f"{flag(ENCODER_NAMES.get(name, name))} needs --train-encoder.")
    summary = tbrnet.run(out=out, overwrite=overwrite, **settings)
    if os.environ.get("RANK", "0") == "0":
        click.echo(f"{summary}\nReport: {summary.path}")
        finish(summary.failed)


@main.command("train-encoder", first=["init", "epochs", "splits", "split", "group_by", "device"])
@click.argument("videos", metavar="VIDEOS", nargs=-1)
@click.argument("folder", metavar="ENCODER")
@config_option
@click.option("--encoder", metavar="NAME", help="res-c3d, c3d, tiny, stinp-1 or stinp-2.")
@options(EncoderTraining, Protocol, Variant, Reading, Hardware, skip=FOR_RECORDINGS)
@overwrite_option
def train_encoder(
    videos: tuple[str, ...], folder: str, config: str | None, overwrite: bool, **_: Any
) -> None:
    """Train stage one on one split, and score its own classifiers."""
    groups = STAGE_ONE | {"training": EncoderTraining, "protocol": Protocol}
    settings = arguments("train-encoder", config, **groups)
    settings = with_source(settings, "videos", one_or_none(videos))
    trained = tbrnet.train_encoder(folder=folder, overwrite=overwrite, **settings)
    if os.environ.get("RANK", "0") == "0":
        show(trained)
        finish(trained.failed)


@main.command(first=["segments", "stride", "precision", "device"])
@click.argument("videos")
@click.argument("store")
@encoder_option
@options(Extraction, Variant, Reading, Hardware)
@click.option("--overwrite", is_flag=True, help="With --refit: don't keep the old features.")
def extract(videos: str, store: str, overwrite: bool, **_: Any) -> None:
    """Store the features of every video that STORE lacks."""
    settings = arguments("extract", None, extraction=Extraction, **STAGE_ONE)
    show_filled(tbrnet.extract_features(videos, store, overwrite=overwrite, **settings))


@main.command("train-decoder", first=["decoder", "labels", "splits", "group_by", "folds", "final"])
@click.argument("paths", metavar="STORE...", nargs=-1)
@click.argument("run")
@config_option
@options(DecoderTraining, Running, Protocol, names=DECODER_NAMES)
@overwrite_option
def train_decoder(
    paths: tuple[str, ...], run: str, config: str | None, overwrite: bool, **_: Any
) -> None:
    """Train and score a decoder, beside the baselines. Several stores are joined."""
    settings = arguments("train-decoder", config, training=DecoderTraining, **STAGE_TWO)
    show(
        tbrnet.train_decoder(run=run, overwrite=overwrite, **with_source(settings, "store", paths))
    )


@main.command(first=["decoder", "labels", "splits", "group_by", "seeds"])
@click.argument("paths", metavar="STORE...", nargs=-1)
@click.argument("run")
@config_option
@click.option("--sweep", metavar="TOML", help="A file of lines such as: hidden = [64, 128]")
@options(DecoderTraining, names=DECODER_NAMES, sweep=True)
@options(Running, Protocol)
@overwrite_option
def ablate(
    paths: tuple[str, ...], run: str, config: str | None, overwrite: bool, **given: Any
) -> None:
    """Compare decoders and settings: the paper's Table 4, or every combination given."""
    settings = with_source(arguments("ablate", config, **STAGE_TWO), "store", paths)
    sweep = settings.pop("sweep", {})
    if given["sweep"]:
        sweep |= tbrnet.read_sweep(given["sweep"])
    for setting in fields(DecoderTraining):
        if typed := given[name := DECODER_NAMES.get(setting.name, setting.name)]:
            sweep[name] = [value for values in typed for value in values]
    show(tbrnet.ablate(run=run, sweep=sweep, overwrite=overwrite, **settings))


@main.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help="The page. By default, report.html in the first run.")
def report(runs: tuple[str, ...], out: str | None) -> None:
    """Write one HTML page for these runs, and print its main table."""
    summary = tbrnet.report(*runs, out=out)
    click.echo(f"{summary}\nReport: {summary.path}")


@main.command()
@click.argument("run", metavar="MODEL")
@click.argument("videos", metavar="VIDEO...", nargs=-1, required=True)
@decoder_option
@moved_encoder_option
@click.option("--csv", metavar="FILE", help="Also write the answers as a table.")
@click.option("--timeline", is_flag=True, help="Label a long recording's intervals.")
@click.option(
    "--window",
    "window_seconds",
    type=float,
    help="Its window in seconds. By default, as long as a training clip.",
)
@click.option("--overlay", is_flag=True, help="With --timeline: write the video with its labels.")
@click.option("--saliency", is_flag=True, help="Draw where and when the model looked.")
@click.option("--out", default=".", metavar="FOLDER", help="Where those write their files.")
@options(Hardware)
@overwrite_option
@json_option
def predict(run: str, videos: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Label new videos, or those of a store, with a run or a bundled model."""
    hardware = Hardware(device=given.pop("device"), workers=given.pop("workers"))
    answers = tbrnet.predict(run, *videos, hardware=hardware, **given)
    good = [answer for answer in answers if not answer.error]
    if as_json:
        keys = ["video", "label", "scores", "unfamiliar"]
        if given["timeline"] or any(answer.intervals for answer in good):
            keys.append("intervals")
        click.echo(json.dumps([{key: asdict(a)[key] for key in keys} for a in good], indent=2))
    for answer in good:
        if not as_json:
            score, doubt = answer.scores[answer.label], ", unfamiliar" if answer.unfamiliar else ""
            click.echo(f"{answer.video}: {answer.label} ({score:.0%}){doubt}")
            for part in answer.intervals:
                click.echo(f"  {part.start:9.2f} {part.end:9.2f}  {part.label} ({part.score:.0%})")
        for path in answer.files:
            click.echo(f"Wrote {path}", err=True)
    finish({answer.video: answer.error for answer in answers if answer.error})


@main.command()
@click.argument("run")
@click.argument("model")
@decoder_option
@moved_encoder_option
@overwrite_option
def bundle(run: str, model: str, **given: Any) -> None:
    """Write one folder that predicts offline, without the run and its store."""
    click.echo(f"The model is in {tbrnet.bundle(run, model, **given)}.")


@main.command(first=["labels", "annotations", "group_by"])
@click.argument("model")
@click.argument("videos", metavar="VIDEOS", nargs=-1, required=True)
@click.argument("out")
@decoder_option
@moved_encoder_option
@options(Protocol, Hardware, skip=["folds", "final"])
@overwrite_option
def evaluate(model: str, videos: tuple[str, ...], out: str, **given: Any) -> None:
    """Score a run or a bundled model on labelled videos, or on their store."""
    settings = {name: given[name] for name in ("decoder", "encoders", "overwrite")}
    settings |= arguments("evaluate", None, protocol=Protocol, hardware=Hardware)
    summary = tbrnet.evaluate(model, videos, out, **settings)
    click.echo(f"{summary}\nReport: {summary.path}")
    finish(summary.failed)


@main.command()
@click.argument("path")
@click.option(
    "--verify", is_flag=True, help="Read everything, and mark damage for extract to mend."
)
@json_option
def inspect(path: str, verify: bool, as_json: bool) -> None:
    """Say what a store, encoder, run or model holds, and what made it."""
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
