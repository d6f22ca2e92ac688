"""Builds the Run of an attempt. Its fingerprint must be the same for each repeat."""

from collections.abc import Sequence

from msgspec.structs import replace

from corral.protocol.api.pipelines import complete_run
from corral.protocol.api.requests import PlannedTask
from corral.protocol.messages.batches import TaskLoaded
from corral.protocol.storage.batches import BatchRecord, TaskPlan, get_task_key


def build_plans(tasks: Sequence[PlannedTask]) -> tuple[TaskPlan, ...]:
    branches = {
        task.id: (task.uses_batch_cwd or task.run.cwd, task.run.worktree.branch)
        for task in tasks
        if task.run.worktree and task.run.worktree.branch
    }

    def find_sharing_ids(task: PlannedTask) -> tuple[str, ...]:
        branch = branches.get(task.id)
        return tuple(id for id in task.after if branch and branches.get(id) == branch)

    return tuple(TaskPlan(task, find_sharing_ids(task)) for task in tasks)


def apply_results(loaded: TaskLoaded) -> PlannedTask:
    """Return the task with all that it takes from its dependencies and its earlier attempts."""
    task, results = loaded.plan.task, loaded.results
    run = complete_run(task, results)
    if task.fork_from:
        source = results[task.fork_from]
        provider = source.provider if task.inherits_provider else None
        run = replace(run, fork=source.agent_id or run.fork, provider=provider or run.provider)
        task = replace(task, host=source.host)
    if run.worktree and run.worktree.branch:  # git checks out a branch only once
        earlier = [*loaded.earlier_attempts, *(results[id] for id in loaded.plan.branch_from)]
        if workspace_id := next((other.workspace_id for other in earlier if other.branch), None):
            run = replace(run, workspace=workspace_id, worktree=None, inherits_cwd=False, cwd="/")
            task = replace(task, uses_batch_cwd=False)
    return replace(task, run=run)


def bind_to_batch(task: PlannedTask, record: BatchRecord, attempt: int, wait: bool) -> PlannedTask:
    """Return the task with the key, parent and directory of this attempt."""
    key = get_task_key(record.key, task.id, attempt)
    cwd = record.cwd if task.uses_batch_cwd and record.cwd else task.run.cwd
    return replace(
        task, run=replace(task.run, key=key, parent=record.round_key, cwd=cwd, wait=wait)
    )
