"""Creates and restores the state machines that a trace names. It creates no I/O actor."""

from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

import msgspec
from msgspec import Raw

from corral.actors.daemon.topology import build_process_specs
from corral.actors.runtime.state_machine import StateMachine
from corral.protocol.messages.base import Effect, Message, StopActor
from corral.protocol.storage import trace
from corral.protocol.storage.home import Home

FactoriesByKind = Mapping[str, Callable[[str], StateMachine]]


def get_actor_kind(address: str) -> str:
    return address.partition("/")[0]


def _build_factories_by_process(boot: str) -> dict[str, FactoriesByKind]:
    specs = build_process_specs(Home("/"), boot, "", lambda: None)
    return {spec.name: spec.machines for spec in specs}


class MachineRegistry:
    def __init__(self) -> None:
        self.machines: dict[str, StateMachine] = {}
        self._boot = ""
        self._factories_by_process = _build_factories_by_process(self._boot)
        self._factories: dict[str, Callable[[str], StateMachine]] = {}  # of the started processes
        self.event_unions: dict[str, Any] = {
            kind: get_type_hints(factory("").handle_event)["event"]
            for factories in self._factories_by_process.values()
            for kind, factory in factories.items()
        }
        self.kinds = frozenset(self.event_unions)
        self._event_decoders: dict[str, Callable[[Raw], Message]] = {
            kind: msgspec.json.Decoder(union).decode for kind, union in self.event_unions.items()
        }

    def get_process_name(self, actor: str) -> str:
        kind, processes = get_actor_kind(actor), self._factories_by_process
        return next((name for name, factories in processes.items() if kind in factories), "")

    def start(self, start: trace.TraceStart) -> None:
        """Discard the machines of the process that `start` names, and allow new ones."""
        if start.boot != self._boot:
            self._boot = start.boot
            self._factories_by_process = _build_factories_by_process(start.boot)
        factories = self._factories_by_process.get(start.shell, {})
        self._factories.update(factories)
        for actor in [actor for actor in self.machines if get_actor_kind(actor) in factories]:
            del self.machines[actor]

    def decode_state(self, actor: str, state: Raw) -> Any:
        return msgspec.json.decode(state, type=type(self._create_machine(actor)))

    def decode_event(self, actor: str, event: Raw) -> Message:
        return self._event_decoders[get_actor_kind(actor)](event)

    def get_machine(self, actor: str) -> StateMachine:
        machine = self.machines.get(actor)
        if machine is None:
            machine = self.machines[actor] = self._create_machine(actor)
        return machine

    def step(self, actor: str, event: Message, at: float) -> list[Effect]:
        effects = self.get_machine(actor).step(event, at)
        if effects and type(effects[-1]) is StopActor:
            del self.machines[actor]
        return effects

    def _create_machine(self, actor: str) -> StateMachine:
        kind, _, name = actor.partition("/")
        return self._factories[kind](name)
