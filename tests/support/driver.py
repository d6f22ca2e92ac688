"""Runs scripted agents up to a gate, and inspects their operations and processes."""

import pytest

from corral import CorralError
from tests.support.processes import is_alive, kill_together, wait_until

CANCELED = "agent_request_canceled"
CONFLICT = "agent_request_key_conflict"
UNKNOWN = "agent_request_outcome_unknown"


def get_state(operation):
    return operation.outcome, operation.result


def expect_error(call, *arguments, **options):
    """Assert that `call` raises a CorralError, and return it."""
    with pytest.raises(CorralError) as error_info:
        call(*arguments, **options)
    return error_info.value


class Driver:
    def __init__(self, client, scripted):
        self._client = client
        self._scripted = scripted

    def run(self, key, *steps, then="say done", **options):
        """Start a run that executes `steps` and blocks at the gate `key`. Return its agent id."""
        prompt = self._build_gated_prompt(key, steps, then)
        operation = self._client.run(prompt, "scripted", key=key, wait=False, **options)
        self._scripted.wait_for_gate(key)
        return operation.agent_id

    def send(self, agent, key, *steps, then="say done", **options):
        """Start a turn of `agent` that executes `steps` and blocks at the gate `key`."""
        self._client.send(
            agent, self._build_gated_prompt(key, steps, then), key=key, wait=False, **options
        )
        self._scripted.wait_for_gate(key)

    def finish(self, key):
        self._scripted.open_gate(key)
        return self._client.wait(key)

    def wait_for_status(self, agent, status):
        def get_matching_agent():
            agent_info = self._client.show(agent)
            return agent_info if agent_info.status == status else None

        return wait_until(get_matching_agent, f"the agent to be {status}")

    def wait_until_settled(self, key):
        """Poll. Unlike `wait`, this continues past the stop timeout and registers no waiter."""

        def get_finished_operation():
            operation = self._client.inspect(key)
            return operation if operation.outcome != "pending" else None

        return wait_until(get_finished_operation, f"operation {key!r} to finish")

    def read_text(self, agent):
        return "".join(event.text for event in self._client.logs(agent) if event.type == "text")

    def get_live_pids(self):
        """Return the pids of all running agent processes and their children."""
        return list(
            filter(is_alive, self._scripted.read_agent_pids() + self._scripted.read_child_pids())
        )

    def get_daemon_pids(self):
        return {process.role: process.pid for process in self._client.daemon_status().processes}

    def kill_daemon(self, *extra_pids):
        """SIGKILL the whole daemon, and `extra_pids` at the same time."""
        killed_pids = set(self.get_daemon_pids().values())
        kill_together([*killed_pids, *extra_pids])

        def has_exited():  # a waiting client may already have started a new daemon
            status = self._client.daemon_status()
            pids = {process.pid for process in status.processes}
            return not status.running or (pids and not pids & killed_pids)

        wait_until(has_exited, "the daemon to release its lock")

    def reboot(self, *agents):
        """Simulate a reboot: kill the daemon, `agents` and their keepers at the same time."""
        agent_infos = map(self._client.show, agents)
        self.kill_daemon(*(pid for agent in agent_infos for pid in (agent.keeper_pid, *agent.pids)))

    @staticmethod
    def _build_gated_prompt(gate, steps, then):
        return "\n".join([*steps, f"gate {gate}", then])
