"""Commands that inspect or control agents."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import click
import msgspec

from corral import render
from corral.cli import exit_codes, options
from corral.cli.console import Console, OutputError
from corral.cli.options import simple_command
from corral.client.blocking import Client
from corral.protocol.api.errors import CorralError
from corral.protocol.api.results import Agent, Event, Operation

_control_options: options.Decorator[Any] = options.combine_decorators(
    click.argument("agent"), options.key, options.host, options.force, options.no_wait
)


@simple_command
@_control_options
def interrupt_agent(console: Console, **arguments: Any) -> int:
    """Interrupt an agent's turn. Its process stays if the turn ends in time.

    \b
      corral interrupt reviewer
    """
    return _send_control_request(console, Client.interrupt, "Interrupted", **arguments)


@simple_command
@_control_options
def stop_agent(console: Console, **arguments: Any) -> int:
    """Terminate all processes of an agent. A later send resumes it.

    \b
      corral stop reviewer
      corral stop reviewer --force
    """
    return _send_control_request(console, Client.stop, "Stopped", **arguments)


@simple_command
@_control_options
def archive_agent(console: Console, **arguments: Any) -> int:
    """Stop an agent and hide it from ls.

    \b
      corral archive reviewer
    """
    return _send_control_request(console, Client.archive, "Archived", **arguments)


def _send_control_request(
    console: Console, method: Callable[..., Operation], verb: str, **arguments: Any
) -> int:
    operation = method(Client(), **arguments)
    exit_code = exit_codes.get_control_exit_code(operation)
    if console.json:
        console.print_json(operation)
    else:
        if operation.repeated:
            console.print_note("This is a repeat: nothing was done.")
        success_message = f"{verb} agent {arguments['agent']!r}."
        console.print(
            success_message if exit_code == exit_codes.SUCCESS else render.format_outcome(operation)
        )
        if operation.left_running:
            console.print(f"Processes left running: {' '.join(map(str, operation.left_running))}")
    return exit_code if arguments["wait"] else exit_codes.SUCCESS


@simple_command
@click.option("-a", "--all", is_flag=True, help="Include archived agents.")
@options.batch_filter
@options.result_filter
@options.host
def list_agents(console: Console, **arguments: Any) -> None:
    """List the agents that are not archived, with their results.

    \b
      corral ls
      corral ls --batch nightly --result failed
      corral ls --all --json | jq -r '.[].id'
    """
    header = ("ID", "STATUS", "RESULT", "PROVIDER", "AGE", "TITLE", "KEY", "DIRECTORY")
    agents = Client().ls(**arguments)
    if any(agent.retry_at for agent in agents):
        return console.print_list(agents, (*header, "RETRY"), _format_row_with_retry)
    console.print_list(agents, header, _format_row)


def _format_row_with_retry(agent: Agent) -> tuple[str, ...]:
    return *_format_row(agent), render.format_retry(agent.retry_at).removeprefix("retry ")


def _format_row(agent: Agent) -> tuple[str, ...]:
    age, title = render.format_age(agent.created_at), agent.title or ""
    result, key = agent.result or "", agent.key or ""
    return agent.id, agent.status, result, agent.provider, age, title, key, agent.cwd


@simple_command
@click.argument("agent")
@options.host
def show_agent(console: Console, agent: str, host: str | None) -> None:
    """Show an agent's status and details.

    In every command, AGENT is an id, a prefix of one, a title, or the key of its work.

    \b
      corral show reviewer
    """
    details = Client().show(agent, host=host)
    if console.json:
        return console.print_json(details)
    age = {"created_at": None, "age": render.format_age(details.created_at)}
    questions = [{"id": question.id, "title": question.title} for question in details.questions]
    fields = msgspec.to_builtins(details) | age | {"questions": questions}
    fields["retry_at"] = render.format_retry(details.retry_at)
    console.print_table(render.format_fields(fields))
    for question in details.questions:
        if lines := render.format_permission_details(msgspec.to_builtins(question.details)):
            console.print("\n".join([f"Request {question.id}:", *lines]))


@simple_command
@click.argument("agent")
@click.option("-f", "--follow", is_flag=True, help="Print new events until the agent stops.")
@click.option("--after", metavar="SEQ", type=int, default=0, help="Skip events up to this seq.")
@options.host
def print_logs(console: Console, **arguments: Any) -> None:
    """Print an agent's events. With --json, one on each line.

    \b
      corral logs fix-42 -f
      corral logs reviewer --json --after 120
    """
    print_events(console, Client().event_batches(**arguments))


def print_events(console: Console, batches: Iterable[list[Event]]) -> None:
    transcript = render.Transcript()
    for events in batches:
        if console.json:
            console.print_json(*events)
        else:
            console.print("".join(map(transcript.format_event, events)), end="")
    console.print(transcript.flush(), end="")


@simple_command
@click.argument("agent")
@click.argument("answer", type=click.Choice(["allow", "deny"]))
@click.option("--request", metavar="ID", help="Answer only the request with this id.")
@options.host
def answer_permission_request(console: Console, **arguments: Any) -> None:
    """Answer an agent's permission request.

    \b
      corral permit reviewer allow
    """
    text = "Allowed." if arguments["answer"] == "allow" else "Denied."
    console.print_result(Client().permit(**arguments), text)


@simple_command
@click.argument("agent")
@click.option("--drive", is_flag=True, help="Pass each line of stdin to the agent.")
@options.host
def attach_to_agent(console: Console, agent: str, drive: bool, host: str | None) -> None:
    """Watch an agent until it stops. Ctrl-C leaves it running.

    With --drive, a line steers the running turn or, if steering is not possible, becomes the next
    prompt. A command gets it on stdin. Either way the operation records a human intervention.

    \b
      corral attach reviewer --drive
    """
    client = Client(host=host)
    agent = client.show(agent).id
    if drive:
        client.drive(agent)
        threading.Thread(target=_forward_stdin, args=(console, client, agent), daemon=True).start()
    print_events(console, client.event_batches(agent, follow=True))


def _forward_stdin(console: Console, client: Client, agent: str) -> None:
    with suppress(OutputError):
        # Unbuffered, so that this thread holds no lock when the command exits.
        for line in open(sys.stdin.fileno(), "rb", buffering=0, closefd=False):  # noqa: SIM115
            try:
                client.drive(agent, line.decode(errors="replace"))
            except CorralError as error:
                console.print_note(f"corral: {error}")
        with suppress(CorralError):
            client.drive(agent, end_input=True)
