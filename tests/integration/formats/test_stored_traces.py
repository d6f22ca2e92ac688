"""Traces of the release are read whole. Today's machines may decide differently in a replay."""

import json

import pytest

from corral.protocol.storage import trace
from corral.traces import reader
from corral.traces.machine_registry import MachineRegistry
from tests.integration.formats.comparison import find_losses, read_json_lines


def read_released_steps(fixture_root):
    paths = fixture_root.glob("hub/state/traces/*.jsonl")
    return [line for path in paths for line in read_json_lines(path) if line["type"] == "step"]


def test_events_and_snapshots_keep_every_field(fixture_root):
    registry, actor_kinds, snapshot_count = MachineRegistry(), set(), 0
    for path in fixture_root.glob("*/state/traces/*.jsonl"):
        for line, entry in zip(read_json_lines(path), reader.read_trace(path), strict=True):
            current = json.loads(trace.encoder.encode(entry))
            if line["type"] == "step":
                actor_kinds.add(entry.actor.partition("/")[0])
                event = registry.decode_event(entry.actor, entry.event)
                current["event"] = json.loads(trace.encoder.encode(event))
            elif line["type"] == "start":
                registry.start(entry)
            elif line["type"] == "snapshot":
                snapshot_count += 1
                state = registry.decode_state(entry.actor, entry.state)
                current["state"] = json.loads(trace.encoder.encode(state))
            assert find_losses(line, current) == []
    assert snapshot_count
    assert actor_kinds >= {"fence", "admission", "session", "workspace", "errand", "host", "recall"}


@pytest.fixture
def export_trace(fixture_root, home):
    def run_export(*options):
        path = home.work / "exported"
        home.json(
            "trace", "export", "-o", path, *options, env={"CORRAL_HOME": str(fixture_root / "hub")}
        )
        return path

    return run_export


def test_export_keeps_every_step_and_replay_reads_it(fixture_root, export_trace, home):
    def get_sort_key(step):
        return step["actor"], step["at"]

    path = export_trace()
    exported = [line for line in read_json_lines(path) if line["type"] == "step"]
    released = read_released_steps(fixture_root)
    assert find_losses(sorted(released, key=get_sort_key), sorted(exported, key=get_sort_key)) == []

    replay = home.cli("replay", path, "--json").json
    if replay["diverged"]:
        assert replay["divergence"]["what"].startswith(("effects", "the effects")), replay
        assert not str(replay["divergence"]["actual"]).startswith("raised"), replay
    else:
        assert replay["steps"] == len(released)


def test_export_selects_the_actors_of_a_key(export_trace):
    lines = read_json_lines(export_trace("--key", "group"))
    actors = {line["actor"] for line in lines if "actor" in line}
    assert {actor for actor in actors if "fence/" in actor} == {"fence/group", "fence/canceled"}
    assert any(actor.startswith("session/") for actor in actors)


def test_export_draws_a_diagram(export_trace):
    assert "Abort (parent)" in export_trace("--key", "canceled", "--format", "mermaid").read_text()


def test_export_redacts_prompts(export_trace):
    assert "say dequeued" in export_trace().read_text()
    assert "dequeued" not in export_trace("--redact").read_text()
