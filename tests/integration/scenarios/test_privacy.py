"""A caller's environment reaches only its own agent, and state files are private."""

import base64
import stat

import pytest

from corral.protocol.storage.home import Home
from tests.support.processes import read_proc_file, wait_until

SECRET = "correct-horse-battery-staple"
ENV = {"API_KEY": SECRET}
# Frames encode an environment in base64, so the encoding of SECRET depends on its offset.
SECRET_ENCODINGS = [
    SECRET.encode(),
    *(base64.b64encode(SECRET[offset:].encode())[:-4] for offset in range(3)),
]


def find_files_with_secret(home):
    def contains_secret(path):
        try:
            return path.is_file() and any(map(path.read_bytes().__contains__, SECRET_ENCODINGS))
        except FileNotFoundError:
            return False

    return list(filter(contains_secret, home.path.rglob("*")))


def test_state_and_sockets_are_accessible_only_to_owner(home, scripted):
    permissive_umask = {"umask": 0}
    Home(home).state.mkdir()
    Home(home).state.chmod(0o777)
    agent_id = home.json("run", "-p", "scripted", "--detach", "gate g", **permissive_umask)[
        "agent_id"
    ]
    scripted.wait_for_gate("g")
    home.json("send", agent_id, "say queued", "--detach", **permissive_umask)
    state = Home(home).state
    modes = {path: path.lstat().st_mode for path in (state, *state.rglob("*"))}
    assert any(map(stat.S_ISSOCK, modes.values()))
    assert [path for path, mode in modes.items() if mode & 0o077 and not stat.S_ISLNK(mode)] == []


def test_actor_bytecode_stays_readable_by_other_users(home, tmp_path_factory):
    cache = tmp_path_factory.mktemp("bytecode")
    variables = {"PYTHONPYCACHEPREFIX": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    assert home.cli("daemon", "start", env=variables, umask=0o022).code == 0
    (bytecode_path,) = cache.glob("**/actors/fence/machine.*.pyc")
    assert stat.S_IMODE(bytecode_path.parent.stat().st_mode) == 0o755


def test_agent_inherits_caller_umask_and_cwd(home):
    for umask in (0o027, 0o002):
        directory = home.work / f"{umask:o}"
        directory.mkdir()
        operation = home.json("run", "-p", "scripted", "sh umask; pwd", umask=umask, cwd=directory)
        assert operation["text"].split() == [f"{umask:04o}", str(directory)]


def test_caller_variables_never_reach_another_agent(home, client, driver):
    operation = home.json(
        "run", "-p", "scripted", "env API_KEY", "--keep", env=ENV | {"LC_MINE": "1"}
    )
    assert operation["text"] == SECRET
    assert client.run("env API_KEY\nenv LC_MINE", "scripted").text == "unsetunset"
    daemon_pids = [
        *driver.get_daemon_pids().values(),
        client.show(operation["agent_id"]).keeper_pid,
    ]
    assert not any(
        SECRET.encode() in read_proc_file(pid, "environ") + read_proc_file(pid, "cmdline")
        for pid in daemon_pids
    )


def test_live_process_keeps_environment_and_resumed_process_gets_sender_environment(client):
    agent_id = client.create("scripted", env={"WHO": "creator"}).agent_id
    assert client.send(agent_id, "env WHO", env={"WHO": "sender"}).text == "creator"
    client.stop(agent_id)
    assert client.send(agent_id, "env WHO", env={"WHO": "sender"}).text == "sender"


def test_environment_is_stored_only_until_launch_if_no_follow_up_is_possible(
    home, client, scripted, driver
):
    home.configure({"limits.max_running": 1})
    driver.run("first")
    client.run("gate k", "scripted", key="k", env=ENV, outage_timeout=0, wait=False)
    assert len(find_files_with_secret(home)) == 1
    driver.finish("first")
    scripted.wait_for_gate("k")
    wait_until(lambda: not find_files_with_secret(home))


def test_environment_is_stored_only_until_operation_ends(home, driver):
    driver.run("k", env=ENV)
    assert len(find_files_with_secret(home)) == 1
    driver.finish("k")
    wait_until(lambda: not find_files_with_secret(home))


@pytest.mark.parametrize("should_crash", [False, True])
def test_work_that_never_launches_leaves_no_stored_environment(
    home, client, driver, agent_id, should_crash
):
    home.add_provider("missing", ["no such program"])
    driver.send(agent_id, "first", message_id="m", env=ENV)
    client.send(agent_id, "say never", key="canceled", env=ENV, wait=False)
    client.send(agent_id, "gate first\nsay done", key="joined", message_id="m", env=ENV, wait=False)
    if should_crash:
        driver.kill_daemon()
    client.cancel("canceled")
    client.send(agent_id, "say never", busy="fail", env=ENV)
    client.run("say never", "missing", env=ENV)
    client.run("say never", "scripted", timeout=0, env=ENV)
    driver.finish("first")
    client.wait("joined")
    client.send(agent_id, "gate first\nsay done", message_id="m", env=ENV)
    client.ls()
    assert find_files_with_secret(home) == []
