"""The gateway refuses a plan that could not run, whichever client has sent it."""

from contextlib import closing
from unittest.mock import Mock

import pytest
import zmq
from msgspec.structs import replace

from corral.actors.gateway.actor import Gateway
from corral.actors.gateway.batches import BatchEnvironments, accept_submission, read_environments
from corral.protocol.api.requests import (
    Call,
    CallerEnvironment,
    PlannedTask,
    Run,
    Shutdown,
    SubmitBatch,
)
from corral.protocol.messages.base import SHUTDOWN
from corral.protocol.messages.hub import Forwarded, Peer
from corral.protocol.storage.home import Home

ENVIRONMENTS = BatchEnvironments(
    CallerEnvironment(b"A=1\0B=2", umask=0o077),
    (CallerEnvironment(b"B=x=y\0C=", added=("B", "C")),),
)


def make_task(task_id, prompt="hi", **fields):
    run = Run(key=f"b/{task_id}", prompt=prompt, provider="demo", cwd="/")
    return PlannedTask(task_id, run, **fields)


@pytest.mark.parametrize(
    ("tasks", "expected_text"),
    [
        ([make_task("a"), make_task("a")], "Another task has this `id`"),
        ([make_task("#a")], "has a `#`"),
        ([replace(make_task("a"), id="other")], "Send 'b/other'"),
        ([make_task("a", after=("missing",))], "'missing', which is no task"),
        ([make_task("a", after=("a",))], "cycle: 'a'"),
        ([make_task("a", after=("c",)), make_task("c", after=("a",))], "cycle"),
        ([make_task("a"), make_task("c", input_from=("a",))], "Add it to `after`"),
        ([make_task("a", environment_index=1)], "`environment_index` is 1"),
        ([make_task("a", environment_index=-1)], "`environment_index` is -1"),
        ([make_task("a", prompt=" ")], "Task 'a': The prompt is blank"),
    ],
)
def test_invalid_plan_is_refused_and_stores_nothing(tmp_path, tasks, expected_text):
    problem = accept_submission(SubmitBatch("b", tuple(tasks)), ENVIRONMENTS, tmp_path / "file")
    assert problem.code == "invalid_request"
    assert expected_text in problem.message
    assert not list(tmp_path.iterdir())


def test_unwritable_environment_file_refuses_batch(tmp_path):
    request = SubmitBatch("b", (make_task("a"),))
    problem = accept_submission(request, ENVIRONMENTS, tmp_path / "missing/file")
    assert problem.code == "storage_failed"


def test_task_variables_override_those_of_caller(tmp_path):
    request = SubmitBatch("b", (make_task("a", environment_index=0),))
    assert accept_submission(request, ENVIRONMENTS, tmp_path / "file") is None
    stored = read_environments(tmp_path / "file")
    assert stored.build_environment(None) == ENVIRONMENTS.caller
    assert stored.build_environment(0) == CallerEnvironment(b"A=1\0B=x=y\0C=", 0o077, ("B", "C"))


def test_shutdown_waits_until_submission_is_answered(tmp_path):
    home = Home(tmp_path)
    home.callers.mkdir(parents=True)
    calls = [
        Call("submit", SubmitBatch("b", (make_task("a"),)), ENVIRONMENTS.caller),
        Call("stop", Shutdown()),
    ]
    with zmq.Context() as zmq_context:
        context = Mock(zmq_context=zmq_context, run_in_worker=lambda work, done: done(work()))
        with closing(Gateway(context, home, "inproc://gateway", on_quit=Mock())) as gateway:
            for call in calls:
                gateway.handle(Forwarded(Peer("hub", "client"), call, None))
            messages = dict(call.args for call in context.send.call_args_list)
            assert SHUTDOWN not in messages
            gateway.handle(
                messages["batch/b"].reply_to.make_error_reply("key_conflict", "").message
            )
            assert context.send.call_args.args[0] == SHUTDOWN
