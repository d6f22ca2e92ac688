"""Event orders that the simulator reaches too rarely to guard."""

from msgspec.structs import replace

from corral.actors.workspace.jobs.interface import CreateResult
from corral.actors.workspace.messages import ProbeDirectory
from corral.protocol.messages import keepers
from corral.protocol.messages.workspaces import LoadWorkspace, WorkspaceLoaded
from tests.unit.workspace.test_machine import (
    CREATE,
    RESTORE,
    ROOT,
    Driver,
    make_record,
    select_messages,
)


def test_late_reply_to_earlier_load_is_ignored():
    driver = Driver()
    query = driver.step(CREATE, stop_at=LoadWorkspace)
    driver.step(WorkspaceLoaded(query.requested_at - 1, make_record("removed")))
    assert not driver.receipts and not driver.commands
    driver.step(WorkspaceLoaded(query.requested_at, None))
    assert driver.commands


def test_lease_renewal_sets_no_limit_before_task_has_a_process():
    driver = Driver()
    driver.step(CREATE)
    driver.step(RESTORE)
    assert driver.finish_job(CreateResult(cwd=ROOT), stop_at=ProbeDirectory)
    renewal = replace(RESTORE, task=replace(RESTORE.task, lease_until=10))
    driver.step(renewal)
    assert not select_messages(driver.effects, keepers.Limit)
