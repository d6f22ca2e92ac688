"""Stall detection for silent commands and system suspends, and failure of empty turns."""

import os
import signal
import time

import pytest

from tests.support.clock import HOUR
from tests.support.processes import DEADLINE_S, wait_until


def test_suspension_longer_than_stall_timeout_is_not_stall(home, client, scripted):
    client.run(
        "gate g\nsay done", provider="scripted", key="k", stall_timeout=DEADLINE_S, wait=False
    )
    scripted.wait_for_gate("g")
    pids = list(home.get_daemon_pids().values())
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(DEADLINE_S + 0.2)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    assert client.show("k").status == "running"
    scripted.open_gate("g")
    assert client.wait("k").result == "succeeded"


@pytest.mark.parametrize("options", [{}, {"verify": "true"}, {"expand_prompt": True}])
def test_turn_without_update_or_usage_fails(client, options):
    operation = client.run("empty", provider="scripted", **options)
    assert (operation.result, operation.error.code) == ("failed", "empty_turn")


@pytest.mark.parametrize("stall_timeout", [None, "1h"])
@pytest.mark.parametrize("is_verify", [False, True])
def test_silent_command_stalls_only_with_explicit_timeout(
    home, client, embedded_daemon, advance_clock, is_verify, stall_timeout
):
    script = "touch started; until [ -e done ]; do sleep 0.01; done"
    options = {"key": "k", "wait": False, "stall_timeout": stall_timeout}
    if is_verify:
        client.run("say done", provider="scripted", verify=script, **options)
    else:
        client.exec(["sh", "-c", script], **options)
    wait_until((home.work / "started").exists)
    advance_clock(2 * HOUR)
    if stall_timeout is None:
        (home.work / "done").touch()
    assert client.wait("k").result == ("timed_out" if stall_timeout else "succeeded")


def test_stall_timeout_still_expires_after_suspension(client, scripted, embedded_daemon, clock):
    client.run("gate g", provider="scripted", key="k", stall_timeout=1, wait=False)
    scripted.wait_for_gate("g")
    clock.jump(HOUR)
    assert client.wait("k").error.code == "agent_stalled"


def test_expanded_slash_command_may_end_without_update(client):
    assert client.run("/clear\nempty", provider="scripted", expand_prompt=True).check().text == ""
