"""Runs one seed of the batch workload."""

from msgspec.structs import replace

from corral.protocol.api.requests import Inspect, Limits, ReadBatch
from corral.protocol.messages import base
from tests.simulation.agents import CheckTree
from tests.simulation.batching.clients import BatchClients
from tests.simulation.batching.gateway import BatchGateway
from tests.simulation.batching.invariants import BatchInvariantChecker
from tests.simulation.simulation import Simulation
from tests.simulation.violations import check_invariant


class TaskCheckTree(CheckTree):
    """A task's attempts and corrections share one command, so it cannot hold their tags."""

    def _parse_command(self, start):
        return self.rng.choice("001"), self.launch_request.prompt.split()[1]


class BatchSimulation(Simulation):
    clients_type, checker_type = BatchClients, BatchInvariantChecker
    check_tree_type = TaskCheckTree
    fault_duration_s = 8

    def __init__(self, seed, directory):
        super().__init__(seed, directory)
        self.batch_environments = set()  # the names of the submissions' files that exist
        self.io_actor_factories[base.GATEWAY] = BatchGateway
        for _ in range(3):  # most of these follow the batch's end
            self.timeline.call_later(self.rng.uniform(0, 8), self.clients.send_random_request)

    def stop_daemon(self):
        """The next command starts it again."""
        for name in self.processes:
            self.cluster.crash(name)

    def _list_unsettled(self):
        query = "SELECT key, 'active' FROM batches WHERE is_active ORDER BY key"
        return super()._list_unsettled() + self.cluster.db.execute(query).fetchall()

    def _settle_and_check(self):
        self._wait_until_settled()
        retried_at = self.timeline.time if self.rng.random() < 0.5 else None
        for batch in self.clients.batches.values() if retried_at else ():
            self.clients.send_request(replace(batch.request, retry=True, limits=Limits()))
        super()._settle_and_check()
        for key, batch in self.clients.batches.items():
            self.clients.send_request(ReadBatch(key, batch.revision))
            self.clients.send_request(Inspect(key))
            *_, inspection = self.clients.calls.values()
            self._wait_until_settled()
            self.invariants.check_final_batch(key, inspection.operation)
            if retried_at:
                self.invariants.check_retry(key, retried_at)
            batch.revision = 0  # the correction of a superseded attempt gets no revision
            self.clients.send_request(ReadBatch(key))
            self._wait_until_settled()
            self.invariants.check_usage(key, inspection.operation)
        check_invariant(
            not self.batch_environments,
            "no secret outlives its batch",
            f"the environments {sorted(self.batch_environments)} remain",
        )
