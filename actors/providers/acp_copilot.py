"""GitHub Copilot CLI's raw session events.

Its ACP frames report a failed model call as message text and `end_turn`, and usage as a total of
the process. Only the raw events distinguish these.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from corral.actors.providers import errors
from corral.actors.providers.acp_messages import AcpParams
from corral.actors.providers.acp_usage import UsageMeter
from corral.actors.providers.events import NewAnswer, ProviderEvent, Retrying, TurnEnded
from corral.actors.providers.json_values import get_field, get_name, get_string
from corral.protocol.api.errors import ErrorCode

EVENT_METHOD = "github.com/copilot/sessionEvent"
# Each of these events is followed by a text chunk of this prefix and the event's message.
_NOTICE_PREFIXES = {
    "session.error": "Error: ",
    "session.warning": "Warning: ",
    "session.info": "Info: ",
}
_EVENT_TYPES = (*_NOTICE_PREFIXES, "assistant.usage", "abort", "model.call_failure")
CLIENT_META = {"github.com/copilot": {"events": _EVENT_TYPES}}
_USAGE_KEYS = {
    "inputTokens": "inputTokens",
    "outputTokens": "outputTokens",
    "cachedReadTokens": "cacheReadTokens",
    "cachedWriteTokens": "cacheWriteTokens",
}
_TURN_ENDS = {
    "content_filter": TurnEnded(errors.build_error(ErrorCode.MODEL_REFUSED)),
    "length": errors.parse_acp_stop_reason({"stopReason": "max_tokens"}),
}
_STATUSES = {"authentication": 401, "rate_limit": 429}  # by `errorType`
_MAX_NOTICE_COUNT = 20


class CopilotTurn(Struct, omit_defaults=True):
    turn_end: TurnEnded | None = None  # replaces `end_turn`, unless a later model call succeeds
    notices: list[str] = []  # the beginnings of the text chunks that events have announced

    def parse_event(self, event: AcpParams, meter: UsageMeter) -> Iterator[ProviderEvent]:
        event_type, data = get_string(event.type), event.data
        message = (get_string(data, "message") or "")[: errors.MAX_DETAIL_CHARS]
        if event_type in _NOTICE_PREFIXES:
            notice = _NOTICE_PREFIXES[event_type] + message
            self.notices = [*self.notices, notice][-_MAX_NOTICE_COUNT:]
        elif event_type == "assistant.usage":
            usage = {acp_name: get_field(data, name) for acp_name, name in _USAGE_KEYS.items()}
            if report := meter.record_call(usage, get_field(data, "model")):
                yield report
            if event.agent_id:  # a sub-agent's text chunks are not marked
                yield NewAnswer()
        if event.agent_id:
            return  # a sub-agent's failure is a tool's result
        match event_type:
            case "session.error":
                status = _STATUSES.get(get_name(data, "errorType"), get_field(data, "statusCode"))
                self.turn_end = _parse_failure(message, status)
            case "abort":
                self.turn_end = errors.INTERRUPTED
            case "assistant.usage" if get_field(data, "initiator") in (None, "user", "agent"):
                self.turn_end = _TURN_ENDS.get(get_name(data, "finishReason"))
            case "model.call_failure" if get_field(data, "source") == "top_level":
                detail = get_field(data, "errorMessage")
                error = _parse_failure(detail, get_field(data, "statusCode")).problem
                if error and error.code in (ErrorCode.RATE_LIMITED, ErrorCode.OVERLOADED):
                    yield Retrying(error)

    def take_notice(self, text: str) -> bool:
        """Return whether the chunk `text` is from Copilot, and not from the model."""
        for notice in self.notices:
            if text.startswith(notice):
                self.notices.remove(notice)
                return True
        if text.startswith(_NOTICE_PREFIXES["session.error"]):
            # Copilot drops events if its output backs up. After a model's text, its usage follows.
            self.turn_end = _parse_failure(text, None)
        return False


def _parse_failure(message: Any, status: Any) -> TurnEnded:
    error = {"code": status, "message": message}
    return errors.parse_acp_failure(error, None, is_prompt_retained=True)
