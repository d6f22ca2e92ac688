"""The order of a turn's checks, and what a crash, a cancel or a timeout does to them."""

import subprocess
import sys

import pytest

from corral.actors.providers.adapter import Profile
from corral.actors.session import errors
from corral.actors.session.check_messages import CheckFinished, RunCheck, StopCheck
from corral.actors.session.io import check_runner
from corral.actors.session.messages import ProfileLoaded, Restored
from corral.protocol.api.requests import Limits
from corral.protocol.messages.instructions import Abort, Finished
from corral.protocol.messages.keepers import Spawn, Spawned
from corral.protocol.storage.home import Home
from tests.unit.session.harness import KEEPER, make_turn

INSTRUCTION = make_turn(schema="{}", require_changes=True, verify="make test")


def pass_check(harness, effects, expected_check, **fields):
    request = effects.get_one(RunCheck)
    assert request.check == expected_check and not effects.get_all(Spawn)
    return harness.step(CheckFinished(request.number, **fields))


def begin_turn(harness, instruction=INSTRUCTION):
    harness.step(instruction)
    return harness.step(Restored(None, 0))


def finish_agent_turn(harness):
    effects = pass_check(harness, begin_turn(harness), "schema")
    pass_check(harness, effects, "baseline", baseline="saved")
    harness.process = harness.step(ProfileLoaded(Profile())).get_one(Spawn).process
    harness.step(Spawned(harness.process, KEEPER))
    harness.send_status()
    harness.finish_handshake()
    return harness.end_turn()


def test_checks_run_cheapest_first(harness):
    effects = finish_agent_turn(harness)
    assert effects.get_one(RunCheck).answer == "answer"
    effects = pass_check(harness, effects, "answer")
    assert effects.get_one(RunCheck).baseline == "saved"
    assert pass_check(harness, effects, "changes").get_one(Spawn)


def test_restart_repeats_only_the_unfinished_check(harness):
    pass_check(harness, finish_agent_turn(harness), "answer")
    harness.restart(answer="answer")
    effects = pass_check(harness, harness.send_status(), "changes", failure=errors.NO_CHANGES)
    completion = effects.get_one(Finished).completion
    assert (completion.feedback, completion.baseline) == (errors.NO_CHANGES.feedback, "saved")


def test_cancel_stops_a_check_and_ignores_its_result(harness):
    effects = pass_check(harness, finish_agent_turn(harness), "answer")
    assert harness.step(Abort(INSTRUCTION, "cancel")).get_one(StopCheck)
    assert not pass_check(harness, effects, "changes").get_all(Spawn)
    assert harness.send_exit().get_one(Finished).completion.result == "canceled"


def test_start_timeout_excludes_the_baseline(harness):
    effects = begin_turn(harness, make_turn(require_changes=True, limits=Limits(start_timeout=5)))
    assert not harness.advance_time(60).get_all(Finished)
    pass_check(harness, effects, "baseline")
    assert not harness.advance_time(4).get_all(Finished)
    assert harness.session.state.active_turn.completion is None


class InlineContext:
    """Runs a worker's function at once, and keeps the reply."""

    def run_in_worker(self, function, on_result):
        on_result(function())

    def send(self, _address, message):
        self.reply = message


@pytest.mark.parametrize(
    ("check", "schema", "timeout_s", "expected"),
    [
        ("schema", '{"type": "text"}', 30, "at $.type"),
        ("answer", '{"pattern": "^(a+)+$"}', 0.5, "took more than 0.5 s"),
    ],
)
def test_unusable_schema_gives_no_feedback(
    monkeypatch, tmp_path, check, schema, timeout_s, expected
):
    monkeypatch.setitem(check_runner.TIMEOUTS_S, check, timeout_s)
    context = InlineContext()
    request = RunCheck("a", 1, check, str(tmp_path), schema, "", f'"{"a" * 64}b"')
    check_runner.CheckRunner(context, Home(tmp_path)).handle(request)
    failure = context.reply.failure
    assert expected in failure.error.message and failure.feedback is None


def test_check_process_imports_no_provider_adapter():
    program = "import sys, corral.actors.session.checks.__main__; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert "corral.actors.session.check_messages" in modules
    assert not {"corral.actors.providers", "corral.actors.session.checks.changes"} & set(modules)


def test_only_a_valid_schema_is_not_checked_again(monkeypatch, tmp_path):
    context = InlineContext()
    runner = check_runner.CheckRunner(context, Home(tmp_path))

    def find_failure(schema, check="schema"):
        runner.handle(RunCheck("a", 1, check, str(tmp_path), schema, ""))
        return context.reply.failure

    valid_schema, invalid_schema = '{"type": "string"}', '{"type": 1}'
    assert find_failure(valid_schema) is None
    assert find_failure(invalid_schema)
    monkeypatch.setattr(check_runner, "_CHECK_ARGV", ("false",))
    assert find_failure(valid_schema) is None
    assert find_failure(invalid_schema) and find_failure(valid_schema, "answer")
