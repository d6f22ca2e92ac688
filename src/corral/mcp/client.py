"""The client of the MCP server, whose two additional methods each save a call to the daemon."""

from typing import Unpack

from corral.client import builders
from corral.client.asynchronous import AsyncClient
from corral.client.environment import capture_environment
from corral.client.options import SendOptions
from corral.protocol.api.replies import OperationListReply, OperationReply
from corral.protocol.api.requests import ListOperations
from corral.protocol.api.results import Operation


class DelegationClient(AsyncClient):
    async def list_unsettled(self) -> OperationListReply:
        """Like `ops(limit=0)`, but the reply also has the calling agent's latest key."""
        return await self._connection.call(ListOperations(limit=0), OperationListReply)

    async def send_abandonable(
        self, agent_id: str, prompt: str, **options: Unpack[SendOptions]
    ) -> Operation:
        """Like `send`, but interrupting the call does not cancel its key."""
        request = builders.build_send(agent_id, prompt, options)
        caller = capture_environment(options.get("env"))
        return (await self._connection.call(request, OperationReply, caller=caller)).operation
