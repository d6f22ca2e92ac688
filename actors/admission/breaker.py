"""The circuit breaker, which pauses the turns of one provider, model and credential in an outage.

| state | in `Breaker` | next state |
| closed | there is none | open, when a turn reports an outage |
| open | `probe` is None | half open, when `pause` is due or an arriving key needs an early probe |
| half open | `probe` is set | closed if the provider responds, and otherwise open |
"""

from collections.abc import Iterator
from itertools import chain

from msgspec import Struct, field

from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages.admission import Circuit, EnterQueue, Pause
from corral.protocol.redaction import Unredacted

IDLE_TIMEOUT_S = 3600.0  # a pause without keys is forgotten this long after it was due
SIBLING_REPORT_TTL_S = 300.0  # for this long, a key relies on the outage that a sibling reported

KeyQueue = dict[str, None]  # an ordered set of keys


def format_circuit_id(circuit: Circuit) -> str:
    return repr((circuit.provider, circuit.model, circuit.credential_digest))


class Breaker(Struct):
    """A circuit that is not closed, and the keys that wait for it."""

    circuit: Circuit
    pause: Pause
    # Keys that have a workspace are probes first, so that an outage creates no further one.
    started: KeyQueue = field(default_factory=dict)
    unstarted: KeyQueue = field(default_factory=dict)
    # It keeps its position, so that the same key is the next probe too, and its backoff grows.
    probe: Unredacted[str | None] = None
    # The parent of the key that reported an outage most recently, and the time of that report.
    reporter_parent: Unredacted[str | None] = None
    reported_at: float = 0

    def __contains__(self, key: str) -> bool:
        return key in self.started or key in self.unstarted

    @property
    def first_key(self) -> str | None:
        return next(self.iterate_keys(), None)

    @property
    def due_at(self) -> float:
        """When an open circuit admits a probe or, if it has no key, is forgotten."""
        return self.pause.retry_at + (IDLE_TIMEOUT_S if self.first_key is None else 0)

    def iterate_keys(self) -> Iterator[str]:
        return chain(self.started, self.unstarted)

    def add_key(self, key: str, is_started: bool) -> None:
        self.unstarted.pop(key, None)
        (self.started if is_started else self.unstarted)[key] = None

    def remove_key(self, key: str) -> None:
        self.started.pop(key, None)
        self.unstarted.pop(key, None)
        if key == self.probe:
            self.probe = None

    def update_pause(self, key: str, pause: Pause, now: float) -> bool:
        """Apply the outage that `key` reports, and return whether `pause` is now in force.

        Turns that fail together do not each postpone the probe.
        """
        is_replaced = key == self.probe or self.first_key is None or self.pause.retry_at <= now
        if is_replaced:
            self.pause = pause
        if key == self.probe:
            self.probe = None
        return is_replaced

    def should_delay(self, entry: EnterQueue) -> bool:
        if self.probe in entry.lineage:  # the probe may be waiting for it
            return False
        if self.pause.error.code == ErrorCode.LOGIN_REFUSED and not entry.waits_for_login:
            return False
        return entry.max_wait_s > 0 or entry.has_fallback

    def needs_early_probe(self, entry: EnterQueue, now: float) -> bool:
        """Whether to probe now for the arriving `entry`, before it is added.

        A limit can end early, as after a new login. So no request fails or waits only because of
        an outage that other requests met before it was made. A batch counts as one request, or
        each of its tasks would create a worktree only to fail in it.
        """
        is_sibling = entry.parent is not None and entry.parent == self.reporter_parent
        is_reported = is_sibling and now < self.reported_at + SIBLING_REPORT_TTL_S
        if entry.recovering or entry.has_fallback or is_reported:
            return False
        return self.first_key is None or now + entry.max_wait_s < self.pause.retry_at
