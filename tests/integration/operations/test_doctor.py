"""`corral doctor` on healthy and broken homes. The tests run the commands that it suggests."""

import contextlib
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
from types import SimpleNamespace

import pytest

from corral.client import connection
from corral.doctor import programs, run_checks
from corral.protocol.storage.home import Home
from tests.support.processes import is_alive, wait_until


@pytest.fixture(autouse=True)
def install_program(tmp_path, monkeypatch):
    """A function that installs a shell script on a PATH that contains no real agent."""
    (bin_directory := tmp_path / "bin").mkdir()
    for name in ("git", "sleep", "chmod"):
        (bin_directory / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(bin_directory))

    def install_program(name, script):
        (bin_directory / name).unlink(missing_ok=True)
        (bin_directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (bin_directory / name).chmod(0o755)

    return install_program


@pytest.fixture
def get_findings(home, monkeypatch):
    """A function that runs the doctor and returns the findings of `check`."""
    monkeypatch.setattr(connection, "STATUS_TIMEOUT_S", 30)
    return lambda check: [
        finding for finding in run_checks(Home(home)).findings if finding.check == check
    ]


def run_suggested_command(home, command):
    program, *arguments = shlex.split(command)
    if program == "corral":
        return home.cli(*arguments)
    return subprocess.run([program, *arguments], check=True)


def test_missing_home_passes_and_is_not_created(home, tmp_path):
    report = home.json("doctor", env={"CORRAL_HOME": str(tmp_path / "new")})
    checks = {finding["check"] for finding in report["findings"]}
    assert checks == {
        "daemon",
        "containment",
        "config",
        "sandbox",
        "agent",
        "git",
        "permissions",
        "disk",
        "journal",
    }
    assert report["ok"] and not (tmp_path / "new").exists()


def test_agents_are_reported_with_versions(
    home, install_program, get_findings, tmp_path, monkeypatch
):
    monkeypatch.setattr(programs, "VERSION_TIMEOUT_S", 2)
    install_program("claude", "echo 'node 20.1 is old' >&2; echo '2.1.7 (Claude Code)'")
    install_program("codex", "echo 'cannot find module' >&2; exit 1")
    install_program("gemini", f"sleep 100 & echo $! >'{tmp_path}/pid'; wait")
    install_program("mine", f": >'{tmp_path}/ran'")
    install_program("git", "echo git version 2.30.1")
    home.add_provider("mine", ["mine"])
    home.add_provider("typo", ["mien"])
    finding_by_provider = {finding.subject: finding for finding in get_findings("agent")}
    assert {name: finding.status for name, finding in finding_by_provider.items()} == {
        **dict.fromkeys(("claude", "mine", "scripted"), "ok"),
        **dict.fromkeys(("codex", "gemini", "typo"), "warning"),
        **dict.fromkeys(("opencode", "copilot"), "absent"),
    }
    assert finding_by_provider["claude"].message.startswith("claude 2.1.7: /")
    assert "cannot find module" in finding_by_provider["codex"].message
    assert not (tmp_path / "ran").exists()
    wait_until(
        lambda: not is_alive(int((tmp_path / "pid").read_text())), "the hung program's child"
    )
    install_program("gemini", "echo 1.0")
    assert "2.36" in get_findings("git")[0].message


def test_reported_containment_matches_agent_containment(client, get_findings):
    [finding_before_start] = get_findings("containment")
    agent = client.show(client.create("scripted").check().agent_id)
    assert (
        finding_before_start.subject == get_findings("containment")[0].subject == agent.containment
    )


@pytest.mark.parametrize("key", ["it's $(mine)", "--odd"])
def test_unknown_outcome_suggests_working_resolve_command(
    home, client, scripted, driver, get_findings, key
):
    agent_id = client.run("gate g", "scripted", key=key, wait=False).agent_id
    scripted.wait_for_gate("g")
    driver.reboot(agent_id)
    [pending] = get_findings("pending")
    run_suggested_command(home, pending.commands[0])
    assert client.wait(key).outcome == "unknown"
    client.daemon_stop(keep_agents=True)

    [unknown] = get_findings("unknown")
    assert f"$ {unknown.commands[1]}\n" in home.cli("doctor").stdout
    assert not client.daemon_status().running
    run_suggested_command(home, unknown.commands[1])
    assert client.inspect(key).result == "failed"
    assert get_findings("unknown") == get_findings("quarantined") == []


def test_quarantined_agent_is_reported_with_pids(
    home, client, scripted, driver, process_holder, get_findings
):
    home.configure({f"stop.{level}_grace": "20ms" for level in ("interrupt", "terminate", "kill")})
    agent_id = driver.run("k", "ignore cancel")
    process_holder.make_unkillable(pid := scripted.read_agent_pids()[0])
    client.cancel("k", wait=False)
    driver.wait_for_status(agent_id, "quarantined")
    [finding] = get_findings("quarantined")
    assert finding.subject == agent_id and str(pid) in finding.message
    process_holder.release()
    run_suggested_command(home, finding.commands[0])
    driver.wait_until_settled("k")
    assert get_findings("quarantined") == []


def corrupt_index(path):
    """Corrupt the journal in a way that the daemon's start-up quick check does not detect."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA writable_schema = ON")
        database.execute(
            "UPDATE sqlite_master SET sql = 'CREATE INDEX tenants ON agents (key)'"
            " WHERE name = 'tenants'"
        )


@pytest.mark.parametrize("corrupt", [corrupt_index, lambda path: path.write_bytes(b"junk" * 999)])
def test_corrupt_journal_fails_and_is_not_modified(home, client, corrupt):
    client.run("say hi", "scripted").check()
    client.daemon_stop()
    corrupt(journal := Home(home).journal)
    corrupt_bytes = journal.read_bytes()
    failures = [
        finding
        for finding in home.json("doctor", code=1)["findings"]
        if finding["status"] == "failure"
    ]
    assert [failure["check"] for failure in failures] == ["journal"]
    assert "damaged" in failures[0]["message"] and journal.read_bytes() == corrupt_bytes


def test_daemon_start_failure_is_reported_with_cause(home, get_findings):
    Home(home).create()
    (Home(home).run / "keepers.sock").mkdir()
    assert home.cli("ls").code == 1
    [finding] = get_findings("daemon")
    assert finding.status == "warning" and "Is a directory" in finding.message


def test_unresponsive_daemon_is_reported_without_hanging(home, client):
    client.daemon_start()
    os.kill(core_pid := home.get_daemon_pids()["core"], signal.SIGSTOP)
    try:
        finding = home.json("doctor", code=1)["findings"][0]
    finally:
        os.kill(core_pid, signal.SIGCONT)
    assert finding["status"] == "failure" and str(core_pid) in finding["commands"][0]


def test_invalid_config_and_non_directory_home_are_reported(home, get_findings, tmp_path):
    home.configure({"limits.max_runing": 1})
    assert "max_runing" in get_findings("config")[0].message
    (tmp_path / "file").touch()
    result = home.cli("doctor", env={"CORRAL_HOME": str(tmp_path / "file")})
    assert (result.code, result.stdout.count("Set CORRAL_HOME"), result.stderr) == (1, 1, "")


def test_invalid_config_is_not_reported_as_missing_agents(home, tmp_path):
    def has_no_agent_warning():
        env = {"PATH": "/nowhere", "CORRAL_HOME": str(tmp_path)}
        return "No agent is installed" in home.cli("doctor", env=env).stdout

    assert has_no_agent_warning()
    (tmp_path / "config.toml").write_text('[providers.mine]\ncommand = ["/bin/cat"]\nknd = 1')
    assert not has_no_agent_warning()


def test_insecure_permissions_suggest_working_chmod_commands(home, get_findings):
    Home(home).create()
    Home(home).state.chmod(0o755)
    Home(home).config.chmod(0o666)
    assert [finding.status for finding in get_findings("permissions")] == ["warning", "failure"]
    for finding in get_findings("permissions"):
        run_suggested_command(home, finding.commands[0])
    assert [finding.status for finding in get_findings("permissions")] == ["ok"]


@pytest.mark.parametrize(
    ("free_bytes", "expected_status"), [(0, "failure"), (1 << 29, "warning"), (1 << 40, "ok")]
)
def test_disk_status_depends_on_free_space(get_findings, monkeypatch, free_bytes, expected_status):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    assert get_findings("disk")[0].status == expected_status
