"""Decodes a request and calls its job. The imports are lazy, so only that job is loaded."""

lazy from typing import assert_never

lazy from corral.actors.workspace.jobs import (
    archive,
    check_tree,
    collect,
    commit,
    comparison,
    create,
    deletion,
    diff,
    hand_back,
    interface,
    push,
    remove,
    sandboxed,
    spare,
    spare_creation,
    stacking,
    swap,
    trust,
)


def run_job(name: str, *arguments: str) -> None:
    options = dict(argument.split("=", 1) for argument in arguments)
    (request_type,) = (cls for cls in interface.JobRequest.__args__ if name == cls.NAME)
    try:
        paths = interface.JobPaths.decode_options(options)
        _handle_request(request_type.decode_options(options), paths)
    except interface.JobError as error:
        status = interface.JobStatus(error_code=error.code, error_message=error.message)
        interface.write_result(status)
    except OSError as error:
        message = f"{error}. Correct that, and repeat the request."
        status = interface.JobStatus(error_code=interface.FAILED, error_message=message)
        interface.write_result(status)
    interface.write_result(interface.JobStatus(is_complete=True))


def _handle_request(request: interface.JobRequest, paths: interface.JobPaths) -> None:
    match request:
        case interface.CreateWorktree() if request.is_spare:
            spare_creation.prepare_spare(request, paths)
        case interface.CreateWorktree() if request.spare_git_dir:
            spare_creation.claim_spare(request, paths)
        case interface.CreateWorktree():
            create.create_worktree(request, paths)
        case interface.SealSpare():
            spare.seal_spare(request)
        case interface.RemoveWorktree():
            remove.remove_worktree(request, paths.archives, paths.repositories)
        case interface.AssessTrust():
            trust.assess_trust(request, paths.archives)
        case interface.PackArchive():
            sandboxed.export_commits(paths.repositories, request.root, is_final=True)
            archive.pack_archive(request, paths.own_archive)
        case interface.UnpackArchive():
            archive.unpack_archive(request, paths.own_archive, paths.repositories)
        case interface.InspectArchive():
            archive.inspect_archive(request, paths.own_archive)
        case interface.DiffWorktree():
            diff.diff_worktree(request, paths)
        case interface.PushCommit():
            push.push_branch(request, paths.repositories)
        case interface.CommitChanges():
            commit.commit_changes(request, paths)
        case interface.HandBackChanges():
            hand_back.hand_back_changes(request, paths)
        case interface.CompareChanges():
            commit.compare_changes(request, paths)
        case interface.CompareWorktrees():
            comparison.compare_worktrees(request, paths)
        case interface.AuditWorktree():
            deletion.audit_worktree(request, paths)
        case interface.DeleteWorktree():
            deletion.delete_worktree(request, paths)
        case interface.MeasureAgents():
            collect.measure_agents(paths.agents, paths.event_log_name)
        case interface.CollectGarbage():
            collect.collect_garbage(request, paths)
        case interface.StackChangesets():
            stacking.stack_changesets(request, paths)
        case interface.PrepareCheck():
            check_tree.prepare_check(request, paths)
        case interface.SwapTarget():
            swap.swap_target(request, paths)
        case interface.CleanUpQueue():
            check_tree.clean_up_queue(request, paths)
        case _:
            assert_never(request)
