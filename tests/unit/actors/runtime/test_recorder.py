import json
from contextlib import closing

from corral.actors.runtime.clock import Clock
from corral.actors.runtime.recorder import Recorder
from corral.actors.runtime.state_machine import StateMachine
from corral.protocol.messages.base import Tick


class SuspendableMachine(StateMachine):
    is_suspended: bool = False

    def can_snapshot(self):
        return not self.is_suspended


def read_entries(path):
    entries = map(json.loads, path.read_text().splitlines())
    return [(entry["type"], entry["actor"]) for entry in entries if "actor" in entry]


def test_suspended_machine_stays_in_previous_file_until_its_snapshot(tmp_path):
    machines = {"idle": SuspendableMachine(), "busy": SuspendableMachine(True)}
    with closing(Recorder(tmp_path, "core", Clock("boot", 0), 80_000)) as recorder:

        def step_machines():
            for address in machines:
                recorder.record_step(address, 0, Tick(), [])
            recorder.flush(machines)

        recorder.flush({})
        while len(paths := sorted(tmp_path.iterdir())) < 2:
            step_machines()
        earlier_entries = read_entries(paths[0])
        machines["busy"].is_suspended = False
        step_machines()
        step_machines()
    assert read_entries(paths[0]) == [*earlier_entries, ("step", "busy")]
    assert read_entries(paths[1]) == [
        ("snapshot", "idle"),
        ("step", "idle"),
        ("snapshot", "busy"),
        ("step", "idle"),
        ("step", "busy"),
    ]
