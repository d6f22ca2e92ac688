"""What a merge or `--commit` takes from a worktree, and what it leaves there."""

import os
import shutil
import subprocess

import pytest

from tests.integration.workspaces.repository import (
    IDENTITY,
    Repository,
    commit_files,
    get_checkout_state,
    run_git,
    write_files,
)
from tests.support.processes import is_alive

MARKERS = "<<<<<<< ours\na\n=======\nb\n>>>>>>> theirs\n"


def create_worktree(client, files=None, **options):
    root = client.workspace_create(**{"branch": "work", **options}).check().cwd
    write_files(root, files or {})
    return root


def merge_worktree(client, name="work", **options):
    (operation,) = client.merge(name, **options)
    return operation


def list_changes(repo, branch="main"):
    return repo.git("diff", "--name-status", "--no-renames", repo.first, branch).split()


def test_every_kind_of_change_is_committed(repo, client):
    root = create_worktree(client, {"staged": "1", "build/ignored": "", "*": "", "n\newline": ""})
    commit_files(root, {"own": "1"})
    run_git(root, "add", "staged")
    os.unlink(f"{root}/a.txt")
    write_files(root, {"a.txt/now-a-directory": "", "staged": "2"})
    shutil.rmtree(f"{root}/src")
    os.symlink("a.txt", f"{root}/src")
    os.chmod(f"{root}/b.txt", 0o755)
    merge_worktree(client).check()
    assert repo.git("ls-tree", "-rz", "--name-only", "main").split("\0")[:-1] == [
        *("*", ".gitignore", "a.txt/now-a-directory", "b.txt", "n\newline", "own", "src", "staged")
    ]
    assert repo.git("show", "main:staged") == "2"
    assert os.access(repo.path / "b.txt", os.X_OK)
    assert repo.git("log", "-1", "--format=%s", "main^") == "Change own"


def test_failed_merge_leaves_head_index_and_files_unchanged(repo, client):
    root = create_worktree(client, {"a.txt": "staged", "new": ""})
    run_git(root, "add", "a.txt")
    write_files(root, {"a.txt": "unstaged"})
    state = get_checkout_state(root), run_git(root, "reflog")
    assert merge_worktree(client, verify="false").error.code == "verify_failed"
    assert (get_checkout_state(root), run_git(root, "reflog")) == state


@pytest.mark.parametrize("command", ["status", "add -A", "commit", "legacy"])
def test_copied_files_are_never_committed(repo, client, command):
    repo.configure(copy=["secrets", "a.txt"])
    write_files(repo.path, {"secrets/token": "secret"})
    root = create_worktree(client, {"secrets/README": "new", "a.txt": "changed"})
    if command == "legacy":
        next(repo.path.glob(".git/worktrees/*/corral-copied")).unlink()
    elif command == "commit":
        commit_files(root, {"secrets/token": "secret"})
    else:
        run_git(root, *command.split())
    merge_worktree(client).check()
    paths = repo.git("log", "--format=", "--name-only", f"{repo.first}..main").split()
    assert paths == ["a.txt", "secrets/README"]


@pytest.mark.parametrize("write", [write_files, commit_files])
def test_duplicate_of_a_copied_file_never_lands(repo, client, write):
    repo.configure(copy=[".env", "like-tracked", "build"])
    write_files(repo.path, {".env": "secret", "like-tracked": "a\n", "build/LICENSE": "MIT"})
    root = create_worktree(client, {"LICENSE": "MIT", "like-a.txt": "a\n"})
    write(root, {"env.bak": "secret"})
    assert "has the contents of .env" in merge_worktree(client).error.message
    os.unlink(f"{root}/env.bak")
    merge_worktree(client).check()
    paths = repo.git("log", "--format=", "--name-only", f"{repo.first}..main").split()
    assert paths == ["LICENSE", "like-a.txt"]


def test_commit_option_moves_the_branch_and_runs_hooks_on_it(repo, client, home):
    repo.configure(copy="token")
    write_files(repo.path, {"token": "secret"})
    repo.install_hook("commit-msg", 'echo "Branch: $(git branch --show-current)" >>"$1"')
    operation = client.run("sh touch new", "scripted", branch="work", commit=True).check()
    assert list_changes(repo, "work") == ["A", "new"]
    assert "Branch: work" in repo.git("log", "-1", "work")
    assert run_git(operation.cwd, "status", "--porcelain") == "?? token"
    assert repo.git("rev-parse", "main") == repo.first
    repo.git("merge", "work")
    assert [file.path for file in client.workspace_diff("work").files] == ["new", "token"]


def test_identity_comes_from_a_conditional_include(repo, client, home, monkeypatch):
    for name in IDENTITY:
        monkeypatch.delenv(name)
    settings = {
        "global": f'[includeIf "gitdir:{repo.path}/"]\npath = included\n',
        "included": "[user]\nname = At Work\nemail = work@example.org\n",
    }
    write_files(home.root, settings)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", f"{home.root}/global")
    create_worktree(client, {"new": ""})
    merge_worktree(client).check()
    assert repo.git("log", "-1", "--format=%an, %ce") == "At Work, work@example.org"


def test_failing_hook_is_reported_and_loses_nothing(repo, client):
    root = create_worktree(client, {"new": "", "hooks/pre-commit": "#!/bin/sh\n"})
    write_files(repo.path, {"hooks/pre-commit": "#!/bin/sh\necho Lint failed; exit 1\n"})
    for directory in (root, repo.path):
        os.chmod(f"{directory}/hooks/pre-commit", 0o755)
    repo.git("config", "core.hooksPath", "hooks")
    state = get_checkout_state(root)
    assert "Lint failed" in merge_worktree(client).error.message
    assert (get_checkout_state(root), list_changes(repo)) == (state, [])


def test_ssh_key_signs_unless_it_would_prompt(repo, client, home):
    create_worktree(client, {"new": ""})
    key = f"{home.root}/key"
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "phrase", "-f", key], check=True)
    for setting in ("gpg.format ssh", "commit.gpgSign true", f"user.signingKey {key}"):
        repo.git("config", *setting.split())
    assert "never prompts" in merge_worktree(client).error.message
    subprocess.run(["ssh-keygen", "-qp", "-P", "phrase", "-N", "", "-f", key], check=True)
    merge_worktree(client).check()
    assert "BEGIN SSH SIGNATURE" in repo.git("cat-file", "commit", "main")


def test_gpg_is_told_not_to_prompt(repo, client, home):
    create_worktree(client, {"new": ""})
    write_files(home.root, {"gpg": f'#!/bin/sh\necho "$@" >{home.root}/arguments; exit 2\n'})
    (home.root / "gpg").chmod(0o755)
    repo.git("config", "gpg.program", f"{home.root}/gpg")
    repo.git("config", "commit.gpgSign", "true")
    assert "failed to sign" in merge_worktree(client).error.message
    assert "--pinentry-mode error" in (home.root / "arguments").read_text()


@pytest.mark.parametrize("write", [write_files, commit_files])
def test_conflict_markers_are_refused(repo, client, write):
    write(create_worktree(client), {"a.txt": MARKERS.replace("\n", "\r\n")})
    error = merge_worktree(client).error
    assert (error.code, "a.txt" in error.message) == ("merge_conflict", True)
    assert list_changes(repo) == []


def test_markers_that_a_later_commit_removes_stay_out_of_the_history(repo, client):
    root = create_worktree(client)
    commit_files(root, {"a.txt": MARKERS})
    commit_files(root, {"a.txt": "resolved\n"})
    merge_worktree(client).check()
    assert (repo.git("rev-parse", "main^"), repo.git("show", "main:a.txt")) == (
        repo.first,
        "resolved",
    )


def test_lines_that_only_resemble_new_markers_are_merged(repo, client):
    commit_files(repo.path, {"old": MARKERS * 9, "edited": MARKERS})
    files = {"README.rst": "Heading\n=======\n", "edited": f"{MARKERS}more\n", "fixture": MARKERS}
    root = create_worktree(client, files | {".gitattributes": "fixture conflict-marker-size=32\n"})
    run_git(root, "mv", "old", "renamed")
    merge_worktree(client).check()


def test_rebase_in_progress_and_nested_repository_are_refused(repo, client):
    root = create_worktree(client)
    commit_files(root, {"new": ""})
    run_git(root, "rebase", "--exec=false", "main", check=False)
    assert "`git rebase` is in progress" in merge_worktree(client).error.message
    run_git(root, "rebase", "--abort")
    run_git(root, "init", "-q", "nested")
    assert "nested/" in merge_worktree(client).error.message
    assert list_changes(repo) == []


def test_uncommitted_change_in_a_submodule_is_refused(repo, client, home):
    repo.git("submodule", "add", "-q", Repository(home.root / "library").path, "library")
    repo.git("commit", "-qm", "Add")
    root = create_worktree(client, {"new": ""})
    run_git(root, "submodule", "update", "-q", "--init")
    write_files(root, {"library/a.txt": "changed"})
    assert "submodule library" in merge_worktree(client).error.message
    run_git(f"{root}/library", "restore", ".")
    merge_worktree(client).check()


def test_running_turn_is_refused_and_idle_agent_is_stopped(repo, client, scripted):
    agent_id = client.create("scripted", branch="work").check().agent_id
    client.send(agent_id, "gate turn\nsh touch new", key="turn", wait=False)
    scripted.wait_for_gate("turn")
    assert merge_worktree(client).error.code == "agent_busy"
    scripted.open_gate("turn")
    client.wait("turn").check()
    (pid,) = scripted.read_agent_pids()
    assert is_alive(pid)
    assert merge_worktree(client, verify="false").error.code == "verify_failed"
    assert not is_alive(pid)
    client.send(agent_id, "say resumed").check()


@pytest.mark.parametrize("attempts", [1, 2])
def test_queued_turn_is_refused(repo, client, home, scripted, attempts):
    home.configure({"limits.max_running": 1})
    agent_id = client.run("sh touch first", "scripted", branch="work").check().agent_id
    client.run("gate other", "scripted", wait=False)
    scripted.wait_for_gate("other")
    client.send(agent_id, "say queued", key="queued", wait=False)
    assert merge_worktree(client, attempts=attempts).error.code == "agent_busy"
    scripted.open_gate("other")
    client.wait("queued").check()


def test_turn_waits_for_a_commit_in_progress(repo, client, home, gate):
    agent_id = client.run("sh touch first", "scripted", branch="work").check().agent_id
    repo.install_hook("pre-commit", str(gate))
    client.merge("work", key="merge", verify="false", wait=False)
    gate.wait_until_reached()
    assert client.send(agent_id, "say late", timeout="1s").delivered is False
    gate.open()


@pytest.mark.parametrize("kills_job", [False, True])
def test_commit_is_made_once_through_a_crash(repo, client, home, gate, kills_job):
    repo.install_hook("post-commit", str(gate))
    options = {"branch": "work", "commit": True, "key": "run"}
    client.run("sh touch new", "scripted", wait=False, **options)
    pid = gate.wait_until_reached()
    home.kill_daemon()
    if kills_job:
        os.killpg(os.getpgid(pid), 9)
    gate.open()
    operation = home.json("wait", "run")
    assert repo.git("rev-parse", "work^") == repo.first
    assert run_git(operation["cwd"], "status", "--porcelain") == ""
