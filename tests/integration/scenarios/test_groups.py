"""Group keys, which have limits but no work, and `await_change`."""

import pytest

from corral import CorralError
from tests.support.processes import wait_until


def test_group_deadline_times_out_children_and_repeat_does_not_extend_it(client):
    assert not client.group("g", timeout=0.5).repeated
    assert client.group("g", timeout=600).repeated
    assert client.run("hold", "scripted", parent="g").result == "timed_out"
    assert client.run("say late", "scripted", parent="g").delivered is False
    assert client.group("g").result == "timed_out"


def test_group_inherits_parent_permissions_and_cancel(client):
    client.run("say hi", "scripted", key="top", permissions="deny").check()
    client.group("g", parent="top")
    assert client.run("ask", "scripted", parent="g", permissions="allow").denied
    client.cancel("top")
    assert client.run("say hi", "scripted", parent="g").result == "canceled"


def test_group_rejects_key_that_has_work(client):
    client.run("say hi", "scripted", key="k").check()
    with pytest.raises(CorralError, match="not for a group"):
        client.group("k", budget=1)


def test_revision_changes_when_agent_starts_tool_call(client, scripted):
    agent_id = client.run("gate g\nopen-tool Search\nhold", "scripted", wait=False).agent_id
    scripted.wait_for_gate("g")
    revision = client.await_change()
    scripted.open_gate("g")
    wait_until(lambda: client.show(agent_id).tool == "Search")
    assert client.await_change(revision) != revision
