"""The job that rebases changesets onto each other."""

import random
import subprocess

import pytest

from tests.integration.workspaces.repository import (
    commit_files,
    get_checkout_state,
    run_git,
    wrap_git,
    write_files,
)


def list_subjects(jobs, commit):
    revisions = f"main..{commit}"
    return jobs.repo.git("log", "--reverse", "--format=%s", revisions).splitlines()


def test_stack_changes_no_ref_and_no_file(jobs):
    changesets = [jobs.make_changeset({name: name}) for name in ("x", "y")]
    tip = commit_files(jobs.repo.path, {"b.txt": "upstream\n"})
    write_files(jobs.repo.path, {"a.txt": "uncommitted\n"})
    state = get_checkout_state(jobs.repo.path), jobs.repo.git("for-each-ref")
    stack = jobs.stack(*changesets)
    assert (stack.tip, stack.failure_codes) == (tip, ("", ""))
    assert jobs.repo.git("rev-list", f"main..{stack.commits[1]}").split() == [*stack.commits[::-1]]
    assert jobs.repo.git("diff", "--name-only", "main", stack.commits[1]).split() == ["x", "y"]
    assert (get_checkout_state(jobs.repo.path), jobs.repo.git("for-each-ref")) == state


def test_commits_on_the_tip_keep_their_ids(jobs):
    jobs.environ = {"GIT_COMMITTER_NAME": "Other"}
    changeset = jobs.make_changeset({"x": "1"}, {"x": "2"})
    assert jobs.stack(changeset).commits == (changeset[1],)


def test_rebase_keeps_author_date_and_message(jobs):
    repo = jobs.repo
    repo.git("switch", "-qd")
    commit_files(repo.path, {"x": "x"})
    message = "--Subject %H é\n\n# not a comment\n\nCorral-Key: k"
    author = ("--author=Zoë <z@example.org>", "--date=@1000 +0530")
    repo.git("commit", "-q", "--amend", "--cleanup=verbatim", "-m", message, *author)
    head = repo.git("rev-parse", "HEAD")
    repo.git("switch", "-q", "main")
    commit_files(repo.path, {"y": "y"})
    (commit,) = jobs.stack((repo.first, head)).commits
    show = ("show", "-s", "--date=raw", "--format=%an %ae %ad %cn %B.")
    assert commit != head
    assert repo.git(*show, commit) == repo.git(*show, head)


def test_conflict_names_files_and_drops_out(jobs):
    first = jobs.make_changeset({"a.txt": "1\n", "new\nline": "1"})
    second = jobs.make_changeset({"z": "z"}, {"a.txt": "2\n", "new\nline": "2"})
    stack = jobs.stack(first, second, jobs.make_changeset({"y": "y"}))
    assert stack.failure_codes == ("", "merge_conflict", "")
    assert "main in a.txt, 'new\\nline'." in stack.failure_messages[1]
    assert stack.commits[1] == ""
    assert jobs.repo.git("diff", "--name-only", stack.commits[0], stack.commits[2]) == "y"


def test_changeset_that_changes_nothing_is_empty(jobs):
    applied = jobs.make_changeset({"x": "x", "y": "y"})
    reverted = jobs.make_changeset({"a.txt": "changed\n"}, {"a.txt": "a\n"})
    commit_files(jobs.repo.path, {"x": "x", "y": "y", "z": "z"})
    stack = jobs.stack(applied, reverted, (jobs.repo.first, jobs.repo.first))
    assert stack.commits == stack.failure_codes == ("", "", "")


def test_commits_before_the_base_are_left_out(jobs):
    _, feature = jobs.make_changeset({"feature": "f"})
    (commit,) = jobs.stack(jobs.make_changeset({"x": "x"}, base=feature)).commits
    assert jobs.repo.git("diff", "--name-only", "main", commit) == "x"


@pytest.mark.parametrize("has_landed", [False, True])
def test_commits_shared_with_an_earlier_changeset_apply_once(jobs, has_landed):
    base, shared = jobs.make_changeset({"a.txt": "1\n"}, {"a.txt": "2\n"})
    _, head = jobs.make_changeset({"a.txt": "3\n"}, base=shared)
    commit_files(jobs.repo.path, {"y": "y"})
    if has_landed:
        jobs.swap(jobs.stack((base, shared)))
    commit = jobs.stack(*[(base, shared)] * (not has_landed), (base, head)).commits[-1]
    assert jobs.repo.git("show", f"{commit}:a.txt") == "3"
    assert jobs.repo.git("rev-list", "--count", commit) == "5"


def test_patches_that_differ_only_in_white_space_conflict(jobs):
    changeset = jobs.make_changeset({"a.txt": "  x\n"})
    commit_files(jobs.repo.path, {"a.txt": "    x\n"})
    jobs.repo.git("commit", "-q", "--amend", "-m", "Indent")
    assert jobs.stack(changeset).failure_codes == ("merge_conflict",)


def test_conflict_that_a_later_commit_undoes_is_no_conflict(jobs):
    changeset = jobs.make_changeset({"a.txt": "draft\n"}, {"a.txt": "a\n", "x": "x"})
    commit_files(jobs.repo.path, {"a.txt": "upstream\n"})
    (commit,) = jobs.stack(changeset).commits
    assert jobs.repo.git("diff", "--name-only", "main", commit) == "x"
    assert jobs.repo.git("show", "-s", "--format=%B", commit) == "Change a.txt\n\nChange a.txt, x"


@pytest.mark.parametrize("has_own_changes", [False, True])
def test_merge_commit_is_linearized_and_loses_nothing(jobs, has_own_changes):
    repo = jobs.repo
    base, head = jobs.make_changeset({"x": "x"}, {"y": "y"})
    commit_files(repo.path, {"b.txt": "1\n"})
    repo.git("switch", "-qd", head)
    repo.git("merge", "--no-commit", "main")
    head = commit_files(repo.path, {"x": "fixed" if has_own_changes else "x"})
    repo.git("switch", "-q", "main")
    commit_files(repo.path, {"b.txt": "2\n"})
    (commit,) = jobs.stack((base, head)).commits
    assert repo.git("diff", "--name-only", head, commit) == "b.txt"
    assert repo.git("show", f"{commit}:b.txt") == "2"
    assert len(list_subjects(jobs, commit)) == (1 if has_own_changes else 2)


def test_squash_makes_one_commit_through_the_message_hook(jobs):
    changeset = jobs.make_changeset({"x": "x"}, {"y": "y"})
    jobs.repo.install_hook("commit-msg", 'grep -q good "$1" && sed -i s/good/edited/ "$1"')
    (commit,) = jobs.stack(changeset, squash_message="A good one").commits
    assert list_subjects(jobs, commit) == ["A edited one"]
    assert jobs.repo.git("diff", changeset[1], commit) == ""
    assert "commit-msg hook" in jobs.stack(changeset, squash_message="Bad").failure_messages[0]
    assert jobs.stack(changeset, squash_message="Bad", is_sandboxed=True).commits[0]


def test_unsigned_commits_are_signed(jobs, tmp_path):
    changeset, key = jobs.make_changeset({"x": "x"}), tmp_path / "key"
    signer = "#!/bin/sh\ncat >/dev/null; printf '\\n[GNUPG:] SIG_CREATED \\n' >&2; cat " + str(key)
    write_files(tmp_path, {"signer": signer})
    (tmp_path / "signer").chmod(0o755)
    jobs.repo.git("config", "gpg.program", tmp_path / "signer")
    jobs.repo.git("config", "commit.gpgSign", "yes")
    assert "sign" in jobs.stack(changeset).failure_messages[0]
    key.write_text("signature\n")
    assert "gpgsig signature" in jobs.repo.git("cat-file", "-p", jobs.stack(changeset).commits[0])


@pytest.mark.parametrize("flag", [None, "is_sandboxed", "is_untrusted"])
def test_merge_driver_runs_only_for_trusted_work(jobs, tmp_path, flag):
    repo = jobs.repo
    base = commit_files(repo.path, {"f": "1\n2\n3\n", ".gitattributes": "f merge=own\n"})
    changeset = jobs.make_changeset({"f": "x\n2\n3\n"}, base=base)
    commit_files(repo.path, {"f": "1\n2\ny\n"})
    repo.git("config", "merge.own.driver", "echo driver >%A")
    (commit,) = jobs.stack(changeset, **{flag: True} if flag else {}).commits
    assert repo.git("show", f"{commit}:f") == ("x\n2\ny" if flag else "driver")


def test_missing_target_and_old_git_are_named(jobs, tmp_path):
    changeset = jobs.make_changeset({"x": "x"})
    jobs.stack(changeset, target="absent")
    assert "no branch 'absent'" in jobs.status.error_message
    jobs.environ = wrap_git(
        tmp_path / "bin", 'case "$*" in *merge-tree*) exit 129; esac; real "$@"'
    )
    assert "git 2.38" in jobs.stack(changeset).failure_messages[0]


@pytest.mark.parametrize("seed", range(3))
def test_stack_agrees_with_git_rebase(jobs, seed):
    rng, repo = random.Random(seed), jobs.repo
    lines = [f"{index}\n" for index in range(24)]
    base = commit_files(repo.path, {"f": "".join(lines)})
    changesets = []
    for number in range(6):
        edited_lines, file_sets = list(lines), []
        for step in range(rng.randint(1, 3)):
            edited_lines[rng.randrange(len(lines))] = f"{number}.{step}\n"
            file_sets.append({"f": "".join(edited_lines)})
        changesets.append(jobs.make_changeset(*file_sets, base=base))
    top = base
    for (_, head), commit in zip(changesets, jobs.stack(*changesets).commits, strict=True):
        rebase = ["git", "-C", repo.path, "rebase", "--onto", top, base, head]
        has_conflict = subprocess.run(rebase, capture_output=True, check=False).returncode != 0
        assert has_conflict == (commit == "")
        if has_conflict:
            run_git(repo.path, "rebase", "--abort")
        else:
            top, log = repo.git("rev-parse", "HEAD"), ("log", "--format=%T %an %ad %B")
            assert repo.git(*log, commit) == repo.git(*log, top)
