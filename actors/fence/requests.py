"""Handles the client requests that name a key."""

from typing import assert_never

from msgspec.structs import replace

from corral.actors.fence import (
    base_workspaces,
    cancel,
    execution,
    follow_ups,
    forks,
    idempotency,
    merging,
    phases,
    remote,
    resource_limits,
    sandboxes,
)
from corral.actors.fence.context import FenceContext, Handler, StaleRecordError, Waiter
from corral.actors.fence.waiters import STOP_MARGIN_S, add_waiter, is_swap_granted
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import OperationReply
from corral.protocol.api.requests import (
    PERMISSION_ORDER,
    Cancel,
    Control,
    Group,
    Inspect,
    KeyedRequest,
    Launch,
    Permissions,
    Renew,
    Resolve,
    SendPrompt,
    Wait,
    Work,
)
from corral.protocol.hub.scopes import get_scope
from corral.protocol.messages.admission import GroupRepeated
from corral.protocol.messages.base import (
    ADMISSION,
    GATEWAY,
    get_batch_address,
    get_fence_address,
    get_session_address,
)
from corral.protocol.messages.batches import StopBatch
from corral.protocol.messages.calls import ClientRequest, StoreEnvironment
from corral.protocol.messages.instructions import ExecuteTask, StopTask
from corral.protocol.messages.journal import Load, Loaded
from corral.protocol.storage.operations import build_operation
from corral.protocol.storage.records import OperationRecord, Phase, Reason
lazy from corral.actors.fence import corrections

MAX_DEPTH = 32
HOST_REPLY_TIMEOUT_S = 3.0  # how long a detached request waits for its host's first report
_NO_PARENT = OperationRecord("")


def handle_client_request(context: FenceContext, call: ClientRequest) -> Handler[None]:
    request = call.request
    assert isinstance(request, KeyedRequest)
    if isinstance(request, Work):
        return (yield from _handle_work(context, call, request))
    if not (context.is_loaded or isinstance(request, Group | Inspect)):  # these build a query
        yield from context.load_record()
    match request:
        case Cancel() if context.batch and call.shutting_down:
            _stop_batch(context, call, context.batch.key)
        case Cancel() | Renew() if context.batch and context.batch.round_key != context.key:
            round_key = context.batch.round_key
            forwarded = replace(call, request=replace(request, key=round_key))
            context.send(get_fence_address(round_key), forwarded)
        case Cancel():
            yield from _handle_cancel(context, call, request)
        case Wait():
            yield from _handle_wait(context, call)
        case Inspect():
            yield from _handle_inspect(context, call, request)
        case Group():
            yield from _handle_group(context, call, request)
        case Resolve():
            yield from _handle_resolve(context, call, request)
        case Renew():
            yield from _handle_renew(context, call)
        case _:
            assert_never(request)


def _handle_work(context: FenceContext, call: ClientRequest, request: Work) -> Handler[None]:
    query = idempotency.build_query(request, call.calling_agent)
    scope = get_scope(request.key) if call.remote_origin else ""
    loaded = yield from context.load_record(replace(query, scope=scope, host=call.host))
    yield from cancel.enforce_limits(context)
    if context.batch:
        raise idempotency.make_conflict(f"The key {context.key!r} was used for `batch`")
    record = remote.drop_rejected_phases(context.record)
    previous = idempotency.find_previous_phase(record, request)
    phase = idempotency.build_phase(call, request, loaded, previous, context.now)
    waiter = Waiter(call.reply_to)
    if previous and not idempotency.can_retry(previous, call):
        waiter.repeated = previous.origin != call.reply_to.call
    elif context.record.fence or context.record.state == "unknown":
        waiter.rejected_by = context.record.fence
    else:
        if call.rejection:
            raise CorralError(call.rejection.code, call.rejection.message)
        if previous and isinstance(request, SendPrompt) and not phase.host:
            # The agent of the failed attempt may have been removed since.
            query = idempotency.build_query(request, call.calling_agent, previous.agent_id)
            loaded = yield from context.load_record(query)
            phase = idempotency.build_phase(call, request, loaded, None, context.now)
        if task := loaded.failed_task:
            phase = corrections.apply_task_checks(phase, task)
            record = replace(record, corrects=task.attempt_key)
        elif previous and previous.correction:  # it stays in the history of a superseded attempt
            phase = replace(phase, correction=replace(previous.correction, has_task_checks=False))
        if previous and follow_ups.can_continue(previous):
            phase, loaded = follow_ups.continue_phase(phase, previous), replace(loaded, claim=None)
        else:
            phase = forks.apply_fork_source(phase, loaded)
            phase = base_workspaces.apply_base_workspace(phase, loaded)
            phase = sandboxes.assign_sandbox(phase, call, loaded)
            if phase.commits and not phase.host:
                query = Load(
                    context.key, summarized_workspace_id=phase.target.workspace_id, scope=scope
                )
                phase = merging.add_work_summary(phase, (yield from context.load_record(query)))
        if phase.merges and not phase.host:
            phase = replace(phase, default_sandbox=call.configured_sandbox)
        phase = remote.cap_budget(phase, loaded.budget_left_usd)
        phase = resource_limits.resolve_limits(phase, loaded.parent)
        record = _apply_limits(record, call, phase, loaded, context.now)
        if reason := record.fence or cancel.get_expired_limit(record, context.now):
            yield from context.save_record(replace(record, fence=reason))
            context.is_hook_pending |= record.hooked and not record.phases
            waiter.rejected_by = context.record.fence
        else:
            other_phases = tuple(other for other in record.phases if other is not previous)
            yield from _accept_phase(context, replace(record, phases=other_phases), phase, loaded)
            waiter.repeated = loaded.claim is not None
    if phase.host and context.record.current_phase and not waiter.rejected_by:
        waiter.remote_kind = phase.kind
        if not request.wait:  # it still waits briefly, for the agent id or the host's rejection
            waiter.detached, waiter.reply_at = True, context.now + HOST_REPLY_TIMEOUT_S
    waiter.is_hub = _is_from_hub(context, call)
    add_waiter(context, waiter, wait=request.wait or waiter.detached)


def _accept_phase(
    context: FenceContext, record: OperationRecord, phase: Phase, loaded: Loaded
) -> Handler[None]:
    """Commit the intent: start `phase`, or append it behind the current phase."""
    if loaded.claim:
        if not idempotency.matches_claim(loaded.claim, phase):
            raise idempotency.make_claim_conflict(phase)
        phase = replace(phase, agent=loaded.claim.phase.agent)
    if phase.caller:
        context.send(GATEWAY, StoreEnvironment(phase.caller, phase.callers))
    try:
        if record.current_phase:
            record = replace(record, phases=(*record.phases, phase))
            yield from context.save_record(record, is_new_work=True)
        else:
            is_new_work = phases.can_abort(phase)
            yield from execution.start_phase(context, record, phase, loaded, is_new_work)
    except (StaleRecordError, CorralError) as error:
        context.drop_environments(phase)
        if isinstance(error, CorralError) and phases.is_local_stop(phase):
            # Stopping processes is safe without a commit. The client still gets the error.
            assert isinstance(phase.request, Control)
            task = StopTask("stop", phase.request.force)
            instruction = ExecuteTask(context.key, loaded.number, task, record.grace_periods)
            context.send(get_session_address(phase.agent_id), instruction)
        raise
    if not context.record.current_phase:  # admission rejected it, or its claim's holder was done
        context.drop_environments(phase)


def _handle_cancel(context: FenceContext, call: ClientRequest, request: Cancel) -> Handler[None]:
    was_fenced = context.record.fence is not None
    yield from cancel.enforce_limits(context)
    if request.force:
        cancel.force_stop(context)
    reason: Reason = "shutdown" if call.shutting_down else "cancel"
    yield from cancel.set_fence(context, reason, call.grace_periods)
    add_waiter(
        context,
        Waiter(call.reply_to, repeated=was_fenced),
        request.wait or is_swap_granted(context),
    )


def _stop_batch(context: FenceContext, call: ClientRequest, batch_key: str) -> None:
    """`daemon stop` sets no fence, so that a rerun can start the remaining tasks."""
    if context.has_active_batch:
        deadline = context.now + call.grace_periods.total_s
        context.send(get_batch_address(batch_key), StopBatch(deadline))
    # Later than the replies for its tasks, which are canceled at the same time.
    reply_at = context.now + call.grace_periods.total_s + 2 * STOP_MARGIN_S
    add_waiter(context, Waiter(call.reply_to, reply_at=reply_at), wait=True)


def _handle_wait(context: FenceContext, call: ClientRequest) -> Handler[None]:
    # A restarted batch must learn that the Run of its task was lost.
    is_task = context.unstarted_task and not call.reply_to.to.startswith(get_batch_address(""))
    if not (context.record.phases or context.record.fence or context.batch or is_task):
        message = f"There is no operation {context.key!r}. See `corral ops`."
        raise CorralError(ErrorCode.KEY_NOT_FOUND, message)
    if context.is_waiting_task:
        yield from context.load_record(Load(context.key, watches_task=True))
    add_waiter(context, Waiter(call.reply_to, is_hub=_is_from_hub(context, call)), wait=True)


def _is_from_hub(context: FenceContext, call: ClientRequest) -> bool:
    """The hub's own clients have a remote origin too, but their work is on a host."""
    return bool(call.remote_origin) and not any(phase.host for phase in context.record.phases)


def _handle_inspect(context: FenceContext, call: ClientRequest, request: Inspect) -> Handler[None]:
    if request.creation_key or context.batch or not context.is_loaded:
        query = Load(context.key, creation_key=request.creation_key, with_usage=True)
        if claim := (yield from context.load_record(query)).claim:
            operation = build_operation(
                context.record, context.descendants, context.expected_completion
            )
            operation = replace(operation, agent_id=claim.phase.agent_id)
            context.effects.append(call.reply_to.make_reply(OperationReply, operation))
            return
    add_waiter(context, Waiter(call.reply_to), wait=False)


def _handle_group(context: FenceContext, call: ClientRequest, request: Group) -> Handler[None]:
    """Store a record with no phases, whose children inherit its limits."""
    loaded = yield from context.load_record(idempotency.build_query(request, call.calling_agent))
    yield from cancel.enforce_limits(context)
    record = context.record
    if record.phases:
        cause = f"The key {context.key!r} was used for `{record.phases[0].kind}`, not for a group"
        raise idempotency.make_conflict(cause)
    is_repeat = record.started_at is not None
    if is_repeat and request.cwd:  # without `cwd`, a running batch only polls its limits
        context.send(ADMISSION, GroupRepeated(context.key))
    if not (is_repeat or record.fence):
        record = _link_parent(record, call, request, loaded)
        record = _tighten_limits(record, loaded, call.deadline, request.limits.budget)
        record = resource_limits.bound_children(record, request.limits, loaded.parent)
        head = yield from context.read_head(None if call.remote_origin else request.cwd)
        record = replace(
            record,
            number=loaded.number,
            started_at=context.now,
            grace_periods=call.grace_periods,
            permissions=(loaded.parent or _NO_PARENT).permissions,
            allow=(loaded.parent or _NO_PARENT).allow,
            sandbox_ceiling=(loaded.parent or _NO_PARENT).sandbox_ceiling,
            cwd=request.cwd,
            start_commit=head.commit,
        )
        yield from context.save_record(record)
    if context.is_due(context.record.deadline):  # a group sets no timer: its children do
        yield from cancel.set_fence(context, "deadline")
    add_waiter(context, Waiter(call.reply_to, repeated=is_repeat), wait=False)


def _handle_resolve(context: FenceContext, call: ClientRequest, request: Resolve) -> Handler[None]:
    record = context.record
    if record.state == "unknown":
        yield from context.save_record(phases.resolve_unknown_phases(record, request.verdict))
        context.is_hook_pending = record.hooked
    elif record.resolved_as != request.verdict:
        message = f"The outcome of {context.key!r} is not unknown, so there is nothing to resolve."
        if context.descendants:
            message += f" Resolve its children: {', '.join(map(repr, context.descendants))}."
        raise CorralError(ErrorCode.NOTHING_TO_RESOLVE, message)
    add_waiter(context, Waiter(call.reply_to), wait=True)


def _handle_renew(context: FenceContext, call: ClientRequest) -> Handler[None]:
    renewed_at = _get_request_time(call, context.now)
    yield from cancel.enforce_limits(context)
    record = context.record
    lease_s = context.batch.lease_s if context.batch else record.lease_s
    if lease_s and (record.current_phase or context.has_active_batch) and not record.fence:
        lease_until = max(renewed_at + lease_s, record.lease_until or 0)
        yield from context.save_record(replace(record, lease_until=lease_until))
        context.send_instruction()
    add_waiter(context, Waiter(call.reply_to), wait=False)


def _apply_limits(
    record: OperationRecord, call: ClientRequest, phase: Phase, loaded: Loaded, now: float
) -> OperationRecord:
    """Return `record` with the parent, limits and settings that come with a new phase."""
    request = phase.request
    record = replace(
        record,
        number=loaded.number,
        started_at=record.started_at or now,
        grace_periods=call.grace_periods,
        hooked=record.hooked or call.hooked,
    )
    if not isinstance(request, Launch):
        return record
    if not record.phases:
        record = _link_parent(record, call, request, loaded)
    previous = next((other.completion for other in record.phases if other.kind == phase.kind), None)
    if previous and previous.outage:  # it is repeated after the outage, so its deadline is outdated
        record = replace(record, deadline=None, budget_usd=None)
    if previous and not previous.outage:  # any other retry keeps the first limits
        record = _tighten_limits(record, loaded, None, None)
    else:
        record = _tighten_limits(record, loaded, call.deadline, request.limits.budget)
    record = resource_limits.bound_children(record, request.limits, loaded.parent)
    lease_s = record.lease_s or request.limits.lease
    if lease_s and not record.current_phase:
        record = replace(record, lease_until=_get_request_time(call, now) + lease_s)
    parent = loaded.parent or _NO_PARENT
    record = _select_permissions(replace(record, lease_s=lease_s), call, phase, parent)
    record = _select_allow_patterns(record, call, phase, parent)
    return sandboxes.apply_ceiling(record, call, phase, parent)


def _select_permissions(
    record: OperationRecord, call: ClientRequest, phase: Phase, parent: OperationRecord
) -> OperationRecord:
    requested: Permissions | None = None
    if not getattr(phase.request, "has_default_permissions", False):
        requested = getattr(phase.request, "permissions", None)
    ceilings = (requested, parent.permissions, call.remote_origin and call.remote_origin.ceiling)
    ceiling = min(filter(None, (*ceilings, PERMISSION_ORDER[-1])), key=PERMISSION_ORDER.index)
    if requested or not phase.agent or (phase.host and phase.kind == "send"):
        return replace(record, permissions=ceiling, host_ceiling=None)
    # The agent's own apply. Only its host knows whether a sandbox makes their default "allow".
    permissions = min(ceiling, phase.agent.permissions, key=PERMISSION_ORDER.index)
    return replace(record, permissions=permissions, host_ceiling=ceiling if phase.host else None)


def _select_allow_patterns(
    record: OperationRecord, call: ClientRequest, phase: Phase, parent: OperationRecord
) -> OperationRecord:
    """A child must not be allowed a command that its parent would have to ask for."""
    requested: tuple[str, ...] = getattr(phase.request, "allow", ())
    ceiling = call.remote_origin.allow_ceiling if call.remote_origin else None
    if parent.permissions not in (None, "allow"):
        if excess := [pattern for pattern in requested if pattern not in parent.allow]:
            message = (
                f"--allow {excess[0]!r} exceeds the permissions of the parent operation "
                f"{parent.key!r}. Drop it, or give the parent the same pattern."
            )
            raise CorralError(ErrorCode.FORBIDDEN, message)
        ceiling = tuple(item for item in parent.allow if ceiling is None or item in ceiling)
    patterns = dict.fromkeys((*(phase.agent.allow if phase.agent else ()), *requested))
    allow = tuple(pattern for pattern in patterns if ceiling is None or pattern in ceiling)
    return replace(record, allow=allow, allow_ceiling=ceiling)


def _tighten_limits(
    record: OperationRecord, loaded: Loaded, deadline: float | None, budget_usd: float | None
) -> OperationRecord:
    """Combine the key's limits with these and its parent's. No limit is ever relaxed."""
    parent = loaded.parent or _NO_PARENT
    budget_usd = _get_minimum(record.budget_usd, budget_usd)
    return replace(
        record,
        deadline=_get_minimum(record.deadline, deadline, parent.deadline),
        budget_usd=budget_usd,
        budgeted=budget_usd is not None or parent.budgeted,
        fence=parent.child_abort_reason if parent.ends_children else None,
    )


def _link_parent(
    record: OperationRecord, call: ClientRequest, request: Launch | Group, loaded: Loaded
) -> OperationRecord:
    calling_agent = idempotency.build_query(request, call.calling_agent).calling_agent
    if calling_agent and loaded.requester is None:
        message = f"CORRAL_AGENT is {calling_agent!r}, but no such agent exists. Unset it."
        raise CorralError(ErrorCode.AGENT_NOT_FOUND, message)
    if loaded.requester is not None and loaded.requester not in loaded.lineage:
        message = (
            f"An agent's request must be a descendant of its operation {loaded.requester!r}. "
            "Drop --parent."
        )
        raise CorralError(ErrorCode.INVALID_REQUEST, message)
    if request.key in loaded.lineage:
        message = f"The key {request.key!r} cannot be its own ancestor. Choose another parent."
        raise CorralError(ErrorCode.INVALID_REQUEST, message)
    if len(loaded.lineage) > MAX_DEPTH:
        message = (
            f"The key {request.key!r} would have more than {MAX_DEPTH} ancestors. "
            "Choose a parent that is nested less deeply."
        )
        raise CorralError(ErrorCode.LIMIT_EXCEEDED, message)
    return replace(record, parent=loaded.lineage[0] if loaded.lineage else None)


def _get_request_time(call: ClientRequest, now: float) -> float:
    """Time in transit from a hub counts against a lease."""
    return call.remote_origin.as_of if call.remote_origin else now


def _get_minimum(*limits: float | None) -> float | None:
    return min((limit for limit in limits if limit is not None), default=None)
