"""Turning groups of settings into the options of a command, and its help into sections."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import Field, fields, replace
from typing import Any, get_args

import click
from click.core import ParameterSource

from tbrnet.features.runtime.options import Option, Settings, flag

MAIN = "Main options"

type Callback = Callable[..., None]


class SectionOption(click.Option):
    """An option that is listed under a heading."""

    def __init__(self, *arguments: Any, section: str, **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.section = section


class SectionedCommand(click.Command):
    """Lists the options named in `first`, and those of no section, before the sections."""

    def __init__(self, *arguments: Any, first: Sequence[str] = (), **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.first = first

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {MAIN: []}
        for parameter in self.get_params(ctx):
            section = MAIN
            if isinstance(parameter, SectionOption) and parameter.name not in self.first:
                section = parameter.section
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(section, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


class Several(click.ParamType):  # type: ignore[type-arg]
    """Values with commas between them."""

    name = "a,b"

    def __init__(self, kind: Any) -> None:
        self.kind = click.types.convert_type(kind)

    def convert(self, value: Any, param: Any, ctx: Any) -> list[Any]:
        return [self.kind.convert(word.strip(), param, ctx) for word in value.split(",")]


def options(
    *groups: type[Settings],
    names: Mapping[str, str] = {},
    skip: Collection[str] = (),
    sweep: bool = False,
) -> Callable[[Callback], Callback]:
    """Give a command an option for each field of `groups`; with `sweep`, a list each.

    `names` has the options that are not named as their fields. A field of two groups is one option.
    """
    by_name = {f.name: (f, group) for group in groups for f in fields(group) if f.name not in skip}

    def decorate(command: Callback) -> Callback:
        for setting, group in reversed(by_name.values()):
            name = names.get(setting.name, setting.name)
            command = _option(setting, name, group.title, sweep)(command)
        return command

    return decorate


def _option(
    setting: Field[Any], name: str, section: str, sweep: bool
) -> Callable[[Callback], Callback]:
    rule: Option = setting.metadata["option"]
    kind: Any = (get_args(setting.type) or (setting.type,))[0]
    if rule.choices:
        kind = click.Choice(rule.choices)
    spelled = flag(name)
    details: dict[str, Any]
    if sweep:
        details = {"type": Several(kind), "multiple": True}
    elif kind is bool:
        if setting.default is not False:
            spelled += f"/--no-{spelled.removeprefix('--')}"
        details = {"is_flag": True, "default": setting.default}
    else:
        details = {"type": kind, "default": setting.default, "metavar": rule.metavar}
        details["show_default"] = True
    return click.option(
        spelled, name, cls=SectionOption, section=section, help=rule.help, **details
    )


def take[S: Settings](group: type[S], base: S | None = None, names: Mapping[str, str] = {}) -> S:
    """Build `group` from the running command's options. Those that were not typed are `base`'s."""
    context = click.get_current_context()
    typed = {}
    for setting in fields(group):
        name = names.get(setting.name, setting.name)
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            typed[setting.name] = context.params[name]
    return replace(base or group(), **typed)
