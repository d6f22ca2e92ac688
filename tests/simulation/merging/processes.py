"""The agents, jobs and checks that read and change the model repository."""

from dataclasses import replace

from corral.actors.workspace.jobs import interface
from tests.simulation.agents import AgentTree
from tests.simulation.merging.repository import (
    TARGET,
    WorkingFiles,
    has_conflict,
    list_new_changes,
)
from tests.simulation.worktrees import JobTree


class EditingAgentTree(AgentTree):
    def _find_tag(self, text):
        """A task's tag is its key. The prompt after a hand-back may name other tasks."""
        return self.simulation.invariants.key_by_agent[self.agent_id]

    def _edit_files(self):
        super()._edit_files()
        repository = self.simulation.repository
        files = repository.files_by_root[self.cwd]
        if files.is_handed_back and self.rng.random() < 0.7:
            files.changes = tuple(replace(change, kind="good") for change in files.changes)
            files.has_markers = False
        elif self.rng.random() < 0.9:
            files.changes += (repository.create_change(f"{self.name}.{len(self.turns)}"),)
        files.is_handed_back = False


class MergeJobTree(JobTree):
    """A job acts at once, and reports after a delay, so a kill can separate the two."""

    def __init__(self, simulation, name):
        super().__init__(simulation, name)
        self.repository, self.checker = simulation.repository, simulation.invariants
        self.commit = None  # the one that a check runs on

    def _begin_job(self):
        if self.work.name == interface.CreateWorktree.NAME:
            self.repository.files_by_root[self.root] = WorkingFiles(self.repository.tip)
            self._write_result(interface.CreateResult(target=TARGET, is_base_on_target=True))
        elif self.work.name in (interface.PrepareCheck.NAME, interface.CleanUpQueue.NAME):
            self.worktree.state, self.repository.prepared_commit = "in between", None
        if self.work.name not in _HANDLERS:
            super()._begin_job()

    def _end_job(self, should_fail):
        if self.work.name not in _HANDLERS or not self.running:
            return super()._end_job(should_fail)
        request_type, handle_request = _HANDLERS[self.work.name]
        can_fail = request_type not in (interface.CleanUpQueue, interface.DeleteWorktree)
        if should_fail and can_fail and self.rng.random() < 0.3:
            result = _make_failure(interface.FAILED)
        else:
            result = handle_request(self, request_type.decode_options(self.work.options))
        self.simulation.timeline.call_later(self.rng.expovariate(100), self._report_result, result)

    def _report_result(self, result):
        if self.running:
            self._write_result(result)
            self._write_result(interface.JobStatus(is_complete=True))
            self.exit(0)

    def launch(self, start):
        if self.work.name == "check":
            self.commit, self.repository.prepared_commit = self.repository.prepared_commit, None
            self.checker.check_merge_check(self)
        elif self.work.name == interface.SwapTarget.NAME:
            self.simulation.race_with_swap(self)
        super().launch(start)

    def _end_script(self, should_fail):
        if self.work.name != "check":
            super()._end_script(should_fail and self.rng.random() < 0.3)
        elif self.running:
            self.write_output(f"<{self.name}>".encode())
            self.exit(int(not self.commit.passes_check()))
            self.simulation.race_with_swap(self)

    def _commit_changes(self, request):
        files = self.repository.files_by_root[request.root]
        if files.has_markers:
            self._write_result(interface.FeedbackResult(feedback="Conflict markers remain."))
            return _make_failure(interface.MERGE_CONFLICT)
        head = self.repository.create_commit(files.base, files.changes)
        project_check = self.simulation.project_check
        return interface.CommitResult(base=files.base.id, head=head.id, project_check=project_check)

    def _hand_back_changes(self, request):
        files, tip = self.repository.files_by_root[request.root], self.repository.tip
        files.has_markers |= has_conflict(self.repository.commits[request.head], tip)
        files.base, files.changes = tip, list_new_changes(files.changes, tip)
        files.is_handed_back = True
        return interface.FeedbackResult(feedback="A file conflicts." if files.has_markers else None)

    def _compare_changes(self, request):
        changes = self.repository.files_by_root[request.root].changes
        is_equal = changes == self.repository.commits[request.head].changes
        return interface.JobStatus() if is_equal else _make_failure(interface.FAILED)

    def _audit_worktree(self, _):
        changes = self.repository.files_by_root[self.root].changes
        has_unmerged_work = list_new_changes(changes, self.repository.tip)
        return _make_failure(interface.NOT_MERGED) if has_unmerged_work else interface.JobStatus()

    def _delete_worktree(self, request):
        if self.worktree.state != "absent":
            if not request.force and (status := self._audit_worktree(request)).error_code:
                return status
            self.checker.check_deletion(self)
            self.worktree.state = "absent"
        return interface.DeleteResult(is_committed=True)

    def _stack_changesets(self, request):
        top, commit_ids, failure_codes = self.repository.tip, [], []
        for head in map(self.repository.commits.get, request.heads):
            is_conflict = has_conflict(head, top)
            if changes := () if is_conflict else list_new_changes(head.changes, top):
                top = self.repository.create_commit(top, changes, head.id)
            commit_ids.append(top.id if changes else "")
            failure_codes.append(interface.MERGE_CONFLICT if is_conflict else "")
        return interface.StackResult(
            tip=self.repository.tip.id,
            commits=tuple(commit_ids),
            failure_codes=tuple(failure_codes),
            failure_messages=tuple(failure_codes),
        )

    def _prepare_check(self, request):
        setup, teardown = (self.rng.choice(["", "", "true"]) for _ in range(2))
        self.repository.prepared_commit = self.repository.commits[request.commit]
        self.worktree.state, self.worktree.needs_setup = "present", bool(setup)
        return interface.PrepareResult(root=self.root, setup=setup, teardown=teardown)

    def _swap_target(self, request):
        repository = self.repository
        commits = [repository.commits[commit_id] for commit_id in request.commits]
        if not request.is_recovery and repository.tip.id == request.tip:
            if indexes := tuple(
                index
                for index, commit in enumerate(commits)
                if any(change.kind == "blocked" for change in commit.changes)
            ):
                messages = ("A file is in the way.",) * len(indexes)
                return interface.SwapResult(blocked_indexes=indexes, blocked_messages=messages)
            self.checker.check_swap(commits[-1])
            repository.tip = commits[-1]
            self.simulation.race_with_swap(self)
        return interface.SwapResult(is_swapped=repository.is_merged(commits[-1]))

    def _clean_up_queue(self, _):
        self.worktree.state = "absent"
        return interface.JobStatus()


def _make_failure(code):
    return interface.JobStatus(error_code=code, error_message="git failed.")


_HANDLERS = {
    request_type.NAME: (request_type, handler)
    for request_type, handler in (
        (interface.CommitChanges, MergeJobTree._commit_changes),
        (interface.HandBackChanges, MergeJobTree._hand_back_changes),
        (interface.CompareChanges, MergeJobTree._compare_changes),
        (interface.AuditWorktree, MergeJobTree._audit_worktree),
        (interface.DeleteWorktree, MergeJobTree._delete_worktree),
        (interface.StackChangesets, MergeJobTree._stack_changesets),
        (interface.PrepareCheck, MergeJobTree._prepare_check),
        (interface.SwapTarget, MergeJobTree._swap_target),
        (interface.CleanUpQueue, MergeJobTree._clean_up_queue),
    )
}
