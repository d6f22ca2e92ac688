"""Paths that contain agents' settings. Workspace jobs use this, so it imports nothing slow."""

# Each is one or more consecutive path components, in lower case.
AGENT_SETTINGS_PATHS = (
    *(".agents", ".amazonq", ".amp", ".augment", ".claude", ".cline", ".codebuddy", ".codex"),
    *(".continue", ".copilot", ".crush", ".cursor", ".factory", ".gemini", ".goose", ".iflow"),
    *(".junie", ".kilo", ".kilocode", ".kimi", ".kiro", ".opencode", ".openhands", ".pi"),
    *(".qoder", ".qwen", ".roo", ".vibe", ".windsurf"),
    *(".aider.conf.yml", ".claude.json", ".crush.json", ".mcp.json", ".opencode.json"),
    *("crush.json", "kilo.json", "kilo.jsonc", "opencode.json", "opencode.jsonc"),
    *(".clinerules/hooks", ".github/agents", ".github/copilot", ".github/hooks"),
    *(".github/mcp.json", ".github/skills", ".vscode/mcp.json"),
    *(".config/amp", ".config/crush", ".config/goose", ".config/kilo", ".config/opencode"),
)


def contains_components(path: str, subpaths: tuple[str, ...]) -> bool:
    """Whether `path` has one of `subpaths` as consecutive components, in any letter case."""
    folded_path = f"/{path.casefold()}/"
    return any(f"/{subpath}/" in folded_path for subpath in subpaths)


def is_read_only_in_sandbox(path: str) -> bool:
    """Whether `path` is, or is inside, what a sandbox protects in its writable directories."""
    return contains_components(path, (".git",)) or is_agent_settings_path(path)


def is_agent_settings_path(path: str) -> bool:
    """Whether an agent may load `path`, relative to its project, and run commands that it names."""
    # A link named `.github` would supply `.github/hooks`.
    prefix = f"{path.casefold().rpartition('/')[2]}/"
    is_parent = any(subpath.startswith(prefix) for subpath in AGENT_SETTINGS_PATHS)
    return is_parent or contains_components(path, AGENT_SETTINGS_PATHS)
