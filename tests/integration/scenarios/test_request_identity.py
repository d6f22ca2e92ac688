"""`--env` is part of a request, and a caller is identified by its process ancestry."""

import hashlib
import shlex

import pytest

from corral import CorralError
from tests.support.processes import wait_until

PRINT_TARGET = ["sh", "-c", "echo $TARGET"]


def expect_conflict(call, *arguments, **options):
    with pytest.raises(CorralError) as caught:
        call(*arguments, **options)
    assert caught.value.code == "agent_request_key_conflict"


def test_changed_env_is_conflict_across_restart(client, monkeypatch):
    client.exec(PRINT_TARGET, key="k", env={"TARGET": "staging", "OTHER": "1"}).check()
    client.daemon_restart()
    monkeypatch.setenv("INHERITED", "does not count")
    assert client.exec(PRINT_TARGET, key="k", env={"OTHER": "1", "TARGET": "staging"}).repeated
    expect_conflict(client.exec, PRINT_TARGET, key="k", env={"TARGET": "live", "OTHER": "1"})
    expect_conflict(client.exec, PRINT_TARGET, key="k")


def test_added_env_is_conflict(client):
    client.exec(PRINT_TARGET, key="k").check()
    expect_conflict(client.exec, PRINT_TARGET, key="k", env={"TARGET": "live"})


def test_changed_env_is_conflict_for_creation_key_and_message_id(client):
    agent_id = client.create("scripted", creation_key="c", env={"A": "1"}).agent_id
    expect_conflict(client.create, "scripted", creation_key="c", env={"A": "2"})
    client.send(agent_id, "say hi", message_id="m", env={"A": "1"}).check()
    assert client.send(agent_id, "say hi", message_id="m", env={"A": "1"}).repeated
    expect_conflict(client.send, agent_id, "say hi", message_id="m", env={"A": "2"})


def test_changed_env_is_accepted_after_failed_launch(client):
    failed = client.exec(["true"], key="k", env={"PATH": "/nonexistent"})
    assert failed.error.code == "command_not_found"
    client.exec(["true"], key="k", env={"PATH": "/usr/bin:/bin"}).check()


def test_env_value_and_its_plain_digest_are_not_stored(home, client):
    client.exec(["true"], key="k", env={"TOKEN": "secret-4711"}).check()
    client.daemon_stop()
    stored = b"".join(path.read_bytes() for path in home.path.rglob("*") if path.is_file())
    assert b"secret-4711" not in stored
    assert hashlib.sha256(b"TOKEN=secret-4711").hexdigest()[:16].encode() not in stored


@pytest.mark.parametrize(
    "prefix", ["env -u CORRAL_AGENT", "env CORRAL_AGENT=other", "setsid -f env -i {home}"]
)
def test_child_with_changed_environment_stays_under_its_parent(home, client, scripted, prefix):
    child = [*home.command, "run", "-p", "scripted", "--key=child", "--detach", "gate child"]
    command = f"{prefix.format(home=f'CORRAL_HOME={home.path}')} {shlex.join(child)}"
    client.run(f"sh {command}\ngate parent", provider="scripted", key="parent", wait=False)
    scripted.wait_for_gate("child")
    assert client.inspect("child").parent == "parent"
    client.cancel("parent")
    assert client.inspect("child").result == "canceled"


def test_agent_without_its_variables_cannot_grant_permission(home, client):
    agent_id = client.run("ask", provider="scripted", key="asker", wait=False).agent_id
    wait_until(lambda: client.show(agent_id).questions)
    scrubbed_command = ["env", "-u", "CORRAL_AGENT", "-u", "CORRAL_KEEPER", *home.command]
    rejected = client.exec([*scrubbed_command, "permit", agent_id, "allow", "--json"])
    assert "An agent cannot grant permissions" in rejected.text
    assert (
        "outside the agent" in client.exec([*scrubbed_command, "daemon", "restart", "--json"]).text
    )
    assert client.show(agent_id).questions
