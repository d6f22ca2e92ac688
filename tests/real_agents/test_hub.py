"""A real agent on a host, behind a link that fails."""

import contextlib

from tests.integration.hub.harness import Fleet
from tests.real_agents.harness import GATED_COMMAND, select_agents
from tests.support.processes import find_processes, is_alive, wait_until


@select_agents("claude", "codex")
def test_cancel_during_partition_is_delivered_after_hub_restart(
    agent, home, scripted, tmp_path_factory
):
    with contextlib.ExitStack() as resources:
        fleet = Fleet(tmp_path_factory.mktemp("fleet"), scripted, resources)
        hub, proxy = fleet.hub.client, fleet.create_proxy()
        token = hub.hub_invite("h", endpoint=proxy.endpoint)
        home.json("hub", "join", token, "--root", ".", "--max-permissions", "allow", env=agent.env)
        options = {"host": "h", "key": "k", "permissions": "allow"}
        agent_id = hub.run(f"RUN {GATED_COMMAND}", agent.name, wait=False, **options).agent_id
        tool = agent.wait_for_pid("tool")
        pids = hub.show(agent_id).pids
        assert tool in pids

        proxy.disconnect()
        assert hub.cancel("k").outcome == "pending"
        fleet.hub.kill_and_restart()
        assert hub.inspect("k").outcome == "pending" and is_alive(tool)
        proxy.restore()

        operation = wait_until(lambda: (op := hub.wait("k")).outcome != "pending" and op)
        assert (operation.outcome, operation.result) == ("settled", "canceled")
        assert not list(filter(is_alive, pids))
        assert hub.run(f"RUN {GATED_COMMAND}", agent.name, **options).result == "canceled"
        assert [entry.status for entry in hub.ls(host="h")] == ["stopped"]
        home.json("daemon", "stop")
        wait_until(lambda: not find_processes(home.root))
