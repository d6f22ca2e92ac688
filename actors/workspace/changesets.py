"""The jobs and receipts of the tasks that commit a changeset, hand it back, compare or push it."""

from msgspec.structs import replace

from corral.actors.workspace.jobs import interface
from corral.protocol.messages.instructions import (
    ArchiveWorkspace,
    CommitWorkspace,
    Finished,
    HandBackChangeset,
    PushBranch,
)
from corral.protocol.messages.workspaces import ActiveTask, Checkout, WorkspaceRecord
from corral.protocol.storage.records import Changeset, Distrust


def build_job(record: WorkspaceRecord, task: ActiveTask) -> interface.JobRequest:
    checkout, request = record.checkout, task.request
    assert checkout and checkout.git_dir and checkout.project and checkout.base
    root, git_dir, project = checkout.root, checkout.git_dir, checkout.project
    name, is_sandboxed = f"{record.id}-{task.instruction.number}", record.sandbox is not None
    if isinstance(request, CommitWorkspace):
        target = request.target or checkout.target
        return interface.CommitChanges(
            root=root,
            git_dir=git_dir,
            project=project,
            name=name,
            branch=checkout.current_branch or checkout.branch,
            message=request.message,
            moves_branch=request.moves_branch,
            target=target,
            is_sandboxed=is_sandboxed,
            is_untrusted=checkout.distrust is not None,
            base=checkout.base,
            trusted_commit=checkout.trusted_commit,
            is_base_on_target=checkout.is_base_on_target and target == checkout.target,
            merged_head=checkout.merged_head,
            merged_commit=checkout.merged_commit,
        )
    if isinstance(request, HandBackChangeset):
        return interface.HandBackChanges(
            root=root,
            git_dir=git_dir,
            project=project,
            name=name,
            target=request.changeset.target,
            base=request.changeset.base,
            head=request.changeset.head,
            is_sandboxed=is_sandboxed,
        )
    assert isinstance(request, ArchiveWorkspace) and request.merged
    head = request.merged.head
    return interface.CompareChanges(
        root=root, git_dir=git_dir, project=project, head=head, is_sandboxed=is_sandboxed
    )


def build_push_job(checkout: Checkout, request: PushBranch) -> interface.PushCommit:
    changeset = request.changeset
    return interface.PushCommit(
        root=checkout.root,
        git_dir=changeset.git_dir,
        project=changeset.project,
        base=checkout.base or changeset.base,
        head=changeset.head,
        target=changeset.target,
        is_sandboxed=changeset.sandbox is not None,
        is_untrusted=changeset.distrust is not None,
        opens_pull_request=request.open_pr,
        title=request.title,
        body=request.body,
    )


def add_results(receipt: Finished, record: WorkspaceRecord, task: ActiveTask) -> Finished:
    checkout, request = record.checkout, task.request
    assert checkout and checkout.git_dir and checkout.project
    feedback = interface.FeedbackResult.decode(task.outputs).feedback
    receipt = replace(receipt, completion=replace(receipt.completion, feedback=feedback))
    if not isinstance(request, CommitWorkspace) or receipt.completion.result != "succeeded":
        return receipt
    result = interface.CommitResult.decode(task.outputs)
    trust = interface.TrustResult.decode(task.outputs)
    changeset = Changeset(
        record.id,
        checkout.git_dir,
        checkout.project,
        request.target or checkout.target or "",
        result.base,
        result.head,
        result.project_check,
        record.sandbox,
        Distrust(trust.settings_paths) if trust.is_untrusted else None,
        result.check_timeout_s,
    )
    return replace(receipt, changeset=changeset)
