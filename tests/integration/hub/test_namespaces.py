"""A real network partition, between two private network namespaces."""

import contextlib
import shutil
import subprocess

import pytest

from tests.integration.hub.harness import Machine
from tests.support.namespaces import IS_ROOT
from tests.support.processes import DEADLINE_S, is_alive, wait_until


class NetworkNamespace:
    """Runs the later commands of `machine`, and so its daemon, in a new network namespace."""

    def __init__(self, machine, resources, sibling=None):
        user_options = [] if IS_ROOT or sibling else ["--map-root-user"]
        unshare = [*(sibling.command_prefix if sibling else ()), "unshare", "--net", *user_options]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = resources.enter_context(
            subprocess.Popen([*unshare, "sh", "-c", "echo; cat"], **pipes)
        )
        assert holder.stdout.readline(), "This test needs permission to create namespaces."
        resources.callback(machine.close)
        self.pid = holder.pid
        self.command_prefix = ["nsenter", f"--target={self.pid}", "--net"]
        self.command_prefix += [] if IS_ROOT else ["--user", "--preserve-credentials"]
        machine.home.command = [*self.command_prefix, *machine.home.command]

    def run_ip(self, *commands):
        for command in commands:
            subprocess.run([*self.command_prefix, "ip", *command.split()], check=True)


@pytest.mark.skipif(not shutil.which("ip"), reason="This needs iproute2.")
def test_partition_expires_lease_delays_cancel_and_keeps_other_work(tmp_path, scripted):
    with contextlib.ExitStack() as resources:
        hub, host = (Machine(tmp_path / name, scripted) for name in ("hub", "host"))
        hub_network = NetworkNamespace(hub, resources)
        host_network = NetworkNamespace(host, resources, sibling=hub_network)
        hub_network.run_ip(
            f"link add veth-hub type veth peer name veth-host netns {host_network.pid}"
        )
        hub_network.run_ip("address add 192.0.2.1/24 dev veth-hub", "link set veth-hub up")
        host_network.run_ip("address add 192.0.2.2/24 dev veth-host", "link set veth-host up")
        hub.json("hub", "listen", "tcp://192.0.2.1:7447")
        host.json("hub", "join", hub.json("hub", "invite", "h")["token"], "--root", ".")

        for key, limits in (
            ("kept", ()),
            ("canceled", ()),
            ("leased", ("--lease", f"{DEADLINE_S}s")),
        ):
            arguments = ("run", f"gate {key}\nsay done", "-p", "scripted", "--host", "h")
            hub.json(*arguments, "--key", key, "--detach", *limits)
            scripted.wait_for_gate(key)
        kept_pid, canceled_pid, leased_pid = scripted.read_agent_pids()

        hub_network.run_ip("link set veth-hub down")
        assert hub.json("cancel", "canceled", code=5)["outcome"] == "pending"
        wait_until(lambda: not hub.json("hub", "ls")[0]["connected"])
        wait_until(lambda: not is_alive(leased_pid))
        hub.json("daemon", "restart")
        assert is_alive(kept_pid) and is_alive(canceled_pid)

        hub_network.run_ip("link set veth-hub up")
        wait_until(lambda: hub.json("inspect", "canceled")["outcome"] == "settled")
        assert not is_alive(canceled_pid)
        scripted.open_gate("kept")
        assert hub.json("wait", "kept")["text"] == "done"
        assert "lease" in hub.json("wait", "leased", code=130)["error"]["message"]
        assert len(scripted.read_agent_pids()) == 3
