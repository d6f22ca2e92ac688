"""Runs one seed of the merge workload, on one machine or through a hub."""

from tests.simulation.hub_simulation import HubClients, HubInvariantChecker, HubSimulation
from tests.simulation.merging.clients import MergeClients
from tests.simulation.merging.invariants import MergeInvariantChecker
from tests.simulation.merging.processes import EditingAgentTree, MergeJobTree
from tests.simulation.merging.repository import Repository
from tests.simulation.simulation import Simulation


class MergeSimulation(Simulation):
    clients_type, checker_type = MergeClients, MergeInvariantChecker
    agent_tree_type, job_tree_type = EditingAgentTree, MergeJobTree
    fault_duration_s = 15

    def __init__(self, seed, directory):
        super().__init__(seed, directory)
        rng, call_later = self.rng, self.timeline.call_later
        self.repository = Repository(self)
        self.project_check = rng.choice([None, None, "project"])  # `[merge] verify`
        call_later(0.01, self.clients.send_batch)
        for _ in range(2):
            merge_offset_s = rng.uniform(3, 10)
            call_later(merge_offset_s, self.clients.merge_finished_workspaces)
            call_later(merge_offset_s + rng.expovariate(1), self.clients.send_follow_up_request)

    def race_with_swap(self, job):
        """Aim cancels, commits and faults at the check or swap `job`, and at what follows it."""
        rng, checks = self.rng, self.invariants.checks
        keys = self.invariants.list_unmerged_keys(checks[-1].commit) if checks else []
        keys = keys or list(self.invariants.merged_commits)[-1:]
        for probability, action, *arguments in (
            (0.15 * bool(keys), self.clients.cancel_merge, *rng.sample(keys, bool(keys))),
            (0.05, self.repository.add_foreign_commit),
            (0.1, self._inject_disruption),
            (0.05, job.lose_keeper),
        ):
            if self.faults and rng.random() < probability:
                delay_s = rng.expovariate(rng.choice([10, 300, 3000]))
                self.timeline.call_later(delay_s, action, *arguments)


class HubMergeClients(MergeClients, HubClients):
    pass


class HubMergeInvariantChecker(HubInvariantChecker, MergeInvariantChecker):
    pass


class HubMergeSimulation(MergeSimulation, HubSimulation):
    clients_type, checker_type = HubMergeClients, HubMergeInvariantChecker
