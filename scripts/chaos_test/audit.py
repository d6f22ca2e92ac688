"""The guarantees, each as a check that yields its violations in a history.

A client records the time before a request and after its response, and an agent after its action.
A check therefore never reports a race in which either order is allowed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.results import Operation
from scripts.chaos_test import follow_up_audit, worktree_audit
from scripts.chaos_test.causes import (
    has_excess_launches,
    is_caused_by_fault,
    is_inherited_from_descendant,
)
from scripts.chaos_test.history import History, KeyHistory, Observation
from scripts.chaos_test.records import CONTROL_ACTIONS, KEYED_ACTIONS

Violations = Iterator[str]


def check_duplicate(history: History) -> Violations:
    for name, starts in history.get_actions("started").items():
        if has_excess_launches(history, history.keys[name], starts):
            yield f"{name} launched {len(starts)} processes"
    for name, prompts in history.get_actions("prompted").items():
        if len(prompts) > 1:
            yield f"the message {name} was delivered {len(prompts)} times"
    agents_by_creation_key: dict[str, set[str | None]] = defaultdict(set)
    for key in history.keys.values():
        # A canceled create releases its creation key.
        if key.request.action == "create" and key.final and key.final.result == "succeeded":
            agents_by_creation_key[key.request.options["creation_key"]].add(key.final.agent_id)
    for name, agent_ids in agents_by_creation_key.items():
        if len(agent_ids) > 1:
            yield f"the creation key {name} created {len(agent_ids)} agents"


def check_after_cancel(history: History) -> Violations:
    for name, starts in history.get_actions("started").items():
        if not all(history.may_launch(name, start.time) for start in starts):
            yield f"an agent started under {name}, which was canceled"
    for name, prompts in history.get_actions("prompted").items():
        for prompt in prompts:
            if not any(history.may_act(key, prompt.time) for key in history.keys_by_script[name]):
                yield f"the message {name} was delivered, though each of its keys was canceled"


def check_forgotten(history: History) -> Violations:
    for request_entry, response in history.calls:
        if key := history.keys.get(request_entry.request.key):
            operation, rejection = response.operation, response.rejection
            is_empty = operation and not (operation.phases or operation.fenced)
            is_not_found = rejection and rejection.code == ErrorCode.KEY_NOT_FOUND
            if (is_empty or is_not_found) and key.acknowledged_at < request_entry.time:
                yield f"{key.name} was acknowledged, but a later response has no record of it"
            elif operation and not operation.fenced and key.fenced_at < request_entry.time:
                yield f"{key.name} was canceled, and later not fenced"


def check_changed(history: History) -> Violations:
    for key in history.keys.values():
        final_observations = [
            observation
            for observation in key.observations
            if observation.is_final or observation.request_entry.time > key.finalized_at
        ]
        if any(
            observation.is_settled and not observation.is_final and observation.operation.fenced
            for observation in key.observations
        ):
            # The key retains a failure that it could have retried. Its fence cancels each repeat.
            final_observations = [
                observation
                for observation in final_observations
                if (observation.operation.delivered and not _is_aborted(observation.operation))
                or observation.request_entry.request.action not in KEYED_ACTIONS
            ]
        results = {
            (operation.result, operation.text, operation.delivered, operation.agent_id)
            for operation in (observation.operation for observation in final_observations)
        }
        errors = (
            observation.operation.error
            for observation in final_observations
            if not observation.is_unproven_cancel
        )
        codes = {error and error.code for error in errors}
        if len(results) > 1 or len(codes) > 1:
            yield f"{key.name} settled, and its answers differ: {results}, with errors {codes}"


def _is_aborted(operation: Operation) -> bool:
    return operation.fenced and operation.result in ("canceled", "timed_out", "over_budget")


def check_survivor(history: History) -> Violations:
    # The keys that launched or prompted each process.
    keys_by_process: dict[str, set[str]] = defaultdict(set)
    for key in history.keys.values():
        for action in (*history.list_own_launches(key, "started"), *history.list_own_prompts(key)):
            keys_by_process[action.process].add(key.name)
    for key in history.keys.values():
        for observation in key.settled_observations:
            for process in observation.response.live_processes:
                first_action = history.first_actions[process]
                if not observation.is_final and first_action.time > observation.request_entry.time:
                    continue  # a repeat launched this process
                root = first_action.name if first_action.kind == "forked" else process
                owners = (history.keys[name] for name in keys_by_process[root])
                is_stopped = (
                    key.request.action in ("stop", "archive")
                    and observation.operation.result == "succeeded"
                    and first_action.agent == key.request.agent
                    and first_action.time < key.requested_at
                )
                if is_stopped or any(
                    _implies_exit(history, key, observation, owner, first_action.agent)
                    for owner in owners
                ):
                    yield f"{key.name} ({key.request.action}) settled, and {process} was alive"
    for request_entry, response in history.calls:
        if request_entry.request.action == "daemon_stop" and response.live_processes:
            yield f"the daemon stopped, and {', '.join(response.live_processes)} remained alive"


def _implies_exit(
    history: History, key: KeyHistory, observation: Observation, owner: KeyHistory, agent: str
) -> bool:
    """Whether the observation of `key` implies that the process of `owner` has exited."""
    if owner is key and key.request.action == "run" and not key.request.options.get("keep"):
        return True
    if not observation.is_fenced or all(
        ancestor is not key for ancestor in history.iterate_lineage(owner)
    ):
        return False
    for prompt in history.list_own_prompts(owner):
        answer_actions = history.get_actions("answered").get(prompt.name, ())
        if not any(
            answer_action.time < observation.response.time for answer_action in answer_actions
        ):
            return True
    # An idle process may keep running if another key has used it since.
    return not any(
        other is not owner
        and other.request.action == "send"
        and other.requested_at < observation.response.time
        and other.finalized_at > owner.requested_at
        for other in history.keys_by_agent[agent]
    )


def check_overlap(history: History) -> Violations:
    for name, actions in history.get_actions("overlapped").items():
        yield f"{name} started a process for {actions[0].agent} while an earlier one was alive"


def check_wrong_answer(history: History) -> Violations:
    for key in history.keys.values():
        if not (key.final and (script := key.request.script)):
            continue
        if key.final.result == "succeeded" and key.final.text != "".join(script.chunks):
            yield f"{key.name} succeeded with the text {key.final.text!r}"
        elif key.final.result == "succeeded" and script.name not in history.get_actions("answered"):
            yield f"{key.name} succeeded, but no agent answered it"
        elif not key.final.delivered and history.list_own_prompts(key):
            yield f"{key.name} was reported as not delivered, but an agent received it"


def check_lost_work(history: History) -> Violations:
    """Work must succeed unless its script, a request or a fault ends it."""
    for key in history.keys.values():
        for observation in key.settled_observations:
            operation = observation.operation
            # A kill can stay unconfirmed while the daemon is repeatedly killed.
            is_quarantined = operation.error and operation.error.code == ErrorCode.QUARANTINED
            is_failed = operation.result == "failed" and not is_quarantined
            is_failed = is_failed and not is_caused_by_fault(history, key, observation)
            is_failed = is_failed and not follow_up_audit.is_scripted_failure(
                history, key, operation
            )
            is_aborted = operation.result in ("canceled", "timed_out")
            if is_failed or (is_aborted and not _has_abort_cause(history, key)):
                yield f"{key.name} ended as {operation.result}: {operation.error}"


def _has_abort_cause(history: History, key: KeyHistory) -> bool:
    for alias in history.list_aliases(key):
        for ancestor in history.iterate_lineage(alias):
            if ancestor.cancel_requested or ancestor.request.options.keys() & {"timeout", "lease"}:
                return True
            if ancestor is not alias and any(
                observation.operation.error for observation in ancestor.observations
            ):
                return True  # a parent that does not succeed fences its descendants
        archivers = (
            other for other in history.list_workspace_users(alias) if other.archives_workspace
        )
        for other in (*history.keys_by_agent.get(alias.request.agent, ()), *archivers):
            request = other.request
            can_abort = (
                request.action in CONTROL_ACTIONS or request.options.get("busy") == "interrupt"
            )
            can_abort |= other.archives_workspace
            is_concurrent = (
                other.requested_at < alias.finalized_at and alias.requested_at < other.finalized_at
            )
            if can_abort and is_concurrent and other is not alias:
                return True
    return False


def check_broken_events(history: History) -> Violations:
    gc_intervals = [
        (request_entry.time, response.time)
        for request_entry, response in history.calls
        if request_entry.request.action == "gc"
    ]
    first_gc_time = min((start_time for start_time, _ in gc_intervals), default=math.inf)
    for request_entry, response in history.calls:
        request, seqs, operation = request_entry.request, list(response.seqs), response.operation
        # A client that follows one turn does not receive the events of other turns.
        first_seq = seqs[0] if seqs and first_gc_time < response.time else 1  # gc deletes logs
        contiguous_seqs = range(first_seq, first_seq + len(seqs))
        if seqs != list(contiguous_seqs if request.action == "logs" else sorted(set(seqs))):
            yield f"{request.key or request.agent} had the events {seqs!s:.200}"
        if response.streamed_text is not None and operation and operation.result == "succeeded":
            has_own_prompt = not operation.repeated and history.list_own_prompts(
                history.keys[request.key]
            )
            # A full disk delays events past the answer, and gc may delete them before the read.
            may_be_partial = history.was_disk_full(request_entry.time, response.time) or any(
                start_time < response.time and request_entry.time < end_time
                for start_time, end_time in gc_intervals
            )
            expected = (operation.text or "")[
                : len(response.streamed_text) if may_be_partial else None
            ]
            if has_own_prompt and not request.has_follow_ups and response.streamed_text != expected:
                yield f"{request.key} streamed {response.streamed_text!r}, not {operation.text!r}"


def check_unknown(history: History) -> Violations:
    for key in history.keys.values():
        for observation in key.observations:
            if observation.operation.outcome == "unknown" and not (
                is_caused_by_fault(history, key, observation)
                or is_inherited_from_descendant(history, key, observation)
            ):
                yield f"{key.name} is unknown: {observation.operation.error}"


def check_refused(history: History) -> Violations:
    for request_entry, response in history.calls:
        request, rejection = request_entry.request, response.rejection
        if rejection is None or (request.action, rejection.code) in (
            ("wait", ErrorCode.KEY_NOT_FOUND),  # the wait arrived before the request
            ("resolve", ErrorCode.NOTHING_TO_RESOLVE),  # it was repeated after a crash
            ("logs", ErrorCode.HOST_UNREACHABLE),
            ("daemon_restart", ErrorCode.DAEMON_UNAVAILABLE),  # every attempt was killed
        ):
            continue
        if rejection.code == ErrorCode.STORAGE_FAILED and history.was_disk_full(
            request_entry.time, response.time
        ):
            continue
        yield f"{request.action} {request.key or request.agent}: {rejection}"


def check_stuck(history: History) -> Violations:
    for request_entry in history.unanswered.values():
        if not request_entry.is_killable:
            yield f"{request_entry.request.action} {request_entry.request.key} was never answered"
    for key in history.keys.values():
        if key.observations and key.observations[-1].operation.outcome == "pending":
            yield f"{key.name} is still pending"


CHECKS = (
    check_duplicate,
    check_after_cancel,
    check_forgotten,
    check_changed,
    check_survivor,
    check_overlap,
    check_wrong_answer,
    check_lost_work,
    check_broken_events,
    check_unknown,
    check_refused,
    check_stuck,
    *follow_up_audit.CHECKS,
    *worktree_audit.CHECKS,
)


def audit_history(
    history: History, checks: Iterable[Callable[[History], Violations]] = CHECKS
) -> list[str]:
    findings = (
        f"{check.__name__.removeprefix('check_')}: {violation}"
        for check in checks
        for violation in check(history)
    )
    return list(dict.fromkeys(findings))
