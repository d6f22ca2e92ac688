"""The `_session/steering` extension, and its race with the end of a turn."""

from typing import Any

from msgspec import Struct

from corral.actors.providers import errors
from corral.actors.providers.acp_messages import AcpFrame, encode_frame
from corral.actors.providers.acp_prompts import Block
from corral.actors.providers.events import TurnEnded
from corral.actors.providers.json_values import get_field, get_string, join_strings
from corral.protocol.api.errors import ErrorCode, ErrorInfo

# Otherwise an idle agent would start a turn whose end it never reports.
_META = {"steering": {"idleBehavior": "promptRequired"}}
_REJECTION_CODES = (-32601, -32602)  # an unknown method or invalid parameters


class Steering(Struct, omit_defaults=True):
    """The steers of one turn. The turn ends only after the agent has answered each of them."""

    request_count: int = 0
    unanswered: dict[str, list[dict[str, Any]]] = {}  # the blocks of each request, by its id
    rejected: list[dict[str, Any]] = []  # blocks that the agent has certainly not taken
    error: ErrorInfo | None = None  # a steer's delivery is unknown, so it cannot be repeated
    is_interrupted: bool = False
    turn_end: TurnEnded | None = None  # the response to the prompt, while steers are unanswered

    def encode_request(self, session_id: str | None, blocks: list[Block]) -> bytes:
        self.request_count += 1
        request_id = f"steer-{self.request_count}"
        self.unanswered[request_id] = blocks
        params = {"sessionId": session_id, "prompt": blocks, "_meta": _META}
        return encode_frame(id=request_id, method="_session/steering", params=params)

    def record_response(self, response: AcpFrame) -> None:
        blocks = self.unanswered.pop(str(response.id))
        outcome = get_string(response.result, "outcome")
        if outcome == "promptRequired" or get_field(response.error, "code") in _REJECTION_CODES:
            self.rejected += blocks
        elif outcome != "injected":
            detail = join_strings(": ", outcome, get_field(response.error, "message"))
            message = (
                f"The agent did not confirm that a steer joined the turn ({detail:.200}). "
                "Check `corral logs` before you send it again."
            )
            self.error = ErrorInfo(ErrorCode.AGENT_ERROR, message)

    def pop_next_step(self) -> TurnEnded | list[Block] | None:
        """Return the turn's end, the blocks of a prompt that continues it, or None to wait."""
        if self.turn_end is None or self.unanswered:
            return None
        turn_end, blocks, error = self.turn_end, self.rejected, self.error
        self.turn_end, self.rejected, self.error = None, [], None
        if turn_end.problem or not (blocks or error):
            return turn_end
        if self.is_interrupted:
            return errors.INTERRUPTED
        return TurnEnded(error) if error else blocks
