"""--verify, the wake context, unsupported steering, adopted conversations and attach."""

import os
import subprocess
from functools import partial

import pytest

from tests.support.driver import expect_error
from tests.support.processes import DEADLINE_S, is_alive, wait_until

WAIT_FOR_GO = "echo $$ >>pid; until [ -e go ]; do sleep .01; done"


def wait_for_verify_pid(home):
    path = home.work / "pid"
    return int(wait_until(lambda: path.exists() and path.read_text(), "--verify to start"))


def test_verify_runs_in_workspace_with_caller_environment(home, client):
    agent = client.create("scripted").agent_id
    done = client.send(agent, "say done", verify="pwd; echo $SENDERS >&2", env={"SENDERS": "yes"})
    assert (done.result, done.text) == ("succeeded", "done")
    events = [event for event in client.logs(agent) if event.type != "status"]
    assert (
        "".join(event.text for event in events if event.kind == "verify") == f"{home.work}\nyes\n"
    )
    assert (events[-1].type, client.show(agent).status) == ("turn_ended", "idle")


@pytest.mark.parametrize("provider", ["scripted", "command"])
def test_failed_verify_reports_exit_code_and_output_tail(client, add_script, provider):
    add_script("command", "printf done")
    failed = client.run("say done", provider, verify="seq 100000; exit 3")
    assert (failed.error.code, failed.exit_code, failed.text) == ("verify_failed", 3, "done")
    assert failed.error.message.endswith("99999\n100000")
    assert len(failed.error.message) < 5000
    ends = [event.status for event in client.logs(failed.agent_id) if event.type == "turn_ended"]
    assert ends == ["failed"]


def test_failed_turn_skips_verify(home, client):
    assert client.run("end refusal", "scripted", verify="touch ran").error.code == "agent_refused"
    assert not (home.work / "ran").exists()


@pytest.mark.parametrize("method", ["cancel", "stop", "interrupt"])
def test_verify_is_terminated_with_its_turn(home, client, method):
    agent = client.create("scripted").agent_id
    client.send(agent, "say done", key="k", verify=f"trap '' TERM; {WAIT_FOR_GO}", wait=False)
    pid = wait_for_verify_pid(home)
    assert (client.show(agent).status, pid in client.show(agent).pids) == ("running", True)
    assert getattr(client, method)("k" if method == "cancel" else agent).outcome == "settled"
    assert not is_alive(pid)
    assert client.wait("k").result == "canceled"
    assert client.show(agent).status == ("idle" if method == "interrupt" else "stopped")


def test_deadline_terminates_verify_while_daemon_is_down(home, client, driver):
    client.daemon_start()
    client.run("say done", "scripted", key="k", verify=WAIT_FOR_GO, timeout=DEADLINE_S, wait=False)
    pid = wait_for_verify_pid(home)
    driver.kill_daemon()
    wait_until(lambda: not is_alive(pid), "--verify to end")
    assert client.wait("k").result == "timed_out"


def test_verify_runs_once_across_daemon_crash(home, client, driver):
    client.run("say done", "scripted", key="k", verify=f"{WAIT_FOR_GO}; exit 5", wait=False)
    pid = wait_for_verify_pid(home)
    callers = home.path / "state/callers"
    wait_until(lambda: os.listdir(callers) == ["daemon"], "the caller's environment to go")
    driver.kill_daemon()
    (home.work / "go").touch()
    failed = client.wait("k")
    assert (failed.exit_code, failed.text, wait_for_verify_pid(home)) == (5, "done", pid)


def test_verify_runs_after_recovery_from_daemon_crash(client, driver, scripted):
    driver.run("k", verify='test "$CALLERS" = kept', env={"CALLERS": "kept"})
    driver.kill_daemon()
    assert driver.finish("k").result == "succeeded"


def test_new_wake_context_restarts_and_resumes_agent(client, scripted):
    agent = client.create("scripted").agent_id
    client.send(agent, "say first")
    assert client.send(agent, "env RELAYFLOW_WAKE_CONTEXT", wake_context={"a": 1}).text == '{"a":1}'
    assert "say first" in client.send(agent, "history").text
    assert len(scripted.read_agent_pids()) == 2


def test_unsupported_steer_fails_and_turn_continues(client, driver, scripted):
    agent = driver.run("k")
    steer = client.send(agent, "say more", busy="steer")
    assert (steer.error.code, steer.delivered) == ("agent_cannot_be_steered", False)
    assert (driver.finish("k").text, len(scripted.read_prompts())) == ("done", 1)


def test_input_for_unsteerable_agent_becomes_next_prompt(client, driver):
    agent = driver.run("k")
    client.drive(agent)
    client.drive(agent, "say more\n")
    assert driver.finish("k").human_intervention
    typed = client.wait(client.ops()[-1].key)
    assert (typed.text, typed.human_intervention) == ("more", True)


def test_adopted_conversation_is_never_open_in_two_processes(client, scripted, run_in_background):
    first = client.run("say first", "scripted", keep=True).agent_id
    adopt = partial(client.create, "scripted", resume_session=client.show(first).session_id)
    refused = adopt()
    assert (refused.error.code, len(scripted.read_agent_pids())) == ("agent_cannot_resume", 1)
    assert first in refused.error.message
    client.stop(first)
    attempts = [future.result() for future in [run_in_background(adopt) for _ in range(4)]]
    (second,) = (attempt.agent_id for attempt in attempts if attempt.result == "succeeded")
    assert client.send(second, "history").text == '["say first"]'
    assert second in client.send(first, "say again").error.message
    client.stop(second)
    assert client.send(first, "say again").text == "again"


def test_resume_session_fails_if_provider_cannot_resume(client, scripted, add_script):
    add_script("command", "cat")
    scripted.set_hook("start", "forget")
    for provider in ("scripted", "command"):
        failed = client.run("say x", provider, resume_session="elsewhere")
        assert (failed.error.code, failed.delivered) == ("agent_cannot_resume", False)


def test_attach_shows_output_and_forwards_input_only_with_drive(home, client):
    source = 'read first; echo "got $first"; cat'
    agent = client.exec(["sh", "-c", source], key="k", hold_input=True, wait=False).agent_id
    viewers = [home.spawn("attach", agent, stdin=subprocess.PIPE) for _ in range(2)]
    for viewer in viewers:
        viewer.stdin.write("from a viewer\n")
        viewer.stdin.flush()
    client.drive(agent, "one\n")
    for viewer in viewers:
        assert "got one\n" in iter(viewer.stdout.readline, "")
    assert home.cli("attach", agent, "--drive", input="two\n").code == 0
    done = client.wait("k")
    assert (done.text, done.human_intervention) == ("got one\ntwo\n", True)
    assert [viewer.wait() for viewer in viewers] == [0, 0]


def test_attach_without_drive_is_not_human_intervention(home, client, driver):
    viewer = home.spawn("attach", driver.run("k", "tool look"))
    assert any("look" in line for line in viewer.stdout)
    assert not driver.finish("k").human_intervention


def test_blank_verify_is_rejected(client):
    assert "--verify is blank" in expect_error(client.exec, ["true"], verify=" ").message


def test_input_files_with_bom_and_crlf_have_same_fingerprint(home, client, add_script):
    add_script("command", "cat")
    big_integer = "123456789012345678901234567890"
    (home.work / "json").write_text(f'{{"é":[1.10,1e400,{big_integer}]}}')
    (home.work / "text").write_text("Zoë\nsecond\n")
    files = {"input": "json", "wake_context": "json", "memory": "text"}
    first = client.run("x", "command", key="k", **files)
    assert first.text.endswith(f'Zoë\nsecond\n\ninput:\n{{"é":[1.10,1e400,{big_integer}]}}')
    (home.work / "json").write_text(
        f'\ufeff{{\r\n "\\u00e9": [1.10, 1e400, {big_integer}]\r\n}}\r\n'
    )
    (home.work / "text").write_text("\ufeffZoë\r\nsecond\r\n\r\n")
    assert client.run("x", "command", key="k", **files).repeated


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"a": 1,}', "trailing comma"), (b"", "one JSON value"), ("{}".encode("utf-16"), "UTF-8")],
)
def test_invalid_input_file_is_named_and_starts_nothing(home, cli, content, cause):
    (home.work / "in.json").write_bytes(content)
    refused = cli("run", "-p", "scripted", "x", "--input", "in.json")
    assert (refused.code, "in.json" in refused.stderr, cause in refused.stderr) == (2, True, True)
    assert home.json("ops") == []
