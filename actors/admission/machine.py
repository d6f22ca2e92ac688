"""Decides which phase may run. It stores nothing: each fence enters again after a restart."""

from typing import assert_never

from msgspec.structs import replace

from corral.actors.admission import circuits
from corral.actors.admission.context import AdmissionContext, discard_key, index_by_ancestor
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.replies import MetricsReply
from corral.protocol.messages.admission import (
    AddQueueMetrics,
    Block,
    CloseCircuit,
    Configure,
    EnterQueue,
    Flush,
    Flushed,
    GroupRepeated,
    LeaveQueue,
    OpenCircuit,
    QueueEntered,
    WatchCircuits,
)
from corral.protocol.messages.base import STATUS_INDEX, PeerUp, Tick, get_fence_address
from corral.protocol.messages.calls import DescribeAgents, QueueHead

AdmissionEvent = (
    Configure
    | EnterQueue
    | Block
    | LeaveQueue
    | OpenCircuit
    | CloseCircuit
    | GroupRepeated
    | WatchCircuits
    | Flush
    | DescribeAgents
    | AddQueueMetrics
    | PeerUp
    | Tick
)


class Admission(AdmissionContext):
    def handle_event(self, event: AdmissionEvent) -> None:
        match event:
            case EnterQueue():
                self._handle_enter_queue(event)
            case LeaveQueue(key) if key in self.entries:
                self._handle_leave_queue(self.entries[key])
            case Block(key, error) if key in self.entries:
                self.blocked[key] = error
                circuits.withdraw_entry(self, self.entries[key])
                self.fill_slots(self.free_slot(key))
            case OpenCircuit(key, pause) if key in self.entries:
                circuits.handle_open_circuit(self, self.entries[key], pause)
            case CloseCircuit(key) if key in self.entries:
                circuits.handle_close_circuit(self, self.entries[key])
            case GroupRepeated(key):
                circuits.handle_group_repeated(self, key)
            case WatchCircuits(batch_key, is_watching):
                self.circuits_by_watcher.pop(batch_key, None)
                if is_watching:
                    self.circuits_by_watcher[batch_key] = None
            case Tick():
                circuits.handle_tick(self)
            case Configure(max_running, has_hooks):
                self.max_running, self.has_hooks = max_running, has_hooks
                self.circuits_by_watcher = dict.fromkeys(self.circuits_by_watcher)  # notifies all
                self.fill_slots()
            case Flush():
                self._handle_flush(event)
            case DescribeAgents():
                self._handle_describe_agents(event)
            case AddQueueMetrics():
                self._handle_add_queue_metrics(event)
            case LeaveQueue() | Block() | OpenCircuit() | CloseCircuit():
                pass  # the key has left the queue
            case PeerUp():
                pass
            case _:
                assert_never(event)
        if self.circuits_by_watcher:
            circuits.notify_watchers(self)

    def _handle_enter_queue(self, entry: EnterQueue) -> None:
        address, head = get_fence_address(entry.key), self.get_head(entry.agent_id)
        if head is not None and (rejection := self._get_rejection(entry, head)):
            self.send(address, QueueEntered(False, rejection=rejection))
            return
        self.entries[entry.key] = entry
        queue = self.agent_queues.setdefault(entry.agent_id, {})
        queue[entry.key] = None
        if entry.recovering and entry.circuit:
            circuits.restore_pause(self, entry)
        if head is not None and not entry.admitted:
            # A turn cannot be waiting for a prompt that it has queued behind itself.
            ancestors = [ancestor for ancestor in entry.lineage if ancestor not in queue]
            index_by_ancestor(self.queued_by_ancestor, entry.key, ancestors)
            self.send(address, QueueEntered(False, behind_another=True))
        elif breaker := circuits.find_delaying_breaker(self, entry):
            self.send(address, QueueEntered(False))
            circuits.delay_arrival(self, breaker, entry)
        else:
            is_admitted = self.try_admit(entry)
            is_probe = is_admitted and self.is_probe(entry)
            self.send(address, QueueEntered(is_admitted, head is not None, is_probe=is_probe))
        self.fill_slots()

    def _get_rejection(self, entry: EnterQueue, head: str) -> ErrorInfo | None:
        if entry.recovering:
            return None
        if head in self.blocked:
            return self.blocked[head]
        if entry.awaited and head in entry.lineage:
            message = f"The agent's turn {head!r} is waiting for this request. Use --detach."
        elif entry.only_if_free:
            message = f"The agent is busy with {head!r}. Wait for that, or use --busy queue."
        else:
            return None
        return ErrorInfo(ErrorCode.AGENT_BUSY, message)

    def _handle_leave_queue(self, entry: EnterQueue) -> None:
        was_head = self.get_head(entry.agent_id) == entry.key
        circuits.withdraw_entry(self, entry)
        lender = self.free_slot(entry.key)
        del self.entries[entry.key]
        self.admitted.discard(entry.key)
        self.blocked.pop(entry.key, None)
        discard_key(self.agent_queues, entry.agent_id, entry.key)
        head = self.get_head(entry.agent_id)
        if head is None or not was_head or self.is_scheduled(self.entries[head]):
            self.fill_slots(lender)
            return
        successor = self.entries[head]
        self.remove_from_waiting(successor)
        self.fill_slots(lender)  # keys that were already ready take precedence
        circuits.schedule_entry(self, successor)

    def _handle_flush(self, flush: Flush) -> None:
        for key in self.agent_queues.get(flush.agent_id, ()):
            if (number := self.entries[key].number) < flush.number:
                self.send(get_fence_address(key), Flushed(number, flush.reason))

    def _handle_describe_agents(self, query: DescribeAgents) -> None:
        heads = {
            agent.id: self._describe_head(self.entries[head])
            for agent in query.agents
            if (head := self.get_head(agent.id)) is not None
        }
        self.send(STATUS_INDEX, replace(query, queue_heads=heads))

    def _describe_head(self, entry: EnterQueue) -> QueueHead:
        breaker = self.get_breaker(entry)
        if breaker and entry.key in breaker and entry.key not in self.admitted:
            return QueueHead(entry.number, False, breaker.pause.retry_at)
        return QueueHead(entry.number, entry.key in self.admitted)

    def _handle_add_queue_metrics(self, query: AddQueueMetrics) -> None:
        waiting_count = sum(
            key not in self.admitted
            for breaker in self.breakers.values()
            for key in breaker.iterate_keys()
        )
        queues = replace(
            query.metrics.queues,
            running=len(self.slot_owners) + len(self.lender_by_borrower),
            queued=len(self.entries) - len(self.admitted) - waiting_count,
            waiting=waiting_count,
            max_running=self.max_running,
        )
        metrics = replace(query.metrics, queues=queues)
        self.effects.append(query.reply_to.make_reply(MetricsReply, metrics))
