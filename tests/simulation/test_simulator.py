import subprocess
import sys

import pytest
from msgspec.structs import replace

from corral.actors.admission.breaker import Breaker
from corral.actors.admission.machine import Admission
from corral.actors.fence import follow_ups, idempotency, outages, phases, steps
from corral.actors.fence.machine import Fence
from corral.actors.journal import writes
from corral.actors.session import answer
from corral.actors.session.io.store import SessionStore
from corral.actors.session.machine import Session
from corral.actors.workspace.machine import Workspace
from corral.protocol.messages import keepers
from corral.protocol.messages.admission import Flushed, LeaveQueue, OpenCircuit
from corral.protocol.messages.base import (
    KEEPERS,
    PeerUp,
    Send,
    get_fence_address,
    get_session_address,
)
from corral.protocol.messages.instructions import (
    Abort,
    ExecuteTask,
    Finished,
    Progress,
    StopTask,
    Turn,
)
from corral.protocol.messages.journal import Loaded, Save
from corral.protocol.messages.workspaces import WorkspaceSaved
from corral.protocol.storage.records import COMPLETION_BY_REASON, Outage
from corral.traces.reader import read_trace
from corral.traces.replay import replay_entries
from tests.simulation.harness import assert_bug_is_detected, run_seeds, wrap_step
from tests.simulation.simulation import Simulation


def test_command_runs_seeds_in_worker_processes(pytestconfig):
    command = [sys.executable, "-m", "tests.simulation", "--seeds", "3", "--jobs", "2"]
    report = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert report.startswith("3 seeds") and " 0 failed" in report


@pytest.mark.parametrize("first_seed", range(0, 2000, 200))
def test_invariants_hold_and_operations_settle(first_seed, tmp_path):
    run_seeds(Simulation, range(first_seed, first_seed + 200), tmp_path)


def test_invariants_hold_when_answers_are_read_from_event_log(tmp_path, monkeypatch):
    monkeypatch.setattr(answer, "MAX_IN_MEMORY_CHARS", 3)
    for seed in range(300):
        Simulation(seed, tmp_path).run()


@pytest.mark.parametrize("seed", range(30))
def test_seed_is_deterministic_and_its_trace_replays(seed, tmp_path):
    for name in ("first", "second"):
        simulation = Simulation(seed, tmp_path)
        simulation.run()
        simulation.write_trace(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert replay_entries(read_trace(tmp_path / "first")).divergence is None


BUGS = {}


def register_bug(invariant):
    return lambda bug: BUGS.setdefault(bug.__name__, (bug, invariant))


@register_bug("canceled stays canceled")
def abort_before_fence_commit(monkeypatch):
    def faulty_step(fence, event, step):
        effects = step(event)
        for effect in list(effects):
            save = getattr(effect, "message", None)
            if (
                isinstance(save, Save)
                and save.record.fence
                and (current_phase := save.record.current_phase)
            ):
                instruction = ExecuteTask(
                    fence.key,
                    current_phase.number,
                    StopTask("interrupt"),
                    save.record.grace_periods,
                )
                effects.insert(
                    0,
                    Send(get_session_address(current_phase.agent_id), Abort(instruction, "cancel")),
                )
        return effects

    wrap_step(monkeypatch, Fence, faulty_step)


@register_bug("stopped means stopped")
def settle_before_process_exit(monkeypatch):
    def faulty_step(session, event, step):
        effects = step(event)
        if isinstance(event, Abort):
            completion = replace(COMPLETION_BY_REASON[event.reason], delivered=True)
            report = Finished(event.instruction.number, "turn", completion)
            effects.insert(0, Send(get_fence_address(event.instruction.key), report))
        return effects

    wrap_step(monkeypatch, Session, faulty_step)


@register_bug("stopped means stopped")
def treat_sigkill_as_exit(monkeypatch):
    def faulty_step(session, event, step):
        is_killed = isinstance(event, keepers.TreeStatus) and event.stop_level == "kill"
        return step(keepers.TreeExited(event.process, "empty") if is_killed else event)

    wrap_step(monkeypatch, Session, faulty_step)


@register_bug("at most once|no guessing")
def relaunch_after_unknown(monkeypatch):
    def faulty_step(session, event, step):
        is_lost = isinstance(event, keepers.TreeExited) and event.proof == "swept"
        return step(keepers.TreeExited(event.process, "empty", started=False) if is_lost else event)

    wrap_step(monkeypatch, Session, faulty_step)


@register_bug("at most once|no guessing")
def retry_after_delivered_failure(monkeypatch):
    can_retry = idempotency.can_retry

    def faulty_can_retry(previous, call):
        completion = previous.completion and replace(previous.completion, delivered=False)
        return can_retry(replace(previous, completion=completion), call)

    monkeypatch.setattr(idempotency, "can_retry", faulty_can_retry)
    monkeypatch.setattr(writes, "_is_taken", lambda db, change: False)
    monkeypatch.setattr(idempotency, "list_claims", lambda phase: [])
    monkeypatch.setattr(phases, "list_claims", lambda phase: [])


@register_bug("a late abort")
def apply_late_abort_to_next_turn(monkeypatch):
    def faulty_step(session, event, step):
        turn = session.state.active_turn
        if isinstance(event, Abort) and turn and turn.number > event.instruction.number:
            event = replace(event, instruction=replace(event.instruction, number=turn.number))
        return step(event)

    wrap_step(monkeypatch, Session, faulty_step)


@register_bug("at most once|no guessing")
def treat_duplicate_instruction_as_new(monkeypatch):
    def faulty_step(session, event, step):
        if (
            isinstance(event, ExecuteTask)
            and isinstance(event.task, Turn)
            and not session.state.active_turn
        ):
            session.state.finished_turn = None
        return step(event)

    wrap_step(monkeypatch, Session, faulty_step)


@register_bug("at most once|stopped means stopped|no guessing|nothing is lost|progress")
def act_before_checkpoint_write(monkeypatch):
    handle = SessionStore.handle

    def faulty_handle(store, message):
        for send in getattr(message, "then", ()):
            if send.to == KEEPERS:
                store._context.dispatcher.io_actors[KEEPERS].handle(send.message)
        handle(store, message)

    monkeypatch.setattr(SessionStore, "handle", faulty_handle)


@register_bug("canceled stays canceled|progress")
def skip_fencing_descendants(monkeypatch):
    monkeypatch.setattr(writes, "_FENCE_TREE", "SELECT :key, :reason, :itself")


@register_bug("nothing is lost")
def archive_worktree_with_live_agents(monkeypatch):
    def faulty_step(workspace, event, step):
        return step(replace(event, agents=()) if isinstance(event, WorkspaceSaved) else event)

    wrap_step(monkeypatch, Workspace, faulty_step)


@register_bug("progress")
def skip_resending_instruction(monkeypatch):
    wrap_step(
        monkeypatch, Fence, lambda fence, event, step: [] if event == PeerUp() else step(event)
    )


@register_bug("progress")
def skip_admitting_successor(monkeypatch):
    wrap_step(
        monkeypatch,
        Admission,
        lambda _, event, step: step(event) * (not isinstance(event, LeaveQueue)),
    )


@register_bug("canceled stays canceled")
def follow_up_after_cancel(monkeypatch):
    build_instruction, can_abort = steps.build_instruction, phases.can_abort

    def build_faulty_instruction(record, phase, *arguments):
        if phase.follow_up.turn_index:
            record, phase = replace(record, fence=None), replace(phase, abort_reason=None)
        return build_instruction(record, phase, *arguments)

    monkeypatch.setattr(steps, "build_instruction", build_faulty_instruction)
    monkeypatch.setattr(phases, "can_abort", lambda phase: can_abort(phase) and not phase.retry_at)


@register_bug("canceled stays canceled")
def continue_waiting_after_stop(monkeypatch):
    def faulty_step(fence, event, step):
        phase = fence.is_loaded and fence.record.current_phase
        return [] if isinstance(event, Flushed) and phase and phase.retry_at else step(event)

    def forget_stop(session, event, step):
        session.state.stopped_below = 0
        return step(event)

    wrap_step(monkeypatch, Fence, faulty_step)
    wrap_step(monkeypatch, Session, forget_stop)


@register_bug("stopped means stopped")
def fall_back_beside_live_agent(monkeypatch):
    """The fence takes the outage that a Progress announces for the end of the turn."""

    def faulty_step(fence, event, step):
        completion = isinstance(event, Progress) and event.expected_completion
        phase = fence.is_loaded and fence.record.current_phase
        if completion and completion.outage and phase and outages.has_fallback(phase):
            completion = replace(completion, delivered=completion.outage.is_prompt_retained)
            event = Finished(event.number, "turn", completion, turn_index=event.turn_index)
        return step(event)

    wrap_step(monkeypatch, Fence, faulty_step)


@register_bug("at most once")
def resend_follow_up_as_new_after_crash(monkeypatch):
    def faulty_step(fence, event, step):
        is_recovering = isinstance(event, Loaded) and not fence.is_loaded
        phase = is_recovering and event.record.current_phase
        if phase and phase.stage == "working" and (state := phase.follow_up).turn_index:
            phase = replace(phase, follow_up=replace(state, turn_index=state.turn_index + 1))
            event = replace(event, record=phases.replace_current_phase(event.record, phase))
        return step(event)

    wrap_step(monkeypatch, Fence, faulty_step)


def alter_completions(monkeypatch, alter):
    def faulty_step(fence, event, step):
        if isinstance(event, Finished):
            event = replace(event, completion=alter(event.completion))
        return step(event)

    wrap_step(monkeypatch, Fence, faulty_step)


@register_bug("at most once")
def resend_retained_prompt(monkeypatch):
    alter_completions(monkeypatch, lambda c: replace(c, outage=c.outage and Outage()))


@register_bug("nothing is lost")
def continue_without_retained_prompt(monkeypatch):
    alter_completions(monkeypatch, lambda c: replace(c, outage=c.outage and Outage(None, True)))


@register_bug("no guessing")
def succeed_after_failed_check(monkeypatch):
    alter_completions(
        monkeypatch, lambda c: replace(c, result="succeeded", error=None) if c.feedback else c
    )


@register_bug("at most once")
def exceed_attempts(monkeypatch):
    monkeypatch.setattr(follow_ups, "_has_next_attempt", lambda phase: True)


@register_bug("usage adds up")
def drop_usage_of_earlier_turns(monkeypatch):
    monkeypatch.setattr(follow_ups, "_add_usage", lambda first, second: second)


@register_bug("a wait holds nothing")
def keep_process_during_outage(monkeypatch):
    monkeypatch.setattr(outages, "can_outlast_outage", lambda phase: False)


@register_bug("a wait holds nothing")
def keep_slot_during_outage(monkeypatch):
    def faulty_step(admission, event, step):
        effects = step(event)
        if isinstance(event, OpenCircuit):
            admission.slot_owners.add(event.key)
        return effects

    wrap_step(monkeypatch, Admission, faulty_step)


@register_bug("one probe")
def admit_every_key_as_probe(monkeypatch):
    monkeypatch.setattr(Breaker, "should_delay", lambda breaker, entry: False)


@pytest.mark.parametrize("name", BUGS)
def test_simulator_detects_planted_bug(name, tmp_path, monkeypatch):
    plant_bug, invariant = BUGS[name]
    plant_bug(monkeypatch)
    assert_bug_is_detected(Simulation, invariant, tmp_path)
