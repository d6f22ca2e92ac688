"""Exporting and replaying traces. Neither needs the daemon."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import click
import msgspec

from corral.cli import exit_codes
from corral.cli.console import Console, json_option
from corral.cli.options import simple_command
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.storage.home import Home
from corral.render import format_one_line
lazy from corral.traces import diagrams, reader
lazy from corral.traces import export as exporting
lazy from corral.traces import replay as replaying
lazy from corral.traces.machine_registry import MachineRegistry
lazy from corral.traces.parallel import replay_in_parallel
lazy from corral.traces.redact import redact_entries

_FORMATS = ("jsonl", "mermaid", "perfetto")
_LARGE_FILE_BYTES = 20 << 20
_MAX_REPLAY_CORES = 4  # each reads the whole file, so more would gain little
_MAX_VALUE_CHARS = 600


@click.group()
@json_option
def trace_group() -> None:
    """Export the events and effects of the daemon's actors.

    \b
      corral trace export --key fix-42 --format mermaid -o fix-42.mmd
    """


@simple_command
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The output file, or - for stdout.",
)
@click.option("--key", metavar="KEY", help="Only this operation, its children and their agents.")
@click.option(
    "--format",
    type=click.Choice(_FORMATS),
    default="jsonl",
    show_default=True,
    help="jsonl is for replay; the others are diagrams.",
)
@click.option("--redact", is_flag=True, help="Omit prompts and agents' output.")
def export_trace(
    console: Console, output: Path, key: str | None, format: str, redact: bool
) -> None:
    """Write the recorded trace to a file.

    \b
      corral trace export --key fix-42 --redact -o bug.jsonl
    """
    is_stdout = output == Path("-")
    if is_stdout and console.json:
        message = "With --json, stdout holds only the report. Name a file with -o, or drop --json."
        raise CorralError(ErrorCode.INVALID_REQUEST, message)
    writers = (exporting.encode_jsonl, diagrams.render_mermaid, diagrams.render_perfetto)
    directory, kinds = Home().traces, MachineRegistry().kinds
    entries = exporting.read_recordings(directory)
    if key is not None:
        actors = exporting.find_actors_for_key(key, exporting.read_recordings(directory), kinds)
        entries = exporting.filter_by_actor(actors, entries)
    records = exporting.finalize_export(
        redact_entries(entries) if redact else entries, kinds, redact
    )
    chunks = writers[_FORMATS.index(format)](records)
    if is_stdout:
        for chunk in chunks:
            console.print_exactly(chunk)
        return None
    size = _write_private_file(output, chunks)
    if console.json:
        return console.print_json(
            {"file": os.fsencode(output).decode(errors="replace"), "bytes": size}
        )
    console.print_note(f"Wrote {size:,} bytes to {format_one_line(str(output))}.")


trace_group.add_command(export_trace, "export")


def _write_private_file(path: Path, chunks: Iterable[bytes]) -> int:
    """Create `path` with mode 0600, because a trace contains prompts. Return its size."""
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            return sum(map(file.write, chunks))
    except OSError as error:
        raise CorralError(
            ErrorCode.INVALID_REQUEST, f"Cannot write {path}: {error.strerror}."
        ) from None


@simple_command
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--until", metavar="STEP", type=click.IntRange(1), help="Show the state at this step."
)
@click.option("--key", metavar="KEY", help="Only the actors that worked for this operation.")
def replay_trace(console: Console, file: Path, until: int | None, key: str | None) -> int:
    """Replay a trace against this version's actors.

    It reports the first step that diverges. A trace is only data: no agent, command or daemon is
    run.

    \b
      corral replay bug.jsonl
      corral replay bug.jsonl --key fix-42 --until 40
    """
    actors = None
    if key is not None:
        actors = exporting.find_actors_for_key(
            key, reader.read_trace(file), MachineRegistry().kinds
        )
    size = file.stat().st_size
    hidden = size < _LARGE_FILE_BYTES or not os.isatty(2)
    with click.progressbar(length=size, label="Replaying", file=sys.stderr, hidden=hidden) as bar:
        on_progress = None if hidden else bar.update
        if size >= _LARGE_FILE_BYTES and until is None and actors is None:
            core_count = min(os.process_cpu_count() or 1, _MAX_REPLAY_CORES)
            outcome = replay_in_parallel(file, core_count, on_progress)
        else:
            outcome = replaying.replay_entries(reader.read_trace(file, on_progress), until, actors)
    if console.json:
        console.print_json(outcome)
    elif divergence := outcome.divergence:
        location = f"step {divergence.step}, in {format_one_line(divergence.actor)}"
        console.print(f"Diverged at {location}: {divergence.what}")
        event_rows = [("event", divergence.event)] if divergence.event else []
        rows = [*event_rows, ("expected", divergence.expected), ("actual", divergence.actual)]
        console.print_table([(f"  {name}", _format_truncated_json(value)) for name, value in rows])
        if release := outcome.recorded_by:
            console.print(
                f"corral {format_one_line(release)} recorded this, so the difference may be "
                "intended. To reproduce the recording, replay it with that release."
            )
    else:
        console.print(f"Replayed {outcome.steps:,} steps. None diverged.")
        if outcome.cut_short:
            console.print("The file is truncated, so later steps may be missing. Export it again.")
        for actor, state in (outcome.states or {}).items():
            state_json = msgspec.json.format(msgspec.json.encode(state)).decode()
            console.print(f"{format_one_line(actor)} = {state_json}")
    return exit_codes.FAILED if outcome.diverged else exit_codes.SUCCESS


def _format_truncated_json(value: object) -> str:
    text = msgspec.json.encode(value).decode()
    return text[:_MAX_VALUE_CHARS] + "..." * (len(text) > _MAX_VALUE_CHARS)
