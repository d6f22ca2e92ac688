"""How particular ACP agents differ from the protocol. tests/real_agents checks each trait."""

import re
from pathlib import PurePosixPath

import msgspec
from msgspec import Struct

from corral.actors.providers.adapter import Setup
from corral.actors.providers.claude_settings import build_nesting_settings
from corral.actors.providers.history_file import HistoryFile
from corral.protocol.api.errors import ErrorCode, ErrorInfo

CLAUDE = "@agentclientprotocol/claude-agent-acp"
CODEX = "@agentclientprotocol/codex-acp"
GEMINI = "gemini-cli"
OPENCODE = "OpenCode"
COPILOT = "Copilot"
QWEN = "qwen-code"
DEMO = "corral-demo"

# In an untrusted directory, gemini silently starts no MCP server, and refuses this mode.
GEMINI_TRUSTED_MODE = "autoEdit"
TRUSTS_PROJECT = ErrorInfo(
    ErrorCode.UNTRUSTED_SETTINGS,
    "corral cannot keep this agent from loading a pull request's settings. Review the pull request "
    "and add --trust, or use claude, codex, gemini or opencode.",
)
_MCP_STARTUP_TIMEOUT_MS = 30_000


class Traits(Struct, frozen=True):
    command_prefixes: tuple[str, ...] = ("/",)
    expands_last_block: bool = False  # it expands `@path` mentions in a prompt's last block
    expands_skills: bool = False  # it loads a skill that any block mentions as `$name`
    prompting_mode: str | None = None  # the session mode in which it asks before it writes
    stops_at_denial: bool = False  # a denial ends its turn, after the calls already in progress
    ignores_end_of_input: bool = False  # it exits only at SIGTERM, with the conversation saved
    retains_prompt: bool = False  # its history holds a prompt that failed before any model output
    ignores_documents: bool = False  # the model would receive an embedded PDF as base64 text
    ignores_arguments: bool = False
    binds_session_to_directory: bool = False  # it cannot fork or load one in another directory
    keeps_first_system_prompt: bool = False  # it ignores another one for a saved conversation
    ignores_stdio_servers: bool = False  # in `mcpServers`, although the protocol requires them
    # It cannot be made to ignore a project's settings, some of which are in ordinary files.
    trusts_project: bool = False
    option_flags: dict[str, str] = {}  # its flags for the options that its protocol lacks
    arguments: tuple[str, ...] = ()  # added to every launch
    variables: dict[str, str | None] = {}  # likewise


_DEFAULT_TRAITS = Traits()
# By the `agentInfo.name` of the response to `initialize`.
_TRAITS: dict[str | None, Traits] = {
    CLAUDE: Traits(prompting_mode="default", retains_prompt=True, ignores_arguments=True),
    CODEX: Traits(
        prompting_mode="read-only",
        retains_prompt=True,
        ignores_documents=True,
        ignores_arguments=True,
        expands_skills=True,
        keeps_first_system_prompt=True,
    ),
    GEMINI: Traits(
        command_prefixes=("/", "$"), option_flags={"--add-dir": "--include-directories"}
    ),
    OPENCODE: Traits(stops_at_denial=True, retains_prompt=True, binds_session_to_directory=True),
    COPILOT: Traits(
        prompting_mode="https://agentclientprotocol.com/protocol/session-modes#agent",
        stops_at_denial=True,
        retains_prompt=True,
        ignores_stdio_servers=True,
        trusts_project=True,
        option_flags={
            "--model": "--model",
            "--mcp-config": "--additional-mcp-config",
        },
    ),
    QWEN: Traits(
        prompting_mode="default",
        stops_at_denial=True,
        retains_prompt=True,
        binds_session_to_directory=True,
        trusts_project=True,
        option_flags={
            "--model": "--model",
            "--system-prompt": "--append-system-prompt",
            "--add-dir": "--include-directories",
        },
        # A sub-agent would outlive the turn that reports success. The other tools need a person.
        arguments=("--exclude-tools=agent,ask_user_question,enter_plan_mode",),
        variables={"QWEN_CODE_LEGACY_MCP_BLOCKING": "1"},  # the first prompt waits for MCP tools
    ),
    DEMO: Traits(command_prefixes=()),
    "@zed-industries/claude-code-acp": Traits(expands_last_block=True, ignores_end_of_input=True),
    "codex-acp": Traits(ignores_end_of_input=True),
}
# By executable or npm package.
_AGENT_NAMES: dict[str | None, str] = {
    "claude-agent-acp": CLAUDE,
    CLAUDE: CLAUDE,
    "codex-acp": CODEX,
    CODEX: CODEX,
    "gemini": GEMINI,
    "@google/gemini-cli": GEMINI,
    "opencode": OPENCODE,
    "opencode-ai": OPENCODE,
    "copilot": COPILOT,
    "@github/copilot": COPILOT,
    "qwen": QWEN,
    "@qwen-code/qwen-code": QWEN,
    "demo_agent.py": DEMO,
}


def get_traits(agent_name: str | None) -> Traits:
    return _TRAITS.get(agent_name, _DEFAULT_TRAITS)


def get_program_traits(program: str | None) -> Traits:
    return get_traits(_AGENT_NAMES.get(program))


def get_expected_agent_name(program: str | None) -> str | None:
    """The `agentInfo.name` of `program`, or None if it has no switch for project settings."""
    return None if get_program_traits(program).trusts_project else _AGENT_NAMES.get(program)


def get_history_file(agent_name: str | None, session_id: str) -> HistoryFile | None:
    """opencode reads its saved conversation at each prompt, and Codex allows no second writer."""
    if agent_name not in (CLAUDE, GEMINI) or not re.fullmatch(r"[\w-]{1,100}", session_id):
        return None
    if agent_name == CLAUDE:
        roots = (("CLAUDE_CONFIG_DIR", ""), ("HOME", ".claude"))
        return HistoryFile(f"projects/*/{session_id}.jsonl", ("user", "assistant"), None, roots)
    roots = (("GEMINI_CLI_HOME", ".gemini"), ("HOME", ".gemini"))
    pattern = f"tmp/*/chats/session-*-{session_id[:8]}.jsonl"
    return HistoryFile(pattern, ("user", "gemini"), None, roots)


def build_session_meta(agent_name: str | None, setup: Setup) -> dict[str, object]:
    """Extra parameters for the request that opens a session."""
    if agent_name == CODEX and (
        setup.delegation or setup.profile.mcp_transports or setup.mcp_config
    ):
        # Otherwise the first prompt reaches the model before the servers' tools do.
        return {"_meta": {"mcpStartupAwaitTimeoutMs": _MCP_STARTUP_TIMEOUT_MS}}
    if agent_name == QWEN:  # otherwise a background agent makes model calls that it does not report
        return {"_meta": {"automaticMemory": "off"}}
    if agent_name != CLAUDE:
        return {}
    options: dict[str, object] = {"verbatimPrompts": not setup.expand, "includeHookEvents": True}
    if setup.untrusted:
        options["settingSources"] = ["user"]
    if settings := build_nesting_settings(setup):
        options["settings"] = settings
    # Only Claude Code's raw messages show a retry, a hook that ended a turn, or an error as text.
    messages = [
        {"type": "system", "subtype": "informational"},
        {"type": "system", "subtype": "hook_response"},
        {"type": "system", "subtype": "api_retry"},
        {"type": "assistant"},
        {"type": "result"},
    ]
    meta = {"claudeCode": {"options": options, "emitRawSDKMessages": messages}}
    if setup.resume and setup.system_prompt:
        # With the standard parameter, Claude Code reuses the system prompt that it has saved.
        system_prompt = {"append": setup.system_prompt, "snapshot": False}
        return {"systemPrompt": None, "_meta": {**meta, "systemPrompt": system_prompt}}
    return {"_meta": meta}


def build_variables(setup: Setup) -> dict[str, str | None]:
    variables = dict(get_program_traits(setup.profile.program).variables)
    if setup.mcp_config and _AGENT_NAMES.get(setup.profile.program) == CODEX:
        # Otherwise it skips a server if Codex's configuration has one of the same name.
        variables["DISABLE_MCP_CONFIG_FILTERING"] = "true"
    return variables | build_untrusted_variables(setup) if setup.untrusted else variables


def build_untrusted_variables(setup: Setup) -> dict[str, str | None]:
    """The environment variables that make the agent ignore the project's settings."""
    agent_name = get_expected_agent_name(setup.profile.program)
    if agent_name == OPENCODE:
        return {"OPENCODE_DISABLE_PROJECT_CONFIG": "1"}
    if agent_name == GEMINI:
        return {"GEMINI_RESTRICTED_MODE": "true"}  # overrides `--skip-trust` too
    if agent_name == CODEX:
        # Codex loads `.codex` from each directory between the project's root and `cwd`.
        cwd = PurePosixPath(setup.cwd)
        projects = {str(path): {"trust_level": "untrusted"} for path in (cwd, *cwd.parents)}
        return {"CODEX_CONFIG": msgspec.json.encode({"projects": projects}).decode()}
    return {}
