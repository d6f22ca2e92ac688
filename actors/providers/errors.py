"""Classifies every vendor's errors and stop reasons as an `ErrorCode`, and words the message."""

import re
from typing import Any

import msgspec

from corral.actors.providers.claude_messages import ClaudeFrame
from corral.actors.providers.events import Retrying, TurnEnded, is_count
from corral.actors.providers.json_values import (
    get_field,
    get_list,
    get_name,
    get_string,
    join_strings,
)
from corral.actors.providers.reset_times import parse_timestamp
from corral.protocol.api.errors import RETRY_ADVICE, ErrorCode, ErrorInfo
from corral.protocol.storage.records import Outage

MAX_DETAIL_CHARS = 4000
CLAUDE_HOOK_TERMINAL_REASONS = ("hook_stopped", "stop_hook_prevented", "tool_deferred")
DENIED = ErrorInfo(
    ErrorCode.PERMISSION_DENIED, "The agent ended its turn at a denial. See --permissions."
)
INTERRUPTED = TurnEnded(
    ErrorInfo(ErrorCode.AGENT_ERROR, "The agent aborted the turn. See `corral logs`."),
    interrupted=True,
)

_OUTAGE_CODES = (ErrorCode.LOGIN_REFUSED, ErrorCode.RATE_LIMITED, ErrorCode.OVERLOADED)
# The cause and the next step, by code.
_MESSAGES = {
    ErrorCode.LOGIN_REFUSED: ("The agent is not logged in", "Log in with the agent's own program"),
    ErrorCode.RATE_LIMITED: ("The model is rate-limited", RETRY_ADVICE),
    ErrorCode.OVERLOADED: ("The model is overloaded or unreachable", RETRY_ADVICE),
    ErrorCode.BILLING_LIMIT: (
        "The account is at its billing limit",
        "Add credit or raise the limit",
    ),
    ErrorCode.CONTEXT_OVERFLOW: (
        "The conversation exceeds the model's context window",
        "Create a new agent, or shorten the prompt",
    ),
    ErrorCode.MODEL_REFUSED: ("The model refused the prompt", "Reword the prompt"),
    ErrorCode.CANNOT_RESUME: ("The agent cannot resume the conversation", "Create a new agent"),
    ErrorCode.START_FAILED: ("The agent did not start", "Check its options, or run it by hand"),
    ErrorCode.PROMPT_BLOCKED: ("An agent hook blocked the turn", "Change the prompt or the hook"),
}
# If an error matches several codes, the first of these applies.
_PRECEDENCE = (
    ErrorCode.MODEL_REFUSED,
    ErrorCode.CONTEXT_OVERFLOW,
    ErrorCode.BILLING_LIMIT,
    *_OUTAGE_CODES,
)
_HTTP_STATUSES: dict[float, ErrorCode] = {
    401: ErrorCode.LOGIN_REFUSED,
    402: ErrorCode.BILLING_LIMIT,
    403: ErrorCode.LOGIN_REFUSED,
    429: ErrorCode.RATE_LIMITED,
    # 501 and 505 reject the request itself.
    **dict.fromkeys({408, *range(500, 600)} - {501, 505}, ErrorCode.OVERLOADED),
}
_CLAUDE_ERROR_KINDS = {
    "authentication_failed": ErrorCode.LOGIN_REFUSED,  # has no HTTP status if there is no login
    "oauth_org_not_allowed": ErrorCode.LOGIN_REFUSED,
    "verification_required": ErrorCode.LOGIN_REFUSED,
    "cloud_credential_error": ErrorCode.LOGIN_REFUSED,
    "billing_error": ErrorCode.BILLING_LIMIT,
    "account_on_hold": ErrorCode.BILLING_LIMIT,
    "rate_limit": ErrorCode.RATE_LIMITED,
    "overloaded": ErrorCode.OVERLOADED,
    "server_error": ErrorCode.OVERLOADED,  # a failed connection too
}
_CLAUDE_TERMINAL_REASONS = {
    "five_hour_line_reached": ErrorCode.RATE_LIMITED,
    "prompt_too_long": ErrorCode.CONTEXT_OVERFLOW,
    "blocking_limit": ErrorCode.CONTEXT_OVERFLOW,
    "rapid_refill_breaker": ErrorCode.CONTEXT_OVERFLOW,  # compaction frees too little
}
_CODEX_ERROR_KINDS = {
    "unauthorized": ErrorCode.LOGIN_REFUSED,
    "rateLimitExceeded": ErrorCode.RATE_LIMITED,
    "usageLimitExceeded": ErrorCode.RATE_LIMITED,
    "serverOverloaded": ErrorCode.OVERLOADED,
    "internalServerError": ErrorCode.OVERLOADED,
    "flexUnavailable": ErrorCode.OVERLOADED,
    "policyCapacityUnavailable": ErrorCode.OVERLOADED,
    "apiKeySpendLimitExceeded": ErrorCode.BILLING_LIMIT,
    "projectSpendLimitExceeded": ErrorCode.BILLING_LIMIT,
    "organizationSpendLimitExceeded": ErrorCode.BILLING_LIMIT,
    "gatewaySpendLimitExceeded": ErrorCode.BILLING_LIMIT,
    "contextWindowExceeded": ErrorCode.CONTEXT_OVERFLOW,
    "cyberPolicy": ErrorCode.MODEL_REFUSED,
    "bioPolicy": ErrorCode.MODEL_REFUSED,
    "misalignmentPolicyViolation": ErrorCode.MODEL_REFUSED,
}
_ACP_ERROR_CODES: dict[float, ErrorCode] = {
    -32000: ErrorCode.LOGIN_REFUSED,  # authentication required
    -32003: ErrorCode.RATE_LIMITED,  # quota exceeded
    -32004: ErrorCode.OVERLOADED,
    **_HTTP_STATUSES,
}
# The vendors' messages, for agents that forward them with no code or with too general a one.
_MESSAGE_PATTERNS = {
    ErrorCode.MODEL_REFUSED: r"appears to violate our Usage Policy",
    ErrorCode.CONTEXT_OVERFLOW: (
        r"\bprompt is too long|context_length_exceeded|\bmaximum context length"
        r"|\bexceeds? (\w+ ){0,2}context (window|limit)|\binput token count \S* ?exceeds"
    ),
    ErrorCode.BILLING_LIMIT: (
        r"\bcredit balance is too low|\binsufficient[ _](quota|credits|balance)"
        r"|\bQuota exceeded\. Check your plan|\brequires billing|\bspend (limit|cap)\b"
        r"|\bout of (usage )?credits|\badd funds\b"
    ),
    ErrorCode.LOGIN_REFUSED: r"\b(invalid|incorrect) (x-)?api[ _-]key|\bAPI key not valid",
    # An account limit that resets with time, unlike a limit on a prompt's size or a turn's length.
    ErrorCode.RATE_LIMITED: (
        r"\b(session|usage|rate|hour(ly)?|daily|weekly|monthly)[ _-]?limit"
        r"|\bhit your (?!context|token|output)(\w+ ){0,3}limit|\bout of (extra )?usage"
        r"|(?<!disk )\bquota[ _](exceeded|exhausted)"
        r"|\b(exceeded|exhausted) your (\w+ ){0,2}(quota|capacity)"
        r"|\btoo many requests|\bresource_exhausted"
    ),
    ErrorCode.OVERLOADED: (
        r"\boverloaded|\binternal server error|\bservice unavailable|\bbad gateway"
        r"|\bgateway time-?out|\bstream disconnected|\bfetch failed|\bECONN(REFUSED|RESET)"
        r"|\berror sending request"
        r"|\b(cannot|unable to) connect to API|\bconnection (error|refused|reset)"
        r"|\bsocket connection was closed"
    ),
}
_HTTP_STATUS = r'(?:error|status|"code"):? ?(\d{3})\b'
_GEMINI_RETRY = r"(?s)\[Retry (\d{1,4})/(\d{1,4})\] (.*)\. Retrying(?: in (\d{1,6})s)?"


def build_error(code: ErrorCode, detail: str = "") -> ErrorInfo:
    """`detail` is the agent's own message."""
    detail = detail[:MAX_DETAIL_CHARS].strip()
    if code == ErrorCode.AGENT_ERROR:
        suffix = f": {detail}" if detail else " without a message."
        return ErrorInfo(code, f"The agent reported an error{suffix}")
    cause, next_step = _MESSAGES[code]
    return ErrorInfo(code, f"{join_strings(': ', cause, detail.removesuffix('.'))}. {next_step}.")


def build_outage(
    error: ErrorInfo | None, reset_at: float | None = None, is_prompt_retained: bool = False
) -> Outage | None:
    """Return None unless `error` may pass with time. `reset_at` is that of the account's limit."""
    code = error.code if error else None
    if code == ErrorCode.RATE_LIMITED or (code == ErrorCode.BILLING_LIMIT and reset_at):
        return Outage(reset_at, is_prompt_retained)
    return Outage(None, is_prompt_retained) if code in _OUTAGE_CODES else None


def _classify_error(
    detail: str, *codes: ErrorCode | None, default_code: ErrorCode = ErrorCode.AGENT_ERROR
) -> ErrorCode:
    """Select among the `codes` of an error's fields and those that its `detail` suggests."""
    detail = detail[:MAX_DETAIL_CHARS]
    matches = {
        code
        for code, pattern in _MESSAGE_PATTERNS.items()
        if re.search(pattern, detail, re.IGNORECASE)
    }
    if status := re.search(_HTTP_STATUS, detail, re.IGNORECASE):
        matches.add(_HTTP_STATUSES.get(int(status[1]), default_code))
    if default_code != ErrorCode.AGENT_ERROR:  # a handshake connects to MCP servers, not the model
        matches.discard(ErrorCode.OVERLOADED)
    return next((code for code in _PRECEDENCE if code in (*codes, *matches)), default_code)


def _look_up_code(codes: dict[float, ErrorCode], number: Any) -> ErrorCode | None:
    return codes.get(number) if isinstance(number, int | float) else None


# Claude Code


def classify_claude_error(kind: Any, http_status: Any = None) -> ErrorCode:
    code = _CLAUDE_ERROR_KINDS.get(get_name(kind)) or _look_up_code(_HTTP_STATUSES, http_status)
    return code or ErrorCode.AGENT_ERROR


def parse_claude_retry(kind: Any, http_status: Any, delay_ms: Any) -> Retrying:
    """Parse an `api_retry` frame. It has no HTTP status if the connection failed."""
    code = classify_claude_error(kind, http_status)
    if code == ErrorCode.AGENT_ERROR and http_status is None:
        code = ErrorCode.OVERLOADED
    status = f"HTTP status {http_status}" if is_count(http_status) else "no response"
    error = build_error(code, join_strings(", ", get_name(kind), status))
    return Retrying(error, delay_ms / 1000 if is_count(delay_ms) else None)


def get_claude_detail(result: ClaudeFrame) -> str:
    return join_strings(" ", result.result, *get_list(result.errors))


def parse_claude_result(result: ClaudeFrame, error_kind: str) -> TurnEnded:
    """The subtype alone is not enough: a failed model call also has the subtype `success`."""
    if result.terminal_reason in ("aborted_tools", "aborted_streaming"):
        return INTERRUPTED
    if result.stop_reason == "refusal":
        return TurnEnded(build_error(ErrorCode.MODEL_REFUSED, get_claude_detail(result)))
    code = classify_claude_error(error_kind, result.api_error_status)
    code = _CLAUDE_TERMINAL_REASONS.get(get_name(result.terminal_reason), code)
    if result.subtype != "success" or result.is_error:
        detail = get_claude_detail(result) or get_name(result.subtype)
        # Only with `error_kind` is `detail` an API error. Otherwise the model may have written it.
        return TurnEnded(build_error(_classify_error(detail, code) if error_kind else code, detail))
    if result.terminal_reason not in (None, "completed"):  # None: the prompt needed no model call
        return TurnEnded(build_error(code, f"terminal_reason {get_name(result.terminal_reason)}"))
    if result.stop_reason in ("max_tokens", "model_context_window_exceeded"):
        code = code if result.stop_reason == "max_tokens" else ErrorCode.CONTEXT_OVERFLOW
        return TurnEnded(build_error(code, f"stop_reason {result.stop_reason}"))
    return TurnEnded()


def parse_claude_hook_output(stdout: Any) -> str:
    """Return the hook's reason for stopping the turn, which the `result` frame omits, or ""."""
    try:
        output = msgspec.json.decode(get_string(stdout) or "")
    except msgspec.DecodeError, RecursionError:
        return ""
    is_stop = get_field(output, "continue") is False or get_field(output, "decision") == "block"
    reason = get_field(output, "stopReason") or get_field(output, "reason")
    return (get_string(reason) or "")[:MAX_DETAIL_CHARS] if is_stop else ""


def parse_claude_hook_stop(message: Any, stop_reason: str) -> ErrorInfo | None:
    """Return an error if `message`, a frame that claude-agent-acp forwards, reports a hook stop."""
    is_stopped = (
        get_field(message, "prevent_continuation") is True
        or get_field(message, "prompt_ending", "kind") == "blocked_by_hook"
        or get_field(message, "terminal_reason") in CLAUDE_HOOK_TERMINAL_REASONS
    )
    if not is_stopped:
        return None
    reason = get_string(message, "prompt_submit_outcome", "reason")
    detail = reason or get_string(message, "content") or stop_reason
    return build_error(ErrorCode.PROMPT_BLOCKED, detail)


# Codex


def parse_codex_turn(turn: Any) -> TurnEnded:
    match get_field(turn, "status"):
        case "completed":
            return TurnEnded()
        case "interrupted":
            return INTERRUPTED
    return TurnEnded(parse_codex_error(get_field(turn, "error")))


def parse_codex_error(error: Any, default_code: ErrorCode = ErrorCode.AGENT_ERROR) -> ErrorInfo:
    detail = join_strings(": ", get_field(error, "message"), get_field(error, "additionalDetails"))
    code = _classify_codex_error(get_field(error, "codexErrorInfo"))
    return build_error(_classify_error(detail, code, default_code=default_code), detail)


def _classify_codex_error(info: Any) -> ErrorCode | None:
    """`info` is a kind, or `{kind: {"httpStatusCode": status}}`."""
    if isinstance(info, dict):
        details = next(iter(info.values()), None)
        if details == {"httpStatusCode": None}:  # the connection failed
            return ErrorCode.OVERLOADED
        return _look_up_code(_HTTP_STATUSES, get_field(details, "httpStatusCode"))
    # The app server spells a kind in camel case, and codex-acp in snake case.
    return _CODEX_ERROR_KINDS.get(re.sub("_(.)", lambda match: match[1].upper(), get_name(info)))


# ACP


def parse_acp_stop_reason(result: Any) -> TurnEnded:
    match get_string(result, "stopReason"):
        case "end_turn":
            return TurnEnded()
        case "refusal":
            return TurnEnded(build_error(ErrorCode.MODEL_REFUSED))
        case "cancelled":
            return INTERRUPTED
        case reason:
            message = f"The agent stopped early ({reason}). Send a prompt to continue."
            return TurnEnded(ErrorInfo(ErrorCode.AGENT_ERROR, message))


def parse_acp_error(
    error: Any,
    default_code: ErrorCode = ErrorCode.AGENT_ERROR,
    prefix: str = "",
    notice: str | None = None,
) -> ErrorInfo:
    """ACP agents share no error codes, so the text of `error` and `notice` is searched too."""
    data = get_field(error, "data")
    data_texts = (data, get_field(data, "message"), get_field(data, "details"))
    texts = filter(None, map(get_string, (get_field(error, "message"), *data_texts, notice)))
    detail = ": ".join(dict.fromkeys(texts))
    code = _classify_error(
        detail,
        _CLAUDE_ERROR_KINDS.get(get_name(data, "errorKind")),
        _classify_codex_error(
            get_field(data, "codexErrorInfo") or get_field(data, "codex_error_info")
        ),
        _look_up_code(_ACP_ERROR_CODES, get_field(error, "code")),
        default_code=default_code,
    )
    return build_error(code, join_strings(": ", prefix if code == default_code else "", detail))


def parse_acp_failure(error: Any, notice: str | None, is_prompt_retained: bool) -> TurnEnded:
    """Parse the error response to `session/prompt`."""
    problem = parse_acp_error(error, notice=notice)
    reset_at = parse_timestamp(get_field(error, "data", "resetsAt"))
    return TurnEnded(problem, outage=build_outage(problem, reset_at, is_prompt_retained))


def parse_gemini_thought(thought: str) -> Retrying | None:
    """Gemini reports each retry as a thought."""
    if retry := re.match(_GEMINI_RETRY, thought[:MAX_DETAIL_CHARS]):
        error = build_error(_classify_error(retry[3]), retry[3])
        return Retrying(error, float(retry[4] or 0), is_turn_retained=False)
    return None


def parse_gemini_retry(thought: str) -> ErrorInfo | None:
    """Return the error that applies if the last retry fails, which gemini reports as `end_turn`."""
    retry = re.match(_GEMINI_RETRY, thought[:MAX_DETAIL_CHARS])
    if not (retry and re.fullmatch("[A-Z_]+", retry[3])) or int(retry[1]) + 1 < int(retry[2]):
        return None
    if retry[3].endswith("_BLOCKED"):
        return build_error(ErrorCode.MODEL_REFUSED, retry[3])
    message = f"The model gave no valid response ({retry[3]}). Send a prompt to continue."
    return ErrorInfo(ErrorCode.AGENT_ERROR, message)
