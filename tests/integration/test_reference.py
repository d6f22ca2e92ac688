"""The reference lists exactly the commands and options that the CLI has."""

import re

import click
import pytest

from corral.protocol.api.errors import ErrorCode
from tests.integration.test_docs import CHECKOUT, PAGES, extract_code_blocks
from tests.support.commands import COMMANDS, check_syntax, list_invocations

REFERENCE = (CHECKOUT / "docs/reference.md").read_text()
LEAF_COMMANDS = {
    name: command for name, command in COMMANDS.items() if not isinstance(command, click.Group)
}
COMMANDS_BY_CATEGORY = {
    "all": list(LEAF_COMMANDS),
    "work": ["run", "exec", "create", "send"],
    "controls": ["interrupt", "stop", "archive"],
    "workspace tasks": [
        f"workspace {name}" for name in ("create", "archive", "restore", "push", "rm")
    ],
}


def parse_table_rows(heading):
    section = REFERENCE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [line[2:].split(" | ") for line in section.splitlines() if line.startswith("| `")]


def extract_flags(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


def parse_documented_options():
    """Return each command's options, from its synopsis and from the table of options."""
    options_by_command = {}
    for synopses, *_ in parse_table_rows("Commands"):
        for synopsis in re.findall(r"`([^`]*)`", synopses):
            name = re.match(r"[a-z]+( [a-z]+(?= |$))?", synopsis)[0]
            options_by_command[name] = extract_flags(synopsis)
    for options, categories, *_ in parse_table_rows("Options"):
        for category in categories.split(", "):
            for name in COMMANDS_BY_CATEGORY.get(category, [category.strip("`")]):
                options_by_command.setdefault(name, set()).update(extract_flags(options))
    return options_by_command


def test_reference_has_synopsis_of_every_command():
    synopses = " ".join(row[0] for row in parse_table_rows("Commands"))
    assert [name for name in LEAF_COMMANDS if not re.search(f"`{name}[ `]", synopses)] == []
    assert parse_documented_options().keys() == LEAF_COMMANDS.keys()


@pytest.mark.parametrize("name", LEAF_COMMANDS)
def test_documented_options_match_command_options(name):
    documented_flags = parse_documented_options()[name]
    options = [option for option in LEAF_COMMANDS[name].params if isinstance(option, click.Option)]
    assert [
        option.opts
        for option in options
        if not (option.hidden or documented_flags & {*option.opts})
    ] == []
    assert documented_flags <= {
        flag for option in options for flag in (*option.opts, *option.secondary_opts)
    }


def test_reference_lists_every_error_code():
    assert {*ErrorCode} - set(re.findall(r"`(\w+)`", REFERENCE)) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse(page):
    for block in extract_code_blocks(page, "sh"):
        for arguments in list_invocations(block):
            check_syntax(arguments)
