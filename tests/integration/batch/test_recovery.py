"""A batch that outlives its client, its daemon and its machine's boot."""

import pytest

from corral.protocol.api.errors import ErrorCode
from corral.protocol.storage.home import Home
from tests.integration.workspaces.repository import Repository
from tests.support.driver import Driver, get_state
from tests.support.processes import wait_until

SECRET = "value-that-is-never-stored"


def list_environment_names(home):
    return sorted(path.name for path in Home(home).callers.iterdir())


def list_results(client, *task_ids):
    return [client.inspect(f"b/{task_id}").result for task_id in task_ids]


def test_batch_continues_after_client_is_killed(batch, client, scripted):
    batch.write(a="gate g", b={"prompt": "say b", "after": "a"})
    process = batch.spawn()
    scripted.wait_for_gate("g")
    process.kill()
    process.wait()
    assert client.inspect("b").outcome == "pending"
    scripted.open_gate("g")
    assert get_state(client.wait("b")) == ("settled", "succeeded")
    assert scripted.read_prompts() == ["gate g", "say b"]


def test_daemon_crash_keeps_plan_and_environment(batch, home, client, scripted):
    batch.write("jobs = 1", a="gate g", b={"prompt": "sh echo $TOKEN | wc -c"})
    batch.json("--detach", "--env", f"TOKEN={SECRET}")
    scripted.wait_for_gate("g")
    home.kill_daemon()
    scripted.open_gate("g")
    assert get_state(client.wait("b")) == ("settled", "succeeded")
    assert int(client.inspect("b/b").text) == len(SECRET) + 1
    assert len(scripted.read_prompts()) == 2
    wait_until(lambda: list_environment_names(home) == ["daemon"], "the files to be deleted")
    client.daemon_stop()
    paths = [*Home(home).journal.parent.glob("journal*"), *Home(home).traces.iterdir()]
    assert [path for path in paths if SECRET.encode() in path.read_bytes()] == []


def test_reboot_leaves_running_task_unknown_and_starts_others(batch, client, scripted):
    batch.write("jobs = 1", a="gate g", b={"prompt": "say b", "after": "a"}, c="say c")
    batch.json("--detach")
    scripted.wait_for_gate("g")
    Driver(client, scripted).reboot("a")
    assert client.wait("b").result != "succeeded"
    assert client.inspect("b/a").outcome == "unknown"
    assert list_results(client, "b", "c") == [None, "succeeded"]
    assert scripted.read_prompts() == ["gate g", "say c"]


def test_resolve_starts_dependents_of_running_batch(batch, client, scripted):
    batch.write("jobs = 1", a="gate a", b={"prompt": "say b", "after": "a"}, c="gate c")
    batch.json("--detach")
    scripted.wait_for_gate("a")
    Driver(client, scripted).reboot("a")
    client.inspect("b")  # starts the daemon
    scripted.wait_for_gate("c")
    client.resolve("b/a", "succeeded")
    scripted.open_gate("c")
    assert get_state(client.wait("b")) == ("settled", "succeeded")
    assert scripted.read_prompts() == ["gate a", "gate c", "say b"]


def test_daemon_restart_lets_batch_continue(batch, client, scripted):
    batch.write("jobs = 1", a="gate g", b="say b")
    batch.json("--detach")
    scripted.wait_for_gate("g")
    client.daemon_restart()
    scripted.open_gate("g")
    assert get_state(client.wait("b")) == ("settled", "succeeded")
    assert scripted.read_prompts() == ["gate g", "say b"]


def test_daemon_stop_ends_batch_until_rerun(batch, home, client, scripted):
    batch.write("jobs = 1", a="gate g", b="say b")
    batch.json("--detach")
    scripted.wait_for_gate("g")
    client.daemon_stop()
    assert list_environment_names(home) == ["daemon"]
    operation = client.wait("b")
    assert (operation.outcome, operation.result, operation.fenced) == ("settled", "canceled", False)
    assert list_results(client, "a", "b") == ["canceled", None]
    assert batch.get_results(code=1) == {"b/a": "canceled", "b/b": "succeeded"}


def test_batch_without_stored_plan_is_rejoined(batch, home, client, scripted):
    """A client that ran a batch itself has made these requests."""
    Repository(home.work)
    batch.write(
        a={"prompt": "say a", "branch": "shared"},
        b={"prompt": "gate g", "branch": "shared", "after": "a"},
        c={"prompt": "say c", "after": "b"},
    )
    client.group("b", cwd=str(home.work))
    first = client.run("say a", "scripted", key="b/a", parent="b", branch="shared")
    client.run(
        "gate g", "scripted", key="b/b", parent="b", workspace=first.workspace_id, wait=False
    )
    batch.json("--detach")
    scripted.open_gate("g")
    assert get_state(client.wait("b")) == ("settled", "succeeded")
    assert scripted.read_prompts() == ["say a", "gate g", "say c"]


def test_trace_of_batch_replays_after_redaction(batch, home):
    batch.write(a=f"say {SECRET}", b={"prompt": "say b", "input_from": "a"})
    batch.json()
    batch.json()
    path = home.root / "trace.jsonl"
    assert home.cli("trace", "export", "--redact", "-o", path).code == 0
    assert '"batch/b"' in path.read_text()
    assert SECRET not in path.read_text()
    assert home.cli("replay", path).code == 0
    diagram_path = home.root / "trace.mmd"
    home.cli("trace", "export", "--key", "b", "--format", "mermaid", "-o", diagram_path)
    assert "as batch/b" in diagram_path.read_text()


@pytest.mark.parametrize(("failure_count", "expected_key"), [(1, "b/a"), (2, "b/a#2")])
def test_retry_continues_outage_after_one_failed_launch(
    batch, home, scripted, failure_count, expected_key
):
    home.add_provider(
        "flaky", ["sh", "-c", 'test -z "$BROKEN" && exec "$@"', "-", *scripted.command]
    )
    prompt = "say began\noutage limit 600\nsay done"
    batch.write(a={"prompt": prompt, "provider": "flaky", "outage_timeout": 0})
    assert batch.json(code=1)[0]["error"]["code"] == "agent_rate_limited"
    scripted.open_gate("limit")
    for _ in range(failure_count):
        (operation,) = batch.json("--retry", "--env", "BROKEN=1", code=1)
        assert (operation["key"], operation["error"]["code"]) == ("b/a", ErrorCode.START_FAILED)
    assert batch.get_results("--retry") == {expected_key: "succeeded"}
    assert scripted.read_prompts().count(prompt) == failure_count
