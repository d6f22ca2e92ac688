"""Refuses to launch a provider that would load the settings of an untrusted pull request."""

from corral.actors.providers.acp_traits import (
    TRUSTS_PROJECT,
    get_expected_agent_name,
    get_program_traits,
)
from corral.actors.providers.adapter import Profile
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.config.file import EXEC
from corral.protocol.storage.records import AgentRecord

_MAX_LISTED_PATHS = 10


def check_project_settings(agent: AgentRecord, profile: Profile) -> ErrorInfo | None:
    if agent.distrust and get_program_traits(profile.program).trusts_project:
        return TRUSTS_PROJECT
    if not (agent.distrust and agent.distrust.settings_paths) or agent.provider == EXEC:
        return None
    if agent.kind in ("claude", "codex"):
        return None
    if agent.kind == "acp" and get_expected_agent_name(profile.program):
        return None
    paths = agent.distrust.settings_paths
    path_list = ", ".join(paths[:_MAX_LISTED_PATHS])
    if len(paths) > _MAX_LISTED_PATHS:
        path_list += f" and {len(paths) - _MAX_LISTED_PATHS} more"
    return ErrorInfo(
        ErrorCode.UNTRUSTED_SETTINGS,
        f"The pull request changes {path_list}, and corral cannot keep the provider "
        f"{agent.provider!r} from loading such settings. Review them and add --trust, or use "
        "claude, codex, gemini or opencode.",
    )
