"""The same clients and invariants, with a hub and a TCP link between clients and agents."""

import contextlib
import logging
from pathlib import Path
from unittest import mock

from msgspec.structs import replace

from corral.actors.hub import connector, grant, listener, uplink
from corral.actors.hub.registry import Registry
from corral.actors.journal import reads
from corral.actors.runtime.interfaces import IOActor
from corral.protocol.api.replies import ErrorReply
from corral.protocol.api.requests import CallerEnvironment, Cancel, Grant, Invite, Resolve
from corral.protocol.hub import credentials, wire
from corral.protocol.messages import base
from corral.protocol.messages.admission import Configure
from corral.protocol.messages.calls import ClientResponse
from corral.protocol.messages.hub import Forwarded, Returned
from corral.protocol.messages.journal import Load
from tests.simulation.clients import Call, SimulatedClients, SimulatedGateway
from tests.simulation.cluster import Cluster
from tests.simulation.invariants import InvariantChecker
from tests.simulation.link import Network, SimulatedHubSocket
from tests.simulation.simulation import PROCESS_NAMES, Simulation, create_database
from tests.simulation.stubs import StubIOActor
from tests.simulation.violations import check_invariant

HOST, HUB_PROCESS_NAMES = "h", ("core", "hub")
_SECRET = wire.generate_secret_key()
_TOKEN = wire.Token("tcp://hub:1", _SECRET, _SECRET, wire.derive_public_key(_SECRET), HOST, "host")


class SkewedTimeline:
    def __init__(self, timeline, skew_s):
        self._timeline, self.skew_s, self.call_later = timeline, skew_s, timeline.call_later

    def now(self):
        return self._timeline.time + self.skew_s

    time = property(now)


class HubClients(SimulatedClients):
    @property
    def cluster(self):
        return self.simulation.hub

    def _submit_call(self, core, call):
        skewed_call = Call(call.id, call.request, call.sent_at + core.clock.skew_s, call.sent_via)
        self.send_to_fence(core, skewed_call, host=HOST)

    def _choose_options(self):
        options = super()._choose_options()
        if options["limits"].lease and not options["wait"]:
            options["limits"] = replace(options["limits"], hub_renews=self.rng.random() < 0.5)
        return options


class HostGateway(IOActor):
    def __init__(self, process):
        self.process, self.clients, self.open_calls = (
            process,
            process.cluster.simulation.clients,
            {},
        )
        self.keys = {}  # by call id
        process.send(base.ADMISSION, Configure(self.clients.max_running))

    def handle(self, message):
        match message:
            case Forwarded(peer, call, remote_origin) if call.id not in self.open_calls:
                self.open_calls[call.id], self.keys[call.id] = peer, call.request.key
                self.clients.send_to_fence(
                    self.process,
                    Call(call.id, call.request, remote_origin.as_of),
                    remote_origin=remote_origin,
                )
            case ClientResponse(_, reply) if peer := self.open_calls.pop(reply.id, None):
                self.process.cluster.maybe_crash()
                if isinstance(reply, ErrorReply) and reply.id.endswith(".submit"):
                    invariants = self.process.cluster.simulation.invariants
                    invariants.rejected_keys.add(self.keys[reply.id])
                self.process.send(peer.actor_address, Returned(peer.name, reply))
            case _:
                self.clients.track_environments(message)


class HubInvariantChecker(InvariantChecker):
    def __init__(self, simulation):
        super().__init__(simulation)
        self.rejected_keys = set()  # the host has rejected a request under each

    def may_lack_phases(self, operation):
        """A repeat drops a phase that the host rejected, and adds none under a fenced key."""
        key = operation.key
        if not (key in self.rejected_keys and operation.fenced):
            return False
        record = reads.load_key(self.simulation.cluster.db, Load(key), 0).record
        return not (record and record.phases)

    def _iter_lineage(self, key):
        while key is not None:
            yield key
            query = "SELECT parent FROM operations WHERE key = ?"
            key = (self.simulation.hub.db.execute(query, (key,)).fetchone() or [None])[0]

    def check_reply(self, call, operation):
        """While a cancel is pending, its host may not have received it."""
        super().check_reply(call, operation)
        if operation.key not in self.cancel_settled:
            self.cancel_acknowledged.pop(operation.key, None)


class HubSimulation(Simulation):
    """`cluster` is the host. Its keys get no scope here, so they are the same as the hub's."""

    processes = (*PROCESS_NAMES, "hub")
    clients_type, checker_type = HubClients, HubInvariantChecker

    def __init__(self, seed, directory):
        super().__init__(seed, directory)
        # Within a hub, a reordered or duplicated message would start work after its cancel.
        self.faults = {
            fault: probability
            for fault, probability in self.faults.items()
            if fault not in ("reorder", "repeat")
        }
        self.network = Network(self)
        self.hub = Cluster(self, Path(directory, "hub"), create_database())
        self.hub.timeline = SkewedTimeline(self.timeline, self.rng.choice([0, -600, 600]))
        self.io_actor_factories |= {
            base.GATEWAY: self._select_factory(SimulatedGateway, HostGateway),
            base.HUB: self._select_factory(
                lambda process: listener.Listener(process, self.hub.home), StubIOActor
            ),
            base.UPLINK: self._select_factory(StubIOActor, self._create_uplink),
        }

    def run(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self.hub.db.close)
            stack.callback(self.hub.close)
            for owner, name, replacement in (
                (listener, "HubSocket", SimulatedHubSocket),
                (wire, "create_dealer", lambda process, _: self.network.create_connection(process)),
                (connector, "_compute_reconnect_delay", lambda _: self.rng.uniform(0.02, 1)),
                (uplink, "make_scope", lambda _: ""),
                (grant, "_check_directory", lambda *_: None),
                (logging.getLogger("corral"), "disabled", True),
            ):
                stack.enter_context(mock.patch.object(owner, name, replacement))
            self._enroll_host()
            for name in HUB_PROCESS_NAMES:
                self.timeline.call_later(0, self.hub.start, name)
            for _ in range(self.rng.randrange(4)):
                self.timeline.call_later(self.rng.expovariate(0.5), self._disrupt_link)
            super().run()

    def _select_factory(self, on_hub, on_host):
        return lambda process: (on_hub if process.cluster is self.hub else on_host)(process)

    def _create_uplink(self, process):
        process.zmq_context, process.watched = process, {}
        process.watch_socket = process.watched.__setitem__
        return uplink.Uplink(process, self.cluster.home)

    def _enroll_host(self):
        registry, now = Registry(self.hub.home), self.hub.timeline.now()
        registry.set_endpoint(_TOKEN.endpoint)
        registry.create_invitation(Invite(HOST), "", now)
        registry.enroll_member(registry.by_name[HOST], _TOKEN.public_key, now)
        membership = uplink.Membership(
            "", _TOKEN, Grant("/", None, "allow", allow_exec=True), CallerEnvironment(b"")
        )
        credentials.write_key_file(self.cluster.home.hub_membership, membership)

    def _disrupt_link(self):
        match self.rng.choice(["cut", "silent", "core", "hub", "both"]) if self.faults else None:
            case "cut" | "silent" as state:
                self.network.set_state(state)
                self.timeline.call_later(
                    self.rng.choice([0.1, 2, 12]), self.network.set_state, "open"
                )
            case "core" | "hub" as name:
                self.hub.crash(name)
            case "both":
                for name in HUB_PROCESS_NAMES:
                    self.hub.crash(name)

    def _list_unsettled(self):
        query = "SELECT key, state FROM operations WHERE state != 'settled' ORDER BY key"
        stopped_processes = [
            (name, "down") for name in HUB_PROCESS_NAMES if name not in self.hub.processes
        ]
        on_host = [(key, "on the host") for key, _ in super()._list_unsettled()]
        self._resolve_host_local_keys()
        self._cancel_unknown_idle_stops()
        return self.hub.db.execute(query).fetchall() + stopped_processes + on_host

    def _cancel_unknown_idle_stops(self):
        """An idle timeout fires after the hub's phase is done, so only a cancel reports its end."""
        query = "SELECT key FROM operations WHERE state = 'unknown' AND fence = 'idle' ORDER BY key"
        for (key,) in self.cluster.db.execute(query).fetchall():
            self.clients.send_request(Cancel(key))

    def _resolve_host_local_keys(self):
        """Archiving a workspace stops its agents under keys of the host's own."""
        core = self.cluster.processes.get("core")
        for key, state in super()._list_unsettled():
            if core and state == "unknown" and key.startswith("archive-"):
                call = Call(key, Resolve(key, "failed"), self.timeline.time)
                core.run(self.clients.send_to_fence, core, call)

    def _settle_and_check(self):
        super()._settle_and_check()
        phases = self.hub.processes["hub"].dispatcher.machines[base.get_host_address(HOST)].phases
        check_invariant(not phases, "progress", f"the hub still holds {phases}")
