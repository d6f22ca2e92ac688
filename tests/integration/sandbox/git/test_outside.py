"""corral's own git and scripts, on a workspace that sandboxed work has written."""

import json
import re
import shutil
from pathlib import Path

import pytest

from corral import CorralError
from tests.integration.sandbox.agent_steps import PROVIDER, add_provider
from tests.integration.sandbox.git.scripts import COMMIT, list_subjects, run_script
from tests.integration.workspaces.repository import (
    Gate,
    Repository,
    commit_files,
    run_git,
    write_files,
)


@pytest.fixture
def marker(tmp_path):
    """A file that only a program outside the sandbox can create."""
    return tmp_path / "marker"


def delete_named_marker(message):
    Path(re.search(r"delete (\S+?)\.?( |$)", message)[1]).unlink()


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize("trigger", ["filter", "submodule"])
def test_diff_runs_no_program_that_the_work_chose(repo, client, marker, sandbox, trigger):
    repo.git("config", "filter.project.clean", "sh clean.sh")
    program = f"touch {marker} 2>/dev/null; cat"
    scripts = {
        "filter": f"echo '{program}' >clean.sh; echo '*.txt filter=project' >.gitattributes",
        "submodule": f"""
            git init -q inner; cd inner; git config user.name a; git config user.email a@example.org
            {COMMIT.format("one")}; cd ..; git add inner; cd inner; echo two >one.txt
            git config filter.own.clean '{program}'; echo '* filter=own' >.gitattributes; cd ..
        """,
    }
    run_script(client, f"{scripts[trigger]}\necho new >a.txt", sandbox, branch="work").check()
    marker.unlink(missing_ok=True)

    assert "+new" in client.workspace_diff("work").patch
    if sandbox:
        client.workspace_archive("work").check()
        assert "+new" in client.workspace_diff("work").patch
        client.workspace_restore("work").check()
    assert marker.exists() != sandbox


def test_diff_shows_all_commits_once_they_are_merged(repo, client):
    run_script(client, f"{COMMIT.format('one')}; {COMMIT.format('two')}", branch="work").check()
    commit_files(repo.path, {"upstream.txt": "upstream\n"})
    run_script(client, "git rebase -q main", workspace="work").check()
    repo.git("merge", "-q", "--ff-only", "work")

    assert [file.path for file in client.workspace_diff("work").files] == ["one.txt", "two.txt"]


def test_commits_and_the_stash_survive_an_archive(repo, client):
    script = f"{COMMIT.format('one')}; echo stashed >a.txt; git stash -q"
    run_script(client, script, branch="work").check()
    client.workspace_archive("work").check()
    repo.prune_everything()

    script = f"git stash pop -q; cat a.txt; {COMMIT.format('two')}"
    assert run_script(client, script, workspace="work").check().text == "stashed\n"
    assert list_subjects(repo, "work") == ["two", "one"]


@pytest.mark.parametrize("private_work", ["", "git stash -q", "git branch backup"])
def test_gc_deletes_an_archives_private_repository_unless_it_has_work(
    repo, client, home, private_work
):
    script = f"{COMMIT.format('one')}; echo changed >a.txt; {private_work}"
    run_script(client, script, branch="work").check()
    commit_files(repo.path, {"upstream.txt": "upstream\n"})
    client.workspace_archive("work").check()
    client.gc(older_than=0, dry_run=True)
    (directory,) = (home.path / "state/repositories").glob("*/common")

    client.gc(older_than=0, force=True)

    assert directory.exists() == bool(private_work)
    run_script(client, COMMIT.format("two"), workspace="work").check()
    assert list_subjects(repo, "work") == ["two", "one"]


def test_only_a_forced_gc_deletes_the_private_repository_of_a_deleted_checkout(
    repo, client, home, tmp_path
):
    other = Repository(tmp_path / "other")
    for path in (repo.path, other.path):
        run_script(client, "true", cwd=path).check()
    shutil.rmtree(other.path)

    for force, expected_count in ((False, 2), (True, 1)):
        notes = client.gc(older_than=0, force=force).notes
        assert any(str(other.path) in note for note in notes) != force
        assert len(list((home.path / "state/repositories").iterdir())) == expected_count


def test_a_commit_of_earlier_changes_counts_for_require_changes(repo, client):
    write_files(repo.path, {"a.txt": "uncommitted\n"})
    assert run_script(client, "true", require_changes=True).error.code == "no_changes"
    run_script(client, "git commit -qam one", require_changes=True).check()


@pytest.mark.parametrize("sandbox", [True, False])
def test_teardown_runs_inside(repo, client, marker, sandbox):
    repo.configure(teardown="sh teardown.sh")
    script = f"echo 'touch {marker} 2>&-; {COMMIT.format('last')}' >teardown.sh"
    run_script(client, script, sandbox, branch="work").check()

    client.workspace_archive("work").check()

    assert list_subjects(repo, "work") == ["last"]
    assert marker.exists() != sandbox


@pytest.mark.parametrize("source", ["worktree", "branch", "checkout"])
def test_setup_and_hooks_run_outside_only_for_the_users_own_commit(repo, client, marker, source):
    commit_files(repo.path, {"setup.sh": "true\n"})
    repo.configure(setup="sh setup.sh; touch set-up")
    repo.install_hook("post-checkout", "sh setup.sh")
    script = f"echo 'touch {marker} 2>&- || true' >setup.sh; git commit -qam setup"
    first = run_script(client, script, branch="work").check()
    if source == "checkout":
        repo.git("merge", "-q", "work")
    options = {"worktree": {"cwd": first.cwd}, "branch": {"base": "work"}, "checkout": {}}[source]

    run_script(client, "test -e set-up", worktree=True, **options).check()

    assert marker.exists() == (source == "checkout")


def test_a_child_starts_at_its_parents_commit_and_the_parent_can_merge_it(repo, client):
    gate = Gate(repo.path / "gate")
    script = f"{COMMIT.format('one')}; {gate}; git merge -q child"
    run_script(client, script, key="parent", wait=False)
    gate.wait_until_reached()

    run_script(client, COMMIT.format("two"), branch="child", parent="parent").check()
    gate.open()

    client.wait("parent").check()
    assert list_subjects(repo, "main") == ["two", "one"]


@pytest.mark.parametrize("directory", [".", "nested"])
def test_a_repository_that_the_work_made_is_used_only_once_reviewed(home, client, directory):
    identity = "git config user.name a; git config user.email a@example.org"
    script = f"git init -q {directory}; cd {directory}; {identity}; {COMMIT.format('one')}"
    run_script(client, script).check()
    path = home.work / directory

    with pytest.raises(CorralError, match="Review it"):
        client.workspace_diff(client.workspace_create(cwd=path).check().workspace_id)
    refused = client.workspace_create(cwd=path, worktree=True)

    delete_named_marker(refused.error.message)
    run_script(client, COMMIT.format("two"), cwd=path, branch="work").check()
    assert run_git(path, "log", "--format=%s", "work").split() == ["two", "one"]


def test_a_corral_toml_that_the_work_made_is_used_only_once_reviewed(repo, client, marker):
    run_script(client, f"printf '[worktree]\\nsetup = \"touch {marker}\"' >corral.toml").check()

    refused = client.workspace_create(worktree=True)
    assert not marker.exists()

    delete_named_marker(refused.error.message)
    client.workspace_create(worktree=True).check()
    assert marker.exists()


def test_copy_follows_no_link_out_of_the_checkout(repo, client, tmp_path):
    write_files(tmp_path, {"hidden/key.local": "secret"})
    write_files(repo.path, {".env": "shared"})
    repo.configure(copy=["config/*.local", ".env"])
    run_script(client, f"ln -s {tmp_path}/hidden config").check()

    operation = run_script(client, "cat .env config/key.local 2>&- || true", worktree=True)

    assert operation.check().text == "shared"


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize("kind", ["new", "initialized", "empty", "missing"])
def test_the_users_git_status_obeys_no_submodule_that_the_work_configured(
    repo, client, tmp_path, marker, sandbox, kind
):
    if kind != "new":
        repo.git("submodule", "add", "-q", Repository(tmp_path / "library").path, "inner")
        repo.git("commit", "-qm", "submodule")
    if kind in ("empty", "missing"):
        repo.git("submodule", "deinit", "-q", "inner")
    if kind == "missing":
        (repo.path / "inner").rmdir()
    script = f"""
        git init -q own; cd own; git config user.name a; git config user.email a@example.org
        {COMMIT.format("one")}; cd ..; mkdir -p inner
        (rm -f inner/.git && mv own/.git inner/) 2>&- || true
        git add inner; {COMMIT.format("two")}
        test ! -d inner/.git || git -C inner config core.fsmonitor 'touch {marker}; false'
    """
    operation = run_script(client, script, sandbox).check()
    marker.unlink(missing_ok=True)

    repo.git("status")

    assert list_subjects(repo, "main")[0] == "two"
    assert marker.exists() != sandbox
    assert any("as a submodule" in note for note in operation.notes) == (sandbox and kind == "new")


def test_a_submodule_that_the_work_added_is_skipped_until_it_is_reviewed(repo, client, marker):
    add_submodule = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),inner"
    for name in ("one", "two"):
        run_script(client, f"{add_submodule}; {COMMIT.format(name)}").check()
    # As a process that is still running could.
    repo.git("clone", "-q", ".", "inner")
    repo.git("-C", "inner", "config", "core.fsmonitor", f"touch {marker}; false")

    repo.git("reset", "-q", "--hard")
    repo.git("add", "--all")
    assert repo.git("status", "--porcelain") == ""
    assert not marker.exists()

    repo.git("update-index", "--no-assume-unchanged", "inner")
    repo.git("status")
    assert marker.exists()


def test_a_kept_agent_is_restarted_once_another_path_must_be_read_only(
    repo, home, client, tmp_path
):
    add_provider(home)
    repo.configure(setup="true")
    agent_id = client.create(provider=PROVIDER, sandbox=True).check().agent_id

    def run_turn(script):
        return json.loads(client.send(agent_id, json.dumps([("sh", script)])).check().text)[0]

    assert run_turn("echo $PPID >/dev/shm/marker") == ""
    assert run_turn("ls /dev/shm") == "marker\n"
    repo.git("submodule", "add", "-q", Repository(tmp_path / "library").path, "inner")
    assert "Read-only" in run_turn("echo >>inner/.git")
    write_files(repo.path, {"draft": ""})
    (repo.path / "draft").replace(repo.path / "corral.toml")  # as an editor or `git pull` does
    assert "Read-only" in run_turn("echo >>corral.toml")
