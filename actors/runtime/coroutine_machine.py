"""The base of a state machine whose handlers wait for replies."""

from collections import deque
from collections.abc import Generator
from typing import Any

from corral.actors.runtime.state_machine import StateMachine
from corral.protocol.messages.base import Effect

# A coroutine that yields a query or a timer, and is resumed with the reply or the Tick. After
# None, it is resumed with the next reply to a query that it has sent before.
type Handler[T] = Generator[Effect | None, Any, T]


class CoroutineMachine(StateMachine):
    """Runs one handler at a time. Other events wait in the backlog, however long a reply takes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.backlog: deque[Any] = deque()
        self.awaited_effect: Effect | None = None  # what the suspended handler has yielded
        self._handler: Handler[None] | None = None

    def can_snapshot(self) -> bool:
        """While a handler awaits a reply, a snapshot would miss it and the backlog."""
        return self._handler is None

    def process_event(self, event: Any) -> Handler[None]:
        raise NotImplementedError

    def set_timer_or_stop(self) -> None:
        """Called when no handler is suspended and the backlog is empty."""
        raise NotImplementedError

    def run_handlers(self, event: Any, is_reply: bool) -> None:
        """Resume the suspended handler with a reply, or queue any other event."""
        if is_reply:
            self._resume_handler(event)
        else:
            self.backlog.append(event)
        while self._handler is None and self.backlog:
            self._handler = self.process_event(self.backlog.popleft())
            self._resume_handler(None)
        if self._handler is None:
            self.set_timer_or_stop()

    def _resume_handler(self, reply: Any) -> None:
        assert self._handler
        try:
            self.awaited_effect = self._handler.send(reply)
        except StopIteration:
            self._handler = self.awaited_effect = None
        if self.awaited_effect is not None:
            self.effects.append(self.awaited_effect)
