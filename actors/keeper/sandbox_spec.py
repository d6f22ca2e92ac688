"""What a keeper needs to create a sandbox. Like LaunchSpec, it is never stored."""

import marshal


class SandboxSpec:
    """Each field holds only built-in types, which `marshal` packs."""

    def __init__(self) -> None:
        self.mount_arguments: list[str] = []
        self.mount_ids: dict[str, tuple[int, int]] = {}  # see mount_check
        self.placeholders: list[str] = []  # see placeholders.py
        self.logins: list[tuple[str, str, str]] = []  # see logins.LoginPaths
        # The argv and environment of `corral mcp`.
        self.delegation_command: tuple[tuple[str, ...], dict[str, str]] | None = None
        self.network: dict[str, object] = {}  # the fields of a NetworkPolicy
        # The pid and start ticks of a process whose network namespace is joined. None creates one.
        self.network_source: tuple[int, int] | None = None

    def pack(self) -> bytes:
        return marshal.dumps(vars(self))

    @classmethod
    def unpack(cls, data: bytes) -> SandboxSpec:
        self = cls()
        vars(self).update(marshal.loads(data))
        return self
