"""In-process message delivery. Every event and effect passes through it, and it does no I/O."""

from collections import deque
from collections.abc import Callable, Mapping

from corral.actors.runtime.interfaces import Callback, IOActor, SendFunction
from corral.actors.runtime.state_machine import StateMachine
from corral.actors.runtime.timers import Timers
from corral.protocol.messages.base import Effect, Message, PeerUp, Send, SetTimer, Tick

# Takes the address, the time, the event and the effects, which are None if the step raised.
StepObserver = Callable[[str, float, Message, list[Effect] | None], None]


class Dispatcher:
    """Delivers messages, in the order sent, to the actors of one event loop."""

    def __init__(
        self,
        get_time: Callable[[], float],
        machine_factories: Mapping[str, Callable[[str], StateMachine]],
        send_remote: SendFunction,
        on_step: StepObserver | None = None,
        flush_remote: Callback = lambda: None,
    ) -> None:
        """`machine_factories[kind](name)` creates the machine for the address `kind/name`."""
        self.io_actors: dict[str, IOActor] = {}
        self.machines: dict[str, StateMachine] = {}
        self.timers: Timers[str] = Timers()
        self._get_time = get_time
        self._machine_factories = machine_factories
        self._send_remote = send_remote
        self._flush_remote = flush_remote
        self._on_step = on_step
        self._queue: deque[tuple[str, Message]] = deque()

    def send(self, to: str, message: Message) -> None:
        self._queue.append((to, message))

    def announce_peer(self) -> None:
        for address in self.machines:
            self.send(address, PeerUp())
        for io_actor in self.io_actors.values():
            io_actor.handle_peer_up()

    def run(self) -> None:
        """Enqueue a Tick for each expired timer, then dispatch until the queue is empty."""
        for address in self.timers.pop_due(self._get_time()):
            self.send(address, Tick())
        queue = self._queue
        while True:
            while queue:
                self._deliver_message(*queue.popleft())
            self._flush_remote()  # first, because an I/O actor's flush may be slow
            for io_actor in self.io_actors.values():
                io_actor.flush()
                if queue:  # deliver first, so that a commit starts before later actors flush
                    break
            else:
                return

    def _deliver_message(self, address: str, message: Message) -> None:
        if machine := self.machines.get(address):
            self._step_machine(address, machine, message)
        elif io_actor := self.io_actors.get(address):
            io_actor.handle(message)
        else:
            kind, _, name = address.partition("/")
            if kind in self._machine_factories:
                machine = self.machines[address] = self._machine_factories[kind](name)
                self._step_machine(address, machine, message)
            else:
                self._send_remote(address, message)

    def _step_machine(self, address: str, machine: StateMachine, event: Message) -> None:
        now = self._get_time()
        effects = None
        try:
            effects = machine.step(event, now)
        finally:
            if self._on_step:
                self._on_step(address, now, event, effects)
        for effect in effects:
            if isinstance(effect, Send):
                self._queue.append((effect.to, effect.message))
            elif isinstance(effect, SetTimer):
                self.timers.set(address, effect.at)
            else:
                del self.machines[address]
                self.timers.cancel(address)
