"""The syntax of programs that run another command."""

from collections.abc import Iterator
from typing import NamedTuple

from corral.actors.session.shell import UNKNOWN_WORDS, is_known


class OptionSyntax(NamedTuple):
    # Short options that take a value. None means that any may, as a long option always may.
    value_options: str | None = ""
    operand_count: int = 0  # between the options and the command
    long_flags: tuple[str, ...] = ()  # long options that are known to take no value


# The grammar takes these reserved words for programs when they follow `time`.
_RESERVED_WORDS = ("!", "{", "if", "then", "elif", "else", "while", "until", "do")
WRAPPERS = {
    **dict.fromkeys(_RESERVED_WORDS, OptionSyntax()),
    **dict.fromkeys(("builtin", "busybox", "command", "noglob", "nohup", "setsid"), OptionSyntax()),
    **dict.fromkeys(("fakeroot", "ltrace", "nsenter", "strace", "unshare"), OptionSyntax(None)),
    **dict.fromkeys(("pkexec", "runuser", "systemd-run", "xvfb-run"), OptionSyntax(None)),
    **dict.fromkeys(("chronic", "eatmydata", "unbuffer"), OptionSyntax()),
    **dict.fromkeys(("proxychains", "proxychains4", "torsocks"), OptionSyntax("afPpu")),
    "chroot": OptionSyntax("", 1),
    "chrt": OptionSyntax("DPT", 1),
    "doas": OptionSyntax("aCu"),
    "env": OptionSyntax("aCPSu"),
    "exec": OptionSyntax("a"),
    "flock": OptionSyntax("Ew", 1),
    "ionice": OptionSyntax("cnpPu"),
    "nice": OptionSyntax("n"),
    "ssh-agent": OptionSyntax("aEOPt"),
    "sshpass": OptionSyntax("dfPp"),
    "stdbuf": OptionSyntax("eio"),
    "sudo": OptionSyntax("aCcDghpRrTtUu"),
    "taskset": OptionSyntax("", 1),
    "time": OptionSyntax("fo"),
    "timeout": OptionSyntax("ks", 1, ("--foreground", "--preserve-status", "--verbose")),
    "watch": OptionSyntax("nq"),
    "xargs": OptionSyntax("adEILnPs", 0, ("--null", "--no-run-if-empty", "--verbose")),
}
# The subcommands with which each package or environment manager runs a program.
RUNNERS = {
    **dict.fromkeys(("conda", "hatch", "pdm", "pipenv", "pixi", "poetry", "uv"), ("run",)),
    **dict.fromkeys(("devbox", "doppler", "dotenvx", "mamba", "micromamba", "op"), ("run",)),
    **dict.fromkeys(("asdf", "aws-vault", "bundle", "pyenv", "rbenv"), ("exec",)),
    **dict.fromkeys(("mise", "npm"), ("exec", "x")),
    **dict.fromkeys(("pnpm", "yarn"), ("exec", "dlx")),
    "nix": ("develop", "shell"),
}
DIRECT_RUNNERS = ("bunx", "dotenv", "npx", "uvx")  # these need no subcommand
ANY_OPTIONS = OptionSyntax(None)
GIT_OPTIONS = OptionSyntax("Cc", 0, ("--no-pager", "--paginate", "--bare", "--no-optional-locks"))


def split_options(words: list[str], syntax: OptionSyntax) -> Iterator[tuple[list[str], list[str]]]:
    """Each way to split the arguments in `words` into options with operands, and what follows."""
    option_indexes, value_indexes = {1}, set[int]()
    for index, word in enumerate(words):
        is_option = index in option_indexes and word[:1] == "-"
        is_skipped = is_option or index in value_indexes
        if is_skipped and UNKNOWN_WORDS in word:
            yield words[1:index], [UNKNOWN_WORDS]
            return
        if is_option and word != "--":
            for value_count in _get_value_counts(word, syntax):
                value_indexes.add(index + value_count)
                option_indexes.add(index + value_count + 1)
        elif index in option_indexes:
            start = index + is_option
            end = start + syntax.operand_count
            # An operand that begins with an expansion may be an option instead.
            is_shifted = any(
                UNKNOWN_WORDS in operand or not is_known(operand[:1])
                for operand in words[start:end]
            )
            yield words[1:end], [UNKNOWN_WORDS] if is_shifted else words[end:]


def _get_value_counts(option: str, syntax: OptionSyntax) -> tuple[int, ...]:
    """How many of the following words may be the value of `option`."""
    if option.startswith("--"):
        return (0,) if "=" in option or option in syntax.long_flags else (0, 1)
    if syntax.value_options is None or not is_known(option):
        return (0, 1)
    indexes = [index for index, character in enumerate(option) if character in syntax.value_options]
    return (1,) if indexes[:1] == [len(option) - 1] else (0,)
