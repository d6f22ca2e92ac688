"""A client that logs each request and its response.

`python -m scripts.chaos_test.recording_client ROOT REQUEST` sends one request from a new process.
"""

import os
import subprocess
import sys
import threading
import time
from itertools import groupby
from pathlib import Path
from typing import Literal

import msgspec

from corral import Client, CorralError
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.results import Event, Operation
from corral.protocol.storage.home import Home
from scripts.chaos_test import processes
from scripts.chaos_test.link import get_host_name
from scripts.chaos_test.records import (
    KEYED_ACTIONS,
    WORK_ACTIONS,
    WORKSPACE_ACTIONS,
    Request,
    RequestEntry,
    ResponseEntry,
    open_agent_log,
    open_client_log,
)
from scripts.chaos_test.repository import get_checkout

Route = Literal["library", "streaming", "cli"]
RETRY_DELAY_S = 0.2
TRANSIENT_CODES = (
    ErrorCode.STORAGE_FAILED,
    ErrorCode.DAEMON_UNAVAILABLE,
    ErrorCode.JOURNAL_UNUSABLE,
)


class _CliOutput(msgspec.Struct):
    key: str | None = None
    error: ErrorInfo | None = None


class RecordingClient:
    def __init__(self, root: Path, is_killable: bool = False) -> None:
        self.root = root
        self.host = get_host_name(root)
        self.client = Client(root / "home", host=self.host)
        self.agents_home = Home(root / (self.host or "home"))
        self.local_client = Client(self.agents_home.root)  # for requests that a hub does not relay
        self.setup_keys: set[str] = set()  # whose setup script has started
        self._is_killable = is_killable
        self._client_log = open_client_log(root)
        self._agent_log = open_agent_log(root)
        self._live_processes: set[str] = set()
        self._process_lock = threading.Lock()

    def send_request(self, request: Request, route: Route = "library") -> Operation | None:
        """Send `request`, and retry while it is rejected with a transient error."""
        while True:
            response = self._send_once(request, route)
            if not (response.rejection and response.rejection.code in TRANSIENT_CODES):
                return response.operation
            time.sleep(RETRY_DELAY_S)

    def resolve_unknown(self) -> None:
        """Resolve as failed each key whose outcome is unknown, as an operator would."""
        for operation in self.client.ops(limit=1):
            if operation.outcome == "unknown":
                self.send_request(Request("inspect", operation.key))
                self.send_request(Request("resolve", operation.key, options={"as_": "failed"}))

    def _send_once(self, request: Request, route: Route) -> ResponseEntry:
        call_id = os.urandom(8).hex()
        operation = rejection = None
        is_streaming = (
            route == "streaming" and request.action in WORK_ACTIONS and request.options["wait"]
        )
        events: list[Event] = []
        self._client_log.append(RequestEntry(call_id, time.monotonic(), request, self._is_killable))
        try:
            if route == "cli":
                operation = self._call_cli(request)
            else:
                operation = self._call_library(request, events, is_streaming)
        except CorralError as error:
            rejection = error.problem
        live_processes = self.list_live_processes()
        seqs = _list_seqs(events) if is_streaming else tuple(event.seq for event in events)
        text = (
            "".join(event.text or "" for event in events if event.type == "text")
            if is_streaming
            else None
        )
        workspace_id = operation and operation.workspace_id
        worktree_exists = bool(
            workspace_id and (self.agents_home.worktrees / workspace_id).is_dir()
        )
        response = ResponseEntry(
            call_id,
            time.monotonic(),
            operation,
            rejection,
            live_processes,
            seqs,
            text,
            worktree_exists,
        )
        self._client_log.append(response)
        return response

    def _call_library(
        self, request: Request, events: list[Event], is_streaming: bool
    ) -> Operation | None:
        options = self._build_options(request)
        if env := _build_env(request):
            options["env"] = env
        if is_streaming:
            options["on_event"] = events.append
        client = self.local_client if request.action == "gc" else self.client
        response = getattr(client, request.action)(*_build_arguments(request), **options)
        if request.action == "logs":
            events += response
        elif request.action == "merge":
            [response] = response
        return response if isinstance(response, Operation) else None

    def _call_cli(self, request: Request) -> Operation:
        argv = [sys.executable, "-m", "corral", *request.action.split("_")]
        argv += [*_build_arguments(request), "--json"]
        for name, value in self._build_options(request).items():
            flag = "--" + name.replace("_", "-")
            if name == "wait":
                argv += [] if value else ["--no-wait"]
            elif value is not False:
                argv += [flag] if value is True else [flag, str(value)]
        argv += [f"--env={name}={value}" for name, value in _build_env(request).items()]
        if self.host:
            argv += ["--host", self.host]
        stdout = subprocess.run(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False
        ).stdout
        output = msgspec.json.decode(stdout, type=_CliOutput)
        if output.error and output.key is None:
            raise CorralError(output.error.code, output.error.message)
        return msgspec.json.decode(stdout, type=Operation)

    def _build_options(self, request: Request) -> dict[str, object]:
        options = dict(request.options)
        if request.action in KEYED_ACTIONS:
            options["key"] = request.key.partition("/")[0]  # a merge is PARENT/WORKSPACE
        if request.action in ("run", "create"):
            options.setdefault("provider", "chaos")
            options |= (
                {"workspace": request.workspace}
                if request.workspace
                else {"cwd": self.root / "work"}
            )
        if options.get("sandbox"):  # corral distrusts a checkout below a sandbox's directory
            options["cwd"] = self.root / "work/sandboxed"
        if options.get("worktree"):
            options["cwd"] = get_checkout(self.root)
        return options

    def list_live_processes(self) -> tuple[str, ...]:
        with self._process_lock:
            actions = self._agent_log.read_new_entries()
            self.setup_keys |= {action.name for action in actions if action.kind == "setup_started"}
            known_processes = self._live_processes | {action.process for action in actions}
            self._live_processes = set(filter(processes.is_running, known_processes))
            return tuple(self._live_processes)


def _list_seqs(events: list[Event]) -> tuple[int, ...]:
    """Number a fallback's events after its predecessor's. Omit the statuses that no log has."""
    seqs: list[int] = []
    for _, agent_events in groupby(events, lambda event: event.agent_id):
        offset = seqs[-1] if seqs else 0
        for event in agent_events:
            is_repeat = seqs[-1:] == [offset + event.seq]
            if not (is_repeat and event.status in ("waiting", "starting")):
                seqs.append(offset + event.seq)
    return tuple(seqs)


def _build_env(request: Request) -> dict[str, str]:
    if request.action not in (*WORK_ACTIONS, *WORKSPACE_ACTIONS, "merge"):
        return {}
    # Aliases must have the same `env`, which is part of a request's fingerprint.
    return {"CHAOS_KEY": request.first_key or request.key, "CHAOS_SETUP_S": str(request.setup_s)}


def _build_arguments(request: Request) -> list[str]:
    if request.action in ("cancel", "inspect", "wait", "resolve"):
        return [request.key]
    if request.action in ("workspace_archive", "workspace_restore", "merge"):
        return [request.workspace]
    prompt = request.script and msgspec.json.encode(request.script).decode()
    return [argument for argument in (request.agent, prompt) if argument]


def build_request_command(root: Path, request: Request) -> tuple[str, ...]:
    """Return the argv that sends `request` from a separate process."""
    encoded = msgspec.json.encode(request).decode()
    return (sys.executable, "-m", "scripts.chaos_test.recording_client", str(root), encoded)


if __name__ == "__main__":
    RecordingClient(Path(sys.argv[1]), is_killable=True).send_request(
        msgspec.json.decode(sys.argv[2], type=Request)
    )
