"""Limits, overloads and refused logins, with the vendors' responses, on every real agent."""

import time

import pytest

from tests.real_agents.harness import mark_rows_covered, read_conformance_table, select_agents
from tests.support.processes import wait_until

HOUR_S = 3600
GATE = "until [ -e finish ]; do sleep 0.05; done"


def build_task(name):
    return f"RUN echo {name} >>effects"


def read_effects(agent):
    return (agent.cwd / "effects").read_text().split()


def count_in_last_request(model, directive):
    """How often the model saw `directive` in the last request that followed from it."""
    entry = next(
        entry
        for entry in reversed(model.log)
        if entry.kind == "tool_result" and entry.directive == directive
    )
    return entry.history.count(directive)


def use_subscription(agent):
    """Claude Code reads the headers of a usage limit only with a subscription's login."""
    if agent.name.startswith("claude"):
        agent.env["CLAUDE_CODE_OAUTH_TOKEN"] = agent.env.pop("ANTHROPIC_API_KEY")


@mark_rows_covered("outage: the task is seen once")
@pytest.mark.parametrize("ending", ["own error", "aborted retries"])
def test_prompt_that_failed_before_output_is_neither_lost_nor_doubled(agent, client, model, ending):
    kind = "usage_limit" if ending == "own error" else "disconnect"
    if agent.name == "opencode":  # it would retry those unreported, for over a minute
        kind = "login"
    for name, send_prompt in (("first", agent.run), ("later", agent.send)):
        model.start_outage(kind, HOUR_S)
        failed = send_prompt(build_task(name), key=name, outage_timeout=0)
        assert failed.error.code in (
            "agent_rate_limited",
            "agent_overloaded",
            "agent_login_refused",
        )
        client.stop(agent.id).check()
        model.end_outage()

        send_prompt(build_task(name), key=name, outage_timeout=0).check()
        assert count_in_last_request(model, build_task(name)) == 1
    assert read_effects(agent) == ["first", "later"]


@mark_rows_covered("outage after a tool call")
def test_outage_after_tool_call_does_not_repeat_it(agent, client, model):
    task = f"{build_task('once')}; {GATE}"
    agent.run(task, key="turn", outage_timeout=0, wait=False)
    wait_until(lambda: (agent.cwd / "effects").exists(), "the tool call")
    # Gemini would forget the tool call if its retries were aborted, so they continue.
    kind = {"gemini": "usage_limit", "opencode": "login"}.get(agent.name, "disconnect")
    model.start_outage(kind, HOUR_S)
    (agent.cwd / "finish").touch()
    assert client.wait("turn").result == "failed"
    model.end_outage()

    agent.run(task, key="turn", outage_timeout=0).check()
    assert read_effects(agent) == ["once"]
    assert count_in_last_request(model, task) == 1
    assert model.count(task) == 1


@mark_rows_covered("overload waited out")
def test_overload_is_waited_out_with_no_process(agent, client, model):
    model.start_outage("overload")
    agent.run(build_task("once"), key="turn", wait=False)
    if agent.has_capability("overload waited out"):
        wait_until(lambda: client.inspect("turn").retry_at, "the wait")
        assert (agent.show().status, agent.show().pids) == ("waiting", ())
    else:
        wait_until(lambda: model.count(build_task("once")) > 1, "a retry")
    model.end_outage()

    client.wait("turn").check()
    assert read_effects(agent) == ["once"]
    assert count_in_last_request(model, build_task("once")) == 1


@mark_rows_covered("reset time")
def test_reset_beyond_outage_timeout_fails_at_once(agent, client, model):
    use_subscription(agent)
    # Gemini's daily quota has no reset time.
    outage = model.start_outage("rate_limit" if agent.name == "gemini" else "usage_limit", HOUR_S)
    agent.run("SAY hello", key="turn", wait=False)
    match read_conformance_table()["reset time"][agent.name]:
        case "yes":
            message = client.wait("turn").error.message
            reset_time = time.strptime(message.split("resets at ")[1][:19], "%Y-%m-%d %H:%M:%S")
            reset_at = time.mktime(reset_time) - time.timezone
            assert reset_at == pytest.approx(outage.ends_at, abs=5)
        case "backoff":
            retry_at = wait_until(lambda: client.inspect("turn").retry_at, "the wait")
            assert retry_at < outage.ends_at - 60
        case _:
            wait_until(lambda: model.count("SAY hello"), "a model call")
            assert client.inspect("turn").retry_at is None
    client.cancel("turn")


@mark_rows_covered("billing limit", "context overflow")
def test_billing_limit_and_context_overflow_are_not_waited_for(agent, model):
    agent.create()
    for kind, code in (("billing", "agent_billing_limit"), ("context", "agent_context_overflow")):
        model.start_outage(kind)
        assert agent.send(f"SAY {kind}", timeout=120).error.code == code


@mark_rows_covered("`--fallback`")  # opencode first retries for over a minute
def test_fallback_finishes_the_task(agent, prepare_agent, model):
    fallback = "claude" if "codex" in agent.name or agent.name == "gemini" else "codex"
    agent.env |= prepare_agent(fallback).env
    model.start_outage(
        "usage_limit", unaffected_api="anthropic" if fallback == "claude" else "openai"
    )
    operation = agent.run(build_task("once"), fallback=[fallback]).check()
    assert operation.provider == fallback
    assert read_effects(agent) == ["once"]


@select_agents("claude", "codex")
def test_retry_after_is_waited_out(agent, model):
    model.start_outage("rate_limit", 10)
    agent.run(build_task("once")).check()
    assert read_effects(agent) == ["once"]
