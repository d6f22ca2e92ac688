"""A hub, hosts and clients in scratch homes, connected through TCP proxies that inject faults."""

import contextlib
import time

import msgspec
import zmq

from corral import Client
from corral.actors.runtime.clock import read_boot_id
from corral.client.enrollment import enroll_member
from corral.protocol.hub import wire
from corral.protocol.storage.home import Home
from tests.conftest import GRACE_PERIODS
from tests.support.home import ScratchHome
from tests.support.processes import is_alive, wait_until
from tests.support.tcp_proxy import TcpProxy


class Machine:
    """A scratch home with its own daemon and working directory."""

    def __init__(self, root, scripted, skew_s=0):
        self.home = ScratchHome(root)
        if skew_s:
            home = Home(self.home.path)
            home.create()
            offset = time.time() + skew_s - time.clock_gettime(time.CLOCK_BOOTTIME)
            (home.run / f"clock-{read_boot_id()}").symlink_to(repr(offset))
        self.home.configure(GRACE_PERIODS)
        self.home.add_provider("scripted", scripted.command)
        self.client = Client(home=self.home.path)
        self.root = self.home.work
        self.cli, self.json = self.home.cli, self.home.json

    def kill_and_restart(self):
        self.home.kill_daemon()
        self.client.daemon_start()

    def close(self):
        self.client.close()
        try:
            self.home.close()
        finally:
            print(self.home.read_daemon_log(), end="")
        assert "Traceback" not in self.home.read_daemon_log()


class Fleet:
    def __init__(self, root, scripted, resources):
        self._root, self._scripted, self._resources = root, scripted, resources
        self.hub = self.add_machine("hub")
        self.endpoint = self.hub.client.hub_listen("tcp://127.0.0.1:0")

    def add_machine(self, name, skew_s=0):
        machine = Machine(self._root / name, self._scripted, skew_s)
        self._resources.callback(machine.close)
        return machine

    def create_proxy(self):
        return self._resources.enter_context(contextlib.closing(TcpProxy(self.endpoint)))

    def add_host(self, name="h", skew_s=0, **grant):
        """Return a Machine that has joined the hub through its own `proxy`."""
        proxy, host = self.create_proxy(), self.add_machine(name, skew_s)
        host.proxy, host.token = proxy, self.hub.client.hub_invite(name, endpoint=proxy.endpoint)
        assert host.client.hub_join(host.token, root=host.root, **grant).connected
        return host

    def add_client(self, name="program", **invitation):
        token = self.hub.client.hub_invite(name, client=True, **invitation)
        return self._resources.enter_context(Client(hub=token, home=self._root / name))

    def add_raw_member(self, name="raw", **invitation):
        """Enrol a member, and return a RawPeer for it."""
        token = wire.read_token(self.hub.client.hub_invite(name, **invitation))
        return self.connect_peer(enroll_member(Home(self._root / name), token))

    def connect_peer(self, token):
        socket = self._resources.enter_context(wire.create_dealer(zmq.Context.instance(), token))
        socket.rcvhwm = 1  # so that unread replies stay queued on the hub
        socket.connect(token.endpoint)
        return RawPeer(socket)

    def has_live_processes(self):
        return any(
            map(is_alive, self._scripted.read_agent_pids() + self._scripted.read_child_pids())
        )

    def wait_for_process_exit(self):
        wait_until(lambda: not self.has_live_processes(), "the exit of all agent processes")

    def is_connected(self, name):
        return any(member.name == name and member.connected for member in self.hub.client.hub_ls())

    def wait_for_link(self, name="h", connected=True):
        wait_until(lambda: self.is_connected(name) == connected, f"connected={connected}")


class RawPeer:
    """Sends and receives arbitrary frames."""

    def __init__(self, socket):
        self.socket = socket

    def send_frame(self, value):
        self.socket.send(value if isinstance(value, bytes) else msgspec.json.encode(value))

    def receive_frame(self):
        assert self.socket.poll(30_000), "No frame from the hub within 30 s."
        return msgspec.json.decode(self.socket.recv())

    def answer_next_call(self, **fields):
        """As a host with no features, reply with an Operation. Return the request."""
        self.send_frame({"type": "beat", "sent_at": 1, "protocol": 1})
        while (frame := self.receive_frame())["type"] != "dispatch":
            pass
        reply = {"id": frame["id"], "operation": {"key": frame["request"]["key"], **fields}}
        self.send_frame({"type": "answer", "reply": reply})
        return frame["request"]

    def send_request(self, request_type, host=None, **fields):
        self.send_frame(
            {"id": request_type, "request": {"type": request_type, **fields}, "host": host}
        )
        return self.receive_frame()
