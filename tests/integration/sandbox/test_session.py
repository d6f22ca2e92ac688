"""What corral runs for a sandboxed agent: its terminals, its file calls and `--verify`."""

import json
import os
import shlex
import socket
import sys
from pathlib import Path

import pytest

from corral.actors.session.io.agent_paths import open_for_reading, open_for_writing, open_root
from corral.protocol.storage.home import Home
from tests.integration.sandbox.agent_steps import PROVIDER, add_provider, run_steps
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def _add_provider(home):
    add_provider(home)


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_terminal_and_verify_are_confined(home, switch_user, is_sandboxed):
    (outside := home.root / "outside").mkdir()
    (outside / "secret").write_text("marker")
    switch_user()
    probe = f"(cat {outside}/secret; echo $SECRET; touch {outside}/$0) 2>/dev/null; true"
    options = ["--sandbox"] * is_sandboxed + ["--verify", f"sh -c '{probe}' verify >verified"]
    step = ("terminal", {"command": "sh", "args": ["-c", probe, "terminal"]})
    _, (output,) = run_steps(home, options, step, env={"SECRET": "-variable"})
    expected_output = "\n" if is_sandboxed else "marker-variable\n"
    assert output == (home.work / "verified").read_text() == expected_output
    expected_names = {"secret"} if is_sandboxed else {"secret", "terminal", "verify"}
    assert {path.name for path in outside.iterdir()} == expected_names


def test_terminal_and_verify_share_the_private_tmp_of_their_agent(home):
    options = ["--sandbox", "--verify", "grep -q terminal /tmp/shared"]
    terminal = ("terminal", {"command": "cat /tmp/shared; echo terminal >/tmp/shared"})
    _, results = run_steps(home, options, ("sh", "echo agent >/tmp/shared"), terminal)
    assert results == ["", "agent\n"]


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_file_calls_do_not_reach_state_below_the_workspace(home, switch_user, is_sandboxed):
    config_path = home.path / "config.toml"
    config_text = config_path.read_text()
    switch_user()
    _, (config, _, _, text) = run_steps(
        home,
        ["--sandbox"] * is_sandboxed + ["--cwd", home.root],
        ("fs/read_text_file", {"path": str(config_path)}),
        ("fs/write_text_file", {"path": f"{home.path}/state/marker", "content": "x"}),
        ("fs/write_text_file", {"path": f"{home.work}/new/file", "content": "written"}),
        ("fs/read_text_file", {"path": f"{home.work}/new/file"}),
    )
    assert text == {"content": "written"}
    assert (home.work / "new/file").read_text() == "written"
    assert (config.get("content") != config_text) is is_sandboxed
    assert (home.path / "state/marker").exists() is not is_sandboxed


@pytest.mark.parametrize("path", ["directory_link/file", "directory_link/new/file", "file_link"])
def test_file_call_follows_no_symlink_that_appears_after_its_permission(tmp_path, path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").touch()
    (tmp_path / "directory_link").symlink_to(outside)
    (tmp_path / "file_link").symlink_to(outside / "file")
    with open_root(0, None, Home()) as root_fd:
        with pytest.raises(OSError, match="symbolic links"):
            open_for_reading(root_fd, f"{tmp_path}/{path}")
        with pytest.raises(OSError, match="symbolic links"):
            open_for_writing(root_fd, f"{tmp_path}/{path}", 0o022)
    assert [entry.name for entry in outside.iterdir()] == ["file"]


def test_file_call_is_refused_if_another_process_has_the_agent_pid():
    with (
        pytest.raises(ProcessLookupError),
        open_root(os.getpid(), "session-0-1", Home()),
    ):
        pass


@pytest.mark.parametrize("variables", ["", "env -u CORRAL_HOME"])
def test_corral_command_in_the_sandbox_is_forbidden(home, client, variables):
    home.configure({"sandbox.read": list_code_directories()})
    client.run("hold", "scripted", key="unrelated", wait=False)
    command = f"{variables} {shlex.join(home.command)} cancel unrelated --json"
    _, (output,) = run_steps(home, ["--sandbox"], ("sh", command))
    assert '"code":"forbidden"' in output, output
    assert not client.inspect("unrelated").fenced
    run_steps(home, [], ("sh", f"{shlex.join(home.command)} cancel unrelated"))
    assert client.inspect("unrelated").fenced


def test_open_refuses_a_sandboxed_agent_without_stopping_it(home, client):
    agent_id = client.create(PROVIDER, sandbox=True).check().agent_id
    result = home.cli("open", agent_id)
    assert (result.code, "is sandboxed" in result.stderr) == (2, True)
    assert client.show(agent_id).status == "idle"


def test_blocked_host_is_named_once_in_each_turn(home, client):
    with socket.create_server(("127.0.0.1", 0)) as server:
        host = f"127.0.0.1:{server.getsockname()[1]}"
        step = ("sh", f"curl --silent --noproxy '' --proxy $HTTP_PROXY http://{host}/")
        agent_id = client.create(PROVIDER, sandbox=True).check().agent_id
        prompts = [[step, step], [], [step]]
        notes = [client.send(agent_id, json.dumps(steps)).check().notes for steps in prompts]
    note = f"The sandbox blocked {host}. To allow it, add --allow-host {host}."
    assert notes == [(note,), (), (note,)]
    logged = [event.text for event in client.logs(agent_id) if event.kind == "sandbox"]
    assert logged == [f"{note}\n"] * 2


def test_blocked_host_is_named_once_across_a_daemon_crash(home, client):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        request = f"curl --silent --noproxy '' --proxy $HTTP_PROXY {url}"
        script = f"{request}a; touch blocked; until [ -e resume ]; do sleep 0.02; done; {request}b"
        client.run(json.dumps([("sh", script)]), PROVIDER, sandbox=True, key="k", wait=False)
        wait_until((home.work / "blocked").exists, "the first request")
        home.kill_daemon()
        (home.work / "resume").touch()
        assert len(client.wait("k").check().notes) == 1
    assert client.report("k").count("The sandbox blocked 127.0.0.1") == 1
    assert [event.kind for event in client.logs("k")].count("sandbox") == 1


def list_code_directories():
    repository = str(Path(__file__).parents[3])
    return [repository, sys.prefix, sys.base_prefix, *filter(os.path.isdir, sys.path)]
