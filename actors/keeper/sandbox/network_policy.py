"""What a sandbox may connect to. The daemon builds the policy, and the keeper enforces it."""


class NetworkPolicy:
    """Hosts are in the form of `host_patterns`. SandboxSpec carries the fields as a dict."""

    def __init__(self, **fields: object) -> None:
        # Inside the sandbox: the proxy's address, then those forwarded to the host's loopback.
        self.listen_addresses: tuple[str, ...] = ()
        self.allowed_hosts: tuple[str, ...] = ()
        self.trusted_hosts: tuple[str, ...] = ()  # allowed, even if they have a private address
        self.unreported_hosts: tuple[str, ...] = ()  # the agent's telemetry and update checks
        # The caller's own proxies, by scheme: the host, the port, and "" or Proxy-Authorization.
        self.upstream_proxies: dict[str, tuple[str, int, str]] = {}
        self.direct_hosts: tuple[str, ...] = ()  # these bypass `upstream_proxies`
        self.h11_path = ""  # for sys.path, since a keeper runs without site-packages
        self.keeper_directory = ""
        vars(self).update(fields)
