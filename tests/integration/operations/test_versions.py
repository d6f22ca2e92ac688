"""A client whose daemon is replaced by a daemon of another release."""

import pytest

from corral import Client, CorralError
from corral.client import launch
from corral.client.daemon import Daemon
from corral.protocol.api.version import FEATURES, PROTOCOL
from corral.protocol.storage.home import Home
from tests.support.processes import wait_until


@pytest.fixture
def replace_daemon(home, monkeypatch):
    def replace(release, protocol=PROTOCOL, features=FEATURES):
        program = (
            "import runpy, corral.protocol.api.version as v;"
            f"v.RELEASE, v.PROTOCOL, v.FEATURES = {(release, protocol, features)!r};"
            "runpy.run_module('corral.actors.daemon')"
        )
        build_original_command = launch.build_command
        with monkeypatch.context() as patch, Client(home.path) as other_client:
            patch.setattr(
                launch,
                "build_command",
                lambda *args: [
                    build_original_command(*args)[0],
                    "-c",
                    program,
                    *build_original_command(*args)[4:],
                ],
            )
            other_client.daemon_stop(keep_agents=True)
            Daemon(Home(home)).start()

    return replace


def test_daemon_of_another_release_warns_once_and_works(home, client, replace_daemon, caplog):
    client.ls()
    replace_daemon("0.0.1")
    assert client.run("say hi", "scripted").text == "hi"
    assert client.ls()
    [warning] = caplog.messages
    assert "0.0.1" in warning and "corral daemon restart" in warning
    assert home.cli("ls").stderr == f"{warning}\n"
    wait_until(lambda: warning in home.cli("daemon", "status").stdout)

    home.json("daemon", "restart")
    assert client.ls() and caplog.messages == [warning]
    assert home.cli("ls").stderr == ""


@pytest.mark.parametrize(
    ("daemon_version", "expected_message"),
    [
        (("9.0.0", PROTOCOL + 1), "restart the program"),
        (("0.0.1", PROTOCOL, ("operations", "agents")), "'leases'.*corral daemon restart"),
    ],
)
def test_incompatible_daemon_receives_no_work(
    home, client, scripted, replace_daemon, daemon_version, expected_message
):
    client.ls()
    replace_daemon(*daemon_version)
    with pytest.raises(CorralError, match=expected_message) as caught:
        client.run("say hi", "scripted", key="k", lease=60)
    assert caught.value.code == "version_mismatch"

    home.json("daemon", "restart")
    assert (client.inspect("k").phases, scripted.read_agent_pids()) == ((), [])
    assert client.run("say hi", "scripted", key="k", lease=60).text == "hi"


def test_feature_is_available_after_daemon_upgrade(home, client, replace_daemon):
    replace_daemon("0.0.1", features=("agents",))
    client.ls()
    home.json("daemon", "restart")
    assert client.workspace_ls() == []


def test_older_daemon_ignores_the_limit_of_a_listing(home, client, replace_daemon):
    agent_id = client.exec(["true"]).check().agent_id
    replace_daemon("0.1.0", features=FEATURES[: FEATURES.index("hub") + 1])
    assert [agent.id for agent in client.ls(limit=0)] == [agent_id]
    assert "Cannot list the agents" not in home.cli("doctor").stdout
    with pytest.raises(CorralError, match="lacks the feature 'batches'"):
        client.ls(limit=0, result="failed")
