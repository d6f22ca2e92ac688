"""Measurements of merging: by corral, and by rebasing, checking and fast-forwarding each branch."""

import os
import subprocess
import time
from pathlib import Path

from corral import Client
from scripts.benchmarks.corral_local import open_client
from scripts.benchmarks.trial import Trial, expect_equal
from scripts.benchmarks.worktrees import create_repository

CHECK_S = 2
_FILE_COUNT = 200


def measure_git(
    trial: Trial,
    branch_count: int = 20,
    file_count: int = _FILE_COUNT,
    has_bad_branch: bool = False,
) -> None:
    repository = _create_checkout(trial, file_count)
    worktrees = [trial.root / f"branch-{index}" for index in trial.scale_range(branch_count)]
    for worktree in worktrees:
        _run_git(repository, "worktree", "add", str(worktree))
    _commit_work(worktrees, has_bad_branch)
    with trial.measure():
        for worktree in worktrees:
            _run_git(worktree, "rebase", "main")
            check = subprocess.run(["sh", "-c", _build_check(trial)], cwd=worktree, check=False)
            if check.returncode == 0:
                _run_git(repository, "merge", "--ff-only", worktree.name)
    _expect_merged(repository, len(worktrees) - has_bad_branch)


def measure_corral(
    trial: Trial,
    branch_count: int = 20,
    file_count: int = _FILE_COUNT,
    has_bad_branch: bool = False,
) -> None:
    repository = _create_checkout(trial, file_count)
    with open_client(trial) as client:
        worktrees = _create_workspaces(client, repository, len(trial.scale_range(branch_count)))
        _commit_work(worktrees, has_bad_branch)
        with trial.measure():
            client.merge([worktree.name for worktree in worktrees], verify=_build_check(trial))
    _expect_merged(repository, len(worktrees) - has_bad_branch)


def measure_growth(trial: Trial) -> None:
    """The check takes no time here, since it would hide corral's own cost."""
    repository, durations_s, merged_count = _create_checkout(trial, _FILE_COUNT), [], 0
    with open_client(trial) as client:
        for count in (len(trial.scale_range(20)), len(trial.scale_range(200))):
            worktrees = _create_workspaces(client, repository, count)
            _commit_work(worktrees, has_bad_branch=False)
            start_time = time.perf_counter()
            client.merge([worktree.name for worktree in worktrees], verify="true")
            durations_s.append((time.perf_counter() - start_time) / count)
            _expect_merged(repository, merged_count := merged_count + count)
    trial.add_sample("", durations_s[1] / durations_s[0])


def _run_git(directory: Path, *arguments: str) -> None:
    subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)


def _build_check(trial: Trial) -> str:
    return f"sleep {CHECK_S * min(trial.scale, 1)}; test ! -e bad"


def _create_checkout(trial: Trial, file_count: int) -> Path:
    repository = create_repository(trial, file_count)
    settings = {"user.name": "bench", "user.email": "bench@localhost", "commit.gpgSign": "false"}
    for name, value in settings.items():
        _run_git(repository, "config", name, value)
    _run_git(repository, "reset", "--hard")
    return repository


def _create_workspaces(client: Client, repository: Path, count: int) -> list[Path]:
    creations = (client.workspace_create(cwd=repository, worktree=True) for _ in range(count))
    return [Path(creation.check().cwd or "") for creation in creations]


def _commit_work(worktrees: list[Path], has_bad_branch: bool) -> None:
    """Each branch adds one file. The bad one is in the middle."""
    for index, worktree in enumerate(worktrees):
        is_bad = has_bad_branch and index == len(worktrees) // 2
        name = "bad" if is_bad else f"{worktree.name}.txt"
        (worktree / name).write_text(f"{name}\n")
        _run_git(worktree, "add", name)
        _run_git(worktree, "commit", "-m", f"Add {name}")
    os.sync()  # exclude the writeback of the worktrees


def _expect_merged(repository: Path, count: int) -> None:
    expect_equal(len(list(repository.glob("*.txt"))), count)
    expect_equal((repository / "bad").exists(), False)
