"""Three real agents change one repository at once."""

from pathlib import Path

from tests.integration.workspaces.repository import (
    IDENTITY,
    Repository,
    get_checkout_state,
    run_git,
)
from tests.real_agents.harness import GATED_COMMAND
from tests.support.processes import is_alive

# A commit, and then a staged, an unstaged, an untracked and an ignored file.
EDIT_SCRIPT = (
    "echo {0} >a.txt; git commit -qam {0}; echo {0} >b.txt; git add b.txt; echo more >>b.txt; "
    "head -c 4096 /dev/urandom >{0}.bin; chmod +x {0}.bin; echo {0} >.env; "
    f"printf begun >src/c.txt; {GATED_COMMAND}; echo ' and ended' >>src/c.txt"
)


def test_worktrees_are_restored_exactly_after_cancel_and_archive(prepare_agent, home, client):
    repository = Repository(home.work)
    initial_checkout = get_checkout_state(home.work)
    agents = [prepare_agent(name) for name in ("claude", "codex", "gemini")]
    for agent in agents:
        agent.env |= IDENTITY
        agent.create(branch=agent.name)
        agent.cwd = Path(agent.show().cwd)
        agent.send(f"RUN {EDIT_SCRIPT.format(agent.name)}", key=agent.name, wait=False)
    tools = [agent.wait_for_pid("tool") for agent in agents]
    assert all(map(is_alive, tools))

    canceled, *others = agents
    assert client.cancel(canceled.name).result == "canceled"
    assert list(map(is_alive, tools)) == [False, True, True]
    for agent in others:
        (agent.cwd / "finish").touch()
        client.wait(agent.name).check()
    contents = [(agent.cwd / "src/c.txt").read_text() for agent in agents]
    assert contents == ["begun", "begun and ended\n", "begun and ended\n"]

    expected_states = [get_checkout_state(agent.cwd) for agent in agents]
    pids = [pid for agent in agents for pid in agent.show().pids]
    for agent in agents:
        client.workspace_archive(agent.name).check()
        assert not agent.cwd.exists()
    assert not list(filter(is_alive, pids))
    repository.prune_everything()

    for agent in agents:
        client.workspace_restore(agent.name).check()
    assert [get_checkout_state(agent.cwd) for agent in agents] == expected_states
    assert get_checkout_state(home.work) == initial_checkout
    for agent in agents:
        assert run_git(agent.cwd, "show", "HEAD:a.txt") == agent.name
        assert f"{agent.name}.bin" in agent.send("HISTORY").check().text
