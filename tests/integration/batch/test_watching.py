"""Clients that submit without waiting, and that wait without the file."""

import signal
import subprocess
import sys

from corral import Batch, Task
from tests.integration.workspaces.repository import IDENTITY, Repository


def test_wait_prints_permission_request_and_table(batch, home, cli):
    batch.write("jobs = 1", a="ask", b="error -32603 broken")
    assert batch.cli("--detach").stdout == "b\n"
    batch.path.unlink()
    process = home.spawn("wait", "b")
    next(line for line in process.stderr if line.startswith("a: [permission pending]"))
    assert cli(*process.stderr.readline().split()[3:]).code == 0
    assert process.wait() == 1
    rows = [line.split()[:2] for line in process.stdout]
    assert rows == [["TASK", "RESULT"], ["a", "succeeded"], ["b", "failed"]]
    summary = process.stderr.read()
    assert "corral report b" in summary
    assert f"corral send {home.json('inspect', 'b/b')['agent_id']} PROMPT" in summary
    operation = home.json("wait", "b", code=1)
    assert (operation["key"], operation["result"]) == ("b", "failed")


def test_interrupting_wait_cancels_nothing(batch, home, client, scripted):
    batch.write(a="gate g")
    batch.cli("--detach")
    scripted.wait_for_gate("g")
    process = home.spawn("wait", "b")
    next(line for line in process.stderr if line.startswith("a: "))
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    scripted.open_gate("g")
    assert client.wait("b").result == "succeeded"


def test_daemon_stop_ends_wait_which_starts_no_daemon(batch, home, client):
    batch.write("jobs = 1", a="ask", b="say b")
    batch.cli("--detach")
    process = home.spawn("wait", "b")
    next(line for line in process.stderr if "To deny" in line)
    client.daemon_stop()
    assert process.wait() != 0
    assert not client.daemon_status().running


def test_summary_suggests_no_command_for_removed_worktree(batch, home, client, cli):
    Repository(home.work)
    batch.write(a={"prompt": "sh seq 3 >one", "branch": "work"})
    assert "corral merge --batch" in batch.cli().stderr
    client.workspace_rm("work", force=True).check()
    result = cli("wait", "b")
    assert (result.code, "?" in result.stdout) == (0, False)
    assert "corral merge" not in result.stderr and "workspace diff" not in result.stderr


def test_summary_suggests_merge_only_for_changed_worktree(batch, home):
    Repository(home.work)
    batch.write(a={"prompt": "say nothing to do", "worktree": True})
    summary = batch.cli().stderr
    assert "corral report" in summary
    assert "corral merge" not in summary and "workspace diff" not in summary

    batch.write(b={"prompt": "sh touch empty", "worktree": True})
    result = batch.cli()
    assert "+0 -0" in result.stdout and "corral merge --batch" in result.stderr


def test_summary_shows_later_merge(batch, home, client, cli, monkeypatch):
    for name, value in IDENTITY.items():
        monkeypatch.setenv(name, value)
    Repository(home.work)
    batch.write(a={"prompt": "sh seq 3 >one", "branch": "work"})
    batch.json()
    client.merge(batch="b")[0].check()
    result = cli("wait", "b")
    assert result.stdout.splitlines()[1].split()[:2] == ["a", "merged"]
    assert "corral merge" not in result.stderr


def test_file_path_names_default_key(home, client, cli, scripted):
    (home.work / "tasks.toml").write_text('[[task]]\nid = "a"\nprompt = "say hi"')
    client.batch("tasks.toml", provider="scripted", wait=False)
    assert cli("wait", "tasks.toml").code == 0
    page = client.read_batch("tasks.toml", with_plan=True)
    assert page.operation.key == str(home.work / "tasks.toml")
    assert [(task.prompt, task.operation.text) for task in page.tasks] == [("say hi", "hi")]


def test_typed_batch_is_submitted_and_rejoined(client, scripted):
    tasks = [Task("late", "sh echo $A", after="early", env={"A": "1"}), Task("early", "gate g")]
    batch = Batch(tasks, defaults={"provider": "scripted"})
    assert [operation.outcome for operation in client.batch(batch, wait=False)] == ["pending"] * 2
    scripted.open_gate("g")
    late, early = client.batch(batch)
    assert (late.key, late.text, early.result) == (f"{batch.key}/late", "1\n", "succeeded")
    assert len(scripted.read_prompts()) == 2


def test_command_and_blocking_client_import_no_asyncio():
    modules = "corral.cli.batch.foreground, corral.cli.batch.waiting, corral.client.batch.method"
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not loaded & {"asyncio", "rich", "corral.actors"}
