"""Spares through SIGKILL of the daemon and of keepers, `gc` and `daemon stop`, and in `doctor`."""

from pathlib import Path

import pytest

from tests.integration.workspaces.repository import Gate, run_git
from tests.integration.workspaces.spares import (
    limit_to_spares,
    list_worktree_paths,
    wait_for_spares,
)
from tests.integration.workspaces.test_crashes import find_keeper_pid
from tests.support.processes import is_alive, kill_together, wait_until


@pytest.fixture
def first_path(repo, client, gate):
    """The first worktree. The spare that follows it waits at `gate`, in the middle of `setup`."""
    setup = f"mkdir build; {limit_to_spares(gate)}; echo complete >build/out"
    repo.configure(spares=1, setup=setup)
    path = client.workspace_create(worktree=True).check().cwd
    gate.wait_until_reached()
    return path


def list_findings(home):
    findings = home.cli("doctor", "--json").json["findings"]
    return [(f["status"], f["subject"], f["message"]) for f in findings if f["check"] == "spares"]


def assert_complete(path):
    assert Path(path, "build/out").read_text() == "complete\n"
    assert run_git(path, "status", "--porcelain") == ""


@pytest.mark.parametrize("target", ["core", "workspaces", "daemon", "keeper", "everything"])
def test_sigkill_during_setup_gives_no_incomplete_worktree(
    home, repo, client, gate, first_path, target
):
    daemon_pids, (setup_pid,) = home.get_daemon_pids(), gate.list_pids()
    tree_pids = [find_keeper_pid(setup_pid), setup_pid]
    pids_by_target = {role: [pid] for role, pid in daemon_pids.items()} | {
        "daemon": list(daemon_pids.values()),
        "keeper": tree_pids,
        "everything": [*daemon_pids.values(), *tree_pids],
    }
    kill_together(pids_by_target[target])
    gate.open()
    second_path = client.workspace_create(worktree=True).check().cwd
    assert_complete(second_path)
    (spare_path,) = wait_for_spares(home, 1)
    assert_complete(spare_path)
    expected = {first_path, second_path, spare_path}
    wait_until(lambda: list_worktree_paths(home) == expected, "the killed spare to be removed")
    assert not is_alive(setup_pid)


@pytest.mark.parametrize("has_keeper_died", [False, True])
def test_claim_survives_sigkill(home, repo, client, gate, first_path, tmp_path, has_keeper_died):
    gate.open()
    (spare_path,) = wait_for_spares(home, 1)
    claim_gate = Gate(tmp_path / "claim")
    repo.install_hook("reference-transaction", f'[ "$1" != committed ] || {{ {claim_gate}; }}')
    client.workspace_create(branch="work", key="k", wait=False)
    hook_pid = claim_gate.wait_until_reached()
    tree_pids = [find_keeper_pid(hook_pid), hook_pid] if has_keeper_died else []
    kill_together([*home.get_daemon_pids().values(), *tree_pids])
    claim_gate.open()
    assert (client.wait("k").result == "succeeded") != has_keeper_died
    creation = client.workspace_create(branch="work", key="k").check()
    assert (creation.cwd == spare_path) != has_keeper_died
    assert_complete(creation.cwd)
    expected = {first_path, creation.cwd, *wait_for_spares(home, 1)}
    assert list_worktree_paths(home) == set(repo.list_worktrees()) == expected


def test_gc_ends_a_preparation(home, repo, client, gate, first_path):
    assert [item.kind for item in client.gc().freed] == ["spare"]
    assert not any(map(is_alive, gate.list_pids()))
    assert list_worktree_paths(home) == set(repo.list_worktrees()) == {first_path}
    assert len(repo.list_refs()) == 2


def test_doctor_reports_spare_which_outlasts_daemon_stop(home, repo, client, gate, first_path):
    ((status, subject, message),) = list_findings(home)
    assert (status, subject) == ("ok", str(repo.path))
    assert "0 ready, 1 in preparation" in message
    gate.open()
    (spare_path,) = wait_for_spares(home, 1)
    home.json("daemon", "stop")
    assert "1 ready, 0 in preparation" in list_findings(home)[0][2]
    assert client.workspace_create(worktree=True).check().cwd == spare_path


def test_doctor_warns_of_failed_preparation(home, repo, client):
    repo.configure(spares=1, setup=limit_to_spares("echo no registry; exit 3"))
    first_path = client.workspace_create(worktree=True).check().cwd
    wait_until(lambda: any(f[0] == "warning" for f in list_findings(home)), "the warning")
    ((_, subject, message),) = list_findings(home)
    assert subject == str(repo.path) and "no registry" in message
    assert list_worktree_paths(home) == {first_path}
