"""Each command's help has a valid example."""

import pytest

from tests.support.commands import COMMANDS, check_syntax, list_invocations


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_that_parses(name):
    examples = list_invocations(COMMANDS[name].help.partition("\b")[2])
    assert any(words[: len(name.split())] == name.split() for words in examples)
    for words in examples:
        check_syntax(words)
