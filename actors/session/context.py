"""The session's fields, and the queries and effects that its transition modules share."""

from collections.abc import Callable

from msgspec import field

from corral.actors.providers.adapter import Profile, PromptInput
from corral.actors.runtime.state_machine import StateMachine
from corral.actors.session import errors
from corral.actors.session.answer import Answer
from corral.actors.session.check_messages import CHECKS, RunCheck, StopCheck
from corral.actors.session.messages import ConversationReserved
from corral.actors.session.process_handle import ProcessHandle
from corral.actors.session.state import (
    ActiveTurn,
    AgentProcess,
    AuxiliaryProcess,
    LogState,
    SessionState,
    SupervisedProcess,
)
from corral.actors.session.transcript import Transcript
from corral.protocol.api.requests import Attachment
from corral.protocol.messages import keepers
from corral.protocol.messages.base import (
    KEEPERS,
    Message,
    Send,
    get_fence_address,
    get_session_address,
)
from corral.protocol.messages.instructions import Finished, Progress, Turn
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import AgentRecord, Completion

MAX_RECENT_CALLS = 16

AgentHandle = ProcessHandle[AgentProcess]


class SessionContext(StateMachine, dict=True):
    """Only `state` is checkpointed. After a restart, the other fields are received again."""

    id: Unredacted[str]
    boot: Unredacted[str]
    state: SessionState = field(default_factory=lambda: SessionState(LogState()))
    answer: Answer = field(default_factory=Answer)
    # Keys and reports that wait for their answer to be read from the log.
    pending_reports: list[tuple[str, Finished]] = field(default_factory=list, name="unreported")
    # The parts of the active turn's task that are too large for its checkpoint.
    prompt_text: str | None = field(default=None, name="prompt")
    attachments: tuple[Attachment, ...] = ()
    schema: str | None = None
    profile: Profile | None = None
    reserved: ConversationReserved | None = None
    history_checked_for: int | None = None  # a turn number
    running_check: RunCheck | None = None
    terminal_output: dict[int, bytearray] = field(default_factory=dict)
    # Processes whose keepers are still replaying their output after a restart.
    adopting: list[str] = field(default_factory=list)
    adopting_until: float = 0
    tick_due_at: float | None = None  # from the SetTimer of the latest step
    # Requests that I/O actors have not answered yet.
    pending_topics: Unredacted[list[str]] = field(default_factory=list, name="awaited")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.transcript = Transcript(self.id, self.state.log, self.answer)
        self.adapter_failure: Completion | None = None  # the adapter has raised in this step

    @property
    def prompt(self) -> PromptInput | None:
        if self.prompt_text is None or (turn := self.state.active_turn) is None:
            return None
        task = turn.task
        return PromptInput(
            self.prompt_text,
            task.expand_prompt,
            self.attachments,
            self.schema,
            self.denies_unanswered,
        )

    @prompt.setter
    def prompt(self, prompt: PromptInput | None) -> None:
        self.prompt_text = prompt.text if prompt else None
        self.attachments = prompt.attachments if prompt else ()
        self.schema = prompt.schema if prompt else None

    @property
    def denies_unanswered(self) -> bool:
        task = self.state.active_turn.task if self.state.active_turn else None
        return task is not None and (task.unanswered or task.agent.unanswered) == "deny"

    @property
    def agent_handle(self) -> AgentHandle | None:
        process = self.state.process
        return ProcessHandle(process, self.send_to_keepers) if process else None

    @property
    def attached_turn(self) -> ActiveTurn | None:
        """The active turn, if it has launched or prompted the agent's process."""
        turn, process = self.state.active_turn, self.state.process
        return turn if turn and process and turn.process_name == process.name else None

    @property
    def running_turn(self) -> ActiveTurn | None:
        """The attached turn, if it is in the stage "prompted" and has no completion."""
        turn = self.attached_turn
        return turn if turn and turn.stage == "prompted" and not turn.completion else None

    @property
    def auxiliary_processes(self) -> list[AuxiliaryProcess]:
        turn, process = self.state.active_turn, self.state.process
        terminals: list[AuxiliaryProcess] = list(process.terminals.values()) if process else []
        return [*terminals, turn.verify_process] if turn and turn.verify_process else terminals

    @property
    def processes(self) -> list[SupervisedProcess]:
        process = self.state.process
        return [process, *self.auxiliary_processes] if process else [*self.auxiliary_processes]

    def get_handle[P: SupervisedProcess](self, process: P) -> ProcessHandle[P]:
        return ProcessHandle(process, self.send_to_keepers)

    def allocate_process_name(self) -> str:
        self.state.process_count += 1
        return keepers.make_process_name(get_session_address(self.id), self.state.process_count)

    def allocate_request_number(self) -> int:
        self.state.request_count += 1
        return self.state.request_count

    def make_turn_id(self, number: int, index: int = 0) -> str:
        """Return a string in UUID format, which is unique because the agent's id is random."""
        prefix = int(self.id[:8], 16) ^ index
        return f"{prefix:08x}-{self.id[8:12]}-4{self.id[12:15]}-8{self.id[15:]:0>3}-{number:012x}"

    def is_past_deadline(self, turn: ActiveTurn) -> bool:
        """Nothing may start past the deadline, even before the fence's Abort arrives."""
        return turn.task.deadline is not None and turn.task.deadline <= self.now

    def build_variables(self, task: Turn) -> dict[str, str | None]:
        """Return the environment variables to set, or with None remove, for `task`'s commands."""
        return {
            "CORRAL_AGENT": self.id,
            "PWD": task.agent.cwd,
            "RELAYFLOW_MODEL": task.agent.model,
            "RELAYFLOW_WAKE_CONTEXT": task.wake_context,
            "CLAUDECODE": None,  # Claude Code refuses to start inside itself
        }

    def build_confinement(self, agent: AgentRecord) -> keepers.Confinement | None:
        """Return the sandbox that `agent`, its terminals and its checks share, if it has one."""
        if agent.sandbox is None:
            return None
        return keepers.Confinement(agent.sandbox, self.id, agent.cwd, agent.add_dir)

    def set_limits(self, task: Turn | None) -> None:
        """Send the deadline and lease of `task` to every keeper. None clears them."""
        for process in self.processes:
            if process.keeper and not process.exit_event:
                self.get_handle(process).set_limits(task)

    def release_process(self, process: SupervisedProcess) -> None:
        """Discard the keeper files of an exited process, unless its exit is unproven."""
        if self.is_unproven(process) and self.state.unaccounted in (None, process.name):
            self.state.unaccounted = process.name
        elif all(bill.process != process.name for bill in self.state.bills):
            self.send_to_keepers(keepers.Discard(process.name))

    def needs_keeper_files(self, name: str) -> bool:
        """After a crash, those files cause this session to be restored and to resend its bills."""
        names = [process.name for process in self.processes]
        names += [bill.process for bill in self.state.bills]
        return name == self.state.unaccounted or name in names

    def is_unproven(self, process: SupervisedProcess) -> bool:
        """Whether the keeper was lost, and neither a cgroup nor a reboot proves the tree empty."""
        keeper, is_lost = process.keeper, process.exit_event and process.exit_event.proof == "lost"
        return bool(is_lost and not (keeper and (keeper.cgroup or keeper.boot != self.boot)))

    def call_adapter[**P](self, encode: Callable[P, bytes], *args: P.args, **kw: P.kwargs) -> bytes:
        """An exception in a provider adapter must fail one turn, not the session host."""
        try:
            return encode(*args, **kw)
        except Exception as error:  # noqa: BLE001
            self.adapter_failure = errors.build_adapter_failure(error)
            return b""

    def request_once(self, topic: str, to: str, message: Message) -> None:
        """I/O actors die with the session host, so `pending_topics` needs no checkpoint."""
        if topic not in self.pending_topics:
            self.pending_topics.append(topic)
            self.send(to, message)

    def clear_pending(self, topic: str) -> None:
        if topic in self.pending_topics:
            self.pending_topics.remove(topic)

    def stop_check(self) -> None:
        if self.running_check:
            self.running_check = None
            self.send(CHECKS, StopCheck(self.id))

    def record_call(self, call_id: str) -> None:
        self.state.recent_calls = (*self.state.recent_calls[1 - MAX_RECENT_CALLS :], call_id)

    def send_progress(self, turn: ActiveTurn) -> None:
        processes = (self.state.process, turn.verify_process)
        quarantined = any(process and process.quarantined for process in processes)
        progress = Progress(
            turn.number, turn.completion, quarantined, turn.is_finalizing, turn.task.index
        )
        self.send(get_fence_address(turn.key), progress)

    def send_to_keepers(self, message: Message) -> None:
        self.effects.append(Send(KEEPERS, message))
