"""How to open a saved conversation in an agent's own interactive program."""

from msgspec import Struct

from corral.actors.providers import acp_traits, codex_settings
from corral.actors.providers.adapter import Profile, Setup
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import Agent
from corral.protocol.config.file import Provider


class InteractiveProgram(Struct, frozen=True):
    resume_arguments: tuple[str, ...]  # `{}` stands for the session id
    server_arguments: tuple[str, ...] = ()  # in the provider's command, they select the protocol


_GEMINI = InteractiveProgram(("--resume={}",), ("--acp", "--experimental-acp"))
_OPENCODE = InteractiveProgram(("--session={}",), ("acp",))
_COPILOT = InteractiveProgram(("--resume={}",), ("--acp", "--stdio"))
_BY_KIND = {
    "claude": InteractiveProgram(("--resume={}",)),
    # Codex's background server would outlive the program, and keep its lock on the conversation.
    "codex": InteractiveProgram(("resume", "--no-daemon", "--", "{}")),
}
# By executable or npm package. An adapter such as claude-agent-acp has no interactive mode.
_BY_ACP_PROGRAM: dict[str | None, InteractiveProgram] = {
    **dict.fromkeys(("gemini", "@google/gemini-cli", "qwen", "@qwen-code/qwen-code"), _GEMINI),
    **dict.fromkeys(("opencode", "opencode-ai"), _OPENCODE),
    **dict.fromkeys(("copilot", "@github/copilot"), _COPILOT),
}


def get_interactive_program(name: str, provider: Provider) -> InteractiveProgram:
    is_acp = provider.kind == "acp"
    program = _BY_ACP_PROGRAM.get(provider.program) if is_acp else _BY_KIND.get(provider.kind)
    if program is None:
        raise CorralError(
            ErrorCode.UNSUPPORTED_OPTION,
            f"corral knows no interactive program for the provider {name!r}. "
            "Use `corral attach --drive` or `corral send` instead.",
        )
    return program


def build_interactive_launch(
    agent: Agent, provider: Provider, is_untrusted: bool
) -> tuple[tuple[str, ...], dict[str, str | None]]:
    """Return the arguments and the variables to add to the provider's."""
    name, cwd = agent.provider, agent.cwd
    program = get_interactive_program(name, provider)
    resume_arguments = tuple(word.format(agent.session_id) for word in program.resume_arguments)
    if not is_untrusted:
        return resume_arguments, {}
    setup = Setup(cwd, profile=Profile(program=provider.program), untrusted=True)
    if provider.kind == "claude":
        return ("--setting-sources=user", *resume_arguments), {}
    if provider.kind == "codex":
        # Codex would show the model even an untrusted project's skills.
        arguments = (
            *codex_settings.build_untrusted_arguments(setup),
            "-c",
            "skills.include_instructions=false",
        )
        return arguments + resume_arguments, {}
    if variables := acp_traits.build_untrusted_variables(setup):
        return resume_arguments, variables
    raise CorralError(
        ErrorCode.UNTRUSTED_SETTINGS,
        f"{cwd} has a pull request that was not given --trust, and corral cannot keep {name!r} "
        "from loading its settings. Use `corral attach --drive` or `corral send` instead.",
    )
