"""The adapter for the Agent Client Protocol (ACP), version 1."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import field
from msgspec.structs import replace

from corral.actors.providers import (
    acp_client,
    acp_copilot,
    acp_options,
    acp_prompts,
    acp_qwen,
    acp_traits,
    delegation,
    errors,
)
from corral.actors.providers.acp_copilot import CopilotTurn
from corral.actors.providers.acp_messages import AcpFrame, AcpParams, SessionUpdate, encode_frame
from corral.actors.providers.acp_options import EffortOption, find_config_option
from corral.actors.providers.acp_steering import Steering
from corral.actors.providers.acp_tools import ToolTracker
from corral.actors.providers.acp_usage import UsageMeter
from corral.actors.providers.adapter import PromptInput, ProviderAdapter
from corral.actors.providers.events import (
    NewAnswer,
    NotReady,
    PermissionWithdrawn,
    Plan,
    ProviderEvent,
    Ready,
    Retrying,
    ServiceRequested,
    TextChunk,
    TurnEnded,
    WriteInput,
)
from corral.actors.providers.history_file import HistoryFile
from corral.actors.providers.json_lines import LineReader, encode_token
from corral.actors.providers.json_values import (
    get_field,
    get_list,
    get_name,
    get_string,
    join_strings,
)
from corral.actors.providers.mcp_servers import needs_secrets
from corral.actors.providers.services import Refused, ServiceResult
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.mcp_servers import decode_mcp_config
from corral.protocol.api.version import RELEASE
from corral.protocol.redaction import Unredacted

PROTOCOL_VERSION = 1
METHOD_NOT_FOUND = -32601
# Never "allow_always": the agent would stop asking, also in later turns.
_OPTION_KINDS = ("allow_once", "reject_once", "reject_always")
MAX_DENIAL_PROMPTS = 20  # in one turn
_DENIAL_PROMPT = (
    "That request was denied automatically, because no user is present. Do not repeat it. "
    "Continue the task with the actions that are allowed, and then report what is left undone."
)
_REOPEN_METHODS = ("session/load", "session/resume", "session/fork")
_reader = LineReader(AcpFrame)


class Acp(ProviderAdapter, tag="acp", omit_defaults=True):
    session_id: Unredacted[str | None] = None
    # The method of corral's one unanswered request.
    pending_method: Unredacted[str | None] = field(default=None, name="awaited")
    request_id: int = 0
    # The methods and parameters still to send before `Ready`.
    setup_requests: list[tuple[str, dict[str, Any]]] = field(default_factory=list, name="agenda")
    remaining_denial_prompts: int = 0  # each continues a turn that the agent ended at a denial
    # The option ids of each open permission request, by token and then by kind.
    permission_options: dict[str, dict[str, str]] = field(default_factory=dict, name="offers")
    is_open: bool = False
    is_resumable: bool = False
    ignores_end_of_input: bool = False
    meter: UsageMeter = field(default_factory=UsageMeter)
    tools: ToolTracker = field(default_factory=ToolTracker)
    agent_name: Unredacted[str | None] = None  # `agentInfo.name`
    mode: str | None = None  # the session mode, if corral has selected one
    message_id: Unredacted[str | None] = None  # the id of the latest text chunk's message
    # The id of the latest error message that Claude Code sends as text.
    error_message_id: Unredacted[str | None] = None
    prompt_capabilities: Unredacted[tuple[str, ...]] = ()
    steering: Steering | None = None  # if the agent advertises it
    skills: tuple[str, ...] | None = None  # once an agent that expands them has listed them
    needs_effort: bool = False  # `setup.effort` is still to be selected
    effort_option: EffortOption | None = None
    # State of the running turn:
    expand: bool = False
    notice: str | None = None  # the latest error that codex-acp sent as text
    hook_stop_reason: str = ""
    pending_error: ErrorInfo | None = None  # replaces `end_turn` unless the model continues
    copilot_turn: CopilotTurn | None = None

    def build_arguments(self) -> tuple[str, ...]:
        return acp_options.build_arguments(self.setup)

    def build_variables(self) -> dict[str, str | None]:
        return acp_traits.build_variables(self.setup)

    def start_handshake(self) -> Iterator[ProviderEvent]:
        self.session_id = self.setup.resume
        self.needs_effort = bool(self.setup.effort)
        self.meter.billed_cost = self.setup.previous_total_cost if self.setup.resume else 0
        tools = acp_client.CAPABILITIES if self._has_client_tools else {}
        params = {
            "protocolVersion": PROTOCOL_VERSION,
            "clientCapabilities": {
                **tools,
                "session": {"tokenUsage": {}, "notices": {}},
                "_meta": acp_copilot.CLIENT_META,
            },
            "clientInfo": {"name": "corral", "version": RELEASE},
        }
        yield WriteInput(self._encode_request("initialize", params))

    def encode_prompt(self, prompt: PromptInput, turn_id: str) -> bytes:
        self.meter.reset()
        self.expand = prompt.expand
        self.remaining_denial_prompts = MAX_DENIAL_PROMPTS if prompt.continues_after_denial else 0
        if self.steering:
            self.steering.is_interrupted = False
        return self._encode_blocks(acp_prompts.build_blocks(prompt, self._traits, self.skills))

    def check_prompt(self, prompt: PromptInput) -> ErrorInfo | None:
        return acp_prompts.check_attachments(prompt, self._traits, self.prompt_capabilities)

    def needs_restart(self, prompt: PromptInput) -> bool:
        return self.agent_name == acp_traits.CLAUDE and prompt.expand != self.setup.expand

    def can_resume(self) -> bool:
        return self.is_resumable

    def can_steer(self) -> bool:
        return self.steering is not None

    def encode_steer(self, text: str, turn_id: str, expand: bool = False) -> bytes:
        assert self.steering
        traits = self._traits
        if self.agent_name == acp_traits.CLAUDE and self.setup.expand:  # for the whole process
            traits = replace(traits, expands_last_block=True)
        blocks = acp_prompts.build_blocks(PromptInput(text, expand), traits, self.skills)
        return self.steering.encode_request(self.session_id, blocks)

    def encode_interrupt(self) -> bytes:
        self.remaining_denial_prompts = 0
        if self.steering:
            self.steering.is_interrupted = True
        return encode_frame(method="session/cancel", params={"sessionId": self.session_id})

    def encode_permission_response(self, token: str, allow: bool | None) -> bytes:
        """The outcome is `cancelled` if `allow` is None or the request has no matching option."""
        request_id, options = msgspec.json.decode(token), self.permission_options.pop(token, {})
        kinds = () if allow is None else _OPTION_KINDS[:1] if allow else _OPTION_KINDS[1:]
        option = next((options[kind] for kind in kinds if kind in options), None)
        if allow is False:
            self.pending_error = errors.DENIED
        selection = {"outcome": "selected", "optionId": option}
        outcome = {"outcome": "cancelled"} if option is None else selection
        return encode_frame(id=request_id, result={"outcome": outcome})

    def encode_service_response(self, token: str, outcome: ServiceResult) -> bytes:
        if isinstance(outcome, Refused) and outcome.reason == "denied":
            self.pending_error = errors.DENIED
        return acp_client.encode_response(msgspec.json.decode(token), outcome)

    def exits_at_end_of_input(self) -> bool:
        return not self.ignores_end_of_input

    def get_history_file(self) -> HistoryFile | None:
        return acp_traits.get_history_file(self.agent_name, self.session_id or "")

    def get_total_cost(self) -> float | None:
        meter = self.meter
        return meter.billed_cost if meter.total_cost is None else meter.total_cost

    def parse_output(self, data: bytes) -> Iterator[ProviderEvent]:
        for message in _reader.read(data):
            if isinstance(message, str):
                yield TextChunk("log", message)
            elif message.method is None:
                if message.id == self.request_id and self.pending_method:
                    yield from self._handle_response(message)
                elif self.steering and message.id in self.steering.unanswered:
                    self.steering.record_response(message)
                    yield from self._advance_turn(self.steering.pop_next_step())
            elif message.id is not None:
                yield self._handle_request(message, message.method)
            elif isinstance(params := message.params, AcpParams):
                if isinstance(params.update, SessionUpdate):
                    yield from self._parse_update(params.update)
                elif message.method == "$/cancel_request":
                    yield PermissionWithdrawn(
                        encode_token(params.request_id), requires_response=True
                    )
                elif message.method == "_claude/sdkMessage":
                    yield from self._handle_claude_message(params.message)
                elif message.method == acp_copilot.EVENT_METHOD and self.copilot_turn:
                    yield from self.copilot_turn.parse_event(params, self.meter)
                elif message.method == acp_qwen.RETRY_METHOD:
                    yield from acp_qwen.parse_retry(params)

    @property
    def _traits(self) -> acp_traits.Traits:
        return acp_traits.get_traits(self.agent_name)

    @property
    def _is_codex_sandbox_imposed(self) -> bool:
        """Whether codex-acp's sandbox is on only because corral has selected the prompting mode."""
        is_default_mode = self.mode == self._traits.prompting_mode and not self.setup.profile.mode
        return self.agent_name == acp_traits.CODEX and is_default_mode

    @property
    def _has_client_tools(self) -> bool:
        return self.setup.mode == "agent" and self.setup.profile.client_tools

    def _encode_request(self, method: str, params: object) -> bytes:
        self.request_id, self.pending_method = self.request_id + 1, method
        return encode_frame(id=self.request_id, method=method, params=params)

    def _encode_blocks(self, blocks: list[acp_prompts.Block]) -> bytes:
        self.hook_stop_reason = ""
        self.notice = self.pending_error = None
        if self.agent_name == acp_traits.COPILOT:
            self.copilot_turn = CopilotTurn()
        params = {"sessionId": self.session_id, "prompt": blocks}
        return self._encode_request("session/prompt", params)

    # Responses to corral's requests

    def _handle_response(self, message: AcpFrame) -> Iterator[ProviderEvent]:
        method, self.pending_method = self.pending_method, None
        if method == "session/prompt":
            if not self.copilot_turn:
                yield from self.meter.record_result(message.result)
            self.tools.details.clear()
            yield from self._advance_turn(self._select_next_step(self._parse_turn_end(message)))
        elif message.error is not None:
            code = ErrorCode.CANNOT_RESUME if method in _REOPEN_METHODS else ErrorCode.START_FAILED
            error = acp_options.parse_option_error(self.setup, message.error)
            yield NotReady(error or errors.parse_acp_error(message.error, code, f"{method} failed"))
        elif method == "initialize":
            yield self._queue_session_requests(message.result) or self._continue_handshake()
        elif method == "session/list":
            yield self._find_session(message.result) or self._continue_handshake()
        else:
            if method in ("session/new", "session/fork"):
                self.session_id = get_string(message.result, "sessionId")
            if method in ("session/new", *_REOPEN_METHODS):
                yield from self._queue_settings(message.result)
            if self.needs_effort and (options := get_field(message.result, "configOptions")):
                self.effort_option = acp_options.parse_effort_option(options)
            yield self._continue_handshake()

    def _select_next_step(self, turn_end: TurnEnded) -> TurnEnded | list[acp_prompts.Block] | None:
        is_denial = turn_end.interrupted and self.pending_error == errors.DENIED
        if is_denial and self.remaining_denial_prompts:
            self.remaining_denial_prompts -= 1
            return acp_prompts.build_blocks(PromptInput(_DENIAL_PROMPT), self._traits, self.skills)
        if self.steering is None:
            return turn_end
        self.steering.turn_end = turn_end
        return self.steering.pop_next_step()

    def _advance_turn(
        self, step: TurnEnded | list[acp_prompts.Block] | None
    ) -> Iterator[ProviderEvent]:
        if isinstance(step, TurnEnded):
            self.meter.reset()
            yield step
        elif step:  # the agent's own turn has ended at a denial, or before these steers arrived
            self.meter.continue_turn()
            yield NewAnswer()
            yield WriteInput(self._encode_blocks(step))

    def _parse_turn_end(self, message: AcpFrame) -> TurnEnded:
        if message.error is not None:
            return errors.parse_acp_failure(message.error, self.notice, self._traits.retains_prompt)
        turn_end = errors.parse_acp_stop_reason(message.result)
        if self.copilot_turn and not turn_end.problem:
            turn_end = self.copilot_turn.turn_end or turn_end
        if turn_end.problem or not self.pending_error:
            return turn_end
        # `interrupted` makes the session name the denied request in the error.
        return TurnEnded(self.pending_error, interrupted=self.pending_error == errors.DENIED)

    def _continue_handshake(self) -> ProviderEvent:
        if self.setup_requests:
            method, params = self.setup_requests.pop(0)
            needs_servers = "mcpServers" in params and needs_secrets(self.setup)
            return WriteInput(self._encode_request(method, params), needs_servers)
        if self.session_id is None:
            return NotReady(errors.build_error(ErrorCode.START_FAILED, "no sessionId"))
        if self.needs_effort:
            return self._select_effort()
        self.is_open = True
        self.meter.reset()  # the cost of replayed history belongs to no turn
        return Ready(self.session_id)

    def _find_session(self, page: Any) -> NotReady | None:
        """`page` lists the sessions of this directory."""
        session_ids = (get_field(session, "sessionId") for session in get_list(page, "sessions"))
        if self.session_id in session_ids:
            return None
        if not (cursor := get_string(page, "nextCursor")):
            return NotReady(
                acp_options.FORK_DIRECTORY_ERROR
                if self.setup.fork
                else acp_options.RESUME_DIRECTORY_ERROR
            )
        self.setup_requests.insert(0, ("session/list", {"cwd": self.setup.cwd, "cursor": cursor}))
        return None

    def _select_effort(self) -> ProviderEvent:
        """This is the last setting, because the model determines the levels."""
        effort, option = self.setup.effort, self.effort_option
        self.needs_effort, self.effort_option = False, None
        if not (option and effort in option.levels):
            return NotReady(acp_options.build_effort_error(effort, option))
        params = {"sessionId": self.session_id, "configId": option.id, "value": effort}
        return WriteInput(self._encode_request("session/set_config_option", params))

    def _get_mcp_transports(self) -> tuple[str, ...]:
        return self.setup.profile.mcp_transports if self.setup.mode == "agent" else ()

    def _queue_session_requests(self, result: Any) -> NotReady | None:
        if (version := get_field(result, "protocolVersion")) != PROTOCOL_VERSION:
            message = f"The agent uses ACP version {version!s:.20}, but corral supports only 1."
            return NotReady(ErrorInfo(ErrorCode.START_FAILED, message))
        self.agent_name = get_string(result, "agentInfo", "name")
        self.ignores_end_of_input = self._traits.ignores_end_of_input
        expected_name = acp_traits.get_expected_agent_name(self.setup.profile.program)
        if self.setup.untrusted and self._traits.trusts_project:
            return NotReady(acp_traits.TRUSTS_PROJECT)
        if self.setup.has_untrusted_settings and self.agent_name != expected_name:
            message = (
                f"The pull request changes agents' settings, which {self.agent_name!r:.99} may "
                f"load. Use {expected_name}, or review them and add --trust."
            )
            return NotReady(ErrorInfo(ErrorCode.UNTRUSTED_SETTINGS, message))
        profile, capabilities = self.setup.profile, get_field(result, "agentCapabilities")
        for transport in self._get_mcp_transports():
            if transport != "stdio" and not get_field(capabilities, "mcpCapabilities", transport):
                message = f"The agent does not support MCP over {transport}. Correct config.toml."
                return NotReady(ErrorInfo(ErrorCode.START_FAILED, message))
        if error := acp_options.check_capabilities(self.setup, capabilities, self._traits):
            return NotReady(error)
        self.prompt_capabilities = tuple(
            name
            for name in ("image", "embeddedContext")
            if get_field(capabilities, "promptCapabilities", name)
        )
        if get_field(result, "_meta", "steering", "supported") is True:
            self.steering = Steering()
        if profile.auth_method:
            self.setup_requests.append(("authenticate", {"methodId": profile.auth_method}))
        servers = acp_client.format_mcp_servers(decode_mcp_config(self.setup.mcp_config))
        params = {
            "cwd": self.setup.cwd,
            "mcpServers": delegation.build_acp_servers(self.setup.delegation) + servers,
            **acp_options.build_session_params(self.setup),
            **acp_traits.build_session_meta(self.agent_name, self.setup),
        }
        can_load = bool(get_field(capabilities, "loadSession"))
        self.is_resumable = (
            can_load or get_field(capabilities, "sessionCapabilities", "resume") is not None
        )
        is_foreign = self.setup.fork or self.setup.is_foreign
        if self.session_id and is_foreign and self._traits.binds_session_to_directory:
            self.setup_requests.append(("session/list", {"cwd": self.setup.cwd}))
        if self.session_id is None:
            self.setup_requests.append(("session/new", params))
        elif self.setup.fork:
            self.setup_requests.append(("session/fork", params | {"sessionId": self.session_id}))
        elif can_load:
            self.setup_requests.append(("session/load", params | {"sessionId": self.session_id}))
        elif self.is_resumable:
            self.setup_requests.append(("session/resume", params | {"sessionId": self.session_id}))
        else:
            message = "This provider cannot resume a conversation. Create a new agent."
            return NotReady(ErrorInfo(ErrorCode.CANNOT_RESUME, message))
        return None

    def _queue_settings(self, session: Any) -> Iterator[ProviderEvent]:
        """Config options have replaced the methods for models and modes, but not in all agents."""
        options = get_field(session, "configOptions")
        model, profile = self.setup.model, self.setup.profile
        legacy_model = get_string(session, "models", "currentModelId")
        self.meter.model = _get_current_model(options) or legacy_model
        if model and acp_options.has_model_flag(self.setup):
            self.meter.model = model
        elif model and model != self.meter.model:
            if option := get_string(find_config_option(options, "model"), "id"):
                self._queue_request("session/set_config_option", configId=option, value=model)
            elif get_field(session, "models"):
                self._queue_request("session/set_model", modelId=model)
            else:
                yield TextChunk("log", "The agent has no model option. RELAYFLOW_MODEL is set.\n")
            self.meter.model = model
        mode_option = get_string(find_config_option(options, "mode"), "id")
        self.mode = profile.mode or self._traits.prompting_mode
        if self.agent_name == acp_traits.GEMINI and self.setup.mcp_config:
            self._queue_request("session/set_mode", modeId=acp_traits.GEMINI_TRUSTED_MODE)
            self.mode = self.mode or get_string(session, "modes", "currentModeId") or "default"
        if self.mode and mode_option:
            self._queue_request("session/set_config_option", configId=mode_option, value=self.mode)
        elif self.mode:
            self._queue_request("session/set_mode", modeId=self.mode)
        for option, value in profile.options:
            self._queue_request("session/set_config_option", configId=option, value=value)
            if option == mode_option:
                self.mode = value
            if option == get_field(find_config_option(options, "model"), "id"):
                if model:
                    self.setup_requests.pop()  # --model overrides config.toml
                self.meter.model = model or value

    def _queue_request(self, method: str, **params: str) -> None:
        self.setup_requests.append((method, {"sessionId": self.session_id, **params}))

    # Requests and notifications from the agent

    def _handle_request(self, message: AcpFrame, method: str) -> ProviderEvent:
        params = message.params if isinstance(message.params, AcpParams) else AcpParams()
        token = encode_token(message.id)
        if method == "session/request_permission":
            self.permission_options[token] = options = {
                kind: name
                for option in reversed(get_list(params.options))
                if (kind := get_field(option, "kind")) in _OPTION_KINDS
                and (name := get_string(option, "optionId")) is not None
            }
            request = self.tools.parse_request(
                token, params, self.agent_name, self.mode, self.setup.cwd
            )
            if self.setup.sandboxed and self._is_codex_sandbox_imposed:
                request = replace(request, leaves_sandbox=False)  # corral's still confines it
            return replace(request, can_allow="allow_once" in options)
        if method in acp_client.METHODS and self._has_client_tools:
            service = acp_client.parse_service_request(method, params)
            if isinstance(service, Refused):
                return WriteInput(acp_client.encode_response(message.id, service))
            return ServiceRequested(token, service)
        error = {"code": METHOD_NOT_FOUND, "message": f"corral does not offer {method:.200}"}
        return WriteInput(encode_frame(id=message.id, error=error))

    def _parse_update(self, update: SessionUpdate) -> tuple[ProviderEvent, ...]:
        """Updates before `is_open` replay the history, which is already in the event log."""
        if update.session_update == "agent_message_chunk":
            return self._parse_text(update) if self.is_open else ()
        kind, usage = get_string(update.session_update), None
        if kind == "usage_update":
            self.meter.record_context_size(update.used)
            usage = self.meter.record_cost(update.cost)
        elif kind == "token_usage":
            usage = self.meter.record_call(update.usage, update.model)
        elif kind == "config_option_update":
            self.meter.model = _get_current_model(update.config_options) or self.meter.model
        elif kind == "available_commands_update" and self._traits.expands_skills:
            names = (get_name(command, "name") for command in get_list(update.available_commands))
            self.skills = tuple(name[1:] for name in names if name.startswith("$"))
        elif kind == "notice":
            return (TextChunk("log", join_strings("\n", update.title, update.description) + "\n"),)
        elif self.is_open:
            return self._parse_activity(kind, update)
        return (usage,) if usage and self.is_open else ()

    def _parse_text(self, update: SessionUpdate) -> tuple[ProviderEvent, ...]:
        # It runs for each chunk, so it calls no accessor of `json_values` in the usual case.
        text = update.content.get("text") if isinstance(update.content, dict) else None
        message_id = update.message_id if isinstance(update.message_id, str) else None
        if not (text and isinstance(text, str)):
            is_qwen = self.agent_name == acp_traits.QWEN
            return acp_qwen.record_usage(self.meter, update.meta) if is_qwen else ()
        if self.copilot_turn and self.copilot_turn.take_notice(text):
            return (TextChunk("log", f"{text}\n"),)
        if message_id is None and self.agent_name == acp_traits.CODEX and not self.expand:
            # The model's text always has an id. This is an error, or else a command's reply.
            self.notice = text.strip()[: errors.MAX_DETAIL_CHARS]
            return (TextChunk("log", text),)
        if message_id and message_id == self.error_message_id:
            return (TextChunk("log", f"{text}\n"),)
        if self.pending_error and not text.isspace():
            self._clear_pending_error()
        # Gemini marks the first chunk of a retry, which replaces the interrupted response.
        is_retry = update.meta is not None and get_field(update.meta, "reset") is True
        if is_retry or message_id not in (None, self.message_id):
            self.message_id = message_id
            return NewAnswer(), TextChunk("text", text)
        return (TextChunk("text", text),)

    def _parse_activity(self, kind: str | None, update: SessionUpdate) -> tuple[ProviderEvent, ...]:
        if kind == "agent_thought_chunk":
            text = get_string(update.content, "text")
            if text and self.agent_name == acp_traits.GEMINI:
                self.pending_error = errors.parse_gemini_retry(text) or self.pending_error
                if retry := errors.parse_gemini_thought(text):
                    return (retry,)
            return (TextChunk("thought", text),) if text else ()
        if kind == "session_info_update" and self.agent_name == acp_traits.CODEX:
            error = get_field(update.meta, "codex", "error")
            is_retry = get_field(error, "willRetry")
            return (Retrying(errors.parse_codex_error(error)),) if is_retry else ()
        if kind == "plan":
            entries = [
                {name: get_string(entry, name) or "" for name in ("content", "status")}
                for entry in get_list(update.entries)
            ]
            return (Plan(entries),)
        if kind == "tool_call" and not self._traits.stops_at_denial:
            self._clear_pending_error()
        return self.tools.parse_update(update) if kind in ("tool_call", "tool_call_update") else ()

    def _clear_pending_error(self) -> None:
        """Called when the model continues. A hook stop is final: its reason may follow as text."""
        if self.pending_error and self.pending_error.code != ErrorCode.PROMPT_BLOCKED:
            self.pending_error = None

    def _handle_claude_message(self, message: Any) -> Iterator[ProviderEvent]:
        if self.agent_name != acp_traits.CLAUDE:
            return
        if get_field(message, "subtype") == "api_retry":
            names = ("error", "error_status", "retry_delay_ms")
            yield errors.parse_claude_retry(*map(message.get, names))
        elif get_field(message, "error"):
            self.error_message_id = get_string(message, "message", "id")
        elif get_field(message, "subtype") == "hook_response":
            reason = errors.parse_claude_hook_output(get_field(message, "stdout"))
            self.hook_stop_reason = reason or self.hook_stop_reason
        elif not (self.pending_error and self.pending_error.code == ErrorCode.PROMPT_BLOCKED):
            error = errors.parse_claude_hook_stop(message, self.hook_stop_reason)
            self.pending_error = error or self.pending_error


def _get_current_model(options: Any) -> str | None:
    return get_string(find_config_option(options, "model"), "currentValue")
