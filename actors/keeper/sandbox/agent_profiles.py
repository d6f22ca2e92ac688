"""What each known agent needs of its user's variables and files. tests/real_agents checks it."""

from msgspec import Struct

from corral.protocol.config.file import Provider


class AgentDirectory(Struct, frozen=True):
    """One of an agent's directories. A sandbox has a private one, with only these entries."""

    # Pairs of a variable and a path below its value. The first variable that is set applies.
    locations: tuple[tuple[str, str], ...]
    settings: tuple[str, ...] = ()  # read-only
    logins: tuple[str, ...] = ()  # copies, whose refreshed tokens are written back
    copies: tuple[str, ...] = ()  # copies, whose changes are discarded
    conversation: str = ""  # a glob for the files of the session `{id}`, or of the prefix `{short}`


class AgentProfile(Struct, frozen=True):
    name: str = ""  # empty for an unknown program
    variables: str = ""  # a regular expression for names
    directories: tuple[AgentDirectory, ...] = ()
    # A switch, and the variables of the cloud that it selects.
    cloud_variables: dict[str, str] = {}


_GOOGLE_CLOUD = r"GOOGLE_CLOUD_\w+|GOOGLE_APPLICATION_CREDENTIALS|GCLOUD_PROJECT"
_MODEL_VENDORS = (
    r"(ANTHROPIC|OPENAI|GEMINI|OPENROUTER|DEEPSEEK|MISTRAL|GROQ|XAI|CEREBRAS|MOONSHOT|DASHSCOPE"
    r"|TOGETHER|FIREWORKS|ZHIPU|MINIMAX|AZURE_OPENAI|GOOGLE_GENERATIVE_AI)_\w+"
)
_EXTENSIONS = ("agents", "commands", "hooks", "skills")
_SHARED_SKILLS = AgentDirectory((("HOME", ".agents"),), ("skills",))

_CLAUDE = AgentProfile(
    "claude",
    r"(ANTHROPIC|CLAUDE|DISABLE|ENABLE)_\w+|(API|BASH|MCP)_\w*TIMEOUT(_MS)?|MAX_\w+_TOKENS",
    (
        AgentDirectory(
            (("CLAUDE_CONFIG_DIR", ""), ("HOME", ".claude")),
            (*_EXTENSIONS, "settings.json", "CLAUDE.md", "rules", "output-styles", "plugins"),
            logins=(".credentials.json",),
            copies=(".claude.json",),
            conversation="projects/*/{id}.jsonl",
        ),
        AgentDirectory((("HOME", ""),), copies=(".claude.json",)),
    ),
    {
        "CLAUDE_CODE_USE_BEDROCK": r"AWS_\w+",
        "CLAUDE_CODE_USE_VERTEX": rf"{_GOOGLE_CLOUD}|CLOUD_ML_REGION|VERTEX_\w+",
    },
)
_CODEX = AgentProfile(
    "codex",
    r"(CODEX|OPENAI)_\w+",
    (
        AgentDirectory(
            (("CODEX_HOME", ""), ("HOME", ".codex")),
            (*_EXTENSIONS, "config.toml", "hooks.json", "AGENTS.md", "AGENTS.override.md", "rules"),
            logins=("auth.json",),
            conversation="sessions/*/*/*/rollout-*-{id}.jsonl",
        ),
        _SHARED_SKILLS,
    ),
)
_GEMINI = AgentProfile(
    "gemini",
    r"GEMINI_\w+|GOOGLE_(API_KEY|CLOUD_(PROJECT|LOCATION)\w*|(GENAI|GEMINI|VERTEX)_\w+)",
    (
        AgentDirectory(
            (("GEMINI_CLI_HOME", ".gemini"), ("HOME", ".gemini")),
            (
                *(*_EXTENSIONS, "settings.json", "trustedFolders.json", "GEMINI.md", ".env"),
                *("policies", "extensions"),
            ),
            logins=("oauth_creds.json",),
            copies=("google_accounts.json",),
            conversation="tmp/*/chats/session-*-{short}.jsonl",
        ),
        _SHARED_SKILLS,
    ),
    {"GOOGLE_GENAI_USE_VERTEXAI": _GOOGLE_CLOUD},
)
_OPENCODE = AgentProfile(
    "opencode",
    rf"OPENCODE_\w+|{_MODEL_VENDORS}",
    (
        AgentDirectory(
            (("XDG_CONFIG_HOME", "opencode"), ("HOME", ".config/opencode")),
            (
                *(*_EXTENSIONS, "opencode.json", "opencode.jsonc", "config.json", "AGENTS.md"),
                *("agent", "command", "plugin", "plugins", "tool", "tools", "node_modules"),
            ),
            copies=("package.json", "package-lock.json"),
        ),
        AgentDirectory(
            (("XDG_DATA_HOME", "opencode"), ("HOME", ".local/share/opencode")),
            logins=("auth.json",),
        ),
        _SHARED_SKILLS,
    ),
)
_COPILOT = AgentProfile(
    "copilot",
    r"COPILOT_\w+|GH_HOST",
    (
        AgentDirectory(
            (("COPILOT_HOME", ""), ("HOME", ".copilot")),
            (*_EXTENSIONS, "mcp-config.json", "copilot-instructions.md", "installed-plugins"),
            copies=("config.json", "settings.json"),
            conversation="session-state/{id}/*.*",
        ),
        _SHARED_SKILLS,
    ),
)
_QWEN = AgentProfile(
    "qwen",
    rf"QWEN_\w+|{_MODEL_VENDORS}",
    (
        AgentDirectory(
            (("QWEN_HOME", ""), ("HOME", ".qwen")),
            (*_EXTENSIONS, "trustedFolders.json", "QWEN.md", ".env"),
            logins=("oauth_creds.json",),
            copies=("settings.json",),
            conversation="projects/*/chats/{id}.*",
        ),
    ),
)
# By kind, executable or npm package.
_PROFILES: dict[str | None, AgentProfile] = {
    **dict.fromkeys(("claude", "claude-agent-acp", "claude-code-acp"), _CLAUDE),
    **dict.fromkeys(("codex", "codex-acp"), _CODEX),
    **dict.fromkeys(("gemini", "gemini-cli"), _GEMINI),
    **dict.fromkeys(("opencode", "opencode-ai"), _OPENCODE),
    **dict.fromkeys(("qwen", "qwen-code"), _QWEN),
    "copilot": _COPILOT,
}
KNOWN_PROFILES = (_CLAUDE, _CODEX, _GEMINI, _OPENCODE, _COPILOT, _QWEN)


def get_agent_profile(provider: Provider | None) -> AgentProfile:
    if provider is None:
        return AgentProfile()
    program = (provider.program or "").rpartition("/")[2]  # without a package's scope
    return _PROFILES.get(provider.kind) or _PROFILES.get(program) or AgentProfile()
