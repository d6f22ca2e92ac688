"""Edit, run the tests, refuse the rest and go on."""

from tests.real_agents.harness import select_agents

UNATTENDED = {"permissions": "edits", "unanswered": "deny", "allow": ["./run-tests*"]}


@select_agents("claude", "codex", "claude-agent-acp", "gemini", "opencode")
def test_edits_and_tests_are_allowed_and_the_turn_survives_a_denial(agent, home):
    program = agent.cwd / "run-tests"
    program.write_text("#!/bin/sh\nseq 9; echo 3 passed >&2\n")
    program.chmod(0o755)
    agent.create(**UNATTENDED)

    assert not agent.send(f"WRITE {agent.cwd}/fix.py").check().denied
    assert (agent.cwd / "fix.py").exists()

    operation = agent.send("RUN ./run-tests -q 2>&1 | tail -1").check()
    assert "3 passed" in operation.text and not operation.denied

    outside_path = home.root / "outside"
    operation = agent.send(f"RUN ./run-tests -q | tee {outside_path}").check()
    assert len(operation.denied) == 1 and not outside_path.exists()
    assert "pending" not in [event.status for event in agent.get_events("permission")]


@select_agents("codex-acp", "copilot", "qwen")
def test_agent_that_stops_at_a_denial_is_prompted_to_continue(agent, model):
    operation = agent.run(f"WRITE {agent.cwd}/made", permissions="ask", unanswered="deny").check()
    assert len(operation.denied) == 1 and not (agent.cwd / "made").exists()
    assert model.has_received("denied automatically")


@select_agents("claude", "codex")
def test_edit_in_an_added_directory_is_allowed(agent, home):
    for name in ("added", "other"):
        (home.root / name).mkdir()
    agent.create(add_dir=[home.root / "added"], **UNATTENDED)
    for name, is_allowed in (("added", True), ("other", False)):
        operation = agent.send(f"WRITE {home.root}/{name}/fix.py").check()
        assert (home.root / name / "fix.py").exists() == is_allowed == (not operation.denied)
