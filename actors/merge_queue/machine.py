"""The merge queue of one repository and target branch. It works on one stack at a time.

The target moves only to a commit that has passed its checks, and only after the fence of each
changeset in it has granted the swap. No job starts and no result is reported before the record is
committed to the journal, so after a crash the new machine adopts the job's keeper and continues.
"""

from collections.abc import Iterable
from typing import assert_never

from msgspec import field
from msgspec.structs import replace

from corral.actors.merge_queue import errors, stacks, stages
from corral.actors.merge_queue.stages import STAGES
from corral.actors.runtime.state_machine import StateMachine
from corral.actors.workspace.jobs import interface
from corral.actors.workspace.messages import JobFinished, make_job_process_name
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages import keepers
from corral.protocol.messages.base import (
    JOBS,
    JOURNAL,
    KEEPERS,
    PeerUp,
    Tick,
    get_fence_address,
    get_merge_queue_address,
)
from corral.protocol.messages.instructions import (
    Abort,
    ExecuteTask,
    Finished,
    RequestSwap,
    SwapDecided,
)
from corral.protocol.messages.merges import (
    CheckWorktree,
    LoadMergeQueue,
    MergeQueueLoaded,
    MergeQueueRecord,
    MergeQueueSaved,
    MergeReceipt,
    MergeStage,
    QueueEntry,
    QueueJob,
    SaveMergeQueue,
    Stack,
)
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import COMPLETION_BY_REASON, SUCCESS, Completion, make_failure

MAX_JOB_ATTEMPTS = 10
STORAGE_RETRY_S = 1.0

# These events wait in `MergeQueue.deferred_events` while a journal request is pending.
DeferrableEvent = (
    ExecuteTask | Abort | SwapDecided | JobFinished | keepers.Spawned | keepers.TreeFound
)
MergeQueueEvent = DeferrableEvent | MergeQueueLoaded | MergeQueueSaved | PeerUp | Tick


class MergeQueue(StateMachine):
    id: Unredacted[str]
    boot: Unredacted[str]
    record: MergeQueueRecord = MergeQueueRecord("")  # `id` is empty until it is loaded
    waiting_entries: list[QueueEntry] = field(default_factory=list)
    journal_request: LoadMergeQueue | SaveMergeQueue | None = None
    deferred_events: list[DeferrableEvent] = field(default_factory=list)
    needs_save: bool = False
    is_launched: bool = False
    ungranted_numbers: list[int] = field(default_factory=list)  # in the stage "grant"
    # These two take effect after the next save.
    unreported_receipts: list[MergeReceipt] = field(default_factory=list)
    exited_processes: list[str] = field(default_factory=list)

    def handle_event(self, event: MergeQueueEvent) -> None:
        self._dispatch_event(event)
        while not self.journal_request and self._run_next_action():
            pass
        if not self.journal_request and self.record.stage == "idle":
            self.stop()

    def _dispatch_event(self, event: MergeQueueEvent) -> None:
        job = self.record.job
        match event:
            case MergeQueueLoaded():
                self._handle_loaded(event)
            case MergeQueueSaved():
                self._handle_saved(event)
            case PeerUp() | Tick():
                if self.journal_request:
                    self.send(JOURNAL, self.journal_request)
                self._request_grants(self.ungranted_numbers)
            case _ if self.journal_request or not self.record.id:
                self.deferred_events.append(event)
                if not self.journal_request:
                    self._send_journal_request(LoadMergeQueue(self.id, self.now))
            case ExecuteTask():
                self._handle_instruction(QueueEntry(event))
            case Abort(instruction, reason):
                self._handle_instruction(QueueEntry(instruction, COMPLETION_BY_REASON[reason]))
            case SwapDecided():
                self._handle_swap_decided(event)
            case keepers.TreeFound(process):
                if not (job and job.process == process):
                    self.send(KEEPERS, keepers.Discard(process))
            case keepers.Spawned(process, keeper):
                if job and job.process == process:
                    self.record = replace(self.record, job=replace(job, keeper=keeper))
                    self.needs_save = True
            case JobFinished(process):
                if job and job.process == process:
                    self._handle_job_finished(job, event)
            case _:
                assert_never(event)

    def _run_next_action(self) -> bool:
        """Return False if there is none. Events come first, so that they share a save."""
        record = self.record
        if self.deferred_events:
            self._dispatch_event(self.deferred_events.pop(0))
        elif record.stage == "idle" and self.waiting_entries:
            self._begin_stack()
        elif record.stage == "idle" and record.latest_changeset:
            self._start_job("clean_up")
        elif record.job and not record.job.keeper:
            return False  # Spawned or JobFinished will follow
        elif self.needs_save:
            self._save_record()
        elif record.job and not self.is_launched:
            self._launch_job()
            self._send_limit()
        elif self.exited_processes:
            self.send(KEEPERS, keepers.Discard(self.exited_processes.pop()))
        elif self.unreported_receipts and record.stage != "clean_up":
            # The last results wait for "clean_up", so that a merge returns to a clean repository.
            receipt = self.unreported_receipts.pop(0)
            self.send(get_fence_address(receipt.key), receipt.report)
        else:
            return False
        return True

    # Instructions from fences

    def _handle_instruction(self, new: QueueEntry) -> None:
        """`new` may be a repeat, with a later lease or an abort."""
        if new.number in self.record.settled_numbers:
            return
        for receipt in self.record.receipts:
            if receipt.report.number == new.number:
                return self.unreported_receipts.append(receipt)
        for index, entry in enumerate(self.record.stack.entries):
            if entry.number == new.number:
                return self._update_stack_entry(index, new)
        for index, entry in enumerate(self.waiting_entries):
            if entry.number == new.number:
                new = replace(new, restart_count=self.waiting_entries.pop(index).restart_count)
                break
        self._enqueue_entries([new])

    def _update_stack_entry(self, index: int, new: QueueEntry) -> None:
        entries = list(self.record.stack.entries)
        old = entries[index]
        entries[index] = replace(old, instruction=new.instruction, abort=old.abort or new.abort)
        self._set_stack(replace(self.record.stack, entries=tuple(entries)))
        if new.abort:
            self._interrupt_stage()
        elif new.number in self.ungranted_numbers:  # its fence could not store the grant
            self._request_grants([new.number])
        elif self.record.job and self.is_launched:
            self._send_limit()

    def _interrupt_stage(self) -> None:
        """If an entry is aborted, end the job. A swap goes on, and the abort gets its outcome."""
        record = self.record
        if not self._is_interrupted():
            return
        if record.job:
            self.is_launched = True  # prevents a launch that has not happened yet
            grace_periods = stages.get_grace_periods(record)
            self.send(JOBS, keepers.Terminate(record.job.process, "terminate", grace_periods))
        else:
            self._dissolve_stack()

    def _is_interrupted(self) -> bool:
        is_aborted = any(entry.abort for entry in self.record.stack.entries)
        return is_aborted and STAGES[self.record.stage].is_interruptible

    def _enqueue_entries(self, entries: Iterable[QueueEntry]) -> None:
        for entry in entries:
            if entry.abort:
                self._complete_entry(entry, entry.abort)
            elif entry.restart_count >= stacks.MAX_RESTARTS:
                self._complete_entry(entry, errors.TARGET_UNSTABLE)
            else:
                self.waiting_entries.append(replace(entry, commit="", completion=None))

    def _complete_entry(
        self,
        entry: QueueEntry,
        completion: Completion,
        notes: tuple[str, ...] = (),
        commit: str | None = None,
    ) -> None:
        report = Finished(entry.number, "merge", completion, notes=notes, merged_commit=commit)
        receipt = MergeReceipt(entry.instruction.key, report)
        self.record = replace(self.record, receipts=(*self.record.receipts, receipt))
        self.unreported_receipts.append(receipt)
        self.needs_save = True

    # The stack

    def _begin_stack(self) -> None:
        entries = stacks.select_entries(self.waiting_entries, self.record.consecutive_failure_count)
        numbers = {entry.number for entry in entries}
        self.waiting_entries = [
            entry for entry in self.waiting_entries if entry.number not in numbers
        ]
        self.record = replace(
            self.record, stack=Stack(tuple(entries)), latest_changeset=entries[0].request.changeset
        )
        self._start_job("stack")

    def _set_stack(self, stack: Stack) -> None:
        self.record = replace(self.record, stack=stack)

    def _advance_stack(self) -> None:
        """Complete the entries whose result is final, then check or swap the next candidate."""
        entries = list(self.record.stack.entries)
        while entries and (completion := entries[0].completion):
            entry = entries.pop(0)
            notes = (errors.EMPTY_NOTE,) if completion == SUCCESS else ()
            self._complete_entry(entry, completion, notes)
            if entry.commit:  # the later commits contain it
                failure_count = self.record.consecutive_failure_count + 1
                self.record = replace(self.record, consecutive_failure_count=failure_count)
                return self._dissolve_stack(entries)
        stack = replace(self.record.stack, entries=tuple(entries))
        self._set_stack(stack)
        if not entries or any(entry.abort for entry in entries):
            self._dissolve_stack()
        elif checks := stacks.list_checks(self.record)[stack.passed_check_count :]:
            self.record = replace(self.record, check=checks[0])
            self._start_job("prepare")
        else:
            self._begin_grant()

    def _can_extend_stack(self) -> bool:
        """Until its first check begins, stacking again costs less than a second check would."""
        stack, failure_count = self.record.stack, self.record.consecutive_failure_count
        if stack.passed_check_count or any(e.commit and e.completion for e in stack.entries):
            return False
        selected = stacks.select_entries([*stack.entries, *self.waiting_entries], failure_count)
        return len(selected) > len(stack.entries)

    def _dissolve_stack(self, remaining_entries: Iterable[QueueEntry] | None = None) -> None:
        """Put `remaining_entries`, by default all, back in the queue."""
        entries = self.record.stack.entries if remaining_entries is None else remaining_entries
        self._set_stack(Stack())
        self._set_stage("idle")
        self._enqueue_entries(entries)

    def _restart_stack(self) -> None:
        entries = self.record.stack.entries
        self._dissolve_stack(replace(e, restart_count=e.restart_count + 1) for e in entries)

    def _fail_entries(self, failures: Iterable[tuple[QueueEntry, Completion]]) -> None:
        """Complete these entries of the stack, and put the others back in the queue."""
        remaining_entries = list(self.record.stack.entries)
        for entry, failure in failures:
            remaining_entries.remove(entry)
            self._complete_entry(entry, failure)
        self._dissolve_stack(remaining_entries)

    # The swap

    def _begin_grant(self) -> None:
        self._set_stage("grant")
        candidate = stacks.get_candidate(self.record.stack)
        self.ungranted_numbers = [entry.number for entry in candidate]
        self._request_grants(self.ungranted_numbers)

    def _request_grants(self, numbers: list[int]) -> None:
        candidate = stacks.get_candidate(self.record.stack)
        for entry in candidate:
            if entry.number in numbers:
                request = RequestSwap(self.id, entry.number, candidate[-1].commit)
                self.send(get_fence_address(entry.instruction.key), request)

    def _handle_swap_decided(self, decision: SwapDecided) -> None:
        if decision.number not in self.ungranted_numbers:
            return
        candidate = stacks.get_candidate(self.record.stack)
        if decision.commit != candidate[-1].commit:
            return
        self.ungranted_numbers.remove(decision.number)
        if not decision.is_granted:
            # The fence replaces this completion with that of its own reason.
            refused = (entry for entry in candidate if entry.number == decision.number)
            self._fail_entries((entry, COMPLETION_BY_REASON["cancel"]) for entry in refused)
        elif not self.ungranted_numbers:
            self._start_job("swap")

    def _handle_swap_finished(self, job: QueueJob, event: JobFinished) -> None:
        result, stage = interface.SwapResult.decode(event.outputs), self.record.stage
        candidate = stacks.get_candidate(self.record.stack)
        if stage == "swap" and not event.is_complete:
            if event.expired:
                self._set_stack(stacks.abort_candidate(self.record.stack, errors.SWAP_TIMED_OUT))
            self._start_job("recover")  # never the swap again: its grants may be stale
        elif stage == "recover" and event.error and job.attempt < MAX_JOB_ATTEMPTS:
            self._start_job("recover", job.attempt + 1)
        elif result.is_swapped:
            self._land_candidate(candidate, event.error)
        elif result.blocked_indexes:
            blocked = zip(result.blocked_indexes, result.blocked_messages, strict=True)
            self._fail_entries(
                (candidate[index], make_failure(ErrorCode.WORKSPACE_FAILED, message))
                for index, message in blocked
            )
        elif event.error and stage == "recover":
            unknown = errors.build_swap_unknown(candidate[-1].commit, event.error)
            self._fail_entries((entry, unknown) for entry in candidate)
        elif event.error:
            self._fail_entries((entry, Completion("failed", event.error)) for entry in candidate)
        else:
            self._restart_stack()

    def _land_candidate(self, candidate: list[QueueEntry], error: ErrorInfo | None) -> None:
        """`error` came after the target had moved, so it is only a note."""
        record, commit = self.record, candidate[-1].commit
        notes = record.stack.notes + ((error.message,) if error else ())
        if not stacks.list_checks(record):
            notes += (errors.UNCHECKED_NOTE,)
        for entry in candidate:
            self._complete_entry(entry, SUCCESS, notes, commit)
        landed_numbers = {entry.number for entry in candidate}
        entries = tuple(e for e in record.stack.entries if e.number not in landed_numbers)
        self.record = replace(
            self.record,
            stack=Stack(entries, commit, notes=record.stack.notes),
            landed_checks=stacks.add_landed_checks(record),
            consecutive_failure_count=0,
        )
        if record.stage == "recover":  # a reboot may have lost the later commits
            self._dissolve_stack()
        else:
            self._advance_stack()

    # Stages and their jobs

    def _set_stage(self, stage: MergeStage, job: QueueJob | None = None) -> None:
        """The only writer of `MergeQueueRecord.stage`."""
        current = self.record.stage
        assert stage in ("idle", current, *STAGES[current].next_stages), (current, stage)
        self.record = replace(self.record, stage=stage, job=job)
        self.needs_save, self.is_launched, self.ungranted_numbers = True, False, []

    def _start_job(self, stage: MergeStage, attempt: int = 1) -> None:
        """Request a keeper for the job of `stage`."""
        self.record = replace(self.record, process_count=self.record.process_count + 1)
        process = make_job_process_name(get_merge_queue_address(self.id), self.record.process_count)
        self._set_stage(stage, QueueJob(process, self.now, attempt))
        self.send(KEEPERS, keepers.Spawn(process))

    def _launch_job(self, adopt: keepers.Keeper | None = None) -> None:
        self.is_launched = True
        self.send(JOBS, replace(stages.build_command(self.record), adopt=adopt))

    def _send_limit(self) -> None:
        if limit := stages.build_limit(self.record):
            self.send(JOBS, limit)

    def _handle_job_finished(self, job: QueueJob, event: JobFinished) -> None:
        stage, stack = self.record.stage, self.record.stack
        self.exited_processes.append(event.process)
        notes = tuple(dict.fromkeys(stack.notes + event.status.notes))
        self._set_stack(replace(stack, notes=notes))
        is_from_earlier_boot = job.keeper is not None and job.keeper.boot != self.boot
        can_retry = job.attempt < MAX_JOB_ATTEMPTS
        if stage in ("swap", "recover"):
            self._handle_swap_finished(job, event)
        elif stage == "clean_up" and not (event.is_complete or event.expired) and can_retry:
            self._start_job(stage, job.attempt + 1)
        elif stage == "clean_up":
            self._handle_cleanup_finished(event)
        elif event.is_lost and not is_from_earlier_boot:
            suspects = stacks.get_candidate(stack) or stack.entries[:1]
            self._fail_entries((entry, errors.SCRIPT_LOST) for entry in suspects)
        elif self._is_interrupted():
            self._dissolve_stack()
        elif is_from_earlier_boot:  # the files of earlier jobs were not synced
            self._restart_stack()
        elif stage == "teardown":
            self._advance_stack()
        elif event.expired == "deadline" and stages.is_limited_by_check_timeout(self.record):
            if STAGES[stage].is_script:
                self._apply_job_result(errors.build_check_timeout(self.record, event))
            else:
                failure = errors.build_git_timeout(self.record)
                self._fail_entries((entry, failure) for entry in stack.entries)
        elif event.expired:
            expiry = COMPLETION_BY_REASON[event.expired]
            self._fail_entries((entry, expiry) for entry in stack.entries)
        elif event.has_started and not event.is_complete:
            self._restart_stack()
        elif not event.has_started and can_retry:
            self._start_job(stage, job.attempt + 1)
        elif event.error and stage == "stack":
            # The cause may be the first entry's environment, so the others get their own try.
            self._fail_entries([(stack.entries[0], Completion("failed", event.error))])
        else:
            self._apply_job_result(event)

    def _apply_job_result(self, event: JobFinished) -> None:
        stage, stack = self.record.stage, self.record.stack
        if event.error:
            failure = errors.build_check_failure(self.record, event.error, event.feedback)
            self._set_stack(stacks.mark_candidate_failed(stack, failure))
        elif stage == "stack":
            result = interface.StackResult.decode(event.outputs)
            self._set_stack(stacks.apply_stack_result(stack, result))
        elif stage == "prepare" and self._can_extend_stack():
            return self._dissolve_stack()
        elif stage == "prepare":
            prepared = interface.PrepareResult.decode(event.outputs)
            worktree = CheckWorktree(prepared.root, prepared.setup, prepared.teardown)
            check = self.record.check
            if check and prepared.is_untrusted and not check.sandbox:
                check = replace(check, sandbox=stack.entries[0].request.default_sandbox)
            self.record = replace(self.record, worktree=worktree, check=check)
            return self._start_job("setup" if worktree.setup else "check")
        elif stage == "setup":
            return self._start_job("check")
        else:
            self._set_stack(replace(stack, passed_check_count=stack.passed_check_count + 1))
        if STAGES[stage].is_script and self.record.worktree.teardown:
            self._start_job("teardown")
        else:
            self._advance_stack()

    def _handle_cleanup_finished(self, event: JobFinished) -> None:
        if event.error and self.unreported_receipts:
            receipt = self.unreported_receipts.pop()
            notes = (*receipt.report.notes, f"The check's worktree remains. {event.error.message}")
            report = replace(receipt.report, notes=notes)
            self.unreported_receipts.append(replace(receipt, report=report))
        self.record = replace(self.record, latest_changeset=None, consecutive_failure_count=0)
        self._dissolve_stack()

    # The journal

    def _save_record(self) -> None:
        self.record = replace(self.record, revision=(self.record.revision[0] + 1, self.now))
        self.needs_save = False
        self._send_journal_request(SaveMergeQueue(self.record))

    def _send_journal_request(self, request: LoadMergeQueue | SaveMergeQueue) -> None:
        self.journal_request = request
        self.send(JOURNAL, request)

    def _handle_loaded(self, event: MergeQueueLoaded) -> None:
        if self.journal_request != LoadMergeQueue(self.id, event.requested_at):
            return
        if event.problem:
            return self.set_timer(self.now + STORAGE_RETRY_S)
        self.journal_request, self.record = None, event.record or MergeQueueRecord(self.id)
        if self.record.job:  # its keeper keeps its Limit, since the stored leases may be stale
            self._launch_job(adopt=self.record.job.keeper)
            self._interrupt_stage()
        elif self.record.stage == "grant":  # a reboot may have lost the stack's commits
            self._dissolve_stack()

    def _handle_saved(self, event: MergeQueueSaved) -> None:
        request = self.journal_request
        if not (isinstance(request, SaveMergeQueue) and request.record.revision == event.revision):
            return
        if event.problem:
            return self.set_timer(self.now + STORAGE_RETRY_S)
        self.journal_request = None
        record, settled_keys = self.record, set(event.settled_keys)
        numbers = (r.report.number for r in record.receipts if r.key in settled_keys)
        self.record = replace(
            record,
            receipts=tuple(r for r in record.receipts if r.key not in settled_keys),
            settled_numbers=(*record.settled_numbers, *numbers)[-stacks.MAX_STACK_ENTRIES :],
        )
