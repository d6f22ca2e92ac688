"""Checks the order of a batch's tasks, and derives where each one's worktree starts."""

from collections.abc import Callable, Collection
from graphlib import CycleError, TopologicalSorter
lazy from difflib import get_close_matches

from msgspec.structs import replace

from corral.client.batch.parsed import BatchTask
from corral.protocol.api.requests import Worktree

# Its arguments are a task's id, an option's name and the message.
type AddError = Callable[[str, str, str], None]


def resolve_dependencies(tasks: dict[str, BatchTask], add_error: AddError) -> None:
    """Replace each of `tasks` with one that has what it takes from the tasks before it."""
    for task_id, task in tasks.items():
        if (source_id := task.options.get("fork")) in tasks:
            tasks[task_id] = replace(task, after=(*task.after, source_id))
    for task_id in _sort_tasks(tasks, add_error):
        if (task := tasks[task_id]).base_from in tasks:
            tasks[task_id] = _apply_base_from(task, tasks[task.base_from], add_error)
    _check_branches(tasks, add_error)
    for task in list(tasks.values()):
        tasks[task.id] = _inherit_base(task, tasks, add_error)


def _sort_tasks(tasks: dict[str, BatchTask], add_error: AddError) -> list[str]:
    """Return the ids in an order of execution, and report unknown ids and a cycle."""
    for task in tasks.values():
        for other_id in task.after:
            if other_id not in tasks:
                name, suggestion = task.get_option_name(other_id), suggest_name(other_id, tasks)
                message = f"`{name}` names {other_id!r}, which is no task.{suggestion}"
                add_error(task.id, name, message)
    sorter = TopologicalSorter({task.id: task.after for task in tasks.values()})
    try:
        return [task_id for task_id in sorter.static_order() if task_id in tasks]
    except CycleError as error:
        cycle = error.args[1][::-1]
        name = tasks[cycle[0]].get_option_name(cycle[1])
        message = f"It waits for itself: {' after '.join(cycle)}. Remove one `{name}`."
        add_error(cycle[0], name, message)
        return []


def _apply_base_from(task: BatchTask, source: BatchTask, add_error: AddError) -> BatchTask:
    """Give `task` the directory of `source`, and as its `base` the branch that merges that."""
    if not (task.run and task.run.worktree and source.run):
        return task
    if problem := _find_base_problem(task, source):
        add_error(task.id, "base_from", f"`base_from` names {source.id!r}, {problem}.")
    if source.run.workspace or source.run.inherits_cwd or source.inherits_cwd:
        return replace(task, inherits_cwd=True)
    options = (
        task.options | {"cwd": source.options["cwd"]} if "cwd" in source.options else task.options
    )
    task = replace(task, options=options, run=(run := replace(task.run, cwd=source.run.cwd)))
    if not (base := source.run.merge_into):
        return task
    run = replace(run, worktree=replace(run.worktree or Worktree(), base=base))
    return replace(task, options=options | {"base": base}, run=run, base_from=None)


def _inherit_base(task: BatchTask, tasks: dict[str, BatchTask], add_error: AddError) -> BatchTask:
    """A new worktree starts at the branch into which the tasks before it have merged."""
    options = task.options
    has_own_start = options.keys() & {"base", "pr", "fork", "workspace"}
    if has_own_start or task.base_from or not (options.get("worktree") or task.branch):
        return task
    earlier = (tasks[other_id].options for other_id in task.after if other_id in tasks)
    targets = {
        other["merge_into"]
        for other in earlier
        if "merge_into" in other
        and all(other.get(name) == options.get(name) for name in ("cwd", "host"))
    }
    if len(targets) > 1:
        message = f"It comes after merges into {' and '.join(sorted(targets))}. Set its `base`."
        add_error(task.id, "after", message)
    if not (targets and task.run and task.run.worktree):
        return task
    run = replace(task.run, worktree=replace(task.run.worktree, base=min(targets)))
    return replace(task, options=options | {"base": min(targets)}, run=run)


def _check_branches(tasks: dict[str, BatchTask], add_error: AddError) -> None:
    """git checks out a branch only once, so the tasks of one branch must form a chain."""
    successors: dict[object, str] = {}  # by predecessor id, or by branch for a chain's head
    for task in tasks.values():
        if not task.branch:
            continue
        earlier_ids = [
            other_id
            for other_id in task.after
            if other_id in tasks and tasks[other_id].branch == task.branch
        ]
        indirect_ids = (tasks[other_id].after for other_id in earlier_ids)
        predecessor = min(set(earlier_ids).difference(*indirect_ids), default=task.branch)
        if (other_id := successors.setdefault(predecessor, task.id)) != task.id:
            message = f"Task {other_id!r} has this branch too. Put one `after` the other."
            add_error(task.id, "branch", message)
    for task in tasks.values():
        if task.base_from and (other_id := successors.get(task.base_from, "")):
            message = (
                f"Task {other_id!r} continues on the branch of {task.base_from!r}, so that "
                "result does not last. Use `base_from` there too, instead of the same `branch`."
            )
            add_error(task.id, "base_from", message)


def _find_base_problem(task: BatchTask, source: BatchTask) -> str | None:
    assert source.run
    if source.options.get("host") != task.options.get("host"):
        return "which runs on another machine. Give both the same `host`"
    if not (source.run.worktree or source.run.workspace or source.run.fork):
        return "which has no worktree. Give that task `worktree = true`"
    if source.run.archive and not source.run.merge_into:
        return "whose worktree is archived by then. Drop that task's `archive`"
    return None


def suggest_name(name: str, valid_names: Collection[str]) -> str:
    matches = get_close_matches(name, valid_names, 1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
