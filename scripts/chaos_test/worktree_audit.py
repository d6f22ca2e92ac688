"""The worktree guarantees that a history can verify. `repository` audits the files."""

import itertools
from collections.abc import Iterator

from scripts.chaos_test.causes import has_excess_launches
from scripts.chaos_test.history import History
from scripts.chaos_test.records import WORKSPACE_ACTIONS


def check_duplicate_setup(history: History) -> Iterator[str]:
    for name, setups in history.get_actions("setup_started").items():
        if has_excess_launches(history, history.keys[name], setups):
            yield f"{name} ran setup {len(setups)} times"


def check_setup_after_cancel(history: History) -> Iterator[str]:
    for name, setups in history.get_actions("setup_started").items():
        if not all(history.may_launch(name, setup.time) for setup in setups):
            yield f"setup started under {name}, which was canceled"


def check_setup_survivor(history: History) -> Iterator[str]:
    for name, key in history.keys.items():
        setups = history.list_own_launches(key, "setup_started")
        for observation, setup in itertools.product(key.observations, setups):
            children = history.get_actions("forked").get(setup.process, ())
            processes = {setup.process, *(child.process for child in children)}
            # A key that failed may be running again, in a later process.
            if observation.is_settled and (
                observation.is_final or setup.time < observation.request_entry.time
            ):
                for process in sorted(processes.intersection(observation.response.live_processes)):
                    yield f"{name} settled, and {process} of its setup was alive"


def check_false_success(history: History) -> Iterator[str]:
    ready_paths = {
        setup.path for setups in history.get_actions("setup_ended").values() for setup in setups
    }
    for key in history.keys.values():
        if not (key.final and key.final.result == "succeeded"):
            continue
        if key.request.options.get("worktree") and key.final.cwd not in ready_paths:
            yield f"{key.name} succeeded, but no setup ended in {key.final.cwd}"
        if key.request.action not in WORKSPACE_ACTIONS:
            continue
        response = next(
            observation.response for observation in key.observations if observation.is_final
        )
        expected = key.request.action != "workspace_archive"
        is_contended = any(
            other is not key
            and other.requested_at < response.time
            and key.requested_at < other.finalized_at
            for other in history.list_workspace_users(key)
        )
        if response.worktree_exists != expected and not is_contended:
            state = "exists" if response.worktree_exists else "is missing"
            yield f"{key.name} ({key.request.action}) succeeded, but its worktree {state}"


CHECKS = (
    check_duplicate_setup,
    check_setup_after_cancel,
    check_setup_survivor,
    check_false_success,
)
