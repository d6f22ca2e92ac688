"""Starting a sandbox, as root and as an ordinary user, and refusing where that is impossible."""

import json
import os
import signal
import sys

import pytest

from corral.actors.keeper import process_tree
from corral.actors.keeper.sandbox import bubblewrap, privileges
from tests.support.namespaces import Namespace
from tests.support.processes import is_alive, wait_until

# It only asks whether each action is permitted, and changes nothing outside its own process.
KERNEL_PROBE = """
import ctypes, errno, json, os, socket, subprocess
libc = ctypes.CDLL(None, use_errno=True)
def can_call(function, *arguments):
    return function(*arguments) >= 0 or ctypes.get_errno() != errno.ENOSYS
def can_unshare(*options):
    return subprocess.run(["unshare", "-Ur", *options, "true"]).returncode == 0
keyctl = {"x86_64": 250, "ppc64le": 271}.get(os.uname().machine, 219)
print(json.dumps({
    "keyring": can_call(libc.syscall, keyctl, 0, -2, 0),
    "vsock": can_call(libc.socket, socket.AF_VSOCK, socket.SOCK_STREAM, 0),
    "kernel_files": any(
        os.stat(path).st_uid == os.getuid() and not os.statvfs(path).f_flag & os.ST_RDONLY
        for path in ("/proc/sys/kernel/hostname", "/proc/meminfo", "/dev/null")
    ),
    "cgroup_namespace": can_unshare("--cgroup"),
    "user_namespace": can_unshare("--mount", "--net"),
    "trace_init": os.path.exists("/proc/1/exe"),
    "capabilities": open("/proc/self/status").read().split("CapBnd:")[1].split()[0],
    "uid": os.getuid(),
}))
"""
# An ACP agent whose answer is the output of a script, run by itself and then in a terminal.
TERMINAL_AGENT = """
import json, subprocess, sys
def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
def call(method, **params):
    send(id=method, method=f"terminal/{method}", params={"sessionId": "s", **params})
    return json.loads(input())["result"]
for message in map(json.loads, sys.stdin):
    if message["method"] == "session/prompt":
        terminal = call("create", command="sh", args=["-c", sys.argv[1]])
        call("wait_for_exit", **terminal)
        text = subprocess.getoutput(sys.argv[1]) + " " + call("output", **terminal)["output"]
        update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
        send(method="session/update", params={"sessionId": "s", "update": update})
    result = {"protocolVersion": 1, "sessionId": "s", "stopReason": "end_turn"}
    send(id=message.get("id"), result=result)
"""


def run_kernel_probe(home, *options):
    result = home.cli("exec", *options, "--", sys.executable, "-I", "-S", "-c", KERNEL_PROBE)
    assert result.code == 0, result
    return json.loads(result.stdout)


def test_kernel_interfaces_are_confined(home, switch_user):
    switch_user()
    control = run_kernel_probe(home)
    is_root = control["uid"] == 0
    assert control["keyring"] and control["vsock"] and control["cgroup_namespace"]
    assert control["kernel_files"] == is_root
    assert run_kernel_probe(home, "--sandbox") == {
        "keyring": False,
        "vsock": False,
        "kernel_files": False,
        "cgroup_namespace": privileges.are_cgroups_protected(),
        "user_namespace": True,
        "trace_init": False,
        "capabilities": f"{is_root << 31:016x}",
        "uid": control["uid"],
    }


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_killed_keeper_needs_no_cgroup_or_daemon(home, switch_user, monkeypatch, is_sandboxed):
    monkeypatch.setenv("CORRAL_CGROUP", "off")
    switch_user()
    script = "(setsid env -i sleep 600 &); touch ready; exec sleep 600"
    options = ["--key", "k", "--detach", *["--sandbox"] * is_sandboxed]
    assert home.cli("exec", *options, "--", "sh", "-c", script).code == 0
    wait_until((home.work / "ready").exists)
    (agent,) = wait_until(lambda: [agent for agent in home.json("ls") if len(agent["pids"]) == 2])
    child = process_tree.read_process(agent["pids"][1])
    try:
        home.kill_daemon()
        os.kill(agent["keeper_pid"], signal.SIGKILL)
        if is_sandboxed:
            wait_until(lambda: not any(map(is_alive, agent["pids"])))
        operation = home.cli("wait", "k", "--json").json
        expected = ("settled", False) if is_sandboxed else ("unknown", True)
        assert (operation["outcome"], is_alive(child.pid)) == expected
        assert operation["result"] != "succeeded"
    finally:
        child.send_signals(signal.SIGKILL)


def assert_refused(home, remedy):
    result = home.cli("exec", "--sandbox", "--json", "--", "touch", "marker")
    error = result.json["error"]
    assert (result.code, error["code"]) == (2, "sandbox_unavailable")
    assert remedy in error["message"]
    assert not result.json["delivered"] and not (home.work / "marker").exists()
    assert remedy in get_finding(home)["message"]
    assert home.cli("exec", "--", "touch", "marker").code == 0


def get_finding(home):
    findings = home.cli("doctor", "--json").json["findings"]
    return next(finding for finding in findings if finding["check"] == "sandbox")


def test_doctor_reports_a_working_sandbox(home, switch_user):
    switch_user()
    assert get_finding(home)["status"] == "ok"


def test_missing_bubblewrap_is_refused(home):
    with Namespace(home) as namespace:
        for path in filter(os.path.exists, bubblewrap.PROGRAM_PATHS):
            namespace.run_shell('mount --bind /dev/null "$1"', path)
        assert_refused(home, "apt install bubblewrap")
        assert get_finding(home)["status"] == "absent"
        home.configure({"sandbox.default": True})
        assert get_finding(home)["status"] == "failure"


def test_disabled_user_namespaces_are_refused(home):
    """The limit is that of a user namespace which each command creates for itself."""
    script = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"'
    home.command = ["unshare", "-Ur", "sh", "-c", script, "sh", *home.command]
    assert_refused(home, "sysctl user.max_user_namespaces=")
    assert get_finding(home)["status"] == "warning"


def test_apparmor_restriction_has_its_own_remedy(home):
    """A script prints what bubblewrap does on Ubuntu 24.04, and a tmpfs holds Ubuntu's setting."""
    program = home.root / "bwrap"
    program.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    program.chmod(0o755)
    with Namespace(home) as namespace:
        namespace.run_shell(
            'mount --bind "$1" "$2"; cd /proc/sys/kernel; mount -t tmpfs settings "$PWD"\n'
            'mkdir "$PWD/random"; cat random/boot_id >"$PWD/random/boot_id"\n'
            'echo 1 >"$PWD/apparmor_restrict_unprivileged_userns"',
            program,
            bubblewrap.locate_program(),
        )
        assert_refused(home, "apparmor_parser -r /etc/apparmor.d/bwrap")


def test_bubblewrap_on_path_is_not_run(home, monkeypatch):
    (home.work / "bwrap").write_text(f"#!/bin/sh\ntouch {home.root}/marker")
    (home.work / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(home.work), prepend=":")
    assert home.cli("exec", "--sandbox", "--", "true").code == 0
    assert not (home.root / "marker").exists()


def test_terminal_joins_the_network_of_its_agent(home, switch_user):
    """An ordinary user's terminal is nested in a user namespace in which that user is root."""
    script = "id -u; readlink /proc/self/ns/net"
    home.add_provider("terminal", [sys.executable, "-I", "-S", "-c", TERMINAL_AGENT, script])
    switch_user()
    outside = home.cli("exec", "--", "sh", "-c", script).stdout.split()
    uid, network, *terminal = home.json("run", "-p", "terminal", "--sandbox", "go")["text"].split()
    assert terminal == [uid, network]
    assert uid == outside[0] and network != outside[1]


def test_routine_exit_is_not_reported_as_a_termination(client):
    operation = client.run("say done", "demo", sandbox=True).check()
    stop_levels = [(event.data or {}).get("rung") for event in client.logs(operation.agent_id)]
    assert "terminate" not in stop_levels
