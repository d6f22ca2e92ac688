"""An outcome that cannot be determined stays `unknown` until a user resolves it."""

import json

import pytest

from tests.support.driver import UNKNOWN, expect_error, get_state
from tests.support.processes import kill_together


@pytest.fixture
def lost_agent_id(containment, driver):
    """The id of the agent of key "k", killed with its keeper and the daemon during a turn."""
    agent_id = driver.run("k")
    driver.reboot(agent_id)
    return agent_id


def test_possibly_executed_prompt_stays_unknown(home, client, scripted, driver, lost_agent_id):
    for _ in range(2):
        repeat = client.run(scripted.read_prompts()[0], "scripted", key="k")
        assert (*get_state(repeat), repeat.error.code, repeat.delivered) == (
            "unknown",
            None,
            UNKNOWN,
            True,
        )
        assert client.cancel("k").outcome == client.inspect("k").outcome == "unknown"
        driver.kill_daemon()
    assert home.json("wait", "k", code=3)["error"]["code"] == UNKNOWN
    assert client.send(lost_agent_id, "say next").error.code == UNKNOWN
    assert len(scripted.read_agent_pids()) == len(scripted.read_prompts()) == 1


@pytest.mark.parametrize("resolution", ["succeeded", "failed"])
def test_resolve_settles_key_permanently_and_unblocks_agent(
    client, scripted, lost_agent_id, resolution
):
    assert client.wait("k").outcome == "unknown"
    assert get_state(client.resolve("k", resolution)) == ("settled", resolution)
    client.daemon_restart()
    assert get_state(client.resolve("k", resolution)) == ("settled", resolution)
    opposite_resolution = "failed" if resolution == "succeeded" else "succeeded"
    assert expect_error(client.resolve, "k", opposite_resolution).code == "nothing_to_resolve"
    assert get_state(client.run(scripted.read_prompts()[0], "scripted", key="k")) == (
        "settled",
        resolution,
    )
    assert "gate k" in client.send(lost_agent_id, "history").check().text
    assert len(scripted.read_prompts()) == 2


def test_resolve_rejects_outcome_that_is_not_unknown(client, driver):
    driver.run("running")
    client.run("say one", "scripted", key="done")
    for key in ("running", "done", "never seen"):
        assert expect_error(client.resolve, key, "failed").code == "nothing_to_resolve"
    assert driver.finish("running").result == client.wait("done").result == "succeeded"


def test_another_key_cannot_resend_message_with_unknown_outcome(client, scripted, driver, agent_id):
    driver.send(agent_id, "k", message_id="m")
    driver.reboot(agent_id)
    assert client.send(agent_id, scripted.read_prompts()[0], message_id="m").error.code == UNKNOWN
    client.resolve("k", "succeeded")
    assert client.send(agent_id, scripted.read_prompts()[0], message_id="m").result == "succeeded"
    assert client.send(agent_id, "say next").text == "next"
    assert len(scripted.read_prompts()) == 2


def test_prompts_queued_behind_unknown_turn_wait_for_resolve(
    home, client, scripted, driver, agent_id
):
    home.configure({"limits.max_running": 1})
    driver.send(agent_id, "k")
    client.send(agent_id, "say next", key="next", wait=False)
    driver.reboot(agent_id)
    assert client.wait("k").outcome == "unknown"
    assert client.run("say other", "scripted").text == "other"
    assert (client.inspect("next").outcome, len(scripted.read_prompts())) == ("pending", 2)
    client.resolve("k", "failed")
    assert client.wait("next").text == "next"


def test_unknown_child_keeps_canceled_parent_unknown(client, driver):
    driver.run("parent")
    driver.reboot(driver.run("child", parent="parent"))
    assert client.wait("child").outcome == "unknown"
    canceled = client.cancel("parent")
    assert canceled.outcome == "unknown" and "'child'" in canceled.error.message
    client.resolve("child", "failed")
    assert get_state(client.inspect("parent")) == ("settled", "canceled")


def test_killed_keeper_fails_turn_with_cgroup_and_is_unknown_without(
    containment, client, scripted, driver
):
    """A cgroup confirms that all orphans have exited. Without one, detached ones may survive."""
    escaping_steps = ["spawn detached", "spawn forker"] if containment == "cgroup" else []
    agent_id = driver.run("k", "ignore eof", "spawn stubborn", *escaping_steps)
    kill_together([client.show(agent_id).keeper_pid])
    operation = client.wait("k")
    assert driver.get_live_pids() == []
    if containment == "cgroup":
        assert (*get_state(operation), operation.error.code) == ("settled", "failed", "keeper_lost")
    else:
        assert (*get_state(operation), operation.error.code) == ("unknown", None, UNKNOWN)
        assert client.stop(agent_id).outcome == "unknown"
        assert client.send(agent_id, "say next").error.code == UNKNOWN
        assert len(scripted.read_agent_pids()) == 1
        client.resolve("k", "failed")
    assert client.send(agent_id, "say next").text == "next"


@pytest.mark.parametrize("containment", ["subreaper"], indirect=True)
def test_idle_agent_with_lost_keeper_rejects_work_until_resolved(
    containment, home, client, scripted, driver, agent_id
):
    kill_together([client.show(agent_id).keeper_pid])
    driver.wait_for_status(agent_id, "quarantined")
    for rejected in (
        client.send(agent_id, "say hi", key="hi"),
        client.archive(agent_id, key="archive"),
    ):
        assert (*get_state(rejected), rejected.error.code) == (
            "settled",
            "failed",
            "agent_quarantined",
        )
    assert home.json("daemon", "stop", code=3)["unaccounted"] == [agent_id]
    assert scripted.read_prompts() == []

    client.daemon_start()
    driver.wait_for_status(agent_id, "quarantined")
    findings = json.loads(home.cli("doctor", "--json").stdout)["findings"]
    (suggested_commands,) = next(
        finding["commands"] for finding in findings if finding.get("subject") == agent_id
    )
    assert [home.cli(*command.split()[1:]).code for command in suggested_commands.split(";")] == [
        3,
        0,
    ]
    assert client.send(agent_id, "say hi", key="hi").text == "hi"
    client.archive(agent_id, key="archive").check()
    assert client.show(agent_id).status == "archived"
