"""Evaluates a permission request against the rules and the `--permissions` policy."""

import posixpath
import re
import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, Literal

from msgspec.structs import replace

from corral.actors.session.messages import ParsedCommand, PermissionFacts
from corral.actors.session.shell import (
    LITERAL_WORDS,
    UNKNOWN_TEXT,
    UNKNOWN_WORDS,
    get_known_prefix,
    is_known,
)
from corral.actors.session.state import Tool
from corral.protocol.api.requests import Permissions
from corral.protocol.config.file import Rule
lazy from corral.actors.session.protected_paths import has_protected_name

Decision = Literal["allow", "ask", "deny"]

READ_KINDS = ("read", "search", "think")
EDIT_KINDS = ("edit", "delete", "move")
SANDBOX_KIND = "sandbox"
MAX_TITLE_CHARS = 2000
MAX_COMMAND_CHARS = 1 << 17  # Linux's limit for the argument of `sh -c`
_SHELL_PREFIX = r"(?:(?:/usr|/usr/local)?/bin/)?(?:ba|z|da)?sh -l?c "
# Agents set these for every terminal, and they select no program.
_INERT_VARIABLE = r"(CLAUDECODE|CI|NO_COLOR|FORCE_COLOR|TERM)=[\w-]*|(GIT_)?PAGER=(cat)?"


def decide_permission(
    policy: Permissions, tool: Tool, facts: PermissionFacts, otherwise: Decision = "ask"
) -> Decision:
    """Apply the strictest matching rule, or else `policy`. No rule relaxes the `deny` policy."""
    if tool.leaves_sandbox or tool.forced:
        otherwise = "ask"
    decisions = {_evaluate_rule(rule, policy, tool, facts) for rule in facts.rules}
    if "deny" in decisions or (policy == "deny" and ("ask" in decisions or otherwise != "allow")):
        return "deny"
    if "ask" in decisions:
        return "ask"
    if "allow" in decisions or _is_pipeline_covered(tool, facts):
        return "allow"
    if policy == "allow":
        return "deny" if tool.leaves_sandbox else "allow"
    return "allow" if policy == "edits" and _is_ordinary_file_access(tool, facts) else otherwise


def is_inside(path: str, directory: str) -> bool:
    return PurePosixPath(path).is_relative_to(directory)


def is_agent_path(path: str, facts: PermissionFacts) -> bool:
    """Whether `path` is inside the agent's directory, or one of `--add-dir`."""
    return any(is_inside(path, directory) for directory in (facts.cwd, *facts.added_directories))


def extract_command(tool_input: Any) -> str | None:
    """The command line in a tool's input, without the `bash -lc` that some agents put around it."""
    command = tool_input.get("command") if isinstance(tool_input, dict) else None
    if isinstance(command, list) and all(isinstance(word, str) for word in command):
        command = shlex.join(command)
    if not isinstance(command, str):
        return None
    is_wrapped = len(command) < 1 << 16 and re.fullmatch(_SHELL_PREFIX + LITERAL_WORDS, command)
    # shlex would keep the backslash of "\$" and "\`", which a shell removes.
    words = shlex.split(command) if is_wrapped and not re.search(r"\\[$`]", command) else []
    return words[2] if len(words) == 3 else command


def get_command_line(tool: Tool) -> str | None:
    """What `command` patterns are matched against. It is empty if it is missing or truncated."""
    if tool.command:
        return tool.command.strip(" \t\n") if len(tool.command) <= MAX_COMMAND_CHARS else ""
    if tool.kind == "execute":
        return tool.title.strip() if tool.title and len(tool.title) < MAX_TITLE_CHARS else ""
    return None


def is_same_action(tool: Tool, shown_tool: Tool) -> bool:
    """Whether a grant for `shown_tool` still applies after the agent has updated it to `tool`."""
    is_same_command = (tool.kind, tool.command) == (shown_tool.kind, shown_tool.command)
    return is_same_command and set(tool.paths) <= set(shown_tool.paths)


def has_significant_variables(tool: Tool) -> bool:
    return not all(re.fullmatch(_INERT_VARIABLE, "=".join(pair)) for pair in tool.variables)


def _is_ordinary_file_access(tool: Tool, facts: PermissionFacts) -> bool:
    if tool.leaves_sandbox or tool.forced or facts.protected_paths:
        return False
    if not all(is_agent_path(path, facts) for path in facts.paths):
        return False
    return tool.kind in READ_KINDS or (tool.kind in EDIT_KINDS and bool(facts.paths))


def _evaluate_rule(
    rule: Rule, policy: Permissions, tool: Tool, facts: PermissionFacts
) -> Decision | None:
    if rule.answer == "allow":
        return "allow" if _is_request_covered(rule, tool, facts) else None
    if rule.tool and not _has_match(rule.tool, _get_tool_names(tool)):
        return None
    if rule.path and not _has_match(rule.path, _get_path_variants(tool, facts)):
        return None
    if not rule.command:
        return rule.answer
    if (command_line := get_command_line(tool)) is None:
        return None
    commands = facts.parsed_command.commands if facts.parsed_command else (UNKNOWN_WORDS,)
    if _has_match(rule.command, (command_line, *commands)):
        return rule.answer
    if any(_can_match(rule.command, command) for command in commands):
        # The `allow` policy implies an unattended run, so a `deny` rule denies without asking.
        return rule.answer if policy == "allow" else "ask"
    return None


def _can_match(pattern: str, command: str) -> bool:
    """Whether `pattern` could match `command` once its unknown parts are expanded."""
    if directory := re.match(rf"[^ {UNKNOWN_WORDS}]*{UNKNOWN_TEXT}[^ {UNKNOWN_WORDS}]*/", command):
        # Whatever its directory is, "$HOME/bin/cargo" is not `git`.
        command, pattern = command[directory.end() :], re.sub(r"^\S*/", "", pattern)
        return fnmatchcase(command, pattern) or _can_match(pattern, command)
    prefix = get_known_prefix(command)
    if prefix == command:
        return False
    partial_patterns = (pattern[:length] for length in range(len(pattern) + 1))
    return fnmatchcase(prefix.rstrip(), pattern) or any(
        fnmatchcase(prefix, partial) for partial in partial_patterns
    )


def _is_request_covered(rule: Rule, tool: Tool, facts: PermissionFacts) -> bool:
    """Whether an `allow` rule covers the whole request."""
    if tool.leaves_sandbox:
        if rule.tool != SANDBOX_KIND:
            return False
    elif tool.forced or (rule.tool and not _has_match(rule.tool, _get_tool_names(tool))):
        return False
    if rule.command and not _is_command_covered(rule.command, tool, facts):
        return False
    if not rule.path:
        return not facts.protected_paths
    if tool.kind == "execute" and not (rule.tool or rule.command):
        return False  # a command can do more than use the paths that it names
    return bool(facts.paths) and all(
        _is_path_covered(rule.path, path, facts) for path in facts.paths
    )


def _is_pipeline_covered(tool: Tool, facts: PermissionFacts) -> bool:
    """Whether `allow` rules cover the first command, and each later one that is not a filter."""
    stages = facts.parsed_command.stages if facts.parsed_command else ()
    rules = [rule for rule in facts.rules if rule.answer == "allow" and rule.command]
    for index, stage in enumerate(stages):
        stage_tool = replace(tool, command=stage.command)
        stage_facts = replace(facts, parsed_command=ParsedCommand((), stage.programs))
        is_allowed = any(_is_request_covered(rule, stage_tool, stage_facts) for rule in rules)
        if not (is_allowed or (index > 0 and stage.is_filter)):
            return False
    return bool(stages)


def _is_path_covered(pattern: str, path: str, facts: PermissionFacts) -> bool:
    is_absolute = pattern.startswith("/")
    candidate = path if is_absolute else _get_relative_path(path, facts.cwd)
    if path in facts.protected_paths and not (candidate == pattern or has_protected_name(pattern)):
        return False
    return (is_absolute or is_inside(path, facts.cwd)) and fnmatchcase(candidate, pattern)


def _is_command_covered(pattern: str, tool: Tool, facts: PermissionFacts) -> bool:
    command_line = get_command_line(tool)
    if has_significant_variables(tool) or not is_agent_path(facts.command_cwd or facts.cwd, facts):
        return False
    if not command_line or command_line == pattern:
        return bool(command_line)
    if not (fnmatchcase(command_line, pattern) and re.fullmatch(LITERAL_WORDS, command_line)):
        return False
    programs = facts.parsed_command.programs if facts.parsed_command else ()
    return pattern == "*" or (
        bool(programs) and all(_is_program_named(pattern, program) for program in programs)
    )


def _is_program_named(pattern: str, program: str) -> bool:
    """Whether a word of `pattern` names `program`: `ls*` names neither `ls/x` nor `ls=`."""
    return is_known(program) and any(
        word == program
        or (program.endswith("=") and word.startswith(program))
        or (
            word != "*"
            and fnmatchcase(program, word)
            and ".." not in program.split("/")
            and all(separator in word for separator in "/=" if separator in program)
        )
        for word in re.findall(r"""[^\s'"]+""", pattern)
    )


def _get_tool_names(tool: Tool) -> tuple[str, ...]:
    names = (tool.kind or "other", tool.name or "")
    return (*names, SANDBOX_KIND) if tool.leaves_sandbox else names


def _get_path_variants(tool: Tool, facts: PermissionFacts) -> list[str]:
    paths = [*facts.paths, *(posixpath.join(facts.cwd, path) for path in tool.paths)]
    paths += [facts.command_cwd] if facts.command_cwd else []
    paths += [_get_relative_path(path, facts.cwd) for path in paths]
    # `secrets/*` matches a command that runs in `secrets`.
    directories = [facts.command_cwd, paths[-1]] if facts.command_cwd else []
    paths += [
        _get_relative_path(path, directory)
        for directory in facts.added_directories
        for path in facts.paths
        if is_inside(path, directory)
    ]
    return [*paths, *(f"{directory}/" for directory in directories)]


def _has_match(pattern: str, texts: Iterable[str]) -> bool:
    return any(fnmatchcase(text, pattern) for text in texts)


def _get_relative_path(path: str, directory: str) -> str:
    return posixpath.relpath(path, directory)  # both are absolute, so this does not call getcwd
