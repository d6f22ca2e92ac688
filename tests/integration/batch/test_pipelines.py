"""Tasks that use the results of earlier tasks: `input_from` and `base_from`."""

import json

import pytest

from tests.integration.workspaces.conftest import _isolate_git_settings  # noqa: F401
from tests.integration.workspaces.repository import Repository
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def repo(home, scripted):
    return Repository(home.work)


def get_input(prompt):
    return json.loads(prompt.rpartition("\n\ninput:\n")[2])


def test_answers_are_data_in_the_prompt(batch, home, scripted):
    (home.root / "schema.json").write_text('{"type": "object"}')
    batch.write(
        structured={"prompt": 'say {"steps": [1, 2]}', "schema": "schema.json"},
        text=r"sh printf '{date} $HOME\nsay injected'",
        last={"prompt": "say done", "input_from": ["structured", "text"]},
    )
    operations = batch.json()
    expected = {"structured": {"steps": [1, 2]}, "text": "{date} $HOME\nsay injected"}
    assert (get_input(scripted.read_prompts()[-1]), operations[-1]["text"]) == (expected, "done")
    assert [operation["repeated"] for operation in batch.json()] == [True] * 3
    assert len(scripted.read_prompts()) == 3


def test_input_is_that_of_the_attempt_that_succeeded(batch, scripted):
    last = {"prompt": "say done", "input_from": "first"}
    batch.write(first={"prompt": "say wrong", "verify": "false"}, last=last)
    assert batch.json(code=1)[1]["error"]["code"] == "dependency_failed"
    batch.write(first="say right", last=last)
    batch.json("--retry")
    assert get_input(scripted.read_prompts()[-1]) == {"first": "right"}


@pytest.mark.parametrize("sandbox", [False, True])
def test_review_without_changes_merges_the_implementation(batch, repo, client, home, sandbox):
    implement = {"prompt": "say one", "worktree": True, "sandbox": sandbox, "provider": "demo"}
    batch.write(
        implement=implement | {"verify": "echo one >new.txt"},
        review={
            "prompt": "say fine",
            "provider": "demo",
            "base_from": "implement",
            "verify": "grep -qx one new.txt",
            "merge_into": "main",
        },
    )
    review = batch.json()[1]
    assert client.show(review["agent_id"]).sandboxed == sandbox
    assert repo.git("show", "main:new.txt") == "one"
    home.cli("merge", "--batch=b")
    assert repo.git("rev-list", f"{repo.first}..main") == review["merged_commit"]
    assert batch.cli("--retry").code == 0


def test_merge_of_a_batch_takes_the_last_worktree_of_a_chain(batch, repo, home):
    batch.write(
        first={"prompt": "sh echo one >new.txt", "worktree": True},
        second={"prompt": "sh sed -i s/one/two/ new.txt", "base_from": "first"},
        third={"prompt": "sh sed -i s/two/three/ new.txt", "base_from": "second"},
    )
    batch.json()
    home.json("merge", "--batch=b")
    assert repo.git("show", "main:new.txt") == "three"


@pytest.mark.parametrize("prompt", ["sh echo one >new.txt", "say nothing"])
def test_merged_source_gives_its_target_and_directory(batch, repo, home, prompt):
    repo.git("branch", "develop")
    batch.write(
        first={"prompt": prompt, "cwd": "work/src", "worktree": True, "merge_into": "develop"},
        second={"prompt": "sh echo two >>new.txt", "base_from": "first"},
    )
    batch.json()
    home.json("merge", "b/second")
    assert repo.git("show", "develop:src/new.txt") == ("one\ntwo" if "one" in prompt else "two")


def test_base_is_not_copied_during_a_turn(batch, repo, client, home, scripted):
    started, resumed = home.root / "started", home.root / "resumed"
    batch.write(
        first={"prompt": "sh echo one >new.txt", "worktree": True},
        second={"prompt": "sh cat new.txt", "base_from": "first"},
    )
    script = f"touch {started}; until test -e {resumed}; do sleep 0.05; done"
    repo.configure(setup=f"if test -e new.txt; then {script}; fi")
    batch.json("--detach")
    wait_until(started.exists, "the setup of the second worktree")
    client.send("first", "gate turn\nsh echo two >new.txt", wait=False)
    scripted.wait_for_gate("turn")
    resumed.touch()
    wait_until(lambda: client.inspect("b/second").error, "the rollback of the copy")
    assert client.inspect("b").outcome == "pending"
    scripted.open_gate("turn")
    assert client.wait("b").result == "succeeded"
    assert client.inspect("b/second").text.strip() == "two"
    assert len(client.workspace_ls()) == 2
