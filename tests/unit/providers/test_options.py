"""The options that are refused before a launch."""

import pytest
from msgspec import Struct

from corral.actors.providers.options import check_options
from corral.protocol.api.requests import Attachment

PDF = Attachment("a.pdf", "application/pdf", b"%PDF")


class Options(Struct):
    mode: str = "agent"
    system_prompt: str | None = None
    effort: str | None = None
    add_dir: tuple = ()
    mcp_config: str | None = None
    agent_arg: tuple = ()


def get_refusal(program, attachments=(), is_fork=False, is_untrusted=False, **options):
    kind = program if program in ("claude", "codex", "command", "wrapper") else "acp"
    kind = "command" if program == "exec" else kind
    error = check_options(
        program, kind, program, Options(**options), attachments, is_fork, is_untrusted
    )
    assert error is None or error.code == "unsupported_option"
    return error and error.message


@pytest.mark.parametrize("program", ["command", "wrapper", "exec"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("--system-prompt", {"system_prompt": "x"}),
        ("--effort", {"effort": "low"}),
        ("--attach", {"attachments": [PDF]}),
        ("--add-dir", {"add_dir": ("/x",)}),
        ("--mcp-config", {"mcp_config": "{}"}),
        ("--fork", {"is_fork": True}),
    ],
)
def test_plain_program_refuses_agent_options(program, name, options):
    assert name in get_refusal(program, **options)
    assert get_refusal(program) is None


def test_only_exec_refuses_arguments():
    assert "--agent-arg" in get_refusal("exec", agent_arg=("x",))
    assert get_refusal("command", agent_arg=("x", "--help")) is None


def test_values_that_agent_cannot_take_are_refused():
    assert "low, medium" in get_refusal("claude", effort="minimal")
    assert get_refusal("codex", effort="minimal") is None
    assert "'a.pdf'" in get_refusal("codex", [PDF])
    assert get_refusal("claude", [PDF]) is None
    assert "--mode llm" in get_refusal("gemini", mode="llm", mcp_config="{}")


@pytest.mark.parametrize(
    ("program", "arguments", "expected_name"),
    [
        ("claude", "--dangerously-skip-permissions", "--dangerously-skip-permissions"),
        ("claude", "--permission-mode=acceptEdits", "--permission-mode"),
        ("claude", "--bare --permission-prompt-tool x", "--permission-prompt-tool"),
        ("claude", "--allowedTools Bash", "--allowedTools"),
        ("claude", "--allowed-tools=Bash", "--allowed-tools"),
        ("claude", "--settings={}", "--settings"),
        ("claude", "--setting-sources=project", "--setting-sources"),
        ("claude", "--output-format=text", "--output-format"),
        ("claude", "-rID", "-rID"),
        ("claude", "--model=opus", "--model"),
        ("claude", "update", "update"),
        ("claude", "--name=x update", "update"),
        ("claude", "--bare -- x", "--"),
        ("codex", "--dangerously-bypass-hook-trust", "--dangerously-bypass-hook-trust"),
        ("codex", "-c approval_policy=never", "approval_policy"),
        ("codex", "-capproval_policy=never", "-capproval_policy"),
        ("codex", "-c=sandbox_mode=danger-full-access", "-c=sandbox_mode"),
        ("codex", "--config=hooks.PermissionRequest=[]", "--config=hooks.PermissionRequest"),
        ("codex", '--config "projects".x.trust_level=trusted', '"projects".x.trust_level'),
        ("codex", "-c features={hooks=false}", "features"),
        ("codex", "-c profile=open", "profile"),
        ("codex", "--disable hooks", "hooks"),
        ("codex", "--listen=off", "--listen"),
        ("codex", "-p open", "-p"),
        ("gemini", "-dy", "-dy"),
        ("gemini", "--y", "--y"),
        ("gemini", "--approvalMode=yolo", "--approvalMode"),
        ("gemini", "--no-acp", "--no-acp"),
        ("qwen", "--yolo=true", "--yolo"),
        ("copilot", "--allow-tool shell", "--allow-tool"),
        ("opencode", "--port 4000", "--port"),
        ("unknown-agent", "--yolo", "--yolo"),
    ],
)
def test_bypassing_argument_is_refused_by_name(program, arguments, expected_name):
    message = get_refusal(program, agent_arg=tuple(arguments.split()))
    assert f"--agent-arg {expected_name!r}:" in message


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        ("claude", "--max-turns 3 --fallback-model=haiku --disallowedTools WebFetch -dapi"),
        ("claude", "--tools=Read --plugin-dir /x --name settings"),
        ("codex", "-c model_verbosity=low -cfeatures.goals=false --enable goals"),
        ("codex", "-c sandbox_workspace_write.network_access=true -c x=approval_policy"),
        ("gemini", "-d --extensions=none"),
        ("unknown-agent", "serve -v -p 1"),
    ],
)
def test_other_arguments_are_accepted(program, arguments):
    assert get_refusal(program, agent_arg=tuple(arguments.split())) is None


def test_some_arguments_are_refused_only_where_they_would_lift_a_restriction():
    assert "--mode llm" in get_refusal("claude", mode="llm", agent_arg=("--tools=Bash",))
    assert "--trust" in get_refusal("claude", is_untrusted=True, agent_arg=("--plugin-dir=.",))
    assert "--trust" in get_refusal("gemini", is_untrusted=True, agent_arg=("--skip-trust",))
    assert get_refusal("gemini", agent_arg=("--skip-trust",)) is None
