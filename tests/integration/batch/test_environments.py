"""A batch's environments are in owner-only files until it has ended, and nowhere else."""

import stat

from corral.protocol.storage.home import Home
from tests.integration.scenarios.test_privacy import SECRET, find_files_with_secret
from tests.support.driver import Driver
from tests.support.processes import wait_until

# The tasks print only the length of a value, so that no answer has the secret.
PRINT_LENGTHS = "sh echo ${#FROM_CALLER} ${#FROM_TASK}"
TASKS = f"""
key = "b"
jobs = 1
defaults.provider = "scripted"
task = [
    {{id = "first", prompt = "gate g"}},
    {{id = "plain", prompt = "{PRINT_LENGTHS}"}},
    {{id = "added", prompt = "{PRINT_LENGTHS}", env.FROM_TASK = "{SECRET}"}},
    {{id = "replaced", prompt = "{PRINT_LENGTHS}", env.FROM_CALLER = "x"}},
]
"""


def list_environment_files(home):
    return [path for path in Home(home).callers.iterdir() if path.name != "daemon"]


def wait_for_deletion(home):
    wait_until(lambda: not list_environment_files(home), "the environments to be deleted")


def test_environments_are_private_survive_restart_and_are_deleted(batch, home, client, scripted):
    assert home.cli("daemon", "start").code == 0
    batch.path.write_text(TASKS)
    assert batch.cli("--detach", env={"FROM_CALLER": SECRET}, umask=0).code == 0
    scripted.wait_for_gate("g")
    paths = find_files_with_secret(home)
    assert {path.parent for path in paths} == {Home(home).callers}
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}

    Driver(client, scripted).kill_daemon()
    scripted.open_gate("g")
    assert client.wait("b").result == "succeeded"
    answers = [task.operation.text.split() for task in client.read_batch("b").tasks[1:]]
    length = str(len(SECRET))
    assert answers == [[length, "0"], [length, length], ["1", "0"]]
    wait_for_deletion(home)
    assert home.cli("daemon", "stop").code == 0
    assert list(home.path.rglob("core.*.jsonl"))  # so the search covers traces
    assert find_files_with_secret(home) == []


def test_rerun_replaces_environment(batch, home, client, scripted):
    batch.write("jobs = 1", a="gate g", b="env VALUE")
    batch.cli("--detach", env={"VALUE": "old"})
    scripted.wait_for_gate("g")
    batch.cli("--detach", env={"VALUE": "new"})
    scripted.open_gate("g")
    client.wait("b")
    assert client.inspect("b/b").text == "new"
    wait_for_deletion(home)


def test_cancel_and_conflict_delete_environments(batch, home, client, scripted):
    batch.write("jobs = 1", a="gate g", b="say hi")
    batch.cli("--detach")
    scripted.wait_for_gate("g")
    batch.write("jobs = 1", a="say edited", b="say hi")
    assert batch.cli("--detach").code == 4
    client.cancel("b")
    wait_for_deletion(home)
