"""Formats results as a terminal table, or as Markdown for docs/performance.md."""

import sys

from rich.console import Console
from rich.table import Column, Table

from scripts.benchmarks.comparison import Result

# The rows that a user would notice: a label for the work, and a description of its reference peer.
_HEADLINES = {
    "cli-run": ("a whole `corral run`", "acpx"),
    "cli-ls": ("`corral ls`", "acpx"),
    "first-reply": ("a new agent's first reply", "the agent over bare pipes"),
    "turn": ("one durable turn", "an empty DBOS workflow"),
    "throughput": ("turns of 16 agents", "empty DBOS workflows"),
    "worktree": ("a new worktree", "`git worktree add`, 2,000 files"),
    "worktree-spare": ("a worktree from a spare", "the same, and a 1 s `setup`"),
    "sandbox-start": ("entering the sandbox", "Anthropic's sandbox-runtime"),
    "merge": ("merging 20 branches", "rebasing and checking each in turn"),
}


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_cells(result: Result) -> list[str]:
    peers = (
        f"{peer} {_format_number(getattr(summary, result.peer_statistic))} "
        f"({_format_number(result.ratios[peer])})"
        for peer, summary in result.peers.items()
    )
    target = ["p99"] if result.statistic == "p99" else []
    target += [">=" if result.at_least else "<=", _format_number(result.target)]
    target += ["x", result.of] if result.of else []
    target += ["at p99"] if result.peer_statistic == "p99" else []
    p99 = _format_number(result.corral.p99) if result.unit == "ms" else ""
    return [_format_number(result.corral.p50), p99, result.unit, ", ".join(peers), " ".join(target)]


def print_table(results: list[Result], machine: str) -> None:
    caption = f"{machine}, load up to {max(result.load for result in results):.1f}"
    value_columns = (Column(name, justify="right") for name in ("p50", "p99"))
    table = Table(
        "row", *value_columns, "unit", "peers (ratio)", "target", "", caption=caption, box=None
    )
    for result in results:
        table.add_row(
            result.name, *_format_cells(result), "[green]met" if result.met else "[red]missed"
        )
    Console(width=None if sys.stdout.isatty() else 140).print(table)


def format_markdown(results: list[Result], machine: str) -> str:
    rows = [
        [result.title, *_format_cells(result), "met" if result.met else "**missed**"]
        for result in results
    ]
    table = _format_table(["work", "p50", "p99", "unit", "peers (ratio)", "target", ""], rows)
    return "\n\n".join([*_format_headlines(results), f"{machine}.", table])


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _format_headlines(results: list[Result]) -> list[str]:
    """Return a table and a chart of the speedups in _HEADLINES, if `results` has any."""
    rows = []
    for result in results:
        if result.name in _HEADLINES and result.of:
            ratio = result.ratios[result.of]
            work, peer = _HEADLINES[result.name]
            value = f"{_format_number(result.corral.p50)} {result.unit}"
            rows.append([work, value, peer, f"{ratio if result.at_least else 1 / ratio:.1f}"])
    if not rows:
        return []
    labels = ", ".join(f'"{row[0].replace("`", "")}"' for row in rows)
    speedups = [row[-1] for row in rows]
    chart = [
        "```mermaid",
        "xychart-beta horizontal",
        '    title "Times as fast as the peer"',
        f"    x-axis [{labels}]",
        f"    y-axis 0 --> {max(map(float, speedups)) + 1:.0f}",
        f"    bar [{', '.join(speedups)}]",
        "```",
    ]
    return [_format_table(["work", "corral", "beside", "times as fast"], rows), "\n".join(chart)]
