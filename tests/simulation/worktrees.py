"""Worktrees as the jobs leave them, and the keepers under which jobs and scripts run."""

from dataclasses import dataclass

from corral.actors.workspace.jobs import interface
from corral.actors.workspace.messages import JobSpec, get_job_owner_address
from corral.actors.workspace.runner import JobRunner
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from tests.simulation.keepers import ProcessTree

WORKTREES_DIRECTORY = "/worktrees"
# The state of the files after each job. While the job runs, it is "in between".
_STATE_BY_JOB_NAME = {
    interface.CreateWorktree.NAME: "present",
    interface.UnpackArchive.NAME: "present",
    interface.PackArchive.NAME: "packed",
    interface.RemoveWorktree.NAME: "absent",
}


@dataclass
class Worktree:
    state: str = "absent"
    needs_setup: bool = False
    has_work: bool = False
    has_failed_removal: bool = False


class SimulatedRunner(JobRunner):
    """The production runner, with no file system."""

    def __init__(self, process):
        self._context, self._home, self._jobs = process, process.cluster.home, {}
        self._simulation = process.cluster.simulation

    def _probe_directory(self, directory):
        worktree = self._simulation.get_worktree(directory)
        is_missing = worktree and worktree.state in ("absent", "packed")
        return ErrorInfo(ErrorCode.DIRECTORY_MISSING, "It is missing.") if is_missing else None

    def _needs_assessment(self, owner_address):
        return owner_address[-1] in "0123"  # a quarter of all workspaces

    def _start_job(self, command):
        self._simulation.job_trees[command.process].work = command.work
        super()._start_job(command)

    def close(self):
        """No simulated request is a `gc`, so it has no child process to end."""


class JobTree(ProcessTree):
    def __init__(self, simulation, name):
        super().__init__(simulation, name)
        self.root = f"{WORKTREES_DIRECTORY}/{get_job_owner_address(name).partition('/')[2]}"
        self.worktree = simulation.get_worktree(self.root)
        self.work = None

    def launch(self, start):
        self.simulation.invariants.check_job(self)
        should_fail = self.simulation.should_inject("bad launch")
        if not isinstance(self.work, JobSpec):
            self.ignores_stop = self.rng.random() < 0.2
            end = self._end_script
        else:
            end = self._end_job
            self._begin_job()
        self.simulation.timeline.call_later(
            self.rng.expovariate(self.rng.choice([2, 200])), end, should_fail
        )

    def _begin_job(self):
        if self.work.name == interface.AssessTrust.NAME:
            return
        self.worktree.state = "in between"
        if self.work.name == interface.CreateWorktree.NAME:
            setup, teardown = (self.rng.choice(["", "true"]) for _ in range(2))
            self.worktree.needs_setup = bool(setup)
            self._write_result(
                interface.CreateResult(git_dir="/.git", project="/", setup=setup, teardown=teardown)
            )

    def _end_job(self, should_fail):
        if not self.running:
            return
        if should_fail and self.work.name != interface.PackArchive.NAME:
            self.worktree.has_failed_removal |= self.work.name == interface.RemoveWorktree.NAME
            self._write_result(
                interface.JobStatus(error_code=interface.FAILED, error_message="git failed.")
            )
        elif self.work.name != interface.AssessTrust.NAME:
            self.worktree.state = _STATE_BY_JOB_NAME[self.work.name]
            self._write_result(interface.CreateResult(cwd=self.root, base="0" * 40))
        self._write_result(interface.JobStatus(is_complete=True))
        self.exit(0)

    def _end_script(self, should_fail):
        if self.running:
            self.worktree.needs_setup &= should_fail or self.work.name != "setup"
            self.exit(int(should_fail))

    def _write_result(self, result):
        data = "".join(f"{key} {text.encode().hex()}\n" for key, text in result.encode())
        self.write_output(data.encode())
