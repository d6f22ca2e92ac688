"""The methods of both clients."""

import os
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Literal, Unpack

from msgspec.structs import replace

from corral.client.arguments import (
    AgentName,
    Duration,
    PathLike,
    build_request,
    convert_time,
    make_invalid_error,
)
from corral.client.connection import DaemonConnection
from corral.client.daemon import Daemon, DaemonStatus
from corral.client.hub_methods import HubMethods
from corral.client.transport import ClientTransport
from corral.client.workspace_methods import WorkspaceMethods
from corral.protocol.api import replies, requests
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import (
    Agent,
    BatchPage,
    Event,
    Operation,
    ResultOrOutcome,
    Spending,
)
lazy from corral.client import builders, merging, reporting, turns
lazy from corral.client.batch.definition import Batch
lazy from corral.client.batch.method import run_batch
lazy from corral.client.batch.reading import read_batch
lazy from corral.client.event_follower import decode_events
lazy from corral.client.options import (
    BatchOptions,
    ControlOptions,
    CreateOptions,
    ExecOptions,
    MergeOptions,
    NewAgentOptions,
    OnEvent,
    Repeatable,
    RunOptions,
    SendOptions,
)
lazy from corral.protocol.config.file import ConfigFile


class ClientMethods(WorkspaceMethods, HubMethods):
    def __init__(self, daemon: Daemon, transport: ClientTransport, host: str | None) -> None:
        self._connection = DaemonConnection(transport, daemon, host)

    async def run(
        self, prompt: str, provider: str | None = None, **options: Unpack[RunOptions]
    ) -> Operation:
        """Create an agent, run one turn, and end its processes unless `keep` is set.

        Repeating the call with its `key` joins the work or returns its result. `on_event` is
        called with each event of the turn. Interrupting the call cancels the key. With
        `renew=False`, the caller must extend a `lease` by calling `renew`.
        """
        provider = await self._apply_defaults(provider, options)
        request = builders.build_run(prompt, provider, options, self._connection.host)
        return await turns.execute_request(self._connection, request, options)

    async def exec(self, argv: Sequence[str], **options: Unpack[ExecOptions]) -> Operation:
        """Run a plain command, with no shell, at most once per `key`. Its stdout is the `text`."""
        request = builders.build_exec(argv, options, self._connection.host)
        return await turns.execute_request(self._connection, request, options)

    async def create(
        self, provider: str | None = None, **options: Unpack[CreateOptions]
    ) -> Operation:
        """Start an idle agent, at most once per `creation_key`. Interrupting cancels the key."""
        provider = await self._apply_defaults(provider, options)
        request = builders.build_create(provider, options, self._connection.host)
        return await turns.execute_request(self._connection, request, options)

    async def send(
        self, agent: AgentName, prompt: str, **options: Unpack[SendOptions]
    ) -> Operation:
        """Run one more turn, at most once per `message_id`, resuming the agent if it is stopped.

        `busy` selects what happens if a turn is running. Interrupting the call cancels the key.
        """
        request = builders.build_send(agent, prompt, options)
        return await turns.execute_request(self._connection, request, options)

    async def merge(
        self, workspaces: Repeatable[str] = None, **options: Unpack[MergeOptions]
    ) -> list[Operation]:
        """Commit, rebase, check and merge each worktree, and those of `batch`'s successful tasks.

        Return an Operation for each, in order. Interrupting the call cancels their parent `key`.
        """
        return await merging.merge_workspaces(self._connection, workspaces, options)

    async def batch(
        self,
        file: PathLike | Batch,
        *,
        retry: bool = False,
        wait: bool = True,
        **options: Unpack[BatchOptions],
    ) -> list[Operation]:
        """Submit the tasks of a TOML file or a `Batch`, and return their Operations in order.

        `options` override the top level and the defaults. Interrupting the call cancels the batch.
        """
        return await run_batch(self._connection, file, retry, wait, options)

    async def read_batch(self, key: str, *, with_plan: bool = False) -> BatchPage:
        """Return the state of a batch and of all its tasks. A file's path names its default key.

        `with_plan` adds each task's `prompt` and `verify`.
        """
        return await read_batch(self._connection, key, with_plan)

    async def group(
        self,
        key: str,
        *,
        cwd: str | None = None,
        parent: str | None = None,
        timeout: Duration | None = None,
        deadline: datetime | str | None = None,
        budget: float | None = None,
    ) -> Operation:
        """Give a key limits that cover all its children, and run nothing. A repeat changes none."""
        request = builders.build_group(
            key, cwd, parent, timeout=timeout, deadline=deadline, budget=budget
        )
        return await self._call_for_operation(request, None)

    async def wait(
        self, key: str, *, on_event: OnEvent | None = None, host: str | None = None
    ) -> Operation:
        """Wait for the key's work to end. Interrupting the call cancels nothing."""
        return await turns.wait_for_result(
            self._connection.with_host(host), build_request(requests.Wait, key=key), on_event
        )

    async def inspect(
        self, key: str, *, creation_key: str | None = None, host: str | None = None
    ) -> Operation:
        """Return the key's Operation. An unused key is settled, with no result."""
        request = build_request(requests.Inspect, key=key, creation_key=creation_key)
        return await self._call_for_operation(request, host)

    async def renew(self, key: str) -> Operation:
        """Extend the key's lease by its period. An expired lease stays expired."""
        request = build_request(requests.Renew, key=key)
        return await self._call_for_operation(request, None)

    async def ops(
        self,
        *,
        limit: int = 100,
        prefix: str = "",
        batch: str | None = None,
        result: ResultOrOutcome | None = None,
        host: str | None = None,
    ) -> list[Operation]:
        """List every unsettled operation and the latest `limit` others, without their text.

        With a `prefix`, list the latest `limit` whose keys begin with it, settled or not.
        """
        request = build_request(
            requests.ListOperations, limit=limit, prefix=prefix, batch=batch, result=result
        )
        reply = await self._call_with_filters(request, replies.OperationListReply, host)
        return list(reply.operations)

    async def _call_with_filters[R: replies.Reply](
        self,
        request: requests.ListAgents | requests.ListOperations,
        reply_type: type[R],
        host: str | None,
    ) -> R:
        """If no batch has the key `batch` and it is a file's path, use that file's default key."""
        try:
            return await self._connection.call(request, reply_type, host)
        except CorralError as error:
            path = request.batch
            if not (error.code == ErrorCode.KEY_NOT_FOUND and path and os.path.isfile(path)):
                raise
        request = replace(request, batch=os.path.realpath(path))
        return await self._connection.call(request, reply_type, host)

    async def cancel(
        self, key: str, *, force: bool = False, wait: bool = True, host: str | None = None
    ) -> Operation:
        """Fence the key, end its work and its children's, and wait for their processes to exit.

        The outcome is `pending` if that is unconfirmed one second after the grace periods.
        """
        request = build_request(requests.Cancel, key=key, force=force, wait=wait)
        return await self._call_for_operation(request, host)

    async def resolve(
        self, key: str, as_: Literal["succeeded", "failed"], *, host: str | None = None
    ) -> Operation:
        """Set the result of an operation whose outcome is unknown."""
        request = build_request(requests.Resolve, key=key, verdict=as_)
        return await self._call_for_operation(request, host)

    async def interrupt(self, agent: AgentName, **options: Unpack[ControlOptions]) -> Operation:
        """End the agent's current turn, and keep its process if it complies."""
        return await self._control_agent("interrupt", agent, options)

    async def stop(self, agent: AgentName, **options: Unpack[ControlOptions]) -> Operation:
        """End every process of the agent. A later `send` resumes it."""
        return await self._control_agent("stop", agent, options)

    async def archive(self, agent: AgentName, **options: Unpack[ControlOptions]) -> Operation:
        """Stop the agent and hide it from `ls`."""
        return await self._control_agent("archive", agent, options)

    async def ls(
        self,
        *,
        all: bool = False,
        batch: str | None = None,
        result: ResultOrOutcome | None = None,
        limit: int | None = None,
        host: str | None = None,
    ) -> list[Agent]:
        """List the agents that are not archived, or all of them. `result` is `Agent.result`.

        With a `limit`, omit the stopped agents before the latest `limit`, unless they ran recently.
        A daemon of release 0.1 omits none.
        """
        request = build_request(
            requests.ListAgents, all=all, batch=batch, result=result, limit=limit
        )
        reply = await self._call_with_filters(request, replies.AgentListReply, host)
        return list(reply.agents)

    async def await_change(self, revision: str = "", *, host: str | None = None) -> str:
        """Wait until `ls` may show something new, or two seconds. Return the next `revision`."""
        request = build_request(requests.AwaitChange, revision=revision)
        return (await self._connection.call(request, replies.RevisionReply, host)).revision

    async def show(self, agent: AgentName, *, host: str | None = None) -> Agent:
        """Return one agent, named by its id, a unique prefix of that, or its exact title."""
        request = build_request(requests.ShowAgent, agent=agent)
        return (await self._connection.call(request, replies.AgentReply, host)).agent

    async def logs(
        self, agent: AgentName, *, after: int = 0, host: str | None = None
    ) -> list[Event]:
        """Return the stored events whose `seq` is above `after`. `events` streams them."""
        return [event async for event in self.events(agent, after, host=host)]

    async def events(
        self, agent: AgentName, after: int = 0, follow: bool = False, *, host: str | None = None
    ) -> AsyncIterator[Event]:
        """Yield the events whose `seq` is above `after`; with `follow`, until the agent stops."""
        async for batch in self.event_batches(agent, after, follow, host=host):
            for event in batch:
                yield event

    async def event_batches(
        self, agent: AgentName, after: int = 0, follow: bool = False, *, host: str | None = None
    ) -> AsyncIterator[list[Event]]:
        """Like `events`, but yield together the events that arrived together."""
        while True:
            request = build_request(requests.ReadEvents, agent=agent, after=after, follow=follow)
            page = (await self._connection.call(request, replies.PageReply, host)).page
            agent = page.agent_id  # a prefix or a title may become ambiguous meanwhile
            if events := decode_events(page):
                after = events[-1].seq
                yield events
            if not page.more:
                return

    async def permit(
        self,
        agent: AgentName,
        answer: Literal["allow", "deny"],
        *,
        request: str | None = None,
        host: str | None = None,
    ) -> Agent:
        """Answer the agent's pending permission request, or the one with the id `request`."""
        if answer not in ("allow", "deny"):
            raise make_invalid_error("answer", f"{answer!r} is neither 'allow' nor 'deny'")
        permit = build_request(
            requests.Permit, agent=agent, allow=answer == "allow", request=request
        )
        return (await self._connection.call(permit, replies.AgentReply, host)).agent

    async def drive(
        self, agent: AgentName, text: str = "", *, end_input: bool = False, host: str | None = None
    ) -> Agent:
        """Send a user's text, which the operation records as a `human_intervention`.

        It steers the running turn, goes to a command's stdin, or else becomes the next prompt.
        """
        request = build_request(requests.Drive, agent=agent, text=text, end_input=end_input)
        try:
            return (await self._connection.call(request, replies.AgentReply, host)).agent
        except CorralError as error:
            if error.code != ErrorCode.CANNOT_STEER:
                raise
        if text.strip():
            await self.send(agent, text.strip(), human_intervention=True, wait=False, host=host)
        return await self.show(agent, host=host)

    async def usage(
        self,
        *,
        since: datetime | str | None = None,
        agent: str | None = None,
        key: str | None = None,
        host: str | None = None,
    ) -> list[Spending]:
        """Sum tokens and cost by day, provider and model. A `key` includes its descendants."""
        start_time = 0 if since is None else convert_time("since", since)
        request = build_request(requests.ListSpending, since=start_time, agent=agent, key=key)
        return list((await self._connection.call(request, replies.SpendingReply, host)).spending)

    async def report(
        self,
        key: str,
        *,
        format: Literal["html", "markdown"] | None = None,
        output: PathLike | None = None,
        host: str | None = None,
    ) -> str:
        """Return a page about a batch, or an operation and its children, and write it to `output`.

        The default `format` is HTML if `output` ends in `.html`, and otherwise Markdown.
        """
        return await reporting.create_report(self._connection.with_host(host), key, format, output)

    async def daemon_start(self) -> DaemonStatus:
        """Start the daemon unless it runs. Every call that needs it does so too."""
        await self._connection.send_hello()
        return self._connection.daemon.get_status()

    async def daemon_stop(self, *, keep_agents: bool = False) -> DaemonStatus:
        """End all agents, then the daemon. It stays up while any work is `unconfirmed`."""
        return await self._connection.shut_down(keep_agents=keep_agents)

    async def daemon_restart(self) -> DaemonStatus:
        """Replace the daemon with one of this client's version. Agents keep running."""
        self._connection.daemon.require_outside_agent()
        await self._connection.shut_down(keep_agents=True)
        return await self.daemon_start()

    async def daemon_status(self) -> DaemonStatus:
        """Return whether the daemon runs, and its metrics. This starts nothing."""
        return await self._connection.get_status()

    async def _apply_defaults(self, provider: str | None, options: NewAgentOptions) -> str:
        """Return the provider. Set the `host` in `options` to that of the agent to fork."""
        if (name := options.get("fork")) and isinstance(name, str):
            source = await self.show(name, host=options.get("host"))
            options["fork"], options["host"] = source.id, source.host
            return source.provider if provider is None else provider
        if provider is None:
            return ConfigFile(self._connection.daemon.home.config).read().get_default_provider()
        return provider

    async def _control_agent(
        self, action: str, agent: AgentName, options: ControlOptions
    ) -> Operation:
        request = builders.build_control(action, agent, options)
        return await self._call_for_operation(request, options.get("host"))

    async def _call_for_operation(
        self, request: requests.KeyedRequest, host: str | None
    ) -> Operation:
        return (await self._connection.call(request, replies.OperationReply, host)).operation
