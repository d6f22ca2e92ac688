"""The I/O actor that runs hooks under keepers, with a timeout and limited concurrency.

No actor waits for it, and each hook has its own queue, so a slow hook delays only itself.
"""

import logging
import time
from functools import partial

import msgspec
from msgspec import Struct

from corral.actors.hooks.backlog import Backlog, get_hook_id
from corral.actors.keeper.client.actor import KeeperClient
from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.protocol.config.file import ConfigFile, Hook
from corral.protocol.messages import keepers
from corral.protocol.messages.calls import DAEMON_ENVIRONMENT_NAME
from corral.protocol.messages.hooks import HOOKS, Ended, NeedsInput, ProviderChanged
from corral.protocol.storage.digests import compute_digest
from corral.protocol.storage.home import Home
from corral.protocol.storage.records import GracePeriods

MAX_RUNNING = 4
MAX_LOGGED_CHARS = 2000
_GRACE_PERIODS = GracePeriods(interrupt_s=0, terminate_s=1)  # a hook has no interrupt protocol
# The keeper retains the tail of stderr, so no output has to pass through the daemon.
_ALL_TO_STDERR = ("/bin/sh", "-c", 'exec "$@" >&2', "hook")
_PREFIX = f"{HOOKS}-"
KeeperEvent = (
    keepers.TreeFound | keepers.Spawned | keepers.TreeStatus | keepers.Output | keepers.TreeExited
)
logger = logging.getLogger("corral")


class _HookRun(Struct):
    name: str
    hook: Hook | None  # None once the command has been started
    subject: str = "a notification from before the daemon started"


class _NotificationHeader(Struct):
    event: str
    key: str


class Hooks(IOActor):
    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context = context
        self._home = home
        self._config = ConfigFile(home.config)
        self._keepers = KeeperClient(context, home, HOOKS)
        self._backlog = Backlog(home.notifications)
        self._runs: dict[str, _HookRun] = {}  # by process
        self._sequence_number = 0
        if self._backlog.pending_hook_ids:
            # After the keepers have reported the running hooks.
            context.call_at(context.clock.now(), self._start_pending_runs)

    def handle(self, message: Ended | NeedsInput | ProviderChanged | KeeperEvent) -> None:
        match message:
            case Ended(operation):
                self._enqueue_notification(operation.outcome, operation.key, operation)
            case NeedsInput():
                self._enqueue_notification("needs_input", message.key, message)
            case ProviderChanged(event, key):
                self._enqueue_notification(event, key, message)
            case keepers.TreeFound(process):
                self._adopt_run(process)
            case keepers.Spawned(process) if process in self._runs:
                self._start_command(process, self._runs[process])
            case keepers.TreeExited(process) if process in self._runs:
                _log_failure(self._runs.pop(process), message)
                self._backlog.delete(process.removeprefix(_PREFIX))
                self._keepers.handle(keepers.Discard(process))
                self._start_pending_runs()

    def flush(self) -> None:
        self._keepers.flush()

    def close(self) -> None:
        self._keepers.close()

    def _load_hooks(self) -> dict[str, tuple[str, Hook]]:
        hooks = self._config.read_or_last_good().hooks
        return {compute_digest(name)[:12]: (name, hook) for name, hook in hooks.items()}

    def _enqueue_notification(self, event: str, key: str, payload: Struct) -> None:
        header = {"event": event, "time": self._context.clock.now()}
        notification = msgspec.json.encode(header | msgspec.structs.asdict(payload)) + b"\n"
        self._sequence_number = max(self._sequence_number + 1, time.time_ns())
        for hook_id, (name, hook) in self._load_hooks().items():
            try:
                if event in hook.on:
                    self._backlog.add(self._sequence_number, hook_id, notification)
            except OSError as error:
                subject = _format_subject(event, key)
                logger.warning(
                    "Cannot queue a notification for the hook %r about %s: %s",
                    name,
                    subject,
                    error.strerror,
                )
        self._start_pending_runs()

    def _start_pending_runs(self) -> None:
        hooks = self._load_hooks()
        for hook_id in self._backlog.pending_hook_ids:
            if hook_id not in hooks and not self._config.is_valid():
                continue  # an invalid config.toml must not discard notifications
            running_count = sum(get_hook_id(process) == hook_id for process in self._runs)
            while running_count < MAX_RUNNING and (name := self._backlog.pop_name(hook_id)):
                if hook_id in hooks:
                    running_count += 1
                    self._runs[_PREFIX + name] = _HookRun(*hooks[hook_id])
                    self._keepers.handle(keepers.Spawn(_PREFIX + name))
                else:  # the hook was removed from config.toml
                    self._backlog.delete(name)

    def _start_command(self, process: str, run: _HookRun) -> None:
        hook, run.hook = run.hook, None
        if hook is None:
            return
        try:
            notification = self._backlog.consume(process.removeprefix(_PREFIX))
            header = msgspec.json.decode(notification, type=_NotificationHeader)
        except (OSError, ValueError) as error:
            run.subject = f"a notification that cannot be read ({error})"
            return self._kill_run(process)
        run.subject = _format_subject(header.event, header.key)
        home = self._home
        variables = {**hook.env, "CORRAL_HOME": str(home.root) if home.root else None}
        argv, cwd = (*_ALL_TO_STDERR, *hook.argv), str(home.config.parent)
        for command in (
            keepers.Start(
                process, None, argv, cwd, DAEMON_ENVIRONMENT_NAME, variables, _GRACE_PERIODS
            ),
            keepers.Limit(
                process, self._context.clock.now() + hook.timeout_s, None, _GRACE_PERIODS
            ),
            keepers.Write(process, 1, notification),
            keepers.CloseInput(process),
        ):
            self._keepers.handle(command)

    def _adopt_run(self, process: str) -> None:
        """Its keeper enforces the timeout, unless the previous daemon died before sending it."""
        name, hook = self._load_hooks().get(get_hook_id(process), ("(removed)", Hook("true")))
        self._runs[process] = _HookRun(name, None)
        self._keepers.handle(keepers.Spawn(process))
        self._context.call_at(
            self._context.clock.now() + hook.timeout_s, partial(self._kill_run, process)
        )

    def _kill_run(self, process: str) -> None:
        self._keepers.handle(keepers.Terminate(process, "kill", _GRACE_PERIODS))


def _format_subject(event: str, key: str) -> str:
    return f"`{event}` of {key!r}"


def _log_failure(run: _HookRun, tree_exit: keepers.TreeExited) -> None:
    if tree_exit.expired:
        reason = "it was killed at its timeout"
    elif tree_exit.problem:
        reason = tree_exit.problem.message
    elif tree_exit.exit_code is None:
        reason = "it was lost" if tree_exit.started else "it did not run"
    elif tree_exit.exit_code:
        reason = f"it exited with status {tree_exit.exit_code}"
    else:
        return
    output_tail = tree_exit.stderr.strip()[-MAX_LOGGED_CHARS:]
    reason += f". Its output ends: {output_tail!r}" if output_tail else ""
    logger.warning("The hook %r failed on %s: %s", run.name, run.subject, reason)
