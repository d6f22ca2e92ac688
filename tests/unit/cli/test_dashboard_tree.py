"""The order of the dashboard's rows."""

from corral.protocol.api.results import Agent, Operation
from corral.top.tree import build_tree_rows


def test_mutual_parents_form_no_cycle():
    fields = {"provider": "demo", "status": "running", "workspace_id": "w", "cwd": "/"}
    agents = [Agent(id=name, title=name, key=name, created_at=0, **fields) for name in "ab"]
    operations = {
        key: Operation(key=key, agent_id=key, parent=parent) for key, parent in ("ab", "ba")
    }
    assert [row.tree_prefix + row.name for row in build_tree_rows(agents, operations)] == [
        "b",
        "└ a",
    ]
