"""The base of every actor that makes decisions."""

from typing import Any

from msgspec import Struct

from corral.protocol.messages.base import Effect, Message, Send, SetTimer, StopActor


class StateMachine(Struct, dict=True):
    """A pure actor: it reads no clock, socket, file or random number.

    Its fields are all its state, so encoding it gives a snapshot. A subclass implements
    `handle_event` as one `match` that ends in `assert_never`. The annotation of that method's
    `event` lists all that the machine can receive, and replay decodes events by it.
    """

    def __post_init__(self) -> None:
        # These two last for one step, so they are not fields.
        self.now = 0.0
        self.effects: list[Effect] = []

    def step(self, event: Any, now: float) -> list[Effect]:
        """Handle one event at the time `now`, and return the effects in order."""
        self.now, self.effects = now, []
        self.handle_event(event)
        return self.effects

    def handle_event(self, event: Any) -> None:
        raise NotImplementedError

    def can_snapshot(self) -> bool:
        """Return False while part of the state is outside the fields, as in a suspended handler."""
        return True

    def send(self, to: str, message: Message) -> None:
        self.effects.append(Send(to, message))

    def set_timer(self, due_at: float) -> None:
        """Request a Tick at `due_at`, unless one is due sooner."""
        self.effects.append(SetTimer(due_at))

    def stop(self) -> None:
        """Free this machine after the step. It must be the last effect."""
        self.effects.append(StopActor())
