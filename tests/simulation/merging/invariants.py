"""Checks that only verified work merges: at most once, and never after an acknowledged cancel."""

from collections import defaultdict

from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import Merge
from corral.protocol.messages.instructions import (
    ExecuteTask,
    Finished,
    HandBackChangeset,
    MergeChangeset,
    RequestSwap,
    Turn,
)
from tests.simulation.invariants import InvariantChecker
from tests.simulation.merging.repository import has_conflict, list_new_changes
from tests.simulation.violations import check_invariant

_VERIFIED, _CANCELED = "only verified work merges", "canceled stays canceled"


class MergeInvariantChecker(InvariantChecker):
    def __init__(self, simulation):
        super().__init__(simulation)
        self.key_by_agent = {}  # the key of its latest turn
        self.instruction_by_head = {}  # each ExecuteTask with a MergeChangeset
        self.head_by_number = {}
        self.hand_back_numbers = defaultdict(set)  # by key
        self.checks = []  # each MergeJobTree that has run one
        self.swap_request_times = {}  # by (key, commit id): the first
        self.merged_commits = {}  # by key: the commit to which the target moved
        self.landed_checks = defaultdict(set)  # by parent key: its tasks' own commands

    @property
    def _repository(self):
        return self.simulation.repository

    def list_unmerged_keys(self, commit):
        return [instruction.key for instruction in self._list_instructions(commit)]

    def _list_instructions(self, commit):
        commits = self._repository.list_unmerged_commits(commit)
        return [self.instruction_by_head[commit.source_head] for commit in commits]

    def check_step(self, actor, event, effects):
        super().check_step(actor, event, effects)
        for effect in effects:
            address = getattr(effect, "to", "").partition("/")[2]
            match message := getattr(effect, "message", None):
                case ExecuteTask(key, task=Turn()):
                    self.key_by_agent[address] = self.key_by_tag[key] = key
                case ExecuteTask(key, number, task=HandBackChangeset()):
                    self.hand_back_numbers[key].add(number)
                case ExecuteTask(_, number, task=MergeChangeset(changeset)):
                    self.instruction_by_head[changeset.head] = message
                    self.head_by_number[number] = self._repository.commits[changeset.head]
                case RequestSwap(commit=commit_id):
                    now = self.simulation.timeline.time
                    self.swap_request_times.setdefault((address, commit_id), now)
                case Finished(number, "merge", completion) if completion.feedback:
                    self._check_blame(address, self.head_by_number[number], completion.error)

    def _check_blame(self, key, head, error):
        """A changeset fails only for what it does on top of a commit of the target."""
        if error.code == ErrorCode.MERGE_CONFLICT:
            is_justified = has_conflict(head, self._repository.tip)
        else:
            is_justified = any(
                check.commit.source_head == head.id
                and check.exit_code != 0
                and self._repository.is_merged(check.commit.parent)
                for check in self.checks
            )
        check_invariant(is_justified, "no guessing", f"{key} is blamed for {error.code}")

    def check_merge_check(self, job):
        is_ready = job.commit and not job.worktree.needs_setup
        check_invariant(is_ready, _VERIFIED, f"{job.name} runs in an unprepared worktree")
        self.checks.append(job)
        for key in self.list_unmerged_keys(job.commit):
            self._check_not_canceled(key, f"{key} was checked")

    def check_swap(self, commit):
        """The target is about to move to `commit`."""
        is_fast_forward = any(other is self._repository.tip for other in commit.list_history())
        check_invariant(is_fast_forward, "nothing is lost", f"{commit.id} drops the target's tip")
        is_intact = commit.boot == self.simulation.cluster.boot
        check_invariant(is_intact, "nothing is lost", f"{commit.id} predates a reboot")
        passed_commands = {
            check.work.text
            for check in self.checks
            if check.commit is commit and check.exit_code == 0
        }
        for instruction in self._list_instructions(commit):
            key = instruction.key
            self._check_cancel_lost(key, commit)
            missing_commands = self._collect_required_checks(instruction) - passed_commands
            check_invariant(
                not missing_commands, _VERIFIED, f"{key} merged without {sorted(missing_commands)}"
            )
            check_invariant(key not in self.merged_commits, "at most once", f"{key} merged twice")
            self.merged_commits[key] = commit

    def _check_cancel_lost(self, key, commit):
        """A cancel that is still pending may lose, but only to a grant requested before it."""
        self._check_not_canceled(key, f"{key} merged")
        now = self.simulation.timeline.time
        requested_at = self.swap_request_times.get((key, commit.id), now)
        for ancestor in self.lineages[key]:
            canceled_at = self.cancel_acknowledged.get(ancestor, now)
            check_invariant(
                requested_at <= canceled_at, _CANCELED, f"{key} merged after {ancestor}'s cancel"
            )

    def _collect_required_checks(self, instruction):
        """Return the commands that its commit must pass, and record them for its siblings."""
        request = self.simulation.clients.find_request(instruction.key)
        is_merge = isinstance(request, Merge)
        if common_check := (is_merge and request.verify) or self.simulation.project_check:
            return {common_check}
        commands = self.landed_checks[request.parent] if request.parent else set()
        commands.update(filter(None, [request.verify or instruction.task.check]))
        return commands

    def check_deletion(self, job):
        state = job.worktree.state
        check_invariant(state == "packed", "nothing is lost", f"{job.name} deletes files {state}")

    def check_prompt(self, turn):
        key = turn.tag
        if not self.hand_back_numbers[key]:
            return super().check_prompt(turn)
        self._check_not_canceled(key, f"{key} got another attempt")
        turns = self.follow_ups.turns_by_tag[key]
        turns.append(turn)
        requests = [request for request in self.simulation.clients.work if request.key == key]
        attempt_count = isinstance(requests[0], Merge) + sum(
            earlier.stop_reason != "outage" for earlier in turns
        )
        check_invariant(
            attempt_count <= (requests[0].attempts or 1),
            "at most once",
            f"{key} got {attempt_count} attempts",
        )

    def _check_stopped(self, call, operation):
        super()._check_stopped(call, operation)
        for check in self.checks:
            is_checked = check.running and operation.key in self.list_unmerged_keys(check.commit)
            check_invariant(
                not is_checked, "stopped means stopped", f"{operation.key} settled in {check.name}"
            )

    def _check_result(self, operation):
        super()._check_result(operation)
        key, commit = operation.key, self.merged_commits.get(operation.key)
        if key in self.simulation.resolved or not operation.phases:
            return
        if commit:
            check_invariant(
                (operation.result, operation.merged_commit) == ("succeeded", commit.id),
                "no guessing",
                f"{key} merged, but is {operation.result} at {operation.merged_commit}",
            )
        elif operation.result == "succeeded" and self._is_merge_requested(key):
            heads = [head for head, sent in self.instruction_by_head.items() if sent.key == key]
            changes = heads and self._repository.commits[heads[-1]].changes
            is_empty = heads and not list_new_changes(changes, self._repository.tip)
            check_invariant(is_empty, "no guessing", f"{key} succeeded without a merge")

    def _is_merge_requested(self, key):
        return any(
            request.key == key and (isinstance(request, Merge) or getattr(request, "merge_into", 0))
            for request in self.simulation.clients.work
        )

    def _check_turn(self, operation, tag):
        """A commit or a merge may fail after a complete turn, or add further turns."""
        request = self.simulation.clients.find_request(operation.key)
        if isinstance(request, Merge):
            return
        if not (request.merge_into or request.commit):
            super()._check_turn(operation, tag)
        elif operation.result == "succeeded":
            is_complete = self.follow_ups.is_complete(tag)
            check_invariant(is_complete, "no guessing", f"{tag} succeeded without a complete turn")
