"""The command registry, and the conversion of a command's errors into exit codes."""

import sys
from contextlib import suppress
from importlib import import_module
from itertools import takewhile

import click

from corral.cli.console import Console, OutputError, json_option
from corral.cli.libraries import import_libraries
from corral.client.platforms import require_linux
from corral.protocol.api.version import RELEASE
lazy from corral.cli import completion, exit_codes, usage_errors
lazy from corral.protocol.api.errors import CorralError

# Help heading -> command name -> "module.function" in corral.cli.commands. A module is imported
# only when one of its commands is used, and builds the options of all of them, so a command with
# many options has its own module. A group lists its subcommands in its own module.
_REGISTRY = {
    "Run work": {
        "run": "run.run_agent",
        "exec": "execute.execute_command",
        "create": "create.create_agent",
        "send": "send.send_prompt",
        "wait": "wait.wait_for_operation",
        "batch": "batch.run_batch",
    },
    "Operations, by key": {
        "inspect": "operations.inspect_operation",
        "ops": "operations.list_operations",
        "cancel": "operations.cancel_operation",
        "resolve": "operations.resolve_operation",
    },
    "Agents": {
        "ls": "agents.list_agents",
        "show": "agents.show_agent",
        "logs": "agents.print_logs",
        "permit": "agents.answer_permission_request",
        "interrupt": "agents.interrupt_agent",
        "stop": "agents.stop_agent",
        "archive": "agents.archive_agent",
        "attach": "agents.attach_to_agent",
        "open": "interactive.open_conversation",
        "top": "top.show_dashboard",
    },
    "Workspaces and records": {
        "report": "report.write_report",
        "merge": "merge.merge_workspaces",
        "workspace": "workspaces.workspace_group",
        "gc": "workspaces.collect_garbage",
        "usage": "usage.show_usage",
        "trace": "traces.trace_group",
        "replay": "traces.replay_trace",
    },
    "Other programs and machines": {
        "mcp": "mcp.serve_mcp",
        "worker": "worker.worker_group",
        "hub": "hub.hub_group",
    },
    "corral itself": {
        "daemon": "daemon.daemon_group",
        "doctor": "doctor.run_diagnostics",
        "completion": "help.print_completion_script",
        "help": "help.show_help",
    },
}
_COMMAND_PATHS = {name: path for section in _REGISTRY.values() for name, path in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_PATHS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_PATHS:
            return None
        command = _load_command(cmd_name)
        if ctx.resilient_parsing:  # set during shell completion
            completion.install_completers(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, _COMMAND_PATHS))
        for heading, names in _REGISTRY.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [
                        (name.ljust(name_width), _load_command(name).get_short_help_str(limit=200))
                        for name in names
                    ]
                )


def _load_command(name: str) -> click.Command:
    import_libraries()
    module_name, function_name = _COMMAND_PATHS[name].split(".")
    command = getattr(import_module(f"corral.cli.commands.{module_name}"), function_name)
    assert isinstance(command, click.Command)
    return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(RELEASE, message="corral %(version)s", help="Show the version and exit.")
@json_option
def root_group() -> None:
    """Launch, drive and stop coding agents: at most once, and stopped means stopped.

    \b
      corral run -p claude --key fix-42 "Fix the failing test"
      corral logs fix-42
      corral cancel fix-42
      corral help run
    """


def run_cli(arguments: list[str]) -> int:
    # Detected here, because click may raise a usage error before it parses --json.
    console = Console(json="--json" in takewhile("--".__ne__, arguments))
    try:
        return _invoke_command(arguments, console)
    except OutputError as error:
        if error.is_reader_closed:
            return exit_codes.BROKEN_PIPE
        with suppress(OutputError):
            console.print_note(f"corral: Cannot write the output: {error}. Started work continues.")
        return exit_codes.FAILED
    except KeyboardInterrupt, click.Abort:
        return exit_codes.CANCELED
    finally:
        console.remove_footer()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError):
                stream.flush()


def _invoke_command(arguments: list[str], console: Console) -> int:
    try:
        require_linux()
        exit_code: int | None = root_group.main(
            arguments, "corral", standalone_mode=False, obj=console
        )
        return exit_codes.SUCCESS if exit_code is None else exit_code
    except click.UsageError as error:
        return console.print_error(usage_errors.convert_usage_error(error, arguments, console.json))
    except CorralError as error:
        return console.print_error(error)
