import pytest
from msgspec.structs import replace

from corral.actors.fence import remote
from corral.actors.hub import host
from corral.protocol.api.requests import Inspect, Limits, SendPrompt
from corral.protocol.storage.records import COMPLETION_BY_REASON
from tests.simulation.harness import run_seeds
from tests.simulation.hub_simulation import HubSimulation
from tests.simulation.violations import InvariantViolation


@pytest.mark.parametrize("first_seed", range(0, 500, 100))
def test_invariants_hold_through_hub(first_seed, tmp_path):
    run_seeds(HubSimulation, range(first_seed, first_seed + 100), tmp_path, "--hub")


def test_rejected_request_repeated_after_deadline_is_not_reported_as_lost(tmp_path):
    simulation = HubSimulation(0, tmp_path)
    clients, simulation.faults = simulation.clients, {}
    clients.send_random_request = lambda: None
    prompt = SendPrompt("key", "missing-agent", "quick key")
    expired_prompt = replace(prompt, limits=Limits(timeout=0))
    for delay_s, request in enumerate([prompt, Inspect("key"), expired_prompt], 1):
        simulation.timeline.call_later(delay_s, clients.send_request, request)
    simulation.run()
    assert simulation.invariants.rejected_keys == simulation.invariants.acknowledged == {"key"}
    *_, final_call = clients.calls.values()
    assert (final_call.operation.phases, final_call.operation.result) == ((), "timed_out")


def test_resends_do_not_multiply_under_message_loss(tmp_path):
    for seed in range(20):
        simulation = HubSimulation(seed, tmp_path)
        simulation.faults = {"loss": 0.3}
        simulation.run()


def test_seed_is_deterministic(tmp_path):
    for seed in range(10):
        for name in ("first", "second"):
            simulation = HubSimulation(seed, tmp_path)
            simulation.run()
            simulation.write_trace(tmp_path / name)
        assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def treat_disconnect_as_stop_confirmation(monkeypatch):
    advance_phase = host.HostMachine._advance_phase

    def faulty_advance_phase(self, phase):
        if phase.relay.fence and not self.state.connected:
            return self._complete_phase(phase, COMPLETION_BY_REASON[phase.relay.fence])
        return advance_phase(self, phase)

    monkeypatch.setattr(host.HostMachine, "_advance_phase", faulty_advance_phase)


def treat_resent_relay_as_first(monkeypatch):
    build_relay = remote.build_relay
    monkeypatch.setattr(
        remote,
        "build_relay",
        lambda record, phase, force, _: build_relay(record, phase, force, True),
    )


def skip_resending_call(monkeypatch):
    send_call = host.HostMachine._send_call

    def faulty_send_call(self, phase):
        is_repeat = phase.maybe_sent and phase.stage == "submit"
        return self.set_timer(self.now + 1000) if is_repeat else send_call(self, phase)

    monkeypatch.setattr(host.HostMachine, "_send_call", faulty_send_call)


@pytest.mark.parametrize(
    "plant_bug",
    [treat_disconnect_as_stop_confirmation, treat_resent_relay_as_first, skip_resending_call],
)
def test_simulator_detects_planted_bug(plant_bug, tmp_path, monkeypatch):
    plant_bug(monkeypatch)
    with pytest.raises(InvariantViolation):
        for seed in range(2000):
            HubSimulation(seed, tmp_path).run()
