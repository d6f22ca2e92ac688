"""The state of a fence, and its exchanges with the journal and with workers."""

from collections.abc import Generator, Sequence
from typing import Any

from msgspec import Struct, field

from corral.actors.fence import phases, steps
from corral.actors.runtime.coroutine_machine import CoroutineMachine
from corral.protocol.api.errors import CorralError, ErrorInfo
from corral.protocol.api.results import Operation
from corral.protocol.messages.admission import Flush
from corral.protocol.messages.base import (
    ADMISSION,
    GATEWAY,
    GIT_HEAD,
    JOURNAL,
    UPLINK,
    Send,
    get_fence_address,
    get_session_address,
)
from corral.protocol.messages.calls import DeleteEnvironment, ReplyAddress
from corral.protocol.messages.instructions import CancelDescendant, ExecuteTask, Follow, StopTask
from corral.protocol.messages.journal import (
    AnyChange,
    DescendantMerges,
    Failed,
    Load,
    Loaded,
    Save,
    Saved,
    Stale,
)
from corral.protocol.messages.usage import UsageChanged
from corral.protocol.messages.workspaces import Head, ReadHead
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.batch_status import BatchStatus
from corral.protocol.storage.records import Completion, Kind, OperationRecord, Phase, Reason, State

STORAGE_RETRY_S = 1.0

# A coroutine that yields a query, and is resumed with the reply.
type Handler[T] = Generator[Send, Any, T]
HostStatus = tuple[float | None, int, int]  # `retry_at`, and the failed checks and fallbacks


class StaleRecordError(Exception):
    """The journal changed after the record was loaded. Reload it and decide again."""


class Waiter(Struct):
    """A client call that has not been answered yet."""

    reply_to: ReplyAddress = field(name="ticket")
    repeated: bool = False
    # The key's fence, if that prevented the work that this call requested.
    rejected_by: Reason | None = field(default=None, name="refused_by")
    reply_at: float | None = field(default=None, name="until")  # None: when the operation settles
    # These three apply to a call that requested a remote phase.
    remote_kind: Kind | None = field(default=None, name="relayed")
    detached: bool = False  # it waits only for the host's first report
    host_error: ErrorInfo | None = field(default=None, name="refusal")
    is_hub: bool = False  # it gets a reply for each change of HostStatus, and then waits again


class FenceContext(CoroutineMachine):
    """`record` holds only what the journal has committed, and instructions derive from it."""

    key: Unredacted[str]
    boot: Unredacted[str]
    record: OperationRecord = OperationRecord("")
    is_loaded: bool = field(default=False, name="loaded")
    inherited_fence: Reason | None = None  # set in the journal, but not yet in `record`
    descendants: dict[str, State] = field(default_factory=dict)  # fenced, and not settled
    descendant_merges: DescendantMerges = field(default_factory=dict)
    waiters: list[Waiter] = field(default_factory=list)
    followers: list[Follow] = field(default_factory=list)
    ancestors: Unredacted[list[str]] = field(default_factory=list)  # await DescendantSettled
    is_forced: bool = field(default=False, name="forced")
    is_hook_pending: bool = field(default=False, name="unannounced")
    retry_at: float | None = None  # set after a storage failure
    reported_status: HostStatus = (None, 0, 0)  # on a host: what its hub was last told
    batch: BatchStatus | None = None  # set if this is the key of a batch, or of its current round
    unstarted_task: Operation | None = None  # of a batch, until a request uses the key
    # The remaining fields describe the current phase.
    is_admitted: bool = field(default=False, name="admitted")
    is_probe: bool = False  # admission waits to hear whether its provider responds
    flush_reason: Reason | None = None  # its agent was stopped or interrupted during the turn
    is_following: bool = field(default=False, name="following")
    expected_completion: Completion | None = field(default=None, name="foreseen")
    is_finalizing: bool = False  # see `Progress.is_finalizing`
    # Recovered as "working", with no report since: it may have ended while the daemon was down.
    is_unconfirmed: bool = field(default=False, name="unconfirmed")
    is_recovered: bool = False  # recovered as waiting, and not yet compared with its agent's Halt

    @property
    def has_active_descendants(self) -> bool:
        return any(state != "unknown" for state in self.descendants.values())

    @property
    def has_active_batch(self) -> bool:
        return self.batch is not None and self.batch.is_active

    @property
    def is_waiting_task(self) -> bool:
        """Whether a batch has yet to start a task under this key."""
        task = self.unstarted_task
        return task is not None and task.outcome == "pending" and not self.record.fence

    def is_due(self, due_at: float | None) -> bool:
        return due_at is not None and due_at <= self.now

    def reset_phase_state(self) -> None:
        self.is_admitted = self.is_following = self.is_unconfirmed = self.is_finalizing = False
        self.is_probe = self.is_recovered = False
        self.expected_completion = self.flush_reason = None

    def load_record(self, query: Load | None = None) -> Handler[Loaded]:
        reply: Loaded | Failed = yield Send(JOURNAL, query or Load(self.key))
        if isinstance(reply, Failed):
            raise CorralError(reply.problem.code, reply.problem.message)
        if not self.is_loaded or self.unstarted_task:  # whose batch may have stored its fence
            is_stored = reply.record.number != 0
            self.record = reply.record if is_stored else OperationRecord(self.key, reply.number)
        self.is_loaded = True
        self.inherited_fence, self.batch = reply.inherited_fence, reply.batch
        self.unstarted_task = reply.unstarted_task
        self.descendant_merges |= reply.descendant_merges
        self.cancel_descendants(reply.descendants)
        return reply

    def save_record(
        self, record: OperationRecord, changes: Sequence[AnyChange] = (), is_new_work: bool = False
    ) -> Handler[None]:
        """Commit `record` and `changes`. `self.record` changes only once they are durable."""
        record = phases.add_release_phases(record)
        save = Save(record, tuple(changes), is_new_work)
        reply: Saved | Stale | Failed = yield Send(JOURNAL, save)
        if isinstance(reply, Failed):
            raise CorralError(reply.problem.code, reply.problem.message)
        if isinstance(reply, Stale):
            raise StaleRecordError
        self.record = record
        if record.started_at is not None:
            self.unstarted_task = None
        self.descendant_merges |= reply.descendant_merges
        self.inherited_fence = "budget" if reply.overspent and not record.fence else None
        for key in reply.overspent:
            self.send(get_fence_address(key), CancelDescendant(None))
        if reply.has_usage_for_hub:
            self.send(UPLINK, UsageChanged())
        self.cancel_descendants(reply.descendants)

    def read_head(self, directory: str | None) -> Handler[Head]:
        if directory is None:
            return Head()
        head: Head = yield Send(GIT_HEAD, ReadHead(get_fence_address(self.key), directory))
        return head

    def cancel_descendants(self, descendants: dict[str, State]) -> None:
        """Notify each of the `descendants` that the journal has fenced, unless that was done."""
        for key, state in descendants.items():
            if state != "unknown" and self.descendants.get(key, "unknown") == "unknown":
                self.send(get_fence_address(key), CancelDescendant(self.key, self.is_forced))
        self.descendants = dict(descendants)

    def send_instruction(self, is_first: bool = False) -> None:
        """Send or resend the current phase's instruction: an Abort if the key is fenced."""
        record, phase = self.record, self.record.current_phase
        if phase and phase.stage == "working":
            if (reason := phases.get_flush_reason(phase)) and (is_first or reason == "stop"):
                self.send(ADMISSION, Flush(phase.agent_id, phase.number, reason))
            self.send(
                *steps.build_instruction(record, phase, self.is_forced, is_first, self.is_probe)
            )
        elif phase and phase.stage == "queued" and phase.interrupts and not record.fence:
            if is_first:  # a repeat must not end the wait of a later turn
                self.send(ADMISSION, Flush(phase.agent_id, phase.number, "interrupt"))
            task = StopTask("interrupt")
            instruction = ExecuteTask(self.key, phase.number, task, record.grace_periods)
            self.send(get_session_address(phase.agent_id), instruction)

    def drop_environments(self, phase: Phase) -> None:
        for name in phase.callers:
            self.send(GATEWAY, DeleteEnvironment(name))
