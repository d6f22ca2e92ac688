"""Today's daemons start on the release's hub and host, and list all that the release listed."""

import pytest

from corral.doctor.journal import check_journal
from tests.integration.formats import release
from tests.integration.formats.comparison import find_losses, omit_fields, read_json_lines


def list_operation_keys(driver, **options):
    """Only a `prefix` lists the internal archive keys that have succeeded."""
    return {
        operation["key"]
        for prefix in ("", "archive-")
        for operation in driver.call("ops", limit=1000, prefix=prefix, **options)
    }


def test_doctor_reads_the_journal_before_its_migration(tmp_path):
    path = release.extract_fixture(release.FIXTURES, tmp_path) / "hub/state/journal.sqlite3"
    finding = next(check_journal(path, is_daemon_running=False))
    assert finding.message == "every page and index is intact"


@pytest.mark.parametrize("home_name", ["hub", "host"])
def test_daemon_lists_every_operation(driver, listings, home_name):
    listed_keys = list_operation_keys(driver, home=home_name)
    for expected in listings[home_name]["operations"]:
        assert expected["key"] in listed_keys
        if expected["outcome"] != "pending":
            assert (
                find_losses(expected, driver.call("inspect", expected["key"], home=home_name)) == []
            )


@pytest.mark.parametrize("home_name", ["hub", "host"])
def test_daemon_lists_every_agent(driver, listings, home_name):
    agents = {agent["id"]: agent for agent in driver.call("ls", all=True, home=home_name)}
    for expected in listings[home_name]["agents"]:
        if expected["status"] in ("stopped", "archived") and expected["key"] != "teardown":
            assert find_losses(expected, agents[expected["id"]]) == []
        elif expected["status"] not in ("queued", "starting"):
            assert agents[expected["id"]]["created_at"] == expected["created_at"]


@pytest.mark.parametrize("result", ["succeeded", "failed", "canceled", "timed_out"])
def test_daemon_filters_stored_operations_by_result(driver, listings, result):
    stored = {op["key"]: op for op in listings["hub"]["operations"] if op["outcome"] == "settled"}
    listed_keys = list_operation_keys(driver, result=result)
    assert listed_keys & stored.keys() == {key for key in stored if stored[key]["result"] == result}


def test_daemon_serves_every_event(fixture_root, driver, listings):
    for agent in listings["hub"]["agents"]:
        path = fixture_root / f"hub/state/agents/{agent['id']}/events.v1.jsonl"
        if path.exists() and agent["status"] not in ("queued", "starting"):
            expected = read_json_lines(path)
            assert find_losses(expected, driver.call("logs", agent["id"])[: len(expected)]) == []


@pytest.mark.parametrize("home_name", ["hub", "host"])
def test_daemon_lists_every_workspace(driver, listings, home_name):
    workspaces = {
        workspace["id"]: workspace
        for workspace in driver.call("workspace_ls", all=True, home=home_name)
    }
    for expected in listings[home_name]["workspaces"]:
        if expected["branch"] not in ("opening", "archiving", "rollback"):  # their tasks resume
            assert find_losses(omit_fields(expected, "status"), workspaces[expected["id"]]) == []


def test_daemon_keeps_usage(driver, listings):
    for expected in listings["hub"]["operations"]:
        if expected["outcome"] == "settled" and expected["usage"]["cost_usd"]:
            (row,) = driver.call("usage", key=expected["key"])
            assert find_losses(expected["usage"], row) == []
