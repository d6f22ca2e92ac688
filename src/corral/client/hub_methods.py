"""The methods of both clients that set up a hub and its hosts."""

from collections.abc import Sequence

from msgspec import Struct

from corral.client import arguments
from corral.client.arguments import Duration, PathLike, build_request
from corral.client.connection import DaemonConnection
from corral.protocol.api import replies, requests
from corral.protocol.api.requests import Permissions
from corral.protocol.api.results import Member
lazy from corral.client import enrollment
lazy from corral.client.environment import capture_environment


class HubStatus(Struct, frozen=True):
    endpoint: str | None  # while this home listens
    members: tuple[Member, ...]
    membership: Member | None  # this home's own, as a host


class HubMethods:
    _connection: DaemonConnection

    async def hub_listen(self, endpoint: str) -> str:
        """Become a hub, now and after every restart. Return the endpoint, with its port."""
        request = build_request(requests.Listen, endpoint=endpoint)
        reply = await self._connection.call(request, replies.EndpointReply)
        assert reply.endpoint is not None
        return reply.endpoint

    async def hub_close(self) -> str | None:
        """Stop listening, and keep the members. Return the endpoint that it had, if any."""
        return (await self._connection.call(requests.Listen(None), replies.EndpointReply)).endpoint

    async def hub_invite(
        self,
        name: str,
        *,
        client: bool = False,
        read_only: bool = False,
        expires: Duration = "1h",
        endpoint: str | None = None,
    ) -> str:
        """Return a token that lets one host, or one program, join under this name."""
        request = build_request(
            requests.Invite,
            name=name,
            role="reader" if read_only else "client" if client else "host",
            expires=arguments.convert_duration("expires", expires),
            endpoint=endpoint,
        )
        return (await self._connection.call(request, replies.TokenReply)).token

    async def hub_ls(self) -> list[Member]:
        """List the hosts and clients that have been invited, and not revoked."""
        reply = await self._connection.call(requests.ListMembers(), replies.MemberListReply)
        return list(reply.members)

    async def hub_status(self) -> HubStatus:
        """Return this home's state as a hub and as a host."""
        hub_reply = await self._connection.call(requests.ListMembers(), replies.MemberListReply)
        host_reply = await self._connection.call(requests.ShowMembership(), replies.MemberReply)
        return HubStatus(hub_reply.endpoint, hub_reply.members, host_reply.member)

    async def hub_revoke(self, name: str) -> Member:
        """End a membership, and cancel the work that was done under it."""
        request = build_request(requests.Revoke, name=name)
        member = (await self._connection.call(request, replies.MemberReply)).member
        assert member is not None
        return member

    async def hub_join(
        self,
        token: str,
        *,
        root: PathLike,
        providers: Sequence[str] | None = None,
        max_permissions: Permissions = "edits",
        allow_exec: bool = False,
        sandbox: bool = False,
    ) -> Member:
        """Let the hub run agents below `root`, in this process's environment.

        Joining again with the same token changes what is allowed.
        """
        grant = build_request(
            requests.Grant,
            root=arguments.resolve_directory(root, "root"),
            providers=providers,
            max_permissions=max_permissions,
            allow_exec=allow_exec,
            sandbox=sandbox,
        )
        connection = self._connection
        connection.daemon.require_outside_agent()
        invitation = enrollment.read_host_invitation(connection.daemon.home, token)
        await connection.send_hello()
        await connection.transport.run_blocking(
            lambda: enrollment.enroll_member(connection.daemon.home, invitation)
        )
        request = requests.Join(enrollment.get_credential_name(invitation), grant)
        reply = await connection.call(request, replies.MemberReply, caller=capture_environment())
        assert reply.member is not None
        return reply.member

    async def hub_leave(self) -> Member | None:
        """Cancel the hub's work here, and forget the hub. None if this home has joined none."""
        return (await self._connection.call(requests.Leave(), replies.MemberReply)).member
