"""Runs one seed: random requests and faults, then no faults until every operation settles."""

import random
import sqlite3
from pathlib import Path

from corral.actors.journal.schema import MIGRATIONS
from corral.protocol.api.requests import Control, Inspect, Resolve
from corral.protocol.messages import base
from corral.protocol.storage import trace
from corral.protocol.storage.records import GracePeriods
from tests.simulation.agents import AgentTree, CheckTree
from tests.simulation.clients import SimulatedClients, SimulatedGateway
from tests.simulation.cluster import Cluster, Timeline
from tests.simulation.invariants import InvariantChecker
from tests.simulation.keepers import SimulatedKeepers
from tests.simulation.vendor import Vendor
from tests.simulation.violations import check_invariant
from tests.simulation.worktrees import WORKTREES_DIRECTORY, JobTree, SimulatedRunner, Worktree

PROCESS_NAMES = ("core", "sessions", "workspaces")
# The probability of each fault at each injection point. A seed enables a random half of them.
FAULT_PROBABILITIES = {
    "crash": 0.01,
    "loss": 0.04,
    "delay": 0.15,
    "reorder": 0.3,
    "repeat": 0.1,
    "bad launch": 0.15,
}
DISRUPTIONS = ("kill", "kill all", "full disk", "clock jump", "kill keeper", "reboot")
SETTLE_TIMEOUT_S = 900

_template = sqlite3.connect(":memory:", check_same_thread=False)
_template.executescript("".join(MIGRATIONS))


def create_database():
    database = sqlite3.connect(":memory:", isolation_level=None)
    _template.backup(database)
    return database


class Simulation:
    processes = PROCESS_NAMES
    clients_type, checker_type = SimulatedClients, InvariantChecker
    agent_tree_type, check_tree_type, job_tree_type = AgentTree, CheckTree, JobTree
    fault_duration_s = 4  # after the last random request

    def __init__(self, seed, directory):
        self.rng = rng = random.Random(seed)
        self.timeline, self.grace_periods = Timeline(), GracePeriods()
        self.faults = {
            name: probability
            for name, probability in FAULT_PROBABILITIES.items()
            if rng.random() < 0.5
        } | {"": 0}
        self.has_cgroups = rng.random() < 0.5
        self.retained_trees = {
            name: {} for name in PROCESS_NAMES
        }  # the trees whose keeper files exist
        self.agent_trees, self.job_trees, self.all_trees = [], {}, []
        self.worktrees, self.resolved = {}, set()
        self.conversations, self.deleted_environments = {}, set()
        self.vendor = Vendor(self, outage_probability=rng.choice([0, 0, 0.1, 0.4]))
        self.has_rebooted = self.has_disk_or_clock_fault = False  # either may have ended a turn
        self.io_actor_factories = {
            base.GATEWAY: SimulatedGateway,
            base.KEEPERS: SimulatedKeepers,
            base.JOBS: SimulatedRunner,
        }
        self.clients, self.invariants = self.clients_type(self), self.checker_type(self)
        self.cluster = Cluster(self, directory, create_database())

    def should_inject(self, fault, weight=1):
        return fault in self.faults and self.rng.random() < self.faults[fault] * weight

    def create_tree(self, process_name, spawn):
        if process_name != "sessions":
            tree = self.job_trees[spawn.process] = self.job_tree_type(self, spawn.process)
        elif spawn.raw:
            tree = self.check_tree_type(self, spawn.process)
        else:
            self.agent_trees.append(tree := self.agent_tree_type(self, spawn.process))
        self.all_trees.append(tree)
        return tree

    def race_with_follow_up(self, turn):
        """`turn` has met an outage or failed its check. Aim requests and faults at what follows."""
        rng, call_later = self.rng, self.timeline.call_later
        key = self.invariants.key_by_tag[turn.tag]
        call_later(1, self.invariants.follow_ups.check_waiting, key, turn.tag)
        if not self.faults:
            return
        if rng.random() < 0.4:
            delay_s = rng.expovariate(rng.choice([0.5, 20, 300]))
            call_later(delay_s, self.clients.send_competing_request, key, turn)
        if turn.stop_reason == "outage" and rng.random() < 0.25:  # several keys for one breaker
            for _ in range(3):
                call_later(rng.expovariate(10), self.clients.send_run)
        if rng.random() < 0.2:
            call_later(rng.expovariate(rng.choice([0.5, 20, 300])), self._inject_disruption)

    def get_worktree(self, directory):
        if directory.startswith(WORKTREES_DIRECTORY):
            return self.worktrees.setdefault(directory, Worktree())

    def run(self):
        rng, call_later = self.rng, self.timeline.call_later
        try:
            with self.cluster.inject_write_faults():
                for name in self.processes:
                    call_later(0, self.cluster.start, name)
                offset_s = 0.01
                is_contended = self.clients.uses_one_agent
                for _ in range(rng.randint(3, 12) + 8 * is_contended):
                    rates = [8] if is_contended else [1, 20, 1000]
                    offset_s += rng.expovariate(rng.choice(rates))
                    call_later(offset_s, self.clients.send_random_request)
                    if rng.random() < 0.12:
                        call_later(
                            offset_s + rng.expovariate(rng.choice([2, 500])),
                            self._inject_disruption,
                        )
                self._advance_time(offset_s + self.fault_duration_s)
                self._advance_time(12 * bool(self.vendor.outage_count))  # the first retries
                self.faults, self.cluster.disk_is_full = {}, False
                self._settle_and_check()
        finally:
            self.cluster.close()
            self.cluster.db.close()

    def write_trace(self, path: Path):
        path.write_bytes(trace.encoder.encode_lines(self.cluster.trace_lines))

    def _inject_disruption(self):
        rng, cluster = self.rng, self.cluster
        match rng.choice(DISRUPTIONS) if self.faults else None:
            case "kill":
                cluster.crash(rng.choice(self.processes))
            case "kill all":
                for name in self.processes:
                    cluster.crash(name)
            case "full disk":
                cluster.disk_is_full = self.has_disk_or_clock_fault = True
                self.timeline.call_later(
                    rng.expovariate(1), setattr, cluster, "disk_is_full", False
                )
            case "clock jump":  # a suspend: every expired timer fires at once
                self.timeline.time += rng.choice([3, 4000])
                self.has_disk_or_clock_fault = True
            case "kill keeper" if self.all_trees:
                self.all_trees[-1].lose_keeper()
            case "reboot":
                self.has_rebooted = True
                cluster.reboot()
                for tree in self.all_trees:
                    tree.lose_keeper(reboot=True)
                    tree.has_child = False

    def _advance_time(self, seconds):
        expired = []
        self.timeline.call_later(seconds, expired.append, True)
        while not expired:
            self.timeline.advance()

    def _list_unsettled(self):
        query = "SELECT key, state FROM operations WHERE state != 'settled' ORDER BY key"
        return self.cluster.db.execute(query).fetchall()

    def _wait_until_settled(self):
        """Resolve each unknown outcome, as a user would. Everything else must settle unaided."""
        for _ in range(SETTLE_TIMEOUT_S // 6):
            self._advance_time(6)
            unsettled = self._list_unsettled()
            if (
                not unsettled
                and not self.clients.pending_calls
                and len(self.cluster.processes) == len(self.processes)
            ):
                return
            for key, state in unsettled:
                if state == "unknown":
                    self.resolved.add(key)
                    for tree in self.all_trees:
                        if tree.exit_event:
                            self.invariants.resolved_at[tree.agent_id] = self.timeline.time
                    self.clients.send_request(Resolve(key, "failed"))
        requests = [call.request for call in self.clients.pending_calls]
        check_invariant(
            False, "progress", f"{unsettled} never settled, and {requests} got no reply"
        )

    def _settle_and_check(self):
        self._wait_until_settled()
        for (agent_id,) in self.cluster.db.execute("SELECT id FROM agents").fetchall():
            if any(tree.agent_id == agent_id for tree in self.retained_trees["sessions"].values()):
                self.clients.send_request(Control(f"last-{agent_id}", "stop", agent_id))
        self._wait_until_settled()
        for key in sorted(
            {request.key for request in self.clients.work} | self.invariants.acknowledged
        ):
            self.clients.send_request(Inspect(key))
        operations = (call.operation for call in self.clients.calls.values() if call.operation)
        self.invariants.check_final_state({operation.key: operation for operation in operations})
        live_names = [tree.name for tree in self.all_trees if not tree.exit_event]
        check_invariant(not live_names, "progress", f"{live_names} outlived every operation")
        for process in self.cluster.processes.values():
            addresses = set(process.dispatcher.machines) - {base.ADMISSION}
            check_invariant(not addresses, "progress", f"{sorted(addresses)} never stopped")
        admission = self.cluster.processes["core"].dispatcher.machines[base.ADMISSION]
        check_invariant(
            not admission.entries, "progress", f"{list(admission.entries)} are still queued"
        )
