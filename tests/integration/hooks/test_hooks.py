"""Hooks get one notification for each outcome and permission request, and delay no work."""

import json
import os
import shlex

import pytest

from corral.actors.hooks.actor import MAX_RUNNING
from tests.support.processes import DEADLINE_S, find_processes, is_alive, wait_until

WAIT_AT_GATE = "echo $$ >>pids; until [ -e go ]; do sleep .01; done"
SAVE_INPUT = 'cat >"$$.draft"; mv "$$.draft" "$$.json"'


@pytest.fixture
def add_hook(home):
    def configure_hook(command, name="test", **settings):
        settings["command"] = command
        home.configure({f"hooks.{name}.{key}": value for key, value in settings.items()})

    return configure_hook


@pytest.fixture
def wait_for_notifications(home):
    """Wait for SAVE_INPUT to save `count` notifications and for all hooks to exit. Return them."""

    def wait(count):
        wait_until(lambda: len(list(home.path.glob("*.json"))) >= count, f"{count} notifications")
        wait_until(lambda: not list_hook_files(home), "hooks to finish")
        notifications = (json.loads(path.read_text()) for path in home.path.glob("*.json"))
        return sorted(notifications, key=lambda notification: notification["time"])

    return wait


def list_hook_files(home):
    return [*home.path.glob("state/notices/*"), *home.path.glob("state/keepers/hook-*")]


def wait_for_hook_pids(home, count):
    def read_pids():
        path = home.path / "pids"
        pids = path.read_text().split() if path.exists() else []
        return list(map(int, pids)) if len(pids) >= count else None

    return wait_until(read_pids, f"{count} hooks to start")


def summarize_notifications(notifications):
    return [
        (notification["event"], notification["key"], notification.get("result"))
        for notification in notifications
    ]


def test_repeated_or_canceled_operation_notifies_hook_once(
    home, client, add_hook, wait_for_notifications
):
    add_hook(SAVE_INPUT)
    arguments = ("run", "-p", "scripted", "--key", "k", "--keep", 'say {"$(a)": "é"}')
    operation = home.json(*arguments)
    home.json(*arguments)
    client.cancel("k")
    client.cancel("never seen")
    client.stop(operation["agent_id"])
    (notification,) = wait_for_notifications(1)
    assert notification == {"event": "settled", "time": notification["time"], **operation}
    assert notification["time"] >= operation["ended_at"]


def test_failed_timed_out_and_canceled_operations_notify_hook(
    client, driver, add_hook, wait_for_notifications
):
    add_hook(SAVE_INPUT)
    client.exec(["false"], key="failed")
    client.run("say x", "scripted", key="late", timeout=0)
    driver.run("parent")
    driver.run("child", "ignore cancel", parent="parent")
    client.cancel("parent")
    assert summarize_notifications(wait_for_notifications(4)) == [
        ("settled", "failed", "failed"),
        ("settled", "late", "timed_out"),
        ("settled", "child", "canceled"),
        ("settled", "parent", "canceled"),
    ]


def test_unknown_outcome_and_its_resolution_both_notify_hook(
    client, driver, add_hook, wait_for_notifications
):
    add_hook(SAVE_INPUT)
    driver.reboot(driver.run("k"))
    assert client.wait("k").outcome == "unknown"
    client.resolve("k", "succeeded")
    assert summarize_notifications(wait_for_notifications(2)) == [
        ("unknown", "k", None),
        ("settled", "k", "succeeded"),
    ]


def test_hook_can_answer_permission_request(home, client, add_hook, wait_for_notifications):
    source = """if True:
        import json, sys, corral
        json.dump(payload := json.load(sys.stdin), open("request.json", "w"))
        corral.Client().permit(payload["agent_id"], "allow", request=payload["request"])"""
    add_hook([home.command[0], "-c", source], on=["needs_input"])
    assert client.run("ask", "scripted", permissions="deny").text == "reject_once"
    assert client.run("ask", "scripted", key="k").text == "allow_once"
    assert [(n["event"], n["key"], n["title"]) for n in wait_for_notifications(1)] == [
        ("needs_input", "k", "scripted execute")
    ]


def test_hook_environment_excludes_caller_variables(home, client, add_hook, wait_for_notifications):
    add_hook(
        'echo "$OWN ${CALLERS-unset} ${CORRAL_AGENT-unset}" >seen; ' + SAVE_INPUT,
        **{"env.OWN": "own"},
    )
    client.exec(["true"], env={"CALLERS": "secret"})
    wait_for_notifications(1)
    assert (home.path / "seen").read_text() == "own unset unset\n"


def test_slow_hook_delays_no_operation_or_other_hook(
    home, client, add_hook, wait_for_notifications
):
    add_hook(f"{WAIT_AT_GATE}; {SAVE_INPUT}", name="slow")
    add_hook("echo >>quick", name="quick")
    count = MAX_RUNNING + 3
    for number in range(count):
        client.exec(["true"], key=str(number)).check()
    quick_output = home.path / "quick"
    wait_until(
        lambda: quick_output.exists() and quick_output.read_text() == "\n" * count, "the quick hook"
    )
    assert len(wait_for_hook_pids(home, MAX_RUNNING)) == MAX_RUNNING
    (home.path / "go").touch()
    assert [notification["key"] for notification in wait_for_notifications(count)] == list(
        map(str, range(count))
    )


def test_large_notification_is_delivered_and_unread_input_does_not_block(
    client, add_hook, wait_for_notifications
):
    add_hook(SAVE_INPUT)
    add_hook("head -c 50000000 /dev/zero", name="unread")
    client.exec(["sh", "-c", "head -c 5000000 /dev/zero | tr '\\0' x"])
    assert wait_for_notifications(1)[0]["text"] == "x" * 5_000_000


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("echo out; echo err >&2; exit 3", r"exited with status 3. Its output ends: 'out\nerr'"),
        (["no-such-hook"], "no-such-hook"),
        ("trap '' TERM; sleep 600", "killed at its timeout"),
    ],
)
def test_hook_failure_is_logged_and_result_is_unchanged(home, client, add_hook, command, cause):
    add_hook(command, timeout="200ms" if "timeout" in cause else "1m")
    assert client.exec(["true"], key="k").result == "succeeded"
    wait_until(lambda: "The hook 'test' failed on `settled` of 'k'" in home.read_daemon_log())
    assert cause in home.read_daemon_log().replace("\\\\", "\\")
    wait_until(lambda: not list_hook_files(home), "the hook's files to go")


def test_descendants_are_killed_when_hook_exits(home, client, add_hook, wait_for_notifications):
    ignore_sigterm = shlex.quote(f"trap '' TERM; {WAIT_AT_GATE}")
    add_hook(f"setsid sh -c {ignore_sigterm} & until [ -s pids ]; do sleep .01; done; {SAVE_INPUT}")
    client.exec(["true"])
    wait_for_notifications(1)
    assert not is_alive(*wait_for_hook_pids(home, 1))


def test_hook_timeout_is_enforced_while_daemon_is_down(home, client, driver, add_hook):
    add_hook(WAIT_AT_GATE, timeout=DEADLINE_S)
    client.exec(["true"])
    (pid,) = wait_for_hook_pids(home, 1)
    driver.kill_daemon()
    wait_until(lambda: not is_alive(pid) and not find_processes(home.root), "the hook to end")
    client.daemon_start()
    wait_until(lambda: "The hook 'test' failed" in home.read_daemon_log(), "the log")


@pytest.mark.parametrize("exit_mode", ["crash", "restart"])
def test_notifications_are_delivered_once_across_daemon_restart(
    home, client, driver, add_hook, wait_for_notifications, exit_mode
):
    add_hook(f"{WAIT_AT_GATE}; {SAVE_INPUT}")
    keys = [client.exec(["true"]).key for _ in range(MAX_RUNNING + 2)]
    driver.run("running")
    wait_for_hook_pids(home, MAX_RUNNING)
    driver.kill_daemon() if exit_mode == "crash" else client.daemon_restart()
    driver.finish("running")
    assert len(wait_for_hook_pids(home, MAX_RUNNING)) == MAX_RUNNING
    (home.path / "go").touch()
    assert [notification["key"] for notification in wait_for_notifications(len(keys) + 1)] == [
        *keys,
        "running",
    ]


def test_invalid_config_keeps_notifications_and_removed_hook_drops_them(
    home, client, driver, add_hook
):
    add_hook(WAIT_AT_GATE)
    for _ in range(MAX_RUNNING + 1):
        client.exec(["true"])
    wait_for_hook_pids(home, MAX_RUNNING)
    driver.kill_daemon()
    (home.path / "config.toml").write_text("[broken")
    (home.path / "go").touch()
    client.daemon_start()
    wait_until(lambda: len(list_hook_files(home)) == 1, "the running hooks to finish")
    client.ls()
    assert len(os.listdir(home.path / "state/notices")) == 1
    (home.path / "config.toml").write_text("")
    client.daemon_restart()
    wait_until(lambda: not list_hook_files(home), "the notification to go")
    assert len(wait_for_hook_pids(home, MAX_RUNNING)) == MAX_RUNNING


@pytest.mark.parametrize("has_hook", [False, True])
def test_hook_messages_are_sent_only_when_hook_is_configured(
    home, client, driver, add_hook, has_hook
):
    if has_hook:
        add_hook("true")
    agent = client.run("ask", "scripted", key="k", wait=False).agent_id
    driver.wait_for_status(agent, "needs_input")
    client.permit(agent, "allow")
    client.wait("k").check()
    client.daemon_stop()
    traces = b"".join(path.read_bytes() for path in home.path.glob("state/traces/*"))
    assert traces.count(b'"to":"hook"') == 2 * has_hook
