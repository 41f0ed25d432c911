"""Read the words of a `tpufit train` command that will run elsewhere, with its own parser."""

from collections.abc import Sequence
from typing import Any

import typer

from tpufit.errors import TpufitError


def parse_train_words(
    context: typer.Context, words: Sequence[str]
) -> tuple[str, dict[str, str | None]]:
    """The target, and the value (None for a switch) of each option that was given."""
    command = _command(context, "train")
    try:
        parsed = command.make_context("train", ["--out=", *words], help_option_names=[])
    except Exception as error:  # Typer has moved its error classes between versions.
        if not hasattr(error, "format_message"):
            raise
        fix = "Write a job as the words that would follow `tpufit train`."
        raise TpufitError("bad-argument", error.format_message().rstrip(".") + ".", fix) from error
    options: dict[str, str | None] = {}
    for parameter in command.params:
        value = parsed.params.get(parameter.name)
        is_given = parsed.get_parameter_source(parameter.name).name == "COMMANDLINE"
        if is_given and parameter.opts[0].startswith("--") and value != "":
            flags = parameter.secondary_opts if value is False else parameter.opts
            options[flags[0]] = None if isinstance(value, bool) else str(value)
    return parsed.params["target"], options


def flags_of(context: typer.Context, command_name: str) -> list[str]:
    parameters = _command(context, command_name).params
    return [flag for one in parameters for flag in (*one.opts, *one.secondary_opts)]


def _command(context: typer.Context, name: str) -> Any:
    group: Any = context.find_root().command
    return group.commands[name]
