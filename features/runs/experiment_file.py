"""Writing `experiment.toml`: all the settings of the call that made a run."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import numpy as np
import tomli_w

from tbrnet import __version__
from tbrnet.features.dataset.video import clean_text
from tbrnet.features.runtime.files import MARK
from tbrnet.features.runtime.options import Settings

EXPERIMENT = "experiment.toml"
#: These say where or how often work is done, and not what comes of it.
LEFT_OUT = ("device", "workers", "scheduler", "refit", "keep_fit", "cache", "cache_limit")


def experiment_text(
    command: str, arguments: Mapping[str, Any], groups: Mapping[str, Settings | None]
) -> str:
    """`arguments` and `groups` are a Python call's, by name. Paths are written whole."""
    content = {"command": command}
    content |= {name: _plain(value) for name, value in arguments.items() if value is not None}
    tables = {name: _table(group) for name, group in groups.items() if group is not None}
    heading = (
        f"# {MARK} {__version__}. To repeat it: tbrnet {command} --config THIS_FILE NEW_FOLDER"
    )
    return f"{heading}\n{tomli_w.dumps(content | tables)}"


def _table(group: Settings) -> dict[str, Any]:
    table = {}
    for setting in fields(group):
        value = getattr(group, setting.name)
        if value is not None and setting.name not in LEFT_OUT:
            is_path = Path in get_args(setting.type) and Path(value).exists()
            table[setting.name] = _plain(Path(value) if is_path else value)
    return table


def _plain(value: Any) -> Any:
    match value:
        case Path():
            return clean_text(str(value.absolute()))
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict():
            return {name: _plain(item) for name, item in value.items()}
        case np.generic():
            return value.item()
    return value
