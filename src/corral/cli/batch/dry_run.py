"""`corral batch --dry-run`: checks a batch file, and prints the order of its tasks."""

from graphlib import TopologicalSorter
from operator import attrgetter
from typing import Any

from msgspec import Struct

from corral.cli import exit_codes
from corral.cli.console import Console
from corral.cli.signals import raise_on_signal
from corral.client.batch.file import load_batch
from corral.client.batch.parsed import BatchTask, ParsedBatch
from corral.client.batch.toml_source import BatchSource
from corral.doctor.batch import BatchChecker
from corral.protocol.storage.home import Home
from corral.render import format_one_line, join_truncated

_HEADER = ("STEP", "TASK", "PROVIDER", "AFTER", "WORKS IN", "MERGES INTO")


class PlanEntry(Struct, frozen=True):
    step: int  # one more than the highest among the tasks of `after`
    id: str
    key: str
    provider: str | None  # None: that of the agent to fork
    model: str | None
    after: tuple[str, ...]
    input_from: tuple[str, ...]
    base_from: str | None
    host: str | None
    location: str
    merge_into: str | None


def check_batch_file(console: Console, file: str, arguments: dict[str, Any]) -> int:
    with raise_on_signal():
        source, home = BatchSource(file), Home()
        batch = load_batch(source, home, arguments, BatchChecker(home).find_errors)
    console.print_list(_build_plan(batch), _HEADER, _format_row)
    if not console.json:
        key = format_one_line(batch.key)
        console.print_note(
            f"No errors. The key is {key}, and up to {batch.jobs} tasks run at once."
        )
        console.print_note("Nothing was started.")
    return exit_codes.SUCCESS


def _build_plan(batch: ParsedBatch) -> list[PlanEntry]:
    tasks, steps = batch.tasks, dict[str, int]()
    for task_id in TopologicalSorter({id_: tasks[id_].after for id_ in tasks}).static_order():
        steps[task_id] = 1 + max((steps[id_] for id_ in tasks[task_id].after), default=0)
    entries = (
        PlanEntry(
            steps[task.id],
            task.id,
            batch.get_task_key(task, 1),
            task.options.get("provider"),
            task.options.get("model"),
            task.after,
            task.input_from,
            task.base_from,
            task.options.get("host"),
            _describe_location(task),
            task.options.get("merge_into"),
        )
        for task in tasks.values()
    )
    return sorted(entries, key=attrgetter("step"))


def _describe_location(task: BatchTask) -> str:
    assert task.run
    run, worktree = task.run, task.run.worktree
    directory = f"the directory of {run.fork}" if run.inherits_cwd else run.cwd
    if worktree is None:
        return f"the workspace {run.workspace}" if run.workspace else directory
    pull_request = f"pull request {worktree.pr}" if worktree.pr else None
    start = f"the work of {task.base_from}" if task.base_from else worktree.base or pull_request
    branch = f" on {worktree.branch}" if worktree.branch else ""
    return f"a worktree{branch} from {start or directory}"


def _format_row(entry: PlanEntry) -> tuple[str, ...]:
    cells = (
        str(entry.step),
        entry.id,
        ":".join(filter(None, (entry.provider, entry.model))),
        join_truncated(", ", list(entry.after)),
        f"{entry.host}: {entry.location}" if entry.host else entry.location,
        entry.merge_into,
    )
    return tuple(format_one_line(cell or "-") for cell in cells)
