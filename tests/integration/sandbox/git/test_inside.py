"""git inside a sandbox, and what of it reaches the real repository."""

import shutil
from pathlib import Path

import pytest

from tests.integration.sandbox.git.scripts import COMMIT, USER_CONFIG, list_subjects, run_script
from tests.integration.workspaces.repository import (
    Gate,
    commit_files,
    run_git,
    write_files,
)


@pytest.fixture(params=["worktree", "checkout"])
def location(request, repo, client):
    """The options that run a command on the branch `work`, and its directory."""
    if request.param == "checkout":
        repo.git("switch", "-qc", "work")
        return {}, repo.path
    creation = client.workspace_create(branch="work").check()
    return {"workspace": "work"}, Path(creation.cwd)


def test_a_commit_reaches_its_branch_before_the_result(repo, home, switch_user):
    switch_user()

    def run_command(*arguments):
        return home.cli("exec", "--json", *arguments).json

    script = f"{COMMIT.format('one')} && echo two >two.txt && git add two.txt"
    operation = run_command("--sandbox", "--branch", "work", "--", "sh", "-ec", script)

    def git(*arguments):
        return run_command("--workspace", "work", "--", "git", *arguments)["text"].strip()

    assert git("log", "-1", "--format=%H %an %s") == f"{operation['end_commit']} Tester one"
    assert git("status", "--porcelain") == "A  two.txt"
    assert git("fsck", "--no-dangling", "--no-progress") == ""
    assert operation["notes"] == []


def test_rebase_and_stash_work_and_the_stash_is_private(repo, client, location):
    options, directory = location
    write_files(directory, {"b.txt": "the user's\n"})
    run_git(directory, "stash", "-q")
    user_stash = repo.git("rev-parse", "refs/stash")
    first = f"{COMMIT.format('one')}; echo stashed >a.txt; git stash -q; git stash list | wc -l"
    assert run_script(client, first, **options).check().text == "1\n"
    upstream = repo.git("commit-tree", "-p", "main", "-m", "upstream", "main^{tree}")
    repo.git("update-ref", "refs/heads/main", upstream)

    operation = run_script(client, "git rebase -q main; git stash pop -q", **options).check()

    assert list_subjects(repo, "work") == ["one", "upstream"]
    assert operation.end_commit == repo.git("rev-parse", "work")
    assert run_git(directory, "status", "--porcelain") == "M a.txt"
    assert repo.git("rev-parse", "refs/stash") == user_stash
    assert repo.list_leftover_files() == []


@pytest.mark.parametrize("sandbox", [True, False])
def test_other_refs_hooks_configuration_and_objects_are_unchanged(repo, client, location, sandbox):
    options, directory = location
    repo.git("branch", "other")
    link = directory / ".git"
    script = f"""
        {COMMIT.format("one")}; common=$(git rev-parse --git-common-dir); set +e
        git update-ref refs/heads/main HEAD; git branch -D other; git tag marker
        git config corral.marker yes; touch $common/hooks/marker $common/objects/marker
        test -f .git && echo >>.git; true
    """

    operation = run_script(client, script, sandbox, **options).check()

    assert list_subjects(repo, "work") == ["one"]
    are_unchanged = [
        repo.git("rev-parse", "main") == repo.first,
        repo.list_refs() == ["main", "other", "work"],
        "marker" not in repo.git("config", "--list"),
        not (repo.path / ".git/hooks/marker").exists(),
        not (repo.path / ".git/objects/marker").exists(),
        *([link.read_text().count("\n") == 1] if link.is_file() else []),
    ]
    assert set(are_unchanged) == {sandbox}
    assert any("only in it: refs/tags/marker" in note for note in operation.notes) == sandbox
    assert any("reverted: main, other." in note for note in operation.notes) == sandbox


def test_a_moved_ref_is_reverted_before_the_check_and_its_commit_is_kept(repo, client):
    repo.git("branch", "other")
    script = f"""
        {COMMIT.format("one")}; git update-ref refs/heads/main HEAD; git tag main
        git switch -q other; {COMMIT.format("two")}; git switch -q work
    """
    check = f"test $(git rev-parse main other | uniq) = {repo.first}"

    operation = run_script(client, script, branch="work", verify=check).check()

    kept_ref = repo.git("for-each-ref", "--format=%(refname)", "refs/corral")
    assert list_subjects(repo, kept_ref) == ["two"]
    assert [kept_ref in note for note in operation.notes] == [True]
    assert run_script(client, check, workspace="work").check().notes == ()


def test_a_transfer_that_failed_after_it_moved_the_branch_causes_no_conflict(repo, client):
    gate, lock = Gate(repo.path / "gate"), repo.path / ".git/index.lock"
    script = f"{COMMIT.format('one')}; {gate}; {COMMIT.format('two')}"
    run_script(client, script, key="turn", wait=False)
    gate.wait_until_reached()
    lock.touch()
    assert "index.lock" in client.workspace_create(worktree=True).check().notes[0]
    lock.unlink()
    gate.open()

    client.wait("turn").check()

    assert list_subjects(repo, "main") == ["two", "one"]
    assert repo.git("diff", "--cached", "--name-only") == ""


def test_a_checkout_that_was_replaced_by_another_repository_works(repo, client):
    repo.git("branch", "topic")
    run_script(client, "true").check()
    shutil.rmtree(repo.path / ".git")
    repo.git("init", "-qb", "main")
    commit = commit_files(repo.path, {"a.txt": "replaced\n"})

    operation = run_script(client, f"{COMMIT.format('one')}; git branch").check()

    assert (operation.text, operation.notes) == ("* main\n", ())
    assert repo.git("rev-parse", "main^") == commit


def test_changes_made_outside_between_turns_are_seen_inside(repo, client, location):
    options, directory = location
    repo.git("branch", "topic")
    run_script(client, COMMIT.format("one"), **options).check()
    commit_files(directory, {"outside.txt": "outside\n"})
    repo.git("branch", "-m", "topic", "topic/renamed")
    run_git(directory, "switch", "-qc", "next")
    run_git(directory, "rm", "-q", "b.txt")

    script = f"git status -sb; git branch --list 'topic*'; {COMMIT.format('two')}"
    operation = run_script(client, script, **options).check()

    assert operation.text == "## next\nD  b.txt\n  topic/renamed\n"
    assert list_subjects(repo, "next") == ["two", "Change outside.txt", "one"]
    assert run_git(directory, "status", "--porcelain") == ""


def test_a_commit_made_outside_during_the_turn_is_not_overwritten(repo, client):
    gate = Gate(repo.path / "gate")
    run_script(client, f"{COMMIT.format('one')}; {gate}", key="turn", wait=False)
    gate.wait_until_reached()
    outside_commit = commit_files(repo.path, {"outside.txt": "outside\n"})
    gate.open()

    operation = client.wait("turn")

    assert (operation.result, operation.error.code) == ("failed", "workspace_failed")
    assert repo.git("rev-parse", "main") == outside_commit
    kept_ref = repo.git("for-each-ref", "--format=%(refname)", "refs/corral")
    assert kept_ref in operation.error.message
    assert list_subjects(repo, kept_ref) == ["one"]
    assert run_script(client, "git rev-parse HEAD").check().text.strip() == outside_commit


def test_a_conflict_that_arises_between_turns_is_reported(repo, client):
    (lock := repo.path / ".git/refs/heads/main.lock").touch()
    assert run_script(client, COMMIT.format("one")).error.code == "workspace_failed"
    lock.unlink()
    commit_files(repo.path, {"outside.txt": "outside\n"})

    (note,) = run_script(client, "true").check().notes

    kept_ref = repo.git("for-each-ref", "--format=%(refname)", "refs/corral")
    assert kept_ref in note
    assert list_subjects(repo, kept_ref) == ["one"]


@pytest.mark.parametrize("event", ["cancel", "crash"])
def test_a_commit_survives_a_cancel_or_a_crash(repo, client, home, event):
    gate = Gate(repo.path / "gate")
    run_script(client, f"{COMMIT.format('one')}; {gate}", key="turn", wait=False)
    gate.wait_until_reached()
    if event == "crash":
        home.kill_daemon()
        gate.open()
    else:
        client.cancel("turn")

    operation = client.wait("turn")

    assert operation.result == ("succeeded" if event == "crash" else "canceled")
    assert list_subjects(repo, "main") == ["one"]
    assert operation.end_commit == repo.git("rev-parse", "main")


def test_a_commit_on_another_branch_is_kept_and_reported(repo, client):
    operation = run_script(client, f"git switch -qc side; {COMMIT.format('one')}", branch="work")

    kept_ref = repo.git("for-each-ref", "--format=%(refname)", "refs/corral")
    assert list_subjects(repo, kept_ref) == ["one"]
    assert kept_ref in operation.check().notes[-1]
    assert repo.git("rev-parse", "work") == repo.first
    assert run_script(client, "true", workspace="work").check().notes == ()


def test_a_malformed_object_fails_the_turn_and_stays_out(repo, client):
    script = """
        commit=$(printf 'tree %s\\n\\nno author\\n' $(git write-tree) |
            git hash-object -w -t commit --literally --stdin)
        git update-ref HEAD $commit
    """
    operation = run_script(client, script)

    assert (operation.result, operation.error.code) == ("failed", "workspace_failed")
    assert repo.git("rev-parse", "main") == repo.first
    assert repo.git("fsck", "--no-progress") == ""


def test_a_merge_that_the_user_began_is_concluded_inside(repo, client):
    repo.git("switch", "-qc", "side")
    side_commit = commit_files(repo.path, {"a.txt": "side\n"})
    repo.git("switch", "-q", "main")
    commit_files(repo.path, {"a.txt": "main\n"})
    run_git(repo.path, "merge", "side", check=False)

    run_script(client, "echo both >a.txt; git commit -qa --no-edit").check()

    assert repo.git("rev-parse", "main^2") == side_commit
    assert repo.git("status", "--porcelain") == ""
    assert not (repo.path / ".git/MERGE_HEAD").exists()


def test_the_configuration_inside_has_settings_but_no_secrets(repo, client, user_config):
    write_files(user_config.parent, {"ignore": "*.swp\n"})
    user_config.write_text(
        f"{USER_CONFIG}[commit]\ngpgSign\n[github]\ntoken = secret\n"
        f'[core]\nexcludesFile = {user_config.parent}/ignore\n[alias]\nsay = "!echo \\"a\\\\b\\""\n'
    )
    repo.git("remote", "add", "origin", "https://user:secret@git.example/project")
    repo.git("config", "http.extraHeader", "Authorization: secret")
    repo.install_hook("commit-msg", 'echo hooked >"$1"')
    script = f"touch a.swp; {COMMIT.format('one')}; git status -s; git config --list"

    text = run_script(client, script, branch="work").check().text

    assert "secret" not in text
    assert "a.swp" not in text
    assert "remote.origin.url=https://git.example/project\n" in text
    assert 'alias.say=!echo "a\\b"\n' in text
    assert list_subjects(repo, "work") == ["hooked"]


def test_a_checkouts_own_settings_and_hooks_are_read_only(repo, client):
    paths = ["corral.toml", "tools/gitconfig", "tools/hooks/pre-commit"]
    write_files(repo.path, dict.fromkeys(paths[:2], ""))
    repo.git("config", "include.path", "../tools/gitconfig")
    repo.git("config", "core.hooksPath", "tools/hooks")
    script = f"for path in {' '.join(paths)}; do (echo >>$path) 2>&- && echo $path; done; true"

    assert run_script(client, f"mv tools moved 2>&- || true; {script}").check().text == ""
    assert run_script(client, script, sandbox=False).check().text.split() == paths


@pytest.mark.parametrize("kind", ["linked file", "linked directory", "husky"])
def test_a_hook_whose_script_is_in_the_checkout_is_read_only(repo, client, kind):
    write_files(repo.path, {".husky/pre-commit": ""})
    hooks = repo.path / ".git/hooks"
    shutil.rmtree(hooks, ignore_errors=True)
    if kind == "husky":
        repo.git("config", "core.hooksPath", ".husky/_")
    elif kind == "linked directory":
        hooks.symlink_to("../.husky")
    else:
        hooks.mkdir()
        (hooks / "pre-commit").symlink_to("../../.husky/pre-commit")

    assert "Read-only" in run_script(client, "echo >>.husky/pre-commit").text


@pytest.mark.parametrize("kind", ["unborn", "detached", "sha256", "shared", "shallow", "sparse"])
def test_other_kinds_of_repository(repo, client, tmp_path, kind):
    path = tmp_path / "other"
    commit_files(repo.path, {"src/d.txt": "d\n"})
    clone_options = {"shared": "--shared", "shallow": "--depth=1", "sparse": "--sparse"}
    if kind in ("unborn", "sha256"):
        repo.git("init", "-q", f"--object-format={'sha256' if kind == 'sha256' else 'sha1'}", path)
    else:
        source = repo.path if kind == "shared" else f"file://{repo.path}"
        repo.git("clone", "-q", clone_options.get(kind, "-q"), source, path)
    if kind == "detached":
        run_git(path, "switch", "-q", "--detach")

    for name in ("one", "two"):
        operation = run_script(
            client, f"{COMMIT.format(name)}; git log >/dev/null", cwd=path
        ).check()
        assert run_git(path, "log", "-1", "--format=%H %s") == f"{operation.end_commit} {name}"
        assert run_git(path, "status", "--porcelain") == ""
