"""The stages of a merge queue: their transitions and their commands."""

import math
from typing import Literal, assert_never

from msgspec import Struct

from corral.actors.merge_queue import stacks
from corral.actors.workspace.jobs import interface
from corral.actors.workspace.messages import (
    GIT_GRACE_PERIODS,
    JobSpec,
    RunJob,
    ScriptSpec,
)
from corral.protocol.messages.calls import DAEMON_ENVIRONMENT_NAME
from corral.protocol.messages.keepers import Confinement, Limit
from corral.protocol.messages.merges import MergeQueueRecord, MergeStage
from corral.protocol.storage.records import GracePeriods

# For `teardown` and the stages that no cancel ends. A hook that hangs must not block the queue.
JOB_TIMEOUT_S = 600
DEFAULT_CHECK_TIMEOUT_S = 3600  # also for each stage before the check


class MergeStageRules(Struct, frozen=True):
    next_stages: tuple[MergeStage, ...]
    is_interruptible: bool = True  # by an abort, a deadline or a lease
    is_script: bool = False


# Any stage may return to "idle", which puts the rest of its stack back in the queue. A stack that
# passes takes this path, with the part in parentheses once for each check:
#   idle -> stack -> (prepare -> [setup] -> check -> [teardown]) -> grant -> swap -> idle
STAGES: dict[MergeStage, MergeStageRules] = {
    "idle": MergeStageRules(("stack", "clean_up")),
    "stack": MergeStageRules(("prepare", "grant")),
    "prepare": MergeStageRules(("setup", "check", "grant")),
    "setup": MergeStageRules(("check", "teardown", "prepare", "grant"), is_script=True),
    "check": MergeStageRules(("teardown", "prepare", "grant"), is_script=True),
    "teardown": MergeStageRules(("prepare", "grant"), is_script=True),
    "grant": MergeStageRules(("swap",)),
    "swap": MergeStageRules(("recover", "prepare", "grant"), is_interruptible=False),
    "recover": MergeStageRules((), is_interruptible=False),
    "clean_up": MergeStageRules((), is_interruptible=False),
}


def get_grace_periods(record: MergeQueueRecord) -> GracePeriods:
    is_script = STAGES[record.stage].is_script
    return record.stack.entries[0].instruction.grace_periods if is_script else GIT_GRACE_PERIODS


def build_command(record: MergeQueueRecord) -> RunJob:
    assert record.job
    work = _build_work(record)
    spec = work if isinstance(work, ScriptSpec) else JobSpec.from_request(work, record.id)
    return RunJob(record.job.process, spec, _choose_caller(record), get_grace_periods(record))


def _choose_caller(record: MergeQueueRecord) -> str:
    """A check gets the environment of an entry that brought it, and other jobs the first one's."""
    assert record.job
    if record.stage == "clean_up" or (record.stage == "recover" and record.job.attempt > 1):
        return DAEMON_ENVIRONMENT_NAME  # these must finish even if no other is available
    requests = [entry.request for entry in record.stack.entries]
    command = record.check.text if record.check and STAGES[record.stage].is_script else None
    return next((r for r in requests if command and r.check == command), requests[0]).caller


def build_limit(record: MergeQueueRecord) -> Limit | None:
    """The keeper ends the job once no entry can use its result, even while the daemon is down."""
    assert record.job
    deadline = lease_until = None
    is_interruptible = STAGES[record.stage].is_interruptible
    if is_interruptible:
        requests = [entry.request for entry in record.stack.entries]
        deadline = _get_latest([request.deadline for request in requests])
        lease_until = _get_latest([request.lease_until for request in requests])
    if record.stage == "teardown" or not is_interruptible:
        deadline = min(record.job.requested_at + JOB_TIMEOUT_S, deadline or math.inf)
    elif is_limited_by_check_timeout(record):
        deadline = record.job.requested_at + get_check_timeout(record)
    if not (deadline or lease_until):
        return None
    grace_periods = GracePeriods(0, get_grace_periods(record).terminate_s)
    return Limit(record.job.process, deadline, lease_until, grace_periods)


def get_check_timeout(record: MergeQueueRecord) -> float:
    return record.stack.entries[0].request.changeset.check_timeout_s or DEFAULT_CHECK_TIMEOUT_S


def is_limited_by_check_timeout(record: MergeQueueRecord) -> bool:
    """Whether the check timeout of the job expires before the last deadline of its entries."""
    if not record.job or record.stage not in ("stack", "prepare", "setup", "check"):
        return False
    deadline = _get_latest([entry.request.deadline for entry in record.stack.entries])
    return record.job.requested_at + get_check_timeout(record) < (deadline or math.inf)


def _get_latest(limits: list[float | None]) -> float | None:
    """None means unlimited."""
    return None if None in limits else max(filter(None, limits))


def _build_work(record: MergeQueueRecord) -> interface.JobRequest | ScriptSpec:
    stage, stack, changeset = record.stage, record.stack, record.latest_changeset
    assert changeset and stage != "idle" and stage != "grant"
    git_dir, project, target = changeset.git_dir, changeset.project, changeset.target
    is_sandboxed, is_untrusted = changeset.sandbox is not None, changeset.distrust is not None
    match stage:
        case "stack":
            return interface.StackChangesets(
                git_dir=git_dir,
                project=project,
                target=target,
                bases=tuple(entry.request.changeset.base for entry in stack.entries),
                heads=tuple(entry.request.changeset.head for entry in stack.entries),
                squash_messages=tuple(map(stacks.get_squash_message, stack.entries)),
                is_sandboxed=is_sandboxed,
                is_untrusted=is_untrusted,
            )
        case "prepare":
            assert record.check
            return interface.PrepareCheck(
                git_dir=git_dir,
                project=project,
                commit=stacks.get_candidate(stack)[-1].commit,
                is_sandboxed=record.check.sandbox is not None,
                is_untrusted=is_untrusted,
            )
        case "setup" | "check" | "teardown":
            return _build_script(record, stage)
        case "swap" | "recover":
            return interface.SwapTarget(
                git_dir=git_dir,
                project=project,
                target=target,
                tip=stack.tip,
                commits=tuple(entry.commit for entry in stacks.get_candidate(stack)),
                is_recovery=stage == "recover",
                is_sandboxed=is_sandboxed,
                is_untrusted=is_untrusted,
            )
        case "clean_up":
            return interface.CleanUpQueue(git_dir=git_dir, project=project)
        case _:
            assert_never(stage)


def _build_script(
    record: MergeQueueRecord, name: Literal["setup", "check", "teardown"]
) -> ScriptSpec:
    check, worktree, request = record.check, record.worktree, record.stack.entries[0].request
    assert check
    variables: dict[str, str | None] = {
        "CORRAL_WORKSPACE": record.id,
        "CORRAL_PROJECT": request.changeset.project,
        "CORRAL_BRANCH": request.changeset.target,
        "GIT_TERMINAL_PROMPT": "0",
    }
    confinement = Confinement(check.sandbox, record.id, worktree.root) if check.sandbox else None
    if name != "check":
        text = worktree.setup if name == "setup" else worktree.teardown
        return ScriptSpec(name, text, worktree.root, variables, None, confinement)
    cwd = f"{worktree.root}/{check.directory}".rstrip("/")
    limits = request.max_memory, request.max_processes
    return ScriptSpec(name, check.text, cwd, variables, None, confinement, *limits)
