"""The adapter for Claude Code: one process that takes many prompts over stream-json."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any
lazy import glob

import msgspec
from msgspec import field
from msgspec.structs import replace

from corral.actors.providers import claude_messages as messages
from corral.actors.providers import claude_settings, errors, mcp_servers
from corral.actors.providers.adapter import PromptInput
from corral.actors.providers.claude_messages import ClaudeFrame, StreamEvent
from corral.actors.providers.events import (
    NotReady,
    PermissionWithdrawn,
    Plan,
    ProviderEvent,
    Ready,
    TextChunk,
    ToolCall,
    ToolResult,
    TurnEnded,
    UsageReport,
    WriteInput,
    hash_content,
    is_cost,
)
from corral.actors.providers.history_file import HistoryFile
from corral.actors.providers.json_lines import LineReader, encode_line
from corral.actors.providers.json_values import get_field, get_list, get_name, get_string
from corral.actors.providers.native import NativeAdapter, parse_count, parse_token, sum_usage
from corral.actors.providers.output_schemas import parse_claude_schema
from corral.actors.providers.reset_times import parse_claude_reset
from corral.protocol.api.codec import is_shallow
from corral.protocol.api.errors import ErrorCode
from corral.protocol.redaction import Unredacted

MAX_RECENT_CALLS = 16
MAX_PLAN_ENTRIES = 50
MAX_OUTPUT_ATTEMPT_CHARS = 16_000
_OUTPUT_TOOL = "StructuredOutput"
_CALL_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)
_MODEL_COUNTS = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
_reader = LineReader(ClaudeFrame)


class Claude(NativeAdapter, tag="claude"):
    """A turn ends when `pending_prompts` is empty and Claude reports that it is idle.

    A `result` is not enough: a steer can get its own, and sub-agents keep running after it.
    """

    session_id: Unredacted[str] = ""
    request_count: int = field(default=0, name="requests")
    pending_prompts: tuple[str, ...] = field(default=(), name="waiting")  # their uuids
    busy: bool = False
    api_error: str = ""
    # The latest message that arrived as deltas, which Claude then repeats whole.
    streamed_message_id: str = field(default="", name="streamed")
    recent_calls: tuple[str, ...] = ()  # ids of unstreamed messages, so that each counts once
    billed: UsageReport = UsageReport()  # the sum of this turn's `result` frames
    unbilled: UsageReport = UsageReport()  # the model calls since the latest `result`
    streaming: UsageReport = UsageReport()  # the model call in progress
    plan: dict[str, dict[str, str]] = field(default_factory=dict)
    # The part of the next `result` that was reported for an earlier turn.
    already_reported: UsageReport = field(default=UsageReport(), name="reported_earlier")
    hook_stop_reason: str = ""
    command_error: str = ""  # why a slash command has failed
    has_sandbox: bool = False
    ask_patterns: tuple[str, ...] = ()
    config_directory: str = ""
    state_changed_at: str = ""  # by Claude's clock
    handshake_index: int = 0  # of the request that awaits its response
    schema_hash: str | None = None  # of the schema that this process enforces in every turn
    output_attempt: str = ""  # the latest input of _OUTPUT_TOOL

    @classmethod
    def can_enforce_schema(cls, schema: str) -> bool:
        return parse_claude_schema(schema) is not None

    def build_arguments(self) -> tuple[str, ...]:
        return claude_settings.build_arguments(self.setup)

    def build_variables(self) -> dict[str, str | None]:
        return {"CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS": "1"}

    def start_handshake(self) -> Iterator[ProviderEvent]:
        self.session_id = self.setup.resume or ""
        self.schema_hash = _hash_schema(self.setup.schema)
        yield WriteInput(self._encode_request(**claude_settings.list_requests(self.setup)[0]))

    def needs_restart(self, prompt: PromptInput) -> bool:
        return _hash_schema(prompt.schema) != self.schema_hash

    def encode_prompt(self, prompt: PromptInput, turn_id: str) -> bytes:
        if not self.prompted:
            self.billed = UsageReport()
            self.already_reported = sum_usage(self.unbilled, self.streaming)
        self.prompted, self.pending_prompts = True, (*self.pending_prompts, turn_id)
        frame = {
            "type": "user",
            "uuid": turn_id,
            "message": {"role": "user", "content": messages.build_content(prompt)},
        }
        return encode_line(frame if prompt.expand else {**frame, "client_composed": True})

    def encode_steer(self, text: str, turn_id: str, expand: bool = False) -> bytes:
        return self.encode_prompt(PromptInput(text, expand), turn_id)

    def encode_interrupt(self) -> bytes:
        # Without `cancel_queued`, an interrupt right after a prompt is acknowledged but ignored.
        return self._encode_request(subtype="interrupt", cancel_queued=True)

    def encode_permission_response(self, token: str, allow: bool | None) -> bytes:
        denial = {"behavior": "deny", "message": "Permission for this call was not given."}
        decision = {"behavior": "allow"} if allow else denial
        return _encode_response("success", msgspec.json.decode(token), response=decision)

    def get_history_file(self) -> HistoryFile | None:
        if self.busy or not (self.config_directory and self.session_id):
            return None
        if self.setup.fork and self.session_id == self.setup.resume:
            return None  # that file is the original's; the copy is saved at its first prompt
        directory, name = glob.escape(self.config_directory), glob.escape(self.session_id)
        pattern = f"{directory}/projects/*/{name}.jsonl"
        return HistoryFile(pattern, ("user", "assistant"), self.state_changed_at)

    def parse_output(self, data: bytes) -> Iterator[ProviderEvent]:
        yield from self._join_unprompted_turn()
        for frame in _reader.read(data):
            if isinstance(frame, str):
                yield TextChunk("log", frame)
            elif isinstance(event := frame.event, StreamEvent):
                if frame.parent_tool_use_id:
                    continue  # a sub-agent's messages also arrive whole
                if event.delta and type(text := event.delta.text) is str and text:
                    if self.text_message_id != self.streamed_message_id:
                        yield from self._start_message(self.streamed_message_id)
                    yield TextChunk("text", text)
                else:
                    yield from self._handle_stream_event(event)
            else:
                yield from self._handle_frame(frame)
                if (self.prompted or self.unprompted) and not (self.pending_prompts or self.busy):
                    yield from self._finish_turn(frame)

    def _encode_request(self, **request: object) -> bytes:
        self.request_count += 1
        frame = {"type": "control_request", "request_id": str(self.request_count)}
        return encode_line({**frame, "request": request})

    def _handle_frame(self, frame: ClaudeFrame) -> Iterator[ProviderEvent]:
        match frame.type:
            case "assistant":
                yield from self._handle_assistant(frame)
            case "user":
                for block in get_list(frame.message, "content"):
                    if get_field(block, "type") == "tool_result":
                        yield messages.parse_tool_result(block)
                yield from self._update_plan(frame.tool_use_result)
            case "system":
                yield from self._handle_system(frame)
            case "result":
                yield from self._handle_result(frame)
            case "rate_limit_event":
                self.limit_reset_at = parse_claude_reset(frame.rate_limit_info)
            case "command_lifecycle" if frame.state in ("cancelled", "discarded", "refused"):
                self._discard_prompts([frame.command_uuid])
            case "command_lifecycle" if frame.state == "completed":
                self._complete_prompts([frame.command_uuid])
            case "control_request":
                yield self._handle_request(frame)
            case "control_cancel_request":
                yield PermissionWithdrawn(parse_token(frame.request_id))
            case "control_response" if self.ready:
                self._discard_prompts(get_list(frame.response, "response", "cancelled"))
                if rules := get_list(frame.response, "response", "state", "rules"):
                    self.ask_patterns = messages.get_ask_patterns(rules)
            case "control_response" if get_field(frame.response, "subtype") == "success":
                yield from self._continue_handshake(get_field(frame.response, "response"))
            case "control_response":
                detail = get_string(frame.response, "error") or ""
                yield NotReady(errors.build_error(ErrorCode.START_FAILED, detail))

    def _continue_handshake(self, response: Any) -> Iterator[ProviderEvent]:
        request, *remaining = claude_settings.list_requests(self.setup)[self.handshake_index :]
        if request["subtype"] == "initialize":
            self.has_sandbox = get_field(response, "sandbox_enabled") is True
            if styles_directory := get_string(response, "user_output_styles_dir"):
                self.config_directory = str(PurePosixPath(styles_directory).parent)
        if error := claude_settings.check_response(self.setup, request["subtype"], response):
            yield NotReady(error)
        elif remaining:
            self.handshake_index += 1
            sets_servers = remaining[0]["subtype"] == claude_settings.SET_SERVERS
            needs_servers = sets_servers and mcp_servers.needs_secrets(self.setup)
            yield WriteInput(self._encode_request(**remaining[0]), needs_servers)
        else:
            yield from self._finish_handshake()

    def _finish_handshake(self) -> Iterator[ProviderEvent]:
        self.ready = True
        if self.setup.mode != "llm":
            yield WriteInput(self._encode_request(subtype="list_permission_rules"))
        yield Ready(self.session_id)  # a new conversation has no id before its first prompt

    def _handle_request(self, frame: ClaudeFrame) -> ProviderEvent:
        request, token = frame.request, parse_token(frame.request_id)
        if get_field(request, "subtype") == "can_use_tool":
            return messages.parse_permission_request(
                token, request, self.has_sandbox, self.ask_patterns
            )
        error = f"corral does not offer {get_name(request, 'subtype')}"
        return WriteInput(_encode_response("error", msgspec.json.decode(token), error=error))

    def _handle_system(self, frame: ClaudeFrame) -> Iterator[ProviderEvent]:
        match frame.subtype:
            case "init" if self.ready:
                self.model = get_name(frame.model) or self.model
                if get_name(frame.session_id) not in ("", self.session_id):
                    self.session_id = get_name(frame.session_id)
                    yield Ready(self.session_id)
                yield from self._start_unprompted_turn()
            case "session_state_changed":
                self.busy = frame.state != "idle"
                self.state_changed_at = get_name(frame.written_at)
            case "informational" if frame.prevent_continuation:
                reason = get_string(frame.content) or ""
                self._record_hook_stop(reason.partition("\n\nOriginal prompt: ")[0].strip())
            case "hook_response":
                reason = errors.parse_claude_hook_output(frame.stdout)
                self.hook_stop_reason = reason or self.hook_stop_reason
            case "status" if frame.compact_error:
                self.command_error = get_name(frame.compact_error)
            case "api_retry":
                retry = errors.parse_claude_retry(
                    frame.error, frame.error_status, frame.retry_delay_ms
                )
                attempt = parse_count(frame.attempt)
                yield from self._handle_retry(retry.problem, attempt, retry.delay_s)

    def _handle_stream_event(self, event: StreamEvent) -> Iterator[ProviderEvent]:
        if event.type == "message_start":
            self.streamed_message_id, self.has_output = get_name(event.message, "id"), True
            self.unbilled = sum_usage(self.unbilled, self.streaming)
            self.streaming = self._parse_usage(get_field(event.message, "usage"), _CALL_COUNTS)
            yield from self._report_usage(self.streaming)
        elif event.type == "message_delta":
            # `event.usage` has running totals, and may omit some.
            previous = msgspec.structs.astuple(self.streaming)[:4]
            current = msgspec.structs.astuple(self._parse_usage(event.usage, _CALL_COUNTS))[:4]
            self.streaming = UsageReport(*map(max, previous, current, strict=True))
            yield from self._report_usage(self.streaming)
        elif event.delta and (thought := get_string(event.delta.thinking)):
            yield TextChunk("thought", thought)

    def _handle_assistant(self, frame: ClaudeFrame) -> Iterator[ProviderEvent]:
        """Handle one block of a message. An API error is also a message, repeated in `result`."""
        if frame.error:
            self.api_error = self.api_error if frame.parent_tool_use_id else get_name(frame.error)
            return
        if kind := get_name(frame.local_command_outcome, "kind"):
            self.command_error = kind
        message_id = get_name(frame.message, "id")
        is_unstreamed = message_id != self.streamed_message_id
        for block in get_list(frame.message, "content"):
            text = get_string(block, "text") if is_unstreamed else None
            thought = get_string(block, "thinking") if is_unstreamed else None
            if get_field(block, "type") == "tool_use":
                self.text_message_id = None
                if self.schema_hash and block.get("name") == _OUTPUT_TOOL:
                    attempt = _format_output(block.get("input"))
                    self.output_attempt = attempt[:MAX_OUTPUT_ATTEMPT_CHARS]
                yield messages.parse_tool_call(*map(block.get, ("id", "name", "input")))
            elif text and not frame.parent_tool_use_id:
                if self.text_message_id != message_id:
                    yield from self._start_message(message_id)
                yield TextChunk("text", text)
            elif thought_text := text or thought:
                yield TextChunk("thought", thought_text)
        if is_unstreamed and message_id not in self.recent_calls:
            self.recent_calls = (*self.recent_calls[1 - MAX_RECENT_CALLS :], message_id)
            call = self._parse_usage(get_field(frame.message, "usage"), _CALL_COUNTS)
            self.unbilled, self.has_output = sum_usage(self.unbilled, call), True
            yield from self._report_usage(call)

    def _update_plan(self, result: Any) -> Iterator[ProviderEvent]:
        """Follow the task list through the results of TaskCreate, TaskUpdate and TodoWrite."""
        plan = self.plan
        task_id = get_name(result, "taskId")
        if subject := get_name(result, "task", "subject"):
            status = get_name(result, "task", "status") or "pending"
            plan[get_name(result, "task", "id")] = {"content": subject, "status": status}
        elif task_id in plan and (status := get_name(result, "statusChange", "to")):
            plan[task_id] = plan[task_id] | {"status": status}
        elif todos := get_list(result, "newTodos"):
            plan = {
                str(index): {name: get_name(todo, name) for name in ("content", "status")}
                for index, todo in enumerate(todos)
            }
        else:
            return
        entries = [(task, entry) for task, entry in plan.items() if entry["status"] != "deleted"]
        self.plan = dict(entries[-MAX_PLAN_ENTRIES:])
        yield Plan(list(self.plan.values()))

    def _handle_result(self, frame: ClaudeFrame) -> Iterator[ProviderEvent]:
        if not self.ready:
            code = ErrorCode.CANNOT_RESUME if self.setup.resume else ErrorCode.START_FAILED
            yield NotReady(errors.build_error(code, errors.get_claude_detail(frame)))
            return
        if not (self.prompted or self.unprompted):
            return
        yield from self._record_outcome(frame)
        if frame.user_message_uuids is None and not self.busy:
            self.pending_prompts = ()  # this version reports neither prompt uuids nor its state
        self._complete_prompts(get_list(frame.user_message_uuids))
        # The frame's other totals cover the whole session, and decrease after a kill.
        by_model = frame.model_usage_since_last_result
        if by_model and isinstance(by_model, dict):
            usage = sum_usage(*map(self._parse_model_usage, by_model.values()))
            self.billed = sum_usage(self.billed, _subtract_usage(usage, self.already_reported))
            self.unbilled = self.streaming = self.already_reported = UsageReport()
            yield from self._report_usage()

    def _record_outcome(self, result: ClaudeFrame) -> Iterator[ProviderEvent]:
        self.outcome = errors.parse_claude_result(result, self.api_error)
        if result.terminal_reason in errors.CLAUDE_HOOK_TERMINAL_REASONS:
            self._record_hook_stop(self.hook_stop_reason or result.terminal_reason)
        elif result.subtype == "error_max_structured_output_retries":
            self.outcome = TurnEnded()  # the session's validation gives the error and the feedback
            yield from self._replace_answer(self.output_attempt)
        elif result.structured_output is not None:
            yield from self._replace_answer(_format_output(result.structured_output))
        elif result.terminal_reason is None and self.command_error:
            detail = errors.get_claude_detail(result) or self.command_error
            self.outcome = TurnEnded(errors.build_error(ErrorCode.AGENT_ERROR, detail))
        elif (command := get_name(result.local_command)) and not result.result:
            # Otherwise nothing would show that a silent command such as /clear has run.
            yield ToolCall(get_name(result.uuid), f"/{command}", "other")
            yield ToolResult(get_name(result.uuid), "completed")
        self.api_error = self.hook_stop_reason = self.command_error = self.output_attempt = ""

    def _replace_answer(self, text: str) -> Iterator[ProviderEvent]:
        yield from self._start_message(_OUTPUT_TOOL)
        yield TextChunk("text", text or "(no structured output)")

    def _complete_prompts(self, uuids: list[Any]) -> None:
        self.pending_prompts = tuple(uuid for uuid in self.pending_prompts if uuid not in uuids)

    def _discard_prompts(self, uuids: list[Any]) -> None:
        """A prompt that is canceled before it starts gets no result."""
        if any(uuid in uuids for uuid in self.pending_prompts) and not self.outcome.problem:
            self.outcome = errors.INTERRUPTED
        self._complete_prompts(uuids)

    def _finish_turn(self, frame: ClaudeFrame) -> Iterator[ProviderEvent]:
        if self.prompted or frame.type == "result" or frame.subtype == "session_state_changed":
            self.billed = self.unbilled = self.streaming = self.already_reported = UsageReport()
            yield from self._end_turn()

    def _parse_usage(self, usage: Any, names: tuple[str, ...]) -> UsageReport:
        uncached, output, cache_read, cache_write = self._parse_counts(usage, *names)
        return UsageReport(uncached + cache_read + cache_write, output, cache_read, cache_write)

    def _parse_model_usage(self, usage: Any) -> UsageReport:
        """Ignore the price that Claude estimates for a model that it does not know."""
        cost = get_field(usage, "costUSD")
        is_priced = is_cost(cost) and get_field(usage, "costBasis") != "unknown"
        report = self._parse_usage(usage, _MODEL_COUNTS)
        return replace(report, cost_usd=float(cost) if is_priced else None)

    def _report_usage(self, call: UsageReport | None = None) -> Iterator[ProviderEvent]:
        """`call` is the one model call that accounts for the increase, if there is one."""
        pending = _subtract_usage(sum_usage(self.unbilled, self.streaming), self.already_reported)
        usage = sum_usage(self.billed, pending, model=self.model)
        if usage.input_tokens or usage.output_tokens:
            yield replace(usage, call_input_tokens=call.input_tokens if call else None)


def _hash_schema(schema: str | None) -> str | None:
    return hash_content(schema) if schema and Claude.can_enforce_schema(schema) else None


def _format_output(value: Any) -> str:
    return msgspec.json.encode(value).decode() if is_shallow([value]) else ""


def _subtract_usage(usage: UsageReport, part: UsageReport) -> UsageReport:
    """`part` has no cost of its own, so the cost is divided in proportion to the tokens."""
    if not (part.input_tokens or part.output_tokens):
        return usage
    counts = zip(msgspec.structs.astuple(usage)[:4], msgspec.structs.astuple(part)[:4], strict=True)
    inputs, outputs, reads, writes = (max(count - excluded, 0) for count, excluded in counts)
    share = (inputs + outputs) / max(usage.input_tokens + usage.output_tokens, 1)
    return UsageReport(inputs, outputs, reads, writes, usage.cost_usd and usage.cost_usd * share)


def _encode_response(subtype: str, request_id: Any, **members: object) -> bytes:
    response = {"subtype": subtype, "request_id": request_id, **members}
    return encode_line({"type": "control_response", "response": response})
