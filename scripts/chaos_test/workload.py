"""Threads that send concurrent requests for the same keys and agents, until stdin closes.

Run as `python -m scripts.chaos_test.workload ROOT SEED`. SEED determines each thread's random
choices, but not the interleaving of the threads.
"""

import itertools
import shlex
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import get_args

from msgspec.structs import replace

from corral import CorralError
from corral.protocol.api.results import Operation
from scripts.chaos_test.environment import build_agent_command
from scripts.chaos_test.recording_client import RecordingClient, Route, build_request_command
from scripts.chaos_test.records import (
    FALLBACK_PROVIDER,
    PRIMARY_PROVIDER,
    Action,
    FileKind,
    Request,
    Script,
    TurnOutage,
)
from scripts.chaos_test.repository import get_checkout

THREAD_COUNT = 16
AGENT_COUNT = 6  # agents that receive sends at the same time
WORKSPACE_COUNT = 4  # workspaces that are shared at the same time
ENDLESS_DURATION_S = 3000
SETUP_START_TIMEOUT_S = 5
RESOLVE_INTERVAL_S = 0.5

ThreadTarget = Callable[[threading.Event], None]


class SharedState:
    """The requests, agents and workspaces for which the threads contend."""

    def __init__(self, recorder: RecordingClient) -> None:
        self.recorder = recorder
        self.requests: deque[Request] = deque(maxlen=3 * THREAD_COUNT)  # the latest, some in flight
        self.agents: list[str] = []
        self.workspaces: deque[str] = deque(maxlen=WORKSPACE_COUNT)
        self.lock = threading.Lock()


class ClientWorker:
    def __init__(self, shared: SharedState, seed: str, index: int) -> None:
        self._shared = shared
        self._rng = Random(f"{seed}/{index}")
        self._keys = (f"u{index}-{count}" for count in itertools.count())

    def run_scenarios(self, stop_event: threading.Event) -> None:
        weights = {
            self.run_agent: 10,
            self.run_sandboxed_agent: 6,
            self.create_agent: 3,
            self.send_turn: 20,
            self.repeat_request: 12,
            self.send_alias: 6,
            self.cancel_before_request: 4,
            self.cancel_running_turn: 8,
            self.cancel_recent_request: 8,
            self.run_with_timeout: 2,
            self.kill_lease_holder: 0.7,
            self.cancel_parent_with_children: 2,
            self.run_delegating_agent: 0
            if self._shared.recorder.host
            else 0.5,  # an agent on a host cannot call the hub
            self.control_agent: 7,
            self.run_through_outages: 4,
            self.run_until_verified: 4,
            self.query_recent_request: 10,
            self.restart_daemon: 0.15,
        }
        if get_checkout(self._shared.recorder.root).exists():
            weights |= {
                self.create_worktree: 2,
                self.run_in_workspace: 3,
                self.archive_or_restore_workspace: 4,
                self.cancel_during_setup: 1,
                self.collect_garbage: 0.6,
            }
        while not stop_event.is_set():
            self._rng.choices(list(weights), list(weights.values()))[0]()

    # Scenarios

    def run_agent(self) -> None:
        request = self._build_request("run", self._build_script(), keep=self._draw_bool(0.15))
        self._submit_request(request)
        if request.options["keep"]:
            self._cancel_key(request.key)

    def run_sandboxed_agent(self) -> None:
        is_canceled = self._draw_bool(0.5)
        script = self._build_script(is_endless=is_canceled)
        options = self._build_check_options(script) if self._draw_bool(0.3) else {}
        request = self._build_request("run", script, sandbox=True, wait=not is_canceled, **options)
        self._submit_request(request)
        if is_canceled:
            self._sleep_randomly(2)
            self._cancel_key(request.key)

    def create_agent(self) -> None:
        request = self._build_request("create", creation_key=next(self._keys), wait=True)
        self._register_agent(self._submit_request(request))

    def send_turn(self) -> None:
        self._submit_request(self._build_turn_request(self._build_script(), run_probability=0))

    def repeat_request(self) -> None:
        if request := self._choose_recent_request():
            self._send_request(
                replace(request, options=request.options | {"wait": self._draw_bool(0.7)})
            )

    def send_alias(self) -> None:
        """Send a recent request's creation key or message ID under a new key."""
        request = self._choose_recent_request("create", "send")
        # Skip endless turns: only their first key is guaranteed to be canceled.
        if request and ENDLESS_DURATION_S not in (
            request.setup_s,
            request.script and request.script.pause_s,
        ):
            alias = replace(request, key=next(self._keys), options=request.options | {"wait": True})
            operation = self._submit_request(
                replace(alias, first_key=request.first_key or request.key)
            )
            if alias.action == "create":
                self._register_agent(operation)

    def cancel_before_request(self) -> None:
        request = self._build_turn_request(self._build_script())
        self._cancel_key(request.key)
        self._submit_request(request)

    def cancel_running_turn(self) -> None:
        request = self._build_turn_request(self._build_script(is_endless=True), wait=False)
        self._submit_request(request)
        self._sleep_randomly(0.3)
        self._cancel_key(request.key)

    def cancel_recent_request(self) -> None:
        if request := self._choose_recent_request():
            self._cancel_key(request.key)

    def run_with_timeout(self) -> None:
        timeout_s = round(self._rng.uniform(0.01, 0.8), 3)
        self._submit_request(
            self._build_turn_request(
                self._build_script(is_endless=self._draw_bool(0.5)), timeout=timeout_s
            )
        )

    def kill_lease_holder(self) -> None:
        request = self._build_turn_request(
            self._build_script(is_endless=True), lease=0.5, wait=True
        )
        command = build_request_command(self._shared.recorder.root, request)
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as client:
            with suppress(subprocess.TimeoutExpired):
                client.wait(self._rng.uniform(0.2, 1.2))
            client.kill()
        self._send_request(Request("wait", request.key))

    def cancel_parent_with_children(self) -> None:
        parent = self._build_request("run", self._build_script(is_endless=True), wait=False)
        self._submit_request(parent)
        keys = [parent.key]
        for _ in range(self._rng.randint(1, 4)):
            script = self._build_script(is_endless=self._draw_bool(0.3))
            child = self._build_request("run", script, parent=self._rng.choice(keys), wait=False)
            self._submit_request(child)
            keys.append(child.key)
        self._sleep_randomly(0.4)
        self._cancel_key(parent.key)
        self._submit_request(
            self._build_request("run", self._build_script(), parent=self._rng.choice(keys))
        )

    def run_delegating_agent(self) -> None:
        """Run an agent that holds a slot while it waits for its own children."""
        parent = self._build_request("run")
        children = [
            self._build_request("run", self._build_script(), parent=parent.key, wait=True)
            for _ in "ab"
        ]
        commands = tuple(
            build_request_command(self._shared.recorder.root, child) for child in children
        )
        self._submit_request(
            replace(parent, script=replace(self._build_script(), commands=commands))
        )

    def run_through_outages(self) -> None:
        rng = self._rng
        outages = tuple(rng.choices(get_args(TurnOutage), k=rng.randint(1, 3)))
        script = replace(self._build_script(), outages=outages)
        options = self._build_check_options(script) if self._draw_bool(0.4) else {}
        options |= rng.choice(({}, {"fallback": FALLBACK_PROVIDER}, {"outage_timeout": 0}))
        if get_checkout(self._shared.recorder.root).exists() and self._draw_bool(0.2):
            options["worktree"] = True
        request = self._build_request("run", script, provider=PRIMARY_PROVIDER, **options)
        self._submit_request(request)
        self._sleep_randomly(1)
        if self._draw_bool(0.3):
            self._cancel_key(request.key)
        else:
            self._send_request(request)  # it continues if it has failed in an outage

    def run_until_verified(self) -> None:
        script = self._build_script()
        self._submit_request(
            self._build_turn_request(script, 0.5, **self._build_check_options(script))
        )

    def control_agent(self) -> None:
        actions: tuple[Action, ...] = ("interrupt", "interrupt", "stop", "stop", "archive")
        if agent := self._choose_agent():
            request = self._build_request(self._rng.choice(actions), force=self._draw_bool(0.3))
            self._submit_request(replace(request, agent=agent))

    def query_recent_request(self) -> None:
        if request := self._choose_recent_request():
            if request.agent and self._draw_bool(0.2):
                self._shared.recorder.send_request(Request("logs", agent=request.agent))
            else:
                self._send_request(
                    Request("inspect" if self._draw_bool(0.7) else "wait", request.key)
                )

    def restart_daemon(self) -> None:
        self._shared.recorder.send_request(Request("daemon_restart"))

    def create_worktree(self) -> None:
        request = self._build_worktree_request(self._rng.choice((0, 0, 0.1)), wait=True)
        operation = self._submit_request(request)
        if operation and operation.result == "succeeded" and operation.workspace_id:
            with self._shared.lock:
                self._shared.workspaces.append(operation.workspace_id)
            if request.action == "create":
                self._register_agent(operation)

    def run_in_workspace(self) -> None:
        if workspace := self._choose_workspace():
            request = self._build_request("run", self._build_script(), archive=self._draw_bool(0.2))
            self._submit_request(replace(request, workspace=workspace))

    def archive_or_restore_workspace(self) -> None:
        if workspace := self._choose_workspace():
            request = self._build_request(
                "workspace_archive" if self._draw_bool(0.6) else "workspace_restore"
            )
            self._submit_request(replace(request, workspace=workspace))

    def cancel_during_setup(self) -> None:
        """Cancel during the setup script, or during the checkout that precedes it."""
        request, recorder = (
            self._build_worktree_request(ENDLESS_DURATION_S, wait=False),
            self._shared.recorder,
        )
        self._submit_request(request)
        deadline = time.monotonic() + (SETUP_START_TIMEOUT_S if self._draw_bool(0.7) else 0)
        while request.key not in recorder.setup_keys and time.monotonic() < deadline:
            time.sleep(0.05)
            recorder.list_live_processes()
        self._sleep_randomly(0.3)
        self._cancel_key(request.key)

    def collect_garbage(self) -> None:
        self._shared.recorder.send_request(Request("gc", options={"older_than": 0}))

    # Request construction

    def _build_worktree_request(self, setup_s: float, wait: bool) -> Request:
        actions: tuple[Action, ...] = ("run", "create", "workspace_create")
        action = self._rng.choice(actions)
        script = self._build_script() if action == "run" else None
        options = {"creation_key": next(self._keys)} if action == "create" else {}
        request = self._build_request(action, script, worktree=True, wait=wait, **options)
        return replace(request, setup_s=setup_s)

    def _build_check_options(self, script: Script) -> dict[str, object]:
        failure_count = self._rng.randint(0, 2)
        argv = [*build_agent_command(self._shared.recorder.root), "check", script.name]
        return {
            "verify": f"{shlex.join(argv)} {failure_count}",
            "attempts": self._rng.randint(2, 3),
        }

    def _choose_workspace(self) -> str:
        with self._shared.lock:
            return self._rng.choice(self._shared.workspaces or [""])

    def _build_request(
        self, action: Action, script: Script | None = None, **options: object
    ) -> Request:
        return Request(
            action, next(self._keys), "", script, {"wait": self._draw_bool(0.7)} | options
        )

    def _build_turn_request(
        self, script: Script, run_probability: float = 0.5, **options: object
    ) -> Request:
        agent = self._choose_agent()
        if not agent or self._draw_bool(run_probability):
            return self._build_request("run", script, **options)
        busy = "interrupt" if self._draw_bool(0.2) else "queue"
        request = self._build_request("send", script, message_id=script.name, busy=busy, **options)
        return replace(request, agent=agent)

    def _build_script(self, is_endless: bool = False) -> Script:
        name = next(self._keys)
        return Script(
            name,
            chunks=tuple(f"{name}.{index} " for index in range(self._rng.randint(1, 6))),
            pause_s=ENDLESS_DURATION_S if is_endless else self._rng.choice((0, 0, 0.005, 0.05)),
            ignores_stop=self._draw_bool(0.1),
            forks_child=self._draw_bool(0.15),
            file_kind=self._rng.choice(get_args(FileKind)),
        )

    def _choose_recent_request(self, *actions: Action) -> Request | None:
        with self._shared.lock:
            candidates = [
                request
                for request in self._shared.requests
                if not actions or request.action in actions
            ]
        return self._rng.choice(candidates) if candidates else None

    def _choose_agent(self) -> str:
        with self._shared.lock:
            return self._rng.choice(self._shared.agents or [""])

    def _draw_bool(self, probability: float) -> bool:
        return self._rng.random() < probability

    def _sleep_randomly(self, max_duration_s: float) -> None:
        time.sleep(max_duration_s * self._rng.random() ** 2)

    # Request submission

    def _submit_request(self, request: Request) -> Operation | None:
        with self._shared.lock:
            self._shared.requests.append(request)
        return self._send_request(request)

    def _cancel_key(self, key: str) -> None:
        options = {"force": self._draw_bool(0.3), "wait": self._draw_bool(0.8)}
        self._send_request(Request("cancel", key, options=options))

    def _send_request(self, request: Request) -> Operation | None:
        routes: tuple[Route, ...] = ("library", "streaming", "cli")
        return self._shared.recorder.send_request(
            request, self._rng.choices(routes, (84, 15, 1))[0]
        )

    def _register_agent(self, operation: Operation | None) -> None:
        """Add the agent to the shared list, and archive the oldest if it exceeds AGENT_COUNT."""
        agents = self._shared.agents
        if not (operation and operation.result == "succeeded" and operation.agent_id):
            return
        with self._shared.lock:
            if operation.agent_id not in agents:
                agents.append(operation.agent_id)
            oldest = agents.pop(0) if len(agents) > AGENT_COUNT else None
        if oldest:
            self._submit_request(replace(self._build_request("archive"), agent=oldest))


def resolve_until_joined(recorder: RecordingClient, threads: list[threading.Thread]) -> None:
    """An unknown outcome blocks the key's parent and its agent's queue."""
    while any(thread.is_alive() for thread in threads):
        with suppress(CorralError):
            recorder.resolve_unknown()
        time.sleep(RESOLVE_INTERVAL_S)


def run_threads(build_targets: Callable[[RecordingClient, str], list[ThreadTarget]]) -> None:
    """Run each target in a thread, and set its event when stdin closes."""
    recorder, stop_event = RecordingClient(Path(sys.argv[1])), threading.Event()
    targets = build_targets(recorder, sys.argv[2])
    threads = [threading.Thread(target=target, args=(stop_event,)) for target in targets]
    for thread in threads:
        thread.start()
    threading.Thread(target=resolve_until_joined, args=(recorder, threads)).start()
    sys.stdin.read()
    stop_event.set()


def _build_targets(recorder: RecordingClient, seed: str) -> list[ThreadTarget]:
    shared = SharedState(recorder)
    return [ClientWorker(shared, seed, index).run_scenarios for index in range(THREAD_COUNT)]


if __name__ == "__main__":
    run_threads(_build_targets)
