"""Measurements of worktree creation, by corral and by `git worktree add`."""

import os
import random
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from scripts.benchmarks.corral_local import open_client
from scripts.benchmarks.trial import Trial, expect_equal

_WORDS = "def return self if else for in import class with as None value name path".split()  # noqa: SIM905


def create_repository(trial: Trial, file_count: int) -> Path:
    """Create a packed repository, like a clone: text files of 0.2 to 8 KB, 20 per directory."""
    rng = random.Random(file_count)
    stream = [b"commit refs/heads/main\ncommitter bench <> 0 +0000\ndata 0\n"]
    for index in range(file_count):
        text = " ".join(rng.choices(_WORDS, k=rng.randint(40, 1600))).encode()
        name = b"%d/%d/%d.py" % (index // 400, index // 20, index)
        stream.append(b"M 100644 inline %b\ndata %d\n%b\n" % (name, len(text), text))
    path = trial.root / "repository"
    subprocess.run(["git", "init", "-qb", "main", path], check=True)
    subprocess.run(["git", "fast-import", "--quiet"], cwd=path, input=b"".join(stream), check=True)
    return path


def _measure_creation(
    trial: Trial, file_count: int, sample_count: int, create_worktree: Callable[[], str | None]
) -> None:
    for _ in trial.scale_range(sample_count):
        os.sync()  # exclude the writeback of the previous sample
        with trial.measure():
            worktree_path = create_worktree()
        expect_equal(
            sum(len(names) for _, _, names in os.walk(worktree_path or "")), file_count + 1
        )
    trial.drop_warm_up()


def _measure_git(trial: Trial, file_count: int, sample_count: int) -> None:
    repository = create_repository(trial, file_count)

    def create_worktree() -> str:
        path = str(trial.root / trial.generate_key())
        subprocess.run(["git", "worktree", "add", "--quiet", path], cwd=repository, check=True)
        return path

    _measure_creation(trial, file_count, sample_count, create_worktree)


def _measure_corral(trial: Trial, file_count: int, sample_count: int) -> None:
    repository = create_repository(trial, file_count)
    with open_client(trial) as client:
        create = partial(client.workspace_create, cwd=repository, worktree=True)
        _measure_creation(trial, file_count, sample_count, lambda: create().check().cwd)


measure_git_small = partial(_measure_git, file_count=2000, sample_count=16)
measure_git_large = partial(_measure_git, file_count=50_000, sample_count=4)
measure_corral_small = partial(_measure_corral, file_count=2000, sample_count=16)
measure_corral_large = partial(_measure_corral, file_count=50_000, sample_count=4)
