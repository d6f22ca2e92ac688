"""A pipeline of Claude Code and Codex finishes after its client, daemon and keepers are killed."""

import json

from tests.integration.workspaces.repository import IDENTITY, Gate, Repository
from tests.support.processes import find_processes, kill_together, wait_until

PLAN = {"file": "greeting.txt"}
SCHEMA = {"type": "object", "properties": {"file": {"type": "string"}}, "required": ["file"]}
CORRECTION = "RUN echo world >>greeting.txt"


def build_tasks(gate):
    return [
        {
            "id": "plan",
            "provider": "codex",
            "prompt": f"SAY {json.dumps(PLAN)}",
            "schema": "plan.json",
            "verify": str(gate),
        },
        {
            "id": "implement",
            "provider": "claude",
            "prompt": "RUN echo hello >>greeting.txt",
            "input_from": ["plan"],
            "worktree": True,
            "verify": f"grep -q world greeting.txt || ! echo '{CORRECTION}'",
            "attempts": 2,
        },
        {
            "id": "review",
            "provider": "codex",
            "prompt": "RUN cat greeting.txt",
            "base_from": "implement",
            "merge_into": "main",
        },
    ]


def test_pipeline_finishes_after_sigkill_between_two_tasks(prepare_agent, home, client, model):
    env = prepare_agent("claude").env | prepare_agent("codex").env | IDENTITY
    repo, gate, batch_path = Repository(home.work), Gate(home.root / "gate"), home.root / "b.toml"
    (home.root / "plan.json").write_text(json.dumps(SCHEMA))
    lines = ['key = "night"', "[defaults]", 'permissions = "allow"']
    for task in build_tasks(gate):
        lines += ["[[task]]", *(f"{name} = {json.dumps(value)}" for name, value in task.items())]
    batch_path.write_text("\n".join(lines))
    home.configure({"limits.max_running": 1})

    command = home.spawn("batch", batch_path, env=env)
    gate.wait_until_reached()
    command.kill()
    # Other work takes the only slot when "plan" ends, which holds the batch between two tasks.
    client.run("dawdle 600", "demo", wait=False)
    gate.open()
    client.wait("night/plan").check()
    assert client.inspect("night").outcome == "pending"
    kill_together(find_processes(home.root))
    wait_until(lambda: not find_processes(home.root), "the exit of every process")
    assert model.count("RUN echo hello >>greeting.txt") == 0
    home.configure({"limits.max_running": 2})

    assert home.json("wait", "night")["result"] == "succeeded"  # without the agents' `env`
    report = home.cli("report", "night", "--format=markdown")
    assert report.code == 0, report
    for expected in ("plan", "implement", "review", "world", repo.git("rev-parse", "main")[:7]):
        assert expected in report.stdout
    tasks = client.read_batch("night").tasks
    results = [(task.operation.result, task.operation.attempt_count) for task in tasks]
    assert results == [("succeeded", 1), ("succeeded", 2), ("succeeded", 1)]
    assert repo.git("show", "main:greeting.txt") == "hello\nworld"
    assert repo.git("rev-list", "--count", f"{repo.first}..main") == "1"
    prompts = [entry.directive for entry in model.log if entry.kind == "prompt"]
    assert len(prompts) == len(set(prompts)) == 4
    encoded_input = json.dumps({"plan": PLAN}, separators=(",", ":"))
    assert any(json.dumps(f"input:\n{encoded_input}")[1:-1] in body for body in model.bodies)
