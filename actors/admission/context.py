"""The state of admission, and its slots.

Each agent has a FIFO queue, and only its head can run. A turn also needs one of `max_running`
slots. A running turn lends its slot to one descendant at a time, so parents that wait for their
children cannot use up all slots and deadlock. While a descendant is not at the head of its agent's
queue, the slot is lent to that head, or else to any ready turn, on which the head may depend.

A turn that a circuit breaker delays stays the head of its queue, and has no slot. Its ancestors
lend theirs to any ready turn, because the probe needs one.
"""

from collections.abc import Iterable

from msgspec import field

from corral.actors.admission.breaker import Breaker, KeyQueue, format_circuit_id
from corral.actors.runtime.state_machine import StateMachine
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.messages.admission import Admitted, Circuit, EnterQueue
from corral.protocol.messages.base import get_fence_address
from corral.protocol.redaction import Unredacted


class AdmissionContext(StateMachine):
    max_running: int = 1
    entries: dict[str, EnterQueue] = field(default_factory=dict, name="places")  # by key
    agent_queues: dict[str, KeyQueue] = field(default_factory=dict, name="lines")
    ready: KeyQueue = field(default_factory=dict)  # heads of queues that wait for a slot
    ready_by_ancestor: dict[str, KeyQueue] = field(default_factory=dict, name="ready_below")
    # Keys that are not at the head of their queue, or that a breaker delays.
    queued_by_ancestor: dict[str, KeyQueue] = field(default_factory=dict, name="behind_below")
    admitted: Unredacted[set[str]] = field(default_factory=set)
    blocked: dict[str, ErrorInfo] = field(default_factory=dict)
    slot_owners: Unredacted[set[str]] = field(default_factory=set, name="holders")
    lender_by_borrower: Unredacted[dict[str, str]] = field(default_factory=dict, name="lender_of")
    borrower_by_lender: Unredacted[dict[str, str]] = field(default_factory=dict, name="borrower_of")
    breakers: dict[str, Breaker] = field(default_factory=dict)  # by circuit id
    # No turn starts until the next Tick, by when every recovered fence has restored its pause.
    is_recovering: bool = False
    has_hooks: bool = False
    # By the key of each watching batch, the open circuits that it was last sent.
    circuits_by_watcher: dict[str, tuple[Circuit, ...] | None] = field(default_factory=dict)

    def get_head(self, agent_id: str) -> str | None:
        return next(iter(self.agent_queues.get(agent_id, ())), None)

    def get_breaker(self, entry: EnterQueue) -> Breaker | None:
        if self.breakers and entry.circuit:
            return self.breakers.get(format_circuit_id(entry.circuit))
        return None

    def is_probe(self, entry: EnterQueue) -> bool:
        """A turn that ran before a restart may have had its output before the outage."""
        return bool(entry.pause if entry.admitted else self.get_breaker(entry))

    def is_scheduled(self, entry: EnterQueue) -> bool:
        """Return whether `entry` is admitted, or waits for a slot or for a breaker."""
        is_delayed = entry.key in (self.get_breaker(entry) or ())
        return is_delayed or entry.key in self.admitted or entry.key in self.ready

    def admit_or_enqueue(self, entry: EnterQueue) -> None:
        if self.try_admit(entry):
            self._send_admitted(entry)
            self.fill_slots(entry.key)

    def _send_admitted(self, entry: EnterQueue) -> None:
        self.send(get_fence_address(entry.key), Admitted(entry.number, self.is_probe(entry)))

    def try_admit(self, entry: EnterQueue) -> bool:
        """Admit `entry`, or add it to `ready` if no slot is free."""
        if entry.is_turn and not self._try_take_slot(entry):
            self.ready[entry.key] = None
            index_by_ancestor(self.ready_by_ancestor, entry.key, entry.lineage)
            return False
        self.admitted.add(entry.key)
        return True

    def _try_take_slot(self, entry: EnterQueue) -> bool:
        if self.is_recovering and not entry.admitted:
            return False
        lender = next(filter(self._can_lend, entry.lineage), None)
        if lender is None and (entry.admitted or len(self.slot_owners) < self.max_running):
            self.slot_owners.add(entry.key)
            return True
        lender = lender or self._find_stalled_lender()
        if lender is not None:
            self._lend_slot(lender, entry.key)
        return lender is not None

    def _find_stalled_lender(self) -> str | None:
        """Find a turn that can lend its slot, and whose descendant is queued behind other work."""
        return next(filter(self._can_lend, self.queued_by_ancestor), None)

    def _can_lend(self, key: str) -> bool:
        has_slot = key in self.slot_owners or key in self.lender_by_borrower
        return has_slot and key not in self.borrower_by_lender

    def _lend_slot(self, lender: str, borrower: str) -> None:
        self.lender_by_borrower[borrower], self.borrower_by_lender[lender] = lender, borrower

    def free_slot(self, key: str) -> str | None:
        """Pass the slot of `key` to its borrower, or else back to its lender, which is returned."""
        lender = self.lender_by_borrower.pop(key, None)
        borrower = self.borrower_by_lender.pop(key, None)
        self.slot_owners.discard(key)
        if lender is not None:
            del self.borrower_by_lender[lender]
        if borrower is None:
            return lender
        if lender is None:
            del self.lender_by_borrower[borrower]
            self.slot_owners.add(borrower)
        else:
            self._lend_slot(lender, borrower)
        return None

    def fill_slots(self, lender: str | None = None) -> None:
        """Admit ready keys while a slot is free or can be borrowed, first that of `lender`."""
        while not self.is_recovering:
            if lender is not None and lender in self.ready_by_ancestor and self._can_lend(lender):
                key = next(iter(self.ready_by_ancestor[lender]))
            elif self.ready and len(self.slot_owners) < self.max_running:
                key = next(iter(self.ready))
            elif self.ready and (lender := self._find_stalled_lender()):
                descendant = self.entries[next(iter(self.queued_by_ancestor[lender]))]
                head = next(iter(self.agent_queues[descendant.agent_id]))
                key = head if head in self.ready else next(iter(self.ready))
            else:
                return
            entry = self.entries[key]
            self.remove_from_waiting(entry)
            self.try_admit(entry)
            self._send_admitted(entry)
            lender = key

    def remove_from_waiting(self, entry: EnterQueue) -> None:
        self.ready.pop(entry.key, None)
        for ancestor in entry.lineage:
            discard_key(self.ready_by_ancestor, ancestor, entry.key)
            discard_key(self.queued_by_ancestor, ancestor, entry.key)


def index_by_ancestor(index: dict[str, KeyQueue], key: str, ancestors: Iterable[str]) -> None:
    for ancestor in ancestors:
        index.setdefault(ancestor, {})[key] = None


def discard_key(queues: dict[str, KeyQueue], name: str, key: str) -> None:
    """Remove `key` from `queues[name]`, and that queue if it is then empty."""
    if key in queues.get(name, ()):
        del queues[name][key]
        if not queues[name]:
            del queues[name]
