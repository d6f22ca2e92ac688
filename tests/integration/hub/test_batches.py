"""Batches whose tasks run on joined hosts, from the hub's owner and from its clients."""

import pytest

from corral import Batch, CorralError, Task
from corral.actors.hub.authorization import require_permission
from corral.protocol.api.requests import SubmitBatch
from tests.integration.workspaces.conftest import _isolate_git_settings  # noqa: F401
from tests.integration.workspaces.repository import Repository


def build_batch(*tasks, **options):
    return Batch(tasks, key="b", defaults={"provider": "scripted", "host": "h"}, **options)


def test_client_runs_a_pipeline_on_a_host(fleet, hub, monkeypatch):
    repo = Repository(fleet.add_host(allow_exec=True).root)
    client = fleet.add_client()
    monkeypatch.setenv("PRIVATE", "secret")
    batch = build_batch(
        Task("plan", "env PRIVATE\nenv SHARED", env={"SHARED": "-shared"}),
        Task("implement", "sh echo one >new.txt", input_from="plan", worktree=True),
        Task("review", "sh cat new.txt", base_from="implement", merge_into="main"),
    )
    plan, _, review = operations = client.batch(batch)
    assert [(item.key, item.parent, item.result) for item in operations] == [
        (f"b/{name}", "b", "succeeded") for name in ("plan", "implement", "review")
    ]
    assert (plan.text, review.text.strip()) == ("unset-shared", "one")
    assert repo.git("rev-parse", "main") == review.merged_commit
    assert client.wait("b").result == "succeeded"
    assert all(operation.key.startswith("hub:") for operation in hub.ops())
    assert all(operation.repeated for operation in client.batch(batch))


def test_client_corrects_a_task_and_merges_its_batch(fleet, hub):
    repo = Repository(fleet.add_host(allow_exec=True).root)
    client = fleet.add_client()
    task = Task("first", "say no", worktree=True, verify="test -e fixed")
    (attempt,) = client.batch(build_batch(task))
    assert client.send(attempt.agent_id, "say no", host="h").error.code == "verify_failed"
    assert client.send(attempt.agent_id, "sh touch fixed", host="h").check().corrects == "b/first"
    assert client.wait("b").result == "succeeded"
    (merge,) = client.merge([], batch="b")
    assert repo.git("rev-parse", "main") == merge.merged_commit
    assert "1 merged" in client.report("b")


def test_batch_is_private_to_its_client_and_can_be_canceled(fleet, hub, host, scripted):
    client, other = fleet.add_client(), fleet.add_client("other")
    batch = build_batch(Task("first", "gate turn"), Task("second", "say two", after="first"))
    client.batch(batch, wait=False)
    scripted.wait_for_gate("turn")
    with pytest.raises(CorralError, match="no batch"):
        other.read_batch("b")
    other.cancel("b")
    assert client.inspect("b").outcome == "pending"
    scoped_key = hub.ops()[0].key.removesuffix("/first")
    reader = fleet.add_client("reader", read_only=True)
    assert reader.read_batch(scoped_key).task_count == 2
    with pytest.raises(CorralError, match="read-only"):
        reader.cancel(scoped_key)
    assert client.cancel("b").result == "canceled"
    assert client.wait("b").result == "canceled"
    assert scripted.read_prompts() == ["gate turn"]


def test_client_never_reaches_the_machine_of_the_hub(fleet, hub, scripted):
    Repository(fleet.hub.root)
    run = {"key": "b/local", "prompt": "say no", "provider": "scripted", "cwd": str(fleet.hub.root)}
    task = {"id": "local", "run": {"type": "run", **run}, "uses_batch_cwd": True}
    peer = fleet.add_raw_member(client=True)
    peer.send_request("batch", key="b", tasks=[task], cwd=str(fleet.hub.root))
    operation = peer.send_request("wait", key="b")["operation"]
    assert (operation["result"], operation["start_commit"]) == ("failed", None)
    assert scripted.read_prompts() == []
    group = peer.send_request("group", key="g", cwd=str(fleet.hub.root))["operation"]
    assert group["start_commit"] is None
    with pytest.raises(CorralError, match="Set `host`"):
        fleet.add_client().batch(Batch([Task("local", "say no", provider="demo")]))

    hub.batch(Batch([Task("local", "say private", provider="scripted")], key="own"))
    with pytest.raises(CorralError, match="hub's own machine"):
        fleet.add_client("reader", read_only=True).read_batch("own")


def test_revocation_ends_a_batch(fleet, hub, host, scripted):
    batch = build_batch(Task("first", "gate turn"), Task("second", "say two"), jobs=1)
    fleet.add_client().batch(batch, wait=False)
    scripted.wait_for_gate("turn")
    scoped_key = hub.ops()[0].key.removesuffix("/first")
    hub.hub_revoke("program")
    assert hub.wait(scoped_key).result == "canceled"
    assert scripted.read_prompts() == ["gate turn"]


def test_base_from_is_refused_by_an_older_host(fleet, hub):
    peer = fleet.add_raw_member("h")
    tasks = Task("first", "one", worktree=True), Task("second", "two", base_from="first")
    hub.batch(build_batch(*tasks), wait=False)
    peer.answer_next_call(result="succeeded", phases=["run"], workspace_id="0123456789abcdef")
    assert peer.answer_next_call()["type"] == "inspect"  # an earlier hub may have sent the task
    assert hub.wait("b").result == "failed"
    error = hub.read_batch("b").tasks[1].operation.error
    assert error.code == "version_mismatch" and "`base_from`" in error.message


def test_host_takes_no_batch_from_its_hub():
    """Its grant applies to the fields of one request, and not to those of nested tasks."""
    with pytest.raises(CorralError, match="not allowed over TCP"):
        require_permission("hub", SubmitBatch("b", ()))
