"""Tokens, cost and budgets."""

import json

import pytest

from corral.protocol.api.results import Usage
from tests.support.processes import read_proc_file

PRICES = {"input": 2.0, "output": 10.0, "cache_read": 0.2, "cache_write": 2.5}


@pytest.fixture
def model_prices(home):
    home.configure({f"prices.m.{name}": rate for name, rate in PRICES.items()})


def format_end_step(**usage):
    return f"end end_turn {json.dumps({'usage': usage})}"


def format_call_step(inputs, outputs=0, **fields):
    usage = {"inputTokens": inputs, "outputTokens": outputs}
    return f"update {json.dumps({'sessionUpdate': 'token_usage', 'usage': usage, **fields})}"


def format_cost_step(amount):
    cost = {"amount": amount, "currency": "USD"}
    return f"update {json.dumps({'sessionUpdate': 'usage_update', 'cost': cost})}"


@pytest.mark.parametrize("reported_input", [1000, 500], ids=["as in ACP", "as in opencode"])
def test_cached_tokens_use_cache_prices(model_prices, client, reported_input):
    cache = {"cachedReadTokens": 400, "cachedWriteTokens": 100}
    prompt = format_end_step(inputTokens=reported_input, outputTokens=50, totalTokens=1050, **cache)
    done = client.run(prompt, "scripted", model="m").check()
    assert done.usage == Usage(1000, 50, (500 * 2 + 400 * 0.2 + 100 * 2.5 + 50 * 10) / 1e6)
    *_, usage, ended = (event for event in client.logs(done.agent_id) if event.type != "status")
    assert (usage.data["cost_usd"], usage.data["model"]) == (done.usage.cost_usd, "m")
    assert ended.type == "turn_ended"


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "anthropic/claude-sonnet-4-5"])
def test_published_price_lookup_imports_nothing_into_daemon(client, driver, model):
    cache = {"cachedReadTokens": 40, "cachedWriteTokens": 10}
    done = client.run(
        format_end_step(inputTokens=150, outputTokens=20, **cache), "scripted", model=model
    )
    assert done.usage.cost_usd == 0.0006495  # as Claude Code itself prices that call
    assert not any(
        b"pydantic" in read_proc_file(pid, "maps") for pid in driver.get_daemon_pids().values()
    )


def test_configured_price_overrides_reported_cost(model_prices, client):
    prompt = "\n".join([format_call_step(1_000_000), format_cost_step(7)])
    assert client.run(prompt, "scripted", model="m").usage.cost_usd == 2
    assert client.run(prompt, "scripted", model="claude-sonnet-4-5").usage.cost_usd == 7


@pytest.mark.parametrize(("after_resume", "cost"), [(3.5, 0.5), (0.25, 0.25)])
def test_cost_is_per_turn_whether_or_not_total_resets_on_resume(client, driver, after_resume, cost):
    agent = client.create("scripted").agent_id
    assert [client.send(agent, format_cost_step(amount)).usage.cost_usd for amount in (1, 3)] == [
        1,
        2,
    ]
    client.stop(agent, force=True)
    driver.kill_daemon()
    assert client.send(agent, format_cost_step(after_resume)).usage.cost_usd == cost
    assert client.show(agent).usage.cost_usd == 3 + cost


def test_adopted_conversation_history_is_not_charged(client):
    earlier = client.run(format_cost_step(5), "scripted")
    session_id = client.show(earlier.agent_id).session_id
    agent = client.create("scripted", resume_session=session_id).check().agent_id
    assert [client.send(agent, format_cost_step(amount)).usage.cost_usd for amount in (6, 8)] == [
        None,
        2,
    ]


def test_canceled_turn_keeps_usage_after_daemon_crash(model_prices, client, driver):
    driver.run("k", format_call_step(1_000_000), format_call_step(500_000), model="m")
    driver.kill_daemon()
    assert client.cancel("k", force=True).usage == Usage(1_500_000, 0, 3)


@pytest.mark.parametrize("count", [-1, 1.5, "7", True, 1e300])
def test_invalid_token_count_fails_turn(client, count):
    failed = client.run(format_end_step(inputTokens=count, outputTokens=1), "scripted")
    assert (failed.result, failed.error.code, failed.usage) == ("failed", "agent_error", Usage())


@pytest.mark.parametrize("report", ["", format_end_step(totalTokens=9000), format_cost_step(0)])
def test_turn_without_usage_has_null_cost_and_fails_only_under_budget(
    model_prices, home, client, report
):
    prompt, options = f"say hello\n{report}", {"model": "m", "verify": "touch verified"}
    failed = client.run(prompt, "scripted", budget=1, **options)
    assert (failed.result, failed.text, failed.usage.cost_usd) == ("failed", "hello", None)
    assert "no usage" in failed.error.message
    assert not (home.work / "verified").exists()
    assert client.run(prompt, "scripted", **options).check().usage.cost_usd is None


def test_usage_is_summed_by_provider_model_agent_and_tree(model_prices, home, client):
    agent = client.run(format_call_step(1_000_000), "scripted", model="m", key="parent").agent_id
    client.send(agent, format_call_step(500_000, 100_000))
    client.run(format_call_step(7, 8), "scripted", model="unheard-of", parent="parent")

    def get_rows(**filters):
        return [
            (row.model, row.turns, row.input_tokens, row.cost_usd)
            for row in client.usage(**filters)
        ]

    assert get_rows() == [("m", 2, 1_500_000, 4), ("unheard-of", 1, 7, None)]
    assert get_rows(agent=agent) == get_rows()[:1]
    assert get_rows(key="parent") == [("m", 1, 1_000_000, 2), ("unheard-of", 1, 7, None)]
    assert get_rows(since="2999-01-01") == []
    result = home.cli("usage")
    assert result.stdout.split()[-5:] == ["total", "3", "1,500,007", "100,008", "4.0000"]
    assert "no known price: 1" in result.stderr


def test_unpriced_model_has_null_cost_and_rejects_budget(client, scripted):
    for model in ("unheard-of", None):
        refused = client.run("say hello", "scripted", model=model, budget=1)
        assert (refused.error.code, refused.delivered) == ("budget_unpriced", False)
    assert scripted.read_agent_pids() == []
    assert client.run(
        format_call_step(5, 6), "scripted", model="unheard-of"
    ).check().usage == Usage(5, 6, None)


def test_unpriced_budget_prevents_prompt_to_live_agent(client, scripted):
    agent = client.create("scripted").agent_id
    assert client.send(agent, "say hello", budget=1).error.code == "budget_unpriced"
    assert scripted.read_prompts() == []
    assert client.send(agent, "say hello").text == "hello"


def test_turn_ends_at_first_report_over_budget(model_prices, client, driver):
    prompt = "\n".join([format_call_step(400_000), format_call_step(400_000), "escape"])
    operation = client.run(prompt, "scripted", model="m", budget=1)
    assert (operation.outcome, operation.result, operation.usage.cost_usd) == (
        "settled",
        "over_budget",
        1.6,
    )
    assert driver.get_live_pids() == []


def test_reports_cost_provider_needs_no_price_but_must_report_cost(home, client):
    home.configure({"providers.scripted.reports_cost": True})
    assert client.run(format_cost_step(0.5), "scripted", budget=1).result == "succeeded"
    assert client.run(f"{format_cost_step(2)}\nhold", "scripted", budget=1).result == "over_budget"
    assert "no usage" in client.run("say free", "scripted", budget=1).error.message


def test_budget_includes_child_operations(model_prices, client, driver):
    driver.run("parent", format_call_step(300_000), model="m", budget=1)
    assert client.run("say x", "scripted", parent="parent").error.code == "budget_unpriced"
    assert client.exec(["true"], parent="parent").result == "succeeded"
    client.run(f"{format_call_step(300_000)}\nhold", "scripted", model="m", parent="parent")
    assert client.wait("parent").result == "over_budget"


def test_canceled_agent_is_not_running_during_price_lookup(client, scripted):
    prompt = f"{format_call_step(100, model='claude-sonnet-4-5')}\ngate spent"
    client.run(prompt, "scripted", key="k", wait=False)
    scripted.wait_for_gate("spent")
    canceled = client.cancel("k", force=True)
    assert canceled.usage.cost_usd
    statuses = [event.status for event in client.logs("k") if event.type == "status"]
    assert "running" not in statuses[statuses.index("cancelling") :]
