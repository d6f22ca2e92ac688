"""Measurements of corral through a hub on loopback."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import msgspec
import zmq

from corral import Client
from corral.client.enrollment import enroll_member
from corral.protocol.api import codec
from corral.protocol.api.replies import OperationReply
from corral.protocol.api.requests import Cancel, Request, Run
from corral.protocol.api.results import Operation
from corral.protocol.api.version import PROTOCOL
from corral.protocol.hub import wire
from corral.protocol.hub.wire import (
    HEARTBEAT_INTERVAL_S,
    Dispatch,
    Heartbeat,
    HeartbeatAck,
    HostAnswer,
    Token,
)
from corral.protocol.sockets import Socket
from corral.protocol.storage.home import Home
from scripts.benchmarks.corral_local import (
    PROVIDER,
    create_agent,
    expect_canceled,
    get_agent_id,
    open_scratch_home,
    read_text,
    run_echo_turn,
    wait_for_ready,
)
from scripts.benchmarks.trial import (
    CHUNK_BYTES,
    CHUNK_COUNT,
    Trial,
    expect_equal,
    read_cpu_time_s,
    read_pss_mib,
)
from tests.support.home import ScratchHome
from tests.support.processes import wait_until

HOST_COUNT, OPERATION_COUNT = 200, 2000
WARM_UP_TURNS = 20
IDLE_DURATION_S = 2 * wire.LINK_TIMEOUT_S


@contextmanager
def start_hub_and_host(trial: Trial) -> Iterator[tuple[ScratchHome, Client, Client]]:
    """Yield the hub's home, a client of the hub, and a client of the joined host "real"."""
    with ExitStack() as stack:
        hub_home = stack.enter_context(open_scratch_home(Trial(trial.root / "hub", trial.scale)))
        host_home = stack.enter_context(closing(ScratchHome(trial.root / "host")))
        host_home.add_provider(PROVIDER, trial.agent_command)
        hub, host = (stack.enter_context(Client(home.path)) for home in (hub_home, host_home))
        hub.hub_listen("tcp://127.0.0.1:0")
        host.hub_join(hub.hub_invite("real"), root=host_home.work)
        yield hub_home, hub, host


def measure_turns(trial: Trial) -> None:
    with start_hub_and_host(trial) as (_, hub, host):
        token = hub.hub_invite("program", client=True)
        with Client(trial.root / "program", hub=token) as program:
            _compare_turns(trial, host, owner=hub, program=program)


def measure_streams_and_cancels(trial: Trial) -> None:
    """Sample the median time through the hub divided by the median time on the host."""
    with start_hub_and_host(trial) as (_, hub, host):
        for _ in trial.scale_range(15):
            for location, client, name in (("local", host, None), ("remote", hub, "real")):
                agent_id = get_agent_id(client.create(PROVIDER, host=name).check())
                with trial.measure(name=f"stream-{location}"):
                    key = client.send(agent_id, f"stream {CHUNK_COUNT}", wait=False).key
                    read_text(client, agent_id, CHUNK_COUNT * CHUNK_BYTES)
                client.wait(key).check()
                client.stop(agent_id).check()
                client.run(
                    "block", PROVIDER, key=(key := trial.generate_key()), host=name, wait=False
                )
                wait_for_ready(client, key)
                with trial.measure(name=f"cancel-{location}"):
                    canceled = client.cancel(key)
                expect_canceled(trial, canceled)
    medians = {name: statistics.median(samples) for name, samples in trial.series.items()}
    for series_name in ("stream", "cancel"):
        trial.add_sample(
            series_name, medians[f"{series_name}-remote"] / medians[f"{series_name}-local"]
        )


def _compare_turns(trial: Trial, host: Client, **remote_clients: Client) -> None:
    """Sample each remote client's median divided by the local one. Turns are interleaved."""
    targets = {"local": (host, create_agent(host))}
    for name, client in remote_clients.items():
        targets[name] = client, get_agent_id(client.create(PROVIDER, host="real").check())
    rounds = range(WARM_UP_TURNS + len(trial.scale_range(300)))
    for _ in rounds:
        for name, (client, agent_id) in targets.items():
            with trial.measure(name=f"{name}-ms"):
                run_echo_turn(client, agent_id, trial.generate_key())
    trial.expect_prompts(len(targets) * len(rounds))
    medians = {
        name: statistics.median(trial.series[f"{name}-ms"][WARM_UP_TURNS:]) for name in targets
    }
    for name in remote_clients:
        trial.add_sample(name, medians[name] / medians["local"])


class FakeHosts(threading.Thread):
    """Fake hosts that send heartbeats and keep each run pending until it is canceled."""

    def __init__(self, credentials: list[Token]) -> None:
        super().__init__()
        self._credentials = credentials
        self._closing = threading.Event()
        self.running_keys: set[str] = set()
        self.start()

    def close(self) -> None:
        self._closing.set()
        self.join()

    def run(self) -> None:
        with zmq.Context() as context, ExitStack() as stack:
            poller, next_heartbeat_time = zmq.Poller(), 0.0
            sockets = [
                stack.enter_context(wire.create_dealer(context, credential))
                for credential in self._credentials
            ]
            for socket, credential in zip(sockets, self._credentials, strict=True):
                socket.connect(credential.endpoint)
                poller.register(socket, zmq.POLLIN)
            decoder = msgspec.json.Decoder(HeartbeatAck | Dispatch)
            while not self._closing.is_set():
                if time.monotonic() >= next_heartbeat_time:
                    next_heartbeat_time = time.monotonic() + HEARTBEAT_INTERVAL_S
                    for socket in sockets:
                        socket.send(codec.encode(Heartbeat(time.time(), PROTOCOL)))
                for socket, _ in poller.poll(100):
                    if isinstance(frame := decoder.decode(socket.recv()), Dispatch):
                        self._handle_dispatch(socket, frame)

    def _handle_dispatch(self, socket: Socket, frame: Dispatch) -> None:
        request = msgspec.json.decode(frame.request, type=Request)
        if isinstance(request, Run):
            self.running_keys.add(request.key)
            operation = Operation(key=request.key, outcome="pending", phases=("run",))
        elif isinstance(request, Cancel):
            self.running_keys.discard(request.key)
            operation = Operation(key=request.key, result="canceled", phases=("run",), fenced=True)
        else:
            return
        socket.send(codec.encode(HostAnswer(OperationReply(frame.id, operation))))


def measure_many_hosts(trial: Trial) -> None:
    names = [f"host-{index}" for index in trial.scale_range(HOST_COUNT)]
    keys = [trial.generate_key() for _ in trial.scale_range(OPERATION_COUNT)]
    with start_hub_and_host(trial) as (home, hub, host):
        invitations = (wire.read_token(hub.hub_invite(name)) for name in names)
        credentials = [
            enroll_member(Home(trial.root / "fake-hosts"), invitation) for invitation in invitations
        ]

        def count_connected_hosts() -> int:
            return sum(member.connected for member in hub.hub_ls())

        with closing(FakeHosts(credentials)) as fake_hosts:
            wait_until(lambda: count_connected_hosts() == len(names) + 1)
            hub.group("all")
            for index, key in enumerate(keys):
                name = names[index % len(names)]
                hub.run("block", PROVIDER, host=name, key=key, parent="all", wait=False)
            expect_equal(len(fake_hosts.running_keys), len(keys))

            pids = list(home.get_daemon_pids().values())
            start_cpu_s = read_cpu_time_s(pids)
            time.sleep(IDLE_DURATION_S)
            trial.add_sample("idle", 100 * (read_cpu_time_s(pids) - start_cpu_s) / IDLE_DURATION_S)
            trial.add_sample("memory", read_pss_mib(pids))
            trial.add_sample("dropped", home.read_daemon_log().count("lost contact"))
            _compare_turns(trial, host, owner=hub)

            fake_hosts.running_keys.clear()
            with trial.measure(name="restart"):
                hub.daemon_restart()
                wait_until(lambda: len(fake_hosts.running_keys) == len(keys))
            wait_until(lambda: count_connected_hosts() == len(names) + 1)
            with trial.measure(name="cancel"):
                wait_until(lambda: hub.cancel("all").outcome == "settled")
            expect_equal(fake_hosts.running_keys, set())
