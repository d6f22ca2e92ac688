"""A rollback loses no file, and is recorded as done only when it is."""

import pytest

from tests.integration.workspaces.repository import read_tree, run_git, write_files
from tests.support.processes import wait_until


@pytest.mark.parametrize("stage", ["checkout", "setup", "launch"])
def test_rollback_keeps_files_that_exist_nowhere_else(repo, home, client, scripted, gate, stage):
    write_files(repo.path, {"build/same": "copied", "build/edited": "copied"})
    repo.configure(copy=["build"], setup=str(gate) if stage == "setup" else "")
    repo.install_hook("post-checkout", gate if stage == "checkout" else "true")
    scripted.set_hook("start", f"sh {gate}")
    client.run("hi", "scripted", branch="work", key="k", wait=False)
    gate.wait_until_reached()
    [root] = (home.path / "worktrees").iterdir()
    expected = {"notes": b"new", ".env": b"ignored", "a.txt": b"edited", "b.txt": b"hidden"}
    expected["build/edited"] = b"edited"
    run_git(root, "update-index", "--assume-unchanged", "b.txt")
    write_files(root, expected)

    canceled = client.cancel("k", force=True)
    [recovered] = (home.path / "archives").iterdir()
    assert str(recovered) in canceled.notes[-1]
    assert {name: body for name, (_, body) in read_tree(recovered).items() if body} == expected
    assert (repo.list_worktrees(), repo.list_refs()) == ([], ["main"])
    assert str(recovered) in client.gc(older_than=0).notes[0]
    assert client.gc(older_than=0, force=True).bytes > 0
    repo.assert_pristine(home)


@pytest.mark.parametrize("stage", ["setup", "launch"])
def test_follower_of_canceled_create_gets_new_worktree(repo, home, client, scripted, gate, stage):
    repo.configure(setup=str(gate) if stage == "setup" else "")
    scripted.set_hook("start", f"sh {gate}")
    options = {"worktree": True, "creation_key": "shared", "wait": False}
    holder = client.create("scripted", key="holder", **options)
    gate.wait_until_reached()
    client.create("scripted", key="follower", **options)
    repo.configure()
    scripted.set_hook("start", "")
    client.cancel("holder", force=True)

    follower = client.wait("follower").check()
    assert follower.workspace_id != holder.workspace_id
    assert [str(path) for path in (home.path / "worktrees").iterdir()] == [follower.cwd]
    assert client.show(follower.agent_id).cwd == follower.cwd


@pytest.mark.parametrize("has_restarted", [False, True])
def test_failed_removal_stays_listed_until_it_succeeds(repo, home, client, has_restarted):
    obstacle = f"{home.path}/archives/$CORRAL_WORKSPACE.recovered"
    repo.configure(setup=f"touch {obstacle}; false")
    failed = client.workspace_create(branch="work", key="k")
    assert "Rollback of workspace" in failed.notes[0]
    assert [workspace.status for workspace in client.workspace_ls()] == ["removing"]
    assert client.exec(["true"], workspace="work").error.code == "workspace_not_found"

    if has_restarted:
        home.kill_daemon()
    next((home.path / "archives").iterdir()).unlink()
    if has_restarted:
        client.daemon_start()
    wait_until(lambda: not client.workspace_ls(all=True))
    repo.assert_pristine(home)
    repo.configure()
    client.workspace_create(branch="work", key="k").check()
