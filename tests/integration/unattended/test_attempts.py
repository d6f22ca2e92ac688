"""`attempts`: a failed check goes back to the same conversation, at most once."""

import pytest

from tests.integration.workspaces.repository import commit_files, run_git
from tests.support.driver import Driver, get_state
from tests.support.usage_steps import format_cost_step, sum_costs

VERIFY = "echo 1 test failed; test -e fixed"


@pytest.fixture
def driver(client, scripted):
    return Driver(client, scripted)


def test_failed_check_is_sent_to_same_process(client, scripted, driver):
    scripted.set_hook("start", "forget")
    prompt = "next sh touch fixed;; say second\nsay first"
    operation = client.run(prompt, "scripted", verify=VERIFY, attempts=3).check()
    assert (operation.text, operation.attempt_count) == ("second", 2)
    _, feedback = scripted.read_prompts()
    assert VERIFY in feedback
    assert len(scripted.read_agent_pids()) == 1
    assert not driver.get_live_pids()


def test_last_attempt_decides_result(home, client, scripted, driver):
    operation = client.run("say no", "scripted", key="k", verify=VERIFY, attempts=3)
    assert (operation.error.code, operation.attempt_count) == ("verify_failed", 3)
    assert not driver.get_live_pids()
    assert client.run("say no", "scripted", key="k", verify=VERIFY, attempts=3).repeated
    assert len(scripted.read_prompts()) == 3


def test_send_keeps_its_position_between_attempts(client, scripted, driver):
    agent_id = client.create("scripted").check().agent_id
    driver.send(agent_id, "k", "next sh touch fixed", verify=VERIFY, attempts=2)
    client.send(agent_id, "say later", key="later", wait=False)
    assert driver.finish("k").check().attempt_count == 2
    assert client.wait("later").check().attempt_count == 1
    assert scripted.read_prompts()[2] == "say later"
    assert len(driver.get_live_pids()) == 1


def test_follow_up_survives_daemon_crash_and_is_delivered_once(client, scripted, driver):
    prompt = "next gate second;; sh touch fixed\nsay first"
    client.run(prompt, "scripted", key="k", verify=VERIFY, attempts=5, wait=False)
    scripted.wait_for_gate("second")
    driver.kill_daemon()
    pending = client.inspect("k")
    assert (*get_state(pending), pending.attempt_count) == ("pending", None, 2)
    scripted.open_gate("second")
    client.wait("k").check()
    assert len(scripted.read_prompts()) == 2


@pytest.mark.parametrize("action", ["cancel", "stop", "interrupt"])
def test_abort_during_follow_up_ends_all_attempts(client, scripted, driver, action):
    prompt = "next gate second\nsay first"
    operation = client.run(prompt, "scripted", key="k", verify=VERIFY, attempts=5, wait=False)
    scripted.wait_for_gate("second")
    getattr(client, action)("k" if action == "cancel" else operation.agent_id)
    assert get_state(client.wait("k")) == ("settled", "canceled")
    assert len(scripted.read_prompts()) == 2
    assert not driver.get_live_pids()


def test_usage_is_summed_and_one_budget_covers_all_attempts(home, client, scripted):
    home.configure({"providers.scripted.reports_cost": True})
    steps = [f"next {format_cost_step(total_usd)}" for total_usd in (0.75, 1.25)]
    prompt = "\n".join([*steps, format_cost_step(0.25)])
    operation = client.run(prompt, "scripted", verify=VERIFY, attempts=9, budget=1)
    assert (operation.result, operation.usage.cost_usd) == ("over_budget", 1.25)
    assert sum_costs(client) == 1.25
    assert len(scripted.read_prompts()) == 3


def test_changes_are_compared_with_repository_before_first_turn(home, client):
    run_git(home.work, "init", "-q")
    commit_files(home.work, {"file": "text"})
    verify = "test -e ../checked || { touch ../checked; false; }"
    operation = client.run(
        "tool edit\nsh touch new", "scripted", verify=verify, require_changes=True, attempts=2
    )
    assert operation.check().attempt_count == 2


def test_logs_print_the_output_of_each_failed_check_once(client, cli):
    client.run("say done", "scripted", key="k", verify="echo $((6 * 7))-broken; false", attempts=2)
    log = cli("logs", "k").stdout
    assert log.count("42-broken") == 2
    assert log.count("[turn failed] The --verify command exited with status 1.\n") == 2
