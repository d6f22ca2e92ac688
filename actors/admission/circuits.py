"""Opens, probes and closes circuits, and moves keys between their breakers and the slots."""

from collections.abc import Iterable

from msgspec.structs import replace

from corral.actors.admission.breaker import Breaker, format_circuit_id
from corral.actors.admission.context import AdmissionContext, index_by_ancestor
from corral.protocol.messages.admission import CircuitsChanged, EnterQueue, Pause, Paused, Resumed
from corral.protocol.messages.base import get_batch_address, get_fence_address
from corral.protocol.messages.hooks import HOOKS, ProviderChanged, ProviderHookEvent


def handle_open_circuit(context: AdmissionContext, entry: EnterQueue, pause: Pause) -> None:
    key = entry.key
    entry = context.entries[key] = replace(entry, admitted=False)
    assert entry.circuit
    context.admitted.discard(key)
    context.blocked.pop(key, None)
    context.remove_from_waiting(entry)
    lender = context.free_slot(key)
    if breaker := context.get_breaker(entry):
        is_replaced = breaker.update_pause(key, pause, context.now)
        _delay_entry(context, breaker, entry, is_started=True)
    else:
        breaker = Breaker(entry.circuit, pause)
        context.breakers[format_circuit_id(breaker.circuit)] = breaker
        is_replaced = True
        _notify_hooks(context, "provider_paused", breaker, key)
        _delay_entry(context, breaker, entry, is_started=True)
        for other in [context.entries[ready_key] for ready_key in context.ready]:
            if other.circuit == entry.circuit and breaker.should_delay(other):
                context.remove_from_waiting(other)
                _delay_entry(context, breaker, other)
    breaker.reporter_parent, breaker.reported_at = entry.parent, context.now
    if breaker.probe is None:
        _send_pause(context, breaker, breaker.iterate_keys() if is_replaced else [key])
        _advance_breaker(context, breaker)
    else:
        _send_pause(context, breaker, [key])
    context.fill_slots(lender)


def handle_close_circuit(context: AdmissionContext, probe: EnterQueue) -> None:
    if not (breaker := context.get_breaker(probe)):
        return
    del context.breakers[format_circuit_id(breaker.circuit)]
    _notify_hooks(context, "provider_resumed", breaker, probe.key)
    entries = [
        context.entries[key] for key in breaker.iterate_keys() if key not in context.admitted
    ]
    _reschedule_entries(context, entries)
    for entry in entries:
        if entry.key not in context.admitted:
            context.send(get_fence_address(entry.key), Resumed(entry.number))


def handle_group_repeated(context: AdmissionContext, key: str) -> None:
    for breaker in context.breakers.values():
        if breaker.reporter_parent == key:
            breaker.reporter_parent = None


def handle_tick(context: AdmissionContext) -> None:
    if context.is_recovering:
        context.is_recovering = False
        _reschedule_entries(context, [context.entries[key] for key in context.ready])
    for breaker in [breaker for breaker in context.breakers.values() if breaker.probe is None]:
        _advance_breaker(context, breaker)


def restore_pause(context: AdmissionContext, entry: EnterQueue) -> None:
    """Rebuild a breaker from the latest pause that any of its fences has stored."""
    assert entry.circuit
    if not (entry.admitted or context.is_recovering):
        context.is_recovering = True
        context.set_timer(context.now)
    if entry.pause is None:
        return
    breaker = context.breakers.setdefault(
        format_circuit_id(entry.circuit), Breaker(entry.circuit, entry.pause)
    )
    breaker.pause = max(breaker.pause, entry.pause, key=lambda pause: pause.retry_at)
    if entry.admitted and breaker.probe is None:
        breaker.add_key(entry.key, is_started=True)
        breaker.probe = entry.key


def find_delaying_breaker(context: AdmissionContext, entry: EnterQueue) -> Breaker | None:
    breaker = None if entry.admitted or context.is_recovering else context.get_breaker(entry)
    return breaker if breaker and breaker.should_delay(entry) else None


def delay_arrival(context: AdmissionContext, breaker: Breaker, entry: EnterQueue) -> None:
    is_early = breaker.needs_early_probe(entry, context.now)
    _delay_entry(context, breaker, entry, is_started=entry.pause is not None)
    if breaker.probe is None:
        _advance_breaker(context, breaker, [entry.key], is_early)
    if breaker.probe not in (None, entry.key):
        # Its wait begins, but the probe decides whether the reset time still holds.
        pause = Pause(breaker.pause.error, min(breaker.pause.retry_at, context.now))
        context.send(get_fence_address(entry.key), Paused(entry.number, pause))


def _delay_entry(
    context: AdmissionContext, breaker: Breaker, entry: EnterQueue, is_started: bool = False
) -> None:
    breaker.add_key(entry.key, is_started)
    index_by_ancestor(context.queued_by_ancestor, entry.key, entry.lineage)


def _advance_breaker(
    context: AdmissionContext,
    breaker: Breaker,
    keys_to_notify: Iterable[str] = (),
    is_early: bool = False,
) -> None:
    """Admit the probe of an open circuit if it is due, or else wait for that time."""
    if not is_early and context.now < breaker.due_at:
        _send_pause(context, breaker, keys_to_notify)
        context.set_timer(breaker.due_at)
    elif breaker.first_key is None:
        del context.breakers[format_circuit_id(breaker.circuit)]
    else:
        breaker.probe = breaker.first_key
        context.remove_from_waiting(context.entries[breaker.probe])
        context.admit_or_enqueue(context.entries[breaker.probe])


def _send_pause(context: AdmissionContext, breaker: Breaker, keys: Iterable[str]) -> None:
    for key in keys:
        context.send(get_fence_address(key), Paused(context.entries[key].number, breaker.pause))


def _notify_hooks(
    context: AdmissionContext, event: ProviderHookEvent, breaker: Breaker, key: str
) -> None:
    if context.has_hooks:
        circuit, pause = breaker.circuit, breaker.pause
        retry_at = pause.retry_at if event == "provider_paused" else None
        change = ProviderChanged(event, key, circuit.provider, circuit.model, pause.error, retry_at)
        context.send(HOOKS, change)


def notify_watchers(context: AdmissionContext) -> None:
    open_circuits = tuple(breaker.circuit for breaker in context.breakers.values())
    for batch_key, sent_circuits in context.circuits_by_watcher.items():
        if sent_circuits != open_circuits:
            context.circuits_by_watcher[batch_key] = open_circuits
            change = CircuitsChanged(open_circuits, is_serial=context.max_running == 1)
            context.send(get_batch_address(batch_key), change)


def withdraw_entry(context: AdmissionContext, entry: EnterQueue) -> None:
    """Remove `entry` from the waiting keys. If it was the probe, replace it."""
    context.remove_from_waiting(entry)
    breaker = context.get_breaker(entry)
    if breaker and entry.key in breaker:
        was_probe = breaker.probe == entry.key
        breaker.remove_key(entry.key)
        if was_probe or breaker.first_key is None:
            _advance_breaker(context, breaker, breaker.iterate_keys())


def _reschedule_entries(context: AdmissionContext, entries: list[EnterQueue]) -> None:
    for entry in entries:  # all first, so that no parent lends its slot to an unrelated turn
        context.remove_from_waiting(entry)
    for entry in entries:
        schedule_entry(context, entry)


def schedule_entry(context: AdmissionContext, entry: EnterQueue) -> None:
    """Admit the head of a queue, or make it wait for a breaker or a slot."""
    if breaker := find_delaying_breaker(context, entry):
        delay_arrival(context, breaker, entry)
        context.fill_slots()
    else:
        context.admit_or_enqueue(entry)
