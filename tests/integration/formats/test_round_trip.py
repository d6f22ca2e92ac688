"""Today's code decodes each file of the release, and encoding it again loses nothing."""

import json
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

from corral.actors.journal.schema import open_journal
from corral.actors.keeper import files, spool
from corral.actors.session.io.checkpoint_file import CheckpointFile
from corral.actors.session.state import decode_state, encode_state
from corral.actors.workspace.jobs.archive_format import Archive
from corral.protocol.hub import credentials, wire
from corral.protocol.storage import event_log
from corral.protocol.storage.home import Home
from tests.integration.formats.comparison import find_losses
from tests.integration.formats.generate import BOOT_ID
from tests.integration.formats.scenario import load_worker_identity
from tests.integration.formats.stored_types import get_stored_types

STORED_TYPES = get_stored_types()


def assert_lossless(content, value):
    assert find_losses(json.loads(content), json.loads(msgspec.json.encode(value))) == []


def assert_round_trip(content, format_name):
    assert_lossless(content, msgspec.json.decode(content, type=STORED_TYPES[format_name]))


def find_files(root, pattern):
    paths = sorted(root.glob(pattern))
    assert paths, pattern
    return paths


def read_tables(db):
    db.row_factory = sqlite3.Row
    names = [
        row["name"] for row in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    ]
    return {name: [dict(row) for row in db.execute(f"SELECT * FROM {name}")] for name in names}


@pytest.mark.parametrize("home_name", ["hub", "host"])
def test_journal_keeps_every_row_and_field(fixture_root, tmp_path, home_name):
    for path in find_files(fixture_root, f"{home_name}/state/journal.sqlite3*"):
        shutil.copy(path, tmp_path)
    with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db:
        released_tables = read_tables(db)
    with closing(open_journal(tmp_path / "journal.sqlite3")) as db:
        tables = read_tables(db)
    assert len(released_tables) == 6
    assert all(released_tables.values())
    assert find_losses(released_tables, tables) == []
    for name in ("operations", "agents", "workspaces", "holdings"):
        for record in filter(None, (row["record"] for row in tables[name])):
            assert_round_trip(record, f"journal.{name}")


def test_event_logs_keep_every_field(fixture_root):
    event_types = set()
    for path in find_files(fixture_root, "*/state/agents/*/events.v1.jsonl"):
        assert Home(path.parents[3]).get_event_log_path(path.parent.name) == path
        lines = list(event_log.read_lines(path, 0))
        assert b"".join(lines) == path.read_bytes()
        assert list(event_log.read_lines(path, 1)) == lines[1:]
        for line in lines:
            assert_round_trip(line, "event")
            event_types.add(json.loads(line)["type"])
    assert event_types >= {"text", "thought", "tool_call", "plan", "permission", "log", "usage"}


def test_checkpoints_keep_every_field(fixture_root):
    active_states = []
    for directory in find_files(fixture_root, "*/state/agents/*"):
        log_path = directory / "events.v1.jsonl"
        with closing(CheckpointFile(log_path)) as checkpoint:
            assert checkpoint.log_intact == log_path.exists()  # `gc` has pruned one log
            released = msgspec.msgpack.decode(checkpoint.state)
            current = msgspec.msgpack.decode(encode_state(decode_state(checkpoint.state)))
        assert find_losses(released, current) == []
        active_states += [current] if current.get("job") and current.get("process") else []

    provider_kinds = {state["process"]["dialogue"]["type"] for state in active_states}
    assert provider_kinds == {"acp", "claude", "codex", "command", "wrapper"}
    assert sum("questions" in state["job"] for state in active_states) == 4
    assert any("check" in state["job"] for state in active_states)
    assert any("terminals" in state["process"] for state in active_states)


def test_keeper_files_decode(fixture_root, listings):
    outputs, command_pids = [], {}
    for path in find_files(fixture_root, "*/state/keepers/*/spool"):
        identity, status = spool.read_header(str(path.parent))
        assert identity.boot == BOOT_ID
        assert status.end_offset >= status.start_offset
        command_pids[identity.pid] = status.pid
    agents = {agent["key"]: agent for agent in listings["hub"]["agents"]}
    for key in ("claude", "codex", "command", "wrapper", "exec"):
        assert command_pids[agents[key]["keeper_pid"]] == agents[key]["pids"][0]
    for path in find_files(fixture_root, "hub/state/keepers/session-*/exit"):
        status = files.read_exit_record(str(path.parent)).status
        assert (status.exited, status.exit_code, status.stop_level, status.expired) == (
            True,
            0,
            0,
            0,
        )
        with closing(spool.SpoolReader(str(path.parent))) as reader:
            outputs.append(
                reader.read(status.start_offset, status.end_offset - status.start_offset)
            )
    (output,) = outputs
    assert output.endswith(b"after\n")


def test_caller_environments_keep_every_field(fixture_root):
    for path in find_files(fixture_root, "*/state/callers/*"):
        assert_round_trip(path.read_bytes(), "caller")


def test_manifests_keep_every_field(fixture_root):
    for path in find_files(fixture_root, "*/archives/*/manifest.json"):
        assert_lossless(path.read_bytes(), Archive(path.parent).read_manifest())


@pytest.mark.parametrize(
    ("format_name", "pattern"),
    [
        ("members", "hub/state/hub/members.json"),
        ("membership", "host/state/hub/membership.json"),
        ("credential", "*/state/hub/credential-*.json"),
        ("worker", "hub/state/temporal-home.json"),
    ],
)
def test_credentials_keep_every_field(fixture_root, format_name, pattern):
    for path in find_files(fixture_root, pattern):
        assert_lossless(
            path.read_bytes(), credentials.read_key_file(path, STORED_TYPES[format_name])
        )


def test_token_encodes_to_the_same_text(fixture_root):
    text = (fixture_root / "client-token").read_text()
    token = wire.read_token(text)
    assert (token.name, token.role, token.to_text()) == ("program", "client", text)


def test_worker_keeps_its_identity(fixture_root):
    expected_id = json.loads((fixture_root / "hub/state/temporal-home.json").read_bytes())["id"]
    assert load_worker_identity(fixture_root / "hub") == expected_id
