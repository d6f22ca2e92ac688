"""Options that several commands share. Each is named after the Client's keyword argument."""

from collections.abc import Callable
from typing import Any, get_args

import click

from corral.cli.console import json_option
from corral.cli.dated_keys import resolve_dated_key
from corral.cli.signals import raise_on_signal
from corral.client.arguments import convert_host_patterns, convert_limits, resolve_directory
from corral.protocol.api.requests import Mode, Permissions, Unanswered
from corral.protocol.api.results import ResultOrOutcome
from corral.protocol.storage.home import Home
lazy from corral.protocol.config.file import ConfigFile

type Decorator[F] = Callable[[F], F]


def combine_decorators[F: Callable[..., Any]](*decorators: Decorator[Any]) -> Decorator[F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that are unset, so that only the request defines their defaults."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def _parse_variables(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    if any("=" not in pair for pair in pairs):
        raise click.BadParameter("write NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs) or None


def _resolve_cwd(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    if path is None or context.params.get("host") or context.params.get("key"):
        return path  # the Client decides whether it must exist on this machine
    return resolve_directory(path)


def _resolve_provider(
    context: click.Context, option: click.Parameter, provider: str | None
) -> str | None:
    """The Client does this too, but only after the command has started the daemon."""
    if provider is None and not (context.params.get("fork") or context.resilient_parsing):
        return ConfigFile(Home(None).config).read().get_default_provider()
    return provider


def _validate_host_patterns(
    context: click.Context, option: click.Parameter, patterns: tuple[str, ...]
) -> tuple[str, ...]:
    convert_host_patterns(patterns)  # before a daemon is started
    return patterns


def _make_file_option(name: str, help: str, multiple: bool = False) -> Decorator[Any]:
    """A missing file is an error before the daemon is started."""
    file_type = click.Path(exists=True, dir_okay=False)
    return click.option(name, metavar="FILE", type=file_type, multiple=multiple, help=help)


def _make_limit_option(name: str, help: str, metavar: str = "DURATION") -> Decorator[Any]:
    def validate_limit(
        context: click.Context, option: click.Parameter, value: str | None
    ) -> str | None:
        convert_limits({str(option.name): value})  # before a daemon is started
        return value

    return click.option(name, metavar=metavar, callback=validate_limit, help=help)


def command(function: Callable[..., int | None]) -> click.Command:
    """Make a command that takes --json, receives the Console, and returns its exit code."""
    return click.command(json_option(click.pass_obj(function)))


def simple_command(function: Callable[..., int | None]) -> click.Command:
    """Make a command that has nothing to cancel: a signal ends it."""
    return command(raise_on_signal()(function))


# These two are eager, because they decide how --cwd is validated.
key = click.option(
    "--key",
    metavar="KEY",
    is_eager=True,
    help="Repeating a key joins its work or gives its result.",
)
key_argument = click.argument("key", callback=resolve_dated_key)
batch_filter = click.option(
    "--batch", metavar="KEY", callback=resolve_dated_key, help="Only those of this batch."
)
result_filter = click.option(
    "--result", type=click.Choice(get_args(ResultOrOutcome)), help="Only those with this result."
)
host = click.option("--host", metavar="NAME", is_eager=True, help="Run on this joined host.")
force = click.option("--force", is_flag=True, help="Send SIGKILL immediately.")
no_wait = click.option(
    "--detach",
    "--no-wait",
    "wait",
    flag_value=False,
    default=True,
    help="Return once the request is durable.",
)
new_workspace: Decorator[Any] = combine_decorators(
    click.option(
        "--cwd",
        metavar="DIR",
        callback=_resolve_cwd,
        help="The working directory.  [default: here, or a host's root]",
    ),
    click.option("--worktree", is_flag=True, help="Work in a new git worktree of that repository."),
    click.option(
        "--branch", metavar="NAME", help="The worktree's branch, created unless it exists."
    ),
    click.option("--base", metavar="REF", help="Where a new branch starts.  [default: HEAD]"),
    click.option(
        "--pr", metavar="N", type=int, help="Start the branch at this pull request's head."
    ),
    click.option("--trust", is_flag=True, help="Run a pull request's setup and settings."),
)
archive = click.option(
    "--archive", is_flag=True, help="After a success, archive the agent and its worktree."
)
sandbox: Decorator[Any] = combine_decorators(
    click.option(
        "--sandbox/--no-sandbox",
        default=None,
        help="Confine the work's files and network.  [default: config.toml's]",
    ),
    click.option(
        "--allow-host",
        metavar="HOST[:PORT]",
        multiple=True,
        callback=_validate_host_patterns,
        help="Let sandboxed work reach this host.",
    ),
)
new_process: Decorator[Any] = combine_decorators(
    new_workspace,
    click.option(
        "--workspace", metavar="ID", help="Work in this workspace, restoring it if needed."
    ),
    click.option("--title", help="A name by which to address the agent."),
    sandbox,
)
new_agent: Decorator[Any] = combine_decorators(
    click.option(
        "-p",
        "--provider",
        callback=_resolve_provider,
        help="claude, codex, gemini, opencode, demo, ...  [default: config.toml's]",
    ),
    click.option("--model", help="The model, by the agent's name for it."),
    click.option("--mode", type=click.Choice(get_args(Mode)), help="llm offers no tools."),
    click.option(
        "--resume-session", metavar="ID", help="Resume a session that the agent has stored."
    ),
    click.option("--delegate", is_flag=True, help="Give the agent tools to start child agents."),
    click.option(
        "--fork",
        metavar="AGENT",
        is_eager=True,
        help="Start from a copy of that agent's conversation.",
    ),
    click.option("--system-prompt", metavar="TEXT", help="Add this to the agent's system prompt."),
    click.option("--effort", metavar="LEVEL", help="The reasoning effort, such as low or high."),
    click.option("--add-dir", metavar="DIR", multiple=True, help="Another directory to work in."),
    _make_file_option("--mcp-config", "Give the agent this file's MCP servers."),
    click.option("--agent-arg", metavar="ARG", multiple=True, help="Add to the agent's command."),
    new_process,
)
permissions: Decorator[Any] = combine_decorators(
    click.option(
        "--permissions",
        type=click.Choice(get_args(Permissions)),
        help="How to answer the agent's requests.  "
        "[default: ask; allow in a sandbox; for send, the agent's own]",
    ),
    click.option("--allow", metavar="PATTERN", multiple=True, help="Allow commands that match."),
    click.option(
        "--unanswered",
        type=click.Choice(get_args(Unanswered)),
        help="deny refuses at once what would wait for a person.  [default: fail]",
    ),
)
checks: Decorator[Any] = combine_decorators(
    click.option(
        "--verify", metavar="CMD", help="Succeed only if this shell command then exits with 0."
    ),
    _make_file_option("--schema", "The answer must fit this JSON Schema."),
    click.option("--require-changes", is_flag=True, help="The repository must change."),
)
commit: Decorator[Any] = combine_decorators(
    click.option("--commit", is_flag=True, help="After a success, commit the worktree's changes."),
    click.option(
        "--merge-into", metavar="BRANCH", help="After a success, merge them through the queue."
    ),
)
fallback = click.option(
    "--fallback",
    metavar="PROVIDER[:MODEL]",
    multiple=True,
    help="In an outage, hand the task to this provider.",
)
stdin = click.option(
    "--stdin/--no-stdin",
    default=None,
    help="Wait for stdin however long it takes; never read it.  [default: read a pipe or a file]",
)
turn: Decorator[Any] = combine_decorators(
    stdin,
    click.option("--input", metavar="FILE", help="Append this JSON to the prompt."),
    click.option("--memory", metavar="FILE", help="Append this text, before any input."),
    click.option("--wake-context", metavar="FILE", help="JSON for $RELAYFLOW_WAKE_CONTEXT."),
    click.option(
        "--expand-prompt", is_flag=True, help="Let the agent interpret /commands and @mentions."
    ),
    _make_file_option("--attach", "Attach a text file, an image or a PDF.", multiple=True),
    checks,
    commit,
    click.option(
        "--attempts",
        metavar="N",
        type=int,
        help="Send a failed check back to the agent, for up to N turns in all.  [default: 1]",
    ),
    _make_limit_option(
        "--outage-timeout", "Limit the total wait for a rate limit or an overload.  [default: 15m]"
    ),
    permissions,
)
unleased_operation: Decorator[Any] = combine_decorators(
    key,
    host,
    click.option(
        "--env",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_parse_variables,
        help="Add to the environment that the work inherits.",
    ),
    click.option("--parent", metavar="KEY", help="Make this a child of that operation."),
    no_wait,
    _make_limit_option("--timeout", "End the work after this long: 500ms, 90s, 1h30m, or seconds."),
    _make_limit_option(
        "--deadline", "End the work at this time; local unless it has an offset.", "ISO8601"
    ),
)
operation: Decorator[Any] = combine_decorators(
    unleased_operation,
    _make_limit_option("--lease", "Cancel the work this long after this command has exited."),
)
budget = _make_limit_option(
    "--budget", "End the work, children included, once it has cost more.", "USD"
)
resource_limits: Decorator[Any] = combine_decorators(
    _make_limit_option(
        "--max-memory", "End the work if its processes use more memory: 512M, 4G.", "SIZE"
    ),
    click.option(
        "--max-processes",
        metavar="N",
        type=click.IntRange(min=1),
        help="End the work if it has more processes.",
    ),
)
work: Decorator[Any] = combine_decorators(
    operation,
    _make_limit_option(
        "--idle-timeout", "End the work once the agent has been idle for this long."
    ),
    budget,
    resource_limits,
    _make_limit_option("--start-timeout", "Limit the launch.  [default: 60s]"),
    _make_limit_option(
        "--stall-timeout", "Limit a turn's silence.  [default: 30m; none for a plain command]"
    ),
    _make_limit_option("--permission-timeout", "Limit the wait for a permission.  [default: 5m]"),
)
