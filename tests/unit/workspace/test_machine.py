"""The workspace's transitions, driven directly through `step`."""

import pytest
from msgspec.structs import replace

from corral.actors.workspace.jobs import interface
from corral.actors.workspace.machine import MAX_ATTEMPTS, Workspace
from corral.actors.workspace.messages import (
    DirectoryProbed,
    JobFinished,
    JobSpec,
    ProbeDirectory,
    RunJob,
)
from corral.actors.workspace.opening import CANCELED_BY_ARCHIVE
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.replies import OperationReply
from corral.protocol.api.requests import Worktree
from corral.protocol.api.results import Operation
from corral.protocol.messages import keepers
from corral.protocol.messages.base import Send, SetTimer, StopActor, Tick
from corral.protocol.messages.calls import ClientRequest
from corral.protocol.messages.instructions import (
    Abort,
    ArchiveWorkspace,
    ExecuteTask,
    Finished,
    OpenWorkspace,
    RollBackWorkspace,
)
from corral.protocol.messages.journal import Recover
from corral.protocol.messages.workspaces import (
    Checkout,
    LoadWorkspace,
    SaveWorkspace,
    WorkspaceAgent,
    WorkspaceLoaded,
    WorkspaceRecord,
    WorkspaceSaved,
)
from corral.protocol.storage.records import COMPLETION_BY_REASON, SUCCESS, GracePeriods

ROOT = "/worktrees/w"
KEEPER = keepers.Keeper(100, 1, "boot", "subreaper")
ERROR = ErrorInfo(ErrorCode.WORKSPACE_FAILED, "It failed.")
CANCELED = COMPLETION_BY_REASON["cancel"]


def make_instruction(number, task_type, **fields):
    return ExecuteTask("key", number, task_type(caller="caller", **fields), GracePeriods())


CREATE = make_instruction(1, OpenWorkspace, cwd=ROOT, worktree=Worktree("work"), source="/repo")
ROLL_BACK = make_instruction(1, RollBackWorkspace, teardown=True)
ARCHIVE = make_instruction(2, ArchiveWorkspace)
RESTORE = make_instruction(3, OpenWorkspace, cwd=ROOT)


def make_record(status="active", **checkout_fields):
    """The record of the worktree that CREATE made."""
    checkout = Checkout(ROOT, "work", "/repo/.git", "/repo", "0" * 40, **checkout_fields)
    return WorkspaceRecord("w", ROOT, 0, status, checkout, created_by_phase=1)


def select_messages(effects, message_type):
    messages = (effect.message for effect in effects if isinstance(effect, Send))
    return [message for message in messages if isinstance(message, message_type)]


class Driver:
    """Steps a Workspace, and answers its requests to the journal and for a keeper."""

    def __init__(self, record=None, agents=()):
        self.record, self.agents = record, agents
        self.now = 1.0
        self.effects, self.commands, self.receipts = [], [], []
        self.restart()

    def restart(self):
        self.machine = Workspace("w", "boot")

    def step(self, event, stop_at=()):
        """Return the first message of the type `stop_at`, which gets no response."""
        events, self.effects = [event], []
        while events:
            effects = self.machine.step(events.pop(0), self.now)
            self.effects += effects
            self.commands += select_messages(effects, RunJob)
            self.receipts += select_messages(effects, Finished)
            if unanswered := select_messages(effects, stop_at):
                return unanswered[0]
            events += filter(None, map(self.make_response, select_messages(effects, object)))
            if effects[-1:] == [StopActor()]:
                self.restart()
        return None

    def make_response(self, message):
        match message:
            case LoadWorkspace(_, requested_at):
                return WorkspaceLoaded(requested_at, self.record)
            case SaveWorkspace(record, list_agents):
                self.record = record
                return WorkspaceSaved(record.revision, self.agents if list_agents else ())
            case keepers.Spawn(process):
                return keepers.Spawned(process, KEEPER)

    def finish_job(self, result=None, stop_at=(), **fields):
        outputs = {key: [text] for key, text in result.encode()} if result else {}
        return self.step(JobFinished(self.commands[-1].process, outputs=outputs, **fields), stop_at)

    def kill_job(self):
        self.finish_job(is_complete=False, error=ERROR)

    def finish_create(self, stop_at=(), needs_assessment=False, **scripts):
        result = interface.CreateResult(git_dir="/repo/.git", base="0" * 40, cwd=ROOT, **scripts)
        return self.finish_job(result, stop_at, needs_assessment=needs_assessment)

    def respond(self, request, **operation_fields):
        operation = Operation(key="key", **operation_fields)
        self.step(request.reply_to.make_reply(OperationReply, operation).message)

    def list_sent(self, message_type):
        return select_messages(self.effects, message_type)

    def get_state(self):
        """The stored status, and the stored stage if a task is active."""
        return self.record.status, self.record.task and self.record.task.stage

    def list_completions(self):
        return [receipt.completion for receipt in self.receipts]


def test_open_of_directory_probes_it_and_runs_no_job():
    driver = Driver()
    driver.step(make_instruction(1, OpenWorkspace, cwd="/repo"))
    assert [probe.directory for probe in driver.list_sent(ProbeDirectory)] == ["/repo"]
    driver.step(DirectoryProbed(None))
    assert (driver.get_state(), driver.commands) == (("active", None), [])
    assert driver.list_completions() == [SUCCESS]


def test_open_of_missing_directory_fails_and_stores_nothing():
    driver = Driver()
    driver.step(make_instruction(1, OpenWorkspace, cwd="/repo"))
    driver.step(DirectoryProbed(ERROR))
    assert (driver.record, driver.receipts[0].completion.error) == (None, ERROR)


def test_job_starts_only_after_its_stage_and_keeper_are_committed():
    driver = Driver()
    save = driver.step(CREATE, stop_at=SaveWorkspace)
    assert (save.record.task.stage, save.record.task.keeper) == ("create", KEEPER)
    assert driver.commands == []
    driver.step(driver.make_response(save))
    expected = interface.CreateWorktree(
        source="/repo", root=ROOT, branch="work", is_branch_explicit=True
    )
    assert [command.work for command in driver.commands] == [JobSpec.from_request(expected, "w")]


def test_receipt_and_discard_wait_for_commit():
    driver = Driver()
    driver.step(CREATE)
    save = driver.finish_create(stop_at=SaveWorkspace)
    assert (driver.receipts, driver.list_sent(keepers.Discard)) == ([], [])
    driver.step(driver.make_response(save))
    assert driver.list_completions() == [SUCCESS]
    assert driver.list_sent(keepers.Discard) == [keepers.Discard(driver.commands[0].process)]
    assert driver.effects[-1] == StopActor()


def test_repeated_instruction_gets_same_receipt_and_runs_once():
    driver = Driver()
    driver.step(CREATE)
    driver.step(CREATE)
    assert driver.effects == []
    driver.finish_create()
    driver.step(CREATE)
    first_receipt, second_receipt = driver.receipts
    assert (second_receipt, len(driver.commands)) == (first_receipt, 1)


def test_untrusted_worktree_skips_setup():
    driver = Driver()
    driver.step(CREATE)
    driver.finish_create(setup="make", needs_assessment=True)
    assert driver.get_state() == ("creating", "assess")
    driver.finish_job(interface.TrustResult(is_untrusted=True, settings_paths=(".mcp.json",)))
    assert driver.get_state() == ("active", None)
    assert driver.receipts[0].distrust.settings_paths == (".mcp.json",)


def test_abort_during_probe_stores_nothing():
    driver, instruction = Driver(), make_instruction(1, OpenWorkspace, cwd="/repo")
    driver.step(instruction)
    driver.step(Abort(instruction, "cancel"))
    driver.step(DirectoryProbed(None))
    assert (driver.record, driver.list_completions()) == (None, [CANCELED])


def test_abort_before_commit_prevents_launch():
    driver = Driver()
    save = driver.step(CREATE, stop_at=SaveWorkspace)
    driver.step(Abort(CREATE, "cancel"))
    driver.step(driver.make_response(save))
    driver.step(JobFinished(save.record.task.process, False, False, ERROR))
    assert (driver.get_state(), driver.commands) == (("removed", None), [])
    assert driver.list_completions() == [CANCELED]


@pytest.mark.parametrize("stage", ["create", "assess", "setup"])
def test_abort_during_creation_removes_worktree_without_teardown(stage):
    driver = Driver()
    driver.step(CREATE)
    if stage != "create":
        driver.finish_create(setup="make", teardown="clean", needs_assessment=stage == "assess")
    assert driver.get_state() == ("creating", stage)
    driver.step(Abort(CREATE, "cancel"))
    [terminate] = driver.list_sent(keepers.Terminate)
    assert terminate.process == driver.commands[-1].process
    driver.kill_job()
    assert (driver.get_state(), driver.receipts) == (("removing", "remove"), [])
    driver.finish_job()
    assert (driver.get_state(), driver.list_completions()) == (("removed", None), [CANCELED])


def test_abort_during_unpack_packs_again():
    driver = Driver(make_record("archived"))
    driver.step(RESTORE)
    driver.step(Abort(RESTORE, "cancel"))
    driver.kill_job()
    assert driver.get_state() == ("restoring", "pack")
    driver.finish_job()
    assert (driver.get_state(), driver.list_completions()) == (("archived", None), [CANCELED])


@pytest.mark.parametrize("stage", ["stop", "teardown"])
def test_abort_of_archive_before_pack_keeps_worktree_active(stage):
    agents = (WorkspaceAgent("a", False, True),) if stage == "stop" else ()
    driver = Driver(make_record(teardown="clean"), agents)
    driver.step(ARCHIVE)
    assert driver.get_state() == ("archiving", stage)
    driver.step(Abort(ARCHIVE, "cancel"))
    if stage == "teardown":
        driver.finish_job(error=ERROR)
    assert (driver.get_state(), driver.list_completions()) == (("active", None), [CANCELED])


@pytest.mark.parametrize(
    ("instruction", "expected_status"), [(ARCHIVE, "archived"), (ROLL_BACK, "removed")]
)
def test_abort_during_pack_or_remove_is_ignored(instruction, expected_status):
    driver = Driver(make_record())
    driver.step(instruction)
    driver.step(Abort(instruction, "cancel"))
    assert driver.effects == []
    driver.finish_job()
    assert (driver.get_state(), driver.list_completions()) == ((expected_status, None), [SUCCESS])


def test_abort_of_queued_instruction_leaves_active_task_running():
    driver = Driver()
    for event in (CREATE, ARCHIVE, Abort(ARCHIVE, "cancel")):
        driver.step(event)
    driver.finish_create()
    assert (driver.get_state(), driver.list_completions()) == (
        ("active", None),
        [CANCELED, SUCCESS],
    )


def test_failed_setup_runs_teardown_and_removes_worktree():
    driver = Driver()
    driver.step(CREATE)
    driver.finish_create(setup="make", teardown="clean")
    driver.finish_job(error=ERROR)
    for stage in ("teardown", "remove"):
        assert driver.get_state() == ("removing", stage)
        driver.finish_job()
    assert (driver.get_state(), driver.receipts[0].completion.error) == (("removed", None), ERROR)


@pytest.mark.parametrize(
    ("phase_number", "agents"), [(1, (WorkspaceAgent("other", False, False),)), (2, ())]
)
def test_rollback_keeps_worktree_of_other_agent_or_phase(phase_number, agents):
    driver = Driver(make_record(), agents)
    driver.step(make_instruction(phase_number, RollBackWorkspace, teardown=True))
    assert (driver.get_state(), driver.commands) == (("active", None), [])
    assert driver.list_completions() == [SUCCESS]


def test_failed_removal_is_retried_with_doubling_delay():
    driver = Driver(make_record())
    driver.step(ROLL_BACK)
    for delay_s in (1, 2, 4):
        driver.finish_job(error=ERROR)
        driver.now += delay_s
        assert driver.effects[-1] == SetTimer(driver.now)
        assert driver.get_state() == ("removing", None)
        driver.step(Tick())
    driver.finish_job()
    assert (driver.get_state(), len(driver.receipts)) == (("removed", None), 1)


def test_archive_packs_only_after_every_agent_has_stopped():
    agents = (WorkspaceAgent("a", False, True), WorkspaceAgent("b", False, False))
    driver = Driver(make_record(), agents)
    driver.step(ARCHIVE)
    first_request, second_request = driver.list_sent(ClientRequest)
    driver.respond(first_request)
    driver.respond(second_request, outcome="pending")
    assert (driver.list_sent(ClientRequest), driver.commands) == ([second_request], [])
    driver.respond(second_request)
    assert driver.get_state() == ("archiving", "pack")
    driver.finish_job()
    assert driver.receipts[0].worktree_archived


def test_archive_fails_if_agent_stop_is_unconfirmed():
    driver = Driver(make_record(), (WorkspaceAgent("a", False, True),))
    driver.step(ARCHIVE)
    driver.respond(driver.list_sent(ClientRequest)[0], outcome="unknown", error=ERROR)
    assert (driver.get_state(), driver.commands) == (("active", None), [])
    assert driver.receipts[0].completion.result == "failed"


def test_archive_interrupts_setup_and_restore_runs_it_again():
    driver = Driver()
    driver.step(CREATE)
    driver.finish_create(setup="make")
    driver.step(ARCHIVE)
    assert driver.list_sent(keepers.Terminate)
    driver.finish_job(error=ERROR)
    driver.finish_job()
    driver.step(RESTORE)
    for stage in ("unpack", "setup"):
        assert driver.get_state() == ("restoring", stage)
        driver.finish_job()
    assert driver.get_state() == ("active", None)
    assert driver.list_completions() == [CANCELED_BY_ARCHIVE, SUCCESS, SUCCESS]


def test_open_from_before_archive_does_not_restore():
    driver = Driver(replace(make_record("archived"), archived_by_phase=4))
    driver.step(RESTORE)
    assert (driver.commands, driver.list_completions()) == ([], [CANCELED_BY_ARCHIVE])


def test_killed_pack_is_retried_up_to_max_attempts():
    driver = Driver(make_record())
    driver.step(ARCHIVE)
    for _ in range(MAX_ATTEMPTS):
        driver.kill_job()
    assert len({command.process for command in driver.commands}) == MAX_ATTEMPTS
    assert (driver.get_state(), driver.receipts[0].completion.error) == (("archived", None), ERROR)


def test_restart_adopts_running_job():
    driver = Driver()
    driver.step(CREATE)
    driver.restart()
    driver.step(keepers.TreeFound(driver.commands[0].process))
    assert driver.commands[1:] == [replace(driver.commands[0], adopt=KEEPER)]
    assert driver.list_sent(keepers.Spawn | keepers.Discard) == []
    driver.finish_create()
    assert driver.list_completions() == [SUCCESS]


def test_restart_in_stop_stage_repeats_requests_with_same_keys():
    driver = Driver(make_record(), (WorkspaceAgent("a", False, True),))
    driver.step(ARCHIVE)
    [expected_request] = driver.list_sent(ClientRequest)
    driver.restart()
    driver.step(ARCHIVE)
    assert driver.list_sent(ClientRequest) == [expected_request]


def test_recover_resumes_unfinished_removal():
    driver = Driver(make_record("removing"))
    driver.step(Recover())
    assert driver.get_state() == ("removing", "remove")


def test_lost_script_has_unknown_result_and_keeps_worktree():
    driver = Driver()
    driver.step(CREATE)
    driver.finish_create(setup="make")
    driver.finish_job(error=ERROR, is_lost=True)
    assert (driver.get_state(), driver.receipts[0].completion.result) == (("active", None), None)


def test_failed_save_blocks_launch_until_retry_succeeds():
    driver = Driver()
    save = driver.step(CREATE, stop_at=SaveWorkspace)
    driver.step(WorkspaceSaved(save.record.revision, (), ERROR))
    assert driver.effects == [SetTimer(driver.now + 1)]
    driver.step(WorkspaceSaved((0, 0.0)))  # a late response to an earlier save
    assert driver.effects == []
    driver.step(Tick())
    assert (driver.list_sent(SaveWorkspace), len(driver.commands)) == ([save], 1)
