"""From lists of values to the rows of a table, and the two calls that train them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tbrnet.decode.experiment import run_experiment, tasks_for
from tbrnet.decode.models.catalog import Factory, decoder_names
from tbrnet.decode.recordings.experiment import run_on_recordings
from tbrnet.decode.settings import TABLE_4, DecoderTraining, Running
from tbrnet.features.dataset.tables import read_toml
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runs.experiment_file import experiment_text
from tbrnet.features.runs.run import BASELINES, BLEND, PROBE, SELECTED, Run
from tbrnet.features.runtime.errors import OptionError
from tbrnet.features.runtime.files import local_path

MAX_ROWS = 10_000
PRESET = "preset"  # in a sweep's file, the value that the preset gives
FEATURE_SETTINGS = ("stores", "layers", "pool_segments", "retrain")  # all that a baseline feels

Stores = str | Path | Sequence[str | Path]
Sweep = Mapping[str, Sequence[Any]]


def train_decoder(
    store: Stores,
    run: str | Path,
    *,
    training: DecoderTraining = DecoderTraining(),
    protocol: Protocol = Protocol(),
    running: Running = Running(),
    modules: Mapping[str, Factory] | None = None,
    overwrite: bool = False,
) -> Run:
    """Train and score a decoder on each split, with the baselines. A repeated call resumes.

    Args:
        store: A store's folder or `s3://` address. Several are joined, video by video.
        run: The folder for the results.
        training: The decoder, and how it is trained.
        protocol: The labels or annotations, the groups and the splits.
        running: How many seeds, and where they train.
        modules: Your own decoders, by the name that `training.decoder` gives. Each is a class, or
            a function, of (width, classes).
        overwrite: Replace results that were made with other videos or settings.

    Returns:
        The finished run.

    Example:
        >>> protocol = tbrnet.Protocol(group_by=r"person\\d+")
        >>> run = tbrnet.train_decoder("features.zarr", "run", protocol=protocol)
        >>> print(tbrnet.report(run))
    """
    stores = _listed(store)
    groups = {"protocol": protocol, "training": training, "running": running}
    experiment = experiment_text("train-decoder", {"store": _addresses(stores)}, groups)
    rows = rows_of(training, {}, protocol)
    return train_rows(run, stores, protocol, rows, running, _own(modules), experiment, overwrite)


def ablate(
    store: Stores,
    run: str | Path,
    *,
    sweep: Sweep | None = None,
    training: DecoderTraining = DecoderTraining(),
    protocol: Protocol = Protocol(),
    running: Running = Running(),
    modules: Mapping[str, Factory] | None = None,
    overwrite: bool = False,
) -> Run:
    """Compare decoders and settings on the same splits. A repeated call resumes.

    Args:
        store: A store's folder or `s3://` address. Several are compared, and joined.
        run: The folder for the results.
        sweep: Values by the name of a field of `DecoderTraining`. Every combination is a row.
            Where nothing varies, the rows are the paper's Table 4.
        training: The settings that the sweep leaves alone.
        protocol: The labels or annotations, the groups and the splits.
        running: How many seeds, and where they train.
        modules: Your own decoders, each of which joins the table under its name.
        overwrite: Replace results that were made with other videos or settings.

    Returns:
        The finished run.

    Example:
        >>> run = tbrnet.ablate("features.zarr", "sizes", sweep={"hidden": [64, 128]})
    """
    stores, modules = _listed(store), _own(modules)
    axes = dict(sweep or {})
    if len(stores) > 1 and "stores" not in axes and training.stores is None:
        numbers = [str(number + 1) for number in range(len(stores))]
        axes["stores"] = [*numbers, "+".join(numbers)]
    varies = any(len(_values(values)) > 1 for values in axes.values())
    decoders = _values(axes.pop("decoder", [training.decoder] if varies else TABLE_4))
    axes = {"decoder": [*decoders, *modules]} | axes
    rows = rows_of(training, axes, protocol)
    # TOML has no None, which stands for the preset's value.
    swept = {n: [PRESET if x is None else x for x in _values(v)] for n, v in (sweep or {}).items()}
    groups = {"protocol": protocol, "training": training, "running": running}
    experiment = experiment_text("ablate", {"store": _addresses(stores), "sweep": swept}, groups)
    return train_rows(run, stores, protocol, rows, running, modules, experiment, overwrite)


def train_rows(
    run: str | Path,
    stores: Sequence[str | Path],
    protocol: Protocol,
    rows: Mapping[str, DecoderTraining],
    running: Running,
    modules: Mapping[str, Factory],
    experiment: str,
    overwrite: bool,
) -> Run:
    """Train on clips, or with annotations on recordings."""
    folder = local_path(run)
    if protocol.annotations:
        return run_on_recordings(folder, stores, protocol, rows, running, experiment, overwrite)
    tasks = tasks_for(stores, protocol)
    return run_experiment(folder, tasks, rows, running, modules, experiment, overwrite)


def _listed(store: Stores) -> list[str | Path]:
    return [store] if isinstance(store, str | Path) else list(store)


def _addresses(stores: Sequence[str | Path]) -> list[str | Path]:
    return [store if "://" in str(store) else Path(store) for store in stores]


def _own(modules: Mapping[str, Factory] | None) -> Mapping[str, Factory]:
    for name, factory in (modules or {}).items():
        if name in (*decoder_names(), SELECTED) or name.endswith(BLEND):
            raise OptionError(f"{name} is the name of a row of tbrnet's. Give yours another.")
        if hasattr(factory, "forward") and not isinstance(factory, type):
            raise OptionError(
                f"Give {name}'s class, or a function of (width, classes) to build it."
            )
    return modules or {}


def _values(given: Any) -> list[Any]:
    values = given if isinstance(given, list | tuple | range) else [given]
    return [None if value == PRESET else value for value in values]


def read_sweep(path: str | Path) -> dict[str, Any]:
    """Read a sweep from a file.

    Args:
        path: A TOML file of lines such as `hidden = [64, 128]`.

    Returns:
        Values by setting, as `ablate` takes them.

    Example:
        >>> tbrnet.ablate("features.zarr", "swept", sweep=tbrnet.read_sweep("sweep.toml"))
    """
    return read_toml(Path(path))


def rows_of(base: DecoderTraining, sweep: Sweep, protocol: Protocol) -> dict[str, DecoderTraining]:
    """Name each combination by what varies. Each set of features gets its baselines."""
    axes = {name.replace("-", "_"): _values(values) for name, values in sweep.items()}
    if "segments" in axes:
        axes["pool_segments"] = axes.pop("segments")
    known = [field.name for field in fields(base)]
    for name, values in axes.items():
        if name not in known or not values:
            raise OptionError(
                f"Can't sweep {name} over {values}. Give values of {', '.join(known)}."
            )
    if math.prod(map(len, axes.values())) > MAX_ROWS:
        raise OptionError(f"The sweep is past the limit of {MAX_ROWS:,} rows.")
    if "add_probe" in axes:  # a decoder alone is always a row
        axes["add_probe"] = [any(replace(base, add_probe=x).add_probe for x in axes["add_probe"])]
    varied = [name for name, values in axes.items() if len(values) > 1 and name != "decoder"]

    def name_of(settings: DecoderTraining) -> str:
        shown = [n for n in varied if settings.decoder not in BASELINES or n in FEATURE_SETTINGS]
        return " ".join([settings.decoder, *(f"{n}={getattr(settings, n)}" for n in shown)])

    combinations = itertools.product(*axes.values())
    rows = [replace(base, **dict(zip(axes, values, strict=True))) for values in combinations]
    baselines = [PROBE] if protocol.annotations else BASELINES
    rows += [replace(row, decoder=baseline) for baseline in baselines for row in rows]
    return {name_of(row): row for row in rows}
