"""Makes a prompt to the agent of a batch task that did not succeed a correction of that task.

A correction is no child of the batch, so the batch's limits and its cancel do not fence it.
"""

from msgspec.structs import replace

from corral.protocol.api.requests import SendPrompt
from corral.protocol.messages.journal import FailedTask
from corral.protocol.storage.records import Correction, Phase

_TASK_OPTIONS = ("verify", "schema", "require_changes", "commit", "merge_into")
_ENV_NOTE = "The task's `env` is not stored. If its checks need that, send again with --env."


def apply_task_checks(phase: Phase, task: FailedTask) -> Phase:
    """Add the options of `task` to the request. The fingerprint stays that of what was sent."""
    request = phase.request
    assert isinstance(request, SendPrompt)
    phase = replace(phase, prompt_excerpt=task.prompt_excerpt)
    options = {name: value for name in _TASK_OPTIONS if (value := getattr(task, name))}
    for name, value in options.items():
        if getattr(request, name) not in (None, False, value):
            note = (
                f"Its --{name.replace('_', '-')} differs from that of the task {task.id!r}, "
                "which therefore does not count as succeeded. Drop it to run the task's checks."
            )
            correction = Correction(task.attempt_key, has_task_checks=False)
            return replace(phase, correction=correction, notes=(note,))
    if request.busy == "steer":  # a steer has no checks
        options["busy"] = "queue"
    # Only a further attempt gets the conflicts in its working tree.
    attempts = max(task.attempts, 2) if task.has_merge_conflict else task.attempts
    if attempts > 1 and not request.attempts:
        options["attempts"] = attempts
    if task.merge_into:
        options["check_scope"] = task.parent
    request = replace(request, **options)
    lacks_env = task.verify and task.env_digest not in (None, phase.env_digest)
    return replace(
        phase,
        request=request,
        correction=Correction(task.attempt_key, has_task_checks=True, baseline=task.baseline),
        has_schema=request.schema is not None,
        check=request.verify if task.prompt_excerpt else None,  # only kept in a local worktree
        notes=(_ENV_NOTE,) if lacks_env else (),
    )
