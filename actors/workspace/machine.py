"""The state machine of one workspace. It runs one task at a time, through `stages.STAGES`.

No process starts before its stage and its keeper are committed to the journal, and its files are
discarded only after the next commit. So after a crash the new machine adopts that keeper, receives
the same events, and continues.
"""

import math
from typing import assert_never

from msgspec.structs import replace

from corral.actors.workspace import closing, deleting, job_tasks, opening, spare_tasks, stages
from corral.actors.workspace.context import DeferrableEvent, WorkspaceContext
from corral.actors.workspace.messages import (
    DirectoryProbed,
    JobFinished,
)
from corral.actors.workspace.opening import CANCELED_BY_ARCHIVE, REMOVED
from corral.actors.workspace.stages import STAGES
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages import keepers
from corral.protocol.messages.base import (
    JOURNAL,
    KEEPERS,
    PeerUp,
    Tick,
    get_fence_address,
)
from corral.protocol.messages.calls import (
    ClientResponse,
)
from corral.protocol.messages.instructions import (
    Abort,
    DeleteWorkspace,
    ExecuteTask,
    Finished,
    OpenWorkspace,
    RollBackWorkspace,
)
from corral.protocol.messages.journal import Recover
from corral.protocol.messages.workspaces import (
    ActiveTask,
    IdleAgentStopped,
    LoadWorkspace,
    SaveWorkspace,
    WorkspaceLoaded,
    WorkspaceSaved,
)
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    SUCCESS,
    Completion,
)

MAX_ATTEMPTS = 10  # each daemon crash before the launch uses one too
STORAGE_RETRY_S = 1.0

SCRIPT_LOST = Completion(
    None,
    ErrorInfo(
        ErrorCode.KEEPER_LOST,
        "The keeper of a script from corral.toml was killed, so the script's processes may still "
        "be running. The worktree was left as it is.",
    ),
)
SPARE_SCRIPT_LOST = Completion(
    None,
    ErrorInfo(
        ErrorCode.KEEPER_LOST,
        "The keeper of a spare's `teardown` was killed, so its processes may still be running.",
    ),
)

WorkspaceEvent = DeferrableEvent | WorkspaceLoaded | WorkspaceSaved | PeerUp | Tick


class Workspace(WorkspaceContext):
    def handle_event(self, event: WorkspaceEvent) -> None:
        self._dispatch_event(event)
        while not self.journal_request and self._run_next_action():
            pass
        if self.journal_request or self.task:
            return
        if (retry_at := closing.get_removal_retry_time(self)) is None:
            self.stop()
        else:
            self.set_timer(retry_at)

    def _dispatch_event(self, event: WorkspaceEvent) -> None:
        task = self.task
        match event:
            case WorkspaceLoaded():
                self._handle_loaded(event)
            case WorkspaceSaved():
                self._handle_saved(event)
            case PeerUp() | Tick():
                self._resend_requests()
            case _ if self.journal_request or not self.is_loaded:
                self.deferred_events.append(event)
                if not self.journal_request:
                    self.send_journal_request(LoadWorkspace(self.id, self.now))
            case ExecuteTask():
                self._handle_instruction(event)
            case Abort(instruction, reason):
                self._handle_abort(instruction, COMPLETION_BY_REASON[reason])
            case keepers.TreeFound(process):
                if not (task and task.process == process):
                    self.send(KEEPERS, keepers.Discard(process))
            case keepers.Spawned(process, keeper):
                if task and task.process == process:
                    self.task = replace(task, keeper=keeper)
                    self.save_record()
            case JobFinished(process):
                if task and task.process == process:
                    self._handle_job_finished(task, event)
            case DirectoryProbed():
                if task and task.stage == "probe":
                    opening.handle_probed(self, task, event)
            case ClientResponse(agent_id):
                if task and task.stage == "stop" and agent_id in self.stopping_agent_ids:
                    closing.handle_agent_response(self, task, agent_id, event)
            case IdleAgentStopped(agent_id):
                if task and agent_id in self.stopping_agent_ids:
                    job_tasks.handle_agent_stopped(self, task, event)
            case Recover():
                if not task and self.record.status == "removing":
                    self.removal_retry_at = self.removal_retry_at or self.now
            case _:
                assert_never(event)

    def _run_next_action(self) -> bool:
        """Return False if there is none. Events come first, so an Abort can prevent a launch."""
        if self.deferred_events:
            self._dispatch_event(self.deferred_events.pop(0))
        elif self.task and self.task.keeper and not self.is_launched:
            self.launch_process(self.task)
        elif self.queue and not self.task:
            self._begin_task(self.queue.pop(0))
        elif not self.task and (closing.get_removal_retry_time(self) or math.inf) <= self.now:
            closing.retry_removal(self)
        else:
            return False
        return True

    def _handle_instruction(self, instruction: ExecuteTask) -> None:
        task = self.task
        if receipt := self._find_receipt(instruction):
            self.send(get_fence_address(instruction.key), receipt)
        elif task and _is_repeat(task.instruction, instruction):
            self.task = replace(task, instruction=instruction)
            if _is_rollback_without_teardown(self.task):
                self.terminate_process(task, "teardown")
            elif self.is_launched and instruction != task.instruction:
                self.send_limit(self.task)
        else:
            for index, queued in enumerate(self.queue):
                if _is_repeat(queued, instruction):
                    self.queue[index] = instruction
                    break
            else:
                self.queue.append(instruction)
            if task and self._is_preparing(task):  # only its discard can arrive meanwhile
                self._handle_abort(task.instruction, COMPLETION_BY_REASON["cancel"])
            elif task and task.stage == "setup" and self.has_queued_archive():
                self.task = replace(task, completion=task.completion or CANCELED_BY_ARCHIVE)
                self.terminate_process(task, "setup")

    def _is_preparing(self, task: ActiveTask) -> bool:
        return self.record.spare is not None and isinstance(task.request, OpenWorkspace)

    def _handle_abort(self, instruction: ExecuteTask, completion: Completion) -> None:
        task = self.task
        if not (task and _is_repeat(task.instruction, instruction)):
            self.queue = [queued for queued in self.queue if not _is_repeat(queued, instruction)]
            rejection = Finished(instruction.number, stages.get_step(instruction), completion)
            receipt = self._find_receipt(instruction) or rejection
            self.send(get_fence_address(instruction.key), receipt)
        elif task.stage in ("stop", "suspend"):
            self.complete_task(task.initial_status, completion)
        elif not STAGES[task.stage].is_cleanup:
            self.task = replace(task, completion=task.completion or completion)
            self.terminate_process(task, task.stage)
        elif task.stage == "pack" and isinstance(task.request, DeleteWorkspace):
            self.task = replace(task, completion=task.completion or completion)  # skips "delete"

    def _begin_task(self, instruction: ExecuteTask) -> None:
        status = self.record.status
        self.task = task = ActiveTask(instruction, status)
        request, self.is_launched = task.request, False
        if not instruction.key:
            spare_tasks.begin_task(self, task)
        elif self.record.spare and isinstance(request, OpenWorkspace) and request.worktree:
            opening.begin_creation(self, task, request)
        elif status == "removed" or self.record.spare:
            self.complete_unsaved(SUCCESS if isinstance(request, RollBackWorkspace) else REMOVED)
        elif isinstance(request, OpenWorkspace):
            opening.begin_open(self, task, request)
        elif stages.list_stages(request) and status != "removing":
            job_tasks.begin_task(self, task)
        elif stages.get_step(instruction) not in ("shelve", "undo", "delete"):
            self.complete_unsaved(REMOVED)
        elif status == "removing":  # an earlier removal failed
            self.enter_stage("remove")
        elif isinstance(request, DeleteWorkspace):
            deleting.begin_task(self, request)
        elif isinstance(request, RollBackWorkspace):
            if self.record.created_by_phase == instruction.number:
                closing.claim_workspace(self, "removing")
            elif status == "active" and self.record.restored_by_phase == instruction.number:
                closing.claim_workspace(self, "archiving")
            else:
                self.complete_unsaved(SUCCESS)
        elif task.request.agent_id and not self.record.checkout:
            closing.stop_agents(self, replace(task, keeps_workspace=True), ())
        else:
            closing.claim_workspace(self, "archiving")

    def _find_receipt(self, instruction: ExecuteTask) -> Finished | None:
        for receipt in self.record.receipts:
            if (receipt.number, receipt.step) == (instruction.number, stages.get_step(instruction)):
                return receipt
        return None

    def _handle_job_finished(self, task: ActiveTask, event: JobFinished) -> None:
        rules = STAGES[task.stage]
        # TEARDOWN_TIMEOUT_S is reported as a deadline too, but ends only the script.
        is_script_timeout = (
            task.stage == "teardown"
            and event.expired == "deadline"
            and (task.request.deadline or math.inf) > self.now
        )
        if event.expired and not is_script_timeout:
            task = replace(task, completion=task.completion or COMPLETION_BY_REASON[event.expired])
        notes, output_tail = task.notes + event.status.notes, event.output_tail or task.output_tail
        self.task = task = replace(task, notes=notes, output_tail=output_tail)
        self.record = stages.apply_result(self.record, task.stage, event)
        self.exited_processes.append(event.process)

        can_retry = task.attempt < MAX_ATTEMPTS and (rules.is_idempotent or not event.has_started)
        is_required = rules.is_cleanup or not (
            task.completion or _is_rollback_without_teardown(task)
        )
        is_lost = event.is_lost and task.keeper is not None and task.keeper.boot == self.boot
        if is_lost and task.spare:
            self.task = task = replace(task, completion=SPARE_SCRIPT_LOST)
            opening.handle_spare_torn_down(self, task, event)
        elif is_lost and not self.record.spare:
            self.complete_task("active", SCRIPT_LOST)
        elif not event.is_complete and can_retry and is_required:
            self.enter_stage(task.stage, task.attempt + 1)
        elif self._is_preparing(task):
            spare_tasks.continue_preparation(self, task, event)
        elif task.stage in stages.list_stages(task.request):
            job_tasks.handle_job_finished(self, task, event)
        elif task.stage in ("audit", "delete"):
            deleting.handle_job_finished(self, task, event)
        elif rules.is_cleanup:
            closing.handle_cleanup_finished(self, task, event)
        elif task.stage == "teardown" and task.spare and self.record.status == "creating":
            opening.handle_spare_torn_down(self, task, event)
        elif task.stage == "teardown":
            closing.handle_teardown_finished(self, task, event)
        elif event.error or task.completion:
            opening.revert_open(self, task, event)
        elif task.stage in ("create", "unpack"):
            opening.handle_checked_out(self, task, event)
        else:
            opening.continue_open(self, task)

    def _resend_requests(self) -> None:
        if self.journal_request:
            self.send(JOURNAL, self.journal_request)
        for agent_id in self.stopping_agent_ids:
            assert self.task
            if self.task.stage == "suspend":
                job_tasks.stop_idle_agent(self, agent_id)
            else:
                closing.archive_agent(self, self.task, agent_id)

    def _handle_loaded(self, event: WorkspaceLoaded) -> None:
        if self.journal_request != LoadWorkspace(self.id, event.requested_at):
            return
        if event.problem:
            return self.set_timer(self.now + STORAGE_RETRY_S)
        self.journal_request, self.is_loaded = None, True
        if event.record:
            self.record, self.task = replace(event.record, task=None), event.record.task
        if self.task and self.task.keeper:
            self.launch_process(self.task, adopt=self.task.keeper)
            if self._is_preparing(self.task):  # its environment was not kept
                self.deferred_events.insert(0, Abort(self.task.instruction, "cancel"))
        elif self.task:  # only "stop" and "suspend" are saved without a keeper
            self.save_record(list_agents=True)

    def _handle_saved(self, event: WorkspaceSaved) -> None:
        request = self.journal_request
        if not (isinstance(request, SaveWorkspace) and request.record.revision == event.revision):
            return
        if event.problem:
            return self.set_timer(self.now + STORAGE_RETRY_S)
        self.journal_request = None
        while self.exited_processes:
            self.send(KEEPERS, keepers.Discard(self.exited_processes.pop()))
        if request.list_agents and self.task:
            handlers = job_tasks if self.task.stage == "suspend" else closing
            handlers.handle_agents_listed(self, self.task, event.agents)


def _is_repeat(first: ExecuteTask, second: ExecuteTask) -> bool:
    return first.number == second.number and type(first.task) is type(second.task)


def _is_rollback_without_teardown(task: ActiveTask) -> bool:
    return isinstance(task.request, RollBackWorkspace) and not task.request.teardown
