"""Resolves the paths and parses the command line of a permission request. These calls block."""

import logging
import os
import subprocess
import sys

import msgspec
from msgspec.structs import replace

from corral.actors.session.messages import ParsedCommand, PermissionFacts, ResolvePermissionFacts
from corral.protocol.storage.home import Home
lazy from corral.actors.session.io.protected_files import find_protected_paths

PARSE_TIMEOUT_S = 5
_PARSER_ARGV = (sys.executable, "-P", "-m", "corral.actors.session.shell")
logger = logging.getLogger("corral")


def is_parsing_required(request: ResolvePermissionFacts, facts: PermissionFacts) -> bool:
    return bool(request.command) and any(rule.command for rule in facts.rules)


def resolve_facts(
    request: ResolvePermissionFacts, facts: PermissionFacts, home: Home
) -> PermissionFacts:
    requested_paths = [_join_path(request.cwd, path) for path in request.paths]
    resolved_paths = tuple(map(_resolve_path, requested_paths))
    added_directories = tuple(sorted(set(map(_resolve_path, request.added_directories)) - {"/"}))
    cwd = _resolve_path(request.cwd)
    facts = replace(facts, cwd=cwd, paths=resolved_paths, added_directories=added_directories)
    if request.command_cwd:
        command_cwd = _resolve_path(_join_path(request.cwd, request.command_cwd))
        facts = replace(facts, command_cwd=command_cwd)
    if request.command and is_parsing_required(request, facts):
        facts = replace(facts, parsed_command=parse_command(request.command, request.variables))
    if request.paths and request.writer_pid is not None:
        paths = dict(zip(requested_paths, resolved_paths, strict=True))
        protected_paths = find_protected_paths(paths, facts.cwd, home, request.writer_pid)
        facts = replace(facts, protected_paths=protected_paths)
    return facts


def parse_command(command: str, variables: tuple[tuple[str, str], ...]) -> ParsedCommand | None:
    """Return None if parsing fails: `command` may then run anything.

    The parser is native code, and its error recovery takes minutes on some inputs. A child process
    can be killed, cannot crash the session host, and adds nothing to the daemon's memory.
    """
    request = msgspec.json.encode((command, variables))
    try:
        output = subprocess.check_output(_PARSER_ARGV, input=request, timeout=PARSE_TIMEOUT_S)
        return msgspec.json.decode(output, type=ParsedCommand)
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
        logger.warning("Cannot parse a command of %d characters: %s", len(command), error)
        return None


def _join_path(cwd: str, path: str) -> str:
    """Only the agent knows what `~` expands to, so such a path is mapped outside `cwd`."""
    return f"/{path}" if path.startswith("~") else os.path.join(cwd, path)


def _resolve_path(path: str) -> str:
    """Return "/", which is in no workspace, if `path` cannot be resolved or is not valid UTF-8."""
    try:
        return os.path.realpath(path).encode().decode()
    except OSError, ValueError, RecursionError:
        return "/"
