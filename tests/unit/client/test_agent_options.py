"""How the client converts attachments, MCP servers and the other options of unattended turns."""

import json
import os

import pytest
from msgspec.structs import replace

from corral.client.builders import build_create, build_run, build_send
from corral.protocol.api.codec import encode
from corral.protocol.api.mcp_servers import McpServer, decode_mcp_config
from corral.protocol.api.replies import AgentListReply, decode_reply, prepare_for_wire
from corral.protocol.api.request_table import get_required_features
from corral.protocol.api.requests import MAX_ATTACHMENT_BYTES, Attachment, Limits
from corral.protocol.api.results import Agent
from corral.protocol.api.unattended import drop_outage_limits
from corral.protocol.api.validation import validate_options
from tests.support.driver import expect_error


def make_run(host=None, **options):
    return build_run("hi", "demo", {"key": "k", **options}, host)


@pytest.fixture(autouse=True)
def _enter_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("content", "media_type"),
    [
        (b"\x89PNG\r\n\x1a\n\0IEND", "image/png"),
        (b"\xff\xd8\xff\xe0\0\xff\xd9", "image/jpeg"),
        (b"GIF89a\0;", "image/gif"),
        (b"RIFF\n\0\0\0WEBPVP8 ", "image/webp"),
        (b"%PDF-1.7\r\n\xe2", "application/pdf"),
        (b"RIFF is a container\n", "text/plain"),
    ],
)
def test_content_decides_the_media_type(tmp_path, content, media_type):
    (path := tmp_path / "file.jpg").write_bytes(content)
    assert make_run(attach=path).attach == (Attachment("file.jpg", media_type, content),)


@pytest.mark.parametrize(
    "content", [b"\x89PNG\r\n\x1a\n\0", b"\xff\xd8\xff\xe0", b"GIF89a\0", b"RIFF\xff\0\0\0WEBPVP8 "]
)
def test_truncated_image_is_rejected(tmp_path, content):
    (tmp_path / "image").write_bytes(content)
    assert "is truncated" in expect_error(make_run, attach="image").message


def test_text_attachment_loses_its_bom_and_crlf(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffé\r\nb\r\n".encode())
    assert make_run(attach=["a.txt"]).attach[0].data == "é\nb\n".encode()


@pytest.mark.parametrize("content", [b"PK\3\4\0", b"caf\xe9", "text".encode("utf-16")])
def test_other_attachments_are_rejected(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    assert "a is not UTF-8 text" in expect_error(make_run, attach="a").message


def test_size_limit_covers_all_attachments(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(b"%PDF-")
    os.truncate(path, MAX_ATTACHMENT_BYTES // 2 + 1)
    assert "more than 32 MiB" in expect_error(make_run, attach=[path, path]).message


def test_repeatable_option_takes_one_value_or_a_list(tmp_path):
    values = {"allow": "ls*", "agent_arg": "-v", "fallback": "codex:m", "add_dir": "."}
    request = make_run(**values)
    assert request == make_run(**{name: [value] for name, value in values.items()})
    assert (request.allow, request.add_dir) == (("ls*",), (str(tmp_path),))
    assert make_run(**dict.fromkeys(values)) == make_run()


def test_host_resolves_its_own_directories():
    assert make_run("h", add_dir="absent").add_dir == ("absent",)


def test_default_values_have_the_identity_of_their_absence():
    assert make_run(attempts=1, unanswered="fail", mcp_config={"mcpServers": {}}) == make_run()
    assert build_create("demo", {"unanswered": "fail"}, None).unanswered is None
    assert build_send("a", "hi", {"unanswered": "fail"}).unanswered == "fail"  # overrides "deny"


def test_mcp_config_is_converted_to_a_canonical_form(tmp_path, monkeypatch):
    monkeypatch.setenv("PORT", "81")
    servers = {
        "db": {"command": "db", "args": ["${MODE:-ro}"], "env": {"A": "$1"}, "autoApprove": []},
        "web": {"type": "sse", "url": "http://localhost:${PORT}", "headers": {"K": "${TOKEN}"}},
        "off": {"command": "off", "disabled": True},
    }
    text = json.dumps({"mcpServers": servers}, indent=2)
    (tmp_path / "mcp.json").write_text(f"\ufeff{text}\n\n", newline="\r\n")
    request = make_run(mcp_config="mcp.json", env={"TOKEN": "t"})
    assert decode_mcp_config(request.mcp_config) == {
        "db": McpServer(("db", "${MODE:-ro}"), {"A": "$1"}),
        "web": McpServer(url="http://localhost:${PORT}", headers={"K": "${TOKEN}"}, sse=True),
    }
    reordered = {"mcpServers": dict(reversed(servers.items()))}
    assert make_run(mcp_config=reordered, env={"TOKEN": "t"}) == request


def declare_server(name="s", **server):
    return {"mcp_config": {"mcpServers": {name: server}}}


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"attach": "absent.png"}, "cannot read absent.png"),
        ({"schema": {"type": "text"}}, "schema"),
        ({"attach": [3]}, "Invalid attach"),
        ({"add_dir": "absent"}, "there is no directory"),
        ({"add_dir": ""}, "Invalid add_dir: it is empty"),
        ({"allow": [1]}, "Invalid allow"),
        ({"allow": " "}, "--allow pattern is blank"),
        ({"agent_arg": "\udcff"}, "Invalid agent_arg: it is not UTF-8"),
        ({"attempts": 2}, "there is no check"),
        ({"attempts": True}, "Invalid attempts"),
        ({"fallback": "codex:"}, "PROVIDER:MODEL"),
        ({"fallback": "exec"}, "names no agent"),
        ({"fork": "a", "resume_session": "s"}, "Choose one"),
        ({"memory": "The user prefers tabs.\n" * 500}, "use a dict or a list"),
        ({"memory": "a\0b"}, "use a dict or a list"),
        ({"mcp_config": {"servers": {}}}, "mcpServers"),
        (declare_server(args=["a"]), "server 's': an MCP server needs either"),
        (declare_server(command="c", args="a"), "server 's': Expected `array`"),
        (declare_server(command="${CORRAL_UNSET}"), "CORRAL_UNSET is not set"),
        (declare_server(command="c\0"), "Invalid mcp_config"),
        (declare_server(url="u", oauth={"clientId": "c"}), "`oauth`"),
        (declare_server("a.b", command="c"), "'a.b' is not"),
        (declare_server("corral", command="c") | {"delegate": True}, "Rename"),
    ],
)
def test_invalid_option_is_rejected(options, expected_text):
    error = expect_error(make_run, **options)
    assert error.code == "invalid_request"
    assert expected_text in error.message
    assert len(error.message) < 300


@pytest.mark.parametrize("option", [{"verify": "make"}, {"require_changes": True}, {"allow": "a"}])
def test_steer_takes_no_option_of_a_turn(option):
    error = expect_error(build_send, "a", "hi", {"busy": "steer", **option})
    assert "--busy queue" in error.message


@pytest.mark.parametrize(
    "fields",
    [
        {"mcp_config": '{"s": {"args": []}}'},
        {"mcp_config": "{"},
        {"attach": (Attachment("a", "text/plain", b"\xff"),)},
        {"inherits_cwd": True},
    ],
)
def test_daemon_validates_what_another_client_sends(fields):
    assert expect_error(validate_options, replace(make_run(), **fields)).code == "invalid_request"


def test_new_options_require_the_feature():
    assert "unattended" not in get_required_features(make_run())
    for options in ({"effort": "low"}, {"outage_timeout": 0}, {"fallback": "codex"}):
        assert "unattended" in get_required_features(make_run(**options))


def test_batch_limits_are_dropped_for_an_older_peer():
    request = make_run(outage_timeout="6h", waits_for_login=True, timeout=5)
    assert "unattended" not in get_required_features(request)
    assert drop_outage_limits(request).limits == Limits(timeout=5)


def test_waiting_status_is_sent_as_one_that_older_clients_know():
    waiting = Agent(id="a", provider="p", cwd="/", status="waiting", retry_at=1.0)
    reply = AgentListReply("1", (waiting, replace(waiting, status="queued", retry_at=None)))
    frame = encode(prepare_for_wire(reply))
    assert [agent["status"] for agent in json.loads(frame)["agents"]] == ["queued", "queued"]
    assert decode_reply(frame) == reply
