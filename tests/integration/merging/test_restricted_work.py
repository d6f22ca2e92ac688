"""Committing work from a sandbox or a pull request runs nothing that the work has written."""

import os
import sys
from pathlib import Path

import pytest

from tests.integration.merging.test_committing import create_worktree, list_changes, merge_worktree
from tests.integration.workspaces.repository import commit_files, run_git, write_files


@pytest.fixture(params=["sandbox", "pull request"])
def restricted_root(request, repo, client):
    if request.param == "sandbox":
        return client.exec(["true"], branch="work", sandbox=True).check().cwd
    repo.git("switch", "-qd")
    repo.git("update-ref", "refs/pull/7/head", commit_files(repo.path, {"proposed": ""}))
    repo.git("switch", "-q", "main")
    repo.git("remote", "add", "origin", repo.path)
    return create_worktree(client, pr=7)


def test_hooks_do_not_run_and_a_note_names_them(repo, client, home, restricted_root):
    for name in ("pre-commit", "post-commit", "post-index-change"):
        repo.install_hook(name, "test ! -e lint.sh || sh lint.sh")
    write_files(restricted_root, {"lint.sh": f"touch {home.root}/ran\n"})
    operation = merge_worktree(client, verify="false")
    assert any("(pre-commit) did not run" in note for note in operation.notes), operation
    assert not (home.root / "ran").exists()


def test_file_that_needs_a_filter_is_refused_until_the_user_stages_it(
    repo, client, restricted_root
):
    repo.git("config", "filter.cipher.clean", "tr a-z n-za-m")
    write_files(restricted_root, {".gitattributes": "*.key filter=cipher\n", "a.key": "secret"})
    assert "a.key needs a git filter" in merge_worktree(client).error.message
    os.utime(Path(restricted_root, "a.key"), (1, 1))  # git reads a file as new as its index again
    run_git(restricted_root, "add", "a.key")
    merge_worktree(client).check()
    assert repo.git("show", "main:a.key") == "frperg"


def test_sandbox_sees_a_commit_that_was_made_for_it(repo, client):
    client.exec(["touch", "new"], branch="work", sandbox=True, commit=True).check()
    script = "git status --porcelain; git log -1 --format=%H"
    operation = client.exec(["sh", "-c", script], workspace="work", sandbox=True).check()
    assert operation.text.split() == [repo.git("rev-parse", "work")]
    assert list_changes(repo, "work") == ["A", "new"]


def test_rebase_in_progress_in_the_sandbox_is_refused(repo, client):
    script = "touch new; git add new; git commit -qm New; ! git rebase --exec=false main"
    client.exec(["sh", "-c", script], branch="work", sandbox=True).check()
    assert "`git rebase` is in progress" in merge_worktree(client).error.message


def test_sandboxed_agent_resolves_a_conflict(repo, client, home, scripted):
    paths = {"read": [sys.base_prefix, sys.prefix, str(Path(scripted.command[3]).parent)]}
    paths["write"] = [str(scripted.state_directory)]
    home.configure({f"sandbox.{name}": value for name, value in paths.items()})
    prompt = "sh echo work >a.txt; git commit -qam Own"
    client.run(prompt, "scripted", branch="work", sandbox=True).check()
    commit_files(repo.path, {"a.txt": "main\n", "added": ""})
    scripted.queue_turn("sh git status --porcelain -uno >status; sed -i '/^[<=>]/d' a.txt")
    merge_worktree(client, attempts=2).check()
    assert [repo.git("show", f"main:{name}") for name in ("a.txt", "status")] == [
        "main\nwork",
        "M a.txt",
    ]


def test_check_runs_in_a_sandbox(repo, client, restricted_root):
    write_files(repo.path, {"corral.toml": '[merge]\nverify = "sh check.sh"\n'})
    write_files(restricted_root, {"check.sh": f"touch {repo.path}/ran; test -e check.sh\n"})
    merge_worktree(client).check()
    assert not (repo.path / "ran").exists()


def test_later_check_on_a_target_with_a_pull_request_runs_in_a_sandbox(repo, client):
    repo.git("branch", "release")
    repo.git("switch", "-qd")
    script = f"touch {repo.path}/ran; test -e new\n"
    repo.git("update-ref", "refs/pull/7/head", commit_files(repo.path, {"check.sh": script}))
    repo.git("switch", "-q", "main")
    repo.git("remote", "add", "origin", repo.path)
    create_worktree(client, pr=7)
    merge_worktree(client, into="release").check()
    create_worktree(client, {"new": ""}, branch="trusted")
    merge_worktree(client, "trusted", into="release", verify="sh check.sh").check()
    assert not (repo.path / "ran").exists()
