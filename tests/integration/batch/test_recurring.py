"""`{date}` in keys and branches, and the systemd timer in config/."""

import configparser
from datetime import UTC, datetime
from pathlib import Path

import pytest
from freezegun import freeze_time

from tests.integration.workspaces.repository import Repository

SERVICE_PATH = Path(__file__).parents[3] / "config/corral-nightly.service"


def test_batch_runs_once_on_each_of_two_days(batch, home, client, scripted):
    Repository(home.work)
    batch.write(a={"prompt": "say {date}", "branch": "work-{date}"})
    operations = []
    for now in ("2031-05-04 00:00:01", "2031-05-04 23:59:59", "2031-05-05 00:00:01"):
        with freeze_time(now, ignore=["corral.client.pending_calls"]):
            operations += client.batch(batch.path, key="nightly-{date}")
    assert [(op.key, op.branch, op.text, op.repeated) for op in operations] == [
        ("nightly-2031-05-04/a", "work-2031-05-04", "{date}", False),
        ("nightly-2031-05-04/a", "work-2031-05-04", "{date}", True),
        ("nightly-2031-05-05/a", "work-2031-05-05", "{date}", False),
    ]
    assert scripted.read_prompts() == ["say {date}"] * 2


@pytest.fixture
def midday_environment():
    """A time zone in which it is midday, so that the date cannot change during a test."""
    return {"TZ": f"UTC{datetime.now(UTC).hour - 12:+}"}


def test_commands_accept_key_with_date(batch, home, midday_environment):
    def run_json(*arguments, **options):
        return home.json(*arguments, env=midday_environment, **options)

    template = "nightly-{date}"
    batch.write(a="say hi")
    (task,) = run_json("batch", batch.path, "--key", template)
    dated_key = task["key"].removesuffix("/a")
    assert dated_key != template
    for name in ("wait", "inspect", "cancel"):
        assert run_json(name, template)["key"] == dated_key
    assert dated_key in run_json("report", template)["text"]
    assert [agent["key"] for agent in run_json("ls", "--batch", template)] == [task["key"]]
    assert run_json("merge", "--batch", template) == []


def test_key_with_date_is_literal_if_used_or_without_batch(batch, home, client, midday_environment):
    assert client.exec(["true"], key="used-{date}").result == "succeeded"
    batch.write(a="say hi")
    batch.json("--key", "used-{date}", env=midday_environment)
    for key in ("used-{date}", "unused-{date}"):
        assert home.json("cancel", key, env=midday_environment)["key"] == key


def test_command_of_service_submits_batch_and_exits(batch, home, client, scripted):
    batch.write(a="gate g")
    batch.path.rename(home.work / "nightly.toml")
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(SERVICE_PATH)
    result = home.cli(*unit["Service"]["ExecStart"].split()[1:])
    assert result.code == 0
    assert result.stdout.startswith("nightly-2")
    scripted.open_gate("g")
    assert client.wait(result.stdout.strip()).result == "succeeded"
