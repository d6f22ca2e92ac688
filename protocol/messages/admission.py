"""Messages between fences and admission, which decides which phase may run."""

from msgspec import Struct, field

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.metrics import Metrics
from corral.protocol.messages.base import Message
from corral.protocol.messages.calls import ReplyAddress
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import HaltReason


class Configure(Message, frozen=True, tag="Configure"):
    max_running: int
    has_hooks: bool = False


class Circuit(Struct, frozen=True, omit_defaults=True):
    """The turns that an outage affects together."""

    provider: Unredacted[str]
    model: Unredacted[str | None] = None
    credential_digest: Unredacted[str] = ""


class Pause(Struct, frozen=True):
    """Why a circuit is open, and when its next probe is due."""

    error: ErrorInfo
    retry_at: float
    reset_at: float | None = None  # if `retry_at` derives from the vendor's reset time


class EnterQueue(Message, frozen=True, tag="Enter"):
    """Join an agent's queue. A key has one entry at a time. The reply is QueueEntered."""

    key: Unredacted[str]
    number: int
    agent_id: Unredacted[str]
    lineage: Unredacted[tuple[str, ...]] = ()
    is_turn: bool = True  # only turns count against max_running
    only_if_free: bool = False  # reject it if the agent's queue is not empty
    awaited: bool = False  # an ancestor waits for it, so it must not queue behind one
    recovering: bool = False  # it was in the queue before a restart, so it cannot be rejected
    admitted: bool = False  # it was already running before that restart
    circuit: Circuit | None = None  # None: no outage delays it, as for a plain command
    # If a pause would outlast `max_wait_s`, or is for a login and `waits_for_login` is false, the
    # key is admitted as an extra probe. With `has_fallback`, it gets Paused whatever the duration.
    max_wait_s: float = 0
    waits_for_login: bool = False
    has_fallback: bool = False
    # If `recovering`: the journaled pause that it waits for or, if `admitted`, that it probes.
    pause: Pause | None = None

    @property
    def parent(self) -> str | None:
        return self.lineage[0] if self.lineage else None


class QueueEntered(Message, frozen=True, tag="Entered"):
    admitted: bool
    behind_another: bool = False
    rejection: ErrorInfo | None = field(default=None, name="refusal")
    is_probe: bool = False  # as in Admitted


class Admitted(Message, frozen=True, tag="Admitted"):
    number: int
    is_probe: bool = False  # its circuit is open, so send CloseCircuit if the provider responds


class OpenCircuit(Message, frozen=True, tag="OpenCircuit"):
    """The key's turn ended in an outage. It loses its slot, but stays first in its agent's queue.

    It then gets Paused, and in the end Admitted. If the circuit is open already, `pause` does not
    replace one that is not yet due.
    """

    key: Unredacted[str]
    pause: Pause


class CloseCircuit(Message, frozen=True, tag="CloseCircuit"):
    """The probe `key` got model output, or a result from the provider that is no outage.

    A probe that leaves the queue or is blocked with neither message is replaced.
    """

    key: Unredacted[str]


class Paused(Message, frozen=True, tag="Paused"):
    """An open circuit delays this phase. It is sent again whenever `pause` changes.

    While another key is the probe, `pause.retry_at` is not in the future.
    """

    number: int
    pause: Pause


class Resumed(Message, frozen=True, tag="Resumed"):
    """The pause is over, but the phase still waits for a slot. Admitted implies this too."""

    number: int


class GroupRepeated(Message, frozen=True, tag="GroupRepeated"):
    """The batch `key` runs again, so its next task may need an early probe."""

    key: Unredacted[str]


class WatchCircuits(Message, frozen=True, tag="WatchCircuits"):
    """From a batch. While `is_watching`, it gets CircuitsChanged at once and at each change."""

    batch_key: Unredacted[str]
    is_watching: bool


class CircuitsChanged(Message, frozen=True, tag="CircuitsChanged"):
    open_circuits: tuple[Circuit, ...]  # half open ones too
    is_serial: bool = False  # `max_running` is 1


class Block(Message, frozen=True, tag="Block"):
    """Free the key's slot, and reject new work for its agent with `error` until LeaveQueue."""

    key: Unredacted[str]
    error: ErrorInfo = field(name="problem")


class LeaveQueue(Message, frozen=True, tag="Leave"):
    key: Unredacted[str]


class Flush(Message, frozen=True, tag="Flush"):
    """The agent is stopped or interrupted: send Flushed to each of its entries below `number`."""

    agent_id: Unredacted[str]
    number: int
    reason: HaltReason = "stop"


class Flushed(Message, frozen=True, tag="Flushed"):
    number: int
    reason: HaltReason = "stop"


class AddQueueMetrics(Message, frozen=True, tag="Gauge"):
    """From the journal: add the queue lengths to `metrics`, and reply to the client."""

    reply_to: ReplyAddress = field(name="ticket")
    metrics: Metrics = field(name="vitals")
