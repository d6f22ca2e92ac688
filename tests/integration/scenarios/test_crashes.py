"""Turns survive a crash of any daemon process."""

import os
import signal

import pytest

from tests.support.driver import get_state
from tests.support.processes import DEADLINE_S, kill_together, wait_until

ROLES = ["supervisor", "launcher", "core", "sessions", "workspaces"]
SUCCEEDED = ("settled", "succeeded")


def build_say_steps(start, stop):
    return [f"say {index} " for index in range(start, stop)]


@pytest.mark.parametrize("killed_role", [*ROLES, "all"])
def test_turn_survives_sigkill_of_daemon_process(
    client, scripted, driver, run_in_background, killed_role
):
    script = [
        "tool one",
        *build_say_steps(0, 50),
        "gate a",
        *build_say_steps(50, 100),
        "gate b",
        "say end",
    ]
    received_events = []
    waiter = run_in_background(
        client.run, "\n".join(script), "scripted", key="k", on_event=received_events.append
    )
    scripted.wait_for_gate("a")
    role_pids = driver.get_daemon_pids()
    kill_together(role_pids.values() if killed_role == "all" else [role_pids[killed_role]])
    scripted.open_gate("a")
    scripted.wait_for_gate("b")
    scripted.open_gate("b")
    operation, expected_text = waiter.result(), "".join(f"{index} " for index in range(100)) + "end"
    assert (*get_state(operation), operation.text, operation.repeated) == (
        *SUCCEEDED,
        expected_text,
        False,
    )
    events = client.logs(operation.agent_id)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert received_events == events[received_events[0].seq - 1 : received_events[-1].seq]
    assert "".join(event.text for event in received_events if event.type == "text") == expected_text
    assert [event.type for event in events if event.type not in ("text", "status")] == [
        "turn_started",
        "tool_call",
        "tool_result",
        "turn_ended",
    ]
    assert client.run("say next", "scripted").text == "next"
    assert (len(scripted.read_agent_pids()), len(scripted.read_prompts())) == (2, 2)


@pytest.mark.parametrize("killed_role", ROLES)
def test_killed_daemon_process_restarts_automatically(client, driver, killed_role):
    client.daemon_start()
    role_pids = driver.get_daemon_pids()
    assert set(role_pids) >= set(ROLES)
    kill_together([role_pids[killed_role]])
    wait_until(lambda: driver.get_daemon_pids().keys() == role_pids.keys(), f"a new {killed_role}")
    assert client.run("say one", "scripted").text == "one"


def test_stream_is_complete_after_repeated_crashes(client, scripted, driver):
    steps = [
        step for index in range(4) for step in (f"gate {index}", "stream 5000", f"say <{index}>")
    ]
    agent_id = client.run("\n".join(steps), "scripted", key="k", wait=False).agent_id
    for index in range(4):
        scripted.wait_for_gate(str(index))
        cursor = client.logs(agent_id)[-1].seq
        sessions_pid = driver.get_daemon_pids()["sessions"]
        scripted.open_gate(str(index))
        next(client.events(agent_id, cursor, follow=True))
        kill_together([sessions_pid])
    expected_text = "".join("x" * 500_000 + f"<{index}>" for index in range(4))
    assert [
        client.wait("k").text == expected_text,
        driver.read_text(agent_id) == expected_text,
    ] == [
        True,
        True,
    ]


def test_turn_that_ends_while_daemon_is_down_keeps_result(client, scripted, driver):
    driver.run("good", then="say done\nend\nexit 0")
    driver.run("bad", then="stderr last words\nexit 7")
    driver.kill_daemon()
    scripted.open_gate("good")
    scripted.open_gate("bad")
    wait_until(lambda: not driver.get_live_pids())
    assert (*get_state(client.wait("good")), client.wait("good").text) == (*SUCCEEDED, "done")
    assert (client.wait("bad").result, client.wait("bad").exit_code) == ("failed", 7)


@pytest.mark.parametrize("stage", ["start", "session/new"])
def test_crash_during_launch_delivers_prompt_once(client, scripted, driver, stage):
    scripted.set_hook(stage, "gate g")
    client.run("say one", "scripted", key="k", wait=False)
    scripted.wait_for_gate("g")
    driver.kill_daemon()
    scripted.open_gate("g")
    assert client.wait("k").check().text == "one"
    assert len(scripted.read_agent_pids()) == len(scripted.read_prompts()) == 1


def test_crash_before_launch_preserves_request_environment(
    client, scripted, driver, process_holder
):
    client.daemon_start()
    process_holder.suspend(driver.get_daemon_pids()["sessions"])
    client.run("env MINE", "scripted", key="k", env={"MINE": "kept"}, wait=False)
    driver.kill_daemon()
    assert client.wait("k").check().text == "kept"
    assert len(scripted.read_agent_pids()) == 1


@pytest.mark.parametrize("action", ["cancel", "stop", "interrupt"])
def test_recovery_completes_undelivered_abort(client, driver, process_holder, action):
    agent_id = driver.run("k", "spawn detached")
    driver.run("child", parent="k")
    process_holder.suspend(driver.get_daemon_pids()["sessions"])
    abort = getattr(client, action)("k" if action == "cancel" else agent_id, wait=False)
    assert abort.outcome == "pending"
    driver.kill_daemon()
    assert len(driver.get_live_pids()) == 3
    client.daemon_start()
    wait_until(lambda: not driver.get_live_pids())
    assert {get_state(client.wait(key)) for key in ("k", "child")} == {("settled", "canceled")}
    assert client.wait(abort.key).outcome == "settled"


def test_deadline_and_lease_are_enforced_while_daemon_is_down(home, client, scripted, driver):
    timeout_agent_id, lease_agent_id = (client.create("scripted").agent_id for _ in range(2))
    lease_holder = home.spawn(
        "send", lease_agent_id, "gate leased", "--key", "leased", "--lease", f"{DEADLINE_S}s"
    )
    scripted.wait_for_gate("leased")
    driver.send(timeout_agent_id, "timed", "spawn detached", timeout=DEADLINE_S)
    driver.kill_daemon(lease_holder.pid)
    wait_until(lambda: not driver.get_live_pids())
    assert not client.daemon_status().running
    assert get_state(client.wait("timed")) == ("settled", "timed_out")
    assert get_state(client.wait("leased")) == ("settled", "canceled")
    assert client.wait("timed").fenced and client.wait("leased").fenced


@pytest.mark.parametrize(
    ("final_step", "exit_code"), [("exit 7", 7), ("exit 0", 0), ("close-stdout", 0)]
)
def test_agent_exit_during_turn_fails_operation(client, driver, final_step, exit_code):
    failed = client.run(f"open-tool build\nstderr last words\n{final_step}", "scripted", keep=True)
    assert (*get_state(failed), failed.delivered, failed.exit_code) == (
        "settled",
        "failed",
        True,
        exit_code,
    )
    assert f"status {exit_code}" in failed.error.message and "last words" in failed.error.message
    assert (client.show(failed.agent_id).status, driver.get_live_pids()) == ("stopped", [])


def test_agent_killed_during_turn_fails_operation(client, scripted, driver):
    driver.run("k")
    os.kill(scripted.read_agent_pids()[0], signal.SIGKILL)
    failed = client.wait("k")
    assert (*get_state(failed), failed.exit_code) == ("settled", "failed", -signal.SIGKILL)


@pytest.mark.parametrize("killed_role", ["core", "sessions", "all"])
def test_queued_prompts_survive_crash_and_run_once_in_order(
    home, client, scripted, driver, agent_id, killed_role
):
    home.configure({"limits.max_running": 1})
    driver.send(agent_id, "first")
    for index in range(4):
        client.send(agent_id, f"say {index}", key=f"k{index}", wait=False)
    client.run("say other", "scripted", key="other", wait=False)
    client.cancel("k2")
    role_pids = driver.get_daemon_pids()
    kill_together(role_pids.values() if killed_role == "all" else [role_pids[killed_role]])
    assert [agent.status for agent in client.ls()] == ["running", "queued"]
    scripted.open_gate("first")
    assert [client.wait(key).text for key in ("k0", "k1", "k3", "other")] == [*"013", "other"]
    assert [prompt for prompt in scripted.read_prompts()[1:] if prompt != "say other"] == [
        "say 0",
        "say 1",
        "say 3",
    ]


def test_permission_request_survives_crash(client, driver, agent_id):
    client.send(agent_id, "ask", key="k", wait=False)
    (permission_request,) = driver.wait_for_status(agent_id, "needs_input").questions
    driver.kill_daemon()
    client.permit(agent_id, "allow", request=permission_request.id)
    assert client.wait("k").text == "allow_once"
