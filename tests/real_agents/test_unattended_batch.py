"""A batch of Claude Code and Codex tasks finishes through an outage, a crash and failed checks."""

import json
import os
import subprocess
import time

from tests.support.processes import wait_until

TASK_COUNT = 12
JOB_COUNT = 4
OUTAGE_S = float(os.environ.get("CORRAL_TEST_OUTAGE_S", "15"))
PROVIDERS = ("claude", "codex")


def build_task(index, effects_directory, gate_path):
    """Its check fails until the agent has followed the directive that the check prints."""
    path = effects_directory / str(index)
    fields = {
        "id": f"task-{index}",
        "provider": PROVIDERS[index % 2],
        "prompt": f"RUN echo work >>{path}; until [ -e {gate_path} ]; do sleep 0.05; done",
        "verify": f"echo check >>{path}; grep -qx fix {path} || ! echo 'RUN echo fix >>{path}'",
    }
    return "[[task]]\n" + "".join(f"{key} = {json.dumps(text)}\n" for key, text in fields.items())


def test_batch_survives_outage_daemon_sigkill_and_failed_checks(prepare_agent, home, client, model):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for arguments in (("init", "-q"), (*identity, "commit", "-qm", "Start", "--allow-empty")):
        subprocess.run(["git", *arguments], cwd=home.work, check=True)
    env = prepare_agent("claude").env | prepare_agent("codex").env
    effects_directory, gate_path = home.root / "effects", home.root / "gate"
    effects_directory.mkdir()
    batch_path = home.root / "batch.toml"
    batch_path.write_text(
        f'key = "night"\njobs = {JOB_COUNT}\n'
        '[defaults]\nworktree = true\npermissions = "allow"\nattempts = 2\n'
        + "".join(build_task(index, effects_directory, gate_path) for index in range(TASK_COUNT))
    )
    variables = [f"--env={name}={value}" for name, value in env.items()]
    batch = home.spawn("batch", batch_path, "--json", *variables)

    # The outage finds the first tasks after their tool call, and the others before their prompt.
    wait_until(lambda: len(os.listdir(effects_directory)) == JOB_COUNT, "the first tool calls")
    model.start_outage("usage_limit")  # its end is set after the crash, however late that is
    ends_at = time.time() + OUTAGE_S
    gate_path.touch()
    wait_until(
        lambda: (
            {entry.api for entry in model.log if entry.status == 429} == {"anthropic", "openai"}
        ),
        "a limit for each provider",
    )
    wait_until(lambda: any(agent.status == "waiting" for agent in client.ls()), "a wait")
    home.kill_daemon()
    model.start_outage("usage_limit", ends_at - time.time())

    stdout, stderr = batch.communicate()
    assert batch.returncode == 0, stderr
    results = [(task["result"], task["attempt_count"]) for task in json.loads(stdout)]
    assert results == [("succeeded", 2)] * TASK_COUNT
    for index in range(TASK_COUNT):
        effects = (effects_directory / str(index)).read_text().split()
        assert effects == ["work", "check", "fix", "check"]
    assert all(len(set(entry.history)) == len(entry.history) for entry in model.log)
