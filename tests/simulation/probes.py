"""Checks that only one probe at a time enters an open circuit."""

from corral.actors.admission.breaker import IDLE_TIMEOUT_S
from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages.admission import (
    Admitted,
    Block,
    CloseCircuit,
    EnterQueue,
    LeaveQueue,
    OpenCircuit,
    QueueEntered,
)
from tests.simulation.violations import check_invariant


class ProbeChecker:
    """A probe lasts from its admission to its report. Each prompt that an agent gets is checked."""

    def __init__(self, simulation):
        self.simulation = simulation
        self._entries = {}  # the latest EnterQueue, by key
        self._pauses = {}  # by open circuit: each Pause since it opened
        self._probes = {}  # by key: the pauses of the open circuit into which it was admitted
        self._core = None

    def record_admission_step(self, event, effects):
        if (core := self.simulation.cluster.processes.get("core")) is not self._core:
            self._core, self._pauses, self._probes = core, {}, {}
        match event:
            case EnterQueue(key, circuit=circuit, pause=pause):
                self._entries[key] = event
                if pause:
                    self._pauses.setdefault(circuit, []).append(pause)
            case OpenCircuit(key, pause):
                self._pauses.setdefault(self._entries[key].circuit, []).append(pause)
                self._probes.pop(key, None)
            case CloseCircuit(key):
                self._pauses.pop(self._entries[key].circuit, []).clear()
            case LeaveQueue(key) | Block(key):
                self._probes.pop(key, None)
        for effect in effects:
            match getattr(effect, "message", None):
                case Admitted() | QueueEntered(admitted=True):
                    self._record_admission(self._entries[effect.to.partition("/")[2]])

    def _record_admission(self, entry):
        """Work that does not wait tries for itself, and a probe may need its descendants."""
        pauses = self._pauses.get(entry.circuit, [])
        if pauses and self.simulation.timeline.time >= pauses[-1].retry_at + IDLE_TIMEOUT_S:
            pauses.clear()  # admission may have forgotten them
        is_login = any(pause.error.code == ErrorCode.LOGIN_REFUSED for pause in pauses)
        waits = entry.max_wait_s > 0 and (entry.waits_for_login or not is_login)
        is_probe = pauses and waits and not entry.lineage and (entry.pause or not entry.admitted)
        if entry.admitted and any(other is pauses for other in self._probes.values()):
            is_probe = False  # before the restart, each may have probed a different outage
        self._probes[entry.key] = pauses if is_probe else None

    def check_prompt(self, key):
        if pauses := self._probes.get(key):
            keys = [other for other in self._probes if self._probes[other] is pauses]
            check_invariant(keys == [key], "one probe", f"{keys} probe the same circuit")
