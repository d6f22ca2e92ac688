"""`workspace rm` of a worktree that has a private repository."""

import os

import pytest

from corral import CorralError
from tests.integration.sandbox.git.scripts import COMMIT, run_script

SIDE_COMMIT = f"git switch -qc side; {COMMIT.format('one')}"


def test_rm_deletes_the_private_repository_and_only_its_own_kept_refs(repo, home, client):
    for branch in ("other", "work"):
        run_script(client, f"git switch -qc side; {COMMIT.format(branch)}", branch=branch).check()

    client.workspace_rm("work", force=True).check()

    assert repo.git("for-each-ref", "--format=%(subject)", "refs/corral/sandbox") == "other"
    assert len(os.listdir(home.path / "state/repositories")) == 1


@pytest.mark.parametrize("is_archived", [False, True])
def test_work_that_is_only_in_the_sandbox_is_refused(repo, client, is_archived):
    run_script(client, "echo one >a.txt; git stash -q", branch="stashed").check()
    run_script(client, SIDE_COMMIT, branch="kept").check()
    run_script(client, "git switch -q kept", workspace="kept").check()
    run_script(client, COMMIT.format("two"), branch="merged").check()
    repo.git("merge", "-q", "merged")
    for name in ("stashed", "kept", "merged") if is_archived else ():
        client.workspace_archive(name).check()

    assert [item.branch for item in client.workspace_prune()] == ["merged"]
    for name, expected_text in {"stashed": "refs/stash", "kept": "refs/corral/sandbox/"}.items():
        with pytest.raises(CorralError, match=expected_text):
            client.workspace_rm(name)
