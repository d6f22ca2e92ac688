"""A worktree that continues the work of another workspace."""

import pytest
from msgspec.structs import replace

from corral import CorralError
from corral.client import builders
from corral.protocol.api.requests import Worktree
from tests.integration.workspaces.repository import get_checkout_state, run_git

WORK = "sh echo one >new.txt; git commit -qm Own --allow-empty; rm b.txt; echo edit >a.txt"


@pytest.fixture
def run_from(client, monkeypatch):
    """Only a batch sets `base_from`, so this adds it to the request of `Client.run`."""

    def run(source, prompt="say done", **options):
        def build_launch(*arguments, **fields):
            request = original(*arguments, **fields)
            worktree = replace(request.worktree or Worktree(), base_from=source.workspace_id)
            return replace(request, worktree=worktree)

        original = builders._build_launch
        with monkeypatch.context() as patch:
            patch.setattr(builders, "_build_launch", build_launch)
            return client.run(prompt, "scripted", **options)

    return run


def test_work_is_copied_and_merges_once_into_the_source_target(repo, client, run_from):
    repo.git("branch", "develop")
    source = client.run(WORK, "scripted", base="develop").check()
    state = get_checkout_state(source.cwd)
    later = run_from(source, "sh echo two >>new.txt").check()
    assert get_checkout_state(source.cwd) == state
    paths = [file.path for file in client.workspace_diff(later.workspace_id).files]
    assert paths == ["a.txt", "b.txt", "new.txt"]
    client.merge([later.workspace_id])[0].check()
    assert repo.git("show", "develop:new.txt", "develop:a.txt") == "one\ntwo\nedit"
    assert repo.git("rev-parse", "main") == repo.first


def test_edit_of_inherited_lines_merges_after_the_source(repo, client, run_from):
    source = client.run(WORK, "scripted", worktree=True).check()
    later = run_from(source, "sh echo two >new.txt; echo again >a.txt").check()
    for operation in (source, later):
        client.merge([operation.workspace_id])[0].check()
    assert repo.git("show", "main:new.txt", "main:a.txt") == "two\nagain"
    assert repo.git("log", "--format=%an", "main").split() == ["Tester"] * 3
    client.workspace_prune()
    assert repo.list_refs() == ["main"]


def test_rollback_leaves_no_ref(repo, client, run_from):
    source = client.run(WORK, "scripted", worktree=True).check()
    refs = repo.list_refs()
    repo.configure(setup="false")
    assert run_from(source).result == "failed"
    assert repo.list_refs() == refs


def test_inherited_changes_do_not_satisfy_require_changes(repo, client, run_from):
    source = client.run(WORK, "scripted", worktree=True).check()
    assert run_from(source, require_changes=True).error.code == "no_changes"


def test_merged_source_gives_its_merged_commit(repo, client, run_from):
    source = client.run(WORK, "scripted", worktree=True, cwd="src", merge_into="main").check()
    later = run_from(source).check()
    assert run_git(later.cwd, "rev-parse", "HEAD", "--show-prefix").split() == [
        source.merged_commit,
        "src/",
    ]


def test_existing_branch_is_refused(repo, client, run_from):
    repo.git("branch", "taken")
    source = client.run(WORK, "scripted", worktree=True).check()
    assert "'taken' exists" in run_from(source, branch="taken").error.message


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "is no worktree"), ({"worktree": True, "archive": True}, "workspace restore")],
)
def test_source_without_files_is_refused(repo, client, run_from, options, message):
    source = client.run("say done", "scripted", **options).check()
    with pytest.raises(CorralError, match=message):
        run_from(source)


def test_source_in_a_turn_is_refused(repo, client, scripted, run_from):
    source = client.run(WORK, "scripted", worktree=True).check()
    client.send(source.agent_id, "gate turn", wait=False)
    scripted.wait_for_gate("turn")
    with pytest.raises(CorralError, match="is in use"):
        run_from(source)


@pytest.mark.parametrize("prompt", ["sh echo more >other.txt", "sh echo two >new.txt"])
def test_merge_of_source_after_its_successor_reverts_nothing(repo, client, run_from, prompt):
    source = client.run(WORK, "scripted", worktree=True).check()
    client.merge([run_from(source, prompt).check().workspace_id])[0].check()
    head = repo.git("rev-parse", "main")
    (merge,) = client.merge([source.workspace_id])
    assert repo.git("rev-parse", "main") == head
    assert (merge.error and merge.error.code) == ("merge_conflict" if "two" in prompt else None)
