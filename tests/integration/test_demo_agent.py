import hashlib
import os
import re
import signal
import subprocess

import pytest

from corral.protocol.config.file import BUILT_IN_PROVIDERS
from tests.support.acp_peer import AcpPeer
from tests.support.processes import is_alive, kill_together


@pytest.fixture
def demo(tmp_path):
    with AcpPeer(BUILT_IN_PROVIDERS["demo"].command, tmp_path) as peer:
        peer.open()
        yield peer


@pytest.mark.parametrize("prompt", ["Fix the tést", "work on the parser", "dawdle nan", "fail me"])
def test_ordinary_prompt_is_echoed_with_demo_notice(demo, prompt):
    assert demo.prompt(prompt)["result"] == {"stopReason": "end_turn"}
    assert "demo agent" in demo.text
    assert demo.text.endswith(prompt)


def test_say_returns_exact_text(demo):
    demo.prompt('say {"a":\n 1}')
    assert demo.text == '{"a":\n 1}'


def test_work_reports_progress_and_correct_digest(demo):
    demo.prompt("work 0")
    statuses = [update["status"] for update in demo.updates if "toolCallId" in update]
    assert statuses == ["in_progress"] * 5 + ["completed"]
    assert hashlib.sha256(bytes(5 << 20)).hexdigest()[:12] in demo.text


@pytest.mark.parametrize("prompt", ["dawdle", "work 600"])
def test_cancel_ends_slow_turn_and_does_not_affect_next(demo, prompt):
    demo.start_prompt(prompt)
    demo.cancel()
    assert demo.read_request_or_response()["result"] == {"stopReason": "cancelled"}
    assert demo.prompt("dawdle 0")["result"] == {"stopReason": "end_turn"}


def test_stdin_eof_ends_agent_during_idle_turn(demo):
    demo.start_prompt("dawdle 600")
    demo.read()
    demo.process.stdin.close()
    assert demo.process.wait() == 0


def test_resist_survives_cancel_stdin_eof_and_sigterm(demo):
    demo.start_prompt("resist")
    demo.read()
    agent, child = map(int, re.findall(r"pid (\d+)", demo.text))
    try:
        demo.cancel()
        demo.process.stdin.close()
        for pid in (agent, child):
            os.kill(pid, signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            demo.process.wait(0.3)
        assert is_alive(child)
        assert os.getsid(child) == child
    finally:
        kill_together([child])


@pytest.mark.parametrize(
    ("kind", "expected_text"), [("allow_once", "granted"), ("reject_once", "refused")]
)
def test_ask_reports_permission_decision(demo, kind, expected_text):
    demo.select_option(demo.prompt("ask"), kind)
    assert demo.read_request_or_response()["result"] == {"stopReason": "end_turn"}
    assert expected_text in demo.text


def test_canceled_permission_request_cancels_turn(demo):
    permission_request = demo.prompt("ask")
    demo.cancel()
    demo.send(id=permission_request["id"], result={"outcome": {"outcome": "cancelled"}})
    assert demo.read_request_or_response()["result"] == {"stopReason": "cancelled"}


def test_fail_and_unknown_method_return_errors(demo):
    assert demo.prompt("fail")["error"]["code"] == -32603
    assert demo.call("session/fly")["error"]["code"] == -32601


def test_session_loads_in_new_process(demo, tmp_path):
    with AcpPeer(BUILT_IN_PROVIDERS["demo"].command, tmp_path) as second:
        assert second.open(demo.session)["loadSession"]
        second.prompt("say again")
        assert second.text == "again"
