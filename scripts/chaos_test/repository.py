"""The user's repository, and the audit of what corral leaves in it and in its worktrees."""

import json
import os
import shlex
import subprocess
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from corral.actors.workspace.jobs.interface import RECOVERED_SUFFIX
from corral.protocol.api.results import Workspace
from corral.protocol.storage.home import Home
from scripts.chaos_test.records import AgentAction

Snapshot = dict[str, bytes]

BRANCH = "main"
_GIT_FILES = ("HEAD", "index", "config", "logs/HEAD")


def get_checkout(root: Path) -> Path:
    return root / "work/checkout"


def create_checkout(checkout: Path, setup_command: list[str]) -> None:
    """Create a repository with a stash and with staged, unstaged and untracked changes."""
    checkout.mkdir()
    setup = json.dumps(f"exec {shlex.join(setup_command)}")
    (checkout / "corral.toml").write_text(
        f'[worktree]\ncopy = ["local.ignored"]\nsetup = {setup}\n'
    )
    (checkout / ".gitignore").write_text("*.ignored\n")
    for name in ("modified", "constant", "local.ignored"):
        (checkout / name).write_text(f"{name}\n")
    run_git(checkout, "init", f"--initial-branch={BRANCH}")
    run_git(checkout, "config", "user.name", "chaos")
    run_git(checkout, "config", "user.email", "chaos@example.invalid")
    run_git(checkout, "add", ".")
    run_git(checkout, "commit", "--message=Add files")
    for command in ("stash", "add"):
        (checkout / "modified").write_text(f"{command}\n")
        run_git(checkout, command, "--", "modified")
    for name in ("modified", "untracked"):
        (checkout / name).write_text("unstaged\n")


def run_git(directory: Path, *arguments: str, check: bool = True) -> str:
    """Return stdout and stderr together."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return subprocess.run(
        ["git", "-C", directory, *arguments],
        env=env | {"GIT_CONFIG_GLOBAL": os.devnull},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=check,
    ).stdout


def take_snapshot(checkout: Path, is_merge_target: bool = False) -> Snapshot:
    if is_merge_target:  # its committed files and its branch advance
        stash = run_git(checkout, "for-each-ref", "refs/stash")
        return {"uncommitted work": (describe_changes(checkout) + stash).encode()}
    paths = [path for path in checkout.iterdir() if path.name != ".git"]
    paths += [checkout / ".git" / name for name in _GIT_FILES]
    snapshot = {
        str(path.relative_to(checkout)): path.read_bytes() if path.is_file() else b""
        for path in paths
    }
    refs = run_git(checkout, "for-each-ref", f"refs/heads/{BRANCH}", "refs/stash")
    return snapshot | {"refs": refs.encode()}


def describe_changes(directory: Path) -> str:
    """Return what is uncommitted in a checkout, without refreshing its index."""
    commands = (("status", "--porcelain", "--ignored"), ("diff",), ("diff", "--cached"))
    return "".join(
        run_git(directory, "--no-optional-locks", *command, check=False) for command in commands
    )


def check_checkout(
    checkout: Path, expected: Snapshot, is_merge_target: bool = False
) -> Iterator[str]:
    actual = take_snapshot(checkout, is_merge_target)
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            yield f"checkout: {name} has changed"


def check_integrity(checkout: Path) -> Iterator[str]:
    """Prune first, so that an object that only an archive needs is lost unless it is pinned."""
    for arguments in (("gc", "--quiet", "--prune=now"), ("fsck", "--full", "--no-dangling")):
        if output := run_git(checkout, *arguments, check=False):
            yield f"integrity: git {arguments[0]}: {output:.400}"


def check_inventory(checkout: Path, home: Home, workspaces: Collection[Workspace]) -> Iterator[str]:
    """Compare corral's list of worktrees with git's, and with the directories and refs."""
    worktrees = [workspace for workspace in workspaces if workspace.kind == "worktree"]
    for workspace in worktrees:
        if workspace.status not in ("active", "archived", "removed"):
            yield f"stuck: the workspace {workspace.id} is {workspace.status}"
    active_ids = {workspace.id for workspace in worktrees if workspace.status == "active"}
    archived_ids = {workspace.id for workspace in worktrees if workspace.status == "archived"}
    branches = {
        workspace.branch or ""
        for workspace in worktrees
        if workspace.id in active_ids | archived_ids
    }

    def list_names(directory: Path) -> set[str]:
        return {path.name for path in directory.glob("*") if path.suffix != RECOVERED_SUFFIX}

    def list_refs(prefix: str) -> set[str]:
        return set(run_git(checkout, "for-each-ref", "--format=%(refname:strip=2)", prefix).split())

    for kind, expected, actual in (
        ("worktree directory", active_ids, list_names(home.worktrees)),
        ("git worktree", active_ids, list_names(checkout / ".git/worktrees")),
        ("archive", archived_ids, list_names(home.archives)),
        ("branch", branches | {BRANCH}, list_refs("refs/heads")),
    ):
        yield from (f"inventory: unknown {kind} {name}" for name in sorted(actual - expected))
        yield from (f"inventory: missing {kind} {name}" for name in sorted(expected - actual))
    for name in sorted(list_refs("refs/corral")):
        if not any(workspace_id in name for workspace_id in active_ids | archived_ids):
            yield f"inventory: unknown ref refs/corral/{name}"


def check_files(writes: Iterable[AgentAction]) -> Iterator[str]:
    """Check that each `path` has the line `name`. Every worktree must be restored first."""
    for write in writes:
        path = Path(write.path)
        if path.suffix == ".staged":
            content = run_git(path.parent, "show", f":{path.name}", check=False)
        else:
            content = path.read_text() if path.exists() else ""
        if write.name not in content.splitlines():
            yield f"lost_file: {path} lacks the line {write.name}"
