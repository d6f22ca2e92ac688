"""Measurements of worktrees that are prepared in advance: by `spares`, and by a batch."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from corral import Batch, Task
from corral.actors.journal import schema, spares
from corral.client.options import TaskDefaults
from corral.protocol.storage.home import Home
from scripts.benchmarks.corral_local import PROVIDER, open_client
from scripts.benchmarks.trial import Trial, expect_equal
from scripts.benchmarks.worktrees import create_repository
from tests.support.processes import wait_until

INPUT_PATH = "0/0/0.py"  # all that `setup` reads, like a lock file
CHANGED_PATHS = [f"0/1/{index}.py" for index in range(20, 30)]
SETUP = f"sleep 1; cp {INPUT_PATH} installed"
BATCH_TASK_COUNT = 8
BATCH_TASK_S = 4


def _run_git(directory: str | Path, *arguments: str) -> str:
    identity = ("-c", "user.name=bench", "-c", "user.email=bench@example.org")
    return subprocess.check_output(["git", *identity, *arguments], cwd=directory, text=True)


def _create_project(trial: Trial, file_count: int) -> Path:
    repository = create_repository(trial, file_count)
    _run_git(repository, "reset", "--hard", "--quiet")
    return repository


def _write_settings(repository: Path, *lines: str) -> None:
    (repository / "corral.toml").write_text("\n".join(("[worktree]", f'setup = "{SETUP}"', *lines)))


def _verify_worktree(repository: Path, path: str | None) -> None:
    """It is a clean checkout of the repository's HEAD, with the result of `setup`."""
    assert path
    expect_equal(_run_git(path, "rev-parse", "HEAD"), _run_git(repository, "rev-parse", "HEAD"))
    expect_equal(_run_git(path, "status", "--porcelain"), "?? installed\n")
    expect_equal(Path(path, "installed").read_text(), (repository / INPUT_PATH).read_text())


def _measure_new_commit(
    trial: Trial, repository: Path, create_worktree: Callable[[], str | None]
) -> str | None:
    """Commit a change of CHANGED_PATHS, and sample the creation of a worktree at that commit."""
    for name in CHANGED_PATHS:
        (repository / name).write_text(trial.generate_key())
    _run_git(repository, "commit", "--quiet", "-m", "Change files", "--", *CHANGED_PATHS)
    os.sync()  # exclude the writeback of the previous sample
    with trial.measure():
        path = create_worktree()
    _verify_worktree(repository, path)
    return path


def _measure_git(trial: Trial, file_count: int, sample_count: int) -> None:
    repository = _create_project(trial, file_count)

    def create_worktree() -> str:
        path = str(trial.root / trial.generate_key())
        _run_git(repository, "worktree", "add", "--quiet", path)
        subprocess.run(["sh", "-ec", SETUP], cwd=path, check=True)
        return path

    for _ in trial.scale_range(sample_count):
        _measure_new_commit(trial, repository, create_worktree)
    trial.drop_warm_up()


def _measure_corral(trial: Trial, file_count: int, sample_count: int) -> None:
    repository, home = _create_project(trial, file_count), Home(trial.root / "home")
    _write_settings(repository, "spares = 1", f'setup_inputs = ["{INPUT_PATH}"]')

    def find_spare_path() -> str | None:
        with closing(schema.open_read_only(home.journal)) as db:
            ids = [stored.id for stored in spares.list_spares(db) if stored.is_ready]
        return str(home.worktrees / ids[0]) if ids else None

    with open_client(trial) as client:
        create = partial(client.workspace_create, cwd=repository, worktree=True)
        create().check()  # the first spare follows the first worktree
        for _ in trial.scale_range(sample_count):
            spare_path = wait_until(find_spare_path, "a spare", timeout=600)
            path = _measure_new_commit(trial, repository, lambda: create().check().cwd)
            expect_equal(path, spare_path)
    trial.drop_warm_up()


def measure_prefetch(trial: Trial) -> None:
    """Sample a batch's duration under default settings, relative to that with `spares = 0`."""
    repository = _create_project(trial, 2000)
    tasks = [Task(str(index), "say hi") for index in range(BATCH_TASK_COUNT)]
    options: TaskDefaults = {"worktree": True, "cwd": repository, "verify": f"sleep {BATCH_TASK_S}"}

    def time_batch(*settings: str) -> float:
        _write_settings(repository, *settings)
        start_time = time.perf_counter()
        operations = client.batch(Batch(tasks, jobs=2, defaults=options), provider=PROVIDER)
        duration_s = time.perf_counter() - start_time
        for operation in operations:
            _verify_worktree(repository, operation.check().cwd)
        return duration_s

    with open_client(trial) as client:
        trial.add_sample("", time_batch() / time_batch("spares = 0"))
    trial.expect_prompts(2 * BATCH_TASK_COUNT)


measure_git_small = partial(_measure_git, file_count=2000, sample_count=8)
measure_git_large = partial(_measure_git, file_count=50_000, sample_count=4)
measure_corral_small = partial(_measure_corral, file_count=2000, sample_count=8)
measure_corral_large = partial(_measure_corral, file_count=50_000, sample_count=4)
