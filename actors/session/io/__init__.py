"""The I/O actors that run on the same event loop as the sessions."""

from collections.abc import Callable

from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.actors.session.check_messages import CHECKS
from corral.actors.session.io.check_runner import CheckRunner
from corral.actors.session.io.settings import McpKeeperClient, SettingsReader
from corral.actors.session.io.status_index import StatusIndex
from corral.actors.session.io.store import SessionStore
from corral.actors.session.io.workspace_files import WorkspaceFiles
from corral.actors.session.messages import SETTINGS, WORKSPACE_FILES
from corral.protocol.messages.base import KEEPERS, STATUS_INDEX, STORE
from corral.protocol.storage.home import Home


def build_io_actors(home: Home) -> dict[str, Callable[[ActorContext], IOActor]]:
    return {
        STORE: lambda context: SessionStore(context, home),
        STATUS_INDEX: StatusIndex,
        KEEPERS: lambda context: McpKeeperClient(context, home),
        SETTINGS: lambda context: SettingsReader(context, home),
        WORKSPACE_FILES: lambda context: WorkspaceFiles(context, home),
        CHECKS: lambda context: CheckRunner(context, home),
    }
