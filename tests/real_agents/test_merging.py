"""Six tasks of Claude Code and Codex reach main through a conflict, a failed check and a crash."""

import json
import os

import pytest

from tests.integration.workspaces.repository import IDENTITY, Gate, Repository, commit_files
from tests.real_agents import model_apis

PROVIDERS = ("claude", "codex")
COMMAND_BY_TASK_ID = {
    "left": "echo left >a.txt",
    "right": "echo right >a.txt",
    "rename": "mv b.txt renamed.txt",
    "test": "echo 'test -e b.txt' >tests/b.sh",  # passes alone, and fails after "rename"
    "first": "echo 1 >first",
    "second": "echo 2 >second",
}
RESOLVE_CONFLICT = "RUN sed -i '/^[<=>]/d' a.txt"
CORRECT_TEST = "RUN sed -i s/b.txt/renamed.txt/ tests/b.sh"


@pytest.fixture
def _script_conflict_reply(monkeypatch):
    """The prompt for a conflict is corral's own, so it has no directive."""
    add_user_text = model_apis.Conversation.add_user_text

    def add_directive(conversation, text):
        add_user_text(conversation, RESOLVE_CONFLICT if "<<<<<<< " in text else text)

    monkeypatch.setattr(model_apis.Conversation, "add_user_text", add_directive)


@pytest.mark.usefixtures("_script_conflict_reply")
def test_batch_reaches_main_with_one_command(prepare_agent, home, client, model, monkeypatch):
    for name, value in IDENTITY.items():
        monkeypatch.setenv(name, value)
    repo, gate = Repository(home.work), Gate(home.root / "gate")
    settings = f"[merge]\nverify = {json.dumps(f'{gate}; sh check.sh')}\n"
    check = f'for test in tests/*; do sh $test || ! echo "{CORRECT_TEST}" || exit; done\n'
    commit_files(repo.path, {"corral.toml": settings, "check.sh": check, "tests/a.sh": "true\n"})
    tasks = (
        f'[[task]]\nid = "{task_id}"\nprovider = "{PROVIDERS[index % 2]}"\n'
        f"prompt = {json.dumps(f'RUN {command}')}\n"
        for index, (task_id, command) in enumerate(COMMAND_BY_TASK_ID.items())
    )
    batch_path = home.root / "batch.toml"
    batch_path.write_text(
        'key = "night"\n[defaults]\nworktree = true\npermissions = "allow"\n' + "".join(tasks)
    )
    env = prepare_agent("claude").env | prepare_agent("codex").env
    home.json("batch", batch_path, env=env)

    merge = home.spawn("merge", "--batch=night", "--attempts=2", "--json", env=env)
    gate.wait_until_reached()
    home.kill_daemon()
    gate.open()
    stdout, stderr = merge.communicate()
    assert merge.returncode == 0, stdout + stderr

    assert [operation["result"] for operation in json.loads(stdout)] == ["succeeded"] * 6
    assert (model.count(RESOLVE_CONFLICT), model.count(CORRECT_TEST)) == (1, 1)
    assert sorted((repo.path / "a.txt").read_text().split()) == ["left", "right"]
    assert (repo.path / "tests/b.sh").read_text() == "test -e renamed.txt\n"
    assert {"renamed.txt", "first", "second"} <= set(os.listdir(repo.path))
    assert repo.git("rev-list", "--count", f"{repo.first}..main") == "7"
    assert repo.git("status", "--porcelain") == ""
    home.json("workspace", "prune")
    repo.assert_pristine(home)
    assert client.workspace_ls(all=True) == []
