"""Comparing, removing and pruning a host's workspaces through its hub."""

import pytest

from corral import CorralError
from tests.integration.workspaces.repository import Repository


def test_member_compares_and_removes_only_its_own_workspaces(fleet, hub, host):
    repo = Repository(host.root / "app")
    member = fleet.add_client()
    hub.workspace_create(host="h", cwd="app", branch="foreign").check()
    member.workspace_create(host="h", cwd="app", branch="empty").check()
    member.run("sh echo one >a.txt", "scripted", host="h", cwd="app", branch="work").check()

    for name in ("h", "*"):
        rows = member.workspace_ls(changes=True, host=name)
        assert [(row.result, row.changes.state) for row in rows] == [
            (None, "unchanged"),
            ("succeeded", "unmerged"),
        ]
    assert [row.branch for row in member.workspace_prune(host="*")] == ["empty"]
    with pytest.raises(CorralError, match=r"a\.txt"):
        member.workspace_rm("work", host="h")
    member.workspace_rm("work", force=True, host="h").check()
    assert repo.list_refs() == ["foreign", "main"]
