"""The state machine of one agent.

A session has at most one active turn and one agent process. A step dispatches its event to a
handler in `transitions`, runs the `advance_*` functions, and ends in one Checkpoint. That holds the
step's log events and messages, so a restarted session continues exactly where this one stopped.
"""

from typing import assert_never, cast

from msgspec import field

from corral.actors.session import errors, timers
from corral.actors.session.check_messages import CheckFinished
from corral.actors.session.context import SessionContext
from corral.actors.session.messages import (
    AnswerLoaded,
    Checkpoint,
    ConversationReserved,
    FileUsed,
    HistoryChecked,
    NotStored,
    PermissionFacts,
    PriceLoaded,
    ProfileLoaded,
    ReadAnswer,
    Restore,
    Restored,
    SessionStopped,
    ViewUpdated,
)
from corral.actors.session.state import encode_state
from corral.actors.session.transcript import Transcript
from corral.actors.session.transitions import (
    agent,
    auxiliary,
    billing,
    blocked_hosts,
    checks,
    keeper_events,
    permission_requests,
    stop,
    turns,
)
from corral.actors.session.view import build_view, compute_status
from corral.protocol.api.requests import Drive, Permit
from corral.protocol.messages import keepers
from corral.protocol.messages.base import STATUS_INDEX, STORE, Effect, PeerUp, Send, Tick
from corral.protocol.messages.calls import DescribeAgents
from corral.protocol.messages.instructions import (
    Abort,
    ExecuteTask,
    MergeChangeset,
    Steer,
    StopTask,
    SuspendAgent,
    Turn,
    WorkspaceTask,
)
from corral.protocol.messages.usage import BillStored
from corral.protocol.messages.workspaces import ScriptOutput, StopIdleAgent
from corral.protocol.storage.records import Completion
from corral.protocol.storage.trace import Unrecorded

_Request = ExecuteTask | Abort | SuspendAgent | StopIdleAgent | DescribeAgents
SessionEvent = (
    _Request
    | keeper_events.KeeperEvent
    | Restored
    | AnswerLoaded
    | ProfileLoaded
    | ConversationReserved
    | PriceLoaded
    | PermissionFacts
    | FileUsed
    | NotStored
    | HistoryChecked
    | CheckFinished
    | BillStored
    | ScriptOutput
    | keepers.HostBlocked
    | keepers.TreeFound
    | Tick
    | PeerUp
)


class Session(SessionContext, dict=True):
    restored: bool = False
    # All events wait here for the checkpoint, and requests also for the adoption of keepers.
    deferred_events: list[SessionEvent] = field(default_factory=list, name="held")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._encoded_state = encode_state(self.state)

    def step(self, event: SessionEvent, now: float) -> list[Effect]:
        """Wrap `handle_event`: restore the checkpoint before it, and write a new one after it."""
        self.now = self.transcript.now = now
        self.effects = []
        timers.exclude_suspension(self)
        if not self.restored:
            self._restore_state(event)
            if not self.restored:
                return self.effects
        elif self.adopting and isinstance(event, _Request):
            self.deferred_events.append(event)
        else:
            self.handle_event(event)
        self._advance_state()
        while self.deferred_events and not self.adopting:
            self.handle_event(self.deferred_events.pop(0))
            self._advance_state()
        self._finish_step()
        return self.effects

    def handle_event(self, event: SessionEvent) -> None:
        match event:
            case (
                keepers.Output()
                | keepers.TreeStatus()
                | keepers.Spawned()
                | keepers.TreeExited()
                | keepers.Pinned()
                | keepers.PinnedFilesChecked()
                | keepers.Overflow()
                | keepers.ProcessesListed()
                | keepers.ResourcesMeasured()
            ):
                keeper_events.handle_keeper_event(self, event)
            case ExecuteTask():
                self._handle_instruction(event, None)
            case Abort():
                self._handle_instruction(event.instruction, event)
            case SuspendAgent():
                stop.handle_suspend_agent(self, event)
            case StopIdleAgent():
                stop.handle_stop_idle_agent(self, event)
            case Tick():
                timers.handle_tick(self)
            case DescribeAgents(request=Permit() as permit):
                permission_requests.handle_permit(self, event, permit)
            case DescribeAgents(request=Drive() as drive):
                turns.handle_drive(self, event, drive)
            case AnswerLoaded():
                turns.handle_answer_loaded(self, event)
            case ProfileLoaded():
                agent.handle_profile_loaded(self, event)
            case ConversationReserved():
                agent.handle_reserved(self, event)
            case HistoryChecked():
                agent.handle_history_checked(self, event)
            case CheckFinished():
                checks.handle_check_finished(self, event)
            case PriceLoaded():
                billing.handle_price_loaded(self, event)
            case BillStored():
                billing.handle_bill_stored(self, event)
            case PermissionFacts():
                permission_requests.handle_permission_facts(self, event)
            case FileUsed():
                auxiliary.handle_file_used(self, event)
            case ScriptOutput():
                auxiliary.handle_script_output(self, event)
            case keepers.HostBlocked():
                blocked_hosts.handle_host_blocked(self, event)
            case keepers.TreeFound(name):
                keeper_events.handle_found(self, name)
            case NotStored(error):
                if turn := self.state.active_turn:
                    stop.conclude_turn(self, turn, Completion("failed", error), force=True)
            case PeerUp() | Restored() | DescribeAgents():
                pass  # fences repeat their instructions, and the status index answers other queries
            case _:
                assert_never(event)

    def has_protocol_output(self, process_name: str) -> bool:
        """Whether the output of `process_name` is a JSON protocol rather than plain text."""
        process = self.state.process
        return bool(process and process.name == process_name and not process.adapter.ONE_SHOT)

    def _handle_instruction(self, instruction: ExecuteTask, abort: Abort | None) -> None:
        match task := instruction.task:
            case Turn():
                turns.handle_turn(self, instruction, task, abort)
            case Steer():
                turns.handle_steer(self, instruction, task, abort)
            case StopTask():
                stop.handle_stop_task(self, instruction, task)
            case WorkspaceTask() | MergeChangeset():
                pass  # a fence sends these only to workspaces and merge queues
            case _:
                assert_never(task)

    def _restore_state(self, event: SessionEvent) -> None:
        """Request and load the checkpoint, then its answer. Other events are deferred."""
        if isinstance(event, Restored):
            keeper_events.load_state(self, event)
            self._encoded_state = encode_state(self.state)
            self.state.log.seq = event.seq
            self.transcript = Transcript(self.id, self.state.log, self.answer)
            self.transcript.now = self.now
        elif isinstance(event, AnswerLoaded):
            self.answer.append(event.text)
        else:
            if not self.deferred_events:
                self.send(STORE, Restore(self.id))
            return self.deferred_events.append(event)
        if not event.log_intact:
            turns.handle_answer_lost(self)
        log = self.state.log
        if isinstance(event, Restored) and log.answer_after is not None:
            return self.send(STORE, ReadAnswer(self.id, log.answer_after, log.answer_until))
        self.restored = True
        keeper_events.start_adoption(self)

    def _advance_state(self) -> None:
        """Do whatever the state now allows. It is idempotent, so it also serves as recovery."""
        state = self.state
        if self.adapter_failure:
            stop.fail_agent(self, self.adapter_failure)
            self.adapter_failure = None
        process = state.process
        if process and (process.terminals or process.service_requests or process.exit_event):
            handle = self.get_handle(process)
            if not self.adopting:
                auxiliary.advance_services(self, handle)
            if process.exit_event and not auxiliary.has_active_services(self, process):
                keeper_events.finalize_agent(self, handle, process.exit_event)
        if state.active_turn:
            turns.advance_turn(self, state.active_turn)
        if self.adapter_failure:
            return self._advance_state()
        if state.bills:
            billing.advance_bills(self)
        if state.stop_requests:
            stop.advance_stop_requests(self)

    def _finish_step(self) -> None:
        """Move the step's messages into a Checkpoint if the state has changed, and set a timer."""
        state = self.state
        self.transcript.set_status(*compute_status(state))
        self.transcript.flush_text()
        try:
            encoded_state = encode_state(state)
        except (OverflowError, UnicodeEncodeError) as error:
            self._reset_adapter(error)
            return self._finish_step()
        events = self.transcript.take_events()
        if events or encoded_state != self._encoded_state:
            self._encoded_state = encoded_state
            sends = cast("tuple[Send, ...]", tuple(self.effects))  # transitions only send
            checkpoint = Checkpoint(self.id, Unrecorded(encoded_state), events, sends)
            self.effects = [Send(STORE, checkpoint)]
        self.send(STATUS_INDEX, ViewUpdated(self.id, build_view(self)))
        has_work = state.active_turn or state.process or state.bills or self.pending_reports
        if not (has_work or state.unaccounted):
            self.send(STORE, SessionStopped(self.id))
            return self.stop()
        due_at = timers.get_next_due_time(self)
        self.tick_due_at = due_at and max(due_at, self.now)
        if due_at is not None:
            self.set_timer(due_at)

    def _reset_adapter(self, error: Exception) -> None:
        """The adapter holds a value from the agent that cannot be encoded: fail the turn."""
        process = self.state.process
        assert process
        new_adapter = type(process.adapter)(process.adapter.setup)
        if process.adapter == new_adapter:
            raise error
        process.adapter, self.adapter_failure = new_adapter, errors.build_adapter_failure(error)
        self._advance_state()
