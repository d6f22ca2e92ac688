"""The state of a workspace, and the actions that all its tasks share."""

from msgspec import field
from msgspec.structs import replace

from corral.actors.runtime.state_machine import StateMachine
from corral.actors.workspace import stages
from corral.actors.workspace.messages import (
    DirectoryProbed,
    JobFinished,
    make_job_process_name,
)
from corral.actors.workspace.stages import STAGES
from corral.protocol.api.results import WorkspaceStatus
from corral.protocol.messages import keepers
from corral.protocol.messages.base import (
    JOBS,
    JOURNAL,
    KEEPERS,
    SPARES,
    get_fence_address,
    get_workspace_address,
)
from corral.protocol.messages.calls import (
    ClientResponse,
)
from corral.protocol.messages.instructions import (
    Abort,
    ArchiveWorkspace,
    DeleteWorkspace,
    ExecuteTask,
    Finished,
    OpenWorkspace,
    WorktreeLocation,
)
from corral.protocol.messages.journal import Recover
from corral.protocol.messages.spares import SpareSettled
from corral.protocol.messages.workspaces import (
    ActiveTask,
    IdleAgentStopped,
    LoadWorkspace,
    SaveWorkspace,
    WorkspaceRecord,
    WorkspaceStage,
)
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import (
    SUCCESS,
    Completion,
    Distrust,
)

MAX_RECEIPTS = 16

# These events wait in `deferred_events` while a journal request is pending.
DeferrableEvent = (
    ExecuteTask
    | Abort
    | Recover
    | JobFinished
    | DirectoryProbed
    | ClientResponse
    | IdleAgentStopped
    | keepers.Spawned
    | keepers.TreeFound
)


class WorkspaceContext(StateMachine):
    id: Unredacted[str]
    boot: Unredacted[str]
    is_loaded: bool = field(default=False, name="loaded")
    record: WorkspaceRecord = WorkspaceRecord("", "", 0)  # `id` is empty until it exists
    task: ActiveTask | None = None
    queue: list[ExecuteTask] = field(default_factory=list)
    journal_request: LoadWorkspace | SaveWorkspace | None = field(default=None, name="asking")
    deferred_events: list[DeferrableEvent] = field(default_factory=list, name="held")
    is_launched: bool = field(default=False, name="launched")
    stopping_agent_ids: list[str] = field(default_factory=list, name="stopping")
    # Their keepers' files are discarded after the next save.
    exited_processes: list[str] = field(default_factory=list, name="spent")
    removal_failure_count: int = 0
    removal_retry_at: float | None = None

    def has_queued_archive(self) -> bool:
        requests = (instruction.task for instruction in self.queue)
        return any(
            (isinstance(request, ArchiveWorkspace) and not request.agent_id)
            or (isinstance(request, DeleteWorkspace) and request.force)
            for request in requests
        )

    def is_restoring(self, task: ActiveTask) -> bool:
        is_open = isinstance(task.request, OpenWorkspace)
        return is_open and task.initial_status == "archived" and self.record.checkout is not None

    def set_stage(self, task: ActiveTask, stage: WorkspaceStage) -> ActiveTask:
        """The only writer of `ActiveTask.stage`."""
        assert stage in (task.stage, *STAGES[task.stage].next_stages), (task.stage, stage)
        self.task = replace(task, stage=stage)
        return self.task

    def enter_stage(self, stage: WorkspaceStage, attempt: int = 1) -> None:
        """Request a keeper for the process of `stage`."""
        assert self.task
        task = self.set_stage(self.task, stage)
        self.record = replace(self.record, process_count=self.record.process_count + 1)
        process = make_job_process_name(get_workspace_address(self.id), self.record.process_count)
        self.task = replace(task, process=process, keeper=None, attempt=attempt)
        self.is_launched = False
        self.send(KEEPERS, keepers.Spawn(process))

    def launch_process(self, task: ActiveTask, adopt: keepers.Keeper | None = None) -> None:
        self.is_launched = True
        self.send(JOBS, replace(stages.build_command(self.record, task), adopt=adopt))
        self.send_limit(task)

    def send_limit(self, task: ActiveTask) -> None:
        if limit := stages.build_limit(task, self.now):
            self.send(JOBS, limit)

    def terminate_process(self, task: ActiveTask, stage: WorkspaceStage) -> None:
        """Terminate the process of `task`, if `task` is in `stage`."""
        if task.process and task.stage == stage:
            self.is_launched = True  # prevents a launch that has not happened yet
            grace_periods = stages.get_grace_periods(task)
            self.send(JOBS, keepers.Terminate(task.process, "terminate", grace_periods))

    def complete_task(self, status: WorkspaceStatus, completion: Completion) -> None:
        """Save `status` with the task's receipt, which the fence gets after the commit."""
        assert self.task
        record, instruction = self.record, self.task.instruction
        if not record.id:
            return self.complete_unsaved(completion)
        if (
            isinstance(instruction.task, ArchiveWorkspace | DeleteWorkspace)
            and status == "archived"
        ):
            phase_number = max(record.archived_by_phase, instruction.number)
            record = replace(record, archived_by_phase=phase_number, created_by_phase=0)
        if instruction.key:  # no fence waits for a spare, or for `retry_removal`
            is_packed = status == "archived" and record.checkout is not None
            receipt = replace(self._make_receipt(completion), worktree_archived=is_packed)
            record = replace(record, receipts=(*record.receipts[1 - MAX_RECEIPTS :], receipt))
            self.deferred_events.insert(0, instruction)  # as a repeat, it gets the receipt
        self.record, self.task, self.stopping_agent_ids = replace(record, status=status), None, []
        self.save_record()
        if record.spare:
            self.send(SPARES, SpareSettled(self.id, is_ready=status == "active"))

    def complete_unsaved(self, completion: Completion) -> None:
        """Complete a task that has changed nothing, and is therefore safe to run again."""
        assert self.task
        self.send(get_fence_address(self.task.instruction.key), self._make_receipt(completion))
        self.task, self.stopping_agent_ids = None, []

    def _make_receipt(self, completion: Completion) -> Finished:
        assert self.task
        task, request, checkout = self.task, self.task.request, self.record.checkout
        location = distrust = None
        if checkout and isinstance(request, OpenWorkspace) and completion == SUCCESS:
            cwd = self.record.cwd if request.worktree else request.cwd
            location, distrust = WorktreeLocation(cwd, checkout.branch), checkout.distrust
            if self.record.sandbox and not request.sandbox:
                distrust = distrust or Distrust()  # its settings files could run programs
        if completion == SUCCESS and not request.agent_id:
            completion = replace(completion, text=task.output_tail)
        number, step = task.instruction.number, stages.get_step(task.instruction)
        receipt = Finished(
            number, step, completion, location=location, distrust=distrust, notes=task.notes
        )
        if completion == SUCCESS and self.is_restoring(task):
            receipt = replace(receipt, worktree_restored=True)
        return stages.add_results(receipt, self.record, task)

    def save_record(self, list_agents: bool = False) -> None:
        self.record = replace(self.record, revision=(self.record.revision[0] + 1, self.now))
        self.send_journal_request(SaveWorkspace(replace(self.record, task=self.task), list_agents))

    def send_journal_request(self, request: LoadWorkspace | SaveWorkspace) -> None:
        self.journal_request = request
        self.send(JOURNAL, request)
