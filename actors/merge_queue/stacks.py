"""Which changesets share a stack, which of its commits is checked next, and with which commands."""

from itertools import accumulate

from msgspec.structs import replace

from corral.actors.workspace.jobs.interface import StackResult
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages.merges import (
    CheckCommand,
    MergeQueueRecord,
    QueueEntry,
    ScopedChecks,
    Stack,
)
from corral.protocol.storage.records import SUCCESS, Completion

# These two keep the arguments of a job within the kernel's limit.
MAX_STACK_ENTRIES = 256
MAX_STACK_MESSAGE_CHARS = 200_000
MAX_CHECK_SCOPES = 64
MAX_RESTARTS = 10  # of one entry, so that a target that never stops moving ends its merge
# After this many failures in a row the target itself is probably broken. A bisection for each
# changeset would then take n log n checks, so changesets go one at a time until one lands.
MAX_CONSECUTIVE_FAILURES = 2


def select_entries(entries: list[QueueEntry], consecutive_failure_count: int) -> list[QueueEntry]:
    """Return the oldest entry, and those that may share its stack."""
    first, *others = sorted(entries, key=lambda entry: entry.number)
    if consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
        return [first]
    others = [entry for entry in others if _get_stack_key(entry) == _get_stack_key(first)]
    sizes = accumulate(len(get_squash_message(entry)) for entry in others)
    fitting_count = sum(size <= MAX_STACK_MESSAGE_CHARS for size in sizes)
    return [first, *others[:fitting_count]][:MAX_STACK_ENTRIES]


def _get_stack_key(entry: QueueEntry) -> object:
    """With equal keys, each check of an entry applies to all later ones, as bisection requires."""
    request, changeset = entry.request, entry.request.changeset
    checks = request.check_scope or (request.check, request.check_directory)
    limits = request.max_memory, request.max_processes
    return changeset.project, changeset.sandbox, changeset.distrust is None, checks, limits


def get_squash_message(entry: QueueEntry) -> str:
    return entry.request.message if entry.request.squash else ""


def apply_stack_result(stack: Stack, result: StackResult) -> Stack:
    outcomes = zip(result.commits, result.failure_codes, result.failure_messages, strict=True)
    entries = tuple(
        replace(entry, commit=commit)
        if commit
        else replace(entry, completion=_make_stack_completion(code, message))
        for entry, (commit, code, message) in zip(stack.entries, outcomes, strict=True)
    )
    return replace(stack, entries=entries, tip=result.tip)


def _make_stack_completion(code: str, message: str) -> Completion:
    if not code:
        return SUCCESS  # the changeset is empty
    feedback = message if code == ErrorCode.MERGE_CONFLICT else None
    return Completion("failed", ErrorInfo(code, message), feedback=feedback)


def get_candidate(stack: Stack) -> list[QueueEntry]:
    """Return the entries that land if the last one's commit passes.

    Those are all that have a commit or, once a commit has failed, the first half of those up to it.
    """
    stacked = [entry for entry in stack.entries if entry.commit]
    for index, entry in enumerate(stacked):
        if entry.completion:
            return stacked[: (index + 1) // 2]
    return stacked


def mark_candidate_failed(stack: Stack, failure: Completion) -> Stack:
    last = get_candidate(stack)[-1]
    entries = (replace(e, completion=failure) if e is last else e for e in stack.entries)
    return replace(stack, entries=tuple(entries), passed_check_count=0)


def abort_candidate(stack: Stack, abort: Completion) -> Stack:
    numbers = {entry.number for entry in get_candidate(stack)}
    entries = (
        replace(e, abort=e.abort or abort) if e.number in numbers else e for e in stack.entries
    )
    return replace(stack, entries=tuple(entries))


def list_checks(record: MergeQueueRecord) -> list[CheckCommand]:
    """Return the commands that the candidate must pass.

    One that has landed sandboxed stays so, because a sandboxed agent may have written it.
    """
    sandbox = record.stack.entries[0].request.changeset.sandbox
    commands = (replace(c, sandbox=sandbox or c.sandbox) for c in _collect_commands(record))
    return list(dict.fromkeys(commands))


def add_landed_checks(record: MergeQueueRecord) -> tuple[ScopedChecks, ...]:
    """Return `record.landed_checks` with the checks of the candidate."""
    if not (scope := record.stack.entries[0].request.check_scope):
        return record.landed_checks
    others = (landed for landed in record.landed_checks if landed.scope != scope)
    return (*others, ScopedChecks(scope, _collect_commands(record)))[-MAX_CHECK_SCOPES:]


def _collect_commands(record: MergeQueueRecord) -> tuple[CheckCommand, ...]:
    """Return the candidate's own checks, and then those that have landed in its scope."""
    requests = [entry.request for entry in get_candidate(record.stack)]
    commands = [
        CheckCommand(r.check, r.check_directory, r.changeset.sandbox) for r in requests if r.check
    ]
    for landed in record.landed_checks:
        if landed.scope == requests[0].check_scope:
            commands += landed.commands
    return tuple(dict.fromkeys(commands))
