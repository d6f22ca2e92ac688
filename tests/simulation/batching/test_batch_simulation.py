import pytest
from msgspec.structs import replace

from corral.actors.batch.machine import BatchMachine
from corral.actors.fence import corrections
from corral.protocol.api.replies import OperationReply
from corral.protocol.api.requests import SubmitBatch
from corral.protocol.messages.base import GATEWAY, Send
from corral.protocol.messages.batches import BatchLoaded, StartTask, WakeBatch
from corral.protocol.messages.calls import ClientRequest, ClientResponse, DeleteEnvironment
from corral.traces.reader import read_trace
from corral.traces.replay import replay_entries
from tests.simulation.batching.simulation import BatchSimulation
from tests.simulation.harness import assert_bug_is_detected, run_seeds, wrap_step

BUGS = {}


@pytest.mark.parametrize("first_seed", range(0, 200, 100))
def test_invariants_hold_and_batches_end(first_seed, tmp_path):
    run_seeds(BatchSimulation, range(first_seed, first_seed + 100), tmp_path, "--batches")


@pytest.mark.parametrize("seed", range(5))
def test_seed_is_deterministic_and_its_trace_replays(seed, tmp_path):
    for name in ("first", "second"):
        simulation = BatchSimulation(seed, tmp_path)
        simulation.run()
        simulation.write_trace(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert replay_entries(read_trace(tmp_path / "first")).divergence is None


def register_bug(invariant):
    return lambda bug: BUGS.setdefault(bug.__name__, (bug, invariant))


def alter_events(monkeypatch, event_type, alter):
    def faulty_step(_, event, step):
        return step(alter(event) if isinstance(event, event_type) else event)

    wrap_step(monkeypatch, BatchMachine, faulty_step)


def alter_sends(monkeypatch, message_type, alter):
    """`alter` returns the messages that the gateway gets instead."""

    def faulty_step(_, event, step):
        effects = []
        for effect in step(event):
            if isinstance(getattr(effect, "message", None), message_type):
                effects += [Send(GATEWAY, message) for message in alter(effect.message)]
            else:
                effects.append(effect)
        return effects

    wrap_step(monkeypatch, BatchMachine, faulty_step)


@register_bug("order")
def start_after_failed_dependency(monkeypatch):
    def report_success(response):
        if not isinstance(reply := response.reply, OperationReply):
            return response
        operation = replace(reply.operation, result=reply.operation.result and "succeeded")
        return replace(response, reply=replace(reply, operation=operation))

    alter_events(monkeypatch, ClientResponse, report_success)


@register_bug("jobs")
def exceed_jobs(monkeypatch):
    def add_job(call):
        assert isinstance(call.request, SubmitBatch)
        return replace(call, request=replace(call.request, jobs=call.request.jobs + 1))

    alter_events(monkeypatch, ClientRequest, add_job)


@register_bug("at most once")
def retry_on_plain_rerun(monkeypatch):
    alter_events(
        monkeypatch,
        ClientRequest,
        lambda call: replace(call, request=replace(call.request, retry=True)),
    )


@register_bug("pending until over|jobs")
def forget_running_tasks_after_crash(monkeypatch):
    def end_task(task):
        is_running = task.state.stage == "running"
        return replace(task, state=replace(task.state, stage="ended")) if is_running else task

    alter_events(
        monkeypatch,
        BatchLoaded,
        lambda loaded: replace(loaded, tasks=tuple(map(end_task, loaded.tasks))),
    )


@register_bug("progress")
def skip_recovery(monkeypatch):
    wrap_step(
        monkeypatch,
        BatchMachine,
        lambda _, event, step: [] if event == WakeBatch() else step(event),
    )


@register_bug("canceled stays canceled")
def start_task_without_parent(monkeypatch):
    alter_sends(
        monkeypatch, StartTask, lambda start: [replace(start, run=replace(start.run, parent=None))]
    )


@register_bug("nothing is lost")
def delete_environment_after_first_task(monkeypatch):
    alter_sends(
        monkeypatch,
        StartTask,
        lambda start: [start, DeleteEnvironment(start.submission.environment)],
    )


@register_bug("no secret outlives its batch")
def keep_environment(monkeypatch):
    alter_sends(monkeypatch, DeleteEnvironment, lambda _: [])


@register_bug("no guessing|order")
def accept_correction_without_check(monkeypatch):
    apply_task_checks = corrections.apply_task_checks
    monkeypatch.setattr(
        corrections,
        "apply_task_checks",
        lambda phase, task: apply_task_checks(phase, replace(task, verify=None)),
    )


@pytest.mark.parametrize("name", BUGS)
def test_simulator_detects_planted_bug(name, tmp_path, monkeypatch):
    plant_bug, invariant = BUGS[name]
    plant_bug(monkeypatch)
    assert_bug_is_detected(BatchSimulation, invariant, tmp_path)
