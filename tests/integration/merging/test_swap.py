"""The job that moves the target, and its recovery."""

import shutil

import pytest

from tests.integration.workspaces.repository import (
    commit_files,
    get_checkout_state,
    run_git,
    wrap_git,
    write_files,
)

UPDATE_FILES = '*"read-tree -m -u --no-recurse-submodules "[0-9a-f]*'


@pytest.fixture
def stack(jobs):
    """Two changesets: one edits a file and deletes one, and one adds files."""
    jobs.repo.git("switch", "-qd")
    jobs.repo.git("rm", "-q", "src/c.txt")
    first = jobs.repo.first, commit_files(jobs.repo.path, {"a.txt": "new\n"})
    return jobs.stack(first, jobs.make_changeset({"new/file": "new\n", "other": "new\n"}))


def intercept_git(jobs, tmp_path, pattern, script):
    """Run `script` in place of each git command whose arguments match `pattern`."""
    case = f'case "$*" in {pattern}) {script};; *) real "$@";; esac'
    jobs.environ = wrap_git(tmp_path / "bin", case)


def get_tip(jobs):
    return jobs.repo.git("rev-parse", "main")


def test_checkout_advances_and_keeps_unrelated_changes(jobs, stack, tmp_path):
    repo = jobs.repo
    write_files(repo.path, {"b.txt": "staged\n"})
    repo.git("add", "b.txt")
    write_files(repo.path, {"b.txt": "unstaged\n", "new/mine": "", ".env": "", "a.txt": "a\n"})
    status = repo.git("status", "--short", "--ignored", "-uall")
    repo.install_hook("post-merge", f"git rev-parse ORIG_HEAD HEAD >{tmp_path}/hook; exit 3")
    assert jobs.swap(stack).is_swapped
    assert repo.git("status", "--short", "--ignored", "-uall") == status
    assert (repo.path / "a.txt").read_text() == "new\n"
    assert (tmp_path / "hook").read_text().split() == [stack.tip, stack.commits[-1]]
    assert jobs.status.notes == ("The post-merge hook exited with status 3.",)
    assert repo.list_leftover_files() == []


@pytest.mark.parametrize(
    ("command", "path", "index"),
    [
        ("", "a.txt", 0),
        ("add a.txt", "a.txt", 0),
        ("", "src/c.txt", 0),
        ("", "other", 1),
        ("add other", "other", 1),
        ("config core.excludesFile other", "other", 1),  # the file ignores itself
        ("", "new", 1),
        ("", "other/deep/file", 1),
        ("update-index --skip-worktree a.txt", "a.txt", 0),
        ("update-index --assume-unchanged a.txt", "a.txt", 0),
    ],
)
def test_uncommitted_file_blocks_only_its_changeset(jobs, stack, command, path, index):
    write_files(jobs.repo.path, {path: "other\n"})
    if command:
        jobs.repo.git(*command.split())
    state = get_checkout_state(jobs.repo.path)
    result = jobs.swap(stack)
    assert (result.is_swapped, result.blocked_indexes) == (False, (index,))
    assert f"changes to {path}. " in result.blocked_messages[0]
    assert get_checkout_state(jobs.repo.path) == state


def test_file_and_directory_may_replace_each_other(jobs):
    repo = jobs.repo
    repo.git("switch", "-qd")
    repo.git("rm", "-qr", "src", "a.txt")
    head = commit_files(repo.path, {"src": "file", "a.txt/file": "file"})
    repo.git("switch", "-q", "main")
    assert jobs.swap(jobs.stack((repo.first, head))).is_swapped
    assert (get_tip(jobs), repo.git("status", "--short")) == (head, "")


@pytest.mark.parametrize("command", ["commit -q --allow-empty -m mine", "reset -q --hard HEAD~"])
@pytest.mark.parametrize("is_during_job", [False, True])
def test_target_that_has_moved_is_not_overwritten(jobs, tmp_path, command, is_during_job):
    changeset = jobs.make_changeset({"x": "x"})
    commit_files(jobs.repo.path, {"y": "y"})
    stack = jobs.stack(changeset)
    if is_during_job:
        script = f'real -C {jobs.repo.path} {command}; real "$@"'
        intercept_git(jobs, tmp_path, '*"update-ref -m"*', script)
    else:
        jobs.repo.git(*command.split())
    assert (jobs.swap(stack).is_swapped, jobs.status.error_code) == (False, None)
    assert get_tip(jobs) not in (stack.tip, *stack.commits)
    assert not (jobs.repo.path / "x").exists()


def test_branch_that_is_switched_to_during_the_job_does_not_move(jobs, stack, tmp_path):
    script = f'real -C {jobs.repo.path} switch -qc other; real "$@"'
    intercept_git(jobs, tmp_path, '*"update-ref -m"*', script)
    jobs.swap(stack)
    assert jobs.repo.git("rev-parse", "other") == stack.tip
    assert jobs.repo.git("status", "--short") == ""


@pytest.mark.parametrize("location", ["nowhere", "linked"])
def test_target_outside_the_project_leaves_the_project_alone(jobs, stack, tmp_path, location):
    jobs.repo.git("switch", "-qc", "other")
    if location == "linked":
        jobs.repo.git("worktree", "add", tmp_path / "linked", "main")
    state = get_checkout_state(jobs.repo.path)
    assert jobs.swap(stack).is_swapped
    assert (get_tip(jobs), get_checkout_state(jobs.repo.path)) == (stack.commits[-1], state)
    if location == "linked":
        assert run_git(tmp_path / "linked", "status", "--short") == ""


def test_deleted_checkout_is_named(jobs, stack, tmp_path):
    jobs.repo.git("switch", "-qd")
    jobs.repo.git("worktree", "add", tmp_path / "linked", "main")
    shutil.rmtree(tmp_path / "linked")
    assert not jobs.swap(stack).is_swapped
    assert "git worktree prune" in jobs.status.error_message


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [("merge --no-ff --no-commit {}", "`git merge`"), ("rebase -x false --root", "being rebased")],
)
def test_command_in_progress_is_refused(jobs, stack, command, expected_text):
    _, head = jobs.make_changeset({"x": "x"})
    run_git(jobs.repo.path, *command.format(head).split(), check=False)
    state = get_checkout_state(jobs.repo.path)
    assert not jobs.swap(stack).is_swapped
    assert expected_text in jobs.status.error_message
    assert (get_tip(jobs), get_checkout_state(jobs.repo.path)) == (stack.tip, state)


def test_hook_that_rejects_the_update_changes_nothing(jobs, stack):
    jobs.repo.install_hook("reference-transaction", "echo protected >&2; exit 1")
    state = get_checkout_state(jobs.repo.path)
    assert not jobs.swap(stack).is_swapped
    assert "protected" in jobs.status.error_message
    assert get_checkout_state(jobs.repo.path) == state


@pytest.mark.parametrize("flag", ["is_sandboxed", "is_untrusted"])
def test_merged_hook_or_filter_of_restricted_work_does_not_run(jobs, tmp_path, flag):
    files = {"script": f"touch {tmp_path}/ran; cat", ".gitattributes": "z filter=own", "z": ""}
    stack = jobs.stack(jobs.make_changeset(files))
    jobs.repo.install_hook("post-merge", "sh script")
    jobs.repo.git("config", "filter.own.smudge", "sh script")
    assert jobs.swap(stack, **{flag: True}).is_swapped
    assert not (tmp_path / "ran").exists()
    registry = jobs.repo.path / ".git/info/corral-untrusted"
    assert (registry / stack.commits[0]).exists() == (flag == "is_untrusted")


def test_failed_checkout_is_reverted(jobs):
    stack = jobs.stack(jobs.make_changeset({"a.txt": "new", "a2": "new", "b.txt": "new"}))
    write_files(jobs.repo.path, {".git/info/attributes": "b.txt filter=own"})
    for name, value in (("smudge", "grep -v new"), ("clean", "cat"), ("required", "true")):
        jobs.repo.git("config", f"filter.own.{name}", value)
    state = get_checkout_state(jobs.repo.path)
    assert not jobs.swap(stack).is_swapped
    assert "b.txt" in jobs.status.error_message
    assert get_checkout_state(jobs.repo.path) == state


@pytest.mark.parametrize("signal_name", ["TERM", "KILL"])
@pytest.mark.parametrize(
    "action", [":", 'real "$@"', "(cd {}; rm a.txt src/c.txt; echo new >other)"]
)
def test_recovery_reverts_a_killed_update(jobs, stack, tmp_path, action, signal_name):
    write_files(jobs.repo.path, {"b.txt": "mine\n"})
    state = get_checkout_state(jobs.repo.path)
    script = f"{action.format(jobs.repo.path)}; kill -{signal_name} 0"
    intercept_git(jobs, tmp_path, UPDATE_FILES, script)
    jobs.swap(stack)
    assert not jobs.status.is_complete
    jobs.environ = {}
    assert not jobs.swap(stack, is_recovery=True).is_swapped
    assert (get_checkout_state(jobs.repo.path), jobs.repo.list_leftover_files()) == (state, [])
    assert jobs.swap(stack).is_swapped


def test_recovery_keeps_a_later_edit(jobs, stack, tmp_path):
    intercept_git(jobs, tmp_path, UPDATE_FILES, 'real "$@"; kill -KILL 0')
    jobs.swap(stack)
    jobs.environ = {}
    write_files(jobs.repo.path, {"a.txt": "mine\n"})
    assert not jobs.swap(stack, is_recovery=True).is_swapped
    assert (jobs.repo.path / "a.txt").read_text() == "mine\n"
    assert "a.txt" in jobs.status.notes[0]


def test_recovery_finds_the_merge_under_later_commits(jobs, stack):
    jobs.repo.install_hook("reference-transaction", '[ "$1" != committed ] || kill -KILL 0')
    assert not jobs.swap(stack).is_swapped
    jobs.repo.install_hook("reference-transaction", "")
    tip = commit_files(jobs.repo.path, {"later": ""})
    assert jobs.swap(stack, is_recovery=True).is_swapped
    assert (get_tip(jobs), jobs.repo.git("status", "--short")) == (tip, "")
    assert jobs.repo.list_leftover_files() == []


def test_recovery_of_a_job_that_never_began_changes_nothing(jobs, stack):
    write_files(jobs.repo.path, {"other": "new\n", ".git/refs/heads/main.lock": stack.tip})
    state = get_checkout_state(jobs.repo.path)
    assert not jobs.swap(stack, is_recovery=True).is_swapped
    assert get_checkout_state(jobs.repo.path) == state
    assert (jobs.repo.path / ".git/refs/heads/main.lock").exists()


def test_recovery_waits_for_a_git_that_outlives_its_job(jobs, stack, tmp_path):
    script = 'exec >/dev/null 2>&1; kill -KILL $PPID; sleep 1; real "$@"'
    intercept_git(jobs, tmp_path, UPDATE_FILES, f"{script}; touch {tmp_path}/exited")
    state = get_checkout_state(jobs.repo.path)
    jobs.swap(stack)
    jobs.environ = {}
    assert not jobs.swap(stack, is_recovery=True).is_swapped
    assert (tmp_path / "exited").exists()
    assert get_checkout_state(jobs.repo.path) == state


def test_checkout_with_a_separate_git_directory_advances(jobs, stack, tmp_path):
    jobs.repo.git("init", "--separate-git-dir", tmp_path / "separate")
    jobs.location["git_dir"] = str(tmp_path / "separate")
    assert jobs.swap(stack).is_swapped
    assert (get_tip(jobs), jobs.repo.git("status", "--short")) == (stack.commits[-1], "")


def test_target_that_is_a_symbolic_ref_advances_its_checkout(jobs, stack):
    jobs.repo.git("symbolic-ref", "refs/heads/alias", "refs/heads/main")
    assert jobs.swap(stack, target="alias").is_swapped
    assert (get_tip(jobs), jobs.repo.git("status", "--short")) == (stack.commits[-1], "")
