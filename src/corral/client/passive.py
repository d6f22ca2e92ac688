"""A client that never starts the daemon, so that a display cannot undo `daemon stop`."""

from corral.client.arguments import PathLike
from corral.client.asynchronous import AsyncClient
from corral.client.daemon import Daemon
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.storage.home import Home


class _NonStartingDaemon(Daemon):
    def start(self) -> None:
        message = "The daemon is not running. Any command that needs it starts it."
        raise CorralError(ErrorCode.DAEMON_UNAVAILABLE, message)


class PassiveClient(AsyncClient):
    def __init__(self, home: PathLike | None = None) -> None:
        super().__init__(home)
        self._connection.daemon = _NonStartingDaemon(Home(home))
