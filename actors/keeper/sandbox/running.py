"""A running sandbox, in its keeper.

bubblewrap creates the namespaces, and runs only a placeholder in them. The command enters them as
the keeper's own child, so that its pipes, signals and exit code are those of an unconfined command.
"""

import os
import select
import signal
from contextlib import suppress
from functools import partial

from corral.actors.keeper import command, linux, process_tree
from corral.actors.keeper.records import KeeperStatus, LaunchSpec
from corral.actors.keeper.resources import ResourceSettings
from corral.actors.keeper.sandbox import bubblewrap, mount_check, namespaces, network, privileges
from corral.actors.keeper.sandbox.placeholders import Placeholders
from corral.actors.keeper.sandbox_spec import SandboxSpec
from corral.actors.keeper.service import Service
from corral.actors.keeper.spool import SpoolWriter
lazy from corral.actors.keeper.sandbox import delegation
lazy from corral.actors.keeper.sandbox.logins import LoginWatcher

_TEARDOWN_TIMEOUT_MS = 500


def spawn_in_sandbox(
    launch: LaunchSpec, stdio: tuple[int, int, int], status: KeeperStatus, spool: SpoolWriter
) -> tuple[int, list[Service]]:
    """Return the command's pid and the sandbox's services, or raise LaunchError."""
    assert launch.sandbox
    command.change_directory(launch.cwd)  # its error is clearer than bubblewrap's
    os.chdir("/")
    placeholders = Placeholders()
    try:
        sandbox = RunningSandbox(launch.sandbox, status, placeholders)
        # A client that finds a killed keeper and no `init_pid` assumes that nothing has run.
        if not spool.save_status(status.pack()):
            raise command.LaunchError(
                command.START_FAILED, "Cannot write the keeper's status. Free some disk space."
            )
        return sandbox.spawn(launch, stdio), sandbox.services
    except command.LaunchError:
        _kill_bubblewrap()
        placeholders.remove()
        raise


def _kill_bubblewrap() -> None:
    """Empty the tree, as the exit record of a failed launch asserts."""
    keeper = process_tree.read_process(os.getpid())
    with suppress(ChildProcessError):
        while keeper:
            for process in process_tree.walk_tree(keeper):
                process.send_signals(signal.SIGKILL)
            os.wait()


class RunningSandbox(Service):
    def __init__(self, spec: SandboxSpec, status: KeeperStatus, placeholders: Placeholders) -> None:
        """Create the sandbox, and record its init process in `status`. Raise LaunchError."""
        self._spec = spec
        self._status = status
        self._placeholders = placeholders
        self._straggler_fd = -1  # the pidfd of a process that has outlived the command
        self.services: list[Service] = [self]
        if spec.logins:
            self.services.append(LoginWatcher(spec.logins, status))
        try:
            placeholders.create(spec.placeholders)
        except OSError as error:
            message = f"Cannot reserve {error.filename}: {error.strerror}. Check it, and retry."
            raise command.LaunchError(bubblewrap.SANDBOX_UNAVAILABLE, message) from None
        try:
            monitor_pid = self._start_bubblewrap()
            self._monitor_fd = linux.pidfd_open(monitor_pid)
            monitor = process_tree.read_process(monitor_pid)
            self._init, self._placeholder = process_tree.walk_tree(monitor) if monitor else []
        except OSError as error:
            raise bubblewrap.make_setup_error(error.strerror or "") from None
        mount_ids = placeholders.get_file_ids() | spec.mount_ids
        if path := mount_check.find_wrong_mount(self._placeholder.pid, mount_ids):
            message = f"{path} was replaced while the sandbox was starting. Check it, and retry."
            raise command.LaunchError(bubblewrap.SANDBOX_UNAVAILABLE, message)
        status.init_pid, status.init_ticks = self._init.pid, self._init.start_ticks

    def spawn(self, launch: LaunchSpec, stdio: tuple[int, int, int]) -> int:
        """Start the command in the sandbox, and return its pid."""
        ResourceSettings(launch)  # raising a hard limit needs the keeper's own privileges
        allows_cgroup_namespaces = privileges.are_cgroups_protected()
        # Resolved here, because no module can be imported inside the sandbox.
        bind_delegation = delegation.bind_listener if self._spec.delegation_command else None

        def spawn_command() -> namespaces.SpawnResult:
            listeners = [] if self._spec.network_source else network.bind_listeners(self._spec)
            if bind_delegation:
                listeners.append(bind_delegation())
            privileges.drop_privileges(allows_cgroup_namespaces)
            return command.spawn(launch, stdio), listeners

        init = (self._init.pid, self._init.start_ticks)
        pid, listeners = namespaces.spawn_inside(init, spawn_command)
        if server := self._spec.delegation_command:
            self.services.append(
                delegation.DelegationService(listeners.pop(), server, launch, self._status)
            )
        self.services += network.create_services(self._spec, listeners)
        return pid

    def register(self, poller: select.poll) -> None:
        if self._straggler_fd >= 0:
            poller.register(self._straggler_fd, select.POLLIN)

    def handle_ready_fds(self, ready_fds: dict[int, int]) -> None:
        if self._straggler_fd in ready_fds:
            os.close(self._straggler_fd)
            self._straggler_fd = -1
            self.handle_command_exit()

    def handle_command_exit(self) -> None:
        """End the sandbox after its last process, so that each has its full grace period."""
        while self._straggler_fd < 0:
            pids = {process.pid for process in process_tree.walk_tree(self._init)}
            if not (pids := pids - {self._placeholder.pid}):
                self._init.send_signals(signal.SIGKILL)
                # Otherwise bubblewrap would be reported as a process that had to be terminated.
                poller = select.poll()
                poller.register(self._monitor_fd, select.POLLIN)
                poller.poll(_TEARDOWN_TIMEOUT_MS)
                return
            with suppress(ProcessLookupError, FileNotFoundError):
                self._straggler_fd = linux.pidfd_open(pids.pop())

    def close(self) -> None:
        self._placeholders.remove()

    def _start_bubblewrap(self) -> int:
        source = self._spec.network_source
        argv = bubblewrap.build_argv(self._spec.mount_arguments, joins_network=bool(source))
        fds = namespaces.open_namespaces(source, ["net"]) if source else {}
        pid = bubblewrap.spawn(argv, partial(namespaces.enter_namespaces, fds))
        for fd in fds.values():
            os.close(fd)
        return pid
