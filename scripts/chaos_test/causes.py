"""Whether an injected fault accounts for an outcome that docs/guarantees.md allows after one."""

import itertools
import re

from corral.actors.keeper.files import SPARE_PREFIX
from corral.protocol.api.errors import ErrorCode
from scripts.chaos_test.history import History, KeyHistory, Observation
from scripts.chaos_test.records import AgentAction

_LAUNCH_CODES = (
    ErrorCode.START_FAILED,
    ErrorCode.VERIFY_FAILED,
    ErrorCode.WORKSPACE_FAILED,
    ErrorCode.SETUP_FAILED,
)
_DISK_CODES = (ErrorCode.STORAGE_FAILED, ErrorCode.SANDBOX_UNAVAILABLE, *_LAUNCH_CODES)
_KEEPER_CODES = (
    ErrorCode.KEEPER_LOST,
    ErrorCode.OUTCOME_UNKNOWN,
    ErrorCode.RESOLVED_AS_FAILED,
    *_LAUNCH_CODES,
)


def is_caused_by_fault(history: History, key: KeyHistory, observation: Observation) -> bool:
    """Whether the observed error matches a fault that affected `key` or one of its aliases."""
    code = observation.operation.error and observation.operation.error.code
    if code == ErrorCode.OUTCOME_UNKNOWN and key.request.options.get("sandbox"):
        return False  # a sandbox is proven empty even if its keeper is killed
    end_time = (
        observation.response.time
        if observation.is_unproven_cancel
        else min(observation.response.time, key.finalized_at)
    )
    return any(
        (code in _DISK_CODES and history.was_disk_full(alias.requested_at, end_time))
        or (
            code in _KEEPER_CODES
            and _was_keeper_killed(history, alias, end_time, observation.operation.delivered)
        )
        or (code in _LAUNCH_CODES and _was_spare_killed(history, alias, end_time))
        for alias in history.list_aliases(key)
    )


def is_inherited_from_descendant(
    history: History, key: KeyHistory, observation: Observation
) -> bool:
    """A parent that has its own result is unknown for as long as one of its descendants is."""
    return observation.operation.result is not None and any(
        other is not key
        and not other.request.options.get("sandbox")
        and any(ancestor is key for ancestor in history.iterate_lineage(other))
        and _was_keeper_killed(history, other, observation.response.time, False)
        for other in history.keys.values()
    )


def has_excess_launches(history: History, key: KeyHistory, launches: list[AgentAction]) -> bool:
    """Each relaunch requires an outage, a fault that failed a launch, or a canceled alias."""
    aliases = history.list_aliases(key)
    is_new_worktree = key.request.options.get("worktree")  # any failed launch rolls it back
    unexplained_count = sum(
        not history.was_disk_full(key.requested_at, second.time)
        and first.keeper not in history.keeper_kills
        and not (is_new_worktree and _was_keeper_killed(history, key, second.time, False))
        and not (is_new_worktree and _was_spare_killed(history, key, second.time))
        for first, second in itertools.pairwise(launches)
    )
    canceled_count = sum(
        alias.cancel_requested or not (alias.final and alias.final.result == "succeeded")
        for alias in aliases
    )
    if (script := key.request.script) and launches[0].kind == "started":
        unexplained_count -= len(history.get_actions("outage").get(script.name, ()))
    return unexplained_count > min(canceled_count, len(aliases) - 1)


def _parse_owner_id(keeper: str) -> str:
    """Return the ID in `session-ID-N` or `jobs-workspace.ID.N`, or else an empty string."""
    match = re.match(r"(?:session-|jobs-workspace\.)(\w+)", keeper)
    return match[1] if match else ""


def _was_spare_killed(history: History, key: KeyHistory, end_time: float) -> bool:
    """A keeper that is assigned to a launch keeps its spare name until it runs the command."""
    return any(
        name.startswith(SPARE_PREFIX) and key.requested_at < time < end_time
        for name, time in history.keeper_kills.items()
    )


def _was_keeper_killed(
    history: History, key: KeyHistory, end_time: float, is_delivered: bool
) -> bool:
    request = key.request
    kill_times = {name: time for name, time in history.keeper_kills.items() if time < end_time}
    prompts = history.get_actions("prompted").get(request.script.name, ()) if request.script else ()
    if is_delivered and prompts and not (key.archives_workspace or request.has_follow_ups):
        return any(prompt.keeper in kill_times for prompt in prompts)
    owner_ids = {request.agent, *key.agent_ids, *key.workspace_ids}
    if key.archives_workspace:
        owner_ids |= {
            agent_id
            for other_key in history.list_workspace_users(key)
            for agent_id in other_key.agent_ids
        }
    if any(
        owner_id == _parse_owner_id(name)
        and not history.has_launched(owner_id, time, key.requested_at)
        for name, time in kill_times.items()
        for owner_id in filter(None, owner_ids)
    ):
        return True
    # The ID of an agent or worktree that was rolled back appears in no response.
    return request.action in ("run", "create", "workspace_create") and any(
        key.requested_at < time
        and _parse_owner_id(name) not in history.surviving_ids
        and (name.startswith("session-") or request.options.get("worktree"))
        for name, time in kill_times.items()
    )
