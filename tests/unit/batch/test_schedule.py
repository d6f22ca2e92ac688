"""`Schedule.has_blocked_task` agrees with the graph, and does not scan it."""

import random

from corral.actors.batch.schedule import Schedule
from corral.protocol.messages.batches import TaskSummary
from corral.protocol.storage.batches import TaskState


class UniterableDict(dict):
    def reject_iteration(self):
        raise AssertionError("`nodes` was iterated")

    __iter__ = __reversed__ = keys = values = items = reject_iteration


def make_random_plan(rng, task_ids):
    return [
        TaskSummary(task_id, TaskState(), False, tuple(rng.sample(task_ids[:index], min(index, 2))))
        if rng.random() < 0.5
        else TaskSummary(task_id, TaskState(), False)
        for index, task_id in enumerate(task_ids)
    ]


def test_has_blocked_task_does_not_iterate_nodes():
    schedule = Schedule()
    schedule.rebuild([TaskSummary(task_id, TaskState(), False) for task_id in "abc"])
    schedule.nodes = UniterableDict(schedule.nodes)
    assert not schedule.has_blocked_task


def test_has_blocked_task_agrees_with_nodes_after_each_change():
    for seed in range(200):
        rng, schedule = random.Random(seed), Schedule()
        for _ in range(40):
            if schedule.is_finished or rng.random() < 0.1:  # it may block or remove a running task
                schedule.rebuild(make_random_plan(rng, rng.sample("abcdefgh", 6)))
            elif schedule.ready_heap and (not schedule.running or rng.random() < 0.5):
                schedule.mark_running(schedule.pop_ready())
            elif rng.random() < 0.2:
                schedule.requeue_task(rng.choice(list(schedule.running)), TaskState())
            else:
                task_id = rng.choice(list(schedule.running))
                schedule.end_task(task_id, TaskState(), has_succeeded=rng.random() < 0.7)
            expected = any(node.blocker_count for node in schedule.nodes.values())
            assert schedule.has_blocked_task == expected, seed
