"""Checks of a home that is a hub, or has joined one. Any other home gets no finding."""

from collections.abc import Iterator

from corral.actors.hub.registry import Registry
from corral.actors.hub.uplink import Membership
from corral.client.blocking import Client
from corral.client.daemon import DaemonStatus
from corral.doctor.findings import Finding
from corral.protocol.api.errors import CorralError
from corral.protocol.api.results import Member
from corral.protocol.hub import credentials
from corral.protocol.storage.home import Home


def check_connections(home: Home, client: Client, daemon_status: DaemonStatus) -> Iterator[Finding]:
    try:
        endpoint = Registry(home).endpoint
        membership = credentials.read_key_file(home.hub_membership, Membership)
        status = client.hub_status() if daemon_status.queues and (endpoint or membership) else None
    except CorralError as error:
        yield Finding("hub", "failure", error.message)
        return
    if status and endpoint:
        yield from _check_hub(home, endpoint, status.endpoint is not None, status.members)
    if status and membership and status.membership:
        yield _check_joined_host(status.membership, membership.token.endpoint)
    if (endpoint or membership) and not daemon_status.running:
        role = "is a hub" if endpoint else "has joined a hub"
        message = f"This home {role}, but nothing can reach it until its daemon runs."
        yield Finding("hub", "warning", message, commands=("corral daemon start",))


def _check_hub(
    home: Home, endpoint: str, is_listening: bool, members: tuple[Member, ...]
) -> Iterator[Finding]:
    if not is_listening:
        message = f"The hub cannot listen on {endpoint}, and is retrying. See {home.log}."
        yield Finding("hub", "failure", message, endpoint)
        return
    hosts = [member for member in members if member.role == "host" and member.status == "joined"]
    disconnected = [host.name for host in hosts if not host.connected]
    connected_count = len(hosts) - len(disconnected)
    message = f"listening on {endpoint}; hosts connected: {connected_count} of {len(hosts)}"
    yield Finding("hub", "ok", message, endpoint)
    for name in disconnected:
        message = f"The host {name} is disconnected, so its work waits. Run `corral doctor` there."
        yield Finding("hub", "warning", message, name)


def _check_joined_host(member: Member, endpoint: str) -> Finding:
    if member.status == "leaving":
        message = f"This host is leaving {endpoint}, once the hub's work here is proven stopped."
        return Finding("hub", "warning", message, member.name)
    if member.connected:
        return Finding("hub", "ok", f"connected to {endpoint} as {member.name}", member.name)
    message = f"The hub at {endpoint} does not respond. Run `corral doctor` there."
    return Finding("hub", "warning", message, member.name)
