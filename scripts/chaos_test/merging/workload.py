"""Threads that run tasks and merge them, with cancels and repeats, until stdin closes.

Run as `python -m scripts.chaos_test.merging.workload ROOT SEED`.
"""

import itertools
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import get_args

from msgspec.structs import replace

from corral.protocol.api.results import Operation
from scripts.chaos_test.merging import tasks
from scripts.chaos_test.recording_client import RecordingClient
from scripts.chaos_test.records import Request
from scripts.chaos_test.repository import BRANCH, describe_changes, get_checkout, run_git
from scripts.chaos_test.workload import run_threads

THREAD_COUNT = 8
KIND_WEIGHTS = (6, 2, 2, 1)  # in the order of ChangeKind
GROUP_DURATION_S = 10  # incompatible tasks that start within one such period share a group
MAX_CANCEL_DELAY_S = 4


class MergeWorker:
    def __init__(self, recorder: RecordingClient, seed: str, index: int) -> None:
        self._recorder, self._rng = recorder, Random(f"{seed}/{index}")
        self._keys = (f"u{index}-{count}" for count in itertools.count())

    def run_scenarios(self, stop_event: threading.Event) -> None:
        weights = {self.run_then_merge: 6, self.run_with_merge: 3, self.commit_to_target: 1}
        while not stop_event.is_set():
            self._rng.choices(list(weights), list(weights.values()))[0]()

    def run_then_merge(self) -> None:
        task = self._recorder.send_request(self._build_run())
        if not (task and task.result == "succeeded" and task.cwd and task.workspace_id):
            return
        for _ in range(2):  # a merge that has failed or was canceled must be repeatable
            attempts, is_squashed = self._rng.choice((1, 1, 3)), self._rng.random() < 0.3
            options = {"attempts": attempts, "squash": is_squashed}
            key = f"{next(self._keys)}/{task.workspace_id}"
            state = _describe_worktree(Path(task.cwd))
            merge = self._send_racing(Request("merge", key, "", None, options, task.workspace_id))
            if merge and merge.result == "succeeded":
                return
            if attempts == 1 and state != (new_state := _describe_worktree(Path(task.cwd))):
                finding = f"changed_worktree: {key} turned {state!r} into {new_state!r}"
                tasks.open_finding_log(self._recorder.root).append(finding)

    def run_with_merge(self) -> None:
        self._send_racing(self._build_run(merge_into=BRANCH, attempts=self._rng.choice((1, 3))))

    def commit_to_target(self) -> None:
        """Commit in the user's checkout. git refuses while a merge holds its locks."""
        root, subject = self._recorder.root, f"foreign {next(self._keys)}"
        with suppress(subprocess.CalledProcessError):
            run_git(get_checkout(root), "commit", "--allow-empty", "--only", "--message", subject)
            tasks.open_foreign_commit_log(root).append(subject)

    def _build_run(self, **options: object) -> Request:
        [kind] = self._rng.choices(get_args(tasks.ChangeKind), KIND_WEIGHTS)
        key = next(self._keys)
        script = tasks.build_script(key, kind, int(time.monotonic() / GROUP_DURATION_S))
        return Request("run", key, "", script, {"worktree": True, "wait": True} | options)

    def _send_racing(self, request: Request) -> Operation | None:
        """Submit `request`, perhaps cancel it, and get its result from a repeat."""
        send_request, rng = self._recorder.send_request, self._rng
        send_request(replace(request, options=request.options | {"wait": False}))
        if rng.random() < 0.3:
            time.sleep(rng.uniform(0, MAX_CANCEL_DELAY_S))
            key = rng.choice((request.key, request.key.partition("/")[0]))
            send_request(Request("cancel", key, options={"force": rng.random() < 0.3}))
        operation = send_request(replace(request, options=request.options | {"wait": True}))
        while operation and operation.outcome != "settled":  # until it is resolved
            time.sleep(0.2)
            operation = send_request(Request("inspect", request.key))
        return operation


def _describe_worktree(root: Path) -> str:
    return run_git(root, "rev-parse", "HEAD", check=False) + describe_changes(root)


if __name__ == "__main__":
    run_threads(
        lambda recorder, seed: [
            MergeWorker(recorder, seed, index).run_scenarios for index in range(THREAD_COUNT)
        ]
    )
