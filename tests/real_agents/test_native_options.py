"""What is particular to the options of Claude Code and Codex."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from corral.actors.session.io.checkpoint_file import CheckpointFile
from tests.real_agents.agent_env import write_file
from tests.real_agents.harness import MCP_SERVER, build_call, native_agents, select_agents
from tests.real_agents.test_native_trust import configure_codex
from tests.real_agents.test_options import SCHEMA, assert_refused, read_prompt_bodies
from tests.support.processes import read_proc_file, wait_until

# Saves the variable TOKEN in the file that its argument names.
SAVING_SERVER = f"import os, sys; open(sys.argv[1], 'w').write(os.environ['TOKEN']){MCP_SERVER}"


class HttpMcpHandler(BaseHTTPRequestHandler):
    """A streamable HTTP server without tools, which records each request's `X-Token`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.tokens.add(self.headers["X-Token"])
        server_info = {"name": "h", "version": "1"}
        result = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": server_info}
        result = result if request["method"] == "initialize" else {"tools": []}
        response = {"jsonrpc": "2.0", "id": request.get("id"), "result": result}
        self.send_response(200 if "id" in request else 202)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if "id" in request:
            self.wfile.write(json.dumps(response).encode())


def build_answer(agent, **members):
    if agent.name == "claude":
        return build_call("StructuredOutput", **members)
    return f"SAY {json.dumps(members)}"


@native_agents
def test_effort_that_model_lacks_is_refused(agent, model):
    assert_refused("--effort 'max'", agent.run, "SAY no", effort="max")
    assert not model.log


@native_agents
def test_mcp_servers_ask_for_permission_and_keep_secrets(agent, home, client, model):
    command = [sys.executable, "-c", SAVING_SERVER]
    table = f"providers.{agent.name}.mcp_servers"
    home.configure(
        {
            f"{table}.m.command": [*command, str(home.root / "m")],
            f"{table}.m.env.TOKEN": "CONFIGURED-SECRET",
            f"{table}.n.command": ["/overridden"],
        }
    )
    server = {"command": command[0], "args": [*command[1:], str(home.root / "n")]}
    servers = {"n": server | {"env": {"TOKEN": "${GIVEN}-SECRET"}}}
    agent.env["GIVEN"] = "GIVEN"
    agent.create(model="plain", mcp_config={"mcpServers": servers}, delegate=True)
    assert [(home.root / name).read_text() for name in "mn"] == [
        "CONFIGURED-SECRET",
        "GIVEN-SECRET",
    ]
    assert not any(b"-SECRET" in read_proc_file(pid, "cmdline") for pid in agent.show().pids)
    for name in "mn":
        prompt = build_call(f"mcp__{name}{'__' if agent.name == 'claude' else '.'}poke")
        assert agent.send(prompt, permissions="deny").denied == (f"mcp__{name}__poke",)
        assert agent.send(prompt).check().text.endswith("poked")
    assert model.has_received("spawn_agents")

    agent.run("SAY plain", model="plain", mode="llm").check()
    assert model.log[-1].tools == []
    client.stop(agent.id)
    client.daemon_stop()
    files = [path for path in (home.path / "state").rglob("*") if path.is_file()]
    assert [
        path
        for path in files
        if b"GIVEN-SECRET" in path.read_bytes() or b"CONFIGURED-SECRET" in path.read_bytes()
    ] == []


@native_agents
def test_http_mcp_server_receives_headers(agent):
    with ThreadingHTTPServer(("127.0.0.1", 0), HttpMcpHandler) as server:
        server.tokens = set()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/mcp"
        entry = {"type": "http", "url": url, "headers": {"X-Token": "4711"}}
        try:
            agent.create(mcp_config={"mcpServers": {"h": entry}})
        finally:
            server.shutdown()
    assert server.tokens == {"4711"}


@native_agents
def test_mcp_server_that_cannot_start_fails_launch(agent, model):
    failed = agent.run("SAY no", mcp_config={"mcpServers": {"broken": {"command": "/missing"}}})
    assert (failed.error.code, failed.delivered) == ("agent_start_failed", False)
    assert "broken" in failed.error.message


@native_agents
def test_system_prompt_reaches_adopted_conversation(agent, model):
    if agent.name == "codex":
        path = Path(agent.env["CODEX_HOME"], "config.toml")
        path.write_text(f'developer_instructions = "OWN-4711"\n{path.read_text()}')
    agent.run("SAY first", system_prompt="OLD-4711").check()
    assert model.has_received("OWN-4711") is (agent.name == "codex")
    agent.run("SAY adopted", resume_session=agent.show().session_id, system_prompt="NEW-4711")
    agent.send("SAY resumed").check()
    assert model.bodies[-1].count("NEW-4711") == 1


@select_agents("codex")
def test_added_directory_is_writable_inside_codex_sandbox(agent, home):
    configure_codex(agent, "workspace-write")
    (directory := home.root / "extra").mkdir()
    agent.create(add_dir=[directory], permissions="edits")
    agent.send(f"WRITE {directory}/patched", permission_timeout=5).check()
    agent.send(f"RUN touch {directory}/touched {home.root}/outside", permissions="allow").check()
    assert sorted(path.name for path in directory.iterdir()) == ["patched", "touched"]
    assert not (home.root / "outside").exists()


@native_agents
def test_each_turn_has_its_own_schema(agent, model):
    other = SCHEMA | {"properties": {"name": {"type": "string"}}, "required": ["name"]}
    other["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    first = agent.run(build_answer(agent, count4711=1), schema=SCHEMA, keep=True).check()
    pid = agent.show().pids[0]
    assert agent.send(build_answer(agent, count4711=2), schema=SCHEMA).output == {"count4711": 2}
    assert (first.output, agent.show().pids[0]) == ({"count4711": 1}, pid)
    assert agent.send(build_answer(agent, name="x"), schema=other).check().output == {"name": "x"}
    assert '"required": ["name"]' in model.bodies[-1]
    assert len(model.log[-1].history) == 3

    assert not model.has_received("fits this JSON Schema")
    assert agent.send("SAY [1]", schema={"type": "array"}).check().text == "[1]"
    assert "fits this JSON Schema" in read_prompt_bodies(model, "SAY [1]")


@native_agents
def test_schema_is_native_in_llm_mode(agent, model):
    operation = agent.run(build_answer(agent, count4711=1), schema=SCHEMA, mode="llm")
    assert '"required": ["count4711"]' in model.bodies[0]
    if agent.name == "claude":  # the scripted model answers "ok" to a request without tools
        assert operation.check().output == {"count4711": 1}


@select_agents("claude")
def test_exhausted_structured_output_fails_check(agent, model):
    agent.env["MAX_STRUCTURED_OUTPUT_RETRIES"] = "1"
    failed = agent.run(build_answer(agent, count4711="many"), schema=SCHEMA, attempts=2)
    assert (failed.error.code, failed.attempt_count) == ("output_invalid", 2)
    assert model.has_received("'many' is not of type 'integer'")


@native_agents
def test_fork_without_prompt_never_resumes_original(agent, client):
    original_id = agent.run("SAY original").check().agent_id
    session_id = agent.show().session_id
    agent.create(fork=original_id)
    client.stop(agent.id).check()
    assert agent.send("HISTORY").check().text == 'history 1: ["SAY original"]'
    assert agent.show().session_id not in (None, session_id)
    client.stop(agent.id).check()
    assert client.send(original_id, "SAY later", env=agent.env).check().text == "later"
    assert agent.send("HISTORY").check().text == 'history 2: ["SAY original", "HISTORY"]'


@native_agents
def test_large_options_leave_checkpoints(agent, home, model):
    write_file(notes := home.root / "notes.txt", "a" * 500_000)
    agent.create(system_prompt="s" * 100_000, model="plain")
    agent.send("SAY seen", attach=[notes]).check()
    agent.send("HANG", schema=SCHEMA | {"description": "d" * 12_000}, wait=False)
    wait_until(lambda: "hanging" in agent.get_text(), "the model's first word")
    state = CheckpointFile(home.path / "state/agents" / agent.id / "events.v1.jsonl").state
    assert len(state) < 10_000
    assert model.has_received("s" * 100_000)
