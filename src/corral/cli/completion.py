"""Shell completion of names. It never starts the daemon and never prints an error."""

import re
from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

from corral.client.blocking import Client
from corral.protocol.api.errors import CorralError
from corral.protocol.config.file import EXEC, ConfigFile
from corral.protocol.storage.home import Home

_NameLoader = Callable[[], Iterable[str | None]]
# Agents choose some names, and bash puts a completion on the command line unquoted.
_SHELL_SAFE_NAME = re.compile(r"[\w/][\w@%+#./-]*")


def _is_daemon_responsive() -> bool:
    return Client().daemon_status().release is not None


def _list_agent_names() -> Iterable[str | None]:
    agents = Client().ls() if _is_daemon_responsive() else []
    return (name for agent in agents for name in (agent.title, agent.id))


def _list_keys() -> Iterable[str]:
    return (operation.key for operation in (Client().ops() if _is_daemon_responsive() else []))


def _list_workspace_names() -> Iterable[str | None]:
    workspaces = Client().workspace_ls(all=True) if _is_daemon_responsive() else []
    return (name for workspace in workspaces for name in (workspace.branch, workspace.id))


def _list_provider_names() -> Iterable[str]:
    return ConfigFile(Home().config).read_or_last_good().providers.keys() - {EXEC}


class _CompletedName(click.types.StringParamType):
    def __init__(self, list_names: _NameLoader) -> None:
        self._list_names = list_names

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        try:
            names = {name for name in self._list_names() if name and name.startswith(incomplete)}
        except CorralError:
            return []
        return [CompletionItem(name) for name in sorted(filter(_SHELL_SAFE_NAME.fullmatch, names))]


# A parameter name has the same meaning in every command.
_TYPE_BY_PARAMETER = {
    **dict.fromkeys(("agent", "fork"), _CompletedName(_list_agent_names)),
    "workspace": _CompletedName(_list_workspace_names),
    **dict.fromkeys(("provider", "fallback"), _CompletedName(_list_provider_names)),
    **dict.fromkeys(("key", "parent"), _CompletedName(_list_keys)),
    **dict.fromkeys(("file", "input", "memory", "wake_context"), click.Path(dir_okay=False)),
    **dict.fromkeys(("cwd", "root", "add_dir"), click.Path(file_okay=False)),
}


def install_completers(command: click.Command) -> None:
    for parameter in command.params:
        parameter.type = _TYPE_BY_PARAMETER.get(parameter.name or "", parameter.type)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            install_completers(subcommand)
