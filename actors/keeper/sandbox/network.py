"""A sandbox's only route out: an HTTP proxy, and ports forwarded to the host's loopback.

It runs in the keeper, so it outlives the daemon. It uses threads, so that neither a name lookup nor
a slow peer delays the keeper's event loop. They end with the keeper.
"""

import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from corral.actors.keeper.sandbox import destinations, streams
from corral.actors.keeper.sandbox.blocked_hosts import BlockedHostLog
from corral.actors.keeper.sandbox.network_policy import NetworkPolicy
from corral.actors.keeper.sandbox_spec import SandboxSpec
from corral.actors.keeper.service import Service
from corral.protocol.api.host_patterns import split_pattern

# Importing h11 takes 16 ms, which must not delay the command's start.
lazy from corral.actors.keeper.sandbox.http_proxy import serve_request

MAX_CONNECTIONS = 256  # more wait in the listeners' backlogs
_ACCEPT_RETRY_S = 0.1
_PRELOAD_DELAY_S = 1

type _Handler = Callable[[socket.socket], None]


def bind_listeners(spec: SandboxSpec) -> list[socket.socket]:
    """Runs in a fork that has entered the sandbox, where no module can be imported."""
    listeners = []
    for host, port in map(split_pattern, NetworkPolicy(**spec.network).listen_addresses):
        address = destinations.LOOPBACK_ADDRESSES[0] if host == "localhost" else host
        listener = socket.socket(destinations.get_family(address))
        listener.bind((address.encode(), port))  # a str would import the idna codec
        listener.listen(socket.SOMAXCONN)
        listeners.append(listener)
    return listeners


def create_services(spec: SandboxSpec, listeners: list[socket.socket]) -> list[Service]:
    """Runs in the keeper, with the sockets that `bind_listeners` returned."""
    if not listeners:
        return []
    policy = NetworkPolicy(**spec.network)
    blocked_hosts = BlockedHostLog(policy.keeper_directory)
    sys.path.append(policy.h11_path)
    handlers: list[_Handler] = [lambda client: serve_request(client, policy, blocked_hosts)]
    handlers += [partial(_forward_port, address) for address in policy.listen_addresses[1:]]
    streams.start_thread(_accept_connections, dict(zip(listeners, handlers, strict=True)))
    streams.start_thread(_preload_http_proxy)
    return [blocked_hosts]


def _preload_http_proxy() -> None:
    """A keeper outlives upgrades, so its first request may be too late to import the module."""
    time.sleep(_PRELOAD_DELAY_S)
    _ = serve_request  # resolves the lazy import


def _accept_connections(handlers: dict[socket.socket, _Handler]) -> None:
    free_connections = threading.Semaphore(MAX_CONNECTIONS)

    def serve_client(handler: _Handler, client: socket.socket) -> None:
        try:
            with client, suppress(OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                handler(client)
        finally:
            free_connections.release()

    listeners = {listener.fileno(): listener for listener in handlers}
    poller = select.poll()
    for listener in handlers:
        listener.setblocking(False)
        poller.register(listener, select.POLLIN)
    while True:
        for fd, _ in poller.poll():
            free_connections.acquire()
            try:
                streams.start_thread(
                    serve_client, handlers[listeners[fd]], listeners[fd].accept()[0]
                )
            except OSError, RuntimeError:  # no descriptor or thread is available
                free_connections.release()
                time.sleep(_ACCEPT_RETRY_S)


def _forward_port(address: str, client: socket.socket) -> None:
    host, port = split_pattern(address)
    assert port
    try:
        server = destinations.connect_first(destinations.resolve_host(host), port)
    except OSError:
        return streams.reset_stream(client)  # the nearest to a refusal, once it is accepted
    with server:
        streams.relay_streams(client, server)
