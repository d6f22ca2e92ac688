"""The audit of scripts/chaos reports each kind of violation in a synthetic history."""

import pytest
from msgspec.structs import replace

from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.results import Operation
from scripts.chaos_test.audit import audit_history
from scripts.chaos_test.history import History
from scripts.chaos_test.records import (
    AgentAction,
    Fault,
    Request,
    RequestEntry,
    ResponseEntry,
    Script,
)

SCRIPT = Script("m", ("one ", "two"))
RUN = Request("run", "k", script=SCRIPT)
SEND = Request("send", "k", "a", SCRIPT, {"busy": "queue"})
OTHER_SEND = replace(SEND, key="other", script=Script("n", ()))
CANCEL, INSPECT = Request("cancel", "k"), Request("inspect", "k")
PENDING = {"outcome": "pending"}
SUCCEEDED = {"result": "succeeded", "text": "one two", "delivered": True}
CANCELED = {"result": "canceled", "fenced": True}
NEW_WORKTREE = Request("workspace_create", "k", options={"worktree": True})
WORKTREE_READY = {"result": "succeeded", "workspace_id": "w1", "cwd": "/w1"}


class HistoryBuilder:
    """Builds a synthetic history, in which each entry has the next timestamp."""

    def __init__(self):
        self.entries, self.actions, self.faults = [], [], []

    @property
    def now(self):
        return len(self.entries) + len(self.actions) + len(self.faults)

    def add_request(self, request, is_killable=False):
        self.entries.append(RequestEntry(str(self.now), self.now, request, is_killable))
        return self.entries[-1]

    def add_response(self, request_entry, fields=None, **response):
        empty_operation = Operation(key=request_entry.request.key, phases=("run",))
        operation = None if fields is None else replace(empty_operation, **fields)
        self.entries.append(ResponseEntry(request_entry.call_id, self.now, operation, **response))

    def add_call(self, request, fields=None, **response):
        self.add_response(self.add_request(request), fields, **response)

    def add_action(self, kind, name, process="1@1", agent="a", keeper="session-a-1", path=""):
        self.actions.append(AgentAction(kind, name, agent, process, self.now, keeper, path))

    def add_fault(self, kind, target=""):
        self.faults.append(Fault(kind, "home", self.now, target))

    def fill_and_free_disk(self):
        self.add_fault("disk_fill")
        self.add_fault("disk_free")

    def add_setup_action(self, kind, process="5@5"):
        self.add_action(kind, "k", process, "", "jobs-workspace.w1.2", "/w1")

    def add_turn(self, request=RUN, fields=SUCCEEDED, **response):
        request_entry = self.add_request(request)
        self.add_action("started", request.key)
        self.add_action("prompted", "m")
        self.add_action("answered", "m")
        self.add_response(request_entry, fields, **response)

    def get_violation_kinds(self):
        history = History(self.entries, self.actions, self.faults)
        return {line.partition(":")[0] for line in audit_history(history)}


@pytest.fixture
def builder():
    return HistoryBuilder()


def test_audit_accepts_run_with_repeat_and_late_cancel(builder):
    builder.add_turn(seqs=(1, 2, 7), streamed_text="one two")
    builder.add_call(RUN, SUCCEEDED | {"repeated": True})
    builder.add_call(CANCEL, SUCCEEDED | {"fenced": True})
    builder.add_call(Request("logs", agent="a"), seqs=(1, 2, 3))
    assert builder.get_violation_kinds() == set()


@pytest.mark.parametrize(("kind", "name"), [("started", "k"), ("prompted", "m")])
def test_audit_reports_second_launch_or_delivery(builder, kind, name):
    builder.add_turn()
    builder.add_action(kind, name, "2@2")
    assert builder.get_violation_kinds() == {"duplicate"}


def test_audit_reports_two_agents_for_one_creation_key(builder):
    for key in "ab":
        create = Request("create", key, options={"creation_key": "c"})
        builder.add_call(create, {"result": "succeeded", "agent_id": key})
    assert builder.get_violation_kinds() == {"duplicate"}


@pytest.mark.parametrize(("kind", "name"), [("started", "k"), ("prompted", "m")])
@pytest.mark.parametrize("is_confirmed", [True, False])
def test_audit_reports_work_only_after_confirmed_cancel(builder, kind, name, is_confirmed):
    builder.add_call(RUN, PENDING)
    builder.add_call(CANCEL, CANCELED | {"delivered": True} | ({} if is_confirmed else PENDING))
    builder.add_action(kind, name)
    builder.add_call(INSPECT, CANCELED | {"delivered": True})
    assert builder.get_violation_kinds() == ({"after_cancel"} if is_confirmed else set())


def test_audit_reports_child_launch_after_parent_cancel(builder):
    builder.add_call(Request("cancel", "parent"), CANCELED | PENDING)
    builder.add_turn(replace(RUN, options={"parent": "parent"}))
    builder.add_call(Request("inspect", "parent"), CANCELED)
    assert builder.get_violation_kinds() == {"after_cancel"}


def test_audit_accepts_delivery_under_uncanceled_alias(builder):
    builder.add_call(CANCEL, CANCELED)
    builder.add_call(SEND, CANCELED)
    builder.add_turn(replace(SEND, key="alias"))
    assert builder.get_violation_kinds() == set()


def test_audit_reports_lost_acknowledged_request(builder):
    builder.add_call(RUN, PENDING)
    builder.add_call(INSPECT, {"phases": ()})
    assert builder.get_violation_kinds() == {"forgotten"}


def test_audit_reports_lost_fence(builder):
    builder.add_turn()
    builder.add_call(CANCEL, SUCCEEDED | {"fenced": True})
    builder.add_call(INSPECT, SUCCEEDED)
    assert builder.get_violation_kinds() == {"forgotten"}


@pytest.mark.parametrize(("result", "expected"), [("canceled", set()), ("succeeded", {"changed"})])
def test_audit_expects_fence_to_cancel_repeat_after_outage(builder, result, expected):
    failure = SUCCEEDED | {"result": "failed", "provider": "primary"}
    builder.add_turn(fields=failure)
    builder.add_call(CANCEL, failure | {"fenced": True})
    builder.add_call(RUN, failure | {"fenced": True, "result": result})
    builder.add_call(INSPECT, failure | {"fenced": True})
    assert builder.get_violation_kinds() & {"changed"} == expected


def test_audit_reports_changed_settled_result(builder):
    builder.add_turn()
    builder.add_call(CANCEL, CANCELED | {"delivered": True})
    assert builder.get_violation_kinds() == {"changed"}


def test_audit_reports_detached_child_alive_after_run(builder):
    builder.add_turn(live_processes=("2@2",))
    builder.add_action("forked", "1@1", "2@2")
    assert builder.get_violation_kinds() == {"survivor"}


@pytest.mark.parametrize("is_reused", [True, False])
def test_audit_accepts_process_after_cancel_only_if_reused(builder, is_reused):
    builder.add_turn(SEND)
    if is_reused:
        builder.add_request(OTHER_SEND, is_killable=True)
    builder.add_call(CANCEL, SUCCEEDED | {"fenced": True}, live_processes=("1@1",))
    assert builder.get_violation_kinds() == (set() if is_reused else {"survivor"})


@pytest.mark.parametrize("request_", [Request("stop", "s", "a"), Request("daemon_stop")])
def test_audit_reports_process_alive_after_stop(builder, request_):
    builder.add_turn(SEND)
    builder.add_call(
        request_, {"result": "succeeded"} if request_.key else None, live_processes=("1@1",)
    )
    assert builder.get_violation_kinds() == {"survivor"}


@pytest.mark.parametrize(
    ("fields", "response", "kind"),
    [
        (SUCCEEDED | {"text": "one one two"}, {}, "wrong_answer"),
        (SUCCEEDED | {"delivered": False}, {}, "wrong_answer"),
        (SUCCEEDED | {"result": "failed"}, {}, "lost_work"),
        (SUCCEEDED | {"result": "canceled"}, {}, "lost_work"),
        (SUCCEEDED, {"seqs": (1, 2, 2)}, "broken_events"),
        (SUCCEEDED, {"streamed_text": "two"}, "broken_events"),
        ({"outcome": "unknown"}, {}, "unknown"),
        (None, {"rejection": ErrorInfo(ErrorCode.KEY_CONFLICT, "")}, "refused"),
        (PENDING, {}, "stuck"),
    ],
)
def test_audit_reports_wrong_response_to_successful_turn(builder, fields, response, kind):
    builder.add_turn(RUN, fields, **response)
    assert builder.get_violation_kinds() == {kind}


def test_audit_reports_success_without_agent_answer(builder):
    builder.add_call(RUN, SUCCEEDED)
    assert builder.get_violation_kinds() == {"wrong_answer"}


def test_audit_reports_gap_in_event_log(builder):
    builder.add_call(Request("logs", agent="a"), seqs=(1, 2, 4))
    assert builder.get_violation_kinds() == {"broken_events"}


def test_audit_reports_request_without_response(builder):
    builder.add_request(RUN)
    assert builder.get_violation_kinds() == {"stuck"}


def build_failure(code, **fields):
    return {"result": "failed", "error": ErrorInfo(code, "")} | fields


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        (build_failure(ErrorCode.KEEPER_LOST), "lost_work"),
        (build_failure(ErrorCode.RESOLVED_AS_FAILED), "lost_work"),
        (build_failure(ErrorCode.OUTCOME_UNKNOWN, outcome="unknown", result=None), "unknown"),
    ],
)
@pytest.mark.parametrize("killed_keeper", ["session-a-1", "session-a-2", "session-b-1", None])
def test_keeper_error_requires_kill_of_prompts_keeper(builder, fields, kind, killed_keeper):
    request_entry = builder.add_request(SEND)
    builder.add_action("prompted", "m")
    if killed_keeper:
        builder.add_fault("keeper_kill", killed_keeper)
    builder.add_response(request_entry, fields | {"delivered": True})
    assert builder.get_violation_kinds() == (set() if killed_keeper == "session-a-1" else {kind})


@pytest.mark.parametrize("has_relaunched", [False, True])
def test_keeper_kill_does_not_explain_failure_after_relaunch(builder, has_relaunched):
    builder.add_fault("keeper_kill", "session-a-1")
    if has_relaunched:
        builder.add_turn(replace(SEND, key="other"))
    builder.add_call(replace(OTHER_SEND, key="k"), build_failure(ErrorCode.START_FAILED))
    assert builder.get_violation_kinds() == ({"lost_work"} if has_relaunched else set())


@pytest.mark.parametrize("code", [ErrorCode.START_FAILED, ErrorCode.KEEPER_LOST])
def test_spare_keeper_kill_explains_only_failed_launch(builder, code):
    request_entry = builder.add_request(SEND)
    builder.add_fault("keeper_kill", ".spare-7-7")
    builder.add_response(request_entry, build_failure(code))
    assert builder.get_violation_kinds() == (
        set() if code == ErrorCode.START_FAILED else {"lost_work"}
    )


@pytest.mark.parametrize("was_killed", [False, True])
def test_late_cancel_is_unknown_only_after_keeper_kill(builder, was_killed):
    builder.add_turn(SEND)
    if was_killed:
        builder.add_fault("keeper_kill", "session-a-1")
    unknown = {
        "outcome": "unknown",
        "fenced": True,
        "error": ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, ""),
    }
    builder.add_call(CANCEL, SUCCEEDED | unknown)
    assert builder.get_violation_kinds() == (set() if was_killed else {"unknown"})


@pytest.mark.parametrize(
    ("child_parent", "killed_keeper", "expected"),
    [
        ("k", "session-b-1", set()),
        ("k", None, {"unknown"}),
        (None, "session-b-1", {"unknown"}),
    ],
)
def test_parent_is_unknown_only_after_kill_of_descendants_keeper(
    builder, child_parent, killed_keeper, expected
):
    builder.add_turn()
    child = Request("run", "child", script=Script("n", ()), options={"parent": child_parent})
    builder.add_call(child, PENDING | {"agent_id": "b"})
    if killed_keeper:
        builder.add_fault("keeper_kill", killed_keeper)
    error = ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, "")
    builder.add_call(CANCEL, SUCCEEDED | {"outcome": "unknown", "fenced": True, "error": error})
    assert builder.get_violation_kinds() - {"stuck"} == expected


def test_keeper_kill_does_not_explain_unrelated_error(builder):
    request_entry = builder.add_request(SEND)
    builder.add_fault("keeper_kill", "session-a-1")
    builder.add_response(request_entry, build_failure(ErrorCode.STORAGE_FAILED))
    assert builder.get_violation_kinds() == {"lost_work"}


@pytest.mark.parametrize(
    ("fields", "response", "kind"),
    [
        (build_failure(ErrorCode.STORAGE_FAILED), {}, "lost_work"),
        (None, {"rejection": ErrorInfo(ErrorCode.STORAGE_FAILED, "")}, "refused"),
    ],
)
@pytest.mark.parametrize("was_full", [False, True])
def test_storage_error_requires_full_disk_during_request(builder, fields, response, kind, was_full):
    builder.fill_and_free_disk()
    request_entry = builder.add_request(RUN)
    if was_full:
        builder.fill_and_free_disk()
    builder.add_response(request_entry, fields, **response)
    assert builder.get_violation_kinds() == (set() if was_full else {kind})


@pytest.mark.parametrize(
    ("streamed_text", "expected"), [("one ", set()), ("two", {"broken_events"})]
)
def test_full_disk_may_only_truncate_a_stream(builder, streamed_text, expected):
    builder.add_fault("disk_fill")
    builder.add_turn(streamed_text=streamed_text)
    builder.add_fault("disk_free")
    assert builder.get_violation_kinds() == expected


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_only_a_concurrent_gc_may_truncate_a_stream(builder, is_concurrent):
    request_entry = builder.add_request(Request("gc"))
    if not is_concurrent:
        builder.add_response(request_entry)
    builder.add_turn(streamed_text="")
    if is_concurrent:
        builder.add_response(request_entry)
    assert builder.get_violation_kinds() == (set() if is_concurrent else {"broken_events"})


@pytest.mark.parametrize("was_prompted", [False, True])
def test_keeper_kill_allows_second_launch_but_no_second_prompt(builder, was_prompted):
    builder.add_request(RUN, is_killable=True)
    builder.add_action("started", "k", "2@2", keeper="session-a-0")
    if was_prompted:
        builder.add_action("prompted", "m", "2@2", keeper="session-a-0")
    builder.add_fault("keeper_kill", "session-a-0")
    builder.add_turn()
    assert builder.get_violation_kinds() == ({"duplicate"} if was_prompted else set())


@pytest.mark.parametrize("setup_count", [0, 1, 2])
def test_new_worktree_requires_exactly_one_setup(builder, setup_count):
    request_entry = builder.add_request(NEW_WORKTREE)
    for _ in range(setup_count):
        builder.add_setup_action("setup_started")
        builder.add_setup_action("setup_ended")
    builder.add_response(request_entry, WORKTREE_READY, worktree_exists=True)
    assert (
        builder.get_violation_kinds()
        == [{"false_success"}, set(), {"duplicate_setup"}][setup_count]
    )


def test_audit_reports_setup_after_confirmed_cancel(builder):
    builder.add_call(NEW_WORKTREE, PENDING)
    builder.add_call(CANCEL, CANCELED)
    builder.add_setup_action("setup_started")
    assert builder.get_violation_kinds() == {"setup_after_cancel"}


@pytest.mark.parametrize("live_processes", [(), ("5@5",), ("6@6",)])
def test_audit_reports_setup_process_alive_after_cancel(builder, live_processes):
    builder.add_call(NEW_WORKTREE, PENDING)
    builder.add_setup_action("setup_started")
    builder.add_action("forked", "5@5", "6@6", "")
    builder.add_call(CANCEL, CANCELED, live_processes=live_processes)
    assert builder.get_violation_kinds() == ({"setup_survivor"} if live_processes else set())


@pytest.mark.parametrize("action", ["workspace_archive", "workspace_restore"])
@pytest.mark.parametrize("exists", [False, True])
def test_audit_reports_archive_or_restore_without_effect(builder, action, exists):
    builder.add_call(Request(action, "k", workspace="w1"), WORKTREE_READY, worktree_exists=exists)
    is_correct = exists == (action == "workspace_restore")
    assert builder.get_violation_kinds() == (set() if is_correct else {"false_success"})


VERIFIED_RUN = replace(RUN, options={"verify": "check", "attempts": 2})


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("outage started prompted outage started followed_up check_passed", set()),
        ("prompted check_failed followed_up check_passed", set()),
        ("prompted outage started prompted check_passed", {"duplicate"}),
        ("prompted outage started started followed_up check_passed", {"duplicate"}),
        ("prompted check_failed followed_up followed_up check_passed", {"duplicate_follow_up"}),
        ("prompted" + " check_failed followed_up" * 2 + " check_passed", {"excess_attempts"}),
        ("prompted check_failed followed_up", {"unverified_success"}),
        ("outage orphaned prompted check_passed", {"lost_task"}),
    ],
)
def test_audit_checks_turns_of_successful_task(builder, kinds, expected):
    request_entry = builder.add_request(VERIFIED_RUN)
    for kind in ("started", *kinds.split(), "answered"):
        builder.add_action(kind, "k" if kind in ("started", "orphaned") else "m")
    builder.add_response(request_entry, SUCCEEDED)
    assert builder.get_violation_kinds() == expected


def test_audit_reports_follow_up_after_cancel(builder):
    builder.add_turn(VERIFIED_RUN, PENDING)
    builder.add_action("check_failed", "m")
    builder.add_call(CANCEL, CANCELED | {"delivered": True})
    assert builder.get_violation_kinds() == set()
    builder.add_action("followed_up", "m")
    assert builder.get_violation_kinds() == {"follow_up_after_cancel"}


@pytest.mark.parametrize(
    ("options", "code", "expected"),
    [
        ({"attempts": 1}, ErrorCode.VERIFY_FAILED, set()),
        ({"attempts": 2}, ErrorCode.VERIFY_FAILED, {"lost_work"}),
        ({"outage_timeout": 0}, ErrorCode.RATE_LIMITED, set()),
        ({}, ErrorCode.RATE_LIMITED, {"lost_work"}),
    ],
)
def test_audit_reports_failure_that_needed_a_follow_up(builder, options, code, expected):
    failed = {"result": "failed", "delivered": True, "error": ErrorInfo(code, "")}
    builder.add_turn(replace(RUN, options=options), failed)
    builder.add_action("check_failed", "m")
    assert builder.get_violation_kinds() == expected
