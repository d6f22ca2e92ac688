import pytest
from msgspec.structs import replace

from corral.actors.fence import merging
from corral.actors.fence.machine import Fence
from corral.actors.merge_queue import stacks
from corral.actors.merge_queue.machine import MergeQueue
from corral.actors.workspace.machine import Workspace
from corral.protocol.messages.base import Send, get_fence_address
from corral.protocol.messages.instructions import Abort, Finished, SwapDecided
from corral.protocol.messages.workspaces import WorkspaceSaved
from corral.protocol.storage.records import COMPLETION_BY_REASON
from corral.traces.reader import read_trace
from corral.traces.replay import replay_entries
from tests.simulation.harness import assert_bug_is_detected, run_seeds, wrap_step
from tests.simulation.merging.simulation import HubMergeSimulation, MergeSimulation

BUGS = {}


@pytest.mark.parametrize("first_seed", range(0, 500, 100))
def test_only_verified_work_merges(first_seed, tmp_path):
    run_seeds(MergeSimulation, range(first_seed, first_seed + 100), tmp_path, "--merges")


def test_only_verified_work_merges_through_hub(tmp_path):
    run_seeds(HubMergeSimulation, range(100), tmp_path, "--merges", "--hub")


@pytest.mark.parametrize("seed", range(10))
def test_seed_is_deterministic_and_its_trace_replays(seed, tmp_path):
    for name in ("first", "second"):
        simulation = MergeSimulation(seed, tmp_path)
        simulation.run()
        simulation.write_trace(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert replay_entries(read_trace(tmp_path / "first")).divergence is None


def register_bug(invariant):
    return lambda bug: BUGS.setdefault(bug.__name__, (bug, invariant))


@register_bug("canceled stays canceled")
def swap_after_cancel(monkeypatch):
    """The queue gets no Abort in time, and takes a refusal for a grant."""

    def faulty_step(queue, event, step):
        if isinstance(event, Abort):
            event = event.instruction
        return step(replace(event, is_granted=True) if isinstance(event, SwapDecided) else event)

    wrap_step(monkeypatch, MergeQueue, faulty_step)


@register_bug("canceled stays canceled|no guessing")
def acknowledge_cancel_during_swap(monkeypatch):
    def faulty_step(queue, event, step):
        if isinstance(event, Abort) and queue.record.stage == "swap":
            report = Finished(event.instruction.number, "merge", COMPLETION_BY_REASON[event.reason])
            return [Send(get_fence_address(event.instruction.key), report), *step(event)]
        return step(event)

    wrap_step(monkeypatch, MergeQueue, faulty_step)


@register_bug("only verified work merges")
def swap_to_unchecked_commit(monkeypatch):
    """A bisection lands the first half of a failed stack without checking it."""
    mark_failed = stacks.mark_candidate_failed
    monkeypatch.setattr(
        stacks,
        "mark_candidate_failed",
        lambda stack, failure: replace(mark_failed(stack, failure), passed_check_count=1),
    )


@register_bug("only verified work merges")
def skip_checks_of_landed_tasks(monkeypatch):
    monkeypatch.setattr(stacks, "add_landed_checks", lambda record: ())


@register_bug("no guessing")
def blame_top_of_failed_stack(monkeypatch):
    def faulty_advance(queue):
        failed = [entry for entry in queue.record.stack.entries if entry.completion]
        if failed and failed[0].commit:
            return queue._fail_entries([(failed[0], failed[0].completion)])
        return advance_stack(queue)

    advance_stack = MergeQueue._advance_stack
    monkeypatch.setattr(MergeQueue, "_advance_stack", faulty_advance)


@register_bug("no guessing")
def assume_killed_swap_did_nothing(monkeypatch):
    def faulty_handle(queue, job, event):
        return handle_swap(queue, job, event) if event.is_complete else queue._restart_stack()

    handle_swap = MergeQueue._handle_swap_finished
    monkeypatch.setattr(MergeQueue, "_handle_swap_finished", faulty_handle)


@register_bug("no guessing")
def report_cancel_after_merge(monkeypatch):
    def faulty_step(fence, event, step):
        if isinstance(event, Finished) and event.step == "merge" and fence.record.fence:
            event = Finished(event.number, "merge", COMPLETION_BY_REASON["cancel"])
        return step(event)

    wrap_step(monkeypatch, Fence, faulty_step)


@register_bug("nothing is lost")
def commit_beside_live_agent(monkeypatch):
    def faulty_step(workspace, event, step):
        if isinstance(event, WorkspaceSaved) and workspace.record.status == "active":
            event = replace(event, agents=())
        return step(event)

    wrap_step(monkeypatch, Workspace, faulty_step)


@register_bug("at most once")
def exceed_merge_attempts(monkeypatch):
    def needs_attempt(phase, report):
        return report.step == "merge" and phase.agent and report.completion.feedback

    monkeypatch.setattr(merging, "needs_attempt", needs_attempt)


@pytest.mark.parametrize("name", BUGS)
def test_simulator_detects_planted_bug(name, tmp_path, monkeypatch):
    plant_bug, invariant = BUGS[name]
    plant_bug(monkeypatch)
    assert_bug_is_detected(MergeSimulation, invariant, tmp_path)
