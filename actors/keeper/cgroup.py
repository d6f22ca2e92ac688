"""A cgroup (v2) for each keeper, so that its tree can be killed even if the keeper has died."""

import os
from contextlib import suppress


def get_own_directory() -> str | None:
    """Return the directory of this process's cgroup, or None if cgroups are absent or disabled."""
    if os.environ.get("CORRAL_CGROUP") == "off":
        return None
    with suppress(OSError):
        paths = [line[3:] for line in _read_lines("/proc/self/cgroup") if line.startswith("0::")]
        for line in _read_lines("/proc/self/mountinfo"):
            if paths and " - cgroup2 " in line:
                root, mount_point = map(_unescape_field, line.split(" ")[3:5])
                relative_path = os.path.relpath(paths[0], root)
                if ".." not in relative_path.split("/") + paths[0].split("/"):
                    return os.path.normpath(f"{mount_point}/{relative_path}")
    return None


def can_create_cgroup() -> bool:
    """Whether keepers started from this process's cgroup can create their own."""
    parent = get_own_directory()
    if parent is None or not os.access(f"{parent}/cgroup.procs", os.W_OK):
        return False
    path = make_path(parent, os.getpid(), 0)
    try:
        os.mkdir(path)
    except OSError:
        return False
    try:
        return os.path.exists(f"{path}/cgroup.kill")
    finally:
        remove(path)


def make_path(parent: str, pid: int, start_ticks: int) -> str:
    return f"{parent}/corral-{pid}-{start_ticks}"


def enter(path: str) -> bool:
    """Create the cgroup and move this process into it, which can take many milliseconds."""
    with suppress(OSError):
        os.mkdir(path)
        if os.path.exists(f"{path}/cgroup.kill") and _write_file(f"{path}/cgroup.procs", b"0"):
            return True
        os.rmdir(path)
    return False


def leave(path: str) -> bool:
    return _write_file(f"{os.path.dirname(path)}/cgroup.procs", b"0")


def kill(path: str) -> None:
    """SIGKILL every member atomically, regardless of its owner or fork rate."""
    _write_file(f"{path}/cgroup.kill", b"1")


def has_members(path: str) -> bool:
    """Unlike `is_populated`, this does not count a process in the last steps of its exit."""
    try:
        return any(_read_lines(f"{path}/cgroup.procs"))
    except FileNotFoundError:
        return False


def is_populated(path: str) -> bool:
    try:
        return "populated 1" in _read_lines(f"{path}/cgroup.events")
    except FileNotFoundError:
        return False


def remove(path: str) -> None:
    """Remove an empty cgroup and its child cgroups."""
    for directory, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            os.rmdir(directory)


def _read_lines(path: str) -> list[str]:
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).split("\n")


def _write_file(path: str, value: bytes) -> bool:
    try:
        with open(path, "wb", buffering=0) as file:
            file.write(value)
    except OSError:
        return False
    return True


def _unescape_field(field: str) -> str:
    """Undo mountinfo's octal escapes."""
    first, *rest = field.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)
