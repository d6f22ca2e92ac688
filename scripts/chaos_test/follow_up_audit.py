"""The guarantees about further turns: after an outage or a failed check, and by a fallback."""

from collections.abc import Iterator
from itertools import pairwise

from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.results import Operation
from scripts.chaos_test.history import History, KeyHistory


def check_duplicate_follow_up(history: History) -> Iterator[str]:
    for name in history.get_actions("followed_up"):
        for previous, action in pairwise([None, *history.list_task_actions(name)]):
            assert action
            cause = previous and previous.kind
            if action.kind == "followed_up" and cause not in ("outage", "check_failed"):
                yield f"the message {name} was followed up after {cause}"


def check_excess_attempts(history: History) -> Iterator[str]:
    for name, failures in history.get_actions("check_failed").items():
        attempts = history.keys_by_script[name][0].request.options.get("attempts", 1)
        if (
            failures[attempts - 1 :]
            and history.list_task_actions(name)[-1] != failures[attempts - 1]
        ):
            yield f"the message {name} got more than {attempts} attempts"


def check_follow_up_after_cancel(history: History) -> Iterator[str]:
    for name, keys in history.keys_by_script.items():
        for action in history.list_task_actions(name):
            is_allowed = any(history.may_act(key, action.time) for key in keys)
            if action.kind != "prompted" and not is_allowed:
                yield f"the message {name} had the action {action.kind} after its cancel"


def check_lost_task(history: History) -> Iterator[str]:
    for name in history.get_actions("orphaned"):
        yield f"{name} told an agent to continue, but its conversation was empty"


def check_unverified_success(history: History) -> Iterator[str]:
    for key in history.keys.values():
        script = key.request.script
        if script and "verify" in key.request.options and key.final:
            kinds = [action.kind for action in history.list_task_actions(script.name)]
            if key.final.result == "succeeded" and kinds[-1:] != ["check_passed"]:
                yield f"{key.name} succeeded after {kinds}"


def is_scripted_failure(history: History, key: KeyHistory, operation: Operation) -> bool:
    """Whether `key` has used all its attempts, or met an outage that it may not wait for."""
    script, options = key.request.script, key.request.options
    if not (script and operation.error):
        return False
    if operation.error.code == ErrorCode.VERIFY_FAILED:
        failures = history.get_actions("check_failed").get(script.name, ())
        return len(failures) == options.get("attempts")
    return operation.error.code == ErrorCode.RATE_LIMITED and options.get("outage_timeout") == 0


CHECKS = (
    check_duplicate_follow_up,
    check_excess_attempts,
    check_follow_up_after_cancel,
    check_lost_task,
    check_unverified_success,
)
