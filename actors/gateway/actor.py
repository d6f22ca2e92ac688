"""The client socket: decodes each call, routes its request, and returns the reply."""

import contextlib
import os
import time
from functools import partial
from typing import assert_never

import zmq
from msgspec import DecodeError, Raw, Struct
from msgspec.structs import replace

from corral.actors.gateway import log_pruner, validation
from corral.actors.gateway.env_digests import EnvDigester
from corral.actors.gateway.environments import CallerEnvironments
from corral.actors.gateway.peers import PeerAgents
from corral.actors.keeper import cgroup
from corral.actors.runtime.interfaces import ActorContext, Callback, IOActor
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.metrics import Metrics
from corral.protocol.api.replies import (
    ErrorReply,
    MetricsReply,
    Page,
    PageReply,
    PingReply,
    Reply,
    Welcome,
    WelcomeReply,
    prepare_for_wire,
)
from corral.protocol.api.request_table import REQUEST_SPECS
from corral.protocol.api.requests import (
    ANY_HOST,
    Call,
    CallerEnvironment,
    Cancel,
    Collect,
    Control,
    Create,
    Group,
    Hello,
    Inspect,
    Join,
    KeyedRequest,
    Launch,
    Ping,
    ReadBatch,
    ReadEvents,
    Run,
    Shutdown,
    SubmitBatch,
    TurnRequest,
    WorkspaceQuery,
)
from corral.protocol.api.version import FEATURES, PROTOCOL, RELEASE
from corral.protocol.config.file import Config, ConfigFile
from corral.protocol.messages.admission import Configure
from corral.protocol.messages.base import (
    ADMISSION,
    GATEWAY,
    HUB,
    JOURNAL,
    SHUTDOWN,
    SPARES,
    UPLINK,
    get_batch_address,
    get_fence_address,
)
from corral.protocol.messages.batches import StartTask
from corral.protocol.messages.calls import (
    ClientRequest,
    ClientResponse,
    DeleteEnvironment,
    EventsReadable,
    Quit,
    ReplyAddress,
    RetainEnvironments,
    StoreEnvironment,
    SyncEnvironment,
)
from corral.protocol.messages.hub import Forwarded, Peer, Returned
from corral.protocol.messages.spares import KeepSpares, ReleaseSpares
from corral.protocol.sockets import open_socket, receive_available, send_routed
from corral.protocol.storage import event_log
from corral.protocol.storage.digests import compute_text_digest
from corral.protocol.storage.home import Home
from corral.protocol.storage.origins import RemoteOrigin
lazy from corral.actors.gateway.batches import (
    BatchEnvironments,
    accept_submission,
    read_environments,
)

MAX_OPEN_CALLS = 100_000
FOLLOW_TIMEOUT_S = 0.25  # the changes of a batch within this time share one page
_WELCOME = Welcome(PROTOCOL, RELEASE, FEATURES)
_STOPPING = ErrorInfo(
    ErrorCode.DAEMON_UNAVAILABLE, "The daemon is stopping. Repeat the request when it has stopped."
)
_call_decoder = codec.Decoder(Call)

# The environment of these is stored for as long as the call is open.
_NeedsEnvironment = WorkspaceQuery | Join
# A routing id of the local socket, a member of the hub, or a batch that starts a task.
_Client = bytes | Peer | ReplyAddress


class _OpenCall(Struct):
    client: _Client
    call: Call
    destination: str
    client_request: ClientRequest


class Gateway(IOActor):
    def __init__(self, context: ActorContext, home: Home, endpoint: str, on_quit: Callback) -> None:
        self._context = context
        self._home = home
        self._worktrees_directory = os.path.realpath(home.worktrees)
        self._on_quit = on_quit
        self._config_file = ConfigFile(home.config)
        self._environments = CallerEnvironments(context, home.callers)
        self._batch_environments: dict[str, BatchEnvironments] = {}  # a cache, by file name
        self._env_digester = EnvDigester(home.env_digest_key)
        self._peer_agents = PeerAgents(home.keepers)
        self._log_pruner = log_pruner.LogPruner(context, home)
        self._open_calls: dict[str, _OpenCall] = {}  # by the name of the reply address
        self._open_call_ids: set[tuple[_Client, str]] = set()
        self._started_at = time.time()
        self._call_count = self._rejection_count = 0
        self._admission_settings: Configure | None = None
        self._is_shutting_down = False
        self._deferred_shutdowns: list[ClientRequest] = []
        self._socket = open_socket(context.zmq_context, zmq.ROUTER, linger_ms=500)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.setsockopt(zmq.SNDHWM, MAX_OPEN_CALLS)
        self._socket.setsockopt(zmq.BACKLOG, 1024)
        self._socket.bind(endpoint)
        context.watch_socket(self._socket, self._receive_calls)
        self._load_config(must_be_valid=False)

    def handle(
        self,
        message: ClientResponse
        | EventsReadable
        | StoreEnvironment
        | SyncEnvironment
        | DeleteEnvironment
        | RetainEnvironments
        | Quit
        | Forwarded
        | StartTask
        | KeepSpares
        | ReleaseSpares,
    ) -> None:
        match message:
            case ClientResponse(log_pruner.REPLY_ADDRESS.name, reply):
                log_pruner.log_result(reply)
            case ClientResponse(reply_name, reply):
                self._complete_call(reply_name, reply)
            case StoreEnvironment(reply_name, file_names):
                environment = validation.get_environment(self._open_calls[reply_name].call)
                for file_name in file_names:
                    self._environments.store(file_name, environment)
            case SyncEnvironment(file_names):
                self._environments.sync(file_names)
            case DeleteEnvironment(file_name):
                self._environments.delete(file_name)
                self._batch_environments.pop(file_name, None)
            case EventsReadable(reply_name):
                if open_call := self._open_calls.get(reply_name):
                    self._complete_call(reply_name, self._read_page(open_call.call, message))
            case RetainEnvironments(file_names):
                self._environments.delete_all_except(file_names)
            case Quit(confirmed):
                if confirmed:
                    self._on_quit()
                else:
                    self._is_shutting_down = False
            case Forwarded(peer, call, remote_origin):
                try:
                    self._handle_call(peer, call, remote_origin)
                except CorralError as error:
                    self._send_reply(peer, ErrorReply(call.id, error.problem))
            case StartTask(reply_to):
                try:
                    call = self._build_task_call(message)
                    origin = self._get_task_origin(message)
                    self._handle_call(reply_to, call, origin, message.is_comparison)
                except CorralError as error:
                    self._send_reply(reply_to, ErrorReply(reply_to.call, error.problem))
            case KeepSpares():
                with contextlib.suppress(OSError, DecodeError, CorralError):  # the file is lost
                    self._forward_spare_request(message)
            case ReleaseSpares():
                self._context.send(SPARES, message)
            case _:
                assert_never(message)

    def flush(self) -> None:
        self._environments.flush()

    def handle_peer_up(self) -> None:
        for open_call in self._open_calls.values():
            if open_call.destination in (JOURNAL, HUB, UPLINK):
                self._context.send(open_call.destination, open_call.client_request)

    def close(self) -> None:
        self._socket.close()
        self._environments.close()

    def _receive_calls(self) -> None:
        for client in receive_available(self._socket):
            frame = self._socket.recv(copy=False)
            call = None
            try:
                if frame.more:
                    self._socket.recv_multipart()
                    message = "Send each call as a single frame."
                    raise CorralError(ErrorCode.INVALID_REQUEST, message)
                call = _call_decoder.decode(frame.bytes)
                if agent_id := self._peer_agents.get_agent_id(client, frame):
                    call = replace(call, calling_agent=agent_id)
                self._handle_call(client, call)
            except CorralError as error:
                envelope = call or codec.read_envelope(frame.bytes)
                if envelope.expects in (None, RELEASE):
                    self._send_reply(client, ErrorReply(envelope.id, error.problem))
                else:
                    self._send_reply(client, WelcomeReply(envelope.id, _WELCOME))

    def _handle_call(
        self,
        client: _Client,
        call: Call,
        origin: RemoteOrigin | None = None,
        is_comparison: bool = False,
    ) -> None:
        request = call.request
        if isinstance(request, Ping):
            is_open = (client, request.call) in self._open_call_ids
            return self._send_reply(client, PingReply(call.id, is_open))
        if isinstance(request, Hello) or call.expects not in (None, RELEASE):
            return self._send_reply(client, WelcomeReply(call.id, _WELCOME))
        if (client, call.id) in self._open_call_ids:
            return None
        self._call_count += 1
        validation.validate_call(call, self._home, is_local=origin is None)
        if isinstance(request, Collect):
            request = log_pruner.apply_default_limits(request, self._load_config())
        reply_to = ReplyAddress(GATEWAY, os.urandom(8).hex(), call.id)
        destination, client_request = self._route_request(
            call, ClientRequest(reply_to, request, is_comparison=is_comparison), origin
        )
        if isinstance(request, _NeedsEnvironment):
            self._environments.store(reply_to.name, validation.get_environment(call))
        self._open_calls[reply_to.name] = _OpenCall(client, call, destination, client_request)
        self._open_call_ids.add((client, call.id))
        if isinstance(request, SubmitBatch):
            return self._accept_submission(call, request, reply_to.name)
        if isinstance(request, Shutdown) and not request.keep_agents:
            self._deferred_shutdowns.append(client_request)
            return self._send_shutdowns()
        if isinstance(request, ReadBatch) and request.follow:
            due_at = self._context.clock.now() + FOLLOW_TIMEOUT_S
            self._context.call_at(due_at, partial(self._stop_following, reply_to.name, request))
        return self._context.send(destination, client_request)

    def _accept_submission(self, call: Call, request: SubmitBatch, reply_name: str) -> None:
        """Pass the call on once a worker has validated its plan and synced its environments."""

        def pass_on(problem: ErrorInfo | None) -> None:
            if problem := problem or (_STOPPING if self._is_shutting_down else None):
                self._environments.delete(reply_name)
                self._complete_call(reply_name, ErrorReply(call.id, problem))
            else:
                open_call = self._open_calls[reply_name]
                self._context.send(open_call.destination, open_call.client_request)

        environments = BatchEnvironments(validation.get_environment(call), call.task_environments)
        path = self._home.callers / reply_name
        self._context.run_in_worker(
            partial(accept_submission, request, environments, path), pass_on
        )

    def _send_shutdowns(self) -> None:
        """A shutdown would miss a batch whose plan is not stored yet, so it waits for each."""
        requests = (open_call.call.request for open_call in self._open_calls.values())
        if not any(isinstance(request, SubmitBatch) for request in requests):
            while self._deferred_shutdowns:
                self._context.send(SHUTDOWN, self._deferred_shutdowns.pop(0))

    def _build_task_call(self, start: StartTask) -> Call:
        caller = self._build_task_environment(start.submission.environment, start.environment_index)
        calling_agent = start.submission.calling_agent
        return Call(start.reply_to.call, start.run, caller, calling_agent, host=start.host)

    def _build_task_environment(self, file_name: str, index: int | None) -> CallerEnvironment:
        if file_name not in self._batch_environments:
            self._batch_environments[file_name] = read_environments(self._home.callers / file_name)
        return self._batch_environments[file_name].build_environment(index)

    def _forward_spare_request(self, request: KeepSpares) -> None:
        if self._is_shutting_down:
            return
        if request.batch_key:
            environment = self._build_task_environment(request.caller, request.environment_index)
        else:
            environment = self._environments.read(request.caller)
        caller = self._environments.store_background_copy(environment)
        request = replace(request, caller=caller, worktrees_directory=self._worktrees_directory)
        self._context.send(SPARES, request)

    def _get_task_origin(self, start: StartTask) -> RemoteOrigin | None:
        """A task's timeout counts from its start, not from the submission."""
        origin = start.submission.remote_origin
        return replace(origin, as_of=self._context.clock.now()) if origin else None

    def _stop_following(self, reply_name: str, request: ReadBatch) -> None:
        """The journal replies at once to the same call without `follow`."""
        if open_call := self._open_calls.get(reply_name):
            message = replace(open_call.client_request, request=replace(request, follow=False))
            self._context.send(JOURNAL, message)

    def _route_request(
        self, call: Call, message: ClientRequest, origin: RemoteOrigin | None
    ) -> tuple[str, ClientRequest]:
        """Return the destination of `message`, and `message` with the settings needed there."""
        request = message.request
        match REQUEST_SPECS[type(request)].route:
            case "fence":
                assert isinstance(request, KeyedRequest)
                return self._route_keyed_request(call, message, request, origin)
            case "batch" if isinstance(request, SubmitBatch):
                message = self._prepare_submission(call, message, request, origin)
                return get_batch_address(request.key), message
            case "journal" | "batch":
                calling_agent = None if origin else call.calling_agent
                return JOURNAL, replace(
                    message, host=call.host, remote_origin=origin, calling_agent=calling_agent
                )
            case "hub":
                return HUB, message
            case "uplink":
                return UPLINK, message
            case "shutdown":
                assert isinstance(request, Shutdown)
                self._is_shutting_down |= not request.keep_agents
                config = self._load_config(must_be_valid=False)
                return SHUTDOWN, replace(message, grace_periods=config.grace_periods)
            case "gateway":
                raise AssertionError(f"_handle_call must reply to {request!r}")
            case unknown_route:
                assert_never(unknown_route)

    def _route_keyed_request(
        self, call: Call, message: ClientRequest, request: KeyedRequest, origin: RemoteOrigin | None
    ) -> tuple[str, ClientRequest]:
        fence_address = get_fence_address(request.key)
        if isinstance(request, Launch):
            return fence_address, self._prepare_launch(call, message, request, origin)
        if isinstance(request, Inspect) and request.creation_key:
            if call.host not in (None, ANY_HOST):  # that host's journal has the creation key
                return HUB, replace(message, host=call.host, remote_origin=origin)
        elif isinstance(request, Cancel | Control):
            self._load_config(must_be_valid=False)  # an invalid file must never prevent a stop
        message = replace(message, grace_periods=self._config_file.last_good.grace_periods)
        if isinstance(request, Group):
            deadline = validation.compute_deadline(request.limits, self._context.clock, origin)
            return fence_address, replace(
                message, deadline=deadline, calling_agent=call.calling_agent, remote_origin=origin
            )
        # Only Control names an agent. The others name a key, whose record is on the hub.
        host = call.host if isinstance(request, Control) else None
        return fence_address, replace(message, host=host, remote_origin=origin)

    def _prepare_submission(
        self, call: Call, message: ClientRequest, request: SubmitBatch, origin: RemoteOrigin | None
    ) -> ClientRequest:
        self._check_capacity()
        validation.get_environment(call)
        config = self._load_config()
        return replace(
            message,
            request=replace(request, jobs=request.jobs or config.max_running),
            grace_periods=config.grace_periods,
            deadline=validation.compute_deadline(request.limits, self._context.clock, origin),
            calling_agent=call.calling_agent,
            remote_origin=origin,
        )

    def _check_capacity(self) -> None:
        if self._is_shutting_down:
            raise CorralError(_STOPPING.code, _STOPPING.message)
        if len(self._open_calls) >= MAX_OPEN_CALLS:
            cause = f"{MAX_OPEN_CALLS} calls are waiting already. Detach, or try again later."
            raise CorralError(ErrorCode.LIMIT_EXCEEDED, cause)

    def _prepare_launch(
        self, call: Call, message: ClientRequest, request: Launch, origin: RemoteOrigin | None
    ) -> ClientRequest:
        self._check_capacity()
        validation.validate_launch(call, request)
        workspace_id, cwd = validation.locate_workspace(
            request, message.reply_to, self._worktrees_directory
        )
        message = replace(
            message,
            deadline=validation.compute_deadline(request.limits, self._context.clock, origin),
            text_digest=compute_text_digest(request),
            calling_agent=call.calling_agent,
            workspace_id=workspace_id,
            cwd=cwd,
            host=call.host,
            remote_origin=origin,
            adds_env=bool(call.caller and call.caller.added),
            env_digest=self._env_digester.compute_digest(call.caller),
        )
        try:
            config = self._load_config()
            kinds: list[str] = []
            credential_digest = ""
            if not call.host:  # a host uses its own providers and logins
                if isinstance(request, Run | Create):
                    kinds = validation.validate_providers(request, config)
                if isinstance(request, TurnRequest) and kinds != ["command"]:
                    caller = validation.get_environment(call)
                    credential_digest = self._env_digester.compute_credential_digest(caller)
        except CorralError as error:
            return replace(message, rejection=error.problem)
        self._log_pruner.prune_if_due(config)
        if not call.host:
            message = replace(
                message,
                configured_sandbox=config.sandbox,
                is_sandbox_default=config.is_sandbox_default,
            )
        return replace(
            message,
            grace_periods=config.grace_periods,
            provider_kind=kinds[0] if kinds else "",
            fallback_kinds=tuple(kinds[1:]),
            credential_digest=credential_digest,
            hooked=bool(config.hooks),
        )

    def _load_config(self, must_be_valid: bool = True) -> Config:
        try:
            config = self._config_file.read()
        except CorralError:
            if must_be_valid:
                raise
            config = self._config_file.last_good
        settings = Configure(config.max_running, bool(config.hooks))
        if settings != self._admission_settings:
            self._admission_settings = settings
            self._context.send(ADMISSION, settings)
        return config

    def _read_page(self, call: Call, event: EventsReadable) -> PageReply:
        assert isinstance(call.request, ReadEvents)
        log_path = self._home.get_event_log_path(event.agent_id)
        lines, has_more = event_log.read_page(log_path, call.request.after, call.request.since)
        has_more |= call.request.follow and event.active
        return PageReply(call.id, Page(event.agent_id, Raw(b"[%b]" % b",".join(lines)), has_more))

    def _complete_call(self, reply_name: str, reply: Reply) -> None:
        if open_call := self._open_calls.pop(reply_name, None):
            self._open_call_ids.remove((open_call.client, open_call.call.id))
            if isinstance(reply, MetricsReply):
                reply = MetricsReply(reply.id, self._add_gateway_metrics(reply.metrics))
            self._send_reply(open_call.client, reply)
            if isinstance(open_call.call.request, _NeedsEnvironment):
                self._environments.delete(reply_name)
            if self._deferred_shutdowns:
                self._send_shutdowns()

    def _add_gateway_metrics(self, metrics: Metrics) -> Metrics:
        return Metrics(
            replace(metrics.counters, calls=self._call_count, refused=self._rejection_count),
            replace(metrics.queues, open_calls=len(self._open_calls)),
            self._started_at,
            "cgroup" if cgroup.can_create_cgroup() else "subreaper",
        )

    def _send_reply(self, client: _Client, reply: Reply) -> None:
        self._rejection_count += isinstance(reply, ErrorReply)
        if isinstance(client, ReplyAddress):
            return self._context.send(client.to, ClientResponse(client.name, reply))
        reply = prepare_for_wire(reply)
        if isinstance(client, Peer):
            return self._context.send(client.actor_address, Returned(client.name, reply))
        try:
            frame = codec.encode(reply)
        except CorralError as error:
            frame = codec.encode(ErrorReply(reply.id, error.problem))
        # If the frame cannot be queued, the client's next Ping makes it send the call again.
        send_routed(self._socket, client, frame)
