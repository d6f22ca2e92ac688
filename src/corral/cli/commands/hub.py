"""Commands that set up a hub and its hosts."""

import sys
from typing import Any, get_args

import click

from corral.cli import exit_codes, options
from corral.cli.console import Console, json_option
from corral.cli.options import simple_command
from corral.client.blocking import Client
from corral.protocol.api.requests import Permissions
from corral.protocol.api.results import Member
from corral.render import format_one_line


@simple_command
@click.argument("endpoint")
def open_hub(console: Console, endpoint: str) -> None:
    """Become a hub, now and after every restart. Port 0 picks a free one.

    \b
      corral hub listen tcp://0.0.0.0:7447
    """
    endpoint = Client().hub_listen(endpoint)
    text = f"Listening on {endpoint}. Next: corral hub invite NAME"
    console.print_result({"endpoint": endpoint}, text)


@simple_command
def close_hub(console: Console) -> None:
    """Stop listening. Members stay registered, and their work continues.

    \b
      corral hub close
    """
    endpoint = Client().hub_close()
    text = f"Closed the hub. Reopen it with: corral hub listen {endpoint}"
    console.print_result({"endpoint": endpoint}, text if endpoint else "No hub is listening.")


@simple_command
@click.argument("name")
@click.option("--client", is_flag=True, help="Invite a program, for Client(hub=TOKEN).")
@click.option("--read-only", is_flag=True, help="Invite a program with read-only access.")
@click.option("--expires", metavar="DURATION", help="The token's lifetime.  [default: 1h]")
@click.option("--endpoint", help="The address to connect to, if not the one listened on.")
def invite_member(console: Console, **arguments: Any) -> None:
    """Print a token that lets one host, or one program, join. Keep it secret.

    \b
      corral hub invite builder
    """
    token = Client().hub_invite(**options.drop_unset_options(arguments))
    if not (console.json or arguments["client"] or arguments["read_only"]):
        console.print_note("On the host, run: corral hub join TOKEN --root DIR")
    console.print_result({"token": token}, token)


@simple_command
def list_members(console: Console) -> None:
    """List the hub's hosts and clients.

    \b
      corral hub ls
    """
    console.print_list(Client().hub_ls(), ("NAME", "ROLE", "STATUS", "CONNECTED"), _format_row)


def _format_row(member: Member) -> tuple[str, ...]:
    return member.name, member.role, member.status, "yes" if member.connected else "no"


@simple_command
@click.argument("name")
def revoke_member(console: Console, name: str) -> None:
    """End a membership, and cancel the work that was done under it.

    \b
      corral hub revoke builder
    """
    _print_member(console, Client().hub_revoke(name), f"Revoked {name}.")


def _parse_names(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


@simple_command
@click.argument("token")
@click.option("--root", metavar="DIR", required=True, help="Limit the hub to this directory.")
@click.option("--providers", metavar="P,...", callback=_parse_names, help="Allowed providers.")
@click.option(
    "--max-permissions",
    type=click.Choice(get_args(Permissions)),
    help="The highest permission level for the hub's agents.  [default: edits]",
)
@click.option("--allow-exec", is_flag=True, help="Allow any command: exec, --verify, --env, merge.")
@click.option("--sandbox", is_flag=True, help="Run all of the hub's work in this host's sandbox.")
def join_hub(console: Console, token: str, **arguments: Any) -> None:
    """Let a hub run agents here, in this command's environment.

    A TOKEN of - is read from stdin. Joining again with the same token changes what is allowed.

    \b
      corral hub join corral1.eyJ... --root ~/src
    """
    if token == "-":
        token = sys.stdin.buffer.read(1 << 16).decode(errors="replace") if sys.stdin else ""
    member = Client().hub_join(token, **options.drop_unset_options(arguments))
    suffix = "" if member.connected else " The hub is not reachable yet; this host keeps retrying."
    _print_member(console, member, f"Joined as {format_one_line(member.name)}.{suffix}")


@simple_command
def leave_hub(console: Console) -> int:
    """Cancel the hub's work here, and forget the hub.

    \b
      corral hub leave
    """
    member = Client().hub_leave()
    if member is None:
        console.print_result(None, "This home has not joined a hub.")
        return exit_codes.SUCCESS
    _print_member(console, member, "Leaving the hub." if member.unconfirmed else "Left the hub.")
    return exit_codes.UNCONFIRMED if member.unconfirmed else exit_codes.SUCCESS


@click.group(
    commands={
        "listen": open_hub,
        "close": close_hub,
        "invite": invite_member,
        "ls": list_members,
        "revoke": revoke_member,
        "join": join_hub,
        "leave": leave_hub,
    }
)
@json_option
def hub_group() -> None:
    """Drive agents on other machines.

    \b
      corral hub listen tcp://0.0.0.0:7447
      corral hub invite builder
      corral hub join TOKEN --root ~/src    # on the host
      corral run --host builder --cwd app -p claude "Fix the failing test"
    """


def _print_member(console: Console, member: Member, message: str) -> None:
    console.print_result(member, message)
    if member.unconfirmed and not console.json:
        keys = ", ".join(map(format_one_line, member.unconfirmed))
        console.print(f"This work is canceled, but not confirmed stopped: {keys}")
