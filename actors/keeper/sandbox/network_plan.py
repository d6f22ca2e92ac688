"""Builds a launch's NetworkPolicy and sets its proxy variables. It runs in the daemon."""

import os
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import ip_address, ip_network
from itertools import count
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from corral.actors.keeper.records import LaunchSpec
from corral.actors.keeper.sandbox.network_policy import NetworkPolicy
from corral.actors.keeper.sandbox.provider_hosts import find_provider_hosts
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.host_patterns import format_pattern, split_pattern
from corral.protocol.config.file import Provider
from corral.protocol.storage.home import Home
from corral.protocol.storage.records import Sandbox

_PROXY_PORT = 61080  # above the ephemeral range, and no server's default
_LOCALHOST_ALIASES = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def plan_network(
    launch: LaunchSpec,
    sandbox: Sandbox,
    provider: Provider | None,
    caller_environ: Mapping[bytes, bytes],
    home: Home,
) -> dict[str, object]:
    """Return the fields of the policy. `launch.environ` must have been filtered."""
    policy = NetworkPolicy(keeper_directory=f"{home.keepers}/{launch.process}")
    provider_hosts = find_provider_hosts(
        provider, _decode_environ(launch.environ), list(map(os.fsdecode, launch.argv))
    )
    policy.allowed_hosts = (*sandbox.allow_hosts, *provider_hosts.api_hosts)
    policy.unreported_hosts = provider_hosts.unreported_hosts
    base_url_hosts = provider_hosts.base_url_hosts
    loopback_hosts = tuple(filter(_is_loopback, (*base_url_hosts, *sandbox.allow_hosts)))
    policy.trusted_hosts = (*base_url_hosts, *loopback_hosts)

    forwarded = _merge_forwarded_addresses(loopback_hosts)
    forwarded_ports = {split_pattern(address)[1] for address in forwarded}
    proxy_port = next(port for port in count(_PROXY_PORT) if port not in forwarded_ports)
    policy.listen_addresses = (f"127.0.0.1:{proxy_port}", *forwarded)

    caller_variables = _decode_environ(caller_environ)
    policy.upstream_proxies = dict(_list_upstream_proxies(caller_variables))
    no_proxy = caller_variables.get("no_proxy") or caller_variables.get("NO_PROXY", "")
    reachable_hosts = (*policy.allowed_hosts, *base_url_hosts)
    policy.direct_hosts = (*loopback_hosts, *_parse_no_proxy(no_proxy, reachable_hosts))

    h11_spec = find_spec("h11")
    assert h11_spec and h11_spec.origin
    policy.h11_path = str(Path(h11_spec.origin).parents[1])

    # The agent's own servers are in its namespace, which the proxy does not reach.
    local_hosts = (*_LOCALHOST_ALIASES, *(split_pattern(address)[0] for address in forwarded))
    proxy_url = f"http://{policy.listen_addresses[0]}"
    variables = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), proxy_url)
    variables["no_proxy"] = ",".join(dict.fromkeys(local_hosts))
    for name, value in variables.items():
        launch.environ[name.encode()] = launch.environ[name.upper().encode()] = value.encode()
    launch.environ.setdefault(b"NODE_USE_ENV_PROXY", b"1")
    return vars(policy)


def _decode_environ(environ: Mapping[bytes, bytes]) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in environ.items()}


def _is_loopback(pattern: str) -> bool:
    host, port = split_pattern(pattern)
    with suppress(ValueError):
        return port is not None and (host in _LOCALHOST_ALIASES or ip_address(host).is_loopback)
    return False


def _merge_forwarded_addresses(loopback_hosts: tuple[str, ...]) -> list[str]:
    """Return one address for each listener. That of `localhost` is bound to 127.0.0.1."""
    addresses = {host.replace("0.0.0.0:", "127.0.0.1:") for host in loopback_hosts}
    duplicates = {
        host.replace("localhost:", "127.0.0.1:") for host in addresses if "localhost:" in host
    }
    return sorted(addresses - duplicates)


def _list_upstream_proxies(
    variables: Mapping[str, str],
) -> Iterator[tuple[str, tuple[str, int, str]]]:
    for scheme in ("http", "https"):
        names = (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
        if name := next(filter(variables.get, names), None):
            yield scheme, _parse_proxy_url(name, variables[name].strip())


def _parse_proxy_url(name: str, value: str) -> tuple[str, int, str]:
    with suppress(ValueError):
        url = urlsplit(value if "://" in value else f"http://{value}")
        if url.scheme == "http" and url.hostname:
            credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
            authorization = f"Basic {b64encode(credentials).decode()}" if url.username else ""
            return url.hostname, url.port or 80, authorization
    # The value is not quoted, since it may contain a password.
    raise CorralError(
        ErrorCode.SANDBOX_UNAVAILABLE,
        f"The sandbox cannot use the proxy in {name}, which is not http://HOST:PORT. "
        f"Set {name} to an HTTP proxy, or unset it.",
    )


def _parse_no_proxy(value: str, reachable_hosts: tuple[str, ...]) -> Iterator[str]:
    """Yield patterns. As in curl, a name includes its subdomains, and an entry may be a range."""
    for entry in value.lower().replace(",", " ").split():
        try:
            network = ip_network(entry, strict=False)
        except ValueError:
            name = entry.lstrip("*.")
            yield from (name, f"*.{name}") if name else ("*",)
            continue
        for host, _ in map(split_pattern, reachable_hosts):
            with suppress(ValueError):
                if ip_address(host) in network:
                    yield format_pattern(host, None)
