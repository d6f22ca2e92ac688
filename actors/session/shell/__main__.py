"""Reads `[command, variables]` as JSON, and writes the fields of a ParsedCommand."""

import json
import resource
import sys
from collections.abc import Iterable, Sequence

from corral.actors.session.shell.analysis import Analysis
from corral.actors.session.shell.pipeline import is_filter, split_pipeline

# These limits apply even if the daemon, which enforces a timeout, dies first.
MAX_CPU_SECONDS = 10
MAX_MEMORY_BYTES = 1 << 30


def main() -> None:
    limits = {resource.RLIMIT_CPU: MAX_CPU_SECONDS, resource.RLIMIT_DATA: MAX_MEMORY_BYTES}
    for kind, limit in (limits | {resource.RLIMIT_CORE: 0}).items():
        if not 0 <= resource.getrlimit(kind)[0] <= limit:
            resource.setrlimit(kind, (limit, limit))
    command, variables = json.load(sys.stdin.buffer)
    json.dump(analyze_command(command, variables), sys.stdout)


def analyze_command(command: str, variables: Iterable[Sequence[str]]) -> dict[str, object]:
    analysis = Analysis.from_command(command, variables)
    stages = [
        {
            "command": stage,
            "programs": [*Analysis.from_command(stage).programs],
            "is_filter": is_filter(stage),
        }
        for stage in split_pipeline(command)
    ]
    return {"commands": [*analysis.commands], "programs": [*analysis.programs], "stages": stages}


if __name__ == "__main__":
    main()
