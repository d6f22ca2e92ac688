"""`exec`, the `command` kind and wrappers."""

import json
import os
import sys
from concurrent import futures

import pytest

from tests.support.driver import expect_error
from tests.support.processes import is_alive, wait_until

TOKEN = "relayflows-agent-cli-v1"
HANDSHAKE = f"echo {TOKEN}; request=$(cat); echo {TOKEN}-execute\n"
WAIT_FOR_GO = "touch waiting; until [ -e go ]; do sleep .01; done"


def build_shell_argv(source):
    return ["sh", "-c", source]


def get_stderr(client, operation):
    return "".join(
        event.text for event in client.logs(operation.agent_id) if event.kind == "stderr"
    )


def format_envelope_script(output, **usage):
    result = {"protocol": f"{TOKEN}-result", "output": output, "usage": usage}
    return f"{HANDSHAKE}echo '{json.dumps(result)}'"


def test_exec_returns_stdout_and_exit_code_and_logs_stderr(client):
    done = client.exec(build_shell_argv("echo out; echo err >&2; printf more"))
    assert (done.result, done.text, done.exit_code) == ("succeeded", "out\nmore", 0)
    assert get_stderr(client, done) == "err\n"
    statuses = [event.status for event in client.logs(done.agent_id) if event.type == "status"]
    assert statuses == ["starting", "running", "stopped"]


def test_failed_command_is_delivered_and_not_rerun(home, client):
    for repeated in (False, True):
        failed = client.exec(build_shell_argv("echo x >>ran; echo why >&2; exit 7"), key="k")
        assert (failed.result, failed.exit_code, failed.repeated) == ("failed", 7, repeated)
    assert failed.delivered
    assert failed.error.message.endswith("status 7. Its stderr ends:\nwhy")
    assert (home.work / "ran").read_text() == "x\n"


def test_command_that_failed_to_start_can_be_retried(home, client):
    missing = client.exec(["./later"], key="k")
    assert (missing.error.code, missing.delivered) == ("command_not_found", False)
    (home.work / "later").symlink_to("/bin/true")
    assert client.exec(["./later"], key="k").result == "succeeded"


def test_output_may_have_partial_lines_and_invalid_utf8(home, client):
    source = rf"printf 'a\303'; echo err >&2; {WAIT_FOR_GO}; printf '\251\377\376\0z\342'"
    agent = client.exec(build_shell_argv(source), key="k", wait=False).agent_id
    wait_until(lambda: any(event.text == "a" for event in client.logs(agent)), "an unended line")
    (home.work / "go").touch()
    assert client.wait("k").text == "aé\ufffd\ufffd\0z\ufffd"


def test_oversized_answer_keeps_its_tail(client):
    done = client.exec(
        build_shell_argv("head -c 70000000 /dev/zero | tr '\\0' x; printf end")
    ).check()
    assert done.text.startswith("[The start of this answer is only in the log.]")
    assert done.text.endswith("xxend")


def test_command_continues_after_closing_stdout(home, client):
    home.configure({"stop.interrupt_grace": "0s"})
    assert client.exec(build_shell_argv("exec >&-; sleep .3; touch done")).exit_code == 0
    assert (home.work / "done").exists()


def test_command_runs_once_and_keeps_output_after_daemon_crash(home, client, driver):
    source = (
        f"echo x >>ran; echo before; echo a >&2; {WAIT_FOR_GO}; echo b >&2; echo after; touch over"
    )
    client.exec(build_shell_argv(source), key="k", wait=False)
    wait_until((home.work / "waiting").exists)
    driver.kill_daemon()
    (home.work / "go").touch()
    wait_until((home.work / "over").exists)
    done = client.wait("k")
    assert (done.text, done.exit_code, get_stderr(client, done)) == ("before\nafter\n", 0, "a\nb\n")
    assert (home.work / "ran").read_text() == "x\n"


def test_canceled_command_skips_interrupt_grace_and_cannot_succeed(home, client):
    home.configure({"stop.interrupt_grace": "1h"})
    agent = client.exec(
        build_shell_argv(f"trap 'exit 0' TERM; {WAIT_FOR_GO}"), key="k", wait=False
    ).agent_id
    wait_until((home.work / "waiting").exists)
    pids = client.show(agent).pids
    canceled = client.cancel("k")
    assert (canceled.outcome, canceled.result, canceled.delivered) == ("settled", "canceled", True)
    assert not any(map(is_alive, pids))


def test_command_without_driver_reads_eof(client):
    done = client.exec(["cat"])
    assert (done.result, done.text, done.human_intervention) == ("succeeded", "", False)


def test_driver_input_reaches_command_and_all_viewers(client, run_in_background):
    agent = client.exec(["cat"], key="k", hold_input=True, wait=False).agent_id
    viewers = [run_in_background(list, client.events(agent, follow=True)) for _ in range(3)]
    client.drive(agent, "one\n")
    client.drive(agent, "two\n", end_input=True)
    done = client.wait("k")
    assert (done.text, done.human_intervention) == ("one\ntwo\n", True)
    for viewer in viewers:
        assert "".join(event.text for event in viewer.result() if event.type == "text") == done.text


@pytest.mark.parametrize("canceled", [False, True])
def test_input_for_queued_command_waits_for_start(
    home, client, driver, run_in_background, canceled
):
    home.configure({"limits.max_running": 1})
    driver.run("first")
    agent = client.exec(["cat"], key="k", hold_input=True, wait=False).agent_id
    drive_call = run_in_background(client.drive, agent, "typed", end_input=True)
    assert not futures.wait([drive_call], timeout=0.2).done
    if canceled:
        client.cancel("k")
        assert drive_call.exception().code == "agent_not_found"
    else:
        driver.finish("first")
        assert client.wait("k").text == "typed"


def test_drive_after_end_of_input_is_rejected(home, client):
    agent = client.exec(build_shell_argv(f"cat; {WAIT_FOR_GO}"), wait=False).agent_id
    wait_until((home.work / "waiting").exists)
    assert "--hold-input" in expect_error(client.drive, agent, "late\n").message


def test_command_provider_reads_prompt_and_cannot_resume(client, add_script):
    add_script("command", "cat")
    agent = client.create("command").check().agent_id
    prompt = '-{"a": "$(b)"}\n' + "é" * 2_500_000
    assert client.send(agent, prompt).check().text == prompt
    assert client.send(agent, "again").error.code == "agent_cannot_resume"


@pytest.mark.parametrize(
    ("text", "output"),
    [(' {"a": [1]}\n', {"a": [1]}), ("[1]", None), ("1", None), ('{"a": 1} {"b": 2}', None)],
)
def test_only_json_object_becomes_output(client, text, output):
    assert client.exec(["printf", "%s", text]).output == output


def test_prompt_order_is_instruction_memory_input(home, client, add_script):
    add_script("command", "cat")
    (home.work / "memory").write_text("Remember this.\n")
    (home.work / "input").write_text('{\n "n": "a\\nb"\n}')
    text = client.run("Do it.", "command", memory="memory", input="input").text
    assert text == 'Do it.\n\nMemory context (journaled):\nRemember this.\n\ninput:\n{"n":"a\\nb"}'


def test_model_and_wake_context_are_not_inherited(client, add_script):
    add_script("command", 'printf "${RELAYFLOW_MODEL-unset} ${RELAYFLOW_WAKE_CONTEXT-unset}"')
    env = {"RELAYFLOW_MODEL": "stale", "RELAYFLOW_WAKE_CONTEXT": "stale"}
    assert client.run("x", "command", env=env).text == "unset unset"
    assert client.run("x", "command", env=env, model="m", wake_context={"a": 1}).text == 'm {"a":1}'


def test_login_shell_changes_environment_but_not_stdio_or_cwd(home, client, add_script):
    add_script("command", 'printf "%s %s %s" "$FROM_PROFILE" "$(cat)" "$(pwd)"')
    home.configure({"launch.login_shell": True})
    (home.root / ".profile").write_text("echo banner; cat; cd /; export FROM_PROFILE=yes")
    env = {"HOME": str(home.root), "SHELL": "/bin/sh"}
    assert client.run("the prompt", "command", env=env).text == f"yes the prompt {home.work}"


def test_hung_login_shell_can_be_canceled_and_times_out(home, client):
    home.configure({"launch.login_shell": True})
    (home.root / ".profile").write_text("echo $$ >pid; sleep 600")
    env = {"HOME": str(home.root), "SHELL": "/bin/sh"}
    client.run("x", "scripted", key="k", env=env, wait=False)
    pid = home.work / "pid"
    shell = int(wait_until(lambda: pid.exists() and pid.read_text(), "the profile"))
    assert (client.cancel("k").outcome, is_alive(shell)) == ("settled", False)
    timed_out = client.run("x", "scripted", env=env, start_timeout="200ms")
    assert (timed_out.outcome, timed_out.error.code) == ("settled", "agent_start_timeout")


def test_wrapper_runs_by_real_path_and_gets_one_request_line(home, client, add_script):
    real_path = add_script(
        "wrapper", HANDSHAKE + """printf '{"argv": "%s %s", "request": %s}' "$0" "$*" "$request" """
    )
    (home.root / "link").symlink_to(real_path)
    home.configure({"providers.wrapper.command": [str(home.root / "link")]})
    request = {"protocol": TOKEN, "instruction": "a\nb"}
    output = client.run("a\nb", "wrapper").check().output
    assert output == {"argv": f"{real_path} --relayflows-adapter-v1", "request": request}
    output = client.run("a\nb", "wrapper", model="m", wake_context={"a": [1]}).output
    assert output["request"] == request | {"model": "m", "wakeContext": {"a": [1]}}


def test_wrapper_inherits_only_allowed_variables(client, add_script):
    add_script("wrapper", HANDSHAKE + r"tr '\0' '\n' </proc/$$/environ | cut -d= -f1")
    allowed_names = {"PATH", "HOME", "TMPDIR", "TMP", "TEMP", "SHELL"}
    allowed_names |= {"LANG", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME"}
    env = dict.fromkeys(allowed_names, "C") | {"PATH": os.environ["PATH"], "SECRET": "x"}
    assert set(client.run("x", "wrapper", env=env, model="m").text.split()) == allowed_names


def test_wrapper_interpreter_keeps_its_virtual_environment(home, client, add_script):
    path = add_script("wrapper", "")
    handshake = f"print('{TOKEN}', flush=True); input(); print('{TOKEN}-execute')"
    path.write_text(f"import zmq; {handshake}; print('done')")
    home.configure({"providers.wrapper.command": [sys.executable, str(path)]})
    assert client.run("x", "wrapper").result == "succeeded"


def test_wrapper_replaced_during_start_gets_no_prompt(home, client, add_script):
    add_script("wrapper", f'cp "$0" new; mv new "$0"; echo {TOKEN}; cat >request')
    changed = client.run("private", "wrapper")
    assert (changed.error.code, changed.delivered) == ("agent_start_failed", False)
    assert "changed" in changed.error.message
    assert not any(b"private" in path.read_bytes() for path in home.work.iterdir())


def test_wrapper_envelope_is_parsed_into_output_and_usage(home, client, add_script):
    home.configure({"prices.m.input": 3.0, "prices.m.output": 15.0})
    add_script("wrapper", format_envelope_script({"a": 1}, input_tokens=1000, output_tokens=100))
    done = client.run("x", "wrapper", model="m").check()
    assert (done.text, done.output, done.usage.cost_usd) == ('{"a":1}', {"a": 1}, 0.0045)
    assert client.run("x", "wrapper", model="m", budget=0.001).result == "over_budget"


@pytest.mark.parametrize(
    ("source", "delivered", "cause"),
    [
        ("echo hello; cat", False, "'hello' in place of"),
        ("head -c 9000 /dev/zero; cat", False, "over 8192 bytes"),
        ("echo oops >&2; exit 2", False, "status 2 before it was ready. Its stderr ends:\noops"),
        (f"echo {TOKEN}; cat >/dev/null", True, "before it printed"),
        (f"{HANDSHAKE}echo a; echo {TOKEN}-execute", True, "twice"),
        (f"{HANDSHAKE}head -c 1048577 /dev/zero; sleep 600", True, "more than 1048576 bytes"),
        (f"{HANDSHAKE}exit 3", True, "status 3"),
        (
            format_envelope_script("x", input_tokens=-1, output_tokens=1),
            True,
            "negative or not whole",
        ),
        (
            format_envelope_script("x", input_tokens=1.5, output_tokens=1),
            True,
            "negative or not whole",
        ),
        (format_envelope_script("x"), True, "negative or not whole"),
    ],
)
def test_wrapper_protocol_violation_is_named_in_error(client, add_script, source, delivered, cause):
    add_script("wrapper", source)
    failed = client.run("x", "wrapper")
    assert (failed.result, failed.delivered) == ("failed", delivered)
    assert cause in failed.error.message


@pytest.mark.parametrize(
    ("source", "expected_line"),
    [("", TOKEN), (f"echo {TOKEN}; cat >/dev/null; ", f"{TOKEN}-execute")],
)
def test_wrapper_handshake_step_times_out_after_ten_seconds(
    embedded_daemon, advance_clock, home, client, add_script, source, expected_line
):
    add_script("wrapper", source + WAIT_FOR_GO)
    client.run("x", "wrapper", key="k", wait=False)
    wait_until((home.work / "waiting").exists)
    advance_clock(10)
    assert f"did not print {expected_line} in 10 s" in client.wait("k").error.message


def test_wrapper_may_use_crlf_and_acknowledge_early(client, add_script):
    add_script("wrapper", rf"printf '{TOKEN}\r\n{TOKEN}-execute\r\n'; cat")
    assert client.run("x", "wrapper").check().output == {"protocol": TOKEN, "instruction": "x"}


def test_priced_wrapper_must_report_usage_only_under_budget(home, client, add_script):
    home.configure({"prices.m.input": 3.0, "prices.m.output": 15.0})
    add_script("wrapper", f"{HANDSHAKE}echo plain")
    assert client.run("x", "wrapper").check().text == "plain\n"
    assert client.run("x", "wrapper", model="m").check().usage.cost_usd is None
    assert "no usage" in client.run("x", "wrapper", model="m", budget=1).error.message


def test_wrapper_without_output_or_usage_fails(client, add_script):
    add_script("wrapper", f"{HANDSHAKE}true")
    assert client.run("x", "wrapper").error.code == "empty_turn"


def test_wrapper_output_at_size_limit_is_accepted(client, add_script):
    add_script("wrapper", rf"{HANDSHAKE}head -c 1048576 /dev/zero | tr '\0' '{{'")
    assert client.run("x", "wrapper").check().text == "{" * (1 << 20)


def test_non_utf8_argument_is_named_in_error(cli):
    refused = cli("exec", "--", "echo", "caf\udce9")
    assert refused.code == 2
    assert "argument 1 of the command: it is not UTF-8 at character 3" in refused.stderr
