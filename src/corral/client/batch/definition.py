"""A batch as Python objects, which are validated as the tables of a file are."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack

from corral.client.arguments import Duration, get_or_create_key, make_invalid_error
from corral.client.batch.toml_source import BatchSource
from corral.client.options import TaskDefaults, TaskFields


class Task:
    """A `[[task]]` of a batch file. Relative paths start at the current directory."""

    def __init__(self, id: str, prompt: str | None = None, **options: Unpack[TaskFields]) -> None:
        self.id = id
        self.prompt = prompt
        self.options = options

    def __repr__(self) -> str:
        return f"Task({self.id!r})"


class Batch:
    """The content of a batch file, for `Client.batch`. Without a `key`, it generates one."""

    def __init__(
        self,
        tasks: Iterable[Task],
        *,
        key: str | None = None,
        defaults: TaskDefaults | None = None,
        jobs: int | None = None,
        parent: str | None = None,
        timeout: Duration | None = None,
        deadline: datetime | str | None = None,
        budget: float | None = None,
    ) -> None:
        self.tasks = list(tasks)
        self.key = get_or_create_key(key)
        self.defaults = defaults or {}
        self.jobs = jobs
        self.parent = parent
        self.timeout = timeout
        self.deadline = deadline
        self.budget = budget

    def __repr__(self) -> str:
        return f"Batch({self.tasks!r}, key={self.key!r})"


class ObjectSource(BatchSource):
    def __init__(self, batch: Batch) -> None:
        if not (batch.tasks and all(isinstance(task, Task) for task in batch.tasks)):
            raise make_invalid_error("tasks", "expected one or more `corral.Task` objects")
        if not isinstance(batch.defaults, Mapping):
            raise make_invalid_error("defaults", "expected a dict of options")
        self._name, self._errors, self.directory = "Batch", set(), Path()
        tasks = [{"id": task.id, "prompt": task.prompt, **task.options} for task in batch.tasks]
        self.tables = _convert_table({**vars(batch), "tasks": None}) | {
            "defaults": _convert_table(batch.defaults),
            "task": list(map(_convert_table, tasks)),
        }

    def _locate_options(self) -> dict[tuple[int, str], int]:
        return {}


def _convert_table(options: Mapping[str, object]) -> dict[str, Any]:
    """TOML has no None, tuple or path. A path as a `prompt` stays an error."""
    return {
        name: value if name == "prompt" else _convert_value(value)
        for name, value in options.items()
        if value is not None
    }


def _convert_value(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_convert_value, value))
    if isinstance(value, Mapping):
        return dict(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
