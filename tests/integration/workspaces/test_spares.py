"""A worktree from a spare equals a new one, and `setup` runs again unless its inputs are equal."""

import contextlib
import os
import sqlite3
from pathlib import Path

import pytest

from corral.actors.journal import spares
from tests.integration.workspaces.repository import (
    commit_files,
    read_tree,
    run_git,
    write_files,
)
from tests.support.processes import is_alive, wait_until

SETUP = "mkdir build; cat a.txt .env >build/out; echo $COLOR >>build/out; echo built"
IF_SPARE = '[ -z "$GIT_TRACE" ] ||'


class Pool:
    """The spares of `repo`. Each run of a script appends a line to a log outside the worktree."""

    def __init__(self, home, repo, client):
        self._home, self._repo, self._client = home, repo, client
        self._log_path = home.root / "scripts.log"
        self._log_path.touch()
        write_files(repo.path, {".env": "secret\n"})

    def configure(self, setup=SETUP, spares=1, **settings):
        log = f'$CORRAL_WORKSPACE >>"{self._log_path}"'
        self._repo.configure(
            **{"copy": ".env", "teardown": f"echo teardown {log}"} | settings,
            setup=f"echo setup {log}; {setup}",
            spares=spares,
        )

    def fill(self, count=1, **settings):
        """Make the first worktree, and return the id of the spare that follows."""
        self.configure(spares=count, **settings)
        self._client.workspace_create(worktree=True).check()
        spare_id = self.wait_until_ready(count)[0]
        self.wait_until_request_ends()  # until then, a claimed spare would be replaced
        return spare_id

    def wait_until_request_ends(self):
        callers = self._home.path / "state/callers"
        wait_until(lambda: not list(callers.glob("spares-*")), "the request to end")

    def read_journal(self, read):
        uri = f"file:{self._home.path}/state/journal.sqlite3?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            return read(db)

    def list_spares(self):
        return self.read_journal(spares.list_spares)

    def wait_until_ready(self, count=1, excluded_ids=()):
        def list_ready_ids():
            stored = self.list_spares()
            ids = [row.id for row in stored if row.is_ready and row.id not in excluded_ids]
            return ids if len(ids) == len(stored) == count else None

        return wait_until(list_ready_ids, "the spares to be ready")

    def list_scripts(self, workspace_id=None):
        lines = map(str.split, self._log_path.read_text().splitlines())
        return [name for name, line_id in lines if workspace_id in (None, line_id)]

    def get_root(self, spare_id):
        return self._home.path / "worktrees" / spare_id

    def assert_like_new(self, creation, **options):
        """Compare it with a worktree that is made without a spare."""
        self._client.gc()
        new = self._client.workspace_create(branch="new", **options).check()
        assert describe_worktree(creation) == describe_worktree(new)


def describe_worktree(creation):
    root, branch = Path(creation.cwd), creation.branch
    admin_dir = Path(run_git(root, "rev-parse", "--absolute-git-dir"))
    commands = ("status --porcelain=v2 --branch --ignored", "ls-files -v --stage")
    reflog = [line.split("\t") for line in (admin_dir / "logs/HEAD").read_text().splitlines()]
    return (
        {path: entry for path, entry in read_tree(root).items() if path != ".git"},
        [run_git(root, *command.split()).replace(branch, "B") for command in commands],
        [(entry.split()[:2], message) for entry, *message in reflog],
        sorted(os.listdir(admin_dir)),
    )


@pytest.fixture
def pool(home, repo, client):
    return Pool(home, repo, client)


def test_spare_is_hidden_until_claimed_and_keeps_its_setup(pool, repo, client):
    repo.install_hook("post-checkout", 'echo "$@" >>hook.log')
    spare_id = pool.fill()
    assert spare_id not in [workspace.id for workspace in client.workspace_ls(all=True)]
    assert len(repo.list_refs()) == 2  # main, and that of the first worktree

    creation = client.workspace_create(branch="work").check()

    assert (creation.workspace_id, creation.text) == (spare_id, "built\n")
    assert pool.list_scripts(spare_id) == ["setup"]
    assert client.workspace_inspect("work").base == repo.first
    assert pool.wait_until_ready() != [spare_id]
    pool.assert_like_new(creation)


def change_commit(repo, monkeypatch):
    repo.git("rm", "-q", "src/c.txt")
    commit_files(repo.path, {"a.txt": "changed\n"})


def change_attributes(repo, monkeypatch):
    commit_files(repo.path, {".gitattributes": "*.txt text eol=crlf\n"})


@pytest.mark.parametrize(
    "change",
    [
        change_commit,
        change_attributes,
        lambda repo, _: write_files(repo.path, {".env": "public\n"}),
        lambda repo, _: repo.git("config", "core.autocrlf", "true"),
        lambda repo, _: repo.install_hook("post-checkout", "touch hooked"),
        lambda _, monkeypatch: monkeypatch.setenv("COLOR", "red"),
    ],
    ids=["commit", "attributes", "copy", "git-config", "hook", "environment"],
)
def test_changed_input_runs_teardown_and_setup_again(pool, repo, client, monkeypatch, change):
    spare_id = pool.fill()
    change(repo, monkeypatch)

    creation = client.workspace_create(branch="work").check()

    assert creation.workspace_id == spare_id
    assert pool.list_scripts(spare_id) == ["setup", "teardown", "setup"]
    pool.wait_until_ready()
    pool.assert_like_new(creation)


def test_changed_script_keeps_tracked_files_and_replaces_other_spares(pool, client):
    pool.fill(2, setup="touch old; echo dirty >>a.txt")
    old_ids = pool.wait_until_ready(2)
    inode = (pool.get_root(old_ids[0]) / "b.txt").stat().st_ino
    pool.configure(spares=2)

    creation = client.workspace_create(branch="work").check()

    assert Path(creation.cwd, "b.txt").stat().st_ino == inode
    pool.wait_until_ready(2, excluded_ids=old_ids)
    assert pool.list_scripts(old_ids[1]) == ["setup", "teardown"]
    pool.assert_like_new(creation)


@pytest.mark.parametrize(
    ("path", "scripts"), [("b.txt", ["setup"]), ("a.txt", ["setup", "teardown", "setup"])]
)
def test_setup_inputs_decide_whether_a_commit_matters(pool, repo, client, path, scripts):
    spare_id = pool.fill(setup_inputs="a.*")
    repo.git("rm", "-q", "src/c.txt")
    commit_files(repo.path, {path: "changed\n"})

    creation = client.workspace_create(branch="work").check()

    assert pool.list_scripts(spare_id) == scripts
    pool.wait_until_ready()
    pool.assert_like_new(creation)


@pytest.mark.parametrize(
    "script",
    [
        "echo $CORRAL_BRANCH | tr a-z A-Z >name",
        "git branch --show-current | tr a-z A-Z >name",
        'printenv "CORRAL_"BRANCH >name',
    ],
)
def test_setup_that_uses_the_branch_gets_the_real_one(pool, repo, client, script):
    commit_files(repo.path, {"setup.sh": script})
    spare_id = pool.fill(setup="sh setup.sh")
    creation = client.workspace_create(branch="work").check()
    assert creation.workspace_id == spare_id
    assert Path(creation.cwd, "name").read_text().lower() == "work\n"


def test_setup_that_finds_the_checkout_gets_its_current_files(pool, repo, client):
    write_files(repo.path, {"local": "old"})
    spare_id = pool.fill(setup="cp $(git rev-parse --git-common-dir)/../local .")
    write_files(repo.path, {"local": "new"})
    creation = client.workspace_create(branch="work").check()
    assert (creation.workspace_id, Path(creation.cwd, "local").read_text()) == (spare_id, "new")


def test_spare_follows_a_remote_base(pool, repo, client):
    repo.git("remote", "add", "origin", str(repo.path))
    repo.git("fetch", "-q", "origin")
    spare_id = pool.fill()
    creation = client.workspace_create(branch="work", base="origin/main").check()
    assert (creation.workspace_id, pool.list_scripts(spare_id)) == (spare_id, ["setup"])
    assert repo.git("rev-parse", "--abbrev-ref", "work@{u}") == "origin/main"


def test_untrusted_commit_gets_nothing_of_a_spare(pool, repo, client, tmp_path):
    run_git(tmp_path, "clone", "-q", str(repo.path), "origin")
    commit = commit_files(tmp_path / "origin", {"b.txt": "third party\n"})
    run_git(tmp_path / "origin", "update-ref", "refs/pull/7/head", commit)
    repo.git("remote", "add", "origin", str(tmp_path / "origin"))
    spare_id = pool.fill(setup_inputs="a.txt")

    pull_request = client.workspace_create(pr=7).check()
    descendant = client.workspace_create(base=commit).check()

    assert pull_request.workspace_id != spare_id == descendant.workspace_id
    assert pool.list_scripts(spare_id) == ["setup", "teardown"]
    assert sorted(os.listdir(descendant.cwd)) == sorted(os.listdir(pull_request.cwd))
    assert not pool.list_spares()


def test_concurrent_requests_get_distinct_worktrees(pool, client):
    pool.fill(2)
    spare_ids = pool.wait_until_ready(2)
    keys = [f"task-{index}" for index in range(3)]
    for key in keys:
        client.exec(["cat", "build/out"], worktree=True, key=key, wait=False)
    operations = [client.wait(key).check() for key in keys]
    workspace_ids = {operation.workspace_id for operation in operations}
    assert len(workspace_ids) == 3 and workspace_ids > set(spare_ids)
    assert {operation.text for operation in operations} == {"a\nsecret\n\n"}


def test_failed_claim_tears_the_spare_down(pool, repo, client, home):
    spare_id = pool.fill()
    assert client.workspace_create(base="missing").result == "failed"
    assert pool.list_scripts(spare_id) == ["setup", "teardown"]
    assert len(repo.list_worktrees()) == 1
    assert not list(home.path.glob("archives/*"))


def test_files_that_somebody_wrote_in_a_spare_are_kept_out_and_recovered(pool, client, home):
    spare_id = pool.fill()
    write_files(pool.get_root(spare_id), {"notes": "mine"})
    creation = client.workspace_create(branch="work").check()
    assert not Path(creation.cwd, "notes").exists()
    (recovered,) = home.path.glob("archives/*.recovered")
    assert (recovered / "notes").read_text() == "mine" and str(recovered) in creation.notes[0]


@pytest.mark.parametrize("trigger", ["gc", "stale-claim", "failed-claim"])
def test_edits_in_ignored_paths_of_a_spare_are_recovered(
    pool, repo, client, home, tmp_path, monkeypatch, trigger
):
    write_files(tmp_path, {"drafts/older": "mine"})
    spare_id = pool.fill(setup="mkdir -p build/lib; echo old | tee build/lib/edited build/lib/same")
    root = pool.get_root(spare_id)
    edits = {"build/lib/edited": "new\n", "build/lib/added": "mine"}
    write_files(root, edits)
    (tmp_path / "drafts").rename(root / "build/lib/drafts")  # its file's times precede the seal

    if trigger == "gc":
        client.gc()
    elif trigger == "stale-claim":
        monkeypatch.setenv("COLOR", "red")
        assert client.workspace_create(branch="work").check().workspace_id == spare_id
        assert (root / "build/lib/edited").read_text() == "old\n"
    else:
        assert client.workspace_create(base="missing").result == "failed"

    tree = read_tree(home.path / f"archives/{spare_id}.spare.recovered")
    files = {path: content.decode() for path, (_, content) in tree.items() if content is not None}
    assert files == edits | {"build/lib/drafts/older": "mine"}


def test_new_hard_link_bytecode_and_deletion_in_a_spare_are_no_edits(pool, client, home, tmp_path):
    root = pool.get_root(pool.fill())
    (tmp_path / "package-store").hardlink_to(root / "build/out")
    write_files(root, {"build/__pycache__/module.pyc": "bytecode"})
    (root / ".env").unlink()
    client.gc()
    assert not root.exists()
    assert not list(home.path.glob("archives/*"))


def test_cancel_during_claim_removes_the_spare_and_runs_no_script(pool, repo, client, home, gate):
    spare_id = pool.fill()
    repo.install_hook("reference-transaction", f'[ "$1" != committed ] || {{ {gate}; }}')
    client.workspace_create(branch="work", key="k", wait=False)
    gate.wait_until_reached()

    client.cancel("k")

    assert client.wait("k").result == "canceled"
    assert pool.list_scripts(spare_id) == ["setup"]
    assert (len(repo.list_worktrees()), len(repo.list_refs())) == (1, 2)
    assert not list(home.path.glob("archives/*"))


def test_spare_of_a_repository_that_was_cloned_again_is_replaced(pool, repo, client, tmp_path):
    spare_id = pool.fill()
    (repo.path / ".git").rename(tmp_path / "old.git")
    run_git(tmp_path, "clone", "-q", "old.git", "clone")
    (tmp_path / "clone/.git").rename(repo.path / ".git")
    creation = client.workspace_create(branch="work").check()
    assert creation.workspace_id == spare_id
    assert Path(creation.cwd, "build/out").read_text() == "a\nsecret\n\n"


def test_failing_setup_is_reported_and_not_repeated(pool, repo, client):
    pool.configure(setup=f"{IF_SPARE} {{ nice; exit 3; }}", spares=3)
    client.workspace_create(worktree=True).check()

    (failure,) = wait_until(lambda: pool.read_journal(spares.list_failures), "the failure")
    pool.wait_until_request_ends()

    assert "status 3" in failure.error and int(failure.error.split()[-1]) >= 10
    assert pool.list_scripts() == ["setup", "setup", "teardown"]
    assert (len(repo.list_worktrees()), len(repo.list_refs())) == (1, 2)


def test_spare_survives_a_crash_and_goes_with_gc(pool, repo, client, home):
    pool.fill(2)
    spare_ids = pool.wait_until_ready(2)
    home.kill_daemon()
    assert [item.id for item in client.gc(dry_run=True).freed] == spare_ids
    assert pool.wait_until_ready(2) == spare_ids

    freed = client.gc().freed

    assert [(item.kind, item.id, item.bytes > 0) for item in freed] == [
        ("spare", spare_id, True) for spare_id in spare_ids
    ]
    assert pool.list_scripts(spare_ids[0]) == ["setup", "teardown"]
    assert len(repo.list_worktrees()) == 1
    assert not list(home.path.glob("archives/*"))


def test_daemon_stop_ends_a_preparation_which_the_next_start_removes(
    pool, repo, client, home, gate
):
    pool.configure(setup=f"{IF_SPARE} {{ {gate}; }}")
    client.workspace_create(worktree=True).check()
    pid = gate.wait_until_reached()

    assert home.cli("daemon", "stop").code == 0
    wait_until(lambda: not is_alive(pid), "`setup` to exit")

    client.workspace_ls()
    wait_until(lambda: not pool.list_spares(), "the spare to be removed")
    assert (len(repo.list_worktrees()), len(repo.list_refs())) == (1, 2)
    assert not pool.read_journal(spares.list_failures)


@pytest.mark.parametrize("count", [-1, 17, True, "2"])
def test_invalid_count_is_rejected(repo, client, count):
    repo.configure(spares=count)
    error = client.workspace_create(worktree=True).error
    assert error.code == "invalid_config" and "from 0 to 16" in error.message
