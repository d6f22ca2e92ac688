"""The adapter for Codex's app server."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import replace

from corral.actors.providers import codex_messages as messages
from corral.actors.providers import codex_sandbox, codex_settings, errors, mcp_servers
from corral.actors.providers.adapter import PromptInput, build_unsupported_error, put_bounded
from corral.actors.providers.codex_messages import CodexFrame, CodexParams
from corral.actors.providers.events import (
    NotReady,
    PermissionRequested,
    PermissionWithdrawn,
    ProviderEvent,
    Ready,
    TextChunk,
    ToolCall,
    TurnEnded,
    UsageReport,
    WriteInput,
)
from corral.actors.providers.json_lines import LineReader, encode_line, encode_token
from corral.actors.providers.json_values import get_field, get_list, get_name, get_string
from corral.actors.providers.native import NativeAdapter, parse_token, sum_usage
from corral.actors.providers.output_schemas import parse_codex_schema
from corral.actors.providers.reset_times import parse_codex_reset
from corral.protocol.api.codec import is_shallow
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.version import RELEASE
from corral.protocol.redaction import Unredacted

MAX_THREADS = 64
MAX_OPEN_CALLS = 100
MAX_OPEN_PATCHES = 8
MAX_PATCH_CHARS = 64_000  # more than a permission request shows, so it is marked as truncated
METHOD_NOT_FOUND = -32601
_NO_HOOK_REASON = "Codex ran no hook, so corral cannot tell whether this stays in the sandbox."
_COUNT_NAMES = ("inputTokens", "outputTokens", "cachedInputTokens", "cacheWriteInputTokens")
_LIST_COMMANDS = "thread/backgroundTerminals/list"
_TERMINATE_COMMAND = "thread/backgroundTerminals/terminate"
_INJECT_ITEMS = "thread/inject_items"
_OPTIONAL_METHODS = ("hooks/list", "model/list")
_AWAITED_METHODS = ("turn/start", _LIST_COMMANDS, _TERMINATE_COMMAND)
_DECISIONS = (b'{"decision":"decline"}', b'{"decision":"accept"}')
_reader = LineReader(CodexFrame)


class Codex(NativeAdapter, tag="codex"):
    """A turn ends when no thread, including those of sub-agents, has a native turn running."""

    thread: str = ""
    request_count: int = field(default=0, name="requests")
    # Responses that must arrive before the handshake or the turn can end.
    pending_responses: int = field(default=0, name="owed")
    # The native turn that accepted the latest prompt, until it completes.
    awaited_turn: Unredacted[str | None] = field(default=None, name="awaited")
    completed_turn: str | None = field(default=None, name="completed")
    active_turns: dict[str, str] = field(default_factory=dict, name="active")  # by thread
    interrupting: bool = False
    retry_count: int = field(default=0, name="retries")
    calls: dict[str, tuple[str, str]] = field(default_factory=dict)  # open calls' thread and tool
    ending_commands: bool = False
    # By token: the denial and the approval, for requests that do not take a `decision`.
    replies: dict[str, tuple[bytes, bytes]] = field(default_factory=dict)
    totals: dict[str, tuple[int, ...]] = field(default_factory=dict)  # token totals, by thread
    turn_usage: UsageReport = field(default=UsageReport(), name="spent")
    overrides: dict[str, Any] = field(default_factory=dict)  # the `config` for the thread request
    sandbox: codex_sandbox.Sandbox | None = None
    confined_calls: dict[str, bool] = field(default_factory=dict)  # the hook's result, by call
    # By call: `content` and `leaves_sandbox` for its permission request.
    patches: dict[str, tuple[str, bool]] = field(default_factory=dict)
    has_mcp_servers: bool = False
    # During the handshake: the effort levels of each model that lacks `setup.effort`.
    models_without_effort: dict[str, str] = field(default_factory=dict)

    @classmethod
    def can_enforce_schema(cls, schema: str) -> bool:
        return parse_codex_schema(schema) is not None

    def build_arguments(self) -> tuple[str, ...]:
        return codex_settings.build_arguments(self.setup)

    def exits_at_end_of_input(self) -> bool:
        """After stopping an MCP server, Codex sleeps for two seconds before it exits."""
        return not (self.setup.delegation or self.has_mcp_servers)

    def start_handshake(self) -> Iterator[ProviderEvent]:
        if mcp_servers.has_configured_servers(self.setup) and (
            "sse" in self.setup.profile.mcp_transports
        ):
            reason = "a configured MCP server with `sse = true`. Use its streamable HTTP endpoint"
            yield NotReady(build_unsupported_error(reason))
            return
        client = {"name": "corral", "version": RELEASE}
        # _LIST_COMMANDS and _TERMINATE_COMMAND are experimental.
        params = {"clientInfo": client, "capabilities": {"experimentalApi": True}}
        yield WriteInput(self._encode_request("initialize", **params))

    def encode_prompt(self, prompt: PromptInput, turn_id: str) -> bytes:
        if not self.prompted:
            self.turn_usage = UsageReport()
        self.prompted = True
        self.pending_responses += 1
        params: dict[str, object] = {"threadId": self.thread, "input": messages.build_input(prompt)}
        if schema := parse_codex_schema(prompt.schema):
            params["outputSchema"] = schema
        return self._encode_request("turn/start", **params)

    def encode_steer(self, text: str, turn_id: str, expand: bool = False) -> bytes:
        # `turn/start` joins a running turn. `turn/steer` fails if that has just ended.
        return self.encode_prompt(PromptInput(text, expand), turn_id)

    def encode_interrupt(self) -> bytes:
        """Codex cannot interrupt a turn before `turn/started`, so `interrupting` defers it."""
        self.interrupting = self.prompted or self.unprompted
        return b"".join(self._encode_turn_interrupt(*turn) for turn in self.active_turns.items())

    def encode_permission_response(self, token: str, allow: bool | None) -> bytes:
        denial, approval = self.replies.pop(token, _DECISIONS)
        return _encode_result(msgspec.Raw(token), msgspec.Raw(approval if allow else denial))

    def parse_output(self, data: bytes) -> Iterator[ProviderEvent]:
        yield from self._join_unprompted_turn()
        for frame in _reader.read(data):
            if isinstance(frame, str):
                yield TextChunk("log", frame)
                continue
            params = frame.params if isinstance(frame.params, CodexParams) else CodexParams()
            if frame.method == "item/agentMessage/delta" and params.thread_id == self.thread:
                if type(text := params.delta) is str and text:
                    if self.text_message_id != params.item_id:
                        yield from self._start_message(get_name(params.item_id))
                    yield TextChunk("text", text)
                continue
            if frame.method is None:
                yield from self._handle_response(frame)
            elif frame.id is None:
                yield from self._handle_notification(frame.method, params)
            else:
                yield self._handle_request(frame.id, frame.method, params)
            in_turn = self.prompted or self.unprompted
            if in_turn and not (self.pending_responses or self.awaited_turn or self.active_turns):
                yield from self._finish_turn()

    # corral's requests and their responses

    def _encode_request(self, method: str, **params: object) -> bytes:
        """The id contains `method`, so that the response identifies its request."""
        self.request_count += 1
        request_id = f"{method} {self.request_count}"
        return encode_line({"id": request_id, "method": method, "params": params})

    def _encode_turn_interrupt(self, thread: str, turn: str) -> bytes:
        return self._encode_request("turn/interrupt", threadId=thread, turnId=turn)

    def _handle_response(self, frame: CodexFrame) -> Iterator[ProviderEvent]:
        method = str(frame.id).partition(" ")[0]
        if not self.ready:
            yield from self._continue_handshake(method, frame)
        elif self.pending_responses and method in _AWAITED_METHODS:
            self.pending_responses -= 1
            turn = get_name(frame.result, "turn", "id")
            if method == _LIST_COMMANDS:
                yield from self._terminate_commands(get_list(frame.result, "data"))
            elif method == "turn/start" and not turn:
                error = errors.parse_codex_error(frame.error)
                self.outcome = TurnEnded(error, outage=errors.build_outage(error))
            elif method == "turn/start" and turn != self.completed_turn:
                self.awaited_turn = turn

    def _continue_handshake(self, method: str, frame: CodexFrame) -> Iterator[ProviderEvent]:
        queries = codex_settings.list_queries(self.setup)
        if frame.error is not None and method not in _OPTIONAL_METHODS:
            is_resuming = method in ("thread/resume", "thread/fork")
            code = ErrorCode.CANNOT_RESUME if is_resuming else ErrorCode.START_FAILED
            yield NotReady(errors.parse_codex_error(frame.error, code))
        elif method == "initialize":
            self.pending_responses = len(queries)
            requests = [self._encode_request(name, **params) for name, params in queries.items()]
            yield WriteInput(encode_line({"method": "initialized"}) + b"".join(requests))
        elif method in queries:
            yield from self._handle_query_result(method, frame.result)
        elif method == _INJECT_ITEMS:
            yield self._finish_handshake()
        else:
            yield self._handle_thread_opened(frame.result)

    def _handle_query_result(self, method: str, result: Any) -> Iterator[ProviderEvent]:
        setup = self.setup
        if method == "model/list":
            self.models_without_effort = codex_settings.find_models_without_effort(setup, result)
        else:
            self.overrides |= codex_settings.build_overrides(setup, method, result)
        self.pending_responses = max(self.pending_responses - 1, 0)
        if not self.pending_responses:
            method, params = codex_settings.build_thread_request(setup, self.overrides)
            needs_servers = mcp_servers.needs_secrets(setup)
            self.overrides, self.has_mcp_servers = {}, needs_servers or bool(setup.mcp_config)
            yield WriteInput(self._encode_request(method, **params), needs_servers)

    def _handle_thread_opened(self, result: Any) -> ProviderEvent:
        setup, self.thread = self.setup, get_name(result, "thread", "id")
        self.model = get_name(result, "model") or None
        self.sandbox = codex_sandbox.parse_sandbox(result)
        if (levels := self.models_without_effort.get(self.model or "")) is not None:
            reason = f"--effort {setup.effort!r} with the model {self.model!r}"
            return NotReady(build_unsupported_error(f"{reason}, which has {levels or 'no levels'}"))
        if self.thread and setup.system_prompt and setup.is_foreign:
            # Codex adds `developer_instructions` only to a new or a compacted history.
            content = [{"type": "input_text", "text": setup.system_prompt}]
            items = [{"type": "message", "role": "developer", "content": content}]
            return WriteInput(
                self._encode_request(_INJECT_ITEMS, threadId=self.thread, items=items)
            )
        return self._finish_handshake()

    def _finish_handshake(self) -> ProviderEvent:
        self.ready, self.pending_responses, self.models_without_effort = bool(self.thread), 0, {}
        if self.ready:
            return Ready(self.thread)
        return NotReady(errors.build_error(ErrorCode.START_FAILED, "no thread id"))

    def _finish_turn(self) -> Iterator[ProviderEvent]:
        if (self.interrupting or self.outcome.interrupted) and not self.ending_commands:
            self.ending_commands = True  # Codex leaves an interrupted turn's commands running
            threads = {thread for thread, tool in self.calls.values() if tool == "commandExecution"}
            self.pending_responses += len(threads)
            for thread in sorted(threads):
                yield WriteInput(self._encode_request(_LIST_COMMANDS, threadId=thread))
        if not self.pending_responses:
            self.turn_usage, self.retry_count = UsageReport(), 0
            self.calls, self.confined_calls, self.patches = {}, {}, {}
            self.interrupting = self.ending_commands = False
            yield from self._end_turn()

    def _terminate_commands(self, running: list[Any]) -> Iterator[ProviderEvent]:
        for command in running:
            if call := self.calls.pop(get_name(command, "itemId"), None):
                self.pending_responses += 1
                params = {"threadId": call[0], "processId": get_name(command, "processId")}
                yield WriteInput(self._encode_request(_TERMINATE_COMMAND, **params))

    # Notifications from Codex

    def _handle_notification(self, method: str, params: CodexParams) -> Iterator[ProviderEvent]:
        thread = get_name(params.thread_id)
        is_main = thread == self.thread
        match method:
            case "turn/started" if self.ready and len(self.active_turns) < MAX_THREADS:
                turn = self.active_turns[thread] = get_name(params.turn, "id")
                yield from self._start_unprompted_turn()
                if self.interrupting:
                    yield WriteInput(self._encode_turn_interrupt(thread, turn))
            case "turn/completed":
                self._handle_turn_completed(thread, params.turn)
            case "item/started" | "item/completed" if (
                self.active_turns.get(thread) == params.turn_id
            ):
                yield from self._handle_item(params.item, thread, method == "item/completed")
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta":
                if is_main and (thought := get_string(params.delta)):
                    yield TextChunk("thought", thought)
            case "turn/plan/updated" if is_main:
                yield messages.parse_plan(params.plan)
            case "thread/tokenUsage/updated":
                yield from self._handle_usage(thread, params)
            case "hook/completed":
                self._handle_hook_run(params.run, is_main)
            case "model/rerouted" if is_main:
                self.model = get_name(params.to_model) or self.model
            case "serverRequest/resolved":
                token = parse_token(params.request_id)
                self.replies.pop(token, None)
                yield PermissionWithdrawn(token)
            case "error" if params.will_retry:
                self.retry_count = min(self.retry_count + 1, 1000)
                error = errors.parse_codex_error(params.error)
                yield from self._handle_retry(error, self.retry_count)
            case "account/rateLimits/updated":
                self.limit_reset_at = parse_codex_reset(params.rate_limits)
            case "warning" | "configWarning":
                yield TextChunk("log", f"{get_string(params.message or params.summary)}\n")

    def _handle_hook_run(self, run: Any, is_main: bool) -> None:
        if hook_result := codex_sandbox.parse_hook_run(run):
            put_bounded(self.confined_calls, *hook_result, MAX_OPEN_CALLS)
        elif is_main and (reason := messages.get_hook_stop_reason(run)) is not None:
            self._record_hook_stop(reason)

    def _record_patch(self, call: ToolCall) -> None:
        """Keep the patch's details: its permission request has only the item's id."""
        content = messages.format_changes(call.input["changes"])[:MAX_PATCH_CHARS]
        leaves_sandbox = bool(self.sandbox and not all(map(self.sandbox.can_write, call.paths)))
        put_bounded(self.patches, call.id, (content, leaves_sandbox), MAX_OPEN_PATCHES)

    def _handle_turn_completed(self, thread: str, turn: Any) -> None:
        turn_id = get_name(turn, "id")
        was_running = self.active_turns.get(thread) == turn_id
        if was_running:
            del self.active_turns[thread]
        is_awaited = turn_id == self.awaited_turn
        if thread == self.thread and (was_running or self.pending_responses or is_awaited):
            self.outcome, self.completed_turn = errors.parse_codex_turn(turn), turn_id
            self.awaited_turn = None if is_awaited else self.awaited_turn

    def _handle_item(self, item: Any, thread: str, is_done: bool) -> Iterator[ProviderEvent]:
        item_id, kind = get_name(item, "id"), get_field(item, "type")
        if kind != "userMessage":
            self.has_output, self.retry_count = True, 0
        if call := messages.parse_tool_call(item):
            yield call
            if is_done:
                self.calls.pop(item_id, None)
                yield messages.parse_tool_result(item)
            else:
                put_bounded(self.calls, item_id, (thread, call.name or ""), MAX_OPEN_CALLS)
                self.text_message_id = None
                if kind == "fileChange":
                    self._record_patch(call)
        elif kind == "agentMessage" and is_done and (text := get_string(item, "text")):
            if thread != self.thread:
                yield TextChunk("thought", text)
            elif self.text_message_id != item_id:  # it came with no deltas
                yield from self._start_message(item_id)
                yield TextChunk("text", text)

    def _handle_usage(self, thread: str, params: CodexParams) -> Iterator[ProviderEvent]:
        """The totals cover a thread's lifetime, and a resumed thread starts by reporting them."""
        totals = self._parse_counts(get_field(params.token_usage, "total"), *_COUNT_NAMES)
        last = self._parse_counts(get_field(params.token_usage, "last"), *_COUNT_NAMES)
        if old_totals := self.totals.pop(thread, None):
            increments = [max(new - old, 0) for new, old in zip(totals, old_totals, strict=True)]
        elif thread in self.active_turns and self.active_turns[thread] == params.turn_id:
            increments = last
        else:
            increments = []
        put_bounded(self.totals, thread, tuple(totals), MAX_THREADS)
        if any(increments):
            inputs, outputs, cache_read, cache_write = increments
            call = UsageReport(inputs, outputs, cache_read, cache_write)
            self.turn_usage = sum_usage(self.turn_usage, call, model=self.model)
            yield replace(self.turn_usage, call_input_tokens=inputs if increments == last else None)

    # Requests from Codex

    def _handle_request(
        self, request_id: int | str, method: str, params: CodexParams
    ) -> ProviderEvent:
        token, call_id = encode_token(request_id), get_name(params.item_id)
        match method:
            case "item/commandExecution/requestApproval":
                request = self._parse_command_request(token, call_id, params)
            case "item/fileChange/requestApproval":
                call = ToolCall(call_id, name="fileChange")  # `item/started` had the paths
                content, leaves_sandbox = self.patches.pop(call_id, (None, bool(self.sandbox)))
                if root := get_string(params.grant_root):
                    call = ToolCall(call_id, f"Write anywhere in {root}", "other", name="sandbox")
                    leaves_sandbox = True
                request = PermissionRequested(
                    token, call, content=content, leaves_sandbox=leaves_sandbox
                )
            case "item/permissions/requestApproval" if is_shallow([params.permissions]):
                requested = params.permissions
                title = f"Grant {msgspec.json.encode(requested).decode()} until the turn ends"
                call = ToolCall(call_id, title, "other", name="sandbox")
                request = PermissionRequested(token, call, leaves_sandbox=True)
                self._store_replies(token, {"permissions": {}}, {"permissions": requested})
            case "mcpServer/elicitation/request":
                if get_field(meta := params.meta, "codex_approval_kind") != "mcp_tool_call":
                    return WriteInput(_encode_result(request_id, {"action": "decline"}))
                tool_name, arguments = (
                    get_field(meta, key) for key in ("tool_name", "tool_params")
                )
                name = messages.format_mcp_name(params.server_name, tool_name)
                call_id = next((key for key, (_, tool) in self.calls.items() if tool == name), "")
                call = ToolCall(call_id, name, "other", arguments, (), name)
                request = PermissionRequested(token, call)
                acceptance = {"action": "accept", "content": {}}
                self._store_replies(token, {"action": "decline"}, acceptance)
            case "item/tool/requestUserInput":
                return WriteInput(_encode_result(request_id, {"answers": {}}))
            case _:
                error = {"code": METHOD_NOT_FOUND, "message": f"corral does not offer {method}"}
                return WriteInput(encode_line({"id": request_id, "error": error}))
        if self.setup.mode == "llm":  # some models keep their tool for patches
            return WriteInput(self.encode_permission_response(token, False))
        reason = request.reason or get_string(params.reason)
        return replace(request, reason=reason, cwd=get_string(params.cwd))

    def _parse_command_request(
        self, token: str, call_id: str, params: CodexParams
    ) -> PermissionRequested:
        reason = get_string(params.reason) or ""
        forced = params.kind == "humanCommand" or "` requires approval" in reason  # from a rule
        is_confined = self.confined_calls.pop(call_id, None)
        is_retry = get_name(params.approval_id).startswith("sandbox-retry:")
        leaves_sandbox = is_retry or bool(self.sandbox and not is_confined)
        call = messages.build_command_call(call_id, params.command, params.cwd)
        if host := get_name(params.network_approval_context, "host"):
            call = ToolCall(call_id, f"Connect to {host}", "fetch", name="network")
            leaves_sandbox = True
        elif (extra := params.additional_permissions) and is_shallow([extra]):
            reason = f"With {msgspec.json.encode(extra).decode()}. {reason}".strip()
            leaves_sandbox = True
        elif leaves_sandbox and is_confined is None and not params.approval_id:
            reason = f"{_NO_HOOK_REASON} {reason}".strip()
        return PermissionRequested(
            token, call, reason=reason, leaves_sandbox=leaves_sandbox, forced=forced
        )

    def _store_replies(self, token: str, denial: object, approval: object) -> None:
        replies = (msgspec.json.encode(denial), msgspec.json.encode(approval))
        put_bounded(self.replies, token, replies, MAX_OPEN_CALLS)


def _encode_result(request_id: object, result: object) -> bytes:
    return encode_line({"id": request_id, "result": result})
