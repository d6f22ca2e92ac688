"""The daemon prunes event logs to their limits automatically, and never deletes archives."""

import os
import time
from pathlib import Path

from corral.protocol.storage.home import Home
from tests.integration.workspaces.repository import Repository, write_files
from tests.support.processes import wait_until

DAY_S = 86400


def backdate_files(seconds, *paths):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


def backdate_log(home, agent_id, seconds):
    log_path = Home(home).get_event_log_path(agent_id)
    backdate_files(seconds, log_path, log_path.parent)


def trigger_pruning(home, client):
    """Expire the pruning interval, submit a command, and wait until pruning has finished."""
    client.daemon_stop(keep_agents=True)
    backdate_files(DAY_S, Home(home).run / "pruned")
    client.exec(["true"]).check()
    wait_until(lambda: "Pruned" in home.read_daemon_log(), "pruning to finish")


def test_new_work_triggers_pruning_of_only_old_logs_of_stopped_agents(home, client):
    home.configure({"limits.keep_days": 2})
    old_id, recent_id = (client.run("say hi", "scripted").check().agent_id for _ in range(2))
    live_id = client.create("scripted").check().agent_id
    for agent_id, days in ((old_id, 3), (recent_id, 1), (live_id, 3)):
        backdate_log(home, agent_id, days * DAY_S)
    orphan_directory = Home(home).agents / "0123456789abcdef"
    orphan_directory.mkdir()
    backdate_files(DAY_S, orphan_directory)
    client.exec(["true"]).check()
    assert client.logs(old_id)  # the pruning interval has not expired

    trigger_pruning(home, client)
    assert [bool(client.logs(agent_id)) for agent_id in (old_id, recent_id, live_id)] == [
        False,
        True,
        True,
    ]
    assert orphan_directory.exists()
    assert os.listdir(Home(home).trash) == []


def test_size_limit_keeps_recent_logs_and_all_archives(home, client):
    home.configure({"limits.log_mib": 0, "limits.keep_days": 0})
    Repository(home.work)
    workspace = client.workspace_create(branch="work").check()
    write_files(workspace.cwd, {".env": "ignored, and nowhere else"})
    client.workspace_archive("work").check()
    old_id, recent_id = (client.run("say hi", "scripted").check().agent_id for _ in range(2))
    backdate_log(home, old_id, 3600)

    trigger_pruning(home, client)
    assert [bool(client.logs(agent_id)) for agent_id in (old_id, recent_id)] == [False, True]
    client.workspace_restore("work").check()
    assert Path(workspace.cwd, ".env").exists()
    assert recent_id in [freed.id for freed in client.gc(dry_run=True).freed]  # same limits


def test_invalid_limits_delete_nothing(home, client):
    agent_id = client.run("say hi", "scripted").check().agent_id
    backdate_log(home, agent_id, 100 * DAY_S)
    home.configure({"limits.keep_days": "for ever"})
    assert home.json("gc", code=2)["error"]["code"] == "invalid_config"
    assert client.logs(agent_id)
