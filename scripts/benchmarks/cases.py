"""The benchmark rows. To add one, write a function that adds samples to a Trial, and list it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from scripts.benchmarks import (
    acpx,
    baseline,
    batch,
    corral_local,
    dbos,
    delegation,
    hub,
    interfaces,
    many_agents,
    merging,
    real_agents,
    report_page,
    sandbox,
    scale,
    spares,
    temporal,
    worktrees,
)
from scripts.benchmarks.trial import AGENT_COUNT, Trial

Measurement = Callable[[Trial], None]
Peer = Literal["floor", "DBOS", "acpx", "srt"]
Unit = Literal["ms", "/s", "MiB", "%", "x", "syncs", ""]
Statistic = Literal["p50", "p99"]

# DBOS's operation on the machine for which the targets in ms were chosen.
REFERENCE_OPERATION_MS = 1.8


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    measure_corral: Measurement
    target: float  # an upper bound, or a lower bound if `is_lower_bound`
    reference_peer: Peer | None = None  # if set, `target` is a multiple of this peer's value
    peers: dict[Peer, Measurement] = field(default_factory=dict)
    unit: Unit = "ms"
    statistic: Statistic = "p50"
    peer_statistic: Statistic = "p50"
    series: str = ""  # a key of `Trial.series`; empty for `Trial.samples`
    is_single_round: bool = False  # too slow to repeat in every round

    @property
    def is_lower_bound(self) -> bool:
        return self.unit in ("/s", "syncs")


TURN_PEERS: dict[Peer, Measurement] = {
    "DBOS": dbos.measure_operation,
    "floor": baseline.measure_turn,
}

THROUGHPUT_PEERS: dict[Peer, Measurement] = {
    "DBOS": dbos.measure_throughput,
    "floor": baseline.measure_throughput,
}


def _normalize_target(row: Row) -> Row:
    """Convert a target in ms on the reference machine to a multiple of DBOS's median operation."""
    return replace(
        row,
        target=row.target / REFERENCE_OPERATION_MS,
        reference_peer="DBOS",
        peers={"DBOS": dbos.measure_operation},
    )


def _build_scale_rows(
    name: str, measure: Measurement, *metrics: tuple[str, str, float, Unit]
) -> list[Row]:
    """Return one row for each (series, title, target, unit) that `measure` samples."""
    rows = [
        Row(
            f"scale-{name}-{series}",
            title,
            measure,
            target,
            unit=unit,
            series=series,
            is_single_round=True,
        )
        for series, title, target, unit in metrics
    ]
    return [_normalize_target(row) if row.unit == "ms" else row for row in rows]


# fmt: off
ROWS = [
    Row("cli-run", "CLI, one whole run, daemon warm",
        corral_local.measure_cli_run, 1 / 5, "acpx", {"acpx": acpx.measure_run}),
    Row("cli-run-cold", "CLI, one whole run, daemon not running",
        corral_local.measure_cli_run_cold, 0.9, "acpx", {"acpx": acpx.measure_run}),
    Row("cli-ls", "CLI, list or status",
        corral_local.measure_cli_ls, 1 / 5, "acpx", {"acpx": acpx.measure_status}),
    Row("cli-cancel", "CLI, a confirmed cancel, compared with acpx's status",
        corral_local.measure_cli_cancel, 1 / 2, "acpx", {"acpx": acpx.measure_status}),
    Row("first-reply", "API, new agent to first reply",
        corral_local.measure_first_reply, 1.3, "floor", {"floor": baseline.measure_first_reply}),
    Row("turn", "API, one keyed turn",
        corral_local.measure_turn, 1 / 2, "DBOS", TURN_PEERS),
    Row("turn-p99", "API, one keyed turn, at p99",
        corral_local.measure_turn, 0.9, "DBOS", TURN_PEERS, statistic="p99", peer_statistic="p99"),
    Row("throughput", "keyed turns, with 16 agents",
        corral_local.measure_throughput, 10, "DBOS", THROUGHPUT_PEERS, "/s"),
    Row("async-turn", "AsyncClient, one keyed turn",
        interfaces.measure_async_turn, 1 / 2, "DBOS", TURN_PEERS),
    Row("async-throughput", "AsyncClient, keyed turns with 16 agents",
        interfaces.measure_async_throughput, 10, "DBOS", THROUGHPUT_PEERS, "/s"),
    Row("syncs", "syncs to disk for each keyed turn",
        interfaces.measure_syncs, 2, unit="syncs", is_single_round=True),
    Row("repeat", "repeat of a settled key",
        corral_local.measure_repeat, 1 / 2, "DBOS", {"DBOS": dbos.measure_repeat}),
    Row("cancel", "cancel of running work, durably acknowledged",
        corral_local.measure_cancel, 1 / 2, "DBOS", {"DBOS": dbos.measure_cancel}),
    Row("async-cancel", "the same, through AsyncClient",
        interfaces.measure_async_cancel, 1 / 2, "DBOS", {"DBOS": dbos.measure_cancel}),
    Row("interrupt", "interrupt, until the turn's end is confirmed, compared with DBOS's operation",
        corral_local.measure_interrupt, 1 / 2, "DBOS",
        {"DBOS": dbos.measure_operation, "floor": baseline.measure_interrupt}),
    Row("stream", "100-byte chunks to a subscriber",
        corral_local.measure_stream, 0.8, "floor", {"floor": baseline.measure_stream}, "/s"),
    Row("async-stream", "the same, through AsyncClient",
        interfaces.measure_async_stream, 0.8, "floor", {"floor": baseline.measure_stream}, "/s"),
    Row("cli-stream", "the same, as a whole CLI run of 100,000 chunks",
        corral_local.measure_cli_stream, 2 / 3, "floor", {"floor": baseline.measure_stream}, "/s"),
    Row("memory", "PSS with 16 idle agents: daemon and keepers",
        corral_local.measure_memory, 75, None, {"DBOS": dbos.measure_memory}, "MiB"),
    Row("memory-per-agent", "PSS for each additional agent",
        corral_local.measure_memory_per_agent, 1, unit="MiB"),
    Row("stop-deaf", "cancel of an unresponsive agent, until its exit is confirmed",
        corral_local.measure_unresponsive_stop, corral_local.GRACE_PERIODS_MS + 100,
        statistic="p99"),
    _normalize_target(Row("stop-forced", "the same, forced",
        corral_local.measure_forced_stop, 50, statistic="p99")),
    _normalize_target(Row("stop-family", "a parent with 100 running children, forced",
        corral_local.measure_tree_stop, 1000, statistic="p99")),
    Row("mcp-turn", "MCP, one keyed turn",
        delegation.measure_turn, 1 / 2, "DBOS", TURN_PEERS),
    Row("mcp-first-reply", "MCP, new agent to first reply",
        delegation.measure_first_reply, 2, "floor", {"floor": baseline.measure_first_reply}),
    _normalize_target(Row("mcp-cancel", "MCP, a confirmed cancel",
        delegation.measure_cancel, 50, statistic="p99")),
    Row("hub-turn", "a keyed turn on a host, requested on its hub, relative to a local turn",
        hub.measure_turns, 3, unit="x", series="owner"),
    Row("hub-client-turn", "the same, requested by a client over TCP",
        hub.measure_turns, 3, unit="x", series="program"),
    Row("hub-stream", "streaming time through the hub, relative to that on the host",
        hub.measure_streams_and_cancels, 3, unit="x", series="stream"),
    Row("hub-cancel", "the same for a confirmed cancel",
        hub.measure_streams_and_cancels, 3, unit="x", series="cancel"),
    Row("worktree", "API, a new worktree of 2,000 files",
        worktrees.measure_corral_small, 0.95, "floor", {"floor": worktrees.measure_git_small}),
    Row("worktree-large", "API, a new worktree of 50,000 files",
        worktrees.measure_corral_large, 0.95, "floor", {"floor": worktrees.measure_git_large}),
    Row("worktree-spare", "API, 2,000 files and a 1 s `setup`, from a spare moved to a new commit",
        spares.measure_corral_small, 0.2, "floor", {"floor": spares.measure_git_small}),
    Row("worktree-spare-large", "the same, with 50,000 files",
        spares.measure_corral_large, 0.2, "floor", {"floor": spares.measure_git_large},
        is_single_round=True),
    Row("batch-prefetch", "API, 8 tasks of 4 s, 2 jobs, 1 s `setup`, relative to no prefetching",
        spares.measure_prefetch, 0.85, unit="x", is_single_round=True),
    Row("merge", "API, merging 20 branches with a 2 s check, compared with doing each in turn",
        merging.measure_corral, 1 / 4, "floor", {"floor": merging.measure_git},
        is_single_round=True),
    Row("merge-bad", "the same, where one branch fails the check",
        partial(merging.measure_corral, has_bad_branch=True), 0.6, "floor",
        {"floor": partial(merging.measure_git, has_bad_branch=True)}, is_single_round=True),
    Row("merge-large", "the same, 10 good branches in a repository of 50,000 files",
        partial(merging.measure_corral, branch_count=10, file_count=50_000), 1 / 2, "floor",
        {"floor": partial(merging.measure_git, branch_count=10, file_count=50_000)},
        is_single_round=True),
    Row("scale-merge", "time for each of 200 merged branches, relative to each of 20",
        merging.measure_growth, 1, unit="x", is_single_round=True),
    Row("sandbox-start", "API, time that the sandbox adds to a whole run",
        sandbox.measure_start, 1 / 10, "srt", {"srt": sandbox.measure_runtime_start}),
    Row("sandbox-stream", "streaming speed lost to the sandbox",
        sandbox.measure_stream_loss, 10, unit="%"),
    Row("sandbox-memory", "PSS that the sandbox adds to each of 16 agents",
        sandbox.measure_memory, 5, None, {"srt": sandbox.measure_runtime_memory}, "MiB",
        is_single_round=True),
    _normalize_target(Row("real-claude", "API, time added to a warm turn of Claude Code",
        real_agents.measure_claude, 5, is_single_round=True)),
    _normalize_target(Row("real-codex", "API, time added to a warm turn of Codex",
        real_agents.measure_codex, 5, is_single_round=True)),
    Row("real-claude-start", "API, a new Claude Code to first answer, relative to direct pipes",
        real_agents.measure_claude, 1.1, unit="x", series="start", is_single_round=True),
    Row("real-codex-start", "the same for Codex",
        real_agents.measure_codex, 1.1, unit="x", series="start", is_single_round=True),
    # `run_agent` is two activities, and the target allows the time of a third for the agent.
    Row("temporal", "Temporal, a new agent's turn, relative to an empty activity",
        temporal.measure_turn, 3, unit="x", is_single_round=True),
    Row("batch", "CLI, a batch of 100 tasks, 8 concurrent",
        batch.measure_corral_small, 1.3, "floor", {"floor": batch.measure_pipes_small}),
    Row("batch-large", "CLI, a batch of 1,000 tasks, 8 concurrent",
        batch.measure_corral_large, 1.3, "floor", {"floor": batch.measure_pipes_large},
        is_single_round=True),
    Row("scale-report", "API, the HTML report of 1,000 tasks, relative to that of 100",
        report_page.measure_growth, 12, unit="x", is_single_round=True),
    Row("recording", "throughput lost to trace recording",
        interfaces.measure_trace_overhead, 5, unit="%", is_single_round=True),
    _normalize_target(Row("replay", "CLI, replay of 10,000 turns by 16 agents, per 1,000 steps",
        partial(interfaces.measure_replay, agent_count=AGENT_COUNT), 10, is_single_round=True)),
    _normalize_target(Row("replay-one", "the same, all by one agent",
        partial(interfaces.measure_replay, agent_count=1), 10, is_single_round=True)),
    _normalize_target(Row("scale-flood", "a forced cancel while 16 agents stream at full rate",
        scale.measure_cancel_under_load, 50, statistic="p99", is_single_round=True)),
    *_build_scale_rows("hub", hub.measure_many_hosts,
        ("dropped", "a hub with 200 hosts and 2,000 running operations: links lost", 0, ""),
        ("idle", "the same: CPU usage of one core", 10, "%"),
        ("memory", "the same: PSS of the hub's daemon", 150, "MiB"),
        ("owner", "the same: a keyed turn on one more host, relative to a local turn", 3, "x"),
        ("restart", "the same: a restart, until all work is reattached", 5000, "ms"),
        ("cancel", "the same: cancel of their parent, until all are confirmed", 3000, "ms")),
    *_build_scale_rows("waiting", scale.measure_waiting_operations,
        ("processes", "1,000 operations that wait for a rate limit: processes added", 0, ""),
        ("idle", "the same: CPU usage of one core", 1, "%"),
        ("resume", "the same: from the reset until an agent has the prompt", 1000, "ms")),
    *_build_scale_rows("batch", batch.measure_acceptance,
        ("time", "CLI, accepting a batch of 10,000 tasks, relative to one of 1,000", 15, "x"),
        ("delay", "the same: the longest delay of another client", 250, "ms")),
    *_build_scale_rows("batch", batch.measure_memory,
        ("memory", "a batch of 10,000 tasks: memory growth since the first 1,000", 5, "MiB")),
    *_build_scale_rows("100k-agents", many_agents.measure_commands,
        ("ls", "100,000 stopped agents: `ls`, relative to a home with 10", 2, "x"),
        ("top", "the same: `top`, until its first frame with agents", 2, "x"),
        ("doctor", "the same: `doctor`", 2, "x"),
        ("report", "the same: `report` of a batch of 10 tasks", 2, "x")),
    *_build_scale_rows("leaks", scale.measure_leaks,
        ("memory", "100,000 operations: memory growth since the first 10,000", 5, "MiB"),
        ("things", "the same: threads, descriptors and processes added", 0, "")),
]
for count in (100, 1000):
    ROWS += _build_scale_rows(f"{count}-agents", partial(scale.measure_idle_agents, count=count),
        ("idle", f"{count:,} idle agents: CPU usage of one core, keepers included", 1, "%"),
        ("threads", "the same: threads in the daemon", 64, ""),
        ("descriptors", "the same: descriptors in the daemon", 200 + 6 * count, ""))
for name, count in (("100k", 100_000), ("1m", 1_000_000)):
    ROWS += _build_scale_rows(f"{name}-keys", partial(scale.measure_many_keys, count=count),
        ("slowdown", f"{count:,} keys: a turn, relative to one on an empty journal", 1.2, "x"),
        ("restart", "the same: a restart, until a key is read", 1000, "ms"))
for count in (100, 1000):
    ROWS += _build_scale_rows(f"{count}mb", partial(scale.measure_large_output, size_mb=count),
        ("growth", f"{count:,} MB of output: peak memory growth since 20 MB", 16, "MiB"),
        ("tail", "the same: `logs --after` at the end, relative to a 10 MB log", 1.5, "x"))
# fmt: on
