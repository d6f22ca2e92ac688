"""Clients' queries: each is answered from the journal, or passed on with the stored data."""

import sqlite3

from msgspec.structs import replace

from corral.actors.journal import (
    batch_reads,
    batch_status,
    listings,
    ownership,
    reads,
    spares,
    usage,
    workspaces,
)
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.replies import (
    BatchReply,
    OperationListReply,
    SpendingReply,
    WorkspaceListReply,
)
from corral.protocol.api.requests import (
    AwaitChange,
    Collect,
    CompareWorkspaces,
    DiffWorkspace,
    Drive,
    GetMetrics,
    InspectWorkspace,
    ListAgents,
    ListOperations,
    ListSpending,
    ListWorkspaces,
    Permit,
    ReadBatch,
    ReadEvents,
    ShowAgent,
    WorkspaceQuery,
)
from corral.protocol.api.results import Agent, Operation
from corral.protocol.messages.admission import AddQueueMetrics
from corral.protocol.messages.base import ADMISSION, HUB, STATUS_INDEX, Send, get_query_address
from corral.protocol.messages.calls import ClientRequest, DescribeAgents
from corral.protocol.messages.workspaces import RunQuery
from corral.protocol.storage.batch_status import apply_batch_status
from corral.protocol.storage.records import AgentRecord, Location


def answer_query(db: sqlite3.Connection, query: ClientRequest, commit_count: int) -> Send:
    reply_to, request, scope, host = query.reply_to, query.request, query.scope, query.host
    match request:
        case ListOperations():
            operations = listings.list_operations(db, request, scope, host)
            operations = (_add_batch_status(db, operation) for operation in operations)
            caller_key = reads.find_latest_key(db, query.calling_agent)
            return reply_to.make_reply(OperationListReply, tuple(operations), caller_key)
        case ReadBatch():
            return reply_to.make_reply(BatchReply, batch_reads.read_page(db, request))
        case ListSpending():
            agent = _find_agent(db, query, request.agent) if request.agent else None
            agent_id = agent.id if isinstance(agent, Agent | AgentRecord) else request.agent
            spending = usage.summarize_usage(db, request.since, agent_id, request.key, scope, host)
            return reply_to.make_reply(SpendingReply, spending)
        case ListAgents(batch=str(batch)) if host:
            agent_ids = listings.list_batch_agent_ids(db, batch)
            return Send(HUB, replace(query, request=replace(request, batch=None, ids=agent_ids)))
        case ListAgents() | ListWorkspaces() | CompareWorkspaces() | AwaitChange() if host:
            return Send(HUB, query)
        case ListWorkspaces():
            listing = workspaces.list_workspaces(db, request.all, scope)
            listing = tuple(reads.add_latest_turn(db, workspace, scope) for workspace in listing)
            return reply_to.make_reply(WorkspaceListReply, listing)
        case GetMetrics():
            return Send(ADMISSION, AddQueueMetrics(reply_to, reads.get_metrics(db, commit_count)))
        case AwaitChange():
            return Send(ADMISSION, DescribeAgents(reply_to, request, ()))
        case ListAgents(limit=int()) if query.session_agent_ids is None:
            return Send(STATUS_INDEX, query)
        case ListAgents():
            agents = listings.list_agents(db, request, scope, query.session_agent_ids or ())
            return Send(ADMISSION, DescribeAgents(reply_to, request, agents))
        case ShowAgent() | ReadEvents() | Permit() | Drive():
            agent = _find_agent(db, query, request.agent)
            if isinstance(agent, Agent):
                return Send(ADMISSION, DescribeAgents(reply_to, request, (agent,)))
            return Send(HUB, replace(query, host=agent.host))
        case _:
            assert isinstance(request, WorkspaceQuery)
            return _route_workspace_query(db, query, request)


def _add_batch_status(db: sqlite3.Connection, operation: Operation) -> Operation:
    if operation.phases:
        return operation
    status = batch_status.find_status(db, operation.key, with_usage=True)
    return apply_batch_status(operation, status)


def _route_workspace_query(
    db: sqlite3.Connection, query: ClientRequest, request: WorkspaceQuery
) -> Send:
    reply_to, address = query.reply_to, get_query_address(query.reply_to.name)
    if isinstance(request, Collect):
        busy_ids = listings.list_busy_agent_ids(db)
        all_ids = (agent_id for (agent_id,) in db.execute("SELECT id FROM agents"))
        idle_ids = tuple(agent_id for agent_id in all_ids if agent_id not in busy_ids)
        collection = RunQuery(reply_to, request, None, idle_ids, tuple(sorted(busy_ids)))
        return Send(address, replace(collection, spares=spares.list_spares(db)))
    if isinstance(request, CompareWorkspaces):
        worktrees = workspaces.load_worktrees(db, request.ids, query.scope)
        return Send(address, RunQuery(reply_to, request, worktrees=worktrees))
    workspace = workspaces.find_workspace(db, request.workspace, query.scope)
    if isinstance(request, DiffWorkspace) and isinstance(workspace, ErrorInfo):
        workspace = workspaces.load_merged_worktree(db, request.workspace, query.scope) or workspace
    if remote_target := ownership.resolve_query_target(db, query, workspace):
        return Send(HUB, replace(query, host=remote_target.host))
    if not isinstance(workspace, ErrorInfo):
        return Send(address, RunQuery(reply_to, request, workspace))
    if isinstance(request, InspectWorkspace) and workspace.code == ErrorCode.WORKSPACE_NOT_FOUND:
        return Send(address, RunQuery(reply_to, request))
    raise CorralError(workspace.code, workspace.message)


def _find_agent(
    db: sqlite3.Connection, query: ClientRequest, name: str
) -> Agent | AgentRecord | Location:
    """For an agent on a joined host, the hub has only its record or its location."""
    row = reads.find_agent(db, name, query.scope)
    if remote_target := ownership.resolve_query_target(db, query, row):
        return remote_target
    if isinstance(row, ErrorInfo):
        raise CorralError(row.code, row.message)
    return reads.build_agent(db, *row)
