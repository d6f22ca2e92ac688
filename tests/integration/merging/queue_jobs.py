"""Runs the jobs of a merge queue directly, with no daemon."""

import os
import subprocess

from corral.actors.workspace.jobs import build_job_argv, interface
from tests.integration.workspaces.repository import Repository, commit_files


class QueueJobs:
    """The jobs of the queue `q`, for the branch `main` of a new repository."""

    def __init__(self, directory):
        self.repo = Repository(directory / "repository")
        self.environ = {}
        self.status = None  # of the latest job
        self.location = {"git_dir": f"{self.repo.path}/.git", "project": str(self.repo.path)}
        names = ("archives", "repositories", "sandboxes", "worktrees", "trash", "own_scratch")
        paths = {name: f"{directory}/{name}" for name in names}
        (directory / "trash").mkdir()
        self.paths = interface.JobPaths(owner_id="q", scratch=str(directory), **paths)

    def make_changeset(self, *file_sets, base=None):
        """Make a commit for each of `file_sets`, on no branch. Return the base and the head."""
        base = base or self.repo.first
        self.repo.git("switch", "-qd", base)
        heads = [commit_files(self.repo.path, files) for files in file_sets]
        self.repo.git("switch", "-q", "main")
        return base, heads[-1]

    def stack(self, *changesets, squash_message="", target="main", **options):
        bases, heads = zip(*changesets, strict=True)
        options |= {"bases": bases, "heads": heads, "target": target}
        options["squash_messages"] = (squash_message,) * len(heads)
        return interface.StackResult.decode(self._run_job(interface.StackChangesets, options))

    def prepare(self, commit, **options):
        outputs = self._run_job(interface.PrepareCheck, {"commit": commit, **options})
        return interface.PrepareResult.decode(outputs)

    def swap(self, stack, target="main", **options):
        options |= {"target": target, "tip": stack.tip, "commits": stack.commits}
        return interface.SwapResult.decode(self._run_job(interface.SwapTarget, options))

    def clean_up(self):
        self._run_job(interface.CleanUpQueue, {})

    def _run_job(self, request_type, options):
        request = request_type(**self.location, **options)
        argv = build_job_argv(request.NAME, request.encode_options() | self.paths.encode_options())
        # In a session of its own, so that a test can kill the job's process group.
        process = subprocess.run(
            argv,
            capture_output=True,
            env=os.environ | self.environ,
            check=False,
            start_new_session=True,
        )
        assert process.returncode <= 0, process.stderr.decode()
        outputs = interface.parse_output(process.stdout)[0]
        self.status = interface.JobStatus.decode(outputs)
        return outputs
