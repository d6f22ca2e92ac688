"""A real repository to test on, and helpers that block git or a script at a chosen point."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

from corral.actors.workspace.jobs.interface import JobPaths
from tests.support.processes import wait_until

REAL_GIT = shutil.which("git")
IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Tester"), ("EMAIL", "tester@example.org"))
} | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def run_git(directory, *arguments, check=True):
    command = [REAL_GIT, "-C", directory, "-c", "protocol.file.allow=always", *arguments]
    environ = os.environ | IDENTITY | {"GIT_OPTIONAL_LOCKS": "0", "GIT_EDITOR": "true"}
    process = subprocess.run(command, capture_output=True, env=environ, check=False)
    assert process.returncode == 0 or not check, process
    return os.fsdecode(process.stdout).strip()


def write_files(directory, files):
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def commit_files(directory, files):
    write_files(directory, files)
    run_git(directory, "add", "--", *files)
    run_git(directory, "commit", "-qm", f"Change {', '.join(files)}")
    return run_git(directory, "rev-parse", "HEAD")


def read_tree(directory):
    """Return the mode and content of each path below `directory`, outside `.git` directories."""
    entries = {}
    for parent, directories, files in os.walk(directory):
        directories[:] = [name for name in directories if name != ".git"]
        for path in (Path(parent, name) for name in directories + files):
            mode = path.lstat().st_mode
            body = path.read_bytes() if stat.S_ISREG(mode) else None
            entries[str(path.relative_to(directory))] = (
                mode,
                os.readlink(path) if path.is_symlink() else body,
            )
    return entries


def get_checkout_state(directory):
    """Return the files, status and index of a checkout."""
    commands = (
        "status --porcelain=v2 --branch --ignored",
        "ls-files --stage",
        "diff --cached --binary",
    )
    return read_tree(directory), [run_git(directory, *command.split()) for command in commands]


def make_job_paths(home, workspace_id=""):
    """The paths for a job that a test runs directly. Only the archives exist."""
    archives, missing = f"{home.path}/archives", f"{home.root}/missing"
    unused = dict.fromkeys(("agents", "event_log_name", "trash", "scratch", "own_scratch"), missing)
    return JobPaths(archives=archives, own_archive=f"{archives}/{workspace_id}", **unused)


class Repository:
    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        run_git(path, "init", "-qb", "main")
        files = {"a.txt": "a\n", "b.txt": "b\n", "src/c.txt": "c\n", ".gitignore": ".env\nbuild/\n"}
        self.first = commit_files(path, files)

    def git(self, *arguments):
        return run_git(self.path, *arguments)

    def configure(self, **settings):
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
        write_files(self.path, {"corral.toml": "[worktree]\n" + "".join(lines)})

    def install_hook(self, name, script):
        write_files(self.path, {f".git/hooks/{name}": f"#!/bin/sh\n{script}\n"})
        (self.path / ".git/hooks" / name).chmod(0o755)

    def list_worktrees(self):
        lines = self.git("worktree", "list", "--porcelain").splitlines()
        paths = [line.removeprefix("worktree ") for line in lines if line.startswith("worktree ")]
        return paths[1:]

    def list_refs(self):
        return self.git("for-each-ref", "--format=%(refname:short)").split()

    def list_leftover_files(self):
        return [*self.path.glob(".git/**/*.lock"), *self.path.glob(".git/corral*")]

    def assert_pristine(self, home):
        leftovers = (
            self.list_worktrees(),
            self.list_refs(),
            self.list_leftover_files(),
            os.listdir(home.path / "worktrees"),
        )
        assert leftovers == ([], ["main"], [], [])
        assert not list(self.path.glob(".git/worktrees/*"))
        assert not list(home.path.glob("archives/*"))

    def prune_everything(self):
        self.git("worktree", "prune")
        self.git("reflog", "expire", "--expire=now", "--all")
        self.git("gc", "-q", "--prune=now")


class Gate:
    """`str(gate)` is a shell command that waits until the test opens it."""

    def __init__(self, path):
        self._reached, self._opened = Path(f"{path}.reached"), Path(f"{path}.open")

    def __str__(self):
        wait = f"while [ ! -e '{self._opened}' ]; do sleep 0.01; done"
        return f"echo $$ >>'{self._reached}'; {wait}"

    def list_pids(self):
        return list(map(int, self._reached.read_text().split())) if self._reached.exists() else []

    def wait_until_reached(self):
        return wait_until(self.list_pids, "the gate to be reached")[-1]

    def open(self):
        self._opened.touch()


def wrap_git(directory, script):
    """Return variables that make corral run `script` as git. In it, `real` runs the real git."""
    write_files(directory, {"git": f'#!/bin/sh\nreal() {{ {REAL_GIT} "$@"; }}\n{script}\n'})
    (directory / "git").chmod(0o755)
    return {"PATH": f"{directory}:{os.environ['PATH']}"}
