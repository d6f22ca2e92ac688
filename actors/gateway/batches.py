"""Validates a batch's plan, and keeps the environments of its tasks until the batch has ended."""

import contextlib
import graphlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from corral.actors.gateway.environments import write_synced_file
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.requests import CallerEnvironment, PlannedTask, SubmitBatch
from corral.protocol.api.validation import make_request_error, validate_options
from corral.protocol.storage.batches import get_task_key


class BatchEnvironments(Struct, frozen=True):
    """The content of a submission's environment file."""

    caller: CallerEnvironment
    task_environments: tuple[CallerEnvironment, ...]

    def build_environment(self, index: int | None) -> CallerEnvironment:
        """Return what a client would send for a `run` with the `env` table at `index`."""
        if index is None:
            return self.caller
        caller, added = self.caller, self.task_environments[index]
        entries = filter(None, (*caller.environ.split(b"\0"), *added.environ.split(b"\0")))
        entries_by_name = {entry.partition(b"=")[0]: entry for entry in entries}
        names = tuple(dict.fromkeys((*caller.added, *added.added)))
        return replace(caller, environ=b"\0".join(entries_by_name.values()), added=names)


def accept_submission(
    request: SubmitBatch, environments: BatchEnvironments, path: Path
) -> ErrorInfo | None:
    """Validate `request`, and sync `environments` to `path`. It blocks, so call it in a worker."""
    try:
        _validate_plan(request, len(environments.task_environments))
        write_synced_file(path, msgspec.json.encode(environments))
    except CorralError as error:
        return error.problem
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(path)
        message = f"Cannot write {path}: {error.strerror}. Correct that, then submit it again."
        return ErrorInfo(ErrorCode.STORAGE_FAILED, message)
    return None


def read_environments(path: Path) -> BatchEnvironments:
    try:
        return msgspec.json.decode(path.read_bytes(), type=BatchEnvironments)
    except (OSError, msgspec.DecodeError) as error:
        message = f"Cannot read the batch's environment from {path}: {error}. Run the batch again."
        raise CorralError(ErrorCode.START_FAILED, message) from None


def _validate_plan(request: SubmitBatch, environment_count: int) -> None:
    graph: dict[str, tuple[str, ...]] = {}
    task_ids = {task.id for task in request.tasks}
    for task in request.tasks:
        try:
            if task.id in graph:
                raise make_request_error("Another task has this `id`. Rename one.")
            _validate_task(task, request.key, task_ids, environment_count)
        except CorralError as error:
            raise CorralError(error.code, f"Task {task.id!r}: {error.message}") from None
        graph[task.id] = task.after
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = ", ".join(map(repr, error.args[1][1:11]))
        raise make_request_error(f"The `after` of these tasks is a cycle: {cycle}.") from None


def _validate_task(
    task: PlannedTask, batch_key: str, task_ids: set[str], environment_count: int
) -> None:
    if "#" in task.id:
        raise make_request_error("Its `id` has a `#`, which numbers attempts. Rename it.")
    if task.run.key != (expected_key := get_task_key(batch_key, task.id, 1)):
        raise make_request_error(f"`run.key` is {task.run.key!r}. Send {expected_key!r}.")
    if unknown_ids := set(task.after) - task_ids:
        raise make_request_error(f"`after` has {min(unknown_ids)!r}, which is no task's `id`.")
    source_ids = set(filter(None, (*task.input_from, task.base_from, task.fork_from)))
    if missing_ids := source_ids.difference(task.after):
        raise make_request_error(f"It uses the result of {min(missing_ids)!r}. Add it to `after`.")
    if (index := task.environment_index) is not None and not 0 <= index < environment_count:
        message = (
            f"`environment_index` is {index}, but `task_environments` has {environment_count}."
        )
        raise make_request_error(message)
    validate_options(task.run)
