"""The I/O actor that runs the built-in checks, each in a child process.

Unlike a thread, a process can be killed: at a cancel, or when a schema's pattern never finishes.
"""

import os
import subprocess
import sys
from functools import partial
from typing import assert_never
lazy from concurrent.futures import Future

import msgspec

from corral.actors.keeper.client.launch_spec import REPOSITORY_VARIABLES
from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.actors.session import errors
from corral.actors.session.check_messages import BuiltInCheck, CheckFinished, RunCheck, StopCheck
from corral.protocol.messages.base import get_session_address
from corral.protocol.storage.home import Home
lazy from corral.actors.session.io import repository

TIMEOUTS_S: dict[BuiltInCheck, float] = {
    "schema": 30,
    "answer": 30,
    "baseline": 900,
    "changes": 900,
}
_CHECK_ARGV = (sys.executable, "-P", "-m", "corral.actors.session.checks")

# The worker spawns the process, because that blocks.
type _Launch = Future[subprocess.Popen[bytes]]


class CheckRunner(IOActor):
    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context = context
        self._home = home
        self._launches: dict[str, _Launch] = {}  # by agent
        self._valid_schema: str | None = None  # the latest: a batch's tasks often share one

    def handle(self, message: RunCheck | StopCheck) -> None:
        match message:
            case RunCheck(agent_id):
                launch = self._launches[agent_id] = Future()
                self._context.run_in_worker(
                    partial(self._run_check, message, launch),
                    partial(self._send_reply, agent_id, launch),
                )
            case StopCheck(agent_id):
                self._stop_check(agent_id)
            case _:
                assert_never(message)

    def close(self) -> None:
        for agent_id in list(self._launches):
            self._stop_check(agent_id)

    def _stop_check(self, agent_id: str) -> None:
        if launch := self._launches.pop(agent_id, None):
            launch.add_done_callback(_kill_process)

    def _send_reply(self, agent_id: str, launch: _Launch, reply: CheckFinished) -> None:
        if self._launches.get(agent_id) is launch:
            del self._launches[agent_id]
            self._context.send(get_session_address(agent_id), reply)

    def _run_check(self, request: RunCheck, launch: _Launch) -> CheckFinished:
        # These two are never killed: git would leave its lock files.
        if request.check == "import":
            return repository.import_refs(request, self._home)
        if request.check == "export":
            return repository.export_commits(request, self._home)
        if request.check == "schema" and request.schema == self._valid_schema:
            return CheckFinished(request.number)
        home, pipe, timeout_s = self._home, subprocess.PIPE, TIMEOUTS_S[request.check]
        directories = home.agents, home.keepers, home.state, home.worktrees, home.archives
        argv = [*_CHECK_ARGV, *map(str, (os.getpid(), *directories))]
        environ = {name: os.environb[name] for name in os.environb.keys() - REPOSITORY_VARIABLES}
        try:
            with subprocess.Popen(
                argv, stdin=pipe, stdout=pipe, stderr=pipe, env=environ
            ) as process:
                launch.set_result(process)
                try:
                    stdout, stderr = process.communicate(msgspec.json.encode(request), timeout_s)
                finally:
                    process.kill()
            if process.returncode == 0:
                reply = msgspec.json.decode(stdout, type=CheckFinished)
                if request.check == "schema" and reply.failure is None:
                    self._valid_schema = request.schema
                return reply
            last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2][:500]
            cause = last_line or f"its process exited with status {process.returncode}"
        except subprocess.TimeoutExpired:
            cause = f"it took more than {timeout_s:g} s"
        except (OSError, ValueError) as error:
            cause = str(error)
        return CheckFinished(request.number, errors.build_check_not_run(request.check, cause))


def _kill_process(launch: _Launch) -> None:
    launch.result().kill()
