import json
import re

import pytest

KEY = "a;b\n%% <b>#35;</b>: end"


@pytest.fixture
def export_diagram(home, client, scripted):
    client.run("gate g", "scripted", key=KEY, wait=False)
    scripted.wait_for_gate("g")
    client.cancel(KEY)

    def export_diagram(*options):
        home.json("trace", "export", "-o", home.root / "diagram", "--format", *options)
        return (home.root / "diagram").read_text()

    return export_diagram


def test_mermaid_shows_fence_commit_before_abort_and_escapes_key(export_diagram):
    header, *lines = export_diagram("mermaid", "--key", KEY).splitlines()
    assert header == "sequenceDiagram"
    escaped_text = r"(?:[\w (),./-]|#\d+;)+"
    assert all(
        re.fullmatch(rf" +(participant a\d+ as|a\d+->>a\d+:) {escaped_text}", line)
        for line in lines
    )
    expected_sequence = (
        r"ClientRequest \(cancel.*Save \(fence.*Saved.*Abort.*Terminate.*TreeExited \(empty"
        r".*settled, canceled"
    )
    assert re.search(expected_sequence, " ".join(lines))
    assert any(line.endswith("ExecuteTask (Turn)") for line in lines)
    assert not re.search("Loaded|AckOutput|Kept", " ".join(lines))


def test_perfetto_has_track_per_machine_and_start_for_each_arrow(export_diagram):
    events = json.loads(export_diagram("perfetto"))["traceEvents"]
    tracks = {
        event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"
    }
    assert f"fence/{KEY}" in tracks.values()
    assert {event["tid"] for event in events if event["ph"] == "X"} == set(tracks)
    starts, ends = (
        {event["id"]: event["ts"] for event in events if event["ph"] == phase} for phase in "sf"
    )
    assert starts and all(starts[flow_id] <= at for flow_id, at in ends.items())
