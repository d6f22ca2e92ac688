"""Adds a hint to click's usage errors. Imported only when one occurs."""

from difflib import get_close_matches

import click

from corral.protocol.api.errors import CorralError, ErrorCode

_SYNONYMS = {"ps": "ls", "list": "ls", "kill": "stop", "rm": "archive", "status": "daemon status"}


def convert_usage_error(error: click.UsageError, arguments: list[str], json: bool) -> CorralError:
    command = error.ctx.command_path if error.ctx else "corral"
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        message = "Missing command." if json else f"Missing command.\n\n{error.format_message()}\n"
    else:
        message = error.format_message() + _get_hint(error, command, arguments)
    return CorralError(ErrorCode.INVALID_REQUEST, f"{message}\nSee `{command} --help`.")


def _get_hint(error: click.UsageError, command: str, arguments: list[str]) -> str:
    message, takes_prompt = error.format_message(), command in ("corral run", "corral send")
    if isinstance(error, click.NoSuchOption) and takes_prompt:
        return " A prompt that starts with `-` goes after `--`."
    if isinstance(error, click.NoSuchOption) and command == "corral exec":
        return " Put `--` before a command that has options of its own."
    if message.startswith("Got unexpected extra") and takes_prompt:
        return ". Put the prompt in quotes."
    if message.startswith("No such command") and error.ctx and "Did you mean" not in message:
        group, positionals = error.ctx.command, [item for item in arguments if item[:1] != "-"]
        assert isinstance(group, click.Group)
        name = "".join(positionals[command.count(" ") + (positionals[:1] == ["help"]) :][:1])
        suggestions = get_close_matches(name, group.list_commands(error.ctx), 1)
        if command == "corral" and name in _SYNONYMS:
            suggestions = [_SYNONYMS[name]]
        return "".join(f" Did you mean `{command} {suggestion}`?" for suggestion in suggestions)
    return ""
