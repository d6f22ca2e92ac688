"""--schema, --require-changes and --verify, with real processes and git."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import find_processes, wait_until

SCHEMA = {"type": "array", "items": {"type": "integer"}}
SLOW_SCHEMA = {"pattern": "^(a+)+$"}
SLOW_ANSWER = json.dumps("a" * 64 + "b")


@pytest.fixture
def repository(home):
    subprocess.run(["git", "init", "-q", home.work], check=True)
    return home.work


def test_invalid_answer_is_fed_back_and_the_corrected_one_is_the_output(client, scripted):
    prompt = 'next say [1, 2]\nsay [1, "two"]'
    operation = client.run(prompt, "scripted", schema=SCHEMA, attempts=2).check()
    assert (operation.output, operation.attempt_count) == ([1, 2], 2)
    first, second = scripted.read_prompts()
    assert json.dumps(SCHEMA, separators=(",", ":")) in first
    assert "at $[1]: 'two' is not of type 'integer'" in second


def test_invalid_answer_has_no_output_and_stops_later_checks(client, home):
    operation = client.run('say {"a": 1}', "scripted", schema=SCHEMA, verify="touch verified")
    assert (operation.error.code, operation.output) == ("output_invalid", None)
    assert not (home.work / "verified").exists()


def test_command_output_longer_than_the_session_keeps_in_memory_is_checked(client):
    argv = [sys.executable, "-c", "import json; print(json.dumps(['a' * 1000] * 300 + [1]))"]
    error = client.exec(argv, schema={"items": {"type": "string"}}).error
    assert error.code == "output_invalid" and "$[300]" in error.message


def test_provider_without_a_conversation_gets_no_second_attempt(client, home):
    home.configure({"providers.plain.kind": "command", "providers.plain.command": ["cat"]})
    operation = client.run("hello", "plain", verify="false", attempts=2)
    assert (operation.error.code, operation.attempt_count) == ("verify_failed", 1)


def find_check_processes(home):
    return [pid for pid, argv in find_processes(home.root).items() if "session.checks" in argv]


def test_endless_check_is_repeated_after_a_crash_and_killed_by_a_cancel(client, home, scripted):
    client.run(f"say {SLOW_ANSWER}", "scripted", key="slow", schema=SLOW_SCHEMA, wait=False)
    wait_until(scripted.read_prompts, "the prompt")  # the schema's own check has ended by then
    (first_pid,) = wait_until(lambda: find_check_processes(home), "the check")
    home.kill_daemon()
    wait_until(lambda: not find_check_processes(home), "the check's exit")
    assert client.ops()  # it starts the daemon
    assert wait_until(lambda: find_check_processes(home), "the repeat") != [first_pid]
    assert client.cancel("slow").result == "canceled"
    wait_until(lambda: not find_check_processes(home), "the repeat's exit")
    assert len(scripted.read_prompts()) == 1


def test_unchanged_repository_is_fed_back(client, repository, scripted):
    prompt = "next tool edit;; sh touch made\nsay done"
    operation = client.run(prompt, "scripted", require_changes=True, attempts=3).check()
    assert operation.attempt_count == 2
    assert "must change the repository" in scripted.read_prompts()[1]


def test_changes_count_across_attempts_but_those_of_verify_do_not(client, repository):
    options = {"require_changes": True, "attempts": 2}
    verify = "test -e report || { touch report; false; }"
    client.run(
        "next say done\ntool edit\nsh touch made", "scripted", verify=verify, **options
    ).check()
    (repository / "report").unlink()
    operation = client.run(
        "next tool edit;; sh rm new\ntool edit\nsh touch new", "scripted", verify=verify, **options
    )
    assert operation.error.code == "no_changes"


@pytest.mark.parametrize("attempts", [1, 2])
def test_edit_by_a_user_during_a_turn_without_tools_does_not_count(
    client, repository, scripted, attempts
):
    prompt = "next tool edit;; sh echo agent >>shared\ngate turn\nsay done"
    client.run(prompt, "scripted", key="k", require_changes=True, attempts=attempts, wait=False)
    scripted.wait_for_gate("turn")
    (repository / "shared").write_text("user\n")
    scripted.open_gate("turn")
    operation = client.wait("k")
    if attempts == 1:
        assert operation.error.code == "no_changes"
        assert "called no tool" in operation.error.message
    else:
        assert operation.check().attempt_count == 2


def test_command_must_change_the_repository(client, repository):
    assert client.exec(["true"], require_changes=True).error.code == "no_changes"
    client.exec(["touch", "made"], require_changes=True).check()


def test_require_changes_outside_a_repository_is_refused_before_the_launch(cli, scripted):
    result = cli("run", "-p", "scripted", "--require-changes", "say hello")
    assert result.code == 2 and "needs a git repository" in result.stderr
    assert not scripted.read_agent_pids()


@pytest.mark.parametrize(
    ("command", "expected_count"),
    [("no-such-program", 1), ("/dev/null", 1), ("if", 1), ("sh -c no-such-program", 2)],
)
def test_verify_that_cannot_start_uses_no_attempt(client, scripted, command, expected_count):
    error = client.run("say done", "scripted", verify=command, attempts=2).error
    assert len(scripted.read_prompts()) == expected_count
    assert error.message.startswith("--verify could not be run") == (expected_count == 1)


def fail_in_outage(client, prompt):
    """Return a function that repeats the key."""
    options = {"key": "k", "require_changes": True, "outage_timeout": 0}
    assert client.run(prompt, "scripted", **options).error.code == "agent_rate_limited"
    return lambda: client.run(prompt, "scripted", **options)


@pytest.mark.parametrize("first_step", ["", "say began\n"])
def test_edit_by_a_user_during_an_outage_does_not_count(client, repository, scripted, first_step):
    repeat_key = fail_in_outage(client, f"{first_step}outage limit 600\nsay done")
    (repository / "edited-by-user").touch()
    assert repeat_key().error.code == "agent_rate_limited"
    (repository / "edited-again").touch()
    scripted.open_gate("limit")
    assert repeat_key().error.code == "no_changes"


def test_pruned_baseline_is_not_replaced(client, home, repository, scripted):
    repeat_key = fail_in_outage(client, "tool edit\nsh touch made\noutage limit 600\nsh rm made")
    (baseline_path,) = home.path.rglob("baseline-*")
    baseline_path.unlink()
    scripted.open_gate("limit")
    assert "has been pruned" in repeat_key().error.message


def test_baseline_outlasts_that_of_another_key(client, repository, scripted):
    repeat_key = fail_in_outage(client, "tool edit\nsh touch made\noutage limit 600\nsay done")
    scripted.open_gate("limit")
    client.send(client.inspect("k").agent_id, "say other", require_changes=True)
    repeat_key().check()
