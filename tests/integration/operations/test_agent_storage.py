"""Event logs and checkpoints, when they are pruned, corrupt or on a full disk."""

import json
import os

import pytest

from corral.actors.session.io.checkpoint_file import CheckpointFile
from corral.protocol.storage.home import Home
from tests.integration.workspaces.repository import Repository
from tests.support.namespaces import Namespace
from tests.support.processes import is_alive, wait_until


def get_agent_directory(home, agent_id):
    return Home(home).get_event_log_path(agent_id).parent


def build_cost_step(total_usd):
    cost = {"amount": total_usd, "currency": "USD"}
    update = {"sessionUpdate": "usage_update", "used": 1, "size": 9, "cost": cost}
    return f"update {json.dumps(update)}\nsay done"


def test_pruning_keeps_seq_conversation_cost_total_and_result(home, client):
    first = client.run(build_cost_step(1), "scripted", key="k").check()
    agent_id = first.agent_id
    for total_usd in (3, 5):
        cursor = client.logs(agent_id)[-1].seq
        assert [item.id for item in client.gc(older_than=0).freed] == [agent_id]
        assert os.listdir(Home(home).agents) == []
        home.kill_daemon()
        assert client.send(agent_id, build_cost_step(total_usd)).check().usage.cost_usd == 2
        client.stop(agent_id)
        assert client.logs(agent_id, after=cursor)[0].seq == cursor + 1
    assert client.run(build_cost_step(1), "scripted", key="k").text == first.text
    assert len(json.loads(client.send(agent_id, "history").check().text)) == 3


def test_gc_prunes_more_agents_than_one_batch(home, client):
    agent_ids = {
        client.exec(["true"], key=f"k{index}", wait=False).agent_id for index in range(130)
    }
    for index in range(130):
        client.wait(f"k{index}").check()
    assert {item.id for item in client.gc(older_than=0).freed} == agent_ids
    assert os.listdir(Home(home).agents) == os.listdir(Home(home).trash) == []


def test_checkpoints_of_stopped_agent_do_not_retain_prompt(home, client):
    agent_id = client.run("x" * 1_000_000, "scripted").check().agent_id
    slots = list(get_agent_directory(home, agent_id).glob("checkpoint.*"))
    wait_until(lambda: sum(slot.stat().st_size for slot in slots) < 4096)
    client.send(agent_id, "say again").check()


def write_undecodable_state(directory):
    checkpoint_file = CheckpointFile(directory / "events.v1.jsonl")
    checkpoint_file.write(b"\x81\xa3log\x01", b"", checkpoint_file.seq)
    checkpoint_file.close()


def corrupt_both_slots(directory):
    for slot in directory.glob("checkpoint.*"):
        slot.write_bytes(b"\xff" * 100)


@pytest.mark.parametrize("corrupt", [write_undecodable_state, corrupt_both_slots])
def test_unreadable_checkpoint_quarantines_only_its_agent(home, client, scripted, corrupt):
    agent_id = client.create("scripted").check().agent_id
    client.send(agent_id, "say first").check()
    client.send(agent_id, "spawn detached\ngate a", key="corrupt", wait=False)
    client.run("gate b\nsay done", "scripted", key="other", wait=False)
    scripted.wait_for_gate("a")
    scripted.wait_for_gate("b")
    pids, cursor = client.show(agent_id).pids, client.logs(agent_id)[-1].seq
    home.kill_daemon()
    corrupt(get_agent_directory(home, agent_id))

    operation = client.wait("corrupt")
    assert (operation.outcome, operation.delivered) == ("unknown", True)
    assert "checkpoint could not be read" in operation.error.message
    wait_until(lambda: not any(map(is_alive, pids)))
    scripted.open_gate("b")
    assert client.wait("other").text == "done"
    home.kill_daemon()
    client.ls()
    findings = home.cli("doctor", "--json").json["findings"]
    assert [finding["subject"] for finding in findings if finding["check"] == "quarantined"] == [
        agent_id
    ]
    assert len(scripted.read_prompts()) == 3

    client.resolve("corrupt", "failed")
    assert "say first" in client.send(agent_id, "history").check().text
    assert client.logs(agent_id, after=cursor)[0].seq == cursor + 1
    assert "Traceback" not in home.read_daemon_log()


@pytest.fixture
def run_on_volume(home):
    """A function that runs a shell script in a namespace where the home, `$1`, is a small tmpfs."""
    with Namespace(home) as namespace:
        script = 'cp "$1/config.toml" .; mount -t tmpfs -o size=16m small "$1"; mv config.toml "$1"'
        namespace.run_shell(script, home.path)
        yield lambda script: namespace.run_shell(script, home.path)


FILL_VOLUME = '! cat /dev/zero >> "$1/filler" 2>&-'


def test_gc_prunes_log_that_filled_disk(home, run_on_volume):
    script = "seq 100000 >&2; until [ -e resume ]; do sleep 0.02; done; echo end"
    home.cli("exec", "--key", "k", "--detach", "--", "sh", "-c", script)
    wait_until(lambda: "100000" in home.cli("logs", "k").stdout + home.cli("logs", "k").stderr)
    run_on_volume(FILL_VOLUME)
    (home.work / "resume").touch()
    home.json("wait", "k")
    run_on_volume(FILL_VOLUME)
    assert home.json("gc", "--older-than", "0s")["bytes"] > 500_000
    assert run_on_volume('ls "$1/state/agents"') == ""


def test_gc_compacts_archive_on_full_disk(home, run_on_volume):
    Repository(home.work)
    cwd = home.json("workspace", "create", "--branch", "work")["cwd"]
    run_on_volume(f"head -c 4000000 /dev/zero > {cwd}/.env")
    home.json("workspace", "archive", "work")
    run_on_volume(FILL_VOLUME)
    assert home.json("gc", "--older-than", "0s", "--force")["bytes"] > 4_000_000
    home.json("workspace", "restore", "work")
    assert run_on_volume(f"cat {cwd}/a.txt") == "a\n"


def test_log_is_completed_when_disk_space_is_freed(home, run_on_volume):
    script = "echo before; until [ -e resume ]; do sleep 0.02; done; seq 3000 >&2"
    home.cli("exec", "--key", "k", "--detach", "--", "sh", "-c", script)
    wait_until(lambda: "before" in home.cli("logs", "k").stdout)
    run_on_volume(FILL_VOLUME)
    (home.work / "resume").touch()
    home.json("wait", "k")
    count_turn_ends = 'cat "$1"/state/agents/*/events* | grep -c turn_ended || true'
    assert run_on_volume(count_turn_ends) == "0\n"
    run_on_volume('rm "$1/filler"')
    wait_until(lambda: run_on_volume(count_turn_ends) == "1\n")
    wait_until(lambda: "session" not in run_on_volume('ls "$1/state/keepers"'))
