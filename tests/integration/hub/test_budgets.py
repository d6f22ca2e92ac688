"""Usage on hosts reaches the hub as it is reported, and counts against the hub's budgets."""

import pytest

from tests.support.processes import wait_until
from tests.support.usage_steps import format_cost_step, sum_costs


def join_host(fleet, name="h"):
    host = fleet.add_host(name)
    host.home.configure({"providers.scripted.reports_cost": True})
    return host


def test_ancestor_budget_stops_running_children_on_several_hosts(fleet, hub):
    join_host(fleet, "a"), join_host(fleet, "b")
    hub.group("root", budget=1)
    hub.group("group", parent="root")
    prompt, keys = f"{format_cost_step(0.4)}\nhold", ["first", "x" * 512, "third"]
    for index, (key, host) in enumerate(zip(keys, "aab", strict=True)):
        wait_until(lambda index=index: sum_costs(hub, key="root") == pytest.approx(0.4 * index))
        hub.run(prompt, "scripted", host=host, key=key, parent="group", wait=False)
    assert [hub.wait(key).result for key in keys] == ["over_budget"] * 3
    assert sum_costs(hub) == 1.2


def test_usage_of_host_local_descendants_counts_once_after_partition_and_crashes(fleet, hub):
    host = join_host(fleet)
    hub.group("root", budget=1)
    hub.run(format_cost_step(0.25), "scripted", host="h", parent="root", key="sibling").check()
    prompt = f"{format_cost_step(0.25)}\nhold"
    hub.run(prompt, "scripted", host="h", parent="root", key="k", wait=False)
    wait_until(lambda: sum_costs(hub) == 0.5)
    host.proxy.disconnect()
    [parent] = [operation.key for operation in host.client.ops() if operation.key.endswith(":k")]
    host.client.run(format_cost_step(0.125), "scripted", parent=parent, cwd=host.root).check()
    host.client.run(format_cost_step(9), "scripted", cwd=host.root).check()  # not the hub's
    host.kill_and_restart(), fleet.hub.kill_and_restart()
    host.proxy.restore()
    wait_until(lambda: sum_costs(hub, key="k") == 0.375)

    host.proxy.disconnect()  # the host alone enforces what was left of the budget: 0.75
    host.client.run(format_cost_step(0.5), "scripted", parent=parent, cwd=host.root)
    assert host.client.wait(parent).result == "over_budget"
    host.proxy.restore()
    wait_until(lambda: hub.inspect("root").fenced)
    assert (sum_costs(hub), sum(row.turns for row in hub.usage())) == (1.125, 4)


def test_agent_initiated_turn_on_host_counts_after_operation_settles(fleet, hub, scripted):
    join_host(fleet)
    client = fleet.add_client()
    client.group("root", budget=1)
    steps = [format_cost_step(0.1), "end end_turn", "gate later", format_cost_step(0.7)]
    options = {"host": "h", "parent": "root"}
    agent = client.run("\n".join(steps), "scripted", keep=True, **options).check().agent_id
    client.run(format_cost_step(0.5), "scripted", **options).check()
    scripted.open_gate("later")
    wait_until(lambda: client.show(agent).status == "stopped")
    assert sum_costs(client, key="root") == 1.2


def test_usage_report_for_key_of_another_host_is_ignored(fleet, hub, host):
    hub.run("say hi", "scripted", host="h", key="k").check()
    other_host = fleet.add_raw_member("other")
    other_host.send_frame({"type": "beat", "sent_at": 1, "protocol": 1})
    assert other_host.receive_frame()["type"] == "echo"
    row = {"key": "k", "part": "x", "agent_id": "a", "provider": "p", "model": None}
    other_host.send_frame(
        {"type": "usage_report", "revision": 7, "rows": [row | {"usage": {"cost_usd": 9}}]}
    )
    assert other_host.receive_frame() == {"type": "usage_ack", "revision": 7}
    assert sum_costs(hub) == 0
