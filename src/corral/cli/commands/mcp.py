"""The command that runs the MCP server."""

import gc
import os
import signal
from typing import get_args

import click

from corral.cli.console import Console
from corral.cli.options import command
from corral.cli.signals import CANCELLING_SIGNALS
from corral.client.arguments import make_invalid_error, resolve_directory
from corral.protocol.api.requests import Permissions
from corral.protocol.config.durations import parse_duration


@command
@click.option("-p", "--provider", help="For tasks that set none.  [default: the caller's provider]")
@click.option(
    "--permissions",
    type=click.Choice(get_args(Permissions)),
    default="ask",
    show_default=True,
    help="How to answer the children's requests.",
)
@click.option("--cwd", metavar="DIR", help="Children work in or below it.  [default: here]")
@click.option("--key", metavar="KEY", help="The children's parent key, to cancel them together.")
@click.option(
    "--max-wait",
    metavar="DURATION",
    default="50s",
    show_default=True,
    help="The maximum wait of one tool call.",
)
@click.option("--home", hidden=True)  # `--delegate` passes --home and --agent
@click.option("--agent", hidden=True)
@click.option("--sandboxed-root", hidden=True)  # the directory of a sandboxed --agent
def serve_mcp(
    console: Console,
    provider: str | None,
    permissions: Permissions,
    cwd: str | None,
    key: str | None,
    max_wait: str,
    home: str | None,
    agent: str | None,
    sandboxed_root: str | None,
) -> None:
    """Serve tools for running agents to an MCP client, over stdio.

    An agent that corral runs gets them with `corral run --delegate`. For one that you run:

    \b
      claude mcp add corral -- corral mcp -p codex --permissions edits
    """
    for signal_number in CANCELLING_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)  # all state is in the journal
    signal.pthread_sigmask(signal.SIG_UNBLOCK, CANCELLING_SIGNALS)
    try:
        max_wait_s = parse_duration(max_wait)
    except ValueError as error:
        raise make_invalid_error("max-wait", error) from None
    gc.disable()  # importing the SDK dominates start-up, and creates no garbage
    import asyncio

    from corral.client.daemon import Daemon
    from corral.mcp import ancestors
    from corral.mcp.client import DelegationClient
    from corral.mcp.delegation import Delegation, ServerOptions
    from corral.mcp.descendants import Descendants
    from corral.mcp.server import serve_stdio
    from corral.protocol.ancestry import find_agent_id
    from corral.protocol.config.file import ConfigFile
    from corral.protocol.storage.digests import compute_digest
    from corral.protocol.storage.home import Home

    gc.freeze()
    gc.enable()
    ancestors.adopt_environment(agent)
    if home:
        os.environ["CORRAL_HOME"] = home
    # Resolving `sandboxed_root` would follow a symlink that the agent's parent has put there.
    root = sandboxed_root or resolve_directory(cwd)
    config = ConfigFile(Home().config)
    caller = find_agent_id(os.getpid(), Home().keepers) or Daemon(Home()).calling_agent
    if provider:
        config.read().get_provider(provider)
    if key and caller:
        raise make_invalid_error(
            "key", "an agent's children stay under its own operation. Drop --key"
        )
    group = key or f"mcp-{compute_digest((ancestors.get_parent_process_identity(), root))[:16]}"
    if os.isatty(0):
        console.print_note(
            "Waiting for an MCP client on stdin. See `corral mcp --help`. Ctrl-C exits."
        )
    client = DelegationClient()
    env = ancestors.adopt_prefixed_environment() if sandboxed_root else {}
    terms = ServerOptions(root, provider, permissions, max_wait_s, env)
    asyncio.run(serve_stdio(Delegation(client, Descendants(client, caller, group), config, terms)))
