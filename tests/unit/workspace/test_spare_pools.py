"""Seeded runs of the pool and workspace machines over a real journal, with failures and crashes."""

import random
import sqlite3
from collections import Counter, defaultdict, deque

import pytest

from corral.actors.journal import spares, workspaces
from corral.actors.journal.schema import MIGRATIONS
from corral.actors.workspace.jobs import interface
from corral.actors.workspace.machine import Workspace
from corral.actors.workspace.messages import JobFinished, RunJob, get_job_owner_address
from corral.actors.workspace.spare_pools import SparePools
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.requests import Worktree
from corral.protocol.messages import keepers
from corral.protocol.messages.base import SPARES, Send, get_workspace_address
from corral.protocol.messages.calls import DeleteEnvironment
from corral.protocol.messages.instructions import Abort, ExecuteTask, Finished, OpenWorkspace
from corral.protocol.messages.journal import Recover
from corral.protocol.messages.spares import (
    DiscardSpares,
    KeepSpares,
    LoadSpares,
    ReleaseSpares,
    SparesDiscarded,
    SparesLoaded,
    SparesReleased,
)
from corral.protocol.messages.workspaces import LoadWorkspace, SaveWorkspace, WorkspaceLoaded
from corral.protocol.storage.records import GracePeriods

FAILURE = ErrorInfo(ErrorCode.SETUP_FAILED, "It failed.")
MAX_STEPS = 5000


class World:
    """The machines' process. Each channel is ordered, and a crash loses all but the journal."""

    def __init__(self, seed, failure_rate):
        self.rng, self.failure_rate, self.now = random.Random(seed), failure_rate, 1000.0
        self.db = sqlite3.connect(":memory:")
        self.db.executescript(";".join(MIGRATIONS))
        self.db.execute("INSERT INTO batches VALUES ('batch', 'batch', 1, 0, '')")
        self.machines, self.channels = {}, defaultdict(deque)
        self.job_results = {}  # by process
        self.directories, self.set_up_ids, self.launch_counts = set(), set(), Counter()
        self.open_tasks, self.active_ids, self.callers = {}, set(), set()
        self.pending_reply_count = 0

    def post(self, channel, to, message):
        self.channels[channel].append((to, message))

    def keep_spares(self, count, batch_key="", stale_before=0):
        self.callers.add(caller := f"spares-{self.rng.random()}")
        request = KeepSpares("/repo", count, caller, None, batch_key, None, stale_before, "/w")
        self.post("core", SPARES, request)

    def claim_spare(self):
        ids = [
            row.id for row in spares.list_spares(self.db) if spares.is_available(self.db, row.id)
        ]
        if not ids:
            return
        key = spare_id = self.rng.choice(ids)
        spares.claim_spare(self.db, spare_id, key)
        statement = "INSERT INTO operations VALUES (NULL, ?, NULL, NULL, 0, 'working', 0, '', NULL)"
        self.db.execute(statement, (key,))
        task = OpenWorkspace(caller="c", cwd=f"/w/{spare_id}", worktree=Worktree(), source="/repo")
        self.open_tasks[key] = instruction = ExecuteTask(key, 1, task, GracePeriods())
        self.post(key, get_workspace_address(spare_id), instruction)
        if self.rng.random() < 0.2:
            self.post(key, get_workspace_address(spare_id), Abort(instruction, "cancel"))

    def request_removal(self, message):
        self.pending_reply_count += 1
        self.post("core", SPARES, message)

    def discard_spares(self):
        ids = tuple(row.id for row in spares.list_spares(self.db))
        self.request_removal(DiscardSpares("errand/gc", ids))

    def crash(self):
        self.machines, self.callers, self.pending_reply_count = {}, set(), 0
        self.channels.clear()
        self.post("core", SPARES, Recover())
        for workspace_id in workspaces.list_removing_ids(self.db):
            self.post("core", get_workspace_address(workspace_id), Recover())
        for key, instruction in self.open_tasks.items():
            self.post(key, get_workspace_address(key), instruction)

    def run_steps(self, count):
        """Return True once no message is left."""
        for _ in range(count):
            if not (channels := [channel for channel in self.channels.values() if channel]):
                return True
            to, message = self.rng.choice(channels).popleft()
            self.now += 0.001
            if to not in self.machines:
                workspace_id = to.partition("/")[2]
                self.machines[to] = SparePools() if to == SPARES else Workspace(workspace_id, "b")
            for effect in self.machines[to].step(message, self.now):
                if isinstance(effect, Send):
                    self.route_message(to, effect.to, effect.message)
        return False

    def route_message(self, sender, to, message):
        match message:
            case LoadSpares(number):
                self.post("core", sender, SparesLoaded(number, spares.list_spares(self.db)))
            case LoadWorkspace(workspace_id, requested_at):
                record = workspaces.load_workspace(self.db, workspace_id)
                self.post("core", sender, WorkspaceLoaded(requested_at, record))
            case SaveWorkspace():
                self.post("core", sender, workspaces.save_workspace(self.db, message))
            case keepers.Spawn(process):
                keeper = keepers.Keeper(1, 1, "b", "subreaper")
                self.post(process, sender, keepers.Spawned(process, keeper))
            case RunJob(process) if process not in self.job_results:
                self.job_results[process] = self.run_job(message)
                self.post(process, sender, self.job_results[process])
            case RunJob(process):
                self.post(process, sender, self.job_results[process])
            case keepers.Terminate(process) if process not in self.job_results:
                self.job_results[process] = JobFinished(process, False, False, FAILURE)
                self.post(process, sender, self.job_results[process])
            case Finished(completion=completion):
                key = to.partition("/")[2]
                self.db.execute("UPDATE operations SET state = 'settled' WHERE key = ?", (key,))
                if self.open_tasks.pop(key, None) and completion.result == "succeeded":
                    assert key in self.directories & self.set_up_ids
                    self.active_ids.add(key)
            case DeleteEnvironment(name):
                self.callers.remove(name)
            case SparesDiscarded() | SparesReleased():
                self.pending_reply_count -= 1
            case _ if to.startswith(("workspace/", SPARES)):
                self.post("local", to, message)

    def run_job(self, job):
        name, workspace_id = job.work.name, get_job_owner_address(job.process).partition("/")[2]
        assert workspace_id not in self.active_ids
        self.launch_counts[name] += 1
        result, has_failed = interface.CreateResult(), self.rng.random() < self.failure_rate
        if name == interface.CreateWorktree.NAME:
            request = interface.CreateWorktree.decode_options(job.work.options)
            is_current = workspace_id in self.set_up_ids and self.rng.random() < 0.5
            assert request.is_teardown_due == (workspace_id in self.set_up_ids)
            self.directories.add(workspace_id)
            result = interface.CreateResult(
                git_dir="/repo/.git",
                setup="setup",
                teardown="teardown",
                is_setup_done=is_current,
                needs_teardown=request.is_teardown_due and not is_current,
            )
        elif name == "setup":
            assert workspace_id in self.directories - self.set_up_ids
            self.set_up_ids.add(workspace_id)
        elif name in ("teardown", interface.RemoveWorktree.NAME):
            self.set_up_ids.discard(workspace_id)
            if name != "teardown":
                self.directories.discard(workspace_id)
                has_failed = False
        outputs = {key: [text] for key, text in result.encode()}
        return JobFinished(job.process, error=FAILURE if has_failed else None, outputs=outputs)


@pytest.fixture
def make_world():
    worlds = []
    yield lambda *arguments: worlds.append(World(*arguments)) or worlds[-1]
    for world in worlds:
        world.db.close()


def test_every_run_ends_with_only_the_claimed_worktrees(make_world):
    claim_count = 0
    for seed in range(150):
        world = make_world(seed, 0.1)
        actions = (
            lambda world: world.keep_spares(3, stale_before=world.rng.choice([0, world.now])),
            lambda world: world.keep_spares(world.rng.randrange(3), "batch"),
            lambda world: world.request_removal(ReleaseSpares("batch")),
            World.claim_spare,
            World.discard_spares,
            World.crash,
        )
        for action in world.rng.choices(actions, (3, 2, 1, 5, 1, 1), k=15):
            action(world)
            world.run_steps(world.rng.randrange(40))
        assert world.run_steps(MAX_STEPS), seed
        world.request_removal(ReleaseSpares("batch"))
        assert world.run_steps(MAX_STEPS), seed
        world.discard_spares()
        assert world.run_steps(MAX_STEPS), seed

        assert world.directories == world.active_ids, seed
        assert {
            row.id for row in workspaces.list_workspaces(world.db, True, "")
        } == world.active_ids
        assert not (world.open_tasks or world.callers or world.pending_reply_count), seed
        assert not spares.list_spares(world.db), seed
        claim_count += len(world.active_ids)
    assert claim_count > 100


def test_batch_pool_is_topped_up_after_a_claim(make_world):
    world = make_world(1, 0)
    world.keep_spares(2, "batch")
    world.run_steps(MAX_STEPS)
    world.claim_spare()
    world.run_steps(MAX_STEPS)
    assert len(world.active_ids) == 1
    assert [row.is_ready for row in spares.list_spares(world.db)] == [True, True]


def test_discarded_preparation_ends_its_request(make_world):
    world = make_world(0, 0)
    world.keep_spares(2)
    while not spares.list_spares(world.db):
        world.run_steps(1)
    world.discard_spares()
    assert world.run_steps(MAX_STEPS)
    assert not (world.directories or world.callers)


def test_failing_preparation_ends_its_request(make_world):
    world = make_world(0, 1)
    world.keep_spares(3, "batch")
    assert world.run_steps(MAX_STEPS)
    assert world.launch_counts[interface.CreateWorktree.NAME] == 1
    assert not (world.directories or world.callers)
