"""What `workspace ls` reports about a worktree's work, which decides what `rm` may delete."""

import random
import shutil
import subprocess

import pytest

from corral.actors.workspace.jobs.comparison import compare_worktree
from corral.actors.workspace.jobs.interface import WorktreeInfo
from corral.protocol.api.results import Changes
from tests.integration.workspaces.repository import (
    Repository,
    commit_files,
    get_checkout_state,
    make_job_paths,
    read_tree,
    run_git,
    wrap_git,
    write_files,
)

# In the scripts, `main` runs git in the user's checkout, and `commit FILE TEXT` commits a file.
PRELUDE = """
main() { git -C "$PROJECT" "$@"; }
commit() { echo "$2" >"$1"; git add "$1"; git commit -qm "$2"; }
commit_main() { (cd "$PROJECT"; commit "$@"); }
squash() { main merge -q --squash work; main commit -qm squash; }
"""
TWO_COMMITS = "commit a.txt one; commit new.txt two; commit_main b.txt other;"
STATE_BY_SCRIPT = {
    "mkdir build; echo 1 >build/out; commit_main b.txt other": "unchanged",
    "commit_main b.txt other; git rebase -q main": "unchanged",
    "echo 1 >new.txt": "unmerged",
    "rm a.txt": "unmerged",
    "chmod +x a.txt": "unmerged",
    "touch a.txt": "unchanged",
    "touch new.txt; git add -N new.txt": "unmerged",
    "mkdir build; mv src build; ln -s build/src src": "unmerged",
    "echo 1 >a.txt; git add a.txt; echo a >a.txt": "unmerged",
    "commit a.txt one; commit a.txt a": "unmerged",
    "git update-index --assume-unchanged a.txt; echo 1 >a.txt": "unmerged",
    "git update-index --skip-worktree a.txt; echo 1 >a.txt": "unmerged",
    "commit a.txt one; git switch -qd main": "unmerged",
    "git init -q nested": "unmerged",
    "git worktree add -qd build/nested": "unmerged",
    "echo 1 >a.txt; commit_main a.txt other": "conflicting",
    "commit a.txt one; commit_main a.txt other; git rebase main || true": "unmerged",
    "commit a.txt one; main merge -q work": "merged",
    "commit a.txt one; main branch release work": "merged",
    "commit a.txt one; main branch corral-fork-0123abcd work": "unmerged",
    "commit a.txt one; main merge -q work; echo 1 >new.txt": "unmerged",
    f"{TWO_COMMITS} squash": "merged",
    f"{TWO_COMMITS} main cherry-pick work~1 work; commit_main a.txt later": "merged",
    f"{TWO_COMMITS} squash; commit_main a.txt later; commit_main new.txt later": "merged",
    f"{TWO_COMMITS} main cherry-pick work~1": "unmerged",
    f"{TWO_COMMITS} squash; commit new.txt '  two'": "conflicting",
    "commit a.txt one; commit_main a.txt other; main config merge.ours.driver true; "
    'echo "* merge=ours" >"$PROJECT/.git/info/attributes"': "conflicting",
}


def run_script(repo, cwd, script):
    subprocess.run(["sh", "-ec", f"PROJECT={repo.path}{PRELUDE}{script}"], cwd=cwd, check=True)


def list_changes(client):
    return {item.id: item.changes for item in client.workspace_ls(all=True, changes=True)}


def test_state_of_each_kind_of_work_is_the_same_in_an_archive(client, tmp_path):
    script_by_id = {}
    for index, script in enumerate(STATE_BY_SCRIPT):
        repo = Repository(tmp_path / f"repository-{index}")
        creation = client.workspace_create(cwd=repo.path, branch="work").check()
        run_script(repo, creation.cwd, script)
        script_by_id[creation.workspace_id] = script

    changes = list_changes(client)
    states = {script: changes[id_] and changes[id_].state for id_, script in script_by_id.items()}
    assert states == STATE_BY_SCRIPT
    assert not any(item.pushed for item in changes.values())
    for workspace_id in script_by_id:
        client.workspace_archive(workspace_id).check()
    assert list_changes(client) == changes


def test_lines_are_counted_without_copies_and_nothing_is_written(repo, client):
    (repo.path / "local.cfg").write_text("secret\n")
    repo.configure(copy=["local.cfg"])
    creation = client.workspace_create(branch="work").check()
    assert list_changes(client) == {creation.workspace_id: Changes("unchanged", "main", 0, 0, 0)}
    run_script(repo, creation.cwd, r"commit a.txt one; seq 3 >'a-b c'; printf '\0' >bin; rm b.txt")
    before = get_checkout_state(creation.cwd), read_tree(repo.path / ".git")

    assert list_changes(client) == {creation.workspace_id: Changes("unmerged", "main", 4, 4, 2)}
    assert (get_checkout_state(creation.cwd), read_tree(repo.path / ".git")) == before


def test_work_is_pushed_until_it_changes_and_merged_once_the_upstream_has_it(
    repo, client, tmp_path
):
    run_git(tmp_path, "clone", "-q", repo.path, "remote")
    repo.git("remote", "add", "-f", "origin", tmp_path / "remote")
    repo.git("branch", "-u", "origin/main")
    creation = client.workspace_create(branch="work").check()

    def get_state():
        changes = list_changes(client)[creation.workspace_id]
        return changes.state, changes.pushed

    run_script(repo, creation.cwd, "commit a.txt one; git push -q origin work")
    assert get_state() == ("unmerged", True)
    run_script(repo, creation.cwd, "echo 1 >new.txt")
    assert get_state() == ("unmerged", False)
    commit_files(tmp_path / "remote", {"a.txt": "one\n", "new.txt": "1\n"})
    repo.git("fetch", "-q")
    assert get_state() == ("merged", False)


@pytest.mark.parametrize("is_archived", [False, True])
def test_work_in_a_submodule_is_unmerged(repo, client, tmp_path, is_archived):
    repo.git("submodule", "add", "-q", Repository(tmp_path / "library").path, "lib")
    repo.git("commit", "-qm", "Add the library")
    expected_states = {}
    for script, state in {
        "true": "unchanged",
        "echo 1 >lib/new.txt": "unmerged",
        "cd lib; git switch -qc side; commit a.txt one; git switch -qd HEAD~": "unmerged",
    }.items():
        creation = client.workspace_create(worktree=True).check()
        run_git(creation.cwd, "submodule", "update", "-q", "--init")
        run_script(repo, creation.cwd, script)
        if is_archived:
            client.workspace_archive(creation.workspace_id).check()
        expected_states[creation.workspace_id] = state

    assert {id_: item.state for id_, item in list_changes(client).items()} == expected_states


def test_compacted_archive_is_unchanged(repo, client):
    creation = client.workspace_create(branch="work").check()
    client.workspace_archive("work").check()
    assert client.gc(older_than=0).bytes

    assert list_changes(client)[creation.workspace_id].state == "unchanged"


def test_table_shows_title_result_and_work_beside_an_unreadable_worktree(
    repo, client, cli, tmp_path
):
    client.run("sh echo one >a.txt", "scripted", branch="fix", title="repair").check()
    client.run("sh seq 2 >b.txt\nerror 1 no luck", "scripted", branch="broken")
    commit_files(repo.path, {"a.txt": "other\n"})
    client.workspace_create(cwd=Repository(tmp_path / "gone").path, branch="orphan").check()
    shutil.rmtree(tmp_path / "gone")

    header, *rows = (line.split() for line in cli("workspace", "ls").stdout.splitlines())

    assert header[3:-1] == ["TITLE", "RESULT", "LINES", "WORK", "BRANCH"]
    assert [" ".join(row[3:-1]) for row in rows] == [
        "repair succeeded +1 -1 conflicting fix",
        "failed +2 -1 unmerged broken",
        "orphan",
    ]
    assert not any(
        item["changes"] for item in cli("workspace", "ls", "--no-changes", "--json").json
    )


def test_ls_lists_the_workspaces_if_the_comparison_fails(repo, client, cli, tmp_path, monkeypatch):
    client.workspace_create(branch="work").check()
    monkeypatch.setenv("PATH", wrap_git(tmp_path / "bin", "kill -9 $PPID")["PATH"])

    result = cli("workspace", "ls")

    assert (result.code, " work " in result.stdout) == (0, True)
    assert "Cannot compare" in result.stderr


@pytest.mark.parametrize("seed", range(8))
def test_work_is_merged_exactly_when_a_squash_has_taken_its_latest_edit(repo, home, seed):
    generator, root = random.Random(seed), home.root / "w"
    repo.git("worktree", "add", "-qb", "work", root)
    info = WorktreeInfo(
        root=str(root),
        git_dir=f"{repo.path}/.git",
        project=str(repo.path),
        branch="work",
        base=repo.first,
    )
    files, is_merged = {}, False
    for index in range(6):
        name = generator.choice(["a.txt", "b.txt", "new.txt"])
        action = generator.choice(["edit", "commit", "squash", "diverge"]) if files else "edit"
        if action == "squash" and not is_merged:
            commit_files(repo.path, files)
            is_merged = True
        elif action in ("diverge", "squash"):
            commit_files(repo.path, {name: f"main {index}\n"})
        else:
            files[name], is_merged = f"work {index}\n", False
            (write_files if action == "edit" else commit_files)(root, {name: files[name]})

        result = compare_worktree(info, make_job_paths(home))

        assert (result.state == "merged", not result.losses) == (is_merged, is_merged), index
