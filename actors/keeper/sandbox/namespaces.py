"""Spawns a process in the namespaces of a sandbox, as nsenter(1) does."""

import array  # noqa: F401 - socket.send_fds imports it, which would fail inside the sandbox
import fcntl
import marshal
import os
import socket
from collections.abc import Callable, Iterable

from corral.actors.keeper import linux, process_tree
from corral.actors.keeper.command import START_FAILED, LaunchError
from corral.actors.keeper.sandbox.bubblewrap import make_setup_error

# The network is first, because its owner may be an ancestor of the owner of the others.
_ALL_KINDS = ("net", "ipc", "uts", "pid", "mnt", "user")
_NS_GET_USERNS = 0xB701
_MAX_REPLY_BYTES = 64 << 10
_MAX_SOCKETS = 253  # SCM_MAX_FD

type SpawnResult = tuple[int, list[socket.socket]]  # a pid, and sockets for the keeper


def spawn_inside(init: tuple[int, int], spawn: Callable[[], SpawnResult]) -> SpawnResult:
    """Call `spawn` in a fork that has entered the namespaces of `init`, a pid and its start ticks.

    The fork exits at once, so the keeper, a subreaper, becomes the parent of what it has spawned.
    """
    receiver, sender = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with receiver:
        with sender:
            if (fork_pid := os.fork()) == 0:
                try:
                    enter_namespaces(open_namespaces(init, _ALL_KINDS))
                    pid, sockets = spawn()
                except LaunchError as error:
                    sender.send(marshal.dumps(error.failure))
                except OSError as error:
                    sender.send(marshal.dumps(make_setup_error(error.strerror or "").failure))
                else:
                    socket.send_fds(sender, [marshal.dumps(pid)], [s.fileno() for s in sockets])
                finally:
                    os._exit(0)
        data, fds, _, _ = socket.recv_fds(receiver, _MAX_REPLY_BYTES, _MAX_SOCKETS)
    os.waitpid(fork_pid, 0)
    if not data:  # not a LaunchError, which would assert that nothing has run
        raise ChildProcessError("The fork that enters the sandbox exited without a reply.")
    if isinstance(reply := marshal.loads(data), tuple):
        raise LaunchError(*reply)
    for fd in fds:
        os.set_inheritable(fd, False)
    return reply, [socket.socket(fileno=fd) for fd in fds]


def open_namespaces(init: tuple[int, int], kinds: Iterable[str]) -> dict[str, int]:
    """Return an fd for each of `kinds`."""
    try:
        return {kind: os.open(f"/proc/{init[0]}/ns/{kind}", os.O_RDONLY) for kind in kinds}
    finally:
        if not process_tree.is_alive(*init):  # checked afterwards, in case its pid was reused
            raise LaunchError(START_FAILED, "The sandbox has ended. Repeat the request.")


def enter_namespaces(fds: dict[str, int]) -> None:
    """Enter each namespace after the user namespace that owns it. This cannot be undone."""
    current_owner = os.stat("/proc/self/ns/user")
    for kind, fd in fds.items():
        owner_fd = fd if kind == "user" else fcntl.ioctl(fd, _NS_GET_USERNS)
        if not os.path.samestat(owner := os.fstat(owner_fd), current_owner):
            linux.enter_namespace(owner_fd)
            current_owner = owner
        if kind != "user":
            linux.enter_namespace(fd)
