"""Serves one CONNECT or plain HTTP request of a sandboxed client."""

import ipaddress
import re
import select
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import h11

from corral.actors.keeper.sandbox import destinations, streams
from corral.actors.keeper.sandbox.blocked_hosts import BlockedHostLog
from corral.actors.keeper.sandbox.network_policy import NetworkPolicy
from corral.protocol.api.host_patterns import format_pattern, is_covered

_HEAD_TIMEOUT_S = 30
_MAX_HEAD_BYTES = 64 << 10
_HOST_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,252}")
_REPLACED_HEADERS = frozenset(
    b"connection expect host keep-alive proxy-authorization proxy-connection upgrade".split()
)

type _Headers = list[tuple[bytes, bytes]]


class _Peer:
    """HTTP events over a blocking socket."""

    def __init__(self, stream: socket.socket, client: _Peer | None = None) -> None:
        """For a server, `client` is the peer on whose behalf it is read."""
        self.stream = stream
        self.parser = h11.Connection(h11.CLIENT if client else h11.SERVER, _MAX_HEAD_BYTES)
        self._client = client

    def send(self, event: h11.Event) -> None:
        self.stream.sendall(self.parser.send(event) or b"")

    def receive(self) -> h11.Event:
        while not isinstance(event := self.parser.next_event(), h11.Event):
            if self._client:  # a server stops a model's response only if its connection closes
                poller = select.poll()
                poller.register(self.stream, select.POLLIN)
                poller.register(self._client.stream, select.POLLRDHUP)
                if self.stream.fileno() not in dict(poller.poll()):
                    raise ConnectionAbortedError("the client has closed its connection")
            self.parser.receive_data(self.stream.recv(streams.CHUNK_BYTES))
        return event

    def receive_response(self) -> h11.Response:
        while not isinstance(event := self.receive(), h11.Response):
            pass  # an informational response
        return event

    def copy_body(self, destination: _Peer) -> None:
        while isinstance(event := self.receive(), h11.Data):
            destination.send(event)
        destination.send(h11.EndOfMessage())

    def send_error(self, status_code: int, reason: str, message: str) -> None:
        body = f"corral's sandbox {message}\n".encode()
        headers = [("Connection", "close"), ("Content-Length", str(len(body)))]
        with suppress(h11.LocalProtocolError):  # a response has begun, or the method is HEAD
            self.send(h11.Response(status_code=status_code, reason=reason, headers=headers))
            self.send(h11.Data(body))
        # Closing with unread input would send a reset, and the client could miss the response.
        self.stream.shutdown(socket.SHUT_WR)
        self.stream.settimeout(_HEAD_TIMEOUT_S)
        while self.stream.recv(streams.CHUNK_BYTES):
            pass


def serve_request(
    stream: socket.socket, policy: NetworkPolicy, blocked_hosts: BlockedHostLog
) -> None:
    """Serve only one request, since the next on the same connection could name another host."""
    client = _Peer(stream)
    try:
        stream.settimeout(_HEAD_TIMEOUT_S)
        if not isinstance(request := client.receive(), h11.Request):
            return
        stream.settimeout(None)
        is_tunnel = request.method == b"CONNECT"
        host, port, path = parse_target(request.target.decode(), is_tunnel)
    except (h11.RemoteProtocolError, ValueError) as error:
        return client.send_error(400, "Bad Request", f"cannot parse the proxy request: {error}.")
    target = format_pattern(host, port)
    try:
        server_stream, authorization = destinations.open_connection(policy, host, port, is_tunnel)
        with server_stream:
            server = _Peer(server_stream, client)
            headers = [(b"Proxy-Authorization", authorization.encode())] if authorization else []
            if is_tunnel:
                if authorization is not None:
                    _request_tunnel(server, target, headers)
                _relay_tunnel(client, server)
            else:
                authority = target.removesuffix(":80")
                url = path if authorization is None else f"http://{authority}{path}"
                headers = [(b"Host", authority.encode()), *headers, *_rewrite_headers(request)]
                server.send(h11.Request(method=request.method, target=url, headers=headers))
                _relay_exchange(client, server)
    except destinations.BlockedError as error:
        if not is_covered(target, policy.unreported_hosts):
            blocked_hosts.add_host(target, error.address)
        option = f"--allow-host {format_pattern(error.address or host, port)}"
        client.send_error(403, "Forbidden", f"blocks {target}. The user can allow it: {option}")
    except (OSError, h11.ProtocolError) as error:
        if client.parser.our_state is not h11.SEND_RESPONSE:
            return streams.reset_stream(stream)
        client.send_error(502, "Bad Gateway", f"cannot reach {target}: {error}.")


def parse_target(target: str, is_tunnel: bool) -> tuple[str, int, str]:
    """Return the host in normal form, the port, and the path with its query."""
    url = urlsplit(f"http://{target}" if is_tunnel else target)
    if url.scheme != "http":
        raise ValueError("its target is not an http:// URL, and its method is not CONNECT")
    host = (url.hostname or "").removesuffix(".")
    if ":" in host and "%" not in host:
        host = str(ipaddress.IPv6Address(host))
    elif not _HOST_NAME.fullmatch(host):
        raise ValueError("its host is neither a name nor an address")
    path = target[len(f"http://{url.netloc}") :]
    return host, url.port or 80, path if path.startswith("/") else f"/{path}"


def _rewrite_headers(message: h11.Request | h11.Response) -> _Headers:
    replaced = _REPLACED_HEADERS
    if b"transfer-encoding" in dict(message.headers):  # the next parser could prefer the length
        replaced |= {b"content-length"}
    headers = [item for item in message.headers.raw_items() if item[0].lower() not in replaced]
    return [*headers, (b"Connection", b"close")]


def _request_tunnel(upstream_proxy: _Peer, target: str, headers: _Headers) -> None:
    """Raise unless it is opened: the client's bytes must never reach that proxy as a request."""
    headers = [(b"Host", target.encode()), *headers]
    upstream_proxy.send(h11.Request(method="CONNECT", target=target, headers=headers))
    upstream_proxy.send(h11.EndOfMessage())
    status_code = upstream_proxy.receive_response().status_code
    if status_code // 100 != 2:
        raise ConnectionError(f"the proxy in HTTPS_PROXY answered with status {status_code}")


def _relay_tunnel(client: _Peer, server: _Peer) -> None:
    client.stream.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
    early_upload, early_download = client.parser.trailing_data[0], server.parser.trailing_data[0]
    streams.relay_streams(client.stream, server.stream, early_upload, early_download)


def _relay_exchange(client: _Peer, server: _Peer) -> None:
    if client.parser.they_are_waiting_for_100_continue:
        client.send(h11.InformationalResponse(status_code=100, headers=[]))
    with suppress(ConnectionError):  # a server may respond and close before it has read the body
        client.copy_body(server)
    response = server.receive_response()
    headers = _rewrite_headers(response)
    client.send(
        h11.Response(status_code=response.status_code, reason=response.reason, headers=headers)
    )
    server.copy_body(client)
