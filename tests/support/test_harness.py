"""Tests of the harness, on which the results of other tests depend."""

import json
import time

import pytest

from tests.support.acp_peer import AcpPeer
from tests.support.home import ScratchHome
from tests.support.processes import is_alive, wait_until


@pytest.fixture
def agent(scripted, tmp_path):
    with AcpPeer(scripted.command, tmp_path) as peer:
        peer.open()
        yield peer


@pytest.mark.parametrize("kind", ["detached", "stubborn", "stopped", "forker", "stdout"])
def test_leaked_process_fails_test_and_is_killed(agent, scripted, kind):
    agent.prompt(f"spawn {kind}")
    agent.process.kill()
    with pytest.raises(AssertionError, match=f"leaked.* {kind} "):
        ScratchHome(scripted.state_directory.parent).close(timeout_s=0)
    assert not any(map(is_alive, scripted.read_child_pids()))


def test_gate_blocks_turn_until_opened(agent, scripted):
    agent.start_prompt("say a\ngate g\nsh printf b\na tag")
    scripted.wait_for_gate("g")
    scripted.open_gate("g")
    assert agent.read_request_or_response()["result"] == {"stopReason": "end_turn"}
    assert agent.text == "ab"
    assert scripted.read_prompts() == ["say a\ngate g\nsh printf b\na tag"]


@pytest.mark.parametrize("prompt", ["hold", "gate g", "flood"])
def test_cancel_ends_blocking_step(agent, prompt):
    agent.start_prompt(prompt)
    agent.cancel()
    assert agent.read_request_or_response()["result"] == {"stopReason": "cancelled"}


def test_unresponsive_agent_survives_sigterm(agent, scripted):
    agent.start_prompt("unresponsive")
    agent.read()
    agent.cancel()
    agent.process.terminate()
    wait_until(scripted.read_sigterm_pids)
    assert agent.call("session/fly")["error"]["code"] == -32601


def test_session_load_replays_conversation_and_keeps_history(agent, scripted, tmp_path):
    agent.prompt("say one")
    with AcpPeer(scripted.command, tmp_path) as second:
        second.open(agent.session)
        assert second.text == "one"
        second.prompt("history")
        assert json.loads(second.text) == ["say one"]


def test_hook_steps_run_at_start_and_before_prompt(scripted, tmp_path):
    scripted.set_hook("start", "forget")
    scripted.set_hook("session/prompt", "error -32000 Log in")
    with AcpPeer(scripted.command, tmp_path) as agent:
        assert not agent.open()["loadSession"]
        assert agent.prompt("hello")["error"] == {"code": -32000, "message": "Log in"}


def test_ask_step_outputs_selected_option_kind(agent):
    agent.select_option(agent.prompt("ask edit"), "reject_once")
    agent.read_request_or_response()
    assert agent.text == "reject_once"


def test_queued_steps_replace_later_prompts_across_a_restart(agent, scripted, tmp_path):
    agent.prompt("next say a;; say b\nnext say c")
    scripted.queue_turn("say d")
    with AcpPeer(scripted.command, tmp_path) as second:
        second.open(agent.session)
        for expected_text in ("ab", "c", "d", "own"):
            second.prompt("say own")
            assert second.text == expected_text


def test_outage_step_suspends_script_until_gate_opens(agent, scripted):
    error = agent.prompt("say a\noutage g 60\nsay b")["error"]
    assert (error["code"], agent.text) == (-32003, "a")
    assert error["data"]["resetsAt"] > time.time()
    assert agent.prompt("Continue.")["error"]["code"] == -32003
    scripted.open_gate("g")
    agent.prompt("Continue.")
    assert agent.text == "b"
