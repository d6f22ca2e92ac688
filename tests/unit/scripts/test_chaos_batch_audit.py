"""Each check of `scripts/chaos --batches` reports the fault that it is for."""

import pytest

from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.results import BatchPage, Operation, TaskReport
from scripts.chaos_test.batching.audit import audit_batches
from scripts.chaos_test.batching.records import BatchRun
from scripts.chaos_test.history import History
from scripts.chaos_test.records import AgentAction, Request, RequestEntry

DEPENDENCIES = {"a": [], "b": ["a"], "c": []}
KINDS = {"+": "prompted", "-": "answered", "!": "check_passed"}
IN_ORDER = "a+ a- a! b+ b- b! c+ c- c!"
WITHOUT_C = "a+ a- a! b+ b- b!"
DAEMON_STOPPED = ErrorInfo(ErrorCode.DAEMON_UNAVAILABLE, "It was stopped.")


def list_finding_kinds(steps=IN_ORDER, result="succeeded", c=None, history=(), **run_fields):
    """`steps` are the agents' actions, one a second. `c` has fields of the task c's Operation."""
    actions = [
        AgentAction(KINDS[symbol], f"k.{task_id}", task_id, task_id, time)
        for time, (task_id, symbol) in enumerate(steps.split())
    ]
    tasks = []
    for index, (task_id, after) in enumerate(DEPENDENCIES.items()):
        fields = {"result": "succeeded", "delivered": True} | (c if c and task_id == "c" else {})
        tasks.append(
            TaskReport(
                id=task_id,
                index=index,
                stage="ended",
                operation=Operation(key=f"k/{task_id}", **fields),
                history=history if task_id == "c" else (),
                after=tuple(after),
            )
        )
    operation = Operation(key="k", result=result)
    page = BatchPage(operation=operation, task_count=3, jobs=1, revision=1, tasks=tuple(tasks))
    run = BatchRun("k", 1, DEPENDENCIES, page=page, **run_fields)
    findings = audit_batches(History([RequestEntry("", 0, Request("wait", "k"))], actions), [run])
    return {finding.partition(":")[0] for finding in findings}


def build_history(result):
    return (Operation(key="k/c", result=result, delivered=True),)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, None),
        ({"steps": f"{IN_ORDER} c+", "history": build_history("failed"), "retry_count": 1}, None),
        ({"steps": f"{IN_ORDER} c+", "history": build_history("failed")}, "duplicate"),
        ({"steps": f"{IN_ORDER} c+", "retry_count": 1}, "duplicate"),
        ({"history": build_history("succeeded"), "retry_count": 1}, "duplicate"),
        ({"steps": "a+ a- b+ b- a! b! c+ c- c!"}, "order"),
        ({"steps": "a+ c+ a- c- a! c! b+ b- b!"}, "jobs"),
        ({"ended_intervals": [(5.5, 6.5)]}, "after_end"),
        ({"steps": WITHOUT_C}, "false_success"),
        ({"c": {"result": "failed"}}, "false_success"),
        ({"result": "failed"}, "lost_work"),
        ({"result": "failed", "c": {"result": None}, "steps": WITHOUT_C}, "lost_work"),
        ({"result": "failed", "c": {"result": "canceled"}}, "lost_work"),
        ({"result": "failed", "c": {"result": "failed", "error": DAEMON_STOPPED}}, "lost_work"),
        ({"result": "failed", "c": {"result": "failed", "outcome": "pending"}}, "stuck"),
    ],
)
def test_audit_reports_planted_fault(arguments, expected):
    assert list_finding_kinds(**arguments) == ({expected} if expected else set())
