import json
import multiprocessing
import shutil
import stat
from pathlib import Path

import pytest

from corral.actors.fence import phases
from corral.protocol.api.errors import CorralError
from corral.protocol.messages.calls import ClientRequest
from corral.traces.parallel import replay_in_parallel
from corral.traces.reader import get_tag, read_trace
from corral.traces.replay import ReplayResult, replay_entries
from tests.integration.traces.record import CASES
from tests.support.processes import find_processes


@pytest.fixture
def export_trace(home):
    def export_trace(*options):
        path = home.root / "trace.jsonl"
        home.json("trace", "export", "-o", path, *options)
        return path

    return export_trace


@pytest.fixture
def trace_lines(client, export_trace):
    """Return the lines of one key's exported trace."""
    client.run("say hello", "scripted", key="fix-42").check()
    return export_trace("--key", "fix-42").read_text().splitlines()


def replay_lines(home, lines, *options, code=0):
    path = home.root / "edited.jsonl"
    path.write_text("".join(f"{line}\n" for line in lines))
    return home.json("replay", path, *options, code=code)


def get_result_or_error(run_replay):
    try:
        return run_replay()
    except CorralError as error:
        return error.message


def get_steps(lines):
    return [line for line in map(json.loads, lines) if line["type"] == "step"]


def test_trace_across_crash_replays_in_another_home_without_side_effects(
    home, client, scripted, export_trace
):
    client.run("gate g\nsay done", "scripted", key="fix-42", wait=False)
    client.run("unresponsive", "scripted", key="unresponsive", wait=False)
    scripted.wait_for_gate("g")
    home.kill_daemon()
    scripted.open_gate("g")
    assert client.wait("fix-42").text == "done"
    client.cancel("unresponsive", force=True)
    client.daemon_stop()
    path = export_trace()
    assert "fence/fix-42" in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    shutil.rmtree(home.path)
    starts, other_home = scripted.read_agent_pids(), home.root / "elsewhere"

    outcome = home.json("replay", path, env={"CORRAL_HOME": str(other_home), "PATH": ""})

    assert outcome == {"steps": len(get_steps(path.read_text().splitlines())), "diverged": False}
    assert outcome["steps"] > 40
    assert not other_home.exists() and not find_processes(home.root)
    assert scripted.read_agent_pids() == starts


@pytest.mark.parametrize("name", CASES)
def test_recorded_case_replays_without_divergence(name):
    result = replay_entries(
        read_trace(Path(__file__).parents[2] / "fixtures/traces" / f"{name}.jsonl")
    )
    assert not result.diverged, (
        f"If that is intended: python -m tests.integration.traces.record\n{result}"
    )
    assert result.steps > 20


def test_causes_link_settling_step_to_client_request(trace_lines):
    steps_by_number = {step["step"]: step for step in get_steps(trace_lines)}
    step = max(
        steps_by_number.values(), key=lambda step: '"settled"' in json.dumps(step["effects"])
    )
    chain = [step]
    while chain[-1].get("cause"):
        chain.append(steps_by_number[chain[-1]["cause"]])
    assert chain[-1]["event"]["type"] == get_tag(ClientRequest)
    assert {link["actor"].split("/")[0] for link in chain} >= {"fence", "session"}


def test_edited_effect_reports_step_actor_and_both_values(home, trace_lines):
    index = next(index for index, line in enumerate(trace_lines) if '"result":"succeeded"' in line)
    step = json.loads(trace_lines[index])
    trace_lines[index] = trace_lines[index].replace('"result":"succeeded"', '"result":"failed"')
    divergence = replay_lines(home, trace_lines, code=1)["divergence"]
    assert (divergence["step"], divergence["actor"]) == (step["step"], step["actor"])
    assert (divergence["expected"], divergence["actual"]) == ("failed", "succeeded")
    plain = home.cli("replay", home.root / "edited.jsonl")
    assert f"Diverged at step {step['step']}, in {step['actor']}" in plain.stdout


def test_dropped_step_or_edited_event_diverges(trace_lines, tmp_path):
    path = tmp_path / "edited.jsonl"
    for index, line in enumerate(trace_lines):
        if (step := json.loads(line))["type"] == "step":
            edited = json.dumps(step | {"event": step["event"] | {"extra": 1}})
            for replacement in ([], [edited]):
                path.write_text(
                    "\n".join([*trace_lines[:index], *replacement, *trace_lines[index + 1 :]])
                )
                assert replay_entries(read_trace(path)).divergence.step == step["step"]


@pytest.mark.parametrize("shard_count", [1, 3])
@pytest.mark.filterwarnings("ignore:.*is multi-threaded")  # pytest is, the command is not
def test_parallel_replay_matches_sequential_replay(trace_lines, tmp_path, shard_count):
    path = tmp_path / "edited.jsonl"
    edits = [{}] + [
        {index: line.replace('"effects":[', '"effects":[1,')}
        for index, line in enumerate(trace_lines)
    ]
    outcomes = set()
    for edit in edits:
        path.write_text("\n".join(edit.get(index, line) for index, line in enumerate(trace_lines)))
        expected = get_result_or_error(lambda: replay_entries(read_trace(path)))
        assert get_result_or_error(lambda: replay_in_parallel(path, shard_count)) == expected
        outcomes.add(type(expected) is ReplayResult and expected.diverged)
    assert outcomes == {False, True}
    assert multiprocessing.active_children() == []


def test_changed_machine_diverges(trace_lines, tmp_path, monkeypatch):
    (path := tmp_path / "trace").write_text("\n".join(trace_lines))
    monkeypatch.setattr(phases, "needs_admission", lambda phase: False)
    assert replay_entries(read_trace(path)).divergence.actor == "fence/fix-42"


def test_truncated_last_line_bom_and_crlf_are_accepted(home, trace_lines):
    expected = replay_lines(home, trace_lines)
    truncated = replay_lines(home, [*trace_lines[:-2], trace_lines[-2][:30]])
    assert truncated == {"steps": expected["steps"] - 1, "diverged": False, "cut_short": True}
    assert "cut_short" not in expected
    rewritten = [json.dumps(json.loads(line)) + "\r\n" for line in trace_lines]
    assert replay_lines(home, ["\ufeff" + rewritten[0], *rewritten[1:]]) == expected


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda lines: [], "it is empty"),
        (lambda lines: lines[1:], "header line is missing"),
        (lambda lines: [*lines[:4], "junk", *lines[4:]], "line 5 is corrupt"),
        (lambda lines: [lines[0].replace('"version":1', '"version":99'), *lines[1:]], "Upgrade"),
    ],
)
def test_invalid_trace_is_rejected_with_cause(home, trace_lines, edit, cause):
    assert cause in replay_lines(home, edit(trace_lines), code=2)["error"]["message"]


def test_export_to_stdout_replays(home, trace_lines):
    piped = home.cli("trace", "export", "-o", "-", "--key", "fix-42")
    assert piped.stdout.splitlines()[:20] == trace_lines[:20]
    assert not replay_lines(home, piped.stdout.splitlines())["diverged"]
    assert not (home.work / "-").exists()
    assert home.json("trace", "export", "-o", "-", code=2)["error"]["code"] == "invalid_request"


def test_until_returns_actor_state_at_step(home, trace_lines):
    step = next(step for step in get_steps(trace_lines) if step["event"]["type"] == "Saved")
    outcome = replay_lines(home, trace_lines, "--until", step["step"])
    assert outcome["steps"] == step["step"]
    assert outcome["states"]["fence/fix-42"]["record"]["phases"][0]["stage"] == "working"


def test_until_past_end_reports_last_step(home, trace_lines):
    last_step = len(get_steps(trace_lines))
    assert replay_lines(home, trace_lines, "--until", last_step)["steps"] == last_step
    rejection = replay_lines(home, trace_lines, "--until", last_step + 1, code=2)
    assert f"ends at step {last_step}." in rejection["error"]["message"]


def test_key_filter_keeps_descendants_and_excludes_other_keys(home, client, export_trace):
    client.run("say a", "scripted", key="parent")
    client.run("say b", "scripted", key="child", parent="parent")
    client.run("say c", "scripted", key="unrelated")
    all_lines = export_trace().read_text().splitlines()
    lines = export_trace("--key", "parent").read_text().splitlines()
    fences = {step["actor"] for step in get_steps(lines) if step["actor"].startswith("fence/")}
    assert fences == {"fence/parent", "fence/child"}
    assert replay_lines(home, lines) == replay_lines(home, all_lines, "--key", "parent")
    missing = home.json("trace", "export", "-o", home.root / "none", "--key", "never", code=2)
    assert missing["error"]["code"] == "key_not_found"


def test_trace_size_is_bounded_and_pruned_trace_replays(home, client, scripted, export_trace):
    home.configure({"limits.trace_mib": 0.75})
    agent = client.create("scripted").agent_id
    client.run("gate g\nsay late", "scripted", key="long", wait=False)
    for number in range(120):
        client.send(agent, f"say {number}", key=f"turn-{number}")
    scripted.open_gate("g")
    assert client.wait("long").text == "late"
    client.daemon_stop()
    assert sum(path.stat().st_size for path in (home.path / "state/traces").iterdir()) < 1 << 20
    text = export_trace().read_text()
    assert "fence/turn-0" not in text and "fence/turn-119" in text and '"snapshot"' in text
    for options in ((), ("--key", "long"), ("--redact",)):
        assert home.json("replay", export_trace(*options))["steps"] > 0


def test_long_answer_is_complete_and_excluded_from_snapshots(home, client):
    home.configure({"limits.trace_mib": 24})
    result = client.run("stream 30000", provider="scripted", keep=True).check()
    assert len(result.text) == 3_000_000
    client.show(result.agent_id)  # by now, the next trace file has been started
    lines = [
        line
        for path in (home.path / "state/traces").glob("sessions.*")
        for line in path.read_bytes().splitlines()
    ]
    sizes = [len(line) for line in lines if line.startswith(b'{"type":"snapshot"')]
    assert sizes and max(sizes) < 300_000


def test_zero_trace_limit_disables_recording(home, client):
    home.configure({"limits.trace_mib": 0})
    client.run("say hello", "scripted").check()
    assert not (home.path / "state/traces").exists()
