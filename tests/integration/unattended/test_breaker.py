"""An outage pauses the work of one provider and credential, until one probe passes."""

import json
import re
import time

import pytest

from tests.integration.batch.conftest import batch
from tests.integration.workspaces.repository import IDENTITY, commit_files, run_git
from tests.support.processes import is_alive, wait_until

__all__ = ["batch"]


@pytest.fixture
def repository(home, monkeypatch):
    for name, value in IDENTITY.items():
        monkeypatch.setenv(name, value)
    run_git(home.work, "init", "-q")
    commit_files(home.work, {"a.txt": "one"})


def start_run(client, key, prompt, **options):
    client.run(prompt, provider="scripted", key=key, wait=False, **options)


def wait_until_paused(client, count):
    def list_operations():
        operations = [operation for operation in client.ops() if operation.retry_at]
        return operations if len(operations) == count else None

    return wait_until(list_operations, f"{count} operations to wait")


def count_worktrees(home):
    return len(list(home.path.glob("worktrees/*/a.txt")))


def test_batch_starts_no_further_worktree_and_one_probe_goes_first(
    home, client, scripted, batch, repository
):
    home.configure({"limits.max_running": 1})
    scripted.set_hook("session/prompt", "outage limit 2")
    batch.write(
        "jobs = 4", **{name: {"prompt": f"say {name}", "worktree": True} for name in "abcd"}
    )
    process = batch.spawn()
    wait_until_paused(client, 4)
    home.configure({"limits.max_running": 4})
    wait_until(lambda: len(scripted.read_prompts()) >= 3, "two probes")
    scripted.set_hook("session/prompt", "gate probe")
    scripted.wait_for_gate("probe")
    assert len(set(scripted.read_prompts())) == count_worktrees(home) == 1
    assert sorted(agent.status for agent in client.ls()) == ["running", *["waiting"] * 3]
    scripted.open_gate("probe")
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert re.search(r"scripted is paused: retry.*Scripted outage", stderr)
    assert count_worktrees(home) == 4


def test_first_output_of_probe_ends_the_pause_even_across_a_restart(home, client, scripted):
    start_run(client, "probe", "outage limit 2\nsay working\ngate end")
    wait_until_paused(client, 1)
    start_run(client, "other", "say done")
    wait_until_paused(client, 2)
    scripted.open_gate("limit")
    assert client.wait("other").check().text == "done"
    home.kill_daemon()
    client.run("say done", provider="scripted").check()
    assert client.inspect("probe").outcome == "pending"


def test_other_credential_continues_and_unrelated_variable_does_not(client):
    start_run(client, "first", "outage limit 600", env={"OPENAI_API_KEY": "one"})
    wait_until_paused(client, 1)
    start_run(client, "same", "say done", env={"OPENAI_API_KEY": "one", "TASK_ID": "2"})
    wait_until_paused(client, 2)
    client.run("say done", provider="scripted", env={"OPENAI_API_KEY": "two"}).check()
    assert client.inspect("same").retry_at == client.inspect("first").retry_at


def test_pause_survives_sigkill_of_daemon(home, client, scripted, repository):
    start_run(client, "first", "outage limit 600", worktree=True)
    (first,) = wait_until_paused(client, 1)
    for key in ("second", "third"):
        start_run(client, key, "say done", worktree=True)
    wait_until_paused(client, 3)
    assert not any(map(is_alive, scripted.read_agent_pids()))
    home.kill_daemon()
    client.run("say other", provider="scripted", env={"OPENAI_API_KEY": "other"}).check()
    waiting_agents = [agent for agent in client.ls() if agent.status == "waiting"]
    assert [agent.retry_at for agent in waiting_agents] == [first.retry_at] * 3
    assert (len(scripted.read_prompts()), count_worktrees(home)) == (2, 1)
    scripted.open_gate("limit")
    client.run("say done", provider="scripted", outage_timeout=0).check()  # an extra probe
    for key in ("first", "second", "third"):
        client.wait(key).check()


def test_refused_login_pauses_batch_but_fails_foreground_command(client, cli, scripted, batch):
    scripted.set_hook("session/prompt", "outage login - -32000")
    batch.write(a="say a", b="say b")
    process = batch.spawn()
    wait_until_paused(client, 2)
    refused = cli("run", "-p", "scripted", "say c", "--json")
    assert (refused.code, refused.json["error"]["code"]) == (1, "agent_login_refused")
    scripted.open_gate("login")
    assert cli("run", "-p", "scripted", "say c").code == 0
    assert process.wait() == 0


def test_commands_show_the_retry_time(client, cli):
    start_run(client, "first", "outage limit 600")
    (operation,) = wait_until_paused(client, 1)
    assert operation.retry_at == pytest.approx(time.time() + 600, abs=60)
    clock_time = time.strftime("%H:%M:%S", time.localtime(operation.retry_at))
    for arguments in (["ls"], ["show", "first"], ["top"], ["ops"], ["inspect", "first"]):
        assert f"at {clock_time}" in cli(*arguments).stdout, arguments
    (agent,) = cli("ls", "--json").json
    assert (agent["status"], agent["retry_at"]) == ("waiting", operation.retry_at)
    queues = client.daemon_status().queues
    assert (queues.waiting, queues.queued, queues.running) == (1, 0, 0)


def test_foreground_commands_print_the_wait_without_a_terminal(home, client, scripted):
    processes = []
    for key, prompt in (("first", "outage limit 600\nsay done"), ("second", "say done")):
        processes.append(home.spawn("run", "-p", "scripted", "--key", key, prompt))
        line = next(line for line in processes[-1].stderr if "[waiting]" in line)
        assert re.match(r"\[waiting\] scripted is paused: retry in .*Scripted outage", line)
    scripted.open_gate("limit")
    client.run("say done", provider="scripted", outage_timeout=0).check()
    assert [process.stdout.read() for process in processes] == ["done\n"] * 2


def test_foreground_command_prints_a_fallback_and_a_further_attempt(home, cli, scripted):
    home.add_provider("spare", scripted.command)
    scripted.queue_turn("outage limit 600")
    scripted.queue_turn("say second turn")
    scripted.queue_turn("sh touch fixed", "say third turn")
    options = "--fallback", "spare", "--attempts", 2, "--verify", "test -e fixed"
    result = cli("run", "-p", "scripted", *options, "the task")
    assert result.code == 0, result
    assert re.search(
        r"\[turn failed\] [^\n]*Scripted outage.*\[fallback\] spare takes over\nsecond turn\n"
        r"\[turn failed\] The --verify[^\n]*\n\[follow-up\] [^\n]*test -e fixed.*third turn",
        result.stderr,
        re.DOTALL,
    ), result.stderr


def test_key_takes_its_fallback_without_trying_a_paused_provider(home, client, cli, scripted):
    home.add_provider("spare", scripted.command)
    start_run(client, "first", "outage limit 600")
    wait_until_paused(client, 1)
    result = cli("run", "-p", "scripted", "--fallback", "spare", "say done")
    assert result.code == 0 and "[fallback] spare takes over\ndone" in result.stderr, result
    assert len(scripted.read_prompts()) == 2


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (["--fallback", "missing"], "provider_not_found"),
        (["--fallback", "codex:small", "--effort", "extreme"], "unsupported_option"),
        (["-p", "claude", "--agent-arg=--dangerously-skip-permissions"], "unsupported_option"),
    ],
)
def test_unusable_provider_is_refused_before_the_key_is_used(client, cli, scripted, options, code):
    result = cli("run", "-p", "scripted", *options, "--key", "k", "say done", "--json")
    assert (result.code, result.json["error"]["code"]) == (2, code)
    assert (client.ops(), scripted.read_agent_pids()) == ([], [])


def test_only_hooks_that_name_provider_events_get_them(home, client, scripted):
    home.configure(
        {
            "hooks.default.command": "cat >>default.jsonl",
            "hooks.provider.command": "cat >>provider.jsonl",
            "hooks.provider.on": ["provider_paused", "provider_resumed"],
        }
    )

    def read_notifications(name):
        path = home.path / f"{name}.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    start_run(client, "first", "outage limit 1\nsay done", env={"OPENAI_API_KEY": "secret"})
    wait_until(lambda: len(scripted.read_prompts()) >= 3, "two probes")
    scripted.open_gate("limit")
    client.wait("first").check()
    wait_until(lambda: len(read_notifications("provider")) > 1 and read_notifications("default"))
    paused, resumed = read_notifications("provider")
    assert (paused["event"], resumed["event"]) == ("provider_paused", "provider_resumed")
    assert (paused["provider"], paused["key"]) == ("scripted", "first")
    assert paused["error"]["code"] == "agent_rate_limited" and paused["retry_at"] > paused["time"]
    assert [notification["event"] for notification in read_notifications("default")] == ["settled"]


def test_key_that_arrives_during_silent_probe_is_bounded(home, client, scripted):
    home.add_provider("spare", scripted.command)
    start_run(client, "probe", "outage limit 1\nsay done")
    wait_until_paused(client, 1)
    scripted.set_hook("initialize", "gate silence")
    scripted.wait_for_gate("silence")
    scripted.set_hook("initialize")
    failed = client.run("say done", provider="scripted", outage_timeout=0.2)
    assert (failed.error.code, failed.delivered) == ("agent_rate_limited", False)
    options = {"outage_timeout": 0.2, "fallback": ["spare"]}
    assert client.run("say done", provider="scripted", **options).check().provider == "spare"


@pytest.mark.parametrize("is_resumable", [True, False])
def test_delayed_send_stops_idle_process_only_if_it_is_resumable(client, scripted, is_resumable):
    scripted.set_hook("start", *(() if is_resumable else ("forget",)))
    agent_id = client.run("say one", provider="scripted", keep=True).check().agent_id
    (pid,) = scripted.read_agent_pids()
    start_run(client, "first", "outage limit 600")
    wait_until_paused(client, 1)
    client.send(agent_id, "history", key="send", wait=False)
    wait_until_paused(client, 2)
    if is_resumable:
        wait_until(lambda: not is_alive(pid), "the idle process to exit")
    scripted.open_gate("limit")
    client.run("say done", provider="scripted", outage_timeout=0).check()
    assert "say one" in client.wait("send").check().text
    assert is_alive(pid) != is_resumable


def test_batch_with_distant_reset_probes_once_per_run(home, scripted, batch, repository):
    scripted.set_hook("session/prompt", "outage limit 86400")
    batch.write(
        "jobs = 1", **{name: {"prompt": f"say {name}", "worktree": True} for name in "abcd"}
    )
    for run_count in (1, 2):
        assert batch.cli().code == 1
        assert (len(scripted.read_prompts()), count_worktrees(home)) == (run_count, 1)
    scripted.open_gate("limit")
    assert list(batch.get_results().values()) == ["succeeded"] * 4
    assert count_worktrees(home) == 4
