"""The tree that a worktree's files give, and the check that corral.toml gives, with no daemon."""

import random

import pytest

from corral.actors.workspace.jobs import filesystem, project
from corral.actors.workspace.jobs.interface import JobError
from corral.actors.workspace.jobs.staging import ScratchWorktree, stage_changes
from tests.integration.workspaces.repository import Repository, get_checkout_state, run_git

NAMES = ("a.txt", "src", "src/c.txt", "src/c.txt/d", "build/e", "-f", "g h/*", ":(top)i")
GIT_COMMANDS = ("add -A", "add -N .", "add -f .", "rm -rq --cached .", "commit -qm Own")


def change_randomly(root, rng):
    path = root / rng.choice(NAMES)
    for parent in reversed(path.relative_to(root).parents[:-1]):
        if not (root / parent).is_dir(follow_symlinks=False):
            filesystem.delete_path(root / parent)
            (root / parent).mkdir()
    filesystem.delete_path(path)
    match rng.choice(("write", "write", "link", "delete")):
        case "write":
            path.write_bytes(rng.randbytes(8))
            path.chmod(rng.choice((0o644, 0o755)))
        case "link":
            path.symlink_to(rng.choice(NAMES))
    if rng.random() < 0.3:
        run_git(root, *rng.choice(GIT_COMMANDS).split(), check=False)


@pytest.mark.parametrize("seed", range(12))
def test_tree_is_that_of_git_add_and_the_worktree_is_unchanged(tmp_path, seed):
    repo, root, rng = Repository(tmp_path / "repository"), tmp_path / "work", random.Random(seed)
    repo.git("config", "core.splitIndex", str(seed % 2))
    repo.git("worktree", "add", "-q", root)
    for _ in range(12):
        change_randomly(root, rng)
    state = get_checkout_state(root)
    worktree = ScratchWorktree(str(root), f"{repo.path}/.git", f"{tmp_path}/missing", False)
    with worktree.open_git() as git:
        tree = stage_changes(git, set())
    assert get_checkout_state(root) == state
    run_git(root, "add", "-A")
    assert tree == run_git(root, "write-tree")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("[worktree]\nsetup = 'make'\n", None),
        ("\ufeff[merge]\r\n\r\nverify = 'make test'\r\n", "make test"),
        ("merge.verify = ['false', 'true']", "set -e\n(\nfalse\n)\n(\ntrue\n)"),
    ],
)
def test_merge_check_is_read(tmp_path, content, expected):
    (path := tmp_path / "corral.toml").write_text(content)
    assert project.read_merge_check(str(path)) == expected


@pytest.mark.parametrize(
    ("content", "cause"), [("merge.verfy = 'x'", "'verfy'"), ("merge.verify = 1", "merge.verify")]
)
def test_invalid_merge_table_names_the_cause(tmp_path, content, cause):
    (path := tmp_path / "corral.toml").write_text(content)
    with pytest.raises(JobError, match=cause):
        project.read_merge_check(str(path))


@pytest.mark.parametrize("value", ["'0s'", "'soon'", "['1s', '2s']", "true"])
def test_invalid_merge_timeout_is_refused(tmp_path, value):
    (path := tmp_path / "corral.toml").write_text(f"merge.timeout = {value}")
    with pytest.raises(JobError, match=r"duration|merge\.timeout"):
        project.read_merge_timeout(str(path))
