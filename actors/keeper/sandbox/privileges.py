"""Closes the ways out of a sandbox that its namespaces leave open."""

import errno
import os
import socket
import struct

from corral.actors.keeper import linux

_CAP_SETFCAP = 31
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")  # bubblewrap mounts the host's

# For each machine: its AUDIT_ARCH, and the numbers of socket(2) and add_key(2).
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 41, 248),
    "aarch64": (0xC00000B7, 198, 217),
    "riscv64": (0xC00000F3, 198, 217),
    "ppc64le": (0xC0000015, 326, 269),
}
_IO_URING_SETUP = 425
_X32_BIT = 0x40000000
# Classic BPF, and offsets in `struct seccomp_data`.
_INSTRUCTION = struct.Struct("=HBBI")  # opcode, jump if true, jump if false, operand
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _FIRST_ARGUMENT_OFFSET = 0, 4, 16
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_DENY = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)


def are_cgroups_protected() -> bool:
    """Whether the kernel stops a nested sandbox from freezing or killing its keeper's cgroup."""
    with open("/proc/self/mounts", "rb") as file:
        options = [line.split()[3] for line in file if line.split()[2].startswith(b"cgroup")]
    return bool(options) and all(b"nsdelegate" in option for option in options)


def drop_privileges(allows_cgroup_namespaces: bool) -> None:
    """Called in a fork that has entered the sandbox, and still has every capability in it."""
    if not allows_cgroup_namespaces:  # only in a new one can a process mount its cgroup
        with open("/proc/sys/user/max_cgroup_namespaces", "wb") as file:
            file.write(b"0")
    is_root = os.getuid() == 0
    if is_root:
        _protect_kernel_files()
    # Root needs CAP_SETFCAP to map its own id in a nested sandbox.
    linux.drop_capabilities(kept=[_CAP_SETFCAP] if is_root else [])
    linux.install_seccomp_filter(_build_seccomp_filter())


def _protect_kernel_files() -> None:
    """Root owns these, so it needs no capability to write them or to change their mode."""
    with os.scandir("/proc") as entries:
        paths = [
            entry.path for entry in entries if not (entry.name.isdigit() or entry.is_symlink())
        ]
    for path in (*paths, *(f"/dev/{name}" for name in _DEVICES)):
        linux.mount_read_only(path)


def _build_seccomp_filter() -> bytes:
    """Deny the kernel's keyrings and vsock, which no namespace isolates.

    io_uring and the system calls of other architectures are denied because they would bypass that.
    """
    machine = os.uname().machine
    if machine not in _SYSTEM_CALLS:
        raise OSError(errno.ENOSYS, f"it supports only {', '.join(_SYSTEM_CALLS)}, not {machine}")
    architecture, socket_call, add_key = _SYSTEM_CALLS[machine]
    program = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_JUMP_IF_EQUAL, 1, 0, architecture), _DENY]
    program += [(_LOAD, 0, 0, _NUMBER_OFFSET), (_JUMP_IF_AT_LEAST, 0, 1, _X32_BIT), _DENY]
    for number in (add_key, add_key + 1, add_key + 2, _IO_URING_SETUP):  # request_key, keyctl
        program += [(_JUMP_IF_EQUAL, 0, 1, number), _DENY]
    program += [(_JUMP_IF_EQUAL, 1, 0, socket_call), _ALLOW]
    program += [(_LOAD, 0, 0, _FIRST_ARGUMENT_OFFSET), (_JUMP_IF_EQUAL, 0, 1, socket.AF_VSOCK)]
    return b"".join([_INSTRUCTION.pack(*instruction) for instruction in (*program, _DENY, _ALLOW)])
