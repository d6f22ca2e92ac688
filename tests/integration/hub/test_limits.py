"""Malformed messages, rate and size limits, and the absence of overhead without a hub."""

import re
import sys
from pathlib import Path

from corral.actors.hub import server_socket
from corral.protocol.hub.wire import MAX_CALL_BYTES
from tests.support.driver import expect_error
from tests.support.processes import read_proc_file, wait_until

MALFORMED_FRAMES = (
    b"",
    b"\xff",
    b"[]",
    b'{"id": "1"}',
    b'{"id": "1", "request": {"type": "rnu"}}',
    b'{"id": "1", "request": {"type": "cancel", "key": ""}}',
    b'{"id": "1", "request": {"type": "hello", "protocol": 1, "x": %b}}' % (b"[" * 100_000),
)


def test_malformed_or_oversized_message_is_rejected_without_crash(fleet, hub, host):
    initial_pids = fleet.hub.home.get_daemon_pids()
    for member in (fleet.add_raw_member("program", client=True), fleet.add_raw_member("machine")):
        for frame in MALFORMED_FRAMES:
            member.send_frame(frame)
            assert member.receive_frame()["error"]["code"] in ("invalid_request", "limit_exceeded")
        member.socket.send_multipart([b'{"id": "two"}', b"frames"])
        assert "single frame" in member.receive_frame()["error"]["message"]
    raw_client = fleet.add_raw_member("large", client=True)
    reply = raw_client.send_request("wait", key="k" * MAX_CALL_BYTES)
    assert (reply["id"], reply["error"]["code"]) == ("wait", "limit_exceeded")
    assert raw_client.send_request("inspect", key="k")["operation"]["key"] == "k"
    for client in (hub, fleet.add_client("python")):
        error = expect_error(client.run, "\U0001f40e" * (6 << 20), "scripted", host="h")
        assert error.code == "limit_exceeded"

    hub.run("say hi", "scripted", host="h").check()
    assert fleet.hub.home.get_daemon_pids() == initial_pids
    assert "refused host 'machine'" in fleet.hub.home.read_daemon_log()


def test_rate_limit_rejects_calls_of_one_client_only(fleet, host):
    flooding_client, other_client, call_count = (
        fleet.add_raw_member(client=True),
        fleet.add_client(),
        server_socket.CALL_BURST,
    )
    for number in range(call_count):
        flooding_client.send_frame({"id": str(number), "request": {"type": "list_operations"}})
    other_client.run("say hi", "scripted", host="h").check()
    codes = [
        flooding_client.receive_frame().get("error", {}).get("code") for _ in range(call_count)
    ]
    assert set(codes) == {None, "hub_busy"}
    log_line_count = fleet.hub.home.read_daemon_log().count("refused client 'raw'")
    assert 0 < log_line_count < codes.count("hub_busy") / 10
    assert all(other_client.ops() for _ in range(150))  # Client retries on hub_busy


def test_unread_replies_are_bounded(fleet, host):
    stalled_client, call_count = fleet.add_raw_member(client=True), 100
    run = {"key": "k", "prompt": "stream 40000", "provider": "scripted", "cwd": "."}
    assert len(stalled_client.send_request("run", "h", **run)["operation"]["text"]) == 4_000_000
    for number in range(call_count):
        stalled_client.send_frame({"id": str(number), "request": {"type": "inspect", "key": "k"}})
    wait_until(lambda: "replies are unread" in fleet.hub.home.read_daemon_log())
    assert {"error" in stalled_client.receive_frame() for _ in range(call_count)} == {False, True}
    assert stalled_client.send_request("inspect", key="k")["operation"]["result"] == "succeeded"


def test_daemon_without_hub_has_no_hub_process_or_tcp_socket(home):
    home.json("run", "say hi", "-p", "scripted")
    assert home.json("ls", "--host", "h", code=2)["error"]["code"] == "host_not_found"
    assert "empty" in home.json("exec", "true", "--host", "", code=2)["error"]["message"]
    pids = home.get_daemon_pids()
    assert "hub" not in pids
    tables = read_proc_file(pids["core"], "net/tcp") + read_proc_file(pids["core"], "net/tcp6")
    tcp_sockets = {f"socket:[{line.split()[9]}]" for line in tables.decode().splitlines()}
    open_files = {
        str(fd.readlink()) for pid in pids.values() for fd in Path(f"/proc/{pid}/fd").iterdir()
    }
    assert not open_files & tcp_sockets


def test_local_commands_do_not_import_hub_modules(home):
    home.command = [sys.executable, "-X", "importtime", *home.command[1:]]
    for command in (("ls",), ("run", "say hi", "-p", "scripted")):
        import_log = home.cli(*command).stderr
        assert "corral.client.methods" in import_log
        assert not re.findall(r"corral\S*(?:hub|enrollment)\b", import_log)
