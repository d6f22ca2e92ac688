"""Binary records that a keeper and its client exchange, on the connection and in files."""

import os
import struct

from corral.actors.keeper.wire import pack_fields, unpack_fields
lazy from corral.actors.keeper.sandbox_spec import SandboxSpec

ASK, TERMINATE, KILL = 1, 2, 3  # stop levels; 0 is "not stopping"
DEADLINE, LEASE, MEMORY, PROCESSES = 1, 2, 3, 4  # the limit that has expired; 0 is "none"
TAIL, MERGED, MARKED = 0, 1, 2  # stderr modes

_STATUS = struct.Struct("<QQQQQQIi?BB?QQQQ?IQ")
_LAUNCH = struct.Struct("<HddB")
_RLIMIT = struct.Struct("<BQQ")  # resource, soft limit, hard limit


class KeeperIdentity:
    """Distinguishes a keeper from a later process that reuses its pid."""

    def __init__(self, pid: int, start_ticks: int, boot: str, cgroup: str | None) -> None:
        self.pid = pid
        self.start_ticks = start_ticks
        self.boot = boot
        self.cgroup = cgroup

    def pack(self) -> bytes:
        fields = (str(self.pid), str(self.start_ticks), self.boot, self.cgroup or "")
        return pack_fields(map(os.fsencode, fields))

    @classmethod
    def unpack(cls, data: bytes) -> KeeperIdentity:
        pid, start_ticks, boot, cgroup = map(os.fsdecode, unpack_fields(data))
        return cls(int(pid), int(start_ticks), boot, cgroup or None)


class LaunchSpec:
    """The command to run. It contains the caller's environment, so it is never stored."""

    def __init__(
        self,
        process: str,
        argv: list[bytes],
        cwd: bytes,
        environ: dict[bytes, bytes],
        umask: int,
        grace_periods_s: tuple[float, float],
        stderr: int = TAIL,
        rlimits: tuple[tuple[int, int, int], ...] = (),
        niceness: int | None = None,
    ) -> None:
        self.process = process
        self.argv = argv
        self.cwd = cwd
        self.environ = environ
        self.umask = umask
        self.grace_periods_s = grace_periods_s
        self.stderr = stderr
        self.rlimits = rlimits
        self.niceness = niceness
        self.sandbox: SandboxSpec | None = None

    def pack(self) -> bytes:
        fixed_fields = _LAUNCH.pack(self.umask, *self.grace_periods_s, self.stderr)
        packed_lists = map(pack_fields, (self.argv, self.environ.keys(), self.environ.values()))
        rlimits = b"".join([_RLIMIT.pack(*rlimit) for rlimit in self.rlimits])
        niceness = b"" if self.niceness is None else b"%d" % self.niceness
        process = os.fsencode(self.process)
        sandbox = self.sandbox.pack() if self.sandbox else b""
        return pack_fields(
            (fixed_fields, process, self.cwd, *packed_lists, rlimits, niceness, sandbox)
        )

    @classmethod
    def unpack(cls, data: bytes) -> LaunchSpec:
        fixed_fields, process, cwd, *packed_lists, rlimits, niceness, sandbox = unpack_fields(data)
        umask, interrupt_s, terminate_s, stderr = _LAUNCH.unpack(fixed_fields)
        argv, names, values = map(unpack_fields, packed_lists)
        environ = dict(zip(names, values, strict=True))
        grace_periods_s = (interrupt_s, terminate_s)
        resources = (tuple(_RLIMIT.iter_unpack(rlimits)), int(niceness) if niceness else None)
        self = cls(
            os.fsdecode(process), argv, cwd, environ, umask, grace_periods_s, stderr, *resources
        )
        self.sandbox = SandboxSpec.unpack(sandbox) if sandbox else None
        return self


class KeeperStatus:
    """A snapshot of a keeper's state. Each supersedes the previous one, which may be dropped.

    Offsets count bytes from the start of stdout.
    """

    def __init__(self) -> None:
        self.end_offset = 0  # the spool holds the output from start_offset to end_offset
        self.start_offset = 0
        self.changed_offset = 0  # the output offset at the last state change; may exceed end_offset
        self.expired_offset = 0  # the output offset at the expiry; may exceed end_offset
        self.written = 0
        self.start_ticks = 0  # of the command
        self.pid = 0
        self.exit_code = 0
        self.exited = False
        self.stop_level = 0
        self.expired = 0
        self.output_closed = False
        self.cpu_ms = 0
        self.peak_memory_bytes = 0
        self.exceeded_limit = 0  # if `expired` is MEMORY or PROCESSES
        self.exceeded_peak = 0
        self.is_sandboxed = False
        # The sandbox's process 1, whose exit proves it empty. Stored before the command runs.
        self.init_pid = 0
        self.init_ticks = 0

    def pack(self) -> bytes:
        return _STATUS.pack(
            self.end_offset, self.start_offset, self.changed_offset, self.expired_offset,
            self.written, self.start_ticks, self.pid, self.exit_code, self.exited,
            self.stop_level, self.expired, self.output_closed, self.cpu_ms,
            self.peak_memory_bytes, self.exceeded_limit, self.exceeded_peak,
            self.is_sandboxed, self.init_pid, self.init_ticks,
        )  # fmt: skip

    @classmethod
    def unpack(cls, data: bytes) -> KeeperStatus:
        """The fields that a status of an earlier version lacks are zero."""
        self = cls.__new__(cls)
        (
            self.end_offset, self.start_offset, self.changed_offset, self.expired_offset,
            self.written, self.start_ticks, self.pid, self.exit_code, self.exited,
            self.stop_level, self.expired, self.output_closed, self.cpu_ms,
            self.peak_memory_bytes, self.exceeded_limit, self.exceeded_peak,
            self.is_sandboxed, self.init_pid, self.init_ticks,
        ) = _STATUS.unpack(data.ljust(_STATUS.size, b"\0"))  # fmt: skip
        return self

    def get_reported_state(self) -> tuple[int, bool, int, int, bool]:
        """Return the fields whose changes are reported to the owner."""
        return self.pid, self.exited, self.stop_level, self.expired, self.output_closed


class ExitRecord:
    """The final record of a tree that is proven empty."""

    def __init__(
        self,
        status: KeeperStatus,
        stderr: bytes = b"",
        unspooled_output: bytes = b"",
        failure: tuple[str, str] | None = None,
        swept: bool = False,
    ) -> None:
        self.status = status
        self.stderr = stderr
        self.unspooled_output = unspooled_output  # the tail of stdout, if the spool was full
        self.failure = failure  # an error code and a message, if the launch failed
        self.swept = swept  # written by a client that emptied a killed keeper's cgroup

    def pack(self) -> bytes:
        failure = [text.encode(errors="replace") for text in self.failure or ()]
        fields = (self.status.pack(), self.stderr, self.unspooled_output, bytes([self.swept]))
        return pack_fields((*fields, *failure))

    @classmethod
    def unpack(cls, data: bytes) -> ExitRecord:
        status, stderr, unspooled_output, swept, *strings = unpack_fields(data)
        failure = (strings[0].decode(), strings[1].decode()) if strings else None
        return cls(KeeperStatus.unpack(status), stderr, unspooled_output, failure, bool(swept[0]))
