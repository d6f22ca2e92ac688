"""Opens the proxy's outbound connections, if the policy allows them."""

import socket
lazy import ipaddress

from corral.actors.keeper.sandbox.network_policy import NetworkPolicy
from corral.protocol.api.host_patterns import format_pattern, is_covered

LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")
_CONNECT_TIMEOUT_S = 30
_FALLBACK_TIMEOUT_S = 2  # if another address remains, as where IPv6 packets are dropped
_NAT64_PREFIX = bytes.fromhex("0064ff9b") + bytes(8)


class BlockedError(Exception):
    def __init__(self, address: str | None = None) -> None:
        self.address = address  # the private address to which an allowed host resolves


def open_connection(
    policy: NetworkPolicy, host: str, port: int, is_tunnel: bool
) -> tuple[socket.socket, str | None]:
    """Return a socket and, if its peer is an upstream proxy, that proxy's authorization."""
    target = format_pattern(host, port)
    is_trusted = is_covered(target, policy.trusted_hosts)
    if not (is_trusted or is_covered(target, policy.allowed_hosts)):
        raise BlockedError  # before the lookup, since a DNS query can carry data
    upstream_proxies = {} if is_covered(target, policy.direct_hosts) else policy.upstream_proxies
    # Node.js tunnels plain HTTP too.
    upstream = upstream_proxies.get("https" if is_tunnel and port != 80 else "http")
    try:
        addresses = resolve_host(host)
    except socket.gaierror:
        if not upstream:  # behind a proxy, public names often do not resolve
            raise
        addresses = []
    refused_addresses = [
        address
        for address in addresses
        if not (is_trusted or is_covered(format_pattern(address, port), policy.allowed_hosts))
        and is_private(address)
    ]
    addresses = [address for address in addresses if address not in refused_addresses]
    if refused_addresses and (upstream or not addresses):  # an upstream proxy may choose any
        raise BlockedError(refused_addresses[0])
    if not upstream:
        return connect_first(addresses, port), None
    upstream_host, upstream_port, authorization = upstream
    return connect_first(resolve_host(upstream_host), upstream_port), authorization


def resolve_host(host: str) -> list[str]:
    if host == "localhost":  # /etc/hosts may list only one of them
        return list(LOOPBACK_ADDRESSES)
    # A str would load the idna codec.
    entries = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in entries))


def is_private(address: str) -> bool:
    """Whether `address` is outside the public internet, or belongs to this machine."""
    ip = ipaddress.ip_address(address)
    if ip.packed.startswith(_NAT64_PREFIX):
        ip = ipaddress.ip_address(ip.packed[-4:])
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return not ip.is_global or ip.is_multicast or _is_own_address(str(ip))


def connect_first(addresses: list[str], port: int) -> socket.socket:
    """Connect to the first of the numeric `addresses` that accepts, with no second lookup."""
    *earlier_addresses, last_address = addresses
    for address in earlier_addresses:
        try:
            return _connect(address, port, _FALLBACK_TIMEOUT_S)
        except OSError:
            continue
    return _connect(last_address, port, _CONNECT_TIMEOUT_S)


def _connect(address: str, port: int, timeout_s: float) -> socket.socket:
    stream = socket.socket(get_family(address))
    try:
        stream.settimeout(timeout_s)
        stream.connect((address, port))
    except OSError:
        stream.close()
        raise
    stream.settimeout(None)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return stream


def _is_own_address(address: str) -> bool:
    """Connecting a UDP socket sends nothing. The route to a local address has it as its source."""
    try:
        with socket.socket(get_family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            return bool(probe.getsockname()[0] == address)
    except OSError:
        return False


def get_family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
