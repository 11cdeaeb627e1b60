"""Reading `experiment.toml` back into the arguments of the call that wrote it."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from tbrnet.decode.settings import DecoderTraining, Running
from tbrnet.extract.settings import EncoderTraining, Extraction, Reading, Variant
from tbrnet.features.dataset.tables import read_toml
from tbrnet.features.protocol.settings import Protocol
from tbrnet.features.runs.experiment_file import EXPERIMENT
from tbrnet.features.runtime.errors import OptionError
from tbrnet.features.runtime.options import Settings

STAGE_ONE: dict[str, type[Settings]] = {"variant": Variant, "reading": Reading}
STAGE_TWO: dict[str, type[Settings]] = {
    "protocol": Protocol,
    "training": DecoderTraining,
    "running": Running,
}
#: Each command's tables of settings, and its other keys.
TABLES = {
    "run": STAGE_ONE | STAGE_TWO | {"extraction": Extraction, "train_encoder": EncoderTraining},
    "train-encoder": STAGE_ONE | {"protocol": Protocol, "training": EncoderTraining},
    "train-decoder": STAGE_TWO,
    "ablate": STAGE_TWO,
}
KEYS: dict[str, dict[str, type]] = {
    "run": {"videos": str, "encoder": str},
    "train-encoder": {"videos": str, "encoder": str},
    "train-decoder": {"store": list},
    "ablate": {"store": list, "sweep": dict},
}


def read_config(path: str | Path, command: str | None = None) -> dict[str, Any]:
    """Read an experiment's settings, to repeat it.

    Args:
        path: An `experiment.toml`, or the run that holds it.
        command: "run", "train-decoder", "ablate" or "train-encoder". By default it is the one that
            wrote the file. The settings of stage two serve each of the first three.

    Returns:
        Keyword arguments for that command's Python call, all but its folder for results.

    Example:
        >>> tbrnet.run(out="again", **tbrnet.read_config("out/run/experiment.toml"))
    """
    path = Path(path)
    if path.is_dir():
        path = (path / "run" if (path / "run").is_dir() else path) / EXPERIMENT
    content = read_toml(path)
    wrote = content.pop("command", command or "run")
    command = command or wrote
    if not isinstance(wrote, str) or not {wrote, command} <= TABLES.keys():
        raise OptionError(f"{path}: the command is one of {', '.join(TABLES)}.")
    if wrote != command and ("train-encoder" in (wrote, command) or "sweep" in content):
        raise OptionError(f"{path} holds the settings of {wrote}. Give it to that command.")
    arguments = {}
    for name, value in content.items():
        kind: Any = dict if name in TABLES[wrote] else KEYS[wrote].get(name)
        if kind is None:
            known = ", ".join([*KEYS[wrote], *TABLES[wrote]])
            raise OptionError(f"{path} has {name!r}, but {wrote} takes only {known}.")
        if not isinstance(value, kind):
            raise OptionError(f"{path}: {name} is {value!r}, where a {kind.__name__} belongs.")
        if name in TABLES[command]:
            arguments[name] = _settings(TABLES[command][name], value, f"{path}, [{name}]")
        elif name in KEYS[command]:
            arguments[name] = value
    return arguments


def _settings(group: type[Settings], table: dict[str, Any], where: str) -> Any:
    values = {name.replace("-", "_"): value for name, value in table.items()}
    known = [setting.name for setting in fields(group)]
    if unknown := sorted(values.keys() - known):
        raise OptionError(f"{where} has {unknown[0]!r}, but takes only {', '.join(known)}.")
    try:
        return group(**values)
    except OptionError as error:
        raise OptionError(f"{where}: {error}") from None
