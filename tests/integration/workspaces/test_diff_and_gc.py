import os
import subprocess
from pathlib import Path

import pytest

from corral import CorralError
from tests.integration.workspaces.repository import (
    Repository,
    commit_files,
    read_tree,
    run_git,
    write_files,
)


@pytest.mark.parametrize("state", ["active", "archived", "compacted"])
def test_diff_applied_to_base_reproduces_all_changes(creation, repo, home, client, state):
    commit_files(creation.cwd, {"committed": "1\n"})
    write_files(creation.cwd, {"staged": "2\n"})
    run_git(creation.cwd, "add", "staged")
    write_files(
        creation.cwd,
        {"a.txt": b"caf\xe9\r\n\x1b[2J", "new/é x": b"\0\1", "empty": "", ".env": "no"},
    )
    os.unlink(f"{creation.cwd}/b.txt")
    os.symlink("a.txt", f"{creation.cwd}/link")
    os.chmod(f"{creation.cwd}/empty", 0o755)
    expected = {
        name: body for name, (_, body) in read_tree(creation.cwd).items() if name[:1] != "."
    }
    repo.git("config", "diff.noprefix", "true")
    repo.git("config", "color.ui", "always")
    if state != "active":
        client.workspace_archive("work").check()
        client.gc(older_than=0 if state == "compacted" else "1d")
    before = read_tree(repo.path / ".git")

    listed = " ".join(file.status + file.path for file in client.workspace_diff("work").files)
    assert listed == "Ma.txt Db.txt Acommitted Aempty Alink Anew/é x Astaged"
    assert read_tree(repo.path / ".git") == before
    with home.spawn("workspace", "diff", "work") as diff:
        subprocess.run(["git", "apply"], stdin=diff.stdout, check=True)
    assert {
        name: body for name, (_, body) in read_tree(repo.path).items() if name[:1] != "."
    } == expected
    assert os.access(repo.path / "empty", os.X_OK)


def test_diff_applies_despite_zero_context_setting(repo, client):
    commit_files(repo.path, {"long": "1\n2\n3\n"})
    repo.git("config", "diff.context", "0")
    write_files(client.workspace_create(branch="work").check().cwd, {"long": "1\ntwo\n3\n"})
    patch = client.workspace_diff("work").patch.encode()
    subprocess.run(["git", "apply"], input=patch, cwd=repo.path, check=True)
    assert (repo.path / "long").read_text() == "1\ntwo\n3\n"


def test_diff_includes_nested_repositories_and_submodules(repo, client, tmp_path):
    repo.git("submodule", "add", "-q", Repository(tmp_path / "library").path, "lib")
    repo.git("commit", "-qm", "Add lib")
    creation = client.workspace_create(branch="work").check()
    run_git(creation.cwd, "submodule", "update", "--init")
    write_files(creation.cwd, {"lib/a.txt": "in the submodule\n"})
    Repository(Path(creation.cwd, "nested"))
    Repository(Path(creation.cwd, "nested", "deeper"))
    os.symlink("src", Path(creation.cwd, "nested", "link"))
    patch = client.workspace_diff("work").patch
    assert "+in the submodule" in patch
    assert "+++ b/nested/deeper/a.txt" in patch
    assert "+++ b/nested/link" in patch
    assert "+++ b/nested/src/c.txt" in patch


def test_diff_of_plain_directory_compares_with_head(repo, client, tmp_path):
    write_files(repo.path, {"a.txt": "outside\n", "src/new": "inside\n"})
    plain = client.workspace_create(cwd="src").check().workspace_id
    assert [file.path for file in client.workspace_diff(plain).files] == ["src/new"]
    with pytest.raises(CorralError, match="not in a git repository"):
        client.workspace_diff(client.workspace_create(cwd=tmp_path).workspace_id)


def test_diff_does_not_wait_for_setup(repo, client, gate):
    repo.configure(setup=f"touch begun; {gate}")
    client.workspace_create(branch="work", wait=False)
    gate.wait_until_reached()
    assert [file.path for file in client.workspace_diff("work").files] == ["begun"]


def test_gc_deletes_ignored_files_only_if_old_and_forced(creation, home, client):
    write_files(creation.cwd, {".env": "secret", "build/big": b"x" * 100_000, "work": "work"})

    def run_gc_and_restore(**options):
        client.workspace_archive("work").check()
        collected = client.gc(**options)
        client.workspace_restore("work").check()
        names = (".env", "build/big", "work", "a.txt")
        return collected.bytes >= 100_000, [Path(creation.cwd, name).exists() for name in names]

    assert run_gc_and_restore(force=True) == (False, [True] * 4)
    assert run_gc_and_restore(older_than=0) == (False, [True] * 4)
    assert run_gc_and_restore(older_than=0, force=True, dry_run=True) == (True, [True] * 4)
    assert client.gc(older_than=0).freed == ()
    assert run_gc_and_restore(older_than=0, force=True) == (True, [False, False, True, True])


def test_gc_keeps_modified_assume_unchanged_file(creation, client):
    run_git(creation.cwd, "update-index", "--assume-unchanged", "a.txt")
    write_files(creation.cwd, {"a.txt": "z\n"})
    client.workspace_archive("work").check()
    client.gc(older_than=0)
    client.workspace_restore("work").check()
    assert Path(creation.cwd, "a.txt").read_text() == "z\n"


def test_gc_deletes_only_old_logs_of_stopped_agents(home, client, scripted):
    stopped = client.run("say one", "scripted", key="k").check().agent_id
    idle = client.create("scripted").check().agent_id
    busy = client.run("gate g", "scripted", wait=False).agent_id
    scripted.wait_for_gate("g")
    assert client.gc().freed == ()
    planned = client.gc(older_than=0, dry_run=True).freed
    assert [(item.kind, item.id) for item in planned] == [("log", stopped)]
    assert client.logs(stopped)

    assert client.gc(older_than=0).freed == planned
    assert [bool(client.logs(agent)) for agent in (stopped, idle, busy)] == [False, True, True]
    assert client.wait("k").text == "one"
    assert "say one" in client.send(stopped, "history").check().text
    assert os.listdir(home.path / "state/trash") == []


def test_gc_deletes_the_oldest_logs_beyond_the_limit(client):
    agents = [client.run("stream 6000", "scripted").check().agent_id for _ in range(3)]
    assert [item.id for item in client.gc(max_log_mib=1).freed] == agents[:2]


def test_gc_deletes_directory_of_agent_that_never_started(home, client, scripted):
    scripted.set_hook("start", "exit 1")
    assert client.run("hi", "scripted").result == "failed"
    [directory] = (home.path / "state/agents").iterdir()
    assert client.gc(older_than=0).freed == ()
    for path in (directory, *directory.iterdir()):
        os.utime(path, (0, 0))
    assert "Freed" in home.cli("gc").stdout
    assert not directory.exists()
