"""The faults for one home: signals for its daemon and keepers, a full disk, and removed files."""

import os
import select
import shutil
import signal
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

from corral import Client
from corral.actors.keeper.files import SPOOL
from corral.protocol.storage.home import Home
from scripts.chaos_test import processes
from scripts.chaos_test.disk import Tmpfs
from scripts.chaos_test.records import Fault, FaultKind, open_fault_log
from tests.support.processes import read_proc_file

MEAN_FAULT_INTERVAL_S = 0.35
MAX_PAUSE_S = 0.6
MAX_DISK_FULL_S = 2
CYCLE_LENGTH = 20  # calls of `inject_next`, in which each enabled fault is injected
KEEPER_KILLS_PER_CYCLE = 5


class FaultInjector:
    def __init__(
        self, home: Path, seed: int, disabled: Collection[str], disk: Tmpfs | None
    ) -> None:
        self._home, self._name = Home(home), home.name
        self._client = Client(home)
        self._rng = Random(seed)
        self._log = open_fault_log(home.parent)
        self._disk = disk
        self._disk_full_until: float | None = None
        self._refills_disk = False
        self._injectors: list[Callable[[], None] | None] = [self._fill_disk] if disk else []
        if "keepers" not in disabled:
            self._injectors += [self._kill_keeper] * KEEPER_KILLS_PER_CYCLE
        if "runtime-files" not in disabled:
            self._injectors.append(self._remove_runtime_file)
        self._injectors += [None] * (CYCLE_LENGTH - len(self._injectors))
        self._schedule: list[Callable[[], None] | None] = []

    def inject_next(self) -> None:
        """Inject the next scheduled fault, if any, and then signal the daemon."""
        rng = self._rng
        self._schedule = self._schedule or rng.sample(self._injectors, CYCLE_LENGTH)
        inject, delay_s = self._schedule.pop(), rng.uniform(0, 2 * MEAN_FAULT_INTERVAL_S)
        first_delay_s = rng.uniform(0, delay_s)
        time.sleep(first_delay_s)
        if inject:
            inject()
        time.sleep(delay_s - first_delay_s)
        self._signal_daemon()
        if self._disk_full_until and self._disk_full_until <= time.monotonic():
            self.free_disk()
        elif self._disk and self._disk_full_until and self._refills_disk:
            self._disk.fill()

    def free_disk(self) -> None:
        if self._disk and self._disk_full_until:
            self._disk.free()
            self._disk_full_until = None
            self._record_fault("disk_free")

    def _signal_daemon(self) -> None:
        """Signal a random subset of the daemon's processes. SIGCONT follows every SIGSTOP."""
        rng = self._rng
        with ExitStack() as stack:
            pidfds = self._open_daemon_pidfds(stack)
            count = min(len(pidfds), rng.choice((1, 1, 1, 2, 2, 3, len(pidfds))))
            targets = {role: pidfds[role] for role in rng.sample(sorted(pidfds), count)}
            if rng.random() < 0.25:
                # Messages to a stopped process queue up, and are then lost or delivered late.
                stack.callback(self._send_signal, targets, signal.SIGCONT, "resume")
                self._send_signal(targets, signal.SIGSTOP, "pause")
                time.sleep(rng.uniform(0, MAX_PAUSE_S))
                targets = {role: pidfd for role, pidfd in pidfds.items() if rng.random() < 0.3}
            self._send_signal(targets, signal.SIGKILL, "kill")

    def _open_daemon_pidfds(self, stack: ExitStack) -> dict[str, int]:
        """Return a pidfd per role. The pids from `daemon_status` may be stale, so verify each."""
        pidfds = {}
        home_paths = {str(self._home.root), str(self._home.keepers)}
        for process in self._client.daemon_status().processes:
            pidfd = stack.enter_context(processes.open_descendant_pidfd(process.pid))
            if pidfd is not None and home_paths.intersection(
                processes.read_command_line(process.pid)
            ):
                pidfds[process.role] = pidfd
        return pidfds

    def _send_signal(
        self, targets: dict[str, int], signal_number: signal.Signals, kind: FaultKind
    ) -> None:
        for role, pidfd in targets.items():
            if processes.send_signal(pidfd, signal_number):
                self._record_fault(kind, role)

    def _kill_keeper(self) -> None:
        """Half of the time, prefer the short-lived keepers: a merge queue's, then any job's."""
        spools = [
            (pid, path) for pid in processes.list_descendants() if (path := self._find_spool(pid))
        ]
        self._rng.shuffle(spools)
        if self._rng.random() < 0.5:
            for prefix in ("/jobs-", "/jobs-merge_queue"):
                spools.sort(key=lambda entry: prefix not in os.path.realpath(entry[1]))
        for pid, _ in spools:
            with (
                processes.open_descendant_pidfd(pid) as pidfd,
                suppress(FileNotFoundError, ProcessLookupError),
            ):
                if pidfd is not None and (path := self._find_spool(pid)):
                    return self._kill_and_record(pidfd, path)

    def _kill_and_record(self, pidfd: int, spool_path: str) -> None:
        # A spare keeper renames its directory, so the name is final only after its exit.
        with ExitStack() as stack:
            spool_fd = os.open(spool_path, os.O_PATH)
            stack.callback(os.close, spool_fd)
            signal_time = time.monotonic()
            if processes.send_signal(pidfd, signal.SIGKILL):
                select.select([pidfd], [], [])
                directory = Path(os.readlink(f"/proc/self/fd/{spool_fd}")).parent
                self._log.append(Fault("keeper_kill", self._name, signal_time, directory.name))

    def _find_spool(self, pid: int) -> str | None:
        """Return /proc's link to the open spool, if `pid` is a keeper of this home."""
        if read_proc_file(pid, "comm") == b"corral-keeper\n":
            with suppress(OSError):
                for link in Path(f"/proc/{pid}/fd").iterdir():
                    if link.readlink().full_match(self._home.keepers / "*" / SPOOL):
                        return str(link)
        return None

    def _fill_disk(self) -> None:
        assert self._disk
        if not self._disk_full_until:
            self._record_fault("disk_fill")
        self._disk_full_until = time.monotonic() + self._rng.uniform(0, MAX_DISK_FULL_S)
        # A refill also consumes the space that the daemon frees.
        self._refills_disk = self._rng.random() < 0.5
        self._disk.fill()

    def _remove_runtime_file(self) -> None:
        directory = self._home.run
        paths = sorted(directory.glob("*"))
        if self._rng.random() < 0.4 or not paths:
            self._record_fault("runtime_file_removal", directory.name)
            shutil.rmtree(directory, ignore_errors=True)
        else:
            path = self._rng.choice(paths)
            self._record_fault("runtime_file_removal", path.name)
            path.unlink(missing_ok=True)

    def _record_fault(self, kind: FaultKind, target: str = "") -> None:
        self._log.append(Fault(kind, self._name, time.monotonic(), target))
