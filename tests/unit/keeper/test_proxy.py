"""The sandbox's proxy, on loopback sockets. Names are resolved from a table, never by DNS."""

import random
import socket
import struct
from contextlib import suppress

import pytest

from corral.actors.keeper import files
from corral.actors.keeper.sandbox import destinations, streams
from corral.actors.keeper.sandbox.blocked_hosts import MAX_BLOCKED_HOSTS, BlockedHostLog
from corral.actors.keeper.sandbox.http_proxy import parse_target, serve_request
from corral.actors.keeper.sandbox.network_policy import NetworkPolicy
from corral.protocol.api.host_patterns import is_covered
from tests.support.http_server import RecordingServer

ADDRESSES = {"api.test": "127.0.0.1", "other.test": "127.0.0.1", "127.0.0.1": "127.0.0.1"}
TUNNEL_OPENED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class ProxyHarness:
    def __init__(self, directory):
        self.policy = NetworkPolicy(allowed_hosts=("api.test", "127.0.0.1"))
        self.log = BlockedHostLog(str(directory))
        self.lookups = []
        self.threads = []
        self._log_path = directory / files.BLOCKED_HOSTS

    def resolve_host(self, host):
        self.lookups.append(host)
        if host not in ADDRESSES:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [ADDRESSES[host]]

    def connect(self, request):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            client = socket.create_connection(listener.getsockname(), timeout=30)
            self.threads.append(streams.start_thread(self._serve, listener.accept()[0]))
        client.sendall(request.encode() if isinstance(request, str) else request)
        return client

    def exchange(self, request):
        with self.connect(request) as client:
            return read_to_end(client)

    def read_blocked_hosts(self):
        lines = self._log_path.read_text().splitlines() if self._log_path.exists() else []
        return [line.strip() for line in lines]

    def _serve(self, stream):
        with stream, suppress(OSError):
            serve_request(stream, self.policy, self.log)


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    harness = ProxyHarness(tmp_path)
    monkeypatch.setattr(destinations, "resolve_host", harness.resolve_host)
    yield harness
    for thread in harness.threads:
        thread.join(30)
        assert not thread.is_alive()


@pytest.fixture
def server():
    with RecordingServer() as server:
        yield server


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def read_to_end(stream):
    return b"".join(iter(lambda: stream.recv(1 << 16), b""))


def format_request(method, target, *headers):
    return "\r\n".join([f"{method} {target} HTTP/1.1", "Host: other.test", *headers, "", ""])


def open_tunnel(proxy, listener):
    client = proxy.connect(format_request("CONNECT", f"api.test:{listener.getsockname()[1]}"))
    assert client.recv(len(TUNNEL_OPENED), socket.MSG_WAITALL) == TUNNEL_OPENED
    return client, listener.accept()[0]


@pytest.mark.parametrize(
    ("pattern", "allowed", "expected"),
    [
        ("a.test:80", "a.test", True),
        ("a.test:80", "a.test:443", False),
        ("a.test", "a.test:443", False),
        ("b.a.test:80", "a.test", False),
        ("c.b.a.test:80", "*.a.test", True),
        ("a.test:80", "*.a.test", False),
        ("ba.test:80", "*.a.test", False),
        ("*.b.a.test", "*.a.test", True),
        ("*.a.test", "b.a.test", False),
        ("[fd00::1]:80", "[fd00::1]", True),
        ("[fd00::1]", "[fd00::]:1", False),
    ],
)
def test_pattern_covers_only_its_hosts_and_ports(pattern, allowed, expected):
    assert is_covered(pattern, (allowed,)) == expected


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("http://API.Test./a?b=c", ("api.test", 80, "/a?b=c")),
        ("http://api.test:81?b", ("api.test", 81, "/?b")),
        ("http://api.test@other.test/", ("other.test", 80, "/")),
        ("http://[FD00:0::1]:81/", ("fd00::1", 81, "/")),
    ],
)
def test_target_is_normalized(target, expected):
    assert parse_target(target, is_tunnel=False) == expected


def test_only_public_addresses_of_other_machines_are_not_private(monkeypatch):
    monkeypatch.setattr(destinations, "_is_own_address", "1.2.3.5".__eq__)
    private_addresses = [
        *("127.0.0.2", "0.0.0.0", "10.0.0.1", "172.17.0.1", "192.168.1.1", "169.254.1.1"),
        *("100.64.0.1", "224.0.0.1", "::", "::1", "fd00::1", "fe80::1", "::ffff:10.0.0.1"),
        *("64:ff9b::a00:1", "1.2.3.5", "::ffff:1.2.3.5"),
    ]
    public_addresses = ["1.2.3.4", "2600::1", "64:ff9b::102:304"]
    addresses = private_addresses + public_addresses
    assert list(filter(destinations.is_private, addresses)) == private_addresses


def test_plain_request_reaches_only_the_host_in_its_url(proxy, server):
    url = f"http://api.test:{server.port}"
    request = format_request("GET", f"{url}/a?b", "Proxy-Authorization: x", "X-Key: 1")
    response = proxy.exchange(request + format_request("GET", f"{url}/pipelined"))
    assert response.startswith(b"HTTP/1.1 200 OK")
    assert response.endswith(b"Connection: close\r\n\r\noutside\n")
    assert server.get_request_lines() == ["GET /a?b"]
    expected = {"Host": f"api.test:{server.port}", "X-Key": "1", "Connection": "close"}
    assert dict(server.requests[0][1]) == expected
    assert proxy.lookups == ["api.test"]


def test_large_body_is_relayed_after_100_continue(proxy, server):
    body = random.Random(1).randbytes(3 << 20)
    headers = (f"Content-Length: {len(body)}", "Expect: 100-continue")
    with proxy.connect(
        format_request("POST", f"http://api.test:{server.port}/", *headers)
    ) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 100 ")
        client.sendall(body)
        assert read_to_end(client).endswith(b"\r\n\r\n" + body)


def test_response_is_streamed_and_its_truncation_is_visible(proxy, listener):
    url = f"http://api.test:{listener.getsockname()[1]}/"
    with proxy.connect(format_request("GET", url)) as client, client.makefile("rb") as response:
        with listener.accept()[0] as stream:
            stream.recv(1000)
            stream.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nab\n\r\n")
            assert b"ab\n" in response
        with pytest.raises(ConnectionResetError):
            response.read()


def test_client_disconnection_closes_a_pending_request(proxy, listener):
    client = proxy.connect(format_request("GET", f"http://api.test:{listener.getsockname()[1]}/"))
    with listener.accept()[0] as stream:
        client.close()
        assert read_to_end(stream).startswith(b"GET / ")


def test_tunnel_relays_early_data_and_a_half_close(proxy, listener):
    data = random.Random(2).randbytes(3 << 20)
    request = format_request("CONNECT", f"api.test:{listener.getsockname()[1]}") + "early"
    with proxy.connect(request) as client:
        client.shutdown(socket.SHUT_WR)
        stream = listener.accept()[0]
        assert read_to_end(stream) == b"early"
        streams.start_thread(lambda: (stream.sendall(data), stream.close()))
        assert read_to_end(client) == TUNNEL_OPENED + data


@pytest.mark.parametrize("resetting_end", [0, 1])
def test_tunnel_relays_a_reset(proxy, listener, resetting_end):
    ends = list(open_tunnel(proxy, listener))
    with ends.pop(resetting_end) as stream:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    with ends[0], pytest.raises(ConnectionResetError):
        ends[0].recv(1)


@pytest.mark.parametrize("form", ["CONNECT other.test:{}", "GET http://other.test:{}/"])
def test_other_host_is_blocked_without_a_lookup(proxy, server, form):
    response = proxy.exchange(format_request(*form.format(server.port).split()))
    assert response.startswith(b"HTTP/1.1 403 ")
    assert f"--allow-host other.test:{server.port}".encode() in response
    assert proxy.read_blocked_hosts() == [f"other.test:{server.port}"]
    assert (proxy.lookups, server.requests) == ([], [])


def test_private_address_is_blocked_unless_allowed_or_a_base_url(proxy, server):
    request = format_request("GET", f"http://api.test:{server.port}/")
    proxy.policy.allowed_hosts = ("api.test", "127.0.0.1:1")
    assert f"--allow-host 127.0.0.1:{server.port}".encode() in proxy.exchange(request)
    assert proxy.read_blocked_hosts() == [f"api.test:{server.port} 127.0.0.1"]
    assert server.requests == []
    proxy.policy.trusted_hosts = (f"api.test:{server.port}",)
    assert proxy.exchange(request).endswith(b"outside\n")


def test_blocked_hosts_are_distinct_and_bounded_in_each_turn(proxy):
    proxy.policy.unreported_hosts = ("0.test",)
    for index in (1, *range(MAX_BLOCKED_HOSTS + 3)):
        assert b" 403 " in proxy.exchange(format_request("CONNECT", f"{index}.test:1"))
    expected = [f"{index + 1}.test:1" for index in range(MAX_BLOCKED_HOSTS)]
    assert proxy.read_blocked_hosts() == expected
    proxy.log.handle_turn_start()
    proxy.exchange(format_request("CONNECT", "1.test:1"))
    assert proxy.read_blocked_hosts() == ["1.test:1"]


def test_unreachable_host_is_a_bad_gateway(proxy):
    proxy.policy.allowed_hosts = ("missing.test",)
    response = proxy.exchange(format_request("CONNECT", "missing.test:1"))
    assert response.startswith(b"HTTP/1.1 502 ")
    assert b"cannot reach missing.test:1" in response
    assert proxy.read_blocked_hosts() == []


@pytest.mark.parametrize(
    "request_text",
    [
        "\x16\x03\x01 not HTTP\r\n\r\n",
        format_request("GET", "/path"),
        format_request("GET", "https://api.test/"),
        format_request("CONNECT", "api.test:65536"),
        format_request("CONNECT", "*.api.test:1"),
        format_request("CONNECT", f"{'a' * 300}.test:1"),
        format_request("CONNECT", "api.test:1", f"X: {'a' * 200_000}"),
    ],
    ids=lambda text: text[:24],
)
def test_malformed_request_is_refused(proxy, request_text):
    assert proxy.exchange(request_text).startswith(b"HTTP/1.1 400 ")
    assert (proxy.lookups, proxy.read_blocked_hosts()) == ([], [])


def test_mutated_request_gets_an_error_or_reaches_an_allowed_host(proxy):
    generator = random.Random(3)
    proxy.policy.allowed_hosts = ("missing.test:80",)
    for _ in range(300):
        url = bytearray(b"http://missing.test:80/a")
        url[generator.randrange(len(url))] = generator.choice(b"@[]:/?#%.\\* \0\xffA1")
        response = proxy.exchange(b"GET %b HTTP/1.1\r\nHost: a\r\n\r\n" % url)
        assert response[9:12] in (b"400", b"403", b"502"), url
    assert set(proxy.lookups) == {"missing.test"}


def test_upstream_proxy_gets_allowed_requests_with_its_credentials(proxy, server):
    proxy.policy.allowed_hosts = ("missing.test",)
    upstream = ("127.0.0.1", server.port, "Basic abc")
    proxy.policy.upstream_proxies = {"http": upstream, "https": upstream}
    assert proxy.exchange(format_request("GET", "http://missing.test/a")).endswith(b"outside\n")
    request = format_request("CONNECT", "missing.test:443")
    response = proxy.exchange(request + format_request("GET", "/b", "Connection: close"))
    assert response.startswith(TUNNEL_OPENED) and response.endswith(b"outside\n")
    assert b" 403 " in proxy.exchange(format_request("CONNECT", "other.test:443"))
    expected = ["GET http://missing.test/a", "CONNECT missing.test:443", "GET /b"]
    assert server.get_request_lines() == expected
    authorizations = [headers["Proxy-Authorization"] for _, headers in server.requests]
    assert authorizations == ["Basic abc", "Basic abc", None]


def test_refused_upstream_tunnel_relays_nothing(proxy, server):
    server.tunnel_status = 407
    proxy.policy.upstream_proxies = {"https": ("127.0.0.1", server.port, "")}
    request = format_request("CONNECT", "api.test:443") + format_request(
        "GET", "http://other.test/"
    )
    assert b"answered with status 407" in proxy.exchange(request)
    assert server.get_request_lines() == ["CONNECT api.test:443"]
