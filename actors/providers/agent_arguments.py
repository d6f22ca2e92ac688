"""The values of `--agent-arg` that corral refuses, in every spelling that an agent accepts."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

_PERMISSIONS = "it would bypass corral's permissions. Use --permissions or --allow"
_PROTOCOL = "corral controls the agent's protocol and conversation. Remove it"
_TRUST = "it could load the untrusted pull request's settings. Review them and add --trust"
_TOOLS = "`--mode llm` has no tools. Remove one of them"


class _Flags(Struct, frozen=True):
    """Space-separated globs for the names of a program's refused flags, without their dashes."""

    permissions: str = ""
    protocol: str = ""
    trust: str = ""  # only refused for an untrusted pull request
    tools: str = ""  # only refused with `--mode llm`
    replaced: dict[str, str] = {}
    value_letters: str = ""  # the short flags whose value is the rest of their argument


_COMMON = _Flags(
    permissions="dangerously-* allow-dangerously-* yolo allow-all* allowed-tools approval-mode "
    "permission-* full-auto auto-approve",
    protocol="help version",
    trust="skip-trust trust-folder",
)
_CLAUDE = _Flags(
    # Settings and agent definitions can contain allow rules, hooks and a permission mode.
    permissions="settings managed-settings sandbox-settings setting-sources agents *auto-mode "
    "*permission-mode proactivity",
    protocol="h v p print input-format output-format c continue r resume* session-id "
    "no-session-persistence from-pr teleport bg background cloud environment desktop remote* rc "
    "sdk-url tmux init-only await-* initialize-fields rewind-files replay-user-messages",
    trust="plugin-dir* project-config-root",
    tools="tools chrome brief",
    replaced={
        "--model": "model",
        "--effort": "effort",
        "--system-prompt": "append-system-prompt*",
        "--add-dir": "add-dir",
        "--mcp-config": "mcp-config",
        "--schema": "json-schema",
        "--fork": "fork-session",
        "--worktree": "w worktree",
    },
    value_letters="dn",
)
# A name that starts with "config." is a key of `--config`.
_CODEX = _Flags(
    permissions="a ask-for-approval approve-for-me s sandbox p profile config.profile* "
    "config.approval* config.sandbox_mode config.*permissions config.hooks config.apps "
    "config.plugins config.features.*hooks config.features.guardian* config.projects",
    protocol="h V listen remote* ws-* startup-* print-startup-config C cd",
    trust="config.skills config.project_root_markers",
    replaced={
        "--model": "m model config.model",
        "--effort": "config.model_reasoning_effort",
        "--system-prompt": "config.developer_instructions",
        "--add-dir": "add-dir config.sandbox_workspace_write.writable_roots",
        "--mcp-config": "config.mcp_servers",
    },
    value_letters="c",
)
_GEMINI = _Flags(
    permissions="y policy admin-policy",
    protocol="h v p prompt i prompt-interactive *acp r resume session-* delete-session l list-* "
    "o output-format",
    replaced={"--model": "m model", "--worktree": "w worktree"},
)
_QWEN = _Flags(
    permissions="y core-tools",
    protocol="h v p prompt i prompt-interactive *acp c continue r resume session-id fork-session "
    "*chat-recording l list-* o output-format input-* json-*",
    replaced={"--model": "m model", "--worktree": "worktree", "--mcp-config": "mcp-config"},
)
_COPILOT = _Flags(
    permissions="allow-* assisted-approval autopilot mode",
    protocol="h v p prompt i interactive r resume continue session-id connect remote C "
    "output-format",
    trust="plugin-dir",
    replaced={"--model": "model"},
    value_letters="n",
)
_OPENCODE = _Flags(
    permissions="auto",
    protocol="h v cwd port hostname mdns* cors",  # its HTTP server can answer permission requests
)
_FLAGS_BY_KIND = {"claude": _CLAUDE, "codex": _CODEX}
# By executable or npm package.
_FLAGS_BY_ACP_PROGRAM: dict[str | None, _Flags] = {
    **dict.fromkeys(("gemini", "@google/gemini-cli"), _GEMINI),
    **dict.fromkeys(("qwen", "@qwen-code/qwen-code"), _QWEN),
    **dict.fromkeys(("copilot", "@github/copilot"), _COPILOT),
    **dict.fromkeys(("opencode", "opencode-ai"), _OPENCODE),
}


def find_refused_argument(
    arguments: Sequence[str], kind: str, program: str | None, is_llm: bool, is_untrusted: bool
) -> str:
    """Return the first refused argument with the reason and the next step, or ""."""
    flags = _FLAGS_BY_KIND.get(kind) or _FLAGS_BY_ACP_PROGRAM.get(program)
    rules = [
        (_normalize_name(pattern), reason)
        for table in filter(None, (_COMMON, flags))
        for patterns, reason in _list_rules(table, is_llm, is_untrusted)
        for pattern in patterns.split()
    ]
    for previous, argument in zip(("", *arguments), arguments, strict=False):
        is_value = previous.startswith("-") and "=" not in previous
        if flags and (argument == "--" or not (is_value or argument.startswith("-"))):
            return f"--agent-arg {argument!r}: it would be a subcommand or a prompt. Give a flag"
        for name in _list_names(previous, argument, flags or _COMMON):
            for pattern, reason in rules:
                if _matches_name(_normalize_name(name), pattern):
                    return f"--agent-arg {_remove_value(argument)!r}: {reason}"
    return ""


def _list_rules(flags: _Flags, is_llm: bool, is_untrusted: bool) -> Iterator[tuple[str, str]]:
    yield flags.permissions, _PERMISSIONS
    yield flags.protocol, _PROTOCOL
    yield flags.trust if is_untrusted else "", _TRUST
    yield flags.tools if is_llm else "", _TOOLS
    for option, patterns in flags.replaced.items():
        yield patterns, f"corral sets that itself. Use its option {option}"


def _list_names(previous: str, argument: str, flags: _Flags) -> Iterator[str]:
    """Yield the flags and Codex's configuration keys that `argument` sets."""
    if argument.startswith("--"):
        yield re.split(r"[=.]", argument[2:], maxsplit=1)[0]
    elif argument.startswith("-"):
        for character in argument[1:].partition("=")[0]:
            yield character
            if character in flags.value_letters:
                break
    if flags is _CODEX:
        assignment = argument if argument.startswith("-") else f"{previous}={argument}"
        if match := re.match(r"(?:-c=?|--config=)([^=]+)", assignment):
            yield f"config.{match[1]}"
        elif match := re.match(r"--(?:en|dis)able=([^=]+)", assignment):
            yield f"config.features.{match[1]}"


def _normalize_name(name: str) -> str:
    """Parsers accept `allowedTools` for `allowed-tools`. A short flag is case-sensitive."""
    return name if len(name) == 1 else re.sub(r"""[-_\s"']""", "", name).lower()


def _matches_name(name: str, pattern: str) -> bool:
    """A dotted key also sets the tables that contain it, and the keys that it contains."""
    if ("." in name) != ("." in pattern):
        return False
    return all(map(fnmatchcase, name.split("."), pattern.split("."), strict=False))


def _remove_value(argument: str) -> str:
    """A value may be a secret."""
    match = re.match(r"(?:-c=|--config=|--(?:en|dis)able=)?[^=]*", argument)
    return match[0] if match else argument
