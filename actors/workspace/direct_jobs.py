"""Runs a job as a plain child process. A keeper needs disk space, and `gc` must run without any."""

import contextlib
import fcntl
import functools
import os
import signal
import subprocess

from corral.actors.keeper.client.launch_spec import LaunchResolver
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.messages.base import JOBS
from corral.protocol.messages.keepers import Output, Start, TreeExited
from corral.protocol.storage.home import Home

_READ_BYTES = 1 << 16
_STDERR_TAIL_BYTES = 2000


class DirectJobs:
    """Reports to JOBS with Output and TreeExited, as a keeper does. A job ends with the daemon."""

    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context = context
        self._launch_resolver = LaunchResolver(home)
        self._resources: dict[str, contextlib.ExitStack] = {}  # by process name

    def start_job(self, start: Start) -> None:
        with contextlib.ExitStack() as resources:
            try:
                child = self._spawn_child(start, resources)
            except OSError as error:
                message = f"Cannot start a process for `gc`: {error.strerror}. Repeat the request."
                error_info = ErrorInfo(ErrorCode.WORKSPACE_FAILED, message)
                self._context.send(
                    JOBS, TreeExited(start.process, "empty", False, problem=error_info)
                )
                return
            assert child.stdout
            fd = child.stdout.fileno()
            self._context.watch(fd, functools.partial(self._read_output, start.process, child))
            resources.callback(self._context.watch, fd, None)
            self._resources[start.process] = resources.pop_all()

    def close(self) -> None:
        while self._resources:
            self._resources.popitem()[1].close()

    def _spawn_child(
        self, start: Start, resources: contextlib.ExitStack
    ) -> subprocess.Popen[bytes]:
        read_fd, write_fd = os.pipe()
        resources.callback(os.close, write_fd)
        with open(read_fd, "rb") as stdin:
            child = subprocess.Popen(
                start.arguments,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=start.cwd,
                env=self._get_environment(start),
                start_new_session=True,
            )
            resources.enter_context(child)
            resources.callback(_kill_group, child)
            # If this process dies, the pipe closes and SIGIO terminates the child's process group.
            fcntl.fcntl(stdin, fcntl.F_SETOWN, -child.pid)
            fcntl.fcntl(stdin, fcntl.F_SETFL, os.O_ASYNC)
        return child

    def _get_environment(self, start: Start) -> dict[bytes, bytes]:
        try:
            return self._launch_resolver.resolve(start, None).environ
        except CorralError:  # on a full disk, the caller's environment was not stored
            return {name: value for name, value in os.environb.items() if name[:4] != b"GIT_"}

    def _read_output(self, process: str, child: subprocess.Popen[bytes]) -> None:
        assert child.stdout and child.stderr
        if data := os.read(child.stdout.fileno(), _READ_BYTES):
            self._context.send(JOBS, Output(process, data, 0, 0))
            return
        _kill_group(child)
        stderr = child.stderr.read()[-_STDERR_TAIL_BYTES:].decode(errors="replace")
        self._resources.pop(process).close()
        self._context.send(JOBS, TreeExited(process, "empty", stderr=stderr))


def _kill_group(child: subprocess.Popen[bytes]) -> None:
    """Call it before `child` is reaped: until then no other group can have its id."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
