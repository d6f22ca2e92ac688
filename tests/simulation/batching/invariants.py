"""Checks the order, concurrency and result of each batch against what its agents ran."""

import math

from msgspec.structs import replace

from corral.actors.journal import reads
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import Cancel, Renew, Run, Shutdown, SubmitBatch
from corral.protocol.messages.instructions import ExecuteTask, Turn
from corral.protocol.messages.journal import Load
from tests.simulation.invariants import InvariantChecker
from tests.simulation.violations import check_invariant

LIMIT_MARGIN_S = 1  # for the commits between the check of a limit and a dispatch
_TRANSIENT_CODES = (ErrorCode.STORAGE_FAILED, ErrorCode.DAEMON_UNAVAILABLE)


class BatchInvariantChecker(InvariantChecker):
    def __init__(self, simulation):
        super().__init__(simulation)
        # By batch key: why no attempt may start until the next submission.
        self._end_reasons = {}
        self._canceled_keys = set()  # of batches, until their next `retry`
        self._dispatched_keys = set()

    @property
    def _clients(self):
        return self.simulation.clients

    def get_task(self, tag):
        batch_key, task_id = self._clients.task_by_tag[tag]
        tasks = self._clients.batches[batch_key].request.tasks
        return next(task for task in tasks if task.id == task_id)

    def _list_task_tags(self, batch_key, task_id):
        return [
            tag for tag, task in self._clients.task_by_tag.items() if task == (batch_key, task_id)
        ]

    def _list_submissions(self, batch_key):
        return [call for call in self._list_calls(SubmitBatch) if call.request.key == batch_key]

    def _is_attempt(self, tag):
        return isinstance(self._clients.prompt_requests[tag], Run)

    def _has_passed(self, tag):
        """Whether this attempt or correction has passed its task's check, and that is stored."""
        turns = self.follow_ups.turns_by_tag[tag]
        if not turns or turns[-1].stop_reason != "end_turn":
            return False
        if self.get_task(tag).run.verify and not (
            turns[-1].check and turns[-1].check.exit_code == 0
        ):
            return False
        record = reads.load_key(self._db, Load(self.key_by_tag[tag]), 0).record
        completion = record.phases[0].completion
        return completion is not None and completion.result == "succeeded"

    def _has_succeeded(self, batch_key, task_id):
        return any(map(self._has_passed, self._list_task_tags(batch_key, task_id)))

    def _list_running_keys(self, batch_key):
        return {
            tree.launch_request.key
            for tree in self.simulation.all_trees
            if tree.running
            and not tree.stop_level
            and tree.launch_request.key.startswith(f"{batch_key}/")
        }

    def _is_overtaken(self, call, batch_key):
        """Whether a submission may have taken effect after `call`."""
        return any(
            other is not call and (other.answered_at is None or other.answered_at >= call.sent_at)
            for other in self._list_submissions(batch_key)
        )

    def record_submission(self, request):
        self._end_reasons.pop(request.key, None)
        if request.retry:
            self._canceled_keys.discard(request.key)

    def record_shutdown(self, call, reply):
        for batch_key in () if reply.shutdown_result.unconfirmed else self._clients.batches:
            if not self._is_overtaken(call, batch_key):
                self._end_reasons.setdefault(batch_key, "canceled stays canceled")

    def check_step(self, actor, event, effects):
        super().check_step(actor, event, effects)
        for effect in effects:
            instruction = getattr(effect, "message", None)
            if isinstance(instruction, ExecuteTask) and isinstance(instruction.task, Turn):
                self._check_dispatch(instruction.key)

    def _check_dispatch(self, key):
        """No attempt begins after its batch's cancel, its deadline or the end of its lease."""
        batch_key, _, task_id = key.partition("/")
        if not task_id or key in self._dispatched_keys:
            return
        self._dispatched_keys.add(key)
        check_invariant(
            batch_key not in self._canceled_keys,
            "canceled stays canceled",
            f"{key} was dispatched after the cancel of its batch",
        )
        if self.simulation.has_disk_or_clock_fault:
            return
        round_record = reads.find_record(self._db, self.lineages[key][-1])
        due_times = [round_record.deadline or math.inf]
        calls = [c for c in self._list_calls(SubmitBatch | Renew) if c.request.key == batch_key]
        leases = [call.request.limits.lease for call in self._list_submissions(batch_key)]
        if all(leases):
            due_times.append(max(call.answered_at or math.inf for call in calls) + max(leases))
        delay_s = self.simulation.timeline.time - min(due_times)
        check_invariant(delay_s < LIMIT_MARGIN_S, "limits", f"{key} started {delay_s} s too late")

    def check_prompt(self, turn):
        self._update_expected_checks(turn.tag)
        super().check_prompt(turn)
        if not self._is_attempt(turn.tag):
            return
        key, (batch_key, task_id) = self.key_by_tag[turn.tag], self._clients.task_by_tag[turn.tag]
        reason = self._end_reasons.get(batch_key)
        check_invariant(not reason, reason, f"{key} got a prompt after the end of its batch")
        for dependency_id in self.get_task(turn.tag).after:
            check_invariant(
                self._has_succeeded(batch_key, dependency_id),
                "order",
                f"{key} got a prompt, though {dependency_id} has not succeeded",
            )
        running_keys = self._list_running_keys(batch_key)
        jobs = self._clients.batches[batch_key].request.jobs
        check_invariant(len(running_keys) <= jobs, "jobs", f"{sorted(running_keys)} exceed {jobs}")
        self._check_attempts(key, batch_key, task_id)

    def _check_attempts(self, key, batch_key, task_id):
        attempt = int(key.partition("#")[2] or 1)
        retry_count = sum(call.request.retry for call in self._list_submissions(batch_key))
        check_invariant(
            attempt <= 1 + retry_count, "at most once", f"{key} ran after {retry_count} retries"
        )
        passed_tags = [
            tag
            for tag in self._list_task_tags(batch_key, task_id)
            if self._is_attempt(tag) and self._has_passed(tag)
        ]
        check_invariant(not passed_tags, "at most once", f"{key} ran after its task succeeded")

    def _update_expected_checks(self, tag):
        """A correction has its task's checks, unless it is repeated after a later attempt."""
        run, requests = self.get_task(tag).run, self._clients.prompt_requests
        if correction := reads.find_record(self._db, self.key_by_tag[tag]).phases[0].correction:
            verify = run.verify if correction.has_task_checks else None
            requests[tag] = replace(requests[tag], verify=verify, attempts=run.attempts)

    def _has_stop_cause(self, turn):
        return bool(self._list_calls(Shutdown)) or super()._has_stop_cause(turn)

    def _has_indirect_cancel(self, operation):
        return bool(self._list_calls(Shutdown))

    def check_reply(self, call, operation):
        if getattr(call.request, "key", None) in self._clients.batches:
            self._check_batch(call, operation)
        else:
            super().check_reply(call, operation)

    def check_rejection(self, call, error):
        """Only an edit, a full disk or `daemon stop` excuses it once the batch is acknowledged."""
        key = getattr(call.request, "key", None)
        if error.code == ErrorCode.KEY_CONFLICT and self._clients.batches[key].is_edited:
            return
        is_acknowledged = any(
            other.operation and other.answered_at < call.sent_at
            for other in self._list_submissions(key)
        )
        check_invariant(
            not is_acknowledged or error.code in _TRANSIENT_CODES,
            "nothing is lost",
            f"{type(call.request).__name__} of {key} was rejected: {error}",
        )

    def check_page(self, call, page):
        self._check_batch(call, page.operation)
        for report in page.tasks:
            check_invariant(
                report.operation.result != "succeeded"
                or self._has_succeeded(call.request.key, report.id),
                "no guessing",
                f"{report.operation.key} is reported as succeeded",
            )

    def _check_batch(self, call, operation):
        batch_key = call.request.key
        if isinstance(call.request, Cancel):
            self.cancel_acknowledged.setdefault(operation.key, self.simulation.timeline.time)
            if not self._is_overtaken(call, batch_key):
                self._canceled_keys.add(batch_key)
        if operation.outcome != "settled" or self._is_overtaken(call, batch_key):
            return
        is_canceled = isinstance(call.request, Cancel)
        invariant = "canceled stays canceled" if is_canceled else "pending until over"
        self._end_reasons.setdefault(batch_key, invariant)
        running_keys = self._list_running_keys(batch_key)
        check_invariant(not running_keys, invariant, f"{batch_key} settled beside {running_keys}")
        if operation.result == "succeeded":
            for task_id in self._list_accepted_ids(batch_key):
                check_invariant(
                    self._has_succeeded(batch_key, task_id),
                    "no guessing",
                    f"{batch_key} succeeded without {task_id}",
                )

    def _list_accepted_ids(self, batch_key):
        """The tasks of the first plan. A submission that adds others may have been rejected."""
        return [task.id for task in self._list_submissions(batch_key)[0].request.tasks]

    def may_lack_phases(self, operation):
        return operation.fenced

    def check_final_batch(self, key, operation):
        """`Batch.reports` has only the pages that followed a cursor, so a missed change shows."""
        reports = self._clients.batches[key].reports
        results = {task_id: report.operation.result for task_id, report in reports.items()}
        has_succeeded = set(results.values()) == {"succeeded"}
        check_invariant(
            (operation.result == "succeeded") == has_succeeded or operation.fenced,
            "no guessing",
            f"{key} is {operation.result}, and its tasks are {results}",
        )
        has_interruption = operation.fenced or self._list_calls(Shutdown)
        for task_id, report in reports.items():
            check_invariant(
                (report.stage, report.operation.outcome) == ("ended", "settled"),
                "pending until over",
                f"{key} has ended, but reports {report}",
            )
            tags = self._list_task_tags(key, task_id)
            if report.operation.corrects:
                self._check_last_turn(report.operation)
            check_invariant(
                results[task_id] == "succeeded"
                or not any(self._is_attempt(tag) and self._has_passed(tag) for tag in tags),
                "nothing is lost",
                f"{key}/{task_id} has succeeded, but reports {report}",
            )
            # After a correction that follows the batch's end, only a rerun starts the next tasks.
            is_ready = all(
                results[dependency_id] == "succeeded"
                and reports[dependency_id].operation.key.startswith(key)
                for dependency_id in report.after
            )
            check_invariant(
                results[task_id] or has_interruption or not is_ready,
                "progress",
                f"{key}/{task_id} never started: {report.operation.error}",
            )

    def check_usage(self, key, operation):
        reports = self._clients.batches[key].reports
        expected_count = sum(
            attempt.usage.output_tokens
            for report in reports.values()
            for attempt in (*report.history, report.operation)
        )
        check_invariant(
            operation.usage.output_tokens == expected_count,
            "usage adds up",
            f"{key} reports {operation.usage}, and its tasks {expected_count} tokens",
        )

    def _check_last_turn(self, correction):
        """A later turn may have undone the work that passed."""
        turns = [
            turn
            for tree in self.simulation.agent_trees
            for turn in tree.turns
            if tree.agent_id == correction.agent_id and turn.token_count
        ]
        check_invariant(
            self._has_passed(turns[-1].tag),
            "no guessing",
            f"{correction.key} counts as a success, though {turns[-1].tag} followed it",
        )

    def check_retry(self, key, retried_at):
        """The last `retry` had no limit and met no fault, so each task that is ready has run."""
        reports = self._clients.batches[key].reports
        succeeded_ids = {
            task_id for task_id in reports if reports[task_id].operation.result == "succeeded"
        }
        for task_id, report in reports.items():
            operation = report.operation
            has_run = not operation.fenced and (operation.ended_at or 0) >= retried_at
            check_invariant(
                has_run or task_id in succeeded_ids or not succeeded_ids.issuperset(report.after),
                "progress",
                f"a retry left {operation.key} {operation.result}: {operation.error}",
            )
