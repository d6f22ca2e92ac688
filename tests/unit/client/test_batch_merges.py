"""Which worktrees `merge --batch` chooses."""

from corral.client.batch_merges import select_mergeable
from corral.protocol.api.results import Operation, TaskReport


def make_turn(key, started_at, workspace_id, result="succeeded", **fields):
    fields |= {"workspace_id": workspace_id, "branch": workspace_id, "delivered": True}
    return Operation(key=key, started_at=started_at, result=result, **fields)


def make_task(task_id, operation, *history, base_from=None):
    fields = {"operation": operation, "history": history, "base_from": base_from}
    return TaskReport(id=task_id, index=0, stage="ended", **fields)


def select_keys(*tasks):
    return [operation.key for operation in select_mergeable(tasks)]


def make_corrected_task(task_id, started_at, corrected_at, workspace_id):
    correction = make_turn("correction", corrected_at, workspace_id, corrects=task_id)
    return make_task(task_id, correction, make_turn(task_id, started_at, workspace_id, "failed"))


def test_correction_does_not_release_a_later_failure_in_the_same_worktree():
    corrected = make_corrected_task("a", 1, 3, "w")
    assert select_keys(corrected) == ["correction"]
    assert select_keys(corrected, make_task("b", make_turn("b", 2, "w", "failed"))) == []


def test_failed_correction_of_an_earlier_task_holds_back_their_worktree():
    correction = make_turn("correction", 3, "w", "failed", corrects="a")
    failed = make_task("a", make_turn("a", 1, "w", "failed"), correction)
    assert select_keys(failed, make_task("b", make_turn("b", 2, "w"))) == []


def test_source_of_base_from_merges_only_if_no_later_success_has_its_work():
    first = make_task("a", make_turn("a", 1, "w1"))
    second = make_task("b", make_turn("b", 3, "w2"), base_from="a")
    third = make_task("c", make_turn("c", 4, "w3"), base_from="b")
    assert select_keys(first, second, third) == ["c"]
    failed = make_task("b", make_turn("b", 3, "w2", "failed"), base_from="a")
    assert select_keys(first, failed) == ["a"]
    merged = make_task("b", make_turn("b", 3, "w2", merged_commit="0" * 40), base_from="a")
    assert select_keys(first, merged) == []
    assert select_keys(make_corrected_task("a", 1, 2, "w1"), second) == ["b"]
    assert select_keys(make_corrected_task("a", 1, 5, "w1"), second) == ["correction", "b"]
