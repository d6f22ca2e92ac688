"""A member that floods a scratch hub on loopback, to measure the hub's memory.

`python -m tests.integration.hub.flooding [SECONDS]` prints the peak growth for each kind of flood.
"""

import contextlib
import itertools
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import zmq

from corral.client.enrollment import enroll_member
from corral.protocol.hub import wire
from corral.protocol.storage.home import Home
from tests.integration.hub.harness import Fleet
from tests.support.processes import read_proc_file
from tests.support.scripted import ScriptedAgents


class FloodingMember:
    def __init__(self, fleet, directory):
        invitation = wire.read_token(fleet.hub.client.hub_invite("flood", client=True))
        self.token = enroll_member(Home(directory), invitation)
        self.context = zmq.Context()
        self.context.max_sockets = 20_000
        self.sockets = []

    def connect(self):
        socket = wire.create_dealer(self.context, self.token)
        socket.sndhwm = socket.rcvhwm = 2
        socket.rcvbuf, socket.sndtimeo = 4096, 1000
        socket.connect(self.token.endpoint)
        self.sockets.append(socket)
        return socket

    def close(self):
        self.context.destroy(linger=0)


def send_call(socket, call_id, host=None, **request):
    with contextlib.suppress(zmq.Again):
        socket.send(msgspec.json.encode({"id": str(call_id), "request": request, "host": host}))


def flood_with_parts(member, part_bytes=20 << 20, part_count=100, connection_count=8):
    """Messages of 2 GB each. All parts share one buffer, so the sender needs little memory."""
    part = zmq.Frame(b"x" * part_bytes)
    for _ in range(connection_count):
        member.connect().send_multipart([part] * part_count, copy=False)
    while True:
        yield time.sleep(0.05)


def flood_with_empty_parts(member):
    yield from flood_with_parts(member, part_bytes=0, part_count=50_000, connection_count=50)


def flood_with_connections(member):
    for index in range(4000):
        yield send_call(member.connect(), index, type="hello", protocol=1)
    while True:
        yield time.sleep(0.05)


def flood_with_unread_replies(member):
    sockets = [member.connect() for _ in range(16)]
    for index, socket in enumerate(itertools.cycle(sockets)):
        yield send_call(socket, f"{index:0>512}", type="x" * 900)


def flood_with_open_calls(member, prompt="x" * 4000, wait=True):
    """Work for a disconnected host."""
    socket = member.connect()
    for index in itertools.count():
        request = {"key": str(index), "prompt": prompt, "provider": "p", "cwd": ".", "wait": wait}
        yield send_call(socket, index, "away", type="run", **request)
        time.sleep(0.001)


def flood_with_detached_work(member):
    yield from flood_with_open_calls(member, wait=False)


def flood_with_long_prompts(member):
    yield from flood_with_open_calls(member, "x" * (16 << 20))


FLOODS = {name: value for name, value in globals().items() if name.startswith("flood_with_")}


def read_memory_mib(fleet, field):
    """The sum of `field` in /proc/PID/status over the daemon's processes."""
    statuses = (
        read_proc_file(pid, "status").decode() for pid in fleet.hub.home.get_daemon_pids().values()
    )
    return sum(int(re.search(rf"{field}:\s*(\d+)", status)[1]) for status in statuses) >> 10


def measure_flood(flood, duration_s):
    with contextlib.ExitStack() as resources:
        root = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        fleet = Fleet(root, ScriptedAgents(root / "scripted"), resources)
        fleet.add_raw_member("away")
        member = resources.enter_context(contextlib.closing(FloodingMember(fleet, root / "flood")))
        initial_mib, deadline = read_memory_mib(fleet, "VmRSS"), time.monotonic() + duration_s
        for _ in flood(member):
            if time.monotonic() > deadline:
                break
        growth_mib = read_memory_mib(fleet, "VmHWM") - initial_mib
        fleet.add_client().ops()  # another member is still served
        fleet.hub.home.kill_daemon()
        return growth_mib


if __name__ == "__main__":
    _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))
    duration_s = float(sys.argv[1]) if sys.argv[1:] else 30
    for name in sys.argv[2:] or FLOODS:
        with contextlib.redirect_stdout(sys.stderr):  # the daemon's log
            growth_mib = measure_flood(FLOODS[name], duration_s)
        print(f"{name}: {growth_mib} MiB", flush=True)
