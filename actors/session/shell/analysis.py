"""Lists the commands that a command line may run, including in wrappers and nested shells."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise, takewhile
from typing import Self

from corral.actors.session.shell import UNKNOWN_TEXT, UNKNOWN_WORDS, is_known
from corral.actors.session.shell.syntax import find_simple_commands
from corral.actors.session.shell.validation import UnresolvedError
from corral.actors.session.shell.wrappers import (
    ANY_OPTIONS,
    DIRECT_RUNNERS,
    GIT_OPTIONS,
    RUNNERS,
    WRAPPERS,
    OptionSyntax,
    split_options,
)

MAX_RESULT_CHARS = 2 << 20
_SHELLS = ("ash", "bash", "dash", "fish", "ksh", "mksh", "rbash", "sh", "zsh")
_SHELL_OPTIONS = OptionSyntax("oO", 0, ("--login", "--noprofile", "--norc", "--posix"))
_ASSIGNMENT = rf"(?s)(\w+)(?:{UNKNOWN_WORDS}[^=]*\])?\+?=(.*)"  # a subscript reads as a glob
_DESCRIPTOR_PATH = rf"(^|/)(stdin|fd/[^/]+|dev/[^/]*[{UNKNOWN_TEXT}{UNKNOWN_WORDS}][^/]*)$"
# Variables and git settings whose value is a command line, and those that can redefine any command.
_COMMAND_VARIABLE = r"(.*_)?(PAGER|EDITOR|COMMAND|ASKPASS)|VISUAL|GIT_SSH|GIT_EXTERNAL_DIFF"
_REDEFINING_VARIABLE = r"BASH_(ENV|ALIASES|CMDS|FUNC_).*|PS4|GIT_CONFIG_(KEY_\d+|PARAMETERS)"
_GIT_COMMAND_SETTING = r"(?is).*?(pager|editor|command|fsmonitor|helper|external)[^=]*=!?(.*)"
_GIT_REDEFINING_SETTING = r"(?i)(--config-env=)?(alias\.|include|help\.autocorrect)"


class Analysis:
    """An over-approximation: `commands` has a placeholder wherever it cannot be exact."""

    def __init__(self) -> None:
        # Both are ordered sets.
        self.commands: dict[str, None] = {}
        self.programs: dict[str, None] = {}
        self._char_count = 0

    @classmethod
    def from_command(cls, command: str, variables: Iterable[Sequence[str]] = ()) -> Self:
        analysis = cls()
        try:
            for name, value in variables:
                analysis._add_assignment(name, value)
            analysis.programs.clear()  # it describes only `command`
            analysis._add_script(command)
        except RecursionError, OverflowError:
            analysis._add_unknown()
        return analysis

    def _add_unknown(self) -> None:
        self.commands[UNKNOWN_WORDS] = self.programs[UNKNOWN_WORDS] = None

    def _add_variant(self, *words: str) -> None:
        variant = " ".join(words)
        self._char_count += len(variant) + 1
        if self._char_count > MAX_RESULT_CHARS:
            raise OverflowError
        self.commands[variant] = None

    def _add_script(self, script: str) -> None:
        try:
            for command in find_simple_commands(script):
                self._add_variant(command.source)
                self._add_command(command.words, command.stdin)
        except UnresolvedError:
            self._add_unknown()

    def _add_assignment(self, name: str, value: str) -> None:
        self.programs[f"{name}="] = None  # a variable such as PATH can select the program
        if re.fullmatch(_REDEFINING_VARIABLE, name):
            self._add_unknown()
        elif re.fullmatch(_COMMAND_VARIABLE, name):
            self._add_script(value)

    def _add_command(self, words: list[str], stdin: str = UNKNOWN_WORDS) -> None:
        if not words:
            return
        if assignment := re.fullmatch(_ASSIGNMENT, words[0]):
            self._add_assignment(assignment[1], assignment[2])
            return self._add_command(words[1:], stdin)
        self._add_variant(*words)
        self.programs[words[0]] = None
        name = words[0].rpartition("/")[2]
        if UNKNOWN_WORDS in words[0] or not is_known(name):
            return self._add_unknown()
        words = [name, *words[1:]]
        self._add_variant(*words)
        if name in WRAPPERS:
            self._add_wrapped_commands(words, stdin)
        elif name in _SHELLS:
            self._add_shell_script(words, stdin)
        else:
            syntax = GIT_OPTIONS if name == "git" else ANY_OPTIONS
            for options, operands in split_options(words, syntax):
                self._add_subcommand(name, options, operands)
            self._add_command_arguments(name, words[1:])

    def _add_wrapped_commands(self, words: list[str], stdin: str) -> None:
        name = words[0]
        if name == "command" and words[1:2] in (["-v"], ["-V"]):
            return
        if name == "sudo" and words[-1] in ("-i", "-s", "--login", "--shell"):
            self._add_script(stdin)
        if name == "env" and any(re.match(r"-[iv0]*S|--s", word) for word in words[1:]):
            arguments = " ".join(words[1:])  # `env -S` splits a string much as a shell does
            self._add_script("env " + re.sub(r"-[iv0]*S|--s[\w-]*=?|\\_", " ", arguments))
        for options, command in split_options(words, WRAPPERS[name]):
            if name == "xargs":
                self._add_command(_apply_xargs_input(options, command))
            elif name == "watch":
                self._add_script(" ".join(command))
            elif name == "flock" and command[:1] in (["-c"], ["--command"]):
                self._add_script(" ".join(command[1:]))
            elif name in ("env", "sudo"):
                assignments = list(takewhile(lambda word: "=" in word, command))
                for variable, _, value in (word.partition("=") for word in assignments):
                    self._add_assignment(variable, value)
                    if not is_known(variable) or UNKNOWN_WORDS in value:
                        self._add_unknown()  # unlike a shell's assignments, these are split
                self._add_command(command[len(assignments) :], stdin)
            else:
                self._add_command(command, stdin)

    def _add_shell_script(self, words: list[str], stdin: str) -> None:
        words = [re.sub(r"^\+(?=\w)", "-", word) for word in words]
        splits = list(split_options(words, _SHELL_OPTIONS)) or [(words[1:], [])]
        for options, operands in splits:
            flags = "".join(option for option in options if re.fullmatch(r"-\w+", option))
            if not is_known("".join(options)):
                self._add_unknown()
            elif "c" in flags:
                self._add_script(operands[0] if operands else "")
            elif operands and "s" not in flags:
                self._add_script_file(operands[0])
            elif options not in (["--version"], ["--help"]):
                self._add_script(stdin)

    def _add_script_file(self, path: str) -> None:
        """A script file is an ordinary program, unless `path` may be stdin or a descriptor."""
        is_unknown = not is_known(path[:1]) and not is_known(path.rpartition("/")[2])
        if is_unknown or path[:1] == UNKNOWN_WORDS or re.search(_DESCRIPTOR_PATH, path):
            self._add_unknown()

    def _add_subcommand(self, name: str, options: list[str], operands: list[str]) -> None:
        """`git -C dir push` is also `git push`."""
        self._add_variant(name, *operands)
        if name in DIRECT_RUNNERS:
            self._add_runner_commands([name, *operands])
        elif operands and operands[0] in RUNNERS.get(name, ()):
            self._add_runner_commands(operands)
        if name != "git":
            return
        for option in options:
            if re.match("-c$|--config-env|--exec-path", option):
                self.programs[option] = None  # many settings name a program
            if setting := re.fullmatch(_GIT_COMMAND_SETTING, option):
                self._add_script(setting[2])
        settings = [word for option, word in pairwise(options) if option == "-c"]
        definitions = [*options, *(operands[:-1] if operands[:1] == ["config"] else ())]
        if not all(is_known(setting.partition("=")[0]) for setting in settings) or any(
            re.match(_GIT_REDEFINING_SETTING, word) for word in definitions
        ):
            self._add_unknown()
        match operands:
            case ["bisect", "run", *_] | ["submodule", "foreach", *_]:
                for _, command in split_options(operands[1:], OptionSyntax()):
                    self._add_script(" ".join(command))
            case ["rebase" | "difftool", *arguments]:
                self._add_option_scripts(r"-[a-z]*?x|--ex[a-z]*=?", arguments)
            case ["archive" | "clone" | "fetch" | "ls-remote" | "pull" | "push", *arguments]:
                self._add_option_scripts(r"--(upload-pack|receive-pack|exec)=?", arguments)

    def _add_runner_commands(self, words: list[str]) -> None:
        """The command follows the options of `words[0]`, or `--`."""
        programs = self.programs.copy()  # the pattern `uv run *` allows any program
        for _, command in split_options(words, ANY_OPTIONS):
            self._add_command(command)
        if "--" in words:
            self._add_command(words[words.index("--") + 1 :])
        self.programs = programs

    def _add_command_arguments(self, name: str, arguments: list[str]) -> None:
        """Builtins and programs that take a command in some other form."""
        match name:
            case "eval":
                self._add_script(" ".join(arguments).removeprefix("-- "))
            case "trap":
                self._add_script(next((word for word in arguments if word != "--"), ""))
            case "." | "source":
                self._add_script_file(next((word for word in arguments if word != "--"), ""))
            case "direnv" if arguments[:1] == ["exec"]:
                self._add_command(arguments[2:])
            case "su" | "script" | "sg":
                self._add_option_scripts(r"-[a-z]*?c|--command=?", arguments)
            case "declare" | "export" | "local" | "readonly" | "typeset":
                for assignment in filter(
                    None, (re.fullmatch(_ASSIGNMENT, argument) for argument in arguments)
                ):
                    self._add_assignment(assignment[1], assignment[2])
            case "alias" | "coproc" | "enable" | "function" | "parallel" if arguments:
                self._add_unknown()
            case "hash" | "mapfile" | "readarray":
                if any(re.match(r"-\w*[pC]", argument) for argument in arguments):
                    self._add_unknown()
            case "find" if UNKNOWN_WORDS in arguments:
                self._add_unknown()
            case "find":
                for index, argument in enumerate(arguments):
                    if argument in ("-exec", "-execdir", "-ok", "-okdir"):
                        command = takewhile(lambda word: word != ";", arguments[index + 1 :])
                        self._add_command([word.replace("{}", UNKNOWN_TEXT) for word in command])

    def _add_option_scripts(self, option_pattern: str, arguments: list[str]) -> None:
        for argument, next_argument in pairwise([*arguments, ""]):
            if option := re.match(option_pattern, argument):
                self._add_script(argument[option.end() :] or next_argument)


def _apply_xargs_input(options: list[str], command: list[str]) -> list[str]:
    """Input replaces the string that `-I` names, or else is appended to `command`."""
    for option, next_argument in pairwise([*options, ""]):
        if match := re.fullmatch(r"(?s)(-[0oprtx]*[Ii]|--r[a-z]*=?)(.*)", option):
            marker = match[2] or (next_argument if option.endswith("I") else "{}")
            if not is_known(marker):
                return [UNKNOWN_WORDS]
            command = [word.replace(marker, UNKNOWN_TEXT) for word in command]
    return [*command, UNKNOWN_WORDS] if command else []
