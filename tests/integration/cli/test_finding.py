"""The filters of `ls` and `ops`, the candidates of an ambiguous name, and readable times."""

import re

import pytest

from corral import CorralError
from tests.integration.hub.conftest import fleet  # noqa: F401
from tests.integration.workspaces.conftest import _isolate_git_settings, repo  # noqa: F401


def list_keys(items):
    return [item.key for item in items]


def test_ls_and_ops_filter_by_batch_and_result(client, cli, home, scripted):
    path = home.work / "tasks.toml"
    path.write_text(
        'jobs = 1\n[defaults]\nprovider = "scripted"\n'
        '[[task]]\nid = "good"\nprompt = "x"\n'
        '[[task]]\nid = "bad"\nprompt = "x"\nverify = "false"\n'
    )
    assert cli("batch", path).code == 1
    good, bad = f"{path}/good", f"{path}/bad"
    client.run("x", provider="scripted", verify="false", key=f"{path}/other")
    client.run("gate g", provider="scripted", key="busy", wait=False)
    scripted.wait_for_gate("g")

    assert [agent.result for agent in client.ls()] == ["succeeded", "failed", "failed", "pending"]
    for method in (client.ls, client.ops):
        assert list_keys(method(batch="tasks.toml")) == [good, bad]
        assert list_keys(method(batch=str(path), result="failed")) == [bad]
        assert list_keys(method(result="succeeded")) == [good]
        assert list_keys(method(result="pending")) == ["busy"]
        assert list_keys(method(result="unknown")) == []
    assert set(list_keys(client.ops(result="failed"))) == {str(path), bad, f"{path}/other"}
    header, row = cli("ls", "--batch", path, "--result", "failed").stdout.splitlines()
    assert (header.split()[2], row.split()[2]) == ("RESULT", "failed")

    client.cancel("busy")
    client.send("good", "error -32603 broken", key="later")
    assert list_keys(client.ls(result="canceled")) == ["busy"]
    assert list_keys(client.ls(batch=str(path), result="failed")) == ["later", bad]
    result = cli("ops", "--batch", "misspelt")
    assert result.code != 0
    assert "There is no batch 'misspelt'" in result.stderr


def test_ops_omits_only_succeeded_internal_archive_keys(client, repo):  # noqa: F811
    failed_key = f"archive-{'0' * 16}-1-{'0' * 16}"
    client.exec(["false"], key=failed_key)
    operation = client.exec(["true"], key="work", worktree=True).check()
    client.workspace_archive(operation.workspace_id, key="archive-work").check()

    assert list_keys(client.ops(limit=3)) == [failed_key, "work", "archive-work"]
    [internal] = client.ops(prefix=f"archive-{operation.workspace_id}")
    assert (internal.agent_id, internal.result) == (operation.agent_id, "succeeded")


def test_ls_limit_omits_only_earlier_stopped_agents(client, scripted):
    client.create("scripted", key="idle").check()
    client.run("gate g", provider="scripted", key="busy", wait=False)
    scripted.wait_for_gate("g")
    for key in ("old", "new", "archived"):
        client.run("x", provider="scripted", key=key, archive=key == "archived").check()
    client.daemon_restart()  # forgets which agents have stopped recently

    assert list_keys(client.ls(limit=0)) == ["idle", "busy"]
    assert list_keys(client.ls(limit=1)) == ["idle", "busy", "new"]
    assert list_keys(client.ls(limit=2, result="succeeded")) == ["idle", "old", "new"]
    client.send(client.inspect("old").agent_id, "gate h", key="resumed", wait=False)
    assert list_keys(client.ls(limit=0)) == ["idle", "busy", "resumed"]


def test_hub_client_filters_only_its_own_work(fleet):  # noqa: F811
    fleet.add_host()
    first, second = fleet.add_client("first"), fleet.add_client("second")
    options = {"provider": "scripted", "host": "h", "cwd": "."}
    first.run("x", key="p", **options)
    first.run("error -32603 broken", key="child", parent="p", **options)
    for method in (first.ls, first.ops):
        assert list_keys(method(result="succeeded")) == ["p"]
        assert list_keys(method(batch="p", result="failed")) == ["child"]
    assert list_keys(first.ls(limit=2)) == ["p", "child"]
    assert second.ls(limit=2) == []
    assert second.ls(result="failed") == second.ops(result="failed") == []
    with pytest.raises(CorralError, match="There is no batch 'p'"):
        second.ls(batch="p")


def test_ambiguous_name_lists_its_candidates(client, cli, repo):  # noqa: F811
    options = {"provider": "scripted", "title": "twin", "cwd": repo.path, "worktree": True}
    operations = [client.run("x", key=key, **options) for key in ("one", "two")]
    agents, workspaces = cli("show", "twin"), cli("workspace", "diff", "twin")
    assert agents.code == workspaces.code == 2
    for operation in operations:
        assert f"\n  {operation.agent_id}  twin  scripted  {operation.key}\n" in agents.stderr
        assert f"\n  {operation.workspace_id}  {operation.branch}  active\n" in workspaces.stderr


def test_times_are_readable_in_plain_output_and_numbers_in_json(client, cli):
    operation = client.run("x", provider="scripted", key="k")
    output = cli("inspect", "k").stdout
    for name in ("started_at", "ended_at"):
        assert re.search(rf"^{name} +\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d ", output, re.MULTILINE)
        assert cli("inspect", "k", "--json").json[name] == getattr(operation, name)
