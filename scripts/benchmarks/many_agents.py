"""The commands that read the journal, in a home with 100,000 agents and in one with 10."""

import os
import pty
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from corral import Client
from scripts.benchmarks.corral_local import PROVIDER, get_agent_id, open_scratch_home
from scripts.benchmarks.journal_copies import copy_rows
from scripts.benchmarks.trial import Trial, expect_equal
from tests.support.home import ScratchHome

TASK_COUNT = 10
_BATCH_KEY = "batch"
_TABLES = {
    "operations": "key = :key",
    "claims": "key = :key",
    "agents": "id = :agent_id",
    "workspaces": "id = :workspace_id",
}


@contextmanager
def _open_used_home(trial: Trial, copy_count: int) -> Iterator[ScratchHome]:
    """Yield a home with one run, `copy_count` copies of it, and then a finished batch."""
    with open_scratch_home(trial) as home, Client(home.path) as client:
        operation = client.run("say hi", provider=PROVIDER, key="template").check()
        agent = client.show(get_agent_id(operation))
        client.daemon_stop()
        assert operation.key and agent.workspace_id
        names = {"key": operation.key, "agent_id": agent.id, "workspace_id": agent.workspace_id}
        copy_rows(trial, names, _TABLES, copy_count)
        tables = (f'[[task]]\nid = "{index}"\nprompt = "say hi"\n' for index in range(TASK_COUNT))
        (batch_file := trial.root / "batch.toml").write_text("".join(tables))
        client.batch(batch_file, key=_BATCH_KEY, provider=PROVIDER)
        expect_equal(len(client.ls()), 1 + copy_count + TASK_COUNT)
        yield home


def _sample_top(trial: Trial, home: ScratchHome) -> None:
    master_fd, slave_fd = pty.openpty()
    with open(master_fd, "rb", buffering=0) as screen, trial.measure(name="top"):
        login = partial(os.login_tty, slave_fd)
        process = home.spawn("top", env={"TERM": "xterm"}, preexec_fn=login, pass_fds=[slave_fd])
        os.close(slave_fd)  # so that `read` fails if the command exits
        output = b""
        while b"succeeded" not in output:
            output += screen.read(65536)
        process.kill()
    process.wait()


def _sample_commands(trial: Trial, home: ScratchHome) -> None:
    for name, *arguments in (["ls"], ["doctor"], ["report", _BATCH_KEY]):
        with trial.measure(name=name):
            expect_equal(home.cli(name, *arguments).code, 0)
    _sample_top(trial, home)


def measure_commands(trial: Trial) -> None:
    small, large = (Trial(trial.root / name, trial.scale) for name in ("small", "large"))
    with (
        _open_used_home(small, 0) as small_home,
        _open_used_home(large, len(trial.scale_range(100_000))) as large_home,
    ):
        for _ in range(3):
            _sample_commands(small, small_home)
            _sample_commands(large, large_home)
    for name, small_samples in small.series.items():
        for small_ms, large_ms in zip(small_samples, large.series[name], strict=True):
            trial.add_sample(name, large_ms / small_ms)
