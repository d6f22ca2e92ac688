"""What a new worktree is filled with, and the environment of its scripts."""

import os
import subprocess
from pathlib import Path

import pytest

from corral.actors.workspace.jobs import build_job_argv
from corral.actors.workspace.jobs.interface import CreateWorktree
from tests.integration.workspaces.repository import (
    Repository,
    commit_files,
    make_job_paths,
    run_git,
    write_files,
)


def test_copy_overwrites_no_tracked_file(repo, client):
    repo.git("branch", "old")
    commit_files(repo.path, {"a.txt": "newer\n", "src/c.txt": "newer\n"})
    write_files(repo.path, {"local.txt": "local\n", "src/local": "local\n"})
    repo.configure(copy=["*.txt", "src"])
    cwd = client.workspace_create(branch="old").check().cwd
    assert run_git(cwd, "status", "--porcelain").splitlines() == ["?? local.txt", "?? src/local"]


def test_copied_symlinks_still_resolve(repo, client, tmp_path):
    write_files(tmp_path, {"shared/key": "secret"})
    write_files(repo.path, {"real.env": "KEY=1\n", "build/x": "x"})
    links = {
        "absolute": tmp_path / "shared",
        "outside": os.path.relpath(tmp_path / "shared/key", repo.path),
        ".env": "real.env",
        "build/tracked": "../a.txt",
        "build/copied": "x",
        "build/dangling": "absent",
    }
    for name, target in links.items():
        (repo.path / name).symlink_to(target)
    repo.configure(copy=["absolute", "outside", ".env", "build"])
    cwd = client.workspace_create(worktree=True).check().cwd
    expected = links | {"outside": tmp_path / "shared/key", ".env": repo.path / "real.env"}
    assert {name: Path(cwd, name).readlink() for name in links} == {
        name: Path(target) for name, target in expected.items()
    }


def test_failing_post_checkout_hook_is_reported_and_not_fatal(repo, client):
    repo.install_hook("post-checkout", 'echo "$PWD $*"; exit 3')
    created = client.workspace_create(worktree=True).check()
    assert created.notes == (
        f"The post-checkout hook exited with status 3. {created.cwd} {'0' * 40} {repo.first} 1",
    )


@pytest.mark.parametrize(("user_value", "expected_value"), [(None, "0"), ("1", "1")])
def test_checkout_is_parallel_unless_user_has_set_workers(repo, client, user_value, expected_value):
    commit_files(repo.path, {".gitattributes": "a.txt filter=probe\n"})
    repo.git("config", "filter.probe.smudge", "git config checkout.workers")
    if user_value:
        repo.git("config", "checkout.workers", user_value)
    cwd = client.workspace_create(worktree=True).check().cwd
    assert Path(cwd, "a.txt").read_text().strip() == expected_value


@pytest.mark.parametrize("hook", ["post-checkout", "post-index-change", "reference-transaction"])
def test_hooks_and_agent_do_not_inherit_checkout_workers(repo, client, tmp_path, hook):
    command = f"git config --default unset checkout.workers >>{tmp_path}/values"
    repo.install_hook(hook, command)
    client.run(f"sh {command}", "scripted", worktree=True).check()
    values = (tmp_path / "values").read_text().split()
    assert len(values) >= 2
    assert set(values) == {"unset"}


def test_git_crypt_files_are_decrypted_and_survive_archive(repo, client):
    repo.git("crypt", "init")
    commit_files(repo.path, {".gitattributes": "secret filter=git-crypt\n", "secret": "plaintext"})
    cwd = client.workspace_create(branch="work").check().cwd
    assert Path(cwd, "secret").read_text() == "plaintext"
    client.workspace_archive("work").check()
    client.workspace_restore("work").check()
    commit_files(cwd, {"secret": "changed"})
    assert "GITCRYPT" in run_git(cwd, "cat-file", "blob", "HEAD:secret")


def test_login_shell_applies_to_setup_and_teardown(repo, home, client, tmp_path):
    write_files(tmp_path, {".profile": "export WHO=profile\n"})
    home.configure({"launch.login_shell": True})
    repo.configure(setup="echo setup $WHO", teardown="echo teardown $WHO")
    env = {"HOME": str(tmp_path), "SHELL": "/bin/sh"}
    assert client.workspace_create(branch="work", env=env).check().text == "setup profile\n"
    assert client.workspace_archive("work", env=env).check().text == "teardown profile\n"


def test_script_environment_refers_to_worktree(repo, client, tmp_path, monkeypatch):
    other = Repository(tmp_path / "other")
    script = "git branch --show-current; echo $VIRTUAL_ENV ${PATH%%:*}"
    repo.configure(setup=script, teardown=script)
    monkeypatch.setenv("GIT_DIR", f"{other.path}/.git")
    monkeypatch.setenv("VIRTUAL_ENV", f"{repo.path}/.venv")
    monkeypatch.setenv("PATH", f"{repo.path}/.venv/bin:{os.environ['PATH']}")
    created = client.workspace_create(branch="work").check()
    expected = f"work\n{created.cwd}/.venv {created.cwd}/.venv/bin\n"
    assert (created.text, client.workspace_archive("work").check().text) == (expected, expected)


def test_create_job_imports_no_slow_module(repo, home, tmp_path):
    request = CreateWorktree(source=repo.path, root=tmp_path.resolve() / "w", branch="work")
    options = dict((*request.encode(), *make_job_paths(home).encode()))
    python, *arguments = build_job_argv(request.NAME, options)
    process = subprocess.run([python, "-Ximporttime", *arguments], capture_output=True, check=True)
    modules = {line.rpartition(" ")[2] for line in process.stderr.decode().splitlines()}
    assert (tmp_path / "w/a.txt").exists()
    assert modules & {"os", "typing", "dataclasses", "json", "pathlib", "re", "subprocess"} == {
        "os"
    }
