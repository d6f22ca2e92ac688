"""Malformed, oversized and unexpected input and output of an ACP agent."""

import json
import os
import random
import shlex
import sys

import pytest

from tests.support.processes import wait_until
from tests.unit.providers.test_acp_frames import RECORDINGS, SERVICE_REQUESTS, load_acp_steps
from tests.unit.providers.test_fuzz import mutate_value


def format_chunk(text_json, extra=""):
    content = f'"content":{{"type":"text","text":"{text_json}"}}{extra}'
    update = f'{{"sessionUpdate":"agent_message_chunk",{content}}}'
    return f'{{"jsonrpc":"2.0","method":"session/update","params":{{"update":{update}}}}}'


def format_stdout_step(source):
    """A step that lets a program write to the agent's own stdout."""
    return f"sh exec {shlex.join([sys.executable, '-S', '-c', source])} >/proc/$PPID/fd/1"


def test_noise_and_invalid_encoding_lose_no_message(client, scripted):
    scripted.set_hook("start", r"raw Welcome to {the agent}!\n")
    first, second = format_chunk(r"\xc3|\xa9").split("|")
    steps = [
        rf"raw [info] a log line\r\n\n{format_chunk('crlf ')}\r\n",
        f"raw {first}",
        "sleep 0.05",
        rf"raw {second}\n",
        "raw " + format_chunk(r"\xe2\x80\xa8") + r"\n",
        "raw " + format_chunk(r"\\ud83d") + r"\n",
        "raw " + format_chunk(r"\xff", ',"extra":[{}]') + r"\n",
        'update {"sessionUpdate": "from_the_future", "content": 1}',
        "raw " + "[" * 5000 + r'{"id": 99}\n{"id": 99, "result": {"stopReason": "refusal"}}\n',
        r'raw {"id": 3, "level": "info"}\n',
        rf"raw Loading {{config}}...{format_chunk(' after a banner')}\n",
        "say  end",
    ]
    done = client.run("\n".join(steps), "scripted").check()
    assert done.text == "crlf é\u2028?\ufffd after a banner end"
    logged = "".join(event.text for event in client.logs(done.agent_id) if event.type == "log")
    assert logged.startswith("Welcome to {the agent}!\n[info] a log line\n")
    assert '{"id": 3, "level": "info"}' in logged


@pytest.mark.parametrize("depth", [100, 2_000, 20_000, 45_000, 200_000])
def test_deeply_nested_json_breaks_neither_turn_nor_trace(home, client, depth):
    """Python's parsers go as deep as the stack allows, and so deeper than its functions do."""
    members = "".join(f',"{name}":@' for name in ("toolCallId", "rawInput", "locations", "entries"))
    kinds = ["agent_message_chunk", "tool_call", "tool_call_update", "plan"]
    lines = "\n".join(format_chunk("", members).replace(kinds[0], kind) for kind in kinds)
    deep_step = format_stdout_step(f"print({lines!r}.replace('@', '[' * {depth} + ']' * {depth}))")
    done = client.run(f"{deep_step}\nsay end", "scripted").check()
    assert done.text == "end"
    assert home.cli("logs", done.agent_id, "--json").code == 0
    for options in ([], ["--redact"]):
        trace = home.root / f"trace{len(options)}"
        home.json("trace", "export", "-o", trace, *options)
        assert home.json("replay", trace)["diverged"] is False


def test_20_mb_line_is_delivered(client):
    prompt = format_stdout_step(f"print({format_chunk('@')!r}.replace('@', 'x' * 20_000_000))")
    assert client.run(prompt, "scripted").check().text == "x" * 20_000_000


def test_oversized_line_fails_only_its_turn_with_stderr_tail(client, driver):
    driver.run("bystander")
    flood_step = format_stdout_step("while True: print(end='x' * 65536)")
    failed = client.run(f"stderr last words\n{flood_step}", "scripted")
    assert (failed.error.code, failed.outcome) == ("limit_exceeded", "settled")
    assert "64 MiB" in failed.error.message
    assert "Its stderr ends:\nlast words" in failed.error.message
    assert driver.finish("bystander").result == "succeeded"


def test_large_stderr_does_not_block_turn(client):
    assert client.run("sh head -c 200000000 /dev/zero >&2\nsay done", "scripted").text == "done"


@pytest.mark.parametrize(
    "prompt", ["--help", "x" * 5_000_000, "\"'$(touch made)' `id` \\n\n\té"], ids=["-", "big", "$"]
)
def test_prompt_is_delivered_unchanged(cli, scripted, prompt):
    arguments = ("--", prompt) if len(prompt) < 100 else ("-",)
    piped_text = prompt if arguments == ("-",) else ""
    assert cli("run", "-p", "scripted", *arguments, input=piped_text).code == 0
    assert scripted.read_prompts() == [prompt]


def test_escape_sequences_are_escaped_in_cli_output(home, cli, add_script):
    add_script("command", r"printf '\033]0;out\007\233'; printf '\033[2Jerr' >&2; exit 1")
    run_result = cli("run", "x", "-p", "command", "--title", "\x1b[31mred")
    (agent,) = home.json("ls")
    for result in (run_result, cli("logs", agent["id"]), cli("ls"), cli("show", agent["id"])):
        assert not {"\x1b", "\x07", "\x9b"} & set(result.stdout + result.stderr)
    assert r"\x1b]0;out" in run_result.stdout


def test_unprompted_turn_is_logged_without_key(client, driver, scripted):
    agent = client.create("scripted").agent_id
    operation = client.send(agent, "say asked\nend\ngate g\ntool look\nsay unasked", key="k")
    scripted.open_gate("g")

    def get_events_after_turn():
        logged = [
            (event.type, event.key) for event in client.logs(agent) if event.type != "status"
        ][3:]
        return logged if ("turn_ended", None) in logged else None

    types = ["turn_started", "tool_call", "tool_result", "text", "turn_ended"]
    assert wait_until(get_events_after_turn) == [(type, None) for type in types]
    assert (operation.text, client.wait("k").text) == ("asked", "asked")
    assert client.send(agent, "say next").text == "next"


@pytest.mark.parametrize(
    ("method", "code"), [("from/the_future", -32601), ("terminal/output", -32602)]
)
def test_invalid_request_gets_error_response(client, method, code):
    assert client.run(f"request {method}", "scripted").output["error"]["code"] == code


def test_request_with_unusual_id_or_params_gets_response(client, scripted):
    odd_requests = [
        (1.5, None),
        ("a", "text"),
        ("b", {"update": 5}),
        ("c", {"toolCall": [], "path": {}}),
    ]
    frames = [
        json.dumps({"id": id, "method": "_own", "params": params}) for id, params in odd_requests
    ]
    client.run("\n".join([*(rf"raw {frame}\n" for frame in frames), "request last"]), "scripted")
    rejected_ids = [
        message["id"]
        for message in scripted.read_messages()
        if message.get("error", {}).get("code") == -32601
    ]
    assert rejected_ids == [1.5, "a", "b", "c", 0]


def test_failed_start_leaves_no_process(client, driver, scripted):
    scripted.set_hook("session/new", "spawn stubborn", "stderr no config", "error -32603 broken")
    failed = client.run("say x", "scripted")
    assert (failed.error.code, failed.delivered) == ("agent_start_failed", False)
    assert failed.error.message.startswith("The agent did not start: session/new failed: broken. ")
    assert failed.error.message.endswith(" Its stderr ends:\nno config")
    assert driver.get_live_pids() == []


@pytest.mark.parametrize(
    ("prompt", "code"),
    [
        ("error -32000 Authentication required", "agent_login_refused"),
        ("error -32603 API Error: 401 bad key", "agent_login_refused"),
        ("error 429 slow down", "agent_rate_limited"),
        ("error -32003 Quota exceeded", "agent_rate_limited"),
        ("end refusal", "agent_refused"),
        ("end max_tokens", "agent_error"),
    ],
)
def test_failure_maps_to_error_code(client, prompt, code):
    failed = client.run(prompt, "scripted", outage_timeout=0)
    assert (failed.result, failed.error.code) == ("failed", code)


def test_missing_program_and_missing_directory_have_distinct_codes(home, client):
    home.add_provider("missing", ["no-such-agent"])
    assert client.run("x", "missing").error.code == "command_not_found"
    (home.work / "gone").mkdir()
    agent = client.run("say x", "scripted", cwd="gone").agent_id
    (home.work / "gone").rmdir()
    assert client.send(agent, "say x").error.code == "workspace_directory_missing"


def test_agent_uses_caller_path_and_omits_claudecode_variable(home, client, scripted):
    client.daemon_start()
    (home.root / "bin").mkdir()
    (home.root / "bin/only-here").symlink_to(scripted.command[0])
    home.add_provider("found", ["only-here", *scripted.command[1:]])
    env = {"PATH": f"{home.root}/bin:{os.environ['PATH']}", "CLAUDECODE": "1"}
    assert client.run("env CLAUDECODE", "found", env=env).check().text == "unset"


def test_agent_that_ignores_eof_gets_sigterm_and_grace_period(home, client, scripted):
    home.configure({"stop.interrupt_grace": "1h", "stop.terminate_grace": 0})
    slow_exit_prefix = ["sh", "-c", "trap 'sleep 0.2; touch saved' TERM; \"$@\"", "sh"]
    home.add_provider("scripted", [*slow_exit_prefix, *scripted.command])
    initialize_response = {
        "id": 1,
        "result": {"protocolVersion": 1, "agentInfo": {"name": "codex-acp"}},
    }
    scripted.set_hook("initialize", "ignore eof", rf"raw {json.dumps(initialize_response)}\n")
    done = client.run("say done", "scripted").check()
    assert "cancelling" not in [event.status for event in client.logs(done.agent_id)]
    assert (home.work / "saved").exists()


def test_corrupt_frames_affect_only_their_turn(home, client, driver):
    rng = random.Random(0)
    notifications = [
        step for name in RECORDINGS for step in load_acp_steps(name) if "method" in step
    ]
    driver.run("bystander")
    roles = driver.get_daemon_pids()
    for _ in range(10):
        frames = (
            mutate_value(frame, rng)
            for frame in rng.choices(notifications + SERVICE_REQUESTS * 5, k=150)
        )
        (home.work / "frames").write_text("".join(json.dumps(frame) + "\n" for frame in frames))
        prompt = "sh exec cat frames >/proc/$PPID/fd/1\nsay done"
        done = client.run(prompt, "scripted", permissions="deny")
        assert done.outcome == "settled"
        assert done.text.endswith("done") if done.error is None else "tokens" in done.error.message
    assert (driver.finish("bystander").result, driver.get_daemon_pids()) == ("succeeded", roles)
