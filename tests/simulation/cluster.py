"""The daemon's processes on one virtual clock, with faults in the network and the disk."""

import contextlib
import errno
import functools
import heapq
import itertools
import math
import os
import shutil
import sqlite3
from unittest import mock

from corral.actors.daemon.topology import build_process_specs, map_actors_to_processes
from corral.actors.journal.actor import Journal
from corral.actors.journal.writer import JOURNAL_WRITER, JournalWriter
from corral.actors.runtime.dispatcher import Dispatcher
from corral.actors.runtime.interfaces import IOActor
from corral.actors.runtime.supervisor import RESTART_DELAY_S
from corral.actors.session.io import checkpoint_file, store
from corral.actors.session.io.status_index import StatusIndex
from corral.protocol.api.version import RELEASE
from corral.protocol.messages import base
from corral.protocol.messages.instructions import Abort
from corral.protocol.storage import trace
from corral.protocol.storage.home import Home
from tests.simulation.stubs import StubIOActor
from tests.simulation.violations import check_invariant

MAX_STEPS = 20_000


class Crash(BaseException):
    """Kills the simulated process that is running."""


class Timeline:
    def __init__(self):
        self.time = 1_000_000.0
        self._due, self._order = [], itertools.count()

    def now(self):
        return self.time

    def call_later(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.time + seconds, next(self._order), action, arguments))

    def advance(self):
        due_at, _, action, arguments = heapq.heappop(self._due)
        self.time = max(self.time, due_at)  # after a clock jump, many actions are overdue
        action(*arguments)


class SimulatedProcess:
    """The ActorContext of a process's I/O actors. Each restart creates a new one."""

    def __init__(self, cluster, spec):
        self.cluster, self.name, self.clock = cluster, spec.name, cluster.timeline
        forward = functools.partial(cluster.transmit_message, self)
        self.dispatcher = Dispatcher(self.clock.now, spec.machines, forward, cluster.record_step)
        self.send = self.dispatcher.send
        self.is_alive, self._wake_at = True, math.inf
        self.started_at, self._peers_started_at = self.clock.time, {}

    def call_at(self, due_at, callback):
        self.clock.call_later(due_at - self.clock.time, self.run, callback)

    def deliver_message(self, to, message):
        self.run(self.send, to, message)

    def receive_message(self, sender, to, message):
        """Like the real transport, drop a process's messages once its successor has sent one."""
        if sender.started_at >= self._peers_started_at.get(sender.name, 0):
            self._peers_started_at[sender.name] = sender.started_at
            self.deliver_message(to, message)

    def run(self, action=None, *arguments):
        if not self.is_alive:
            return
        try:
            if action:
                action(*arguments)
            self.dispatcher.run()
        except Crash:
            return self.cluster.crash(self.name)
        earliest = self.dispatcher.timers.earliest
        if earliest < self._wake_at or self._wake_at <= self.clock.time:
            self._wake_at = earliest
            if earliest < math.inf:
                self.clock.call_later(earliest - self.clock.time, self.run)


class Cluster:
    def __init__(self, simulation, directory, database):
        self.simulation, self.rng, self.timeline = simulation, simulation.rng, simulation.timeline
        self.home, self.db = Home(directory), database
        self.home.agents.mkdir(parents=True)
        self.boot, self.processes, self.disk_is_full = "boot-1", {}, False
        self.trace_lines = [trace.TraceHeader(trace.VERSION, RELEASE)]
        self._arrivals = {}  # the latest time on each link, to keep messages in order
        self._disconnect_times = {}  # the latest for each pair of process names

    def start(self, name):
        if name in self.processes:
            return
        specs = build_process_specs(self.home, self.boot, "", None)
        self._process_by_actor = map_actors_to_processes(specs)
        spec = next(spec for spec in specs if spec.name == name)
        process = self.processes[name] = SimulatedProcess(self, spec)
        self.trace_lines.append(
            trace.TraceStart(self.timeline.time, name, self.boot, restarted=True)
        )
        process.run(self._add_io_actors, process, spec)
        for peer in self.processes.values():
            if peer is not process:
                self._announce_peers(process, peer)

    def crash(self, name):
        if process := self.processes.pop(name, None):
            process.is_alive = False
            for device in process.dispatcher.io_actors.values():
                device.close()
            self.timeline.call_later(self.rng.choice([0.1, 0.1, 5]), self.start, name)

    def reboot(self):
        """Every process dies, and any file but the journal may lose its latest writes."""
        for name in list(self.processes):
            self.crash(name)
        self.boot += "'"
        for path in sorted(self.home.agents.glob("*/*")):
            if self.rng.random() < 0.3:
                path.write_bytes(path.read_bytes()[: self.rng.randrange(600)])
            os.utime(path, (0, 0))  # before the boot

    def close(self):
        for name in list(self.processes):
            self.crash(name)
        shutil.rmtree(self.home.state)

    def record_step(self, actor, now, event, effects):
        self.trace_lines.append(trace.TraceStep(now, actor, event, effects))
        check_invariant(len(self.trace_lines) < MAX_STEPS, "progress", f"{actor} is in a livelock")
        if effects is not None:
            self.simulation.invariants.check_step(actor, event, effects)
            self.maybe_crash(0.2)

    def maybe_crash(self, weight=1):
        if self.simulation.should_inject("crash", weight):
            raise Crash

    def transmit_message(self, sender, to, message):
        receiver = self.processes.get(self._process_by_actor[to.partition("/")[0]])
        if receiver is None:
            return
        if self.simulation.should_inject("loss") and self._try_disconnect(sender, receiver):
            return
        now, link = self.timeline.time, (sender.name, receiver.name)
        delay = self.rng.expovariate(5 if self.simulation.should_inject("delay") else 2000)
        if not self.simulation.should_inject("reorder"):
            self._arrivals[link] = max(self._arrivals.get(link, 0), now + delay)
            delay = self._arrivals[link] - now
        self.timeline.call_later(delay, receiver.receive_message, sender, to, message)
        for _ in range(3 if isinstance(message, Abort) else 1):
            if self.simulation.should_inject("repeat", 8 if isinstance(message, Abort) else 1):
                self.timeline.call_later(
                    self.rng.expovariate(1), receiver.receive_message, sender, to, message
                )

    def _try_disconnect(self, *ends):
        """Break the link, which both ends notice, unless it broke within `RESTART_DELAY_S`.

        A real link breaks only at a restart. Without this bound, resends cause further resends.
        """
        now, names = self.timeline.time, frozenset(process.name for process in ends)
        if now < self._disconnect_times.get(names, 0) + RESTART_DELAY_S:
            return False
        self._disconnect_times[names] = now
        self._announce_peers(*ends)
        return True

    def _announce_peers(self, *ends):
        for process in ends:
            self.timeline.call_later(
                self.rng.expovariate(100), process.run, process.dispatcher.announce_peer
            )

    def _add_io_actors(self, process, spec):
        factories = {
            JOURNAL_WRITER: SimulatedWriterThread,
            base.JOURNAL: lambda context: Journal(context.send, SimulatedDatabase(self)),
            base.STORE: lambda context: store.SessionStore(context, self.home),
            base.STATUS_INDEX: StatusIndex,
            **self.simulation.io_actor_factories,
        }
        for address in spec.io_actors:
            process.dispatcher.io_actors[address] = factories.get(address, StubIOActor)(process)

    def inject_write_faults(self):
        """Make checkpoint writes fail on a full disk, or be torn by a crash."""
        write_at = checkpoint_file._write_at

        def write(fd, data, offset):
            if self.disk_is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            if self.simulation.should_inject("crash"):
                write_at(fd, data[: self.rng.choice([0, len(data) // 2, len(data)])], offset)
                raise Crash
            write_at(fd, data, offset)

        return mock.patch.object(checkpoint_file, "_write_at", write)


class SimulatedDatabase:
    """An in-memory journal that outlives its process. It also stands in for the disk reserve."""

    def __init__(self, cluster):
        self._cluster, self.path, self.reserve = cluster, cluster.home.journal, self

    def begin_read(self):
        return contextlib.nullcontext(self._cluster.db)

    @contextlib.contextmanager
    def begin_write(self):
        if self._cluster.disk_is_full:
            raise sqlite3.OperationalError("database or disk is full")
        self._cluster.maybe_crash()
        with self._cluster.db as db:
            db.execute("BEGIN IMMEDIATE")
            yield db
        self._cluster.maybe_crash()

    def try_acquire(self):
        return not self._cluster.disk_is_full

    def _do_nothing(self):
        pass

    open = release = preallocate_wal = leave_exclusive_mode = _do_nothing


class SimulatedWriterThread(IOActor):
    """The production writer. Other events interleave before its commit, and before its reply."""

    def __init__(self, process):
        self._process = process
        self._writer = JournalWriter(self._send_later, SimulatedDatabase(process.cluster))

    def handle(self, batch):
        self._run_later(self._writer.handle, batch)

    def _send_later(self, to, message):
        self._run_later(self._process.send, to, message)

    def _run_later(self, action, *arguments):
        cluster = self._process.cluster
        delay_s = cluster.rng.expovariate(20 if cluster.simulation.should_inject("delay") else 2000)
        cluster.timeline.call_later(delay_s, self._process.run, action, *arguments)
