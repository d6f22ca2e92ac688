"""The exit code and output for each daemon reply and each usage error."""

import sys

import pytest

from corral import Operation
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.replies import ShutdownResult
from corral.protocol.api.requests import Limits, Run, SendPrompt
from corral.protocol.api.version import RELEASE

RUN = ("run", "-p", "demo", "hi")


@pytest.mark.parametrize(
    ("command", "outcome", "result", "code"),
    [
        (RUN, "settled", "succeeded", 0),
        (RUN, "settled", "failed", 1),
        (RUN, "unknown", None, 3),
        (RUN, "pending", None, 5),
        (RUN, "settled", "timed_out", 124),
        (RUN, "pending", "canceled", 130),
        ((*RUN, "--detach"), "settled", "failed", 0),
        (("wait", "k"), "settled", "over_budget", 124),
        (("send", "a", "hi"), "settled", "canceled", 130),
        (("create", "-p", "demo"), "settled", "failed", 1),
        (("cancel", "k"), "settled", "failed", 0),
        (("cancel", "k"), "pending", "canceled", 5),
        (("cancel", "k"), "unknown", None, 3),
        (("cancel", "k", "--no-wait"), "pending", "canceled", 0),
        (("stop", "a"), "settled", "succeeded", 0),
        (("stop", "a"), "pending", None, 5),
        (("stop", "a", "--no-wait"), "pending", None, 0),
        (("interrupt", "a"), "settled", "failed", 1),
        (("archive", "a"), "unknown", None, 3),
        (("inspect", "k"), "unknown", None, 0),
        (("resolve", "k", "--as", "failed"), "settled", "failed", 0),
    ],
)
def test_outcome_and_result_determine_exit_code(gateway, home, command, outcome, result, code):
    gateway.handler = lambda call: {"operation": Operation(key="k", outcome=outcome, result=result)}
    assert home.json(*command, code=code)["outcome"] == outcome
    plain = home.cli(*command)
    assert plain.code == code
    assert "Traceback" not in plain.stderr


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ErrorCode.KEY_CONFLICT, 4),
        (ErrorCode.AGENT_AMBIGUOUS, 2),
        (ErrorCode.STORAGE_FAILED, 1),
        ("novel", 1),
    ],
)
def test_rejection_with_json_prints_only_the_error(gateway, cli, error, code):
    gateway.handler = lambda call: {"error": ErrorInfo(error, "No.")}
    rejected = cli("--json", *RUN)
    assert (rejected.code, rejected.stderr) == (code, "")
    assert rejected.json == {"error": {"code": error, "message": "No."}}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("run", "hi"), "--provider"),
        (("frobnicate",), "frobnicate"),
        (("daemon",), "Missing command"),
        ((*RUN, "--timeout", "soon"), "not a duration"),
        ((*RUN, "--deadline", "tomorrow"), "ISO 8601"),
        ((*RUN, "--cwd", "missing"), "no directory"),
        ((*RUN, "--env", "NAME"), "NAME=VALUE"),
        ((*RUN, "--lease", "5", "--detach"), "lease"),
        ((*RUN, "--key", "k" * 513), "key"),
        (("run", "-p", "demo", "- item"), "after `--`"),
        (("run", "-p", "demo", "-"), "empty"),
        (("run", "-p", "demo", "caf\udce9"), "UTF-8"),
        (("ls", "caf\udce9"), "caf"),
    ],
)
def test_usage_error_names_its_cause_and_sends_no_request(gateway, home, arguments, cause):
    assert cause in home.json(*arguments, code=2)["error"]["message"]
    plain = home.cli(*arguments)
    assert (plain.code, plain.stdout) == (2, "")
    assert cause in plain.stderr
    assert not gateway.get_calls(Run)


def test_every_option_reaches_the_daemon(gateway, home):
    gateway.handler = lambda call: {"operation": Operation(key="k", result="succeeded")}
    shared = "--key k --parent p --permissions edits --env A=b=c --timeout 1m --idle-timeout 2"
    shared += " --lease 30 --start-timeout 4 --stall-timeout 5 --permission-timeout 6"
    shared += " --deadline 1970-01-02T00:00Z"
    limits = Limits(60, 86400, 2, 30, start_timeout=4, stall_timeout=5, permission_timeout=6)
    home.json(*RUN, "--cwd", "..", "--title", "t", "--keep", *shared.split())
    home.json("send", "a", "hi", "--message-id", "m", "--busy", "fail", *shared.split())
    run, send = gateway.wait_for_call(Run), gateway.wait_for_call(SendPrompt)
    common_fields = {
        "key": "k",
        "prompt": "hi",
        "permissions": "edits",
        "parent": "p",
        "limits": limits,
    }
    assert run.request == Run(
        provider="demo", cwd=str(home.root), title="t", keep=True, **common_fields
    )
    assert send.request == SendPrompt(agent="a", message_id="m", busy="fail", **common_fields)
    assert b"A=b=c" in run.caller.environ.split(b"\0")


def test_unconfirmed_daemon_stop_exits_with_5(gateway, home):
    gateway.handler = lambda call: {"shutdown_result": ShutdownResult(("stuck",))}
    state = home.json("daemon", "stop", code=5)
    assert (state["running"], state["unconfirmed"]) == (True, ["stuck"])


def test_version_option_prints_release(cli):
    assert cli("--version").stdout == f"corral {RELEASE}\n"


def test_windows_is_refused_before_any_unix_import(home):
    program = (
        "import sys, signal, click, zmq, corral.cli; sys.platform = 'win32';"
        "sys.modules.update(fcntl=None, termios=None); del signal.pthread_sigmask;"
        "corral.cli.main()"
    )
    original_command, home.command = home.command, [sys.executable, "-c", program]
    rejected = home.cli("ls", "--json")
    home.command = original_command
    assert rejected.json["error"]["code"] == "unsupported_platform"
