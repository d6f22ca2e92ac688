"""The worktree in which the merge queue runs checks."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.integration.workspaces.repository import read_tree, run_git, write_files


@pytest.mark.parametrize(
    "script",
    [
        "echo dirty >a.txt; rm b.txt; mkdir build; touch build/cache new; echo dirty >.env",
        "git switch -qc side && touch new && git add new && git commit -qm new",
        "git update-index --skip-worktree a.txt; echo dirty >a.txt",
        "git init -q nested",
        'touch "$(git rev-parse --git-dir)/index.lock"',
        "rm .git",
        'rm -r "$(git rev-parse --git-dir)"',
        'rm -r "$PWD"',
    ],
)
def test_nothing_is_left_from_the_previous_check(jobs, script):
    first, second = (jobs.make_changeset({name: name})[1] for name in ("x", "y"))
    jobs.repo.configure(copy=[".env"], setup="make", teardown="make clean")
    write_files(jobs.repo.path, {".env": "secret"})
    expected_tree = read_tree(jobs.prepare(second).root)
    assert expected_tree[".env"][1] == b"secret"
    subprocess.run(["sh", "-ec", script], cwd=jobs.prepare(first).root, check=True)
    refs = jobs.repo.git("for-each-ref")
    result = jobs.prepare(second)
    assert (result.setup, result.teardown) == ("make", "make clean")
    assert read_tree(result.root) == expected_tree
    assert run_git(result.root, "rev-parse", "HEAD") == second
    assert jobs.repo.git("for-each-ref") == refs


def test_unchanged_files_are_not_written_again(jobs):
    first, second = (jobs.make_changeset({name: name})[1] for name in ("x", "y"))
    with Path(jobs.prepare(first).root, "a.txt").open() as file:
        assert os.path.samefile(file.fileno(), f"{jobs.prepare(second).root}/a.txt")


def test_submodule_directory_is_emptied(jobs):
    jobs.repo.git("update-index", "--add", "--cacheinfo", f"160000,{jobs.repo.first},module")
    jobs.repo.git("commit", "-qm", "Add a submodule")
    commit = jobs.repo.git("rev-parse", "HEAD")
    write_files(jobs.prepare(commit).root, {"module/leftover": ""})
    assert os.listdir(f"{jobs.prepare(commit).root}/module") == []


@pytest.mark.parametrize("flag", [None, "is_sandboxed", "is_untrusted"])
def test_hooks_filters_and_settings_follow_trust(jobs, tmp_path, flag):
    _, commit = jobs.make_changeset({".gitattributes": "a.txt filter=own"})
    jobs.repo.configure(copy=[".env"], setup="make")
    write_files(jobs.repo.path, {".env": "secret"})
    jobs.repo.install_hook("post-checkout", f"touch {tmp_path}/hook")
    jobs.repo.git("config", "filter.own.smudge", f"touch {tmp_path}/filter; cat")
    result = jobs.prepare(commit, **{flag: True} if flag else {})
    assert (tmp_path / "hook").exists() == (tmp_path / "filter").exists() == (flag is None)
    assert Path(result.root, ".env").exists() == bool(result.setup) == (flag != "is_untrusted")


def test_pull_request_in_the_target_keeps_later_checks_untrusted(jobs):
    jobs.repo.configure(setup="make")
    pull_request, other = (jobs.make_changeset({name: name}) for name in ("x", "y"))
    jobs.repo.git("branch", "staging")
    stack = jobs.stack(pull_request, squash_message="Rewritten", target="staging")
    jobs.swap(stack, target="staging", is_untrusted=True)
    (commit,) = jobs.stack(other, target="staging").commits
    assert jobs.prepare(commit).setup == ""
    jobs.repo.git("merge", "staging")
    assert jobs.prepare(commit).setup == "make"


def test_clean_up_leaves_only_one_tree_in_the_trash(jobs):
    for has_checked in (False, True, True):
        if has_checked:
            jobs.prepare(jobs.repo.first, is_sandboxed=True)
            write_files(jobs.paths.sandboxes, {"q/tmp/file": ""})
        jobs.clean_up()
        assert (jobs.status.is_complete, jobs.status.error_code) == (True, None)
    assert os.listdir(jobs.paths.trash) == ["merge-q"]
    directories = jobs.paths.worktrees, jobs.paths.repositories, jobs.paths.sandboxes
    assert list(map(os.listdir, directories)) == [[], [], []]
    assert jobs.repo.list_worktrees() == jobs.repo.list_leftover_files() == []
