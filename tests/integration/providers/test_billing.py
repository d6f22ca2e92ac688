"""Price tiers, slow price lookups and unprompted turns."""

import os
import random
import signal
import threading

import genai_prices
import pytest

from corral.protocol.storage.home import Home
from tests.support.processes import DEADLINE_S, kill_together, wait_until
from tests.support.usage_steps import format_call_step, format_cost_step, sum_costs

GATED_IMPORT = """
import os, sys, time
def block_import(event, arguments):
    while event == "import" and arguments[0] == "genai_prices" and not os.path.exists({gate!r}):
        time.sleep(0.01)
sys.addaudithook(block_import)
"""


@pytest.fixture
def cost_reporting(home):
    home.configure({"providers.scripted.reports_cost": True})


@pytest.fixture
def price_gate(home, tmp_path):
    """A daemon whose price lookups block until the returned file exists."""
    gate, directory = tmp_path / "price-gate", tmp_path / "python"
    directory.mkdir()
    (directory / "sitecustomize.py").write_text(GATED_IMPORT.format(gate=str(gate)))
    home.configure({"stop.interrupt_grace": "100ms", "stop.kill_grace": "500ms"})
    home.json("daemon", "start", env={"PYTHONPATH": str(directory)})
    yield gate
    gate.touch()


def build_unprompted_turn(*steps, first_step="say done"):
    """A prompt whose `steps` run after its answer, once the gate `later` is open."""
    return "\n".join([first_step, "end end_turn", "gate later", "say unprompted", *steps])


@pytest.mark.parametrize("seed", range(2))
def test_each_call_is_priced_at_its_own_model_and_tier(client, seed):
    rng, steps, expected_usd = random.Random(seed), [], 0
    for _ in range(30):
        model = rng.choice(["gpt-5.5", "gemini-2.5-pro"])
        inputs = rng.choice([10, 150_000, 200_000, 200_001, 271_999, 272_000, 272_001, 400_000])
        outputs, cached = rng.randrange(5000), rng.randrange(inputs)
        steps.append(format_call_step(inputs, outputs, cached, model=model))
        usage = genai_prices.Usage(
            input_tokens=inputs, output_tokens=outputs, cache_read_tokens=cached
        )
        expected_usd += float(genai_prices.calc_price(usage, model).total_price)
    done = client.run("\n".join(steps), "scripted").check()
    assert done.usage.cost_usd == pytest.approx(expected_usd)


def test_finished_run_waits_for_price_beyond_stop_timeout(price_gate, client):
    assert client.run("say free", "scripted", model="gpt-5.5").check().usage.cost_usd is None
    options = {"model": "gpt-5.5", "verify": "true", "stall_timeout": DEADLINE_S}
    # Past the stall timeout and the bound of 1.7 s.
    timer = threading.Timer(DEADLINE_S + 1.5, price_gate.touch)
    timer.start()
    try:
        done = client.run(format_call_step(1000), "scripted", **options)
    finally:
        timer.cancel()
    assert (done.outcome, done.result) == ("settled", "succeeded")
    assert done.usage.cost_usd > 0


def test_unprompted_turn_is_billed_to_previous_operation(client, scripted):
    prompt = build_unprompted_turn(format_cost_step(3), first_step=format_cost_step(1))
    agent = client.run(prompt, "scripted", key="first", keep=True).agent_id
    scripted.open_gate("later")
    wait_until(lambda: sum_costs(client, key="first") == 3)
    assert client.send(agent, format_cost_step(3.5), key="next").usage.cost_usd == 0.5
    assert (sum_costs(client, key="first"), client.show(agent).usage.cost_usd) == (3, 3.5)


@pytest.mark.parametrize("budget_owner", ["turn", "parent"])
def test_unprompted_turn_over_budget_stops_agent(
    cost_reporting, client, scripted, driver, budget_owner
):
    client.group("parent", budget=1 if budget_owner == "parent" else None)
    prompt = build_unprompted_turn(format_cost_step(5), first_step=format_cost_step(0.1))
    options = {"keep": True, "parent": "parent", "budget": 1 if budget_owner == "turn" else None}
    agent = client.run(prompt, "scripted", key="turn", **options).check().agent_id
    scripted.open_gate("later")
    driver.wait_for_status(agent, "stopped")
    assert client.inspect(budget_owner).fenced
    assert sum_costs(client, key="parent") == 5


def test_rejected_send_is_not_billed_for_unprompted_turn(
    cost_reporting, home, client, scripted, driver
):
    prompt = build_unprompted_turn(format_cost_step(2), first_step=format_cost_step(0.1))
    agent = client.run(prompt, "scripted", key="first", keep=True, budget=1).check().agent_id
    home.configure({"providers.scripted.reports_cost": False})
    assert client.send(agent, "say no", budget=1).error.code == "budget_unpriced"
    scripted.open_gate("later")
    driver.wait_for_status(agent, "stopped")
    assert sum_costs(client, key="first") == 2


def test_bill_survives_daemon_crash_after_agent_exit(home, client, scripted, driver):
    prompt = build_unprompted_turn(format_cost_step(2), "exit 0")
    agent = client.run(prompt, "scripted", key="k", keep=True).agent_id
    pids = driver.get_daemon_pids()
    os.kill(pids["core"], signal.SIGSTOP)  # so the journal cannot get the bill
    scripted.open_gate("later")
    log = Home(home.path).get_event_log_path(agent)
    wait_until(lambda: b'"status":"stopped"' in log.read_bytes())
    kill_together(pids.values())
    wait_until(lambda: sum_costs(client, key="k") == 2)
    wait_until(lambda: not list(Home(home.path).keepers.glob(f"session-{agent}*")))
