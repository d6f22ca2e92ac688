"""These tests are selected by `--agents`, and run only under `isolated`."""

import subprocess
from pathlib import Path

import pytest

from tests.real_agents.agent_env import AGENTS, prepare
from tests.real_agents.harness import RealAgent, is_isolated
from tests.real_agents.model_server import ModelServer

TEST_DIRECTORY = Path(__file__).parent


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--agents"):
        config.hook.pytest_deselected(
            items=[item for item in items if TEST_DIRECTORY in item.path.parents]
        )
        items[:] = [item for item in items if TEST_DIRECTORY not in item.path.parents]


@pytest.fixture(scope="session", autouse=True)
def _require_isolation():
    if not is_isolated():
        pytest.exit("Real agents run only under `isolated`. Use scripts/test --real-agents.", 2)


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture
def prepare_agent(request, model, home, client):
    """A function that configures the real agent `name` to call `model`."""
    # Long grace periods, so that a slow machine does not trigger stop escalation.
    home.configure({"stop.interrupt_grace": "20s", "stop.kill_grace": "20s"})

    def prepare_agent(name):
        env = prepare(name, home.root / "user", model.port, Path(request.config.option.agents))
        if name.endswith("-acp"):
            home.add_provider(name, [name])
        if name == "qwen":
            home.add_provider(name, [name, "--acp"])
        if name == "codex-acp":  # its sandbox is read-only, so a command that writes must leave it
            model.escalates = True
            with (home.path / "config.toml").open("a") as config:
                config.write('[[rules]]\nanswer = "allow"\ntool = "sandbox"\n')
        return RealAgent(name, env, client, home.work)

    return prepare_agent


@pytest.fixture(params=AGENTS)
def agent(request, prepare_agent, home):
    """Each real agent in turn, in an empty repository. `select_agents` selects a subset."""
    subprocess.run(["git", "init", "-q", home.work], check=True)
    return prepare_agent(request.param)
