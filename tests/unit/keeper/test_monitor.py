"""The schedule of a keeper's resource samples."""

import os
import subprocess
import sys

from corral.actors.keeper import process_tree, wire
from corral.actors.keeper.process.memory import MemoryMeter
from corral.actors.keeper.process.monitor import ResourceMonitor
from corral.actors.keeper.records import KeeperStatus
from tests.integration.sandbox import resource_load


def test_output_updates_cpu_time_while_a_costly_memory_sample_is_postponed(monkeypatch):
    sample_times = []

    def measure_slowly(_meter, _processes, _limit, now):
        sample_times.append(now)
        resource_load.compute(0.2)  # the next sample is then due after 10 s
        return 1

    monkeypatch.setattr(MemoryMeter, "measure", measure_slowly)
    status = KeeperStatus()
    monitor = ResourceMonitor(process_tree.read_process(os.getpid()), status, False)
    monitor.configure(wire.MONITOR_HEADER.pack(0, 0, False), 0)
    monitor.check(0, has_new_output=True)
    earlier_cpu_ms = status.cpu_ms

    subprocess.run([sys.executable, resource_load.__file__, "compute=0.2"], check=True)
    monitor.check(9, has_new_output=True)

    assert status.cpu_ms - earlier_cpu_ms >= 150
    assert sample_times == [0]
