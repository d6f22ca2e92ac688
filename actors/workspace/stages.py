"""The stages of a workspace task: their transitions, their commands and their results."""

import re
from typing import assert_never

from msgspec import Struct
from msgspec.structs import replace

from corral.actors.workspace import changesets
from corral.actors.workspace.jobs import interface
from corral.actors.workspace.messages import (
    GIT_GRACE_PERIODS,
    JobFinished,
    JobSpec,
    RunJob,
    ScriptSpec,
)
from corral.actors.workspace.worktree_info import encode_worktree_info
from corral.protocol.messages.calls import DAEMON_ENVIRONMENT_NAME
from corral.protocol.messages.instructions import (
    ArchiveWorkspace,
    CommitWorkspace,
    DeleteWorkspace,
    ExecuteTask,
    Finished,
    HandBackChangeset,
    OpenWorkspace,
    PushBranch,
    RollBackWorkspace,
    WorkspaceTask,
)
from corral.protocol.messages.keepers import Confinement, Limit
from corral.protocol.messages.workspaces import ActiveTask, WorkspaceRecord, WorkspaceStage
from corral.protocol.storage.records import BaseWorkspace, Changeset, Distrust, GracePeriods, Step

TEARDOWN_TIMEOUT_S = 600  # a script that hangs must not make a worktree impossible to archive


class StageRules(Struct, frozen=True):
    next_stages: tuple[WorkspaceStage, ...]
    is_idempotent: bool = False  # it runs again if its job is killed
    is_cleanup: bool = False  # neither an abort nor a deadline interrupts it


# Every task begins in "probe", and may complete in any stage. The successful paths are:
#   OpenWorkspace       probe -> [create | unpack] -> [assess] -> [setup]
#   ArchiveWorkspace    probe -> stop -> [teardown] -> pack
#   RollBackWorkspace   probe -> stop -> [teardown] -> remove, or pack after a restore
#   DeleteWorkspace     probe -> [audit] -> stop -> [teardown] -> pack -> delete
#   others              probe -> `list_stages`, and then for an archive -> stop -> ...
# A failed OpenWorkspace reverts "create" with "remove", and "unpack" with "pack".
# `spare_tasks` has the paths of a spare.
STAGES: dict[WorkspaceStage, StageRules] = {
    "probe": StageRules(
        ("create", "unpack", "assess", "setup", "stop", "remove", "suspend", "push", "audit")
    ),
    "create": StageRules(("assess", "setup", "seal", "teardown", "remove")),
    "unpack": StageRules(("assess", "setup", "pack"), is_idempotent=True),
    "assess": StageRules(("setup", "pack", "remove"), is_idempotent=True),
    "setup": StageRules(("seal", "teardown", "pack", "remove")),
    "seal": StageRules(()),
    "stop": StageRules(("teardown", "pack", "remove")),
    "teardown": StageRules(("create", "pack", "remove")),
    "pack": StageRules(("delete",), is_idempotent=True, is_cleanup=True),
    "remove": StageRules((), is_idempotent=True, is_cleanup=True),
    "audit": StageRules(("stop",), is_idempotent=True),
    "delete": StageRules((), is_idempotent=True, is_cleanup=True),
    "suspend": StageRules(("commit", "hand_back", "compare")),
    "commit": StageRules((), is_idempotent=True),
    "hand_back": StageRules((), is_idempotent=True, is_cleanup=True),
    "compare": StageRules(("stop",), is_idempotent=True),
    "push": StageRules((), is_idempotent=True),
}
_STEP_BY_TASK_TYPE: dict[type, Step] = {
    OpenWorkspace: "open",
    ArchiveWorkspace: "shelve",
    RollBackWorkspace: "undo",
    CommitWorkspace: "commit",
    HandBackChangeset: "hand_back",
    PushBranch: "push",
    DeleteWorkspace: "delete",
}


def get_step(instruction: ExecuteTask) -> Step:
    return _STEP_BY_TASK_TYPE[type(instruction.task)]


def list_stages(request: WorkspaceTask) -> tuple[WorkspaceStage, ...]:
    """Return the stages that `job_tasks` runs for `request`, if any."""
    match request:
        case CommitWorkspace():
            return "suspend", "commit"
        case HandBackChangeset():
            return "suspend", "hand_back"
        case ArchiveWorkspace(merged=Changeset()):
            return "suspend", "compare"
        case PushBranch():
            return ("push",)
        case _:
            return ()


def make_branch_name(workspace_id: str, request: OpenWorkspace) -> str:
    assert request.worktree
    pull_request = f"pr{request.worktree.pr}-" if request.worktree.pr else ""
    words = re.findall(r"[^\W_]+", (request.title or "")[:32].lower())
    slug = "".join(f"{word}-" for word in words)
    return request.worktree.branch or f"corral-{pull_request}{slug}{workspace_id[:8]}"


def get_grace_periods(task: ActiveTask) -> GracePeriods:
    is_script = task.stage in ("setup", "teardown")
    return task.instruction.grace_periods if is_script else GIT_GRACE_PERIODS


def build_command(record: WorkspaceRecord, task: ActiveTask) -> RunJob:
    assert task.process
    # These stages must finish even if the caller's environment is no longer available.
    uses_fallback = task.attempt > 1 and (STAGES[task.stage].is_cleanup or task.stage == "teardown")
    caller = DAEMON_ENVIRONMENT_NAME if uses_fallback else task.request.caller
    work = _build_work(record, task)
    spec = work if isinstance(work, ScriptSpec) else JobSpec.from_request(work, record.id)
    keeper = task.keeper if record.spare else None
    return RunJob(task.process, spec, caller, get_grace_periods(task), background_keeper=keeper)


def build_limit(task: ActiveTask, now: float) -> Limit | None:
    """The keeper enforces the deadline and the lease, so they hold while the daemon is down."""
    assert task.process
    deadline, lease_until = task.request.deadline, task.request.lease_until
    if task.stage == "teardown":
        deadline = min(now + TEARDOWN_TIMEOUT_S, deadline or now + TEARDOWN_TIMEOUT_S)
    if STAGES[task.stage].is_cleanup or not (deadline or lease_until):
        return None
    grace_periods = GracePeriods(0, get_grace_periods(task).terminate_s)
    return Limit(task.process, deadline, lease_until, grace_periods)


def _build_work(record: WorkspaceRecord, task: ActiveTask) -> interface.JobRequest | ScriptSpec:
    request = task.request
    checkout = task.spare if task.spare and task.stage == "teardown" else record.checkout
    assert checkout and task.stage not in ("probe", "stop", "suspend")
    root, branch = checkout.root, checkout.branch
    git_dir, project, base = checkout.git_dir or "", checkout.project or "", checkout.base or ""
    source = request.source if isinstance(request, OpenWorkspace) else None
    variables = {
        "CORRAL_WORKSPACE": record.id,
        "CORRAL_PROJECT": checkout.project,
        "CORRAL_BRANCH": branch,
        "GIT_TERMINAL_PROMPT": "0",
    }
    confinement = Confinement(record.sandbox, record.id, root) if record.sandbox else None
    match task.stage:
        case "create":
            assert isinstance(request, OpenWorkspace) and request.worktree and source
            inherited = request.base_workspace or BaseWorkspace(source)
            return interface.CreateWorktree(
                source=source,
                root=root,
                branch=branch,
                is_branch_explicit=bool(request.worktree.branch),
                base=request.worktree.base,
                pull_request=request.worktree.pr,
                is_trusted=request.worktree.trust,
                copies_files=request.copies_files,
                is_sandboxed=record.sandbox is not None,
                inherited_base=inherited.base,
                inherited_target=inherited.target,
                is_inherited_base_on_target=inherited.is_base_on_target,
                is_spare=record.spare is not None,
                defers_setup=record.spare is not None and record.spare.defers_setup,
                spare_git_dir=task.spare.git_dir if task.spare else None,
                is_teardown_due=bool(task.spare and task.spare.teardown),
            )
        case "seal":
            return interface.SealSpare(root=root, git_dir=git_dir, branch=branch)
        case "assess":
            return interface.AssessTrust(
                root=root,
                git_dir=git_dir,
                project=project,
                base=base,
                was_untrusted=checkout.distrust is not None,
                trusted_commit=checkout.trusted_commit,
                merge_target=request.merge_target if isinstance(request, OpenWorkspace) else None,
            )
        case "remove":
            return interface.RemoveWorktree(
                root=root, branch=branch, git_dir=git_dir, source=source, project=project
            )
        case "audit":
            return interface.AuditWorktree(worktree_info=encode_worktree_info(record))
        case "delete":
            assert isinstance(request, DeleteWorkspace)
            worktree_info = encode_worktree_info(record)
            return interface.DeleteWorktree(worktree_info=worktree_info, force=request.force)
        case "pack":
            return interface.PackArchive(root=root, git_dir=git_dir, branch=branch, base=base)
        case "unpack":
            return interface.UnpackArchive(root=root, git_dir=git_dir, project=project)
        case "setup":
            if record.spare:
                variables["GIT_TRACE"] = interface.get_spare_directory(git_dir, root) + "/trace"
            confinement = confinement if checkout.is_setup_sandboxed else None
            return ScriptSpec(
                "setup", checkout.setup, root, variables, request.agent_id, confinement
            )
        case "teardown":
            confinement = None if task.spare else confinement  # no sandbox has written a spare
            return ScriptSpec(
                "teardown", checkout.teardown, root, variables, task.log_agent_id, confinement
            )
        case "commit" | "hand_back" | "compare":
            return changesets.build_job(record, task)
        case "push":
            assert isinstance(request, PushBranch)
            return changesets.build_push_job(checkout, request)
        case _:
            assert_never(task.stage)


def apply_result(
    record: WorkspaceRecord, stage: WorkspaceStage, event: JobFinished
) -> WorkspaceRecord:
    """Store what `stage` has reported. A failed "create" counts too: its rollback needs that."""
    checkout, cwd = record.checkout, record.cwd
    assert checkout
    match stage:
        case "create":
            result = interface.CreateResult.decode(event.outputs)
            cwd = result.cwd or cwd
            checkout = replace(
                checkout,
                git_dir=result.git_dir or checkout.git_dir,
                project=result.project,
                branch=result.branch or checkout.branch,
                base=result.base,
                setup=result.setup,
                teardown=result.teardown,
                trusted_commit=result.trusted_commit,
                is_setup_sandboxed=result.is_setup_sandboxed,
                target=result.target,
                is_base_on_target=result.is_base_on_target,
            )
        case "assess" if not event.error:
            trust = interface.TrustResult.decode(event.outputs)
            checkout = replace(checkout, distrust=None)
            if trust.is_untrusted:
                distrust = Distrust(trust.settings_paths)
                checkout = replace(checkout, distrust=distrust, setup="", teardown="")
        case "setup" if not event.error:
            checkout = replace(checkout, setup="")
        case "pack" if branch := interface.PackResult.decode(event.outputs).current_branch:
            checkout = replace(checkout, current_branch=branch)
    return replace(record, cwd=cwd, checkout=checkout)


def add_results(receipt: Finished, record: WorkspaceRecord, task: ActiveTask) -> Finished:
    """Return `receipt` with what the jobs of `list_stages` have reported."""
    match task.stage:
        case "commit" | "hand_back":
            return changesets.add_results(receipt, record, task)
        case "push":
            url = interface.PushResult.decode(task.outputs).url
            return replace(receipt, completion=replace(receipt.completion, text=url))
        case _:
            return receipt
