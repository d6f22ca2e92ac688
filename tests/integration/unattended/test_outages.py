"""An operation waits out an outage, falls back, or fails so that a repeat can continue it."""

import time
from pathlib import Path

import pytest

from corral.actors.daemon.embedded import run_embedded_daemon
from corral.actors.fence.follow_ups import CONTINUE_PROMPT
from corral.actors.runtime.clock import load_shared_clock
from corral.protocol.storage.home import Home
from tests.integration.hub.conftest import fleet, host, hub
from tests.integration.workspaces.repository import commit_files, run_git
from tests.support.clock import JumpingClock
from tests.support.driver import Driver, get_state
from tests.support.processes import DEADLINE_S, wait_until
from tests.support.usage_steps import format_cost_step, sum_costs

__all__ = ["fleet", "host", "hub"]

SHORT_OUTAGE = "say began\nsh echo once >> effects\noutage limit 1\nsay done"
LONG_OUTAGE = SHORT_OUTAGE.replace("limit 1", "limit 600")


@pytest.fixture
def driver(client, scripted):
    return Driver(client, scripted)


@pytest.fixture
def repository(home):
    run_git(home.work, "init", "-q")
    commit_files(home.work, {"file": "text"})


@pytest.fixture
def backup(home, scripted):
    home.add_provider("backup", scripted.command)


def wait_for_retry_time(client, key="k"):
    def get_waiting_operation():
        operation = client.inspect(key)
        return operation if operation.retry_at else None

    return wait_until(get_waiting_operation, f"{key!r} to wait")


def start_waiting(client, prompt=LONG_OUTAGE, **options):
    client.run(prompt, "scripted", key="k", wait=False, **options)
    return wait_for_retry_time(client)


def test_conversation_continues_after_crash_with_callers_environment(
    home, client, scripted, driver
):
    prompt = f"{SHORT_OUTAGE}\nenv SECRET"
    start_waiting(client, prompt, env={"SECRET": "kept"})
    driver.kill_daemon()
    scripted.open_gate("limit")
    operation = client.wait("k").check()
    assert operation.text.endswith("kept")
    assert (operation.attempt_count, operation.retry_at) == (1, None)
    first, *follow_ups = scripted.read_prompts()
    assert (first, set(follow_ups)) == (prompt, {CONTINUE_PROMPT})
    assert (home.work / "effects").read_text() == "once\n"


def test_started_and_delayed_work_continues_after_reboot(
    home, client, scripted, driver, repository
):
    options = {"worktree": True, "env": {"SECRET": "kept"}, "outage_timeout": 3600}
    prompt = f"{LONG_OUTAGE}\nenv SECRET"
    waiting = start_waiting(client, prompt, **options)
    client.run("env SECRET", "scripted", key="delayed", wait=False, **options)
    wait_for_retry_time(client, "delayed")
    driver.kill_daemon()
    scripted.open_gate("limit")
    clock = JumpingClock("the next boot", load_shared_clock(Home(home).run).offset)
    clock.jump(700)
    with run_embedded_daemon(Home(home), clock):
        assert client.wait("k").check().text.endswith("kept")
        assert client.wait("delayed").check().text == "kept"
    assert scripted.read_prompts() == [prompt, CONTINUE_PROMPT, "env SECRET"]
    assert Path(waiting.cwd, "effects").read_text() == "once\n"


def test_wait_holds_no_process_and_no_slot(home, client, driver, backup):
    home.configure({"limits.max_running": 1})
    operation = start_waiting(client, keep=True, idle_timeout=0.01)
    assert (*get_state(operation), operation.delivered) == ("pending", None, True)
    assert operation.error.code == "agent_rate_limited"
    assert operation.error.message.endswith("Scripted outage.")
    assert operation.retry_at == pytest.approx(time.time() + 600, abs=60)
    assert client.show(operation.agent_id).status == "waiting"
    assert not driver.get_live_pids()
    client.run("say other", "backup").check()
    assert client.inspect("k") == operation


@pytest.mark.parametrize("action", ["cancel", "stop", "interrupt", "archive"])
def test_abort_ends_wait_and_keeps_worktree(client, scripted, repository, action):
    waiting = start_waiting(client, worktree=True)
    getattr(client, action)("k" if action == "cancel" else waiting.agent_id)
    operation = client.wait("k")
    assert (operation.result, operation.delivered, operation.retry_at) == ("canceled", True, None)
    assert Path(operation.cwd, "effects").exists()
    assert client.run(LONG_OUTAGE, "scripted", key="k", worktree=True).result == "canceled"
    assert len(scripted.read_prompts()) == 1


def test_cancel_rolls_back_worktree_if_no_prompt_was_delivered(client, scripted, repository):
    scripted.set_hook("session/new", "outage limit 600")
    waiting = start_waiting(client, "say done", worktree=True)
    operation = client.cancel("k")
    assert (operation.result, operation.delivered, operation.agent_id) == ("canceled", False, None)
    assert not Path(waiting.cwd).exists()


@pytest.mark.parametrize("limits", [{"outage_timeout": 60}, {"timeout": 60}, {"outage_timeout": 0}])
def test_distant_reset_fails_at_once_and_repeat_continues(client, scripted, repository, limits):
    options = {"key": "k", "worktree": True, **limits}
    failed = client.run(LONG_OUTAGE, "scripted", **options)
    assert (failed.result, failed.error.code) == ("failed", "agent_rate_limited")
    assert "It resets at 20" in failed.error.message
    scripted.open_gate("limit")
    operation = client.run(LONG_OUTAGE, "scripted", **options).check()
    assert (operation.agent_id, operation.cwd) == (failed.agent_id, failed.cwd)
    assert Path(operation.cwd, "effects").read_text() == "once\n"
    assert client.run(LONG_OUTAGE, "scripted", **options).repeated
    assert scripted.read_prompts() == [LONG_OUTAGE, CONTINUE_PROMPT]


def test_repeat_has_new_deadline_and_archives_its_worktree(client, scripted, repository):
    options = {"key": "k", "worktree": True, "archive": True}
    assert client.run(LONG_OUTAGE, "scripted", timeout=DEADLINE_S, **options).result == "failed"
    deadline = client.inspect("k").started_at + DEADLINE_S
    wait_until(lambda: time.time() > deadline, "the first deadline")
    scripted.open_gate("limit")
    assert client.run(LONG_OUTAGE, "scripted", **options).check().worktree_archived


def test_send_fails_when_outage_timeout_expires_and_repeat_continues(client, scripted):
    agent_id, prompt = client.create("scripted").check().agent_id, "say a\noutage limit -\nsay b"
    failed = client.send(agent_id, prompt, key="k", outage_timeout=0.5)
    assert "outlasted --outage-timeout" in failed.error.message
    scripted.open_gate("limit")
    assert client.send(agent_id, prompt, key="k").check().text == "b"
    assert scripted.read_prompts() == [prompt, CONTINUE_PROMPT]


def test_kept_agent_that_cannot_resume_keeps_its_process_through_wait(client, scripted):
    scripted.set_hook("start", "forget")
    agent_id = client.create("scripted").check().agent_id
    client.send(agent_id, SHORT_OUTAGE, key="k", wait=False)
    wait_for_retry_time(client)
    scripted.open_gate("limit")
    assert client.wait("k").check().text == "done"
    assert len(scripted.read_agent_pids()) == 1


def test_kept_agent_that_cannot_resume_exits_before_fallback(client, scripted, driver, backup):
    scripted.set_hook("start", "forget")
    scripted.queue_turn("say began", "outage limit 600")
    operation = client.run("say done", "scripted", keep=True, fallback=["backup"]).check()
    assert (operation.provider, len(driver.get_live_pids())) == ("backup", 1)


def test_repeat_names_its_request_if_agent_has_had_later_prompts(client, scripted):
    failed = client.run(LONG_OUTAGE, "scripted", key="k", outage_timeout=0)
    scripted.open_gate("limit")
    client.send(failed.agent_id, "say other").check()
    client.run(LONG_OUTAGE, "scripted", key="k").check()
    assert scripted.read_prompts()[2].endswith(repr(LONG_OUTAGE))


def test_refused_login_fails_at_once(client):
    operation = client.run("outage login - -32000", "scripted")
    assert (operation.result, operation.error.code) == ("failed", "agent_login_refused")


def test_fallback_takes_over_workspace_and_title(client, scripted, driver, repository, backup):
    scripted.queue_turn("sh touch begun", "say half is done", "outage limit 600")
    prompt = "sh ls begun"
    operation = client.run(prompt, "scripted", worktree=True, title="t", fallback=["backup"])
    assert (operation.check().provider, operation.text) == ("backup", "begun\n")
    assert client.show("t").id == operation.agent_id
    assert [agent.provider for agent in client.ls()] == ["scripted", "backup"]
    _, handover = scripted.read_prompts()
    assert handover.startswith(prompt)
    assert handover.endswith("half is done")
    assert not driver.get_live_pids()


def test_delayed_work_falls_back_without_starting(client, scripted, backup):
    start_waiting(client)
    operation = client.run("say done", "scripted", fallback=["backup"]).check()
    assert operation.provider == "backup"
    assert scripted.read_prompts() == [LONG_OUTAGE, "say done"]
    assert len(client.ls()) == 2


def test_archive_after_fallback_includes_first_agent(client, scripted, repository, backup):
    scripted.queue_turn("say began", "outage limit 600")
    options = {"worktree": True, "archive": True, "fallback": ["backup"], "outage_timeout": 0}
    assert client.run("say done", "scripted", **options).check().worktree_archived
    assert not client.ls()


def test_last_fallback_waits(client, backup):
    operation = start_waiting(client, fallback=["backup"])
    assert operation.provider == "backup"
    assert client.cancel("k").result == "canceled"


def test_hub_shows_wait_of_its_host(hub, host):
    operation = start_waiting(hub, host="h")
    assert (operation.provider, operation.error.code) == ("scripted", "agent_rate_limited")
    assert [listed.retry_at for listed in hub.ops()] == [operation.retry_at]
    assert get_state(hub.cancel("k")) == ("settled", "canceled")


def test_repeat_through_hub_continues_and_counts_usage_once(hub, host, scripted):
    host.home.configure({"providers.scripted.reports_cost": True})
    prompt = f"say a\n{format_cost_step(0.25)}\noutage limit 600\n{format_cost_step(0.75)}"
    options = {"key": "k", "host": "h", "outage_timeout": 0}
    failed = hub.run(prompt, "scripted", **options)
    assert failed.error.code == "agent_rate_limited"
    scripted.open_gate("limit")
    operation = hub.run(prompt, "scripted", **options).check()
    assert operation.agent_id == failed.agent_id
    assert scripted.read_prompts() == [prompt, CONTINUE_PROMPT]
    wait_until(lambda: sum(row.turns for row in hub.usage()) == 2, "both usage rows")
    assert sum_costs(hub) == sum_costs(host.client) == operation.usage.cost_usd


def test_hub_follows_fallback_and_attempts(hub, host, scripted):
    run_git(host.root, "init", "-q")
    host.home.add_provider("backup", scripted.command)
    scripted.queue_turn("say began", "outage limit 600")
    options = {"title": "t", "fallback": ["backup"], "require_changes": True, "attempts": 2}
    operation = hub.run(
        "next tool edit;; sh touch new\nsay done", "scripted", host="h", **options
    ).check()
    assert (operation.provider, operation.attempt_count) == ("backup", 2)
    assert hub.show("t").id == operation.agent_id


def test_daemon_stop_cancels_wait_and_restart_does_not(client):
    waiting = start_waiting(client)
    client.daemon_restart()
    assert client.inspect("k") == waiting
    client.daemon_stop()
    assert get_state(client.wait("k")) == ("settled", "canceled")
