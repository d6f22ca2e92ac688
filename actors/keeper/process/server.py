"""The fork server: one keeper for each connection. It is stateless, so it may be killed safely."""

import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress

from corral.actors.keeper import cgroup, linux, wire
from corral.actors.keeper.process.lifecycle import run_keeper
lazy from corral.actors.keeper.sandbox.running import spawn_in_sandbox


def serve(
    keepers_directory: str, sandboxes_directory: str, listen_fd: int, control_fd: int
) -> None:
    if error_message := linux.find_missing_feature():
        error_json = f'{{"code": "unsupported_platform", "message": "{error_message}"}}\n'
        os.write(control_fd, error_json.encode())
        os._exit(1)
    listener = socket.socket(fileno=listen_fd)
    listener.setblocking(False)
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        boot = file.read().decode().strip()
    cgroup_parent = cgroup.get_own_directory()
    os.chdir("/")
    os.umask(0o077)
    linux.set_process_name(b"corral-forks")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the keepers
    poller = select.poll()
    poller.register(listen_fd, select.POLLIN)
    poller.register(control_fd, select.POLLIN)
    gc.freeze()  # a collection in a keeper would otherwise copy every page that it shares
    with suppress(BrokenPipeError):  # the supervisor has exited; the loop below detects that
        os.write(control_fd, b"\n")

    is_sandbox_imported = False
    while control_fd not in dict(poller.poll()):
        if not is_sandbox_imported and os.path.isdir(sandboxes_directory):
            # In a home that uses sandboxes, this saves each keeper the import of 15 modules.
            _ = spawn_in_sandbox  # resolves the lazy import
            gc.freeze()
            is_sandbox_imported = True
        try:
            stream, _ = listener.accept()
        except BlockingIOError, ConnectionError:
            continue
        with stream:
            if _fork_keeper(stream):
                try:
                    run_keeper(stream, keepers_directory, boot, cgroup_parent)
                finally:
                    os._exit(0)  # never return into the server's loop
    os._exit(0)


def _fork_keeper(stream: socket.socket) -> bool:
    """Return True in the child. If fork fails, send FORK_FAILED, and the client retries."""
    try:
        return os.fork() == 0
    except OSError as error:
        print(f"Cannot fork a keeper: {error.strerror}.", file=sys.stderr, flush=True)
        connection = wire.Connection(stream)
        connection.queue_frame(wire.FORK_FAILED, wire.FORK_FAILED_BODY.pack(error.errno))
        connection.flush()
        return False
