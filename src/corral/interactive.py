"""Hands an agent's conversation to its own interactive program, for `corral open`."""

import os
import signal
from typing import NoReturn

from corral.actors.keeper.client.launch_spec import LaunchResolver
from corral.actors.keeper.command import KEEPER_VARIABLE, LaunchError, locate_program
from corral.actors.keeper.records import LaunchSpec
from corral.actors.keeper.sandbox.settings_check import require_reviewed_nested_skills
from corral.actors.providers.interactive import build_interactive_launch, get_interactive_program
from corral.client.blocking import Client
from corral.client.environment import capture_environment
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import Agent
from corral.protocol.config.file import ConfigFile, Provider
from corral.protocol.git_files import find_git_directories
from corral.protocol.messages.keepers import Start
from corral.protocol.storage.home import Home
from corral.protocol.storage.records import GracePeriods
from corral.protocol.storage.trust_files import MARKER_NAME


class Handover:
    """The constructor raises if the agent cannot be opened, so that it is not stopped in vain."""

    def __init__(self, client: Client, home: Home, name: str) -> None:
        self._client, self._home = client, home
        self.agent = agent = client.show(name)
        if agent.host:
            raise CorralError(
                ErrorCode.INVALID_REQUEST,
                f"The agent is on the host {agent.host!r}, and so is its conversation. "
                f"Run `corral open {agent.id}` there.",
            )
        if agent.sandboxed:
            raise CorralError(
                ErrorCode.UNSUPPORTED_OPTION,
                "The agent is sandboxed, and its own program would load its files and its "
                "conversation outside the sandbox. Use `corral attach --drive` or `corral send`.",
            )
        self._provider: Provider = ConfigFile(home.config).read().get_provider(agent.provider)
        self._program = get_interactive_program(agent.provider, self._provider)
        _locate_program(self._resolve_launch(agent, is_untrusted=self._is_untrusted(agent)))

    def execute_program(self) -> NoReturn:
        """Restore the stopped agent's workspace, and replace this process with its program."""
        agent = self._client.show(self.agent.id)
        if not (agent.session_id and agent.has_history):
            raise CorralError(
                ErrorCode.CANNOT_RESUME,
                "The agent has no conversation yet. Begin one with `corral send`.",
            )
        if self._get_worktree_root(agent):  # this also assesses its trust again
            self._client.workspace_restore(agent.workspace_id or "").check()
        launch = self._resolve_launch(agent, self._is_untrusted(agent))
        try:
            os.chdir(launch.cwd)
        except OSError as error:
            message = f"Cannot work in {agent.cwd}: {error.strerror}. Restore it."
            raise CorralError(ErrorCode.DIRECTORY_MISSING, message) from None
        path = _locate_program(launch)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execve(path, launch.argv, launch.environ)
        except OSError as error:
            message = f"Cannot run {os.fsdecode(path)}: {error.strerror}."
            raise CorralError(ErrorCode.START_FAILED, message) from None

    def _get_worktree_root(self, agent: Agent) -> str | None:
        root = f"{os.path.realpath(self._home.worktrees)}/{agent.workspace_id}"
        return root if f"{agent.cwd}/".startswith(f"{root}/") else None

    def _is_untrusted(self, agent: Agent) -> bool:
        root = self._get_worktree_root(agent)
        return bool(root and os.path.exists(f"{find_git_directories(root)[0]}/{MARKER_NAME}"))

    def _resolve_launch(self, agent: Agent, is_untrusted: bool) -> LaunchSpec:
        """The command and the environment are resolved as for a turn, but there is no keeper."""
        arguments, variables = build_interactive_launch(agent, self._provider, is_untrusted)
        variables[os.fsdecode(KEEPER_VARIABLE)] = os.environ.get(os.fsdecode(KEEPER_VARIABLE))
        start = Start(
            "",
            agent.provider,
            arguments,
            agent.cwd,
            "",
            variables,
            GracePeriods(),
            untrusted=is_untrusted,
        )
        launch = LaunchResolver(self._home).resolve(start, None, capture_environment())
        if self._provider.kind == "claude" and not is_untrusted:
            require_reviewed_nested_skills(agent.cwd, self._home)
        server_arguments = set(map(os.fsencode, self._program.server_arguments))
        launch.argv[1:] = [word for word in launch.argv[1:] if word not in server_arguments]
        return launch


def _locate_program(launch: LaunchSpec) -> bytes:
    try:
        return locate_program(launch.argv[0], launch.cwd, launch.environ)
    except LaunchError as error:
        raise CorralError(*error.failure) from None
