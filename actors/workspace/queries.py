"""The state machine of one `inspect`, `diff`, `ls` or `gc` request.

    request             stages, each named for the message that it waits on
    InspectWorkspace    [InspectArchive | ProbeDirectory] -> reply
    DiffWorkspace       DiffWorktree -> reply
    CompareWorkspaces   CompareWorktrees -> reply
    Collect             MeasureAgents -> Evict -> CollectGarbage -> [DiscardSpares] -> reply

A query has no receipt, and does not wait for the workspace's task. After a crash the gateway sends
the request again, and the job that was running is discarded.
"""

from collections.abc import Callable
from typing import assert_never, cast

from msgspec import field
from msgspec.structs import replace

from corral.actors.runtime.state_machine import StateMachine
from corral.actors.workspace.jobs import interface
from corral.actors.workspace.messages import (
    GIT_GRACE_PERIODS,
    DirectoryProbed,
    JobFinished,
    JobSpec,
    ProbeDirectory,
    RunJob,
    make_job_process_name,
)
from corral.actors.workspace.worktree_info import encode_worktree_info
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.replies import (
    CollectionReply,
    DiffReply,
    ErrorReply,
    Reply,
    WorkspaceListReply,
    WorkspaceReply,
)
from corral.protocol.api.requests import Collect, CompareWorkspaces, DiffWorkspace, InspectWorkspace
from corral.protocol.api.results import (
    Changes,
    ChangeState,
    Collection,
    Diff,
    FileChange,
    Freed,
    Recovery,
    Workspace,
)
from corral.protocol.messages import keepers
from corral.protocol.messages.base import JOBS, KEEPERS, SPARES, STORE, PeerUp, get_query_address
from corral.protocol.messages.calls import DAEMON_ENVIRONMENT_NAME
from corral.protocol.messages.spares import DiscardSpares, SparesDiscarded
from corral.protocol.messages.workspaces import Evict, Evicted, RunQuery, WorkspaceRecord
from corral.protocol.redaction import Unredacted

QueryEvent = (
    RunQuery
    | JobFinished
    | DirectoryProbed
    | Evicted
    | SparesDiscarded
    | keepers.Spawned
    | keepers.TreeFound
    | PeerUp
)
_UNRECOVERABLE_CODES = (
    ErrorCode.DIRECTORY_MISSING,
    ErrorCode.PROJECT_NOT_FOUND,
    ErrorCode.PROJECT_MISSING,
    ErrorCode.BRANCH_MISSING,
)
# A directory that RunQuery does not list may belong to an agent that was created since. A routine
# `gc` waits this long too, so that the user who started a turn can read its log.
_MIN_PRUNE_AGE_S = 600
_MAX_SPARE_IDLE_S = 7 * 86400


class QueryMachine(StateMachine):
    reply_to: Unredacted[str] = field(name="ticket")
    query: RunQuery | None = field(default=None, name="order")
    job: RunJob | None = field(default=None, name="launch")
    eviction: Evict | None = field(default=None, name="evicting")
    freed: list[Freed] = field(default_factory=list)
    notes: tuple[str, ...] = ()

    def handle_event(self, event: QueryEvent) -> None:
        match event:
            case RunQuery():
                if not self.query:
                    self._handle_query(event)
            case keepers.Spawned(process):
                if self.job and self.job.process == process:
                    self.send(JOBS, self.job)
            case JobFinished(process):
                if self.query and self.job and self.job.process == process:
                    self._handle_job_finished(self.query, self.job, event)
            case keepers.TreeFound(process):
                self.send(KEEPERS, keepers.Discard(process))
            case DirectoryProbed(error):
                if self.query:
                    self._finish_inspect(self.query, error)
            case Evicted(agent_ids):
                if self.query and self.eviction:
                    self._handle_evicted(self.query, set(agent_ids))
            case SparesDiscarded(spare_ids):
                if self.query:
                    self._finish_collect(self.query, spare_ids)
            case PeerUp():
                if self.eviction:
                    self.send(STORE, self.eviction)
            case _:
                assert_never(event)
        if not self.query:
            self.stop()

    def _handle_query(self, query: RunQuery) -> None:
        self.query, request, record = query, query.request, query.workspace
        if isinstance(request, Collect):
            self._run_job(query, interface.MeasureAgents())
        elif isinstance(request, CompareWorkspaces):
            infos = tuple(map(encode_worktree_info, query.worktrees))
            self._run_job(query, interface.CompareWorktrees(worktree_infos=infos))
        elif record is None:
            message = (
                f"There is no workspace {request.workspace!r}. See `corral workspace ls --all`."
            )
            recovery = Recovery("unavailable", None, ErrorCode.WORKSPACE_NOT_FOUND.value, message)
            self._send_reply(WorkspaceReply, Workspace(id=request.workspace, recovery=recovery))
        elif isinstance(request, DiffWorkspace):
            self._begin_diff(query, request, record)
        else:
            self._begin_inspect(query, record)

    def _handle_job_finished(self, query: RunQuery, job: RunJob, event: JobFinished) -> None:
        self.job, request = None, query.request
        self.send(KEEPERS, keepers.Discard(event.process))
        if isinstance(request, InspectWorkspace):
            self._finish_inspect(query, event.error)
        elif isinstance(request, Collect) and job.work.name == interface.CollectGarbage.NAME:
            self._handle_collected(query, request, event)
        elif event.error:
            self._send_reply(ErrorReply, event.error)
        elif isinstance(request, Collect):
            self._evict_agents(query, request, interface.MeasureResult.decode(event.outputs))
        elif isinstance(request, CompareWorkspaces):
            self._finish_compare(query, interface.CompareResult.decode(event.outputs))
        else:
            self._finish_diff(query, event)

    def _begin_inspect(self, query: RunQuery, record: WorkspaceRecord) -> None:
        if record.status != "archived":
            message = "The workspace is not archived."
            recovery = Recovery("unavailable", None, "workspace_not_archived", message)
            self._send_reply(WorkspaceReply, replace(record.to_result(), recovery=recovery))
        elif checkout := record.checkout:
            request = interface.InspectArchive(
                root=checkout.root, git_dir=checkout.git_dir or "", project=checkout.project or ""
            )
            self._run_job(query, request)
        else:
            self.send(JOBS, ProbeDirectory(get_query_address(self.reply_to), record.cwd))

    def _finish_inspect(self, query: RunQuery, error: ErrorInfo | None) -> None:
        record = query.workspace
        assert record
        if error is None:
            recovery = Recovery("recoverable", "restore" if record.checkout else "unarchive")
        elif error.code in _UNRECOVERABLE_CODES:
            recovery = Recovery("unavailable", None, error.code, error.message)
        else:
            return self._send_reply(ErrorReply, error)
        self._send_reply(WorkspaceReply, replace(record.to_result(), recovery=recovery))

    def _begin_diff(self, query: RunQuery, request: DiffWorkspace, record: WorkspaceRecord) -> None:
        checkout = record.checkout
        if checkout and not checkout.base:
            message = f"Workspace {record.id} is still being created. Retry when it is active."
            return self._send_reply(ErrorReply, ErrorInfo(ErrorCode.WORKSPACE_FAILED, message))
        directory, base = (checkout.root, checkout.base) if checkout else (record.cwd, None)
        head = None
        if checkout and checkout.git_dir and record.status == "removed":
            directory, head = checkout.git_dir, checkout.merged_head
            base = checkout.merged_base or base
        job_request = interface.DiffWorktree(
            directory=directory, base=base, omit_patch=request.name_only, head=head
        )
        self._run_job(query, job_request)

    def _finish_diff(self, query: RunQuery, event: JobFinished) -> None:
        assert query.workspace
        result = interface.DiffResult.decode(event.outputs)
        files = tuple(map(FileChange, result.paths, result.statuses, strict=True))
        text = event.patch.decode(errors="replace")
        binary_patch = None if text.encode() == event.patch else event.patch
        self._send_reply(
            DiffReply, Diff(query.workspace.id, result.base, files, text, binary_patch)
        )

    def _finish_compare(self, query: RunQuery, result: interface.CompareResult) -> None:
        records, workspaces = {record.id: record for record in query.worktrees}, []
        for index, workspace_id in enumerate(result.workspace_ids):
            state = cast(ChangeState, result.states[index])
            changes = Changes(
                state,
                result.targets[index] or None,
                result.file_counts[index],
                result.added_line_counts[index],
                result.deleted_line_counts[index],
                pushed=state in ("unmerged", "conflicting") and not result.loss_counts[index],
                unique_file_count=result.unique_file_counts[index],
            )
            workspaces.append(replace(records[workspace_id].to_result(), changes=changes))
        self._send_reply(WorkspaceListReply, tuple(workspaces))

    def _evict_agents(
        self, query: RunQuery, request: Collect, measurements: interface.MeasureResult
    ) -> None:
        self.freed = _select_agents_to_prune(query, request, measurements)
        logs = tuple(item.id for item in self.freed if item.kind == "log")
        directories = tuple(item.id for item in self.freed if item.kind == "leftover")
        self.eviction = Evict(get_query_address(self.reply_to), logs, directories, request.dry_run)
        self.send(STORE, self.eviction)

    def _handle_evicted(self, query: RunQuery, evicted_ids: set[str]) -> None:
        request = query.request
        assert isinstance(request, Collect)
        self.freed, self.eviction = [item for item in self.freed if item.id in evicted_ids], None
        job_request = interface.CollectGarbage(
            older_than_s=None if request.routine else request.older_than,
            dry_run=request.dry_run,
            force=request.force,
        )
        self._run_job(query, job_request)

    def _handle_collected(self, query: RunQuery, request: Collect, event: JobFinished) -> None:
        result, notes = interface.CollectResult.decode(event.outputs), event.status.notes
        if event.error:
            names = ", ".join(result.archive_names) or "none"
            progress = f" Pruned agents: {len(self.freed)}. Compacted archives: {names}."
            message = f"`gc` stopped partway.{'' if request.dry_run else progress}"
            message = "\n".join((f"{message} {event.error.message}", *notes))
            return self._send_reply(ErrorReply, ErrorInfo(event.error.code, message))
        archives = zip(result.archive_names, result.sizes, strict=True)
        self.freed[:0] = (Freed("archive", name, size) for name, size in archives)
        self.notes = notes
        # Last, because a spare's jobs need keepers, which need disk space.
        spare_ids = tuple(_select_spares(query, self.now))
        if spare_ids and not request.dry_run:
            self.send(SPARES, DiscardSpares(get_query_address(self.reply_to), spare_ids))
        else:
            self._finish_collect(query, spare_ids)

    def _finish_collect(self, query: RunQuery, discarded_ids: tuple[str, ...]) -> None:
        assert isinstance(query.request, Collect)
        for spare_id, size in _select_spares(query, self.now).items():
            if spare_id in discarded_ids:
                self.freed.append(Freed("spare", spare_id, size))
            elif not query.request.routine:
                self.notes += (f"The spare worktree {spare_id} is still being removed.",)
        total_bytes = sum(item.bytes for item in self.freed)
        collection = Collection(query.request.dry_run, total_bytes, tuple(self.freed), self.notes)
        self._send_reply(CollectionReply, collection)

    def _run_job(self, query: RunQuery, request: interface.JobRequest) -> None:
        # The time makes the name unique, because a process from before a crash may still exist.
        number = int(self.now * 1e6) * 2 + isinstance(request, interface.CollectGarbage)
        process = make_job_process_name(get_query_address(self.reply_to), number)
        spec = JobSpec.from_request(request, query.workspace.id if query.workspace else "")
        is_routine = isinstance(query.request, Collect) and query.request.routine
        caller = DAEMON_ENVIRONMENT_NAME if is_routine else self.reply_to
        self.job = RunJob(process, spec, caller, GIT_GRACE_PERIODS)
        if isinstance(query.request, Collect):  # its jobs run without a keeper: see DirectJobs
            self.send(JOBS, self.job)
        else:
            self.send(KEEPERS, keepers.Spawn(process))

    def _send_reply[T](self, reply_type: Callable[[str, T], Reply], result: T) -> None:
        assert self.query
        reply, self.query = self.query.reply_to.make_reply(reply_type, result), None
        self.send(reply.to, reply.message)


def _select_spares(query: RunQuery, now: float) -> dict[str, int]:
    """Return the size of each, by id. A routine `gc` leaves those that are still of use."""
    is_routine = isinstance(query.request, Collect) and query.request.routine
    return {
        stored.id: stored.spare.size
        for stored in query.spares
        if not stored.is_claimed
        and (not is_routine or stored.is_abandoned or now - stored.created_at > _MAX_SPARE_IDLE_S)
    }


def _select_agents_to_prune(
    query: RunQuery, request: Collect, measurements: interface.MeasureResult
) -> list[Freed]:
    """Oldest first. The sessions' store still skips any agent that is in memory."""
    assert request.older_than is not None and request.max_log_bytes is not None
    settled_ids, busy_ids = set(query.settled_agent_ids), set(query.busy_agent_ids)
    rows = zip(measurements.ages_s, measurements.agent_ids, measurements.sizes, strict=True)
    excess_bytes = sum(measurements.sizes) - request.max_log_bytes
    selected = []
    for age_s, agent_id, size in sorted(rows, reverse=True):
        is_due = age_s >= request.older_than or excess_bytes > 0
        if request.routine and not (is_due and age_s > _MIN_PRUNE_AGE_S):
            continue
        if agent_id in settled_ids and is_due:
            selected.append(Freed("log", agent_id, size))
        elif agent_id not in settled_ids and agent_id not in busy_ids and age_s > _MIN_PRUNE_AGE_S:
            selected.append(Freed("leftover", agent_id, size))
        else:
            continue
        excess_bytes -= size
    return selected
