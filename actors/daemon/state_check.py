"""Checks that the state directory is fit for a daemon, at its start and while it runs."""

import os
from collections.abc import Iterable
from pathlib import Path

from corral.protocol.errors import Code, CorralError
from corral.protocol.home import Home
from corral.protocol.paths import get_file_id

# Another machine can open these, and neither shares the WAL's memory nor sees its locks in time.
_NETWORK_FILE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "afs", "ceph", "lustre", "gpfs", "beegfs", "gfs2", "ocfs2"}
    | {"fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.juicefs"}
    | {"fuse.s3fs", "fuse.rclone", "fuse.gcsfuse"}
)


class RuntimeFiles:
    """The locks, sockets and directories that a daemon made, and that others need to reach it."""

    def __init__(self, home: Home, lock_fd: int) -> None:
        self._run_directory = home.run
        self._names = set(os.listdir(home.run))
        self._file_ids = {path: get_file_id(path) for path in (home.callers, home.keepers)}
        self._file_ids |= {home.agents: get_file_id(home.agents)}
        self._file_ids |= {home.daemon_lock: get_file_id(lock_fd)}

    def are_intact(self, socket_names: Iterable[str]) -> bool:
        """`socket_names` are required, because one may be removed before it is first listed."""
        try:
            earlier_names, self._names = self._names, set(os.listdir(self._run_directory))
        except FileNotFoundError:
            return False
        expected_names = earlier_names | {f"{name}.sock" for name in socket_names}
        return expected_names <= self._names and all(
            get_file_id(path) == file_id for path, file_id in self._file_ids.items()
        )


def refuse_network_file_system(journal: Path) -> None:
    mount_table = Path("/proc/self/mounts").read_bytes()
    file_system = find_file_system_type(os.path.realpath(journal), mount_table)
    if file_system in _NETWORK_FILE_SYSTEMS:
        raise CorralError(
            Code.JOURNAL_UNUSABLE,
            f"The journal {journal} is on a network file system ({file_system}), where SQLite's "
            "write-ahead log is unsafe. Set XDG_STATE_HOME or CORRAL_HOME to a local directory, "
            "and move any existing state there.",
        )


def find_file_system_type(path: str, mount_table: bytes) -> str | None:
    """Return the type of the deepest mount above `path`. Of equal ones, the last is on top."""
    file_system, longest_length = None, 0
    for line in mount_table.splitlines():
        _, escaped_mount_point, mount_type, *_ = line.split(b" ")
        mount_point = escaped_mount_point.decode("unicode_escape").encode("latin-1").rstrip(b"/")
        prefix = mount_point + b"/"
        if os.fsencode(path).startswith(prefix) and len(prefix) >= longest_length:
            file_system, longest_length = mount_type.decode(), len(prefix)
    return file_system
