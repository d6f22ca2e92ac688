"""Threads that submit batches, and kill, rerun, correct and cancel them, until stdin closes.

Run as `python -m scripts.chaos_test.batching.workload ROOT SEED`.
"""

import itertools
import json
import shlex
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import msgspec

from corral import CorralError
from corral.protocol.api.results import BatchPage
from scripts.chaos_test.batching.records import BatchRun, open_batch_log
from scripts.chaos_test.environment import build_agent_command
from scripts.chaos_test.recording_client import RETRY_DELAY_S, TRANSIENT_CODES, RecordingClient
from scripts.chaos_test.records import Request, Script
from scripts.chaos_test.workload import run_threads

THREAD_COUNT = 4
MAX_TASK_COUNT = 6


class BatchWorker:
    def __init__(self, recorder: RecordingClient, seed: str, index: int) -> None:
        self._recorder, self._rng = recorder, Random(f"{seed}/{index}")
        self._keys = (f"u{index}-{count}" for count in itertools.count())

    def run_batches(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            run = self._write_batch()
            self._submit_and_wait(run)
            while not stop_event.is_set() and self._rng.random() < 0.6:
                if self._rng.random() < 0.5:
                    self._correct_task(run)
                self._submit_and_wait(run, retry=self._rng.random() < 0.5)
            run.page = self._read_batch(run.key)
            open_batch_log(self._recorder.root).append(run)

    def _get_path(self, key: str) -> Path:
        return self._recorder.root / f"work/{key}.toml"

    def _write_batch(self) -> BatchRun:
        rng = self._rng
        run = BatchRun(next(self._keys), rng.randint(1, 3), {})
        lines = [f'key = "{run.key}"', f"jobs = {run.jobs}", 'defaults.provider = "chaos"']
        for index in range(rng.randint(2, MAX_TASK_COUNT)):
            task_id, name = f"t{index}", f"{run.key}.t{index}"
            after = [other_id for other_id in run.dependencies if rng.random() < 0.4]
            run.dependencies[task_id] = after
            script = Script(name, (name,), pause_s=rng.choice((0, 0.05, 0.3)))
            failure_count = int(rng.random() < 0.2)
            check = [*build_agent_command(self._recorder.root), "check", name, str(failure_count)]
            fields = {
                "id": task_id,
                "prompt": msgspec.json.encode(script).decode(),
                "after": after,
                "verify": shlex.join(check),
                "env.CHAOS_KEY": name,
            }
            lines += ["[[task]]", *(f"{key} = {json.dumps(fields[key])}" for key in fields)]
        self._get_path(run.key).write_text("\n".join(lines))
        return run

    def _submit_and_wait(self, run: BatchRun, retry: bool = False) -> None:
        """No client of the batch itself is alive during the wait."""
        rng, send_request = self._rng, self._recorder.send_request
        if run.ended_intervals:
            run.ended_intervals[-1] = (run.ended_intervals[-1][0], time.monotonic())
        elif rng.random() < 0.5:
            self._kill_watching_client(run)
        while True:
            run.retry_count += retry  # a command that fails may still have submitted
            if not self._start_command(run, "--detach", *["--retry"] * retry).wait():
                break
            time.sleep(RETRY_DELAY_S)
        if rng.random() < 0.25:
            time.sleep(rng.uniform(0, 1))
            send_request(Request("cancel", run.key, options={"force": rng.random() < 0.3}))
        operation = send_request(Request("wait", run.key))
        while operation and operation.outcome != "settled":  # until a task is resolved
            time.sleep(RETRY_DELAY_S)
            operation = send_request(Request("wait", run.key))
        run.ended_intervals.append((time.monotonic(), sys.float_info.max))

    def _kill_watching_client(self, run: BatchRun) -> None:
        with self._start_command(run) as client:
            with suppress(subprocess.TimeoutExpired):
                client.wait(self._rng.uniform(0.2, 1.5))
            client.kill()

    def _start_command(self, run: BatchRun, *options: str) -> subprocess.Popen[bytes]:
        path = self._get_path(run.key)
        argv = [sys.executable, "-m", "corral", "batch", path.name, *options]
        return subprocess.Popen(
            argv, cwd=path.parent, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )

    def _correct_task(self, run: BatchRun) -> None:
        for task in self._read_batch(run.key).tasks:
            if task.operation.result == "failed" and (agent_id := task.operation.agent_id):
                name = f"{run.key}.{task.id}.{len(run.ended_intervals)}"
                script = Script(name, (name,))
                self._recorder.send_request(Request("send", name, agent_id, script, {"wait": True}))
                return

    def _read_batch(self, key: str) -> BatchPage:
        while True:
            try:
                return self._recorder.client.read_batch(key)
            except CorralError as error:
                if error.code not in TRANSIENT_CODES:
                    raise
            time.sleep(RETRY_DELAY_S)


if __name__ == "__main__":
    run_threads(
        lambda recorder, seed: [
            BatchWorker(recorder, seed, index).run_batches for index in range(THREAD_COUNT)
        ]
    )
