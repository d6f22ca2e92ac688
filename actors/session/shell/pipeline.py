"""Splits a pipeline of literal commands, and recognizes the filters that only transform stdin."""

import getopt
import re
from typing import NamedTuple

from corral.actors.session.shell import LITERAL_WORDS, is_known
from corral.actors.session.shell.syntax import find_simple_commands
from corral.actors.session.shell.validation import UnresolvedError

MAX_STAGES = 32
# The first group takes the `2` of a redirection of stderr, and the second its remainder.
_STAGE = re.compile(rf"({LITERAL_WORDS})((?<= 2)>(?:&1|/dev/null))?[ \t]*(\||\Z)")


class FilterSyntax(NamedTuple):
    """Only options that name no file and no program. A further operand would be a file."""

    short_options: str  # in the notation of getopt
    long_options: tuple[str, ...] = ()
    max_operands: int = 0


_FILTERS = {
    "cat": FilterSyntax("n"),
    "cut": FilterSyntax("b:c:d:f:s"),
    "grep": FilterSyntax("A:B:C:EFGPace:im:noqsvwx", ("color=?", "line-buffered"), 1),
    "head": FilterSyntax("c:n:", ("bytes=", "lines=")),
    "sort": FilterSyntax("Vbfghk:nrst:u"),
    "tail": FilterSyntax("c:n:", ("bytes=", "lines=")),
    "tr": FilterSyntax("cds", (), 2),
    "uniq": FilterSyntax("cdiu"),
    "wc": FilterSyntax("Lclmw"),
}


def split_pipeline(command_line: str) -> list[str]:
    """Return the commands without `|`, `2>&1` and `2>/dev/null`. No or other operators give []."""
    commands: list[str] = []
    offset = 0
    while len(commands) < MAX_STAGES and (match := _STAGE.match(command_line, offset)):
        command = (match[1][:-1] if match[2] else match[1]).strip(" \t")
        if not (command and re.fullmatch(LITERAL_WORDS, command)):
            break
        commands.append(command)
        if not match[3]:
            return commands if len(commands) > 1 or match[2] else []
        offset = match.end()
    return []


def is_filter(command: str) -> bool:
    """Whether `command` reads only stdin, writes only stdout and runs no other program."""
    try:
        ((source, (program, *arguments), _),) = find_simple_commands(command)
        syntax = _FILTERS[program]
        if arguments and re.fullmatch(r"-[0-9]+", arguments[0]):  # as in `tail -5`
            del arguments[0]
        options, operands = getopt.getopt(arguments, syntax.short_options, syntax.long_options)
    except UnresolvedError, ValueError, KeyError, getopt.GetoptError:
        return False
    has_pattern_option = any(option == "-e" for option, _ in options)  # it replaces grep's operand
    max_operands = 0 if has_pattern_option else syntax.max_operands
    return source == command and len(operands) <= max_operands and all(map(is_known, arguments))
