"""Each option either reaches the model, also after a resume, or is refused before the prompt."""

import base64
import json
import subprocess
import sys
from pathlib import Path

from corral import CorralError
from tests.real_agents.agent_env import write_file
from tests.real_agents.harness import MCP_SERVER, build_call, mark_rows_covered
from tests.support.processes import read_proc_file

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)
PDF = b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
SCHEMA = {
    "type": "object",
    "properties": {"count4711": {"type": "integer"}},
    "required": ["count4711"],
    "additionalProperties": False,
}
COMMIT_ARGUMENTS = (
    "-c",
    "user.name=t",
    "-c",
    "user.email=t@test",
    "commit",
    "--allow-empty",
    "-qmt",
)
MODEL_WITH_EFFORT = {"claude": "sonnet", "claude-agent-acp": "sonnet"}
HARMLESS_ARGUMENT = {
    "claude": "--max-turns=47",
    "codex": "--disable=goals",
    "gemini": "--screen-reader",
    "opencode": "--log-level=WARN",
    "copilot": "--no-color",
    "qwen": "--screen-reader",
}


def assert_refused(option, function, *arguments, **options):
    """The gateway raises what it knows. A handshake fails the operation, undelivered."""
    try:
        operation = function(*arguments, **options)
    except CorralError as error:
        code, message = error.code, str(error)
    else:
        assert not operation.delivered
        code, message = operation.error.code, operation.error.message
    assert (code, option in message) == ("unsupported_option", True), message


def read_prompt_bodies(model, directive):
    """The requests that offer tools, which leaves out those for a title."""
    return "".join(body for body in model.bodies if directive in body and '"tools": [{' in body)


def read_history_files(agent, session_id):
    paths = Path(agent.env["HOME"]).rglob(f"*{session_id}*.jsonl")
    return {path: path.read_bytes() for path in paths}


@mark_rows_covered(
    "`--system-prompt`", "`--effort`", "`--add-dir`", "`--mcp-config`", "`--agent-arg`"
)
def test_options_hold_after_resume_or_are_refused(agent, model, home, client):
    (directory := home.root / "extra4711").mkdir()
    servers = {"server4711": {"command": sys.executable, "args": ["-c", MCP_SERVER]}}
    argument = HARMLESS_ARGUMENT.get(agent.name, "--verbose")
    agent.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"  # without it, gemini starts no MCP server
    options, expected_texts = {"model": MODEL_WITH_EFFORT.get(agent.name)}, []
    for name, value, text in [
        ("system_prompt", "SYSTEM-4711", "SYSTEM-4711"),
        ("effort", "low", '"effort": "low"'),
        ("add_dir", [directory], str(directory)),
        ("mcp_config", {"mcpServers": servers}, "server4711"),
        ("agent_arg", [argument], ""),
    ]:
        flag = f"--{name.replace('_', '-')}"
        if agent.has_capability(f"`{flag}`"):
            options[name] = value
            expected_texts.append(text)
        else:
            assert_refused(flag, agent.run, "SAY refused", **{name: value})

    agent.run("SAY first", **options).check()
    assert not agent.show().pids
    first_bodies = read_prompt_bodies(model, "SAY first")
    agent.send("SAY resumed").check()
    for bodies in (first_bodies, read_prompt_bodies(model, "SAY resumed")):
        assert [text for text in expected_texts if text not in bodies] == []
    if "agent_arg" in options:
        assert any(argument.encode() in read_proc_file(pid, "cmdline") for pid in agent.show().pids)
    if "add_dir" in options:
        agent.send(f"WRITE {directory}/made", permissions="edits", permission_timeout=5).check()
        assert (directory / "made").exists()
    assert not model.count("SAY refused")


@mark_rows_covered("`--attach` text and images", "`--attach` a PDF")
def test_attachments_reach_model_and_text_stays_literal(agent, model, home):
    write_file(agent.cwd / "secret.txt", "SECRET-4711")
    write_file(text := home.root / "notes.txt", "/compact NOTES-4711 @secret.txt end")
    (image := home.root / "dot.png").write_bytes(PNG)
    (document := home.root / "page.pdf").write_bytes(PDF)
    agent.create()
    for expand_prompt in (False, True):
        agent.send("SAY seen", attach=[text, image], expand_prompt=expand_prompt).check()
    assert model.has_received("/compact NOTES-4711 @secret.txt end")
    assert model.has_received("image/png") and model.has_received("iVBORw0KGgo")
    assert not model.has_received("SECRET-4711")
    if agent.has_capability("`--attach` a PDF"):
        assert agent.send("SAY read", attach=[document]).check().text == "read"
        assert model.has_received(base64.b64encode(PDF).decode())
    else:
        assert_refused("page.pdf", agent.send, "SAY read", attach=[document])


@mark_rows_covered("`--schema`")
def test_answer_is_validated_against_schema(agent, model):
    def build_answer(count):
        if agent.name == "claude":
            return build_call("StructuredOutput", count4711=count)
        return f"SAY {json.dumps({'count4711': count})}"

    agent.create(permissions="deny")
    assert json.loads(agent.send(build_answer(1), schema=SCHEMA).check().text) == {"count4711": 1}
    assert model.has_received('"required": ["count4711"]') is agent.has_capability("`--schema`")
    assert model.has_received("fits this JSON Schema") is not agent.has_capability("`--schema`")
    assert agent.send(build_answer("many"), schema=SCHEMA).error.code == "output_invalid"
    assert agent.send("SAY plain").check().text == "plain"
    assert '"required": ["count4711"]' not in read_prompt_bodies(model, "SAY plain")


@mark_rows_covered("`--attempts`", "`--require-changes`", "`--allow`", "`--unanswered deny`")
def test_failed_check_goes_back_to_conversation(agent, model, home):
    home.configure({"rules": []})
    options = {"permissions": "edits", "unanswered": "deny", "allow": ["touch allowed"]}
    agent.create(**options)
    denied = agent.send("RUN touch denied").check()
    assert "touch denied" in " ".join(denied.denied)
    assert agent.send("SAY done", require_changes=True).error.code == "no_changes"
    # The check's output is a directive, so the model passes only if it is shown that output.
    verify = f"test -e fixed || {{ echo; echo WRITE {agent.cwd}/fixed; false; }}"
    operation = agent.send("SAY first", verify=verify, attempts=2).check()
    assert (operation.attempt_count, model.count("SAY first")) == (2, 1)
    agent.send("RUN touch allowed")
    assert not (agent.cwd / "denied").exists()
    assert (agent.cwd / "allowed").exists() is agent.has_capability("`--allow`")


@mark_rows_covered("`--fork`")
def test_fork_copies_history_and_leaves_original_unchanged(agent, model, client, home):
    subprocess.run(["git", "-C", agent.cwd, *COMMIT_ARGUMENTS], check=True)
    first = agent.run("SAY original", keep=True).check()
    original = agent.show()
    options = {"fork": original.id, "worktree": True, "keep": False}
    if not agent.has_capability("`--fork`"):
        return assert_refused("--fork", agent.run, "HISTORY", **options)
    files = read_history_files(agent, original.session_id)
    assert files or agent.name == "opencode"  # it keeps conversations in a database
    if agent.name == "codex-acp":  # it would keep the original's system prompt
        assert_refused("--system-prompt", agent.run, "HISTORY", system_prompt="No", **options)
    elif agent.has_capability("`--system-prompt`"):
        options["system_prompt"] = "SYSTEM-4711"

    forked = agent.run("HISTORY", **options).check()
    assert forked.text == 'history 1: ["SAY original"]'
    assert forked.usage.output_tokens == first.usage.output_tokens
    assert forked.usage.cost_usd < 2.5 * first.usage.cost_usd
    assert model.has_received("SYSTEM-4711") is ("system_prompt" in options)
    copy = agent.show()
    assert copy.session_id not in (None, original.session_id)
    agent.send("RUN touch made").check()
    assert (Path(copy.cwd) / "made").exists() and not (agent.cwd / "made").exists()
    assert model.log[-1].history == ["SAY original", "HISTORY", "RUN touch made"]
    assert agent.show().session_id == copy.session_id

    assert read_history_files(agent, original.session_id) == files
    agent.id = original.id
    assert agent.send("HISTORY").check().text == 'history 1: ["SAY original"]'
