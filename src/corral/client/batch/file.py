"""Loads a batch file into validated tasks. A task's options are those of `Client.run`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any, cast, get_type_hints
from unicodedata import normalize

from msgspec.structs import replace

from corral.client.arguments import (
    InvalidArgumentError,
    convert_to_list,
    make_invalid_error,
    resolve_directory,
)
from corral.client.batch.dependencies import resolve_dependencies, suggest_name
from corral.client.batch.parsed import BatchTask, ParsedBatch
from corral.client.batch.toml_source import DEFAULTS, TOP_LEVEL, BatchSource
from corral.client.builders import REPEATABLE_OPTIONS, build_group, build_run
from corral.client.date_template import insert_date
from corral.client.environment import encode_variables
from corral.client.options import NewWorkspaceOptions, RunOptions, TaskOptions
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import MAX_BATCH_TASKS, Run
from corral.protocol.config.file import KINDS_THAT_REPORT_COST, Config, ConfigFile
from corral.protocol.storage.home import Home

_MAX_ATTEMPT = 9999  # a task's key must still be valid with this suffix
_BATCH_OPTIONS = ("key", "jobs", "parent", "timeout", "deadline", "budget")
_RESERVED_OPTIONS = {
    "key": "a task's key is the batch's key plus its `id`",
    "parent": "the batch is the parent of its tasks. Set `parent` at the top of the file",
    "wait": "a batch waits for its tasks",
    "detach": "a batch waits for its tasks",
    "on_event": "it takes a Python function",
}
_OPTION_TYPES = get_type_hints(TaskOptions) | {"prompt": str, "provider": str}
TASK_OPTIONS = frozenset(_OPTION_TYPES.keys() - _RESERVED_OPTIONS)
_DIRECTORY_OPTIONS = ("cwd", "add_dir")  # a joined host resolves these itself
_PATH_OPTIONS = (
    *_DIRECTORY_OPTIONS,
    "attach",
    "input",
    "mcp_config",
    "memory",
    "schema",
    "wake_context",
)
_FORKED_OPTIONS = ("provider", "model", "cwd", "base", "pr")  # the source overrides their defaults
_START_OPTIONS = ("cwd", "base", "pr", "workspace", "fork")  # `base_from` replaces them
_DEPENDENCY_OPTIONS = ("after", "input_from", "base_from")  # each names tasks
_OUTAGE_DEFAULTS = {"outage_timeout": "6h", "waits_for_login": True}  # nobody is watching


# It yields the task's id, the option's name and the message of each error that it finds.
type BatchCheck = Callable[[ParsedBatch], Iterable[tuple[str, str, str]]]


def _remove_new_workspace_options(options: dict[str, Any]) -> dict[str, Any]:
    """For a task that runs in an existing `workspace`, which they would contradict."""
    removed_names = NewWorkspaceOptions.__optional_keys__
    return {name: value for name, value in options.items() if name not in removed_names}


def load_batch(
    source: BatchSource,
    home: Home,
    overrides: Mapping[str, object],
    check: BatchCheck | None = None,
) -> ParsedBatch:
    """`overrides` are the caller's options, which replace the top level and [defaults].

    Raise one CorralError that lists the file's errors, if there are any.
    """
    parser = _BatchParser(source, ConfigFile(home.config).read(), overrides)
    batch = parser.parse_batch()
    for error in check(batch) if check else ():
        parser.add_task_error(*error)
    source.raise_errors()
    return batch


class _BatchParser:
    """Adds each error to `source` and continues, so that all are reported together."""

    def __init__(
        self, source: BatchSource, config: Config, overrides: Mapping[str, object]
    ) -> None:
        self._source = source
        self._config = config
        self._overrides = overrides
        self._defaults: dict[str, Any] = {}
        self._date = date.today()  # read once, so that midnight cannot split a batch
        self._index_by_id: dict[str, int] = {}

    def parse_batch(self) -> ParsedBatch:
        source, overrides = self._source, self._overrides
        options = self._parse_table(TOP_LEVEL, source.tables, {*_BATCH_OPTIONS, "defaults", "task"})
        defaults, tables = options.pop("defaults", {}), options.pop("task", [])
        self._check_layout(defaults, tables)
        self._defaults = self._parse_table(
            DEFAULTS, defaults, {*TASK_OPTIONS, *_DEPENDENCY_OPTIONS}
        )
        options |= {name: overrides[name] for name in _BATCH_OPTIONS if name in overrides}
        has_default_key = "key" not in options
        key = source.get_default_key() if has_default_key else self._insert_date(options.pop("key"))
        jobs = options.pop("jobs", self._config.max_running)
        batch = ParsedBatch(key, jobs, options, {}, has_default_key)
        try:
            if type(jobs) is not int or jobs < 1:
                raise make_invalid_error("jobs", "write a whole number from 1")
            build_group(key, **batch.limits)
        except InvalidArgumentError as error:
            if error.argument_name in overrides:
                raise
            source.add_error(TOP_LEVEL, error.argument_name, error.message)
        for index, table in enumerate(tables):
            task_options = self._parse_table(
                index, table, {*TASK_OPTIONS, *_DEPENDENCY_OPTIONS, "id"}
            )
            if task_id := self._parse_id(index, task_options.pop("id", None)):
                batch.tasks[task_id] = self._parse_task(batch, index, task_id, task_options)
        resolve_dependencies(batch.tasks, self.add_task_error)
        return batch

    def add_task_error(self, task_id: str, name: str, message: str) -> None:
        """An error in an option from [defaults] is reported there, once."""
        index = self._index_by_id[task_id]
        own_names = {key.replace("-", "_") for key in self._source.tables["task"][index]}
        is_inherited = name in self._defaults.keys() - own_names - self._overrides.keys()
        self._source.add_error(DEFAULTS if is_inherited else index, name, message)

    def _check_layout(self, defaults: object, tables: object) -> None:
        if not isinstance(defaults, dict):
            message = "Write [defaults], with single brackets."
        elif not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
            message = "Begin each task with [[task]], with double brackets."
        elif not tables:
            message = "There are no tasks. Add a [[task]] table with an `id` and a `prompt`."
        elif len(tables) > MAX_BATCH_TASKS:
            message = f"A batch may have {MAX_BATCH_TASKS:,} tasks at most. Split it."
        else:
            return
        self._source.add_error(TOP_LEVEL, "", message)
        self._source.raise_errors()

    def _parse_table(
        self, index: int, table: dict[str, Any], valid_names: Collection[str]
    ) -> dict[str, Any]:
        """Return the valid options, with `-` in their names replaced by `_`."""
        options: dict[str, Any] = {}
        for key, value in table.items():
            name = key.replace("-", "_")
            if name in options:
                self._source.add_error(index, name, f"{key!r} is given twice. Remove one.")
            elif name in valid_names:
                options[name] = value
            else:
                message = _describe_unknown_option(index, key, name, valid_names)
                self._source.add_error(index, name, message)
        return options

    def _parse_id(self, index: int, value: object) -> str | None:
        task_id = _normalize_id(value) if type(value) in (int, str) else ""
        if value is None:
            message = "It has no `id`. Give it a unique name."
        elif not (task_id.strip() and task_id.isprintable()) or "#" in task_id:
            message = "An `id` is one line of text, without `#`."
        elif task_id in self._index_by_id:
            message = f"Task number {self._index_by_id[task_id] + 1} has this id too. Change one."
        else:
            self._index_by_id[task_id] = index
            return task_id
        self._source.add_error(index, "id", message)
        return None

    def _parse_task(
        self, batch: ParsedBatch, index: int, task_id: str, task_options: dict[str, Any]
    ) -> BatchTask:
        after, input_from, base_ids = (
            self._pop_ids(task_id, task_options, name) for name in _DEPENDENCY_OPTIONS
        )
        after = tuple(dict.fromkeys((*after, *input_from, *base_ids)))
        try:
            options = {"title": task_id} | _OUTAGE_DEFAULTS | self._merge_options(task_options)
            if base_ids:
                options = _remove_start_options(options, task_options, base_ids)
            if input_from and options.get("expand_prompt"):
                reason = "the agent would also expand mentions in `input_from`. Drop one of the two"
                raise make_invalid_error("expand_prompt", reason)
            task = BatchTask(task_id, after, options, None, input_from, min(base_ids, default=None))
            run = _build_run(key=batch.get_task_key(task, _MAX_ATTEMPT), **task.options)
            self._check_provider(index, batch.limits | task.options)
            self._check_sandbox(batch.limits | task.options, bool(base_ids))
        except CorralError as error:
            name = _get_invalid_option(error)
            if name in self._overrides.keys() - {*task_options, *_BATCH_OPTIONS}:
                raise  # the value is not from the file
            is_inherited = name in self._defaults and name not in task_options
            hint = " Shorten the id, or give the batch a short `key`." if name == "key" else ""
            self._source.add_error(DEFAULTS if is_inherited else index, name, error.message + hint)
            return BatchTask(task_id, after, {})
        return replace(task, run=run)

    def _pop_ids(self, task_id: str, task_options: dict[str, Any], name: str) -> tuple[str, ...]:
        """A task that [defaults] names does not wait for itself."""
        if name in task_options:
            return _parse_ids(task_options.pop(name))
        return tuple(id_ for id_ in _parse_ids(self._defaults.get(name, [])) if id_ != task_id)

    def _check_provider(self, index: int, options: dict[str, Any]) -> None:
        """The daemon would reject the task only when it starts, perhaps hours from now."""
        if "host" in options:
            return  # it has its own providers and prices
        for fallback in options.get("fallback", ()):
            try:
                self._config.get_provider(fallback.partition(":")[0])
            except CorralError as error:
                raise make_invalid_error("fallback", error.message.removesuffix(".")) from None
        if (name := options.get("provider")) is None:
            return  # it is that of the agent to fork
        provider = self._config.get_provider(name)
        if "budget" not in options or "model" in options:
            return
        if not (provider.reports_cost or provider.kind in KINDS_THAT_REPORT_COST):
            message = f"{name!r} reports no cost. To enforce the budget, name a priced `model`."
            self._source.add_error(index, "provider", message)

    def _check_sandbox(self, options: dict[str, Any], has_base_from: bool) -> None:
        if self._overrides.get("sandbox") and not options["sandbox"]:
            raise make_invalid_error("sandbox", "--sandbox applies to every task. Remove this line")
        may_inherit = self._config.is_sandbox_default or options.keys() & {"fork", "host", "parent"}
        if options.get("allow_host") and not (
            options.get("sandbox") or may_inherit or has_base_from
        ):
            raise make_invalid_error("allow_host", "it needs a sandbox. Add `sandbox = true`")

    def _merge_options(self, task_options: dict[str, Any]) -> dict[str, Any]:
        """Each layer overrides the previous one, except that `env` tables are merged."""
        overrides = {
            name: value for name, value in self._overrides.items() if name not in _BATCH_OPTIONS
        }
        layers = (self._defaults, overrides, task_options)
        is_remote = any("host" in layer for layer in layers)
        options: dict[str, Any] = {}
        for layer in layers:
            if "workspace" in layer:
                options = _remove_new_workspace_options(options)
            if "fork" in layer:
                options = {name: options[name] for name in options if name not in _FORKED_OPTIONS}
            if layer.get("sandbox") is False:
                options.pop("allow_host", None)
            for name, raw_value in layer.items():
                value = _convert_value(name, raw_value, self._source.directory)
                if name in _DIRECTORY_OPTIONS and is_remote:
                    value = raw_value
                options[name] = options.get(name, {}) | value if name == "env" else value
        if self._config.default_provider and "fork" not in options:
            options.setdefault("provider", self._config.default_provider)
        for name in ("prompt",) if "fork" in options else ("prompt", "provider"):
            if name not in options:
                raise make_invalid_error(name, "it is missing. Set it here or under [defaults]")
        for name in _DEPENDENCY_OPTIONS:
            options.pop(name, None)
        if "branch" in options:
            options["branch"] = self._insert_date(options["branch"])
        return options

    def _insert_date(self, value: Any) -> Any:
        return insert_date(value, self._date) if isinstance(value, str) else value


def _remove_start_options(
    options: dict[str, Any], task_options: dict[str, Any], base_ids: tuple[str, ...]
) -> dict[str, Any]:
    """For a task with `base_from`, which implies a new worktree."""
    if len(base_ids) > 1:
        raise make_invalid_error("base_from", "a worktree has one start. Name one task")
    for name in task_options.keys() & _START_OPTIONS:
        raise make_invalid_error(
            name, "`base_from` says where the work starts. Drop one of the two"
        )
    return {name: options[name] for name in options if name not in _START_OPTIONS} | {
        "worktree": True
    }


def _convert_value(name: str, value: object, directory: Path) -> Any:
    """Convert a TOML value to an argument of `Client.run`. Paths are relative to `directory`."""
    if _OPTION_TYPES.get(name) in (bool, bool | None) and not isinstance(value, bool):
        raise make_invalid_error(name, "write true or false, without quotes")
    if name == "prompt" and not isinstance(value, str):
        raise make_invalid_error(name, "write it as text, in quotes")
    if name == "stdin" and value is True:
        reason = "tasks cannot share the command's stdin. Write the text, in quotes"
        raise make_invalid_error(name, reason)
    if name in REPEATABLE_OPTIONS:
        return [_resolve_if_path(name, item, directory) for item in convert_to_list(value)]
    if name == "env" and not isinstance(value, dict):
        if isinstance(value, list) and all(isinstance(pair, str) and "=" in pair for pair in value):
            return dict(pair.split("=", 1) for pair in value)
        raise make_invalid_error(name, 'write { NAME = "value" } or ["NAME=value"]')
    return _resolve_if_path(name, value, directory)


def _resolve_if_path(name: str, value: object, directory: Path) -> object:
    if not (name in _PATH_OPTIONS and isinstance(value, str)):
        return value
    if "\0" in value:
        raise make_invalid_error(name, "a path cannot contain a NUL")
    try:
        return str(directory / Path(value).expanduser())
    except RuntimeError:
        raise make_invalid_error(name, f"the user in {value!r} has no home directory") from None


def _build_run(prompt: str, provider: str = "inherited", **options: Any) -> Run:
    """Raise what `Client.run` would raise for these arguments before it contacts the daemon."""
    if "cwd" in options and not options.get("host"):
        resolve_directory(options["cwd"])
    encode_variables(options.get("env", {}))
    return build_run(prompt, provider, cast(RunOptions, options), default_host=None)


def _get_invalid_option(error: CorralError) -> str:
    if isinstance(error, InvalidArgumentError):
        return error.argument_name
    return "provider" if error.code == ErrorCode.PROVIDER_NOT_FOUND else ""


def _normalize_id(value: object) -> str:
    """An accented letter has a composed and a decomposed encoding."""
    return normalize("NFC", str(value))


def _parse_ids(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_normalize_id, value if isinstance(value, list) else [value])))


def _describe_unknown_option(index: int, key: str, name: str, valid_names: Collection[str]) -> str:
    if index == TOP_LEVEL and name in TASK_OPTIONS:
        return f"{key!r} is an option of tasks. Move it under [defaults]."
    if name == "jobs":
        return "`jobs` applies to the whole batch. Move it to the top of the file."
    if index != TOP_LEVEL and name in _RESERVED_OPTIONS:
        return f"{key!r} cannot be set: {_RESERVED_OPTIONS[name]}."
    suggestion = suggest_name(name.lower(), valid_names) or " See `corral batch --help`."
    return f"There is no option {key!r}.{suggestion}"
