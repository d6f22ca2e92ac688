"""Provider adapters translate between an agent's stdio and provider events."""

from corral.actors.providers.acp import Acp
from corral.actors.providers.claude import Claude
from corral.actors.providers.codex import Codex
from corral.actors.providers.command import Command
from corral.actors.providers.wrapper import Wrapper

AnyAdapter = Acp | Claude | Codex | Command | Wrapper
ADAPTERS: dict[str, type[AnyAdapter]] = {
    "acp": Acp,
    "claude": Claude,
    "codex": Codex,
    "command": Command,
    "wrapper": Wrapper,
}
