import os
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from corral.actors.gateway.environments import CallerEnvironments
from corral.protocol.api.requests import CallerEnvironment

RED, BLUE = CallerEnvironment(b"COLOUR=red"), CallerEnvironment(b"COLOUR=blue")


@pytest.fixture
def context():
    return SimpleNamespace()


@pytest.fixture
def environments(context, tmp_path):
    environments = CallerEnvironments(context, tmp_path)
    yield environments
    environments.close()


@pytest.fixture
def read_environment(tmp_path):
    return lambda name: msgspec.json.decode((tmp_path / name).read_bytes(), type=CallerEnvironment)


def test_equal_environments_share_a_file_that_survives_deleting_one(
    environments, read_environment, tmp_path
):
    environments.store("first", RED)
    environments.store("second", RED)
    assert (tmp_path / "first").samefile(tmp_path / "second")
    environments.delete("first")
    environments.flush()
    assert read_environment("second") == RED
    assert "first" not in os.listdir(tmp_path)


def test_different_environments_and_umasks_are_stored_separately(environments, read_environment):
    expected = {"a": RED, "b": BLUE, "c": RED, "d": CallerEnvironment(RED.environ, umask=0o077)}
    for name, environment in expected.items():
        environments.store(name, environment)
    assert {name: read_environment(name) for name in expected} == expected


def test_reusing_a_name_changes_no_linked_environment(environments, read_environment):
    environments.store("first", RED)
    environments.store("second", RED)
    environments.store("second", BLUE)
    environments.store("third", BLUE)
    assert [read_environment(name) for name in ("first", "second", "third")] == [RED, BLUE, BLUE]


def test_files_named_during_a_sync_share_the_next_one(environments, context, tmp_path, monkeypatch):
    jobs, synced_names = [], []
    context.run_in_worker = lambda *job: jobs.append(job)
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced_names.append(Path(f"/proc/self/fd/{fd}").readlink().name)
    )
    for name in ("first", "second", "third"):
        environments.store(name, RED)
        environments.sync([name, "deleted"])
    for function, on_result in jobs:
        on_result(function())
    assert len(jobs) == 2
    assert sorted(synced_names) == sorted(["first", "second", "third", *[tmp_path.name] * 2])
