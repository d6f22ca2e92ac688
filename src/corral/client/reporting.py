"""Collects the records of a report with read-only requests, and writes the page."""

import os
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from corral.client.arguments import PathLike, build_request, make_invalid_error
from corral.client.batch.state import find_unblocked_ids
from corral.client.batch_merges import select_merged_ids
from corral.client.connection import DaemonConnection
from corral.client.environment import capture_environment
from corral.client.event_follower import decode_events
from corral.client.listing import MAX_LISTED_OPERATIONS, list_operations_since
from corral.protocol.api import replies, requests
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import Agent, BatchPage, Operation, TaskReport
from corral.protocol.storage.batches import remove_repeat_suffix
from corral.report.building import build_report
from corral.report.limits import MAX_LOG_EVENTS, TaskLimits, cut_text
from corral.report.patches import parse_patch
from corral.report.records import ReportRecords, TaskRecord, TurnReader
from corral.report.rendering import ReportFormat, render_report

_MAX_CONCURRENT_DIFFS = 4
# After one of these, every further request would fail too. Any other error becomes a note.
_FATAL_CODES = (ErrorCode.DAEMON_UNAVAILABLE, ErrorCode.HUB_UNREACHABLE)


async def create_report(
    connection: DaemonConnection, key: str, format: ReportFormat | None, output: PathLike | None
) -> str:
    if format not in (None, *get_args(ReportFormat)):
        raise make_invalid_error("format", f"{format!r} is neither 'html' nor 'markdown'")
    is_html = output is not None and Path(output).suffix.lower() in (".html", ".htm")
    records = await _Collector(connection).collect_records(key)

    def render_page() -> str:
        report = build_report(records, time.time())
        page = render_report(report, format or ("html" if is_html else "markdown"))
        if output is not None:
            _write_page(Path(output), page)
        return page

    return await connection.transport.run_blocking(render_page)


def _write_page(path: Path, page: str) -> None:
    """Replace a regular file atomically, with mode 0600. Write to a device or a pipe in place."""
    try:
        if path.exists() and not path.is_file():
            path.write_text(page, "utf-8")
            return
        path = path.resolve()
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".corral-report-") as file:
            file.write(page.encode())
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
    except OSError as error:
        raise make_invalid_error("output", f"cannot write {path}: {error.strerror}") from None


def _list_child_tasks(root: Operation, operations: list[Operation]) -> list[TaskReport]:
    """Make a task of `root` and of each descendant that is work, with its attempts together."""
    children = defaultdict(list)
    for operation in operations:
        is_in_round = remove_repeat_suffix(operation.parent or "") == root.key
        children[root.key if is_in_round else operation.parent].append(operation)
    family = [root]
    for operation in family:
        family += children.pop(operation.key, ())
    attempts_by_name = defaultdict(list)
    for operation in family:
        name = operation.key.removeprefix(f"{root.key}/")
        if name != operation.key:
            name = remove_repeat_suffix(name)
            name = operation.branch or name if operation.phases == ("merge",) else name
        if operation.phases not in ((), ("batch",)):
            attempts_by_name[name].append(operation)
    return [
        TaskReport(
            id=name,
            index=index,
            stage="running" if latest.outcome == "pending" else "ended",
            operation=latest,
            history=tuple(history),
        )
        for index, (name, (*history, latest)) in enumerate(attempts_by_name.items())
    ]


def _describe_failure(subject: str, error: CorralError) -> str:
    if error.code in _FATAL_CODES:
        raise error
    return f"{subject} is not available. {error.message}"


class _Collector:
    def __init__(self, connection: DaemonConnection) -> None:
        self._connection = connection
        self._limits = TaskLimits.for_task_count(1)
        self._notes: list[str] = []

    async def collect_records(self, key: str) -> ReportRecords:
        key, batch = await self._resolve_batch(key)
        root = batch.operation if batch else await self._inspect(key)
        first_round = root if root.key == key else await self._inspect(key)
        later_operations: list[Operation] = []
        if batch is None or any(task.operation.branch for task in batch.tasks):
            later_operations = await self._list_operations(first_round.started_at)
        tasks = list(batch.tasks) if batch else _list_child_tasks(root, later_operations)
        if not (tasks or root.started_at or root.fenced or root.cwd):
            # A batch's default key is the real path of its file.
            if os.path.isfile(key) and (real_path := os.path.realpath(key)) != key:
                return await self.collect_records(real_path)
            message = f"There is no operation {key!r}. `corral ops` lists the keys."
            raise CorralError(ErrorCode.KEY_NOT_FOUND, message)
        self._limits = TaskLimits.for_task_count(len(tasks))
        records = [await self._create_record(task, has_text=bool(batch)) for task in tasks]
        unblocked_ids = find_unblocked_ids(tasks)
        merged_ids = select_merged_ids(tasks, later_operations)
        for record in records:
            record.is_unblocked = record.task.id in unblocked_ids
            record.is_merged = record.task.id in merged_ids
        await self._add_logs(records, first_round.key)
        await self._add_worktrees(records, later_operations)
        reply = await self._connection.call(
            requests.ListSpending(key=root.key), replies.SpendingReply
        )
        costs = [row.cost_usd for row in reply.spending if row.cost_usd is not None]
        if unpriced_count := sum(row.unpriced_turns for row in reply.spending):
            self._notes.append(f"Turns with no known price, and so no cost: {unpriced_count:,}.")
        if not (batch or root.phases):
            self._notes.append("This key has no stored plan, so only work that began is shown.")
        return ReportRecords(
            key=key,
            operation=root,
            batch=batch and replace(batch, tasks=()),
            tasks=records,
            spent_usd=sum(costs) if costs else None,
            notes=self._notes,
        )

    async def _resolve_batch(self, key: str) -> tuple[str, BatchPage | None]:
        """The key of a later round, such as `KEY#2`, stands for its whole batch."""
        batch_key = remove_repeat_suffix(key)
        if batch_key not in ("", key) and (batch := await self._read_batch(batch_key)):
            parents = {op.parent for task in batch.tasks for op in (task.operation, *task.history)}
            if key == batch.operation.key or key in parents:
                return batch_key, batch
        return key, await self._read_batch(key)

    async def _read_batch(self, key: str) -> BatchPage | None:
        """Return the batch with all its tasks in the plan's order, or None if it has no plan."""
        tasks: dict[str, TaskReport] = {}
        page = None
        while page is None or page.more:
            after = page.revision if page else 0
            request = build_request(requests.ReadBatch, key=key, after=after, with_plan=True)
            try:
                page = (await self._connection.call(request, replies.BatchReply)).batch
            except CorralError as error:
                if error.code != ErrorCode.KEY_NOT_FOUND:
                    raise
                return None
            self._limits = TaskLimits.for_task_count(page.task_count)
            tasks |= {task.id: self._cut_answer(task) for task in page.tasks}
        return replace(page, tasks=tuple(sorted(tasks.values(), key=lambda task: task.index)))

    async def _inspect(self, key: str, host: str | None = None) -> Operation:
        reply = await self._connection.call(requests.Inspect(key), replies.OperationReply, host)
        return reply.operation

    async def _list_operations(self, since: float | None) -> list[Operation]:
        """Return at least all that began after `since`: only those can be children or merges."""
        operations, is_complete = await list_operations_since(self._connection, since)
        if not is_complete:
            self._notes.append(
                f"Children and merges are from the latest {MAX_LISTED_OPERATIONS:,} operations."
            )
        return operations

    def _cut_answer(self, task: TaskReport) -> TaskReport:
        text = cut_text(task.operation.text or "", self._limits.text_chars)
        return replace(task, operation=replace(task.operation, text=text, output=None))

    async def _create_record(self, task: TaskReport, *, has_text: bool) -> TaskRecord:
        if not has_text:
            task = self._cut_answer(
                replace(task, operation=await self._inspect(task.operation.key))
            )
        record = TaskRecord(task=replace(task, prompt=None))
        record.set_prompt(task.prompt, self._limits)
        return record

    async def _add_logs(self, records: list[TaskRecord], key: str) -> None:
        # For a host, `batch` would omit the agents that a fallback has replaced.
        request = requests.ListAgents(all=True, batch=None if self._connection.host else key)
        reply = await self._connection.call(request, replies.AgentListReply)
        agents_by_key: dict[str | None, list[Agent]] = defaultdict(list)
        for agent in sorted(reply.agents, key=lambda agent: agent.created_at):
            agents_by_key[agent.key].append(agent)
        for record in records:
            for operation in record.operations:
                # After a fallback, the operation names only the last of its agents.
                agents = {agent.id: agent for agent in agents_by_key[operation.key]}
                if operation is (record.pending_operation or record.task.operation):
                    record.agent = agents.get(operation.agent_id or "")
                for agent_id in filter(None, dict.fromkeys([*agents, operation.agent_id])):
                    try:
                        await self._read_log(record, operation, agent_id)
                    except CorralError as error:
                        record.notes.append(_describe_failure("The log", error))
            operation = record.task.operation
            has_turn = operation.delivered and operation.outcome == "settled" and operation.agent_id
            if has_turn and not (record.attempts or record.notes):
                record.notes.append("The log has been pruned, so its turns are not shown.")

    async def _read_log(self, record: TaskRecord, operation: Operation, agent_id: str) -> None:
        reader, after, event_count = TurnReader(record, operation.key, self._limits), 0, 0
        while event_count < MAX_LOG_EVENTS:
            # The clock of a joined host may differ from that of the hub, which set `started_at`.
            since = 0 if operation.host else operation.started_at or 0
            request = requests.ReadEvents(agent_id, after, since=since)
            page = (await self._connection.call(request, replies.PageReply, operation.host)).page
            events = decode_events(page)
            for event in events:
                reader.add_event(event)
            if not (page.more and events):
                return
            after, event_count = events[-1].seq, event_count + len(events)
        record.notes.append(f"Only the first {event_count:,} events of the log were read.")

    async def _add_worktrees(self, records: list[TaskRecord], operations: list[Operation]) -> None:
        sharers = defaultdict(list)
        for record in sorted(records, key=lambda record: record.task.operation.started_at or 0):
            if record.task.operation.branch and record.task.operation.workspace_id:
                sharers[record.task.operation.workspace_id].append(record)
        owners: dict[str | None, dict[str, TaskRecord]] = defaultdict(dict)  # by host, then by id
        for workspace_id, (*earlier_records, owner) in sharers.items():
            owner.owns_worktree = True
            owners[owner.task.operation.host][workspace_id] = owner
            for record in earlier_records:
                record.notes.append(f"Its changes are with {owner.task.id}, in the same worktree.")
        for operation in sorted(operations, key=lambda operation: operation.started_at or 0):
            for record in sharers.get(operation.workspace_id or "", ()):
                record.apply_later_operation(operation)
        for host, records_by_id in owners.items():
            for ids in batched(records_by_id, requests.MAX_COMPARED_WORKSPACES, strict=False):
                with suppress(CorralError):  # the diff fails too, and gives the note
                    request = requests.CompareWorkspaces(ids)
                    reply = await self._connection.call(
                        request, replies.WorkspaceListReply, host, capture_environment()
                    )
                    for workspace in reply.workspaces:
                        records_by_id[workspace.id].changes = workspace.changes
            await self._add_diffs(records_by_id, host)

    async def _add_diffs(self, records_by_id: dict[str, TaskRecord], host: str | None) -> None:
        unsent = [
            requests.DiffWorkspace(workspace_id)
            for workspace_id, record in records_by_id.items()
            if not (record.changes and record.changes.state == "unchanged")
        ]
        if not unsent:
            return
        caller, pending_count = capture_environment(), 0
        with await self._connection.with_host(host).open_calls(unsent[0]) as calls:
            while unsent or pending_count:
                while unsent and pending_count < _MAX_CONCURRENT_DIFFS:
                    calls.send_request(unsent.pop(), caller)
                    pending_count += 1
                request, reply = await calls.receive_reply()
                pending_count -= 1
                assert isinstance(request, requests.DiffWorkspace)
                self._add_diff(records_by_id[request.workspace], reply)

    def _add_diff(self, record: TaskRecord, reply: replies.Reply) -> None:
        try:
            patch = replies.check_reply(reply, replies.DiffReply).diff.patch
            record.diff = parse_patch(patch, self._limits.diff_lines)
        except CorralError as error:
            is_removed = error.code == ErrorCode.WORKSPACE_NOT_FOUND
            note = _describe_failure("The diff", error)
            record.notes.append("Its worktree has been removed." if is_removed else note)
