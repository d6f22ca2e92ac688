"""With --hub, the clients' home is a hub, and the agents are on a host that has joined it."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from random import Random

from corral import Client, CorralError
from corral.protocol.hub.wire import LINK_TIMEOUT_S
from tests.support.tcp_proxy import TcpProxy

HOST = "host"  # the name of the host and of its home directory


class LinkFaultInjector:
    """Injects partitions and half-open connections between the hub and the host."""

    def __init__(self, root: Path, seed: int, proxy: TcpProxy) -> None:
        self.partition_count = 0
        self._host, self._proxy = Client(root / HOST), proxy
        self._rng = Random(f"{seed}/link")
        self._restore_time: float | None = None

    def inject_next(self) -> None:
        rng, now = self._rng, time.monotonic()
        if self._restore_time is None and rng.random() < 0.2:
            self.partition_count += 1
            rng.choice((self._proxy.disconnect, self._proxy.freeze))()
            self._restore_time = now + rng.choice((0.2, 0.2, 1, LINK_TIMEOUT_S + 1.5))
        elif self._restore_time and self._restore_time <= now:
            self.restore_link()
        self._start_host()

    def restore_link(self) -> None:
        self._restore_time = None
        self._proxy.restore()
        self._start_host()

    def _start_host(self) -> None:
        with suppress(CorralError):  # the host has no local client that would restart its daemon
            self._host.daemon_start()


@contextmanager
def join_host(root: Path, seed: int) -> Iterator[LinkFaultInjector]:
    (root / HOST / "config.toml").write_text((root / "home/config.toml").read_text())
    with Client(root / "home") as hub, Client(root / HOST) as host:
        proxy = TcpProxy(hub.hub_listen("tcp://127.0.0.1:0"))
        with closing(proxy):
            token = hub.hub_invite(HOST, endpoint=proxy.endpoint)
            host.hub_join(token, root=root / "work", allow_exec=True)
            yield LinkFaultInjector(root, seed, proxy)


def get_host_name(root: Path) -> str | None:
    return HOST if (root / HOST).exists() else None
