"""The I/O actor that reports the commit and branch that a directory has checked out."""

from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.protocol.git_files import read_head
from corral.protocol.messages.workspaces import Head, ReadHead


class GitHeadReader(IOActor):
    def __init__(self, context: ActorContext) -> None:
        self._context = context
        self._heads: dict[str, Head] = {}  # by directory

    def handle(self, message: ReadHead) -> None:
        directory = message.directory
        if directory not in self._heads:
            self._heads[directory] = read_head(directory)
        self._context.send(message.requester, self._heads[directory])

    def flush(self) -> None:
        """Requests share a read only if their events were all received before it."""
        self._heads.clear()
