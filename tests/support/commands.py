"""Introspection of the CLI's commands, for checking help and docs."""

import re
import shlex

import click

from corral.cli.app import root_group


def _walk_commands(name, command):
    yield name, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for subcommand in command.list_commands(context):
            yield from _walk_commands(
                f"{name} {subcommand}".strip(), command.get_command(context, subcommand)
            )


COMMANDS = dict(_walk_commands("", root_group))  # such as "workspace diff"


def list_invocations(script):
    """Return the arguments of each `corral` command in the shell code `script`."""
    invocations = []
    for line in script.replace("\\\n", " ").splitlines():
        if start := re.search(r"(?:^|\| |&& |-- |\$\(|\$ ) *corral (?=[a-z-])", line.strip()):
            arguments = line.strip()[start.end() :]
            arguments = arguments.partition(")")[0] if start[0].startswith("$(") else arguments
            invocations.append(
                shlex.split(re.split(r" (?:[|<>&]|&&)(?: |$)", arguments)[0], comments=True)
            )
    return invocations


def check_syntax(arguments):
    """Raise click's error for an unknown command or option, or an invalid choice."""
    name = ""
    while isinstance(COMMANDS[name], click.Group):
        name, arguments = f"{name} {arguments[0]}".strip(), arguments[1:]
    context = click.Context(command := COMMANDS[name])
    values, extra_arguments, _ = command.make_parser(context).parse_args(list(arguments))
    assert not extra_arguments, extra_arguments
    for parameter in command.params:
        value = values.get(parameter.name)
        if isinstance(value, str) and isinstance(parameter.type, click.Choice):
            parameter.type.convert(value, parameter, context)
        assert not parameter.required or isinstance(value, str | tuple), (name, parameter.name)
