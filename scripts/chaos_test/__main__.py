"""Run concurrent clients against a daemon under fault injection, and audit its guarantees.

The test kills daemon processes and keepers, fills a private tmpfs, removes runtime files and uses
worktrees. Fault injection ends when the --operations and --kills counts are reached and each kind
of fault has occurred, or after --seconds. On a violation, the exit code is 1 and the scratch
directory is kept.
"""

import argparse
import json
import math
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

from corral import Client, CorralError
from scripts.chaos_test import processes, repository
from scripts.chaos_test.audit import audit_history
from scripts.chaos_test.batching import audit as batch_audit
from scripts.chaos_test.batching.records import open_batch_log
from scripts.chaos_test.disk import Tmpfs, enter_mount_namespace
from scripts.chaos_test.environment import (
    build_agent_command,
    check_leftover_files,
    check_leftover_processes,
    check_tracebacks,
    isolate_environment,
)
from scripts.chaos_test.faults import FaultInjector
from scripts.chaos_test.history import History
from scripts.chaos_test.link import HOST, LinkFaultInjector, join_host
from scripts.chaos_test.merging.audit import (
    HISTORY_CHECKS,
    audit_merges,
    audit_pruning,
    list_merges,
    merge_last_task,
)
from scripts.chaos_test.merging.tasks import configure_project
from scripts.chaos_test.recording_client import RecordingClient
from scripts.chaos_test.records import (
    FALLBACK_PROVIDER,
    FaultKind,
    Request,
    ResponseEntry,
    open_agent_log,
    open_client_log,
    open_fault_log,
)

DEFAULT_DURATION_S = 20
MAX_DURATION_S = 1800  # to reach --operations and --kills
TIMEOUT_S = 120  # for any response during the run, and for each shutdown stage
# On a loaded machine, faults can arrive faster than a daemon starts. Only a daemon that gets no
# new fault must make progress, so injection is suspended after this long without a response.
SUSPEND_FAULTS_AFTER_S = 10
MAX_PRINTED_FINDINGS = 30
OPTIONAL_FAULTS: dict[str, FaultKind] = {
    "keepers": "keeper_kill",
    "disk": "disk_fill",
    "runtime-files": "runtime_file_removal",
}
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class Report:
    """The field names are the keys of `scripts/chaos --json`."""

    seed: int
    seconds: float = 0
    operations: int = 0  # requests that were answered without rejection during fault injection
    kills: int = 0  # daemon processes that received SIGKILL
    pauses: int = 0  # daemon processes that received SIGSTOP
    keeper_kills: int = 0
    disk_fills: int = 0
    runtime_file_removals: int = 0
    restarts: int = 0
    partitions: int = 0  # of the link to the host
    keys: int = 0
    launches: int = 0
    prompts: int = 0
    outages: int = 0
    failed_checks: int = 0
    follow_ups: int = 0
    fallbacks: int = 0
    worktrees: int = 0  # in which setup started
    setup_cancels: int = 0
    file_writes: int = 0  # uncommitted changes in worktrees
    actions: dict[str, int] = field(default_factory=dict)  # answered requests, by action
    errors: dict[str, int] = field(default_factory=dict)  # keys, by error or rejection code
    results: dict[str, int] = field(default_factory=dict)  # keys, by result
    merges: dict[str, int] = field(default_factory=dict)  # keys that merge, by result
    batch_tasks: dict[str, int] = field(default_factory=dict)  # by result
    cgroups: bool = False
    violations: int = 0
    findings: list[str] = field(default_factory=list)
    kept: str | None = None


def inject_faults(injectors: list[FaultInjector], link: LinkFaultInjector | None) -> None:
    for injector in injectors:
        injector.inject_next()
    if link:
        link.inject_next()


def clear_faults(injectors: list[FaultInjector], link: LinkFaultInjector | None) -> None:
    for injector in injectors:
        injector.free_disk()
    if link:
        link.restore_link()


def run_workload(
    root: Path,
    options: argparse.Namespace,
    report: Report,
    injectors: list[FaultInjector],
    link: LinkFaultInjector | None,
) -> None:
    """Run the workload under fault injection, then stop injecting and wait for it to exit."""
    client_log, fault_log = open_client_log(root), open_fault_log(root)
    fault_counts: Counter[FaultKind] = Counter()
    required_kinds = [kind for name, kind in OPTIONAL_FAULTS.items() if name not in options.without]
    package = "scripts.chaos_test" + ".merging" * options.merges + ".batching" * options.batches
    command = [sys.executable, "-m", f"{package}.workload", str(root), str(report.seed)]
    with (root / "workload.log").open("w") as stderr_file:
        workload = subprocess.Popen(
            command, stdin=subprocess.PIPE, stderr=stderr_file, start_new_session=True
        )
    has_goal = options.operations or options.kills
    duration_s = options.seconds or (MAX_DURATION_S if has_goal else DEFAULT_DURATION_S)
    start_time = last_response_time = time.monotonic()
    while (now := time.monotonic()) < min(start_time + duration_s, last_response_time + TIMEOUT_S):
        if now < last_response_time + SUSPEND_FAULTS_AFTER_S:
            inject_faults(injectors, link)
        else:
            clear_faults(injectors, link)
            time.sleep(0.2)
        fault_counts.update(fault.kind for fault in fault_log.read_new_entries())
        processes.reap_children()
        if response_count := sum(
            isinstance(entry, ResponseEntry) and not entry.rejection
            for entry in client_log.read_new_entries()
        ):
            report.operations += response_count
            last_response_time = now
        has_counts = (
            report.operations >= options.operations and fault_counts["kill"] >= options.kills
        )
        if has_goal and has_counts and all(fault_counts[kind] for kind in required_kinds):
            break
    report.seconds = round(time.monotonic() - start_time, 1)
    report.kills, report.pauses = fault_counts["kill"], fault_counts["pause"]
    report.keeper_kills, report.disk_fills = fault_counts["keeper_kill"], fault_counts["disk_fill"]
    report.runtime_file_removals = fault_counts["runtime_file_removal"]
    clear_faults(injectors, link)
    if link:
        report.partitions = link.partition_count
    if now >= last_response_time + TIMEOUT_S:
        report.findings.append(f"stuck: no request was answered for {TIMEOUT_S} s")
    with guard_stage("the clients to finish", report):
        workload.communicate()
    workload.kill()


def settle_and_stop(root: Path, report: Report, has_merges: bool) -> None:
    """Record the final state of every key and agent, and stop the daemon."""
    recorder = RecordingClient(root)
    with guard_stage("every key to settle", report):
        keys = list(History(open_client_log(root).read_new_entries(), ()).keys)
        while keys:
            recorder.resolve_unknown()
            operations = [recorder.send_request(Request("inspect", key)) for key in keys]
            keys = [
                operation.key
                for operation in operations
                if operation and operation.outcome != "settled"
            ]
            time.sleep(0.2 if keys else 0)
    with guard_stage("quarantined agents to stop", report):
        for agent in recorder.client.ls(all=True):
            if agent.status == "quarantined":  # its keeper was killed while it was idle
                recorder.send_request(Request("stop", f"last-{agent.id}", agent.id))
        recorder.resolve_unknown()
    with guard_stage("the event logs", report):
        for agent in recorder.client.ls(all=True):
            recorder.send_request(Request("logs", agent=agent.id))
            if agent.status not in ("idle", "stopped", "archived"):
                report.findings.append(f"stuck: the agent {agent.id} is {agent.status}")
    if repository.get_checkout(root).exists():
        with guard_stage("every worktree to be restored", report):
            report.findings.extend(audit_worktrees(recorder))
    if has_merges:
        with guard_stage("a last merge, and the worktrees to be pruned", report):
            merge_last_task(recorder)
            report.findings.extend(audit_pruning(recorder))
    with guard_stage("the daemon to stop", report):
        if recorder.host:  # the hub does not stop the host's idle agents
            Client(root / recorder.host).daemon_stop()
        recorder.send_request(Request("daemon_stop"))


def audit_worktrees(recorder: RecordingClient) -> Iterator[str]:
    """Audit the repository, restore every archive, and audit it again with the agents' files."""
    checkout, client = repository.get_checkout(recorder.root), recorder.local_client
    workspaces = client.workspace_ls(all=True)
    yield from repository.check_inventory(checkout, recorder.agents_home, workspaces)
    yield from repository.check_integrity(checkout)
    for workspace in workspaces:
        if workspace.status == "archived":
            recorder.send_request(
                Request("workspace_restore", f"last-{workspace.id}", workspace=workspace.id)
            )
    yield from repository.check_inventory(
        checkout, recorder.agents_home, client.workspace_ls(all=True)
    )
    yield from repository.check_integrity(checkout)
    actions = open_agent_log(recorder.root).read_new_entries()
    yield from repository.check_files(action for action in actions if action.kind == "wrote")


class _StageTimeout(BaseException):
    pass


@contextmanager
def guard_stage(description: str, report: Report) -> Iterator[None]:
    """Add a finding to `report` if the block times out or raises CorralError."""

    def raise_timeout(*_: object) -> None:
        raise _StageTimeout

    timeout_s = math.ceil(TIMEOUT_S + report.operations / 100)
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(timeout_s)
    try:
        yield
    except _StageTimeout:
        report.findings.append(f"stuck: waited {timeout_s} s for {description}")
    except CorralError as error:
        report.findings.append(f"refused: {description}: {error}")
    finally:
        signal.alarm(0)


def complete_report(root: Path, report: Report, options: argparse.Namespace) -> None:
    history = History(
        open_client_log(root).read_new_entries(),
        open_agent_log(root).read_new_entries(),
        open_fault_log(root).read_new_entries(),
    )
    if options.merges:
        findings = [*audit_history(history, HISTORY_CHECKS), *audit_merges(root, history)]
        operations = (
            key.observations[-1].operation for key, _ in list_merges(history) if key.observations
        )
        report.merges = dict(Counter(str(operation.result) for operation in operations))
    elif options.batches:
        runs = open_batch_log(root).read_new_entries()
        findings = audit_history(history, batch_audit.HISTORY_CHECKS)
        findings += batch_audit.audit_batches(history, runs)
        tasks = (task for run in runs if run.page for task in run.page.tasks)
        report.batch_tasks = dict(Counter(task.operation.result or "unstarted" for task in tasks))
    else:
        findings = audit_history(history)
    report.findings = list(dict.fromkeys([*findings, *report.findings, *check_tracebacks(root)]))
    report.violations = len(report.findings)
    report.keys = len(history.keys)
    report.launches = len(history.get_actions("started"))
    report.prompts = len(history.get_actions("prompted"))
    report.outages, report.failed_checks, report.follow_ups = (
        sum(map(len, history.get_actions(kind).values()))
        for kind in ("outage", "check_failed", "followed_up")
    )
    report.fallbacks = sum(
        key.final.provider == FALLBACK_PROVIDER for key in history.keys.values() if key.final
    )
    report.actions = dict(
        Counter(request_entry.request.action for request_entry, _ in history.calls)
    )
    report.restarts = report.actions.get("daemon_restart", 0)
    report.worktrees = sum(map(len, history.get_actions("setup_started").values()))
    canceled_keys = {
        key.name for key in history.keys.values() if key.final and key.final.result == "canceled"
    }
    unfinished_setups = (
        history.get_actions("setup_started").keys() - history.get_actions("setup_ended").keys()
    )
    report.setup_cancels = len(canceled_keys & unfinished_setups)
    report.file_writes = len(history.get_actions("wrote"))
    errors = {
        (request_entry.request.key, str(error.code))
        for request_entry, response in history.calls
        if (error := response.rejection or (response.operation and response.operation.error))
    }
    report.errors = dict(Counter(code for _, code in errors))
    report.results = dict(
        Counter(str(key.final.result) for key in history.keys.values() if key.final)
    )


def exit_on_signal(signal_number: int, _: object) -> None:
    for handled_signal in SIGNALS:
        # A second signal must not interrupt the cleanup.
        signal.signal(handled_signal, signal.SIG_IGN)
    sys.exit(128 + signal_number)


def run_isolated(
    root: Path, options: argparse.Namespace, report: Report, disks: dict[Path, Tmpfs | None]
) -> None:
    checkout, snapshot = repository.get_checkout(root), None
    with isolate_environment(root) as own_cgroup:
        report.cgroups = own_cgroup is not None
        if "worktrees" not in options.without:
            repository.create_checkout(checkout, [*build_agent_command(root), "setup"])
            if options.merges:
                configure_project(root)
            snapshot = repository.take_snapshot(checkout, options.merges)
        injectors = [
            FaultInjector(home, report.seed + index, options.without, disk)
            for index, (home, disk) in enumerate(disks.items())
        ]
        with join_host(root, report.seed) if options.hub else nullcontext() as link:
            run_workload(root, options, report, injectors, link)
            settle_and_stop(root, report, options.merges)
        report.findings += [*check_leftover_processes(), *check_leftover_files(root, own_cgroup)]
        if snapshot:
            report.findings += repository.check_checkout(checkout, snapshot, options.merges)


def run_chaos_test(options: argparse.Namespace) -> Report:
    report = Report(options.seed)
    root = Path(tempfile.mkdtemp(prefix="chaos-")).resolve()
    disks: dict[Path, Tmpfs | None] = {}  # by home
    try:
        for home in [root / "home", root / HOST] if options.hub else [root / "home"]:
            home.mkdir()
            disks[home] = None if "disk" in options.without else Tmpfs(home)
        run_isolated(root, options, report, disks)
        complete_report(root, report, options)
    finally:
        for disk in filter(None, disks.values()):
            disk.unmount(keep_files=bool(report.violations))
        if report.violations:
            report.kept = str(root)
        else:
            shutil.rmtree(root)
    return report


def format_report(report: Report) -> Iterator[str]:
    yield (
        f"Seed {report.seed}: {report.operations:,} operations, {report.kills:,} kills, "
        f"{report.pauses:,} pauses and {report.restarts:,} restarts in {report.seconds:g} s."
    )
    yield (
        f"{report.keeper_kills:,} keeper kills, {report.disk_fills:,} disk fills and "
        f"{report.runtime_file_removals:,} removals of runtime files."
    )
    yield (
        f"{report.worktrees:,} worktrees, {report.setup_cancels:,} canceled setups and "
        f"{report.file_writes:,} file writes."
    )
    yield f"{report.keys:,} keys, {report.launches:,} launches, {report.prompts:,} prompts."
    yield (
        f"{report.outages:,} outages, {report.failed_checks:,} failed checks, "
        f"{report.follow_ups:,} follow-ups and {report.fallbacks:,} fallbacks."
    )
    for label, counts in (("Merges", report.merges), ("Tasks of batches", report.batch_tasks)):
        if parts := [f"{count:,} {result}" for result, count in sorted(counts.items())]:
            yield f"{label}: {', '.join(parts)}."
    if report.partitions:
        yield f"The link was disconnected or stalled {report.partitions:,} times."
    yield from report.findings[:MAX_PRINTED_FINDINGS]
    kept_notice = f" The logs and the home are in {report.kept}." if report.kept else ""
    yield f"Violations: {report.violations}.{kept_notice}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--seed",
        type=int,
        default=random.randrange(10**6),
        help="seeds the workload and the faults",
    )
    add_argument(
        "--seconds",
        type=float,
        help=f"default: {DEFAULT_DURATION_S}, or {MAX_DURATION_S} with a count to reach",
    )
    add_argument(
        "--operations", type=int, default=0, help="run until this many requests are answered"
    )
    add_argument("--kills", type=int, default=0, help="run until this many processes are killed")
    add_argument(
        "--hub", action="store_true", help="run the agents on a host, with faults on its link"
    )
    add_argument("--merges", action="store_true", help="run tasks and merge them, and nothing else")
    add_argument("--batches", action="store_true", help="run batches, and nothing else")
    parts = [*OPTIONAL_FAULTS, "worktrees"]
    add_argument(
        "--without", nargs="+", choices=parts, default=[], help="disable these parts of the test"
    )
    add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args()
    if options.seconds is not None and not 0 < options.seconds <= MAX_DURATION_S:
        parser.error(
            f"--seconds must be above 0 and at most {MAX_DURATION_S}, not {options.seconds:g}."
        )
    if options.merges and "worktrees" in options.without:
        parser.error("--merges needs worktrees. Remove them from --without.")
    if options.batches and (options.merges or options.hub):
        parser.error("--batches cannot be combined with --merges or --hub.")
    if "disk" not in options.without:
        try:
            enter_mount_namespace()
        except OSError as error:
            parser.error(f"Cannot create a mount namespace: {error.strerror}. Pass --without disk.")
    for signal_number in SIGNALS:
        signal.signal(signal_number, exit_on_signal)
    report = run_chaos_test(options)
    print(
        json.dumps(asdict(report), indent=2) if options.json else "\n".join(format_report(report))
    )
    return 1 if report.violations else 0


if __name__ == "__main__":
    sys.exit(main())
