"""Reads a RunCheck as JSON, and writes a CheckFinished.

Its arguments are its parent's pid, `Home.agents`, `Home.keepers`, and the directories whose
changes do not count.
"""

import os
import resource
import sys
from pathlib import Path
from typing import assert_never

import msgspec

from corral.actors.keeper.linux import die_with_parent
from corral.actors.session import errors
from corral.actors.session.check_messages import CheckFinished, RunCheck
from corral.protocol.api import json_schema
from corral.protocol.api.errors import CorralError
from corral.protocol.storage.records import Completion, make_failure
lazy from corral.actors.session.checks.changes import WorkingTree, load_baseline
lazy from corral.actors.session.checks.writers import list_foreign_directories

MAX_MEMORY_BYTES = 4 << 30


def main() -> None:
    parent_pid, agents_directory, keepers_directory, *excluded_directories = sys.argv[1:]
    die_with_parent(int(parent_pid))  # a restarted daemon runs the check again
    if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] <= MAX_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=RunCheck)
    try:
        reply = run_check(
            request, Path(agents_directory), Path(keepers_directory), excluded_directories
        )
    except CorralError as error:
        reply = CheckFinished(request.number, make_failure(error.code, error.message))
    except OSError as error:
        reply = CheckFinished(request.number, errors.build_check_not_run(request.check, str(error)))
    sys.stdout.buffer.write(msgspec.json.encode(reply))


def run_check(
    request: RunCheck,
    agents_directory: Path,
    keepers_directory: Path,
    excluded_directories: list[str],
) -> CheckFinished:
    match request.check:
        case "schema":
            json_schema.check_schema(request.schema)
            return CheckFinished(request.number)
        case "answer":
            return CheckFinished(request.number, _check_answer(request.schema, request.answer))
        case "baseline":
            path = agents_directory / request.baseline
            if request.is_baseline_saved and not path.is_file():
                return CheckFinished(request.number, errors.BASELINE_LOST)
            WorkingTree(request.cwd, excluded_directories).record_baseline(path)
            return CheckFinished(request.number, baseline=request.baseline)
        case "changes":
            tree = WorkingTree(request.cwd, excluded_directories)
            failure = _check_changes(request, tree, agents_directory, keepers_directory)
            return CheckFinished(request.number, failure)
        case "import" | "export":
            raise ValueError(f"The step {request.check} runs in the daemon.")
        case _:
            assert_never(request.check)


def _check_changes(
    request: RunCheck, tree: WorkingTree, agents_directory: Path, keepers_directory: Path
) -> Completion | None:
    # The files are read first, so that no writer can start unnoticed before that.
    path, digests = agents_directory / request.baseline, tree.compute_digests()

    def has_other_writers() -> bool:
        baseline = load_baseline(path)
        directories = list_foreign_directories(
            agents_directory, keepers_directory, request.agent_id, baseline.turn_started_at
        )
        return tree.has_new_merge(baseline) or any(map(tree.contains_directory, directories))

    failure = errors.NO_CHANGES
    if not tree.is_corral_worktree and (request.has_only_edits or has_other_writers()):
        own_paths = [os.path.join(request.cwd, name) for name in request.edited_paths]
        if tree.exclude_foreign_changes(path, digests, own_paths):
            failure = (
                errors.FOREIGN_CHANGES if request.has_only_edits else errors.CONCURRENT_CHANGES
            )
    return None if tree.compare_with_baseline(path, digests) else failure


def _check_answer(schema: str, answer: str) -> Completion | None:
    try:
        value = json_schema.parse_answer(answer)
    except ValueError as error:
        return errors.build_output_invalid([f"it is not one JSON value ({error})"])
    violations = json_schema.find_violations(schema, value)
    return errors.build_output_invalid(violations) if violations else None


if __name__ == "__main__":
    main()
