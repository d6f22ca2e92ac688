"""The checks of `corral batch --dry-run`: what would fail a task once it starts."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial

from corral.actors.gateway.validation import validate_call, validate_providers
from corral.actors.providers import ADAPTERS
from corral.actors.session import errors
from corral.actors.workspace.jobs import branches, project, sandboxed
from corral.actors.workspace.jobs.git import Git
from corral.actors.workspace.jobs.interface import FAILED, JobError
from corral.client.arguments import resolve_directory
from corral.client.batch.parsed import BatchTask, ParsedBatch
from corral.doctor import programs, sandbox
from corral.protocol.api.errors import CorralError
from corral.protocol.api.requests import Call, Run
from corral.protocol.config.file import KINDS_THAT_REPORT_COST, ConfigFile
from corral.protocol.storage.home import Home
lazy from corral.actors.session.io import published_prices

type Problem = tuple[str, str | None]  # an option's name, and the error message if there is one


class BatchChecker:
    """It needs no daemon, and changes nothing. Tasks that share a setting share its check."""

    def __init__(self, home: Home) -> None:
        self._home, self._config = home, ConfigFile(home.config).read()
        self._check_agent = cache(partial(programs.check_agent, self._config))
        self._check_price = cache(self._find_price_error)
        self._check_sandbox = cache(partial(sandbox.check_sandbox, is_default=True))
        self._check_git = cache(programs.check_git)
        self._check_repository = cache(self._find_repository_error)

    def find_errors(self, batch: ParsedBatch) -> Iterator[tuple[str, str, str]]:
        """Yield the task's id, the option's name and the message of each error."""
        new_branches = {task.options.get("branch") for task in batch.tasks.values()}
        for task in batch.tasks.values():
            if run := task.run:
                is_budgeted = "budget" in batch.limits | task.options
                for name, message in self._check_task(task, run, is_budgeted, new_branches):
                    if message:
                        yield task.id, name, message

    def _check_task(
        self, task: BatchTask, run: Run, is_budgeted: bool, new_branches: set[str | None]
    ) -> Iterator[Problem]:
        if host := task.options.get("host"):  # it has its own providers and repositories
            yield "host", _get_error(validate_call, Call("", run, host=host), self._home, True)
            return
        if "provider" in task.options:  # or else it is that of the agent to fork
            yield "", _get_error(validate_providers, run, self._config)
            yield from self._check_providers(task, run, is_budgeted)
        if self._config.is_sandbox_default if run.sandbox is None else run.sandbox:
            finding = self._check_sandbox()
            yield "sandbox", None if finding.status == "ok" else finding.message
        if not (run.workspace or run.inherits_cwd or task.inherits_cwd):
            yield from self._check_location(task, run, new_branches)

    def _check_providers(self, task: BatchTask, run: Run, is_budgeted: bool) -> Iterator[Problem]:
        choices = [("provider", run.provider, run.model)]
        choices += (("fallback", *fallback.partition(":")[::2]) for fallback in run.fallback)
        for name, provider, model in choices:
            finding = self._check_agent(provider, task.options.get("env", {}).get("PATH"))
            may_be_found = finding.status == "absent" and self._config.login_shell
            if finding.status != "ok" and not may_be_found:
                advice = ". Install it, or choose another." if finding.status == "absent" else ""
                yield name, f"Cannot start the provider {finding.message}{advice}"
            if is_budgeted and (model or name == "fallback"):  # the parser reports the other case
                yield "model" if name == "provider" else name, self._check_price(provider, model)

    def _find_price_error(self, provider_name: str, model: str | None) -> str | None:
        provider = self._config.providers[provider_name]
        if provider.reports_cost or provider.kind in KINDS_THAT_REPORT_COST:
            return None
        failure = errors.UNMETERED
        if ADAPTERS[provider.kind].REPORTS_USAGE:
            if model and (model in self._config.prices or published_prices.get_tiers(model)):
                return None
            failure = errors.build_unpriced(model)
        return failure.error.message if failure.error else None

    def _check_location(
        self, task: BatchTask, run: Run, new_branches: set[str | None]
    ) -> Iterator[Problem]:
        cwd, worktree = resolve_directory(run.cwd), run.worktree
        commit_option = "merge_into" if run.merge_into else "commit" if run.commit else None
        worktrees_prefix = os.path.join(os.path.realpath(self._home.worktrees), "")
        if commit_option and not (worktree or cwd.startswith(worktrees_prefix)):
            yield commit_option, "corral commits only in a worktree. Add `worktree = true`."
        if not (worktree or run.require_changes):
            return
        if (finding := self._check_git()).status != "ok":
            yield "", finding.message
        elif message := self._check_repository(cwd, _require_repository):
            yield "cwd", message
        elif worktree:
            yield "", self._check_repository(cwd, _require_valid_settings)
            if worktree.branch:
                yield "branch", self._check_repository(cwd, _require_branch_name, worktree.branch)
            if worktree.base and worktree.base not in new_branches:
                yield "base", self._check_repository(cwd, branches.resolve_base, "", worktree.base)
            if run.merge_into and run.merge_into == worktree.branch:
                yield "merge_into", "`merge_into` is the task's own `branch`. Name another."
            elif run.merge_into and run.merge_into not in new_branches:
                yield "merge_into", self._check_repository(cwd, _require_target, run.merge_into)
            if commit_option and "env" not in task.options:  # which may hold the identity
                yield commit_option, self._check_repository(cwd, _require_identity)

    def _find_repository_error(
        self, directory: str, check: Callable[..., object], *arguments: str
    ) -> str | None:
        def run_check() -> None:
            repositories, git = str(self._home.repositories), Git(directory)
            if sandboxed.was_writable(repositories, directory):
                git = sandboxed.pin_repository(repositories, directory)
            check(git, *arguments)

        return _get_error(run_check)


def _get_error(check: Callable[..., object], *arguments: object) -> str | None:
    try:
        check(*arguments)
    except (CorralError, JobError) as error:
        return error.message
    return None


def _require_repository(git: Git) -> None:
    if git.try_text("rev-list", "-1", "--all") in (None, ""):
        message = f"{git.directory} is not in a git repository that has a commit. Set `cwd`."
        raise JobError(FAILED, message)


def _require_valid_settings(git: Git) -> None:
    checkout = git.try_text("rev-parse", "--show-toplevel")
    if checkout and os.path.lexists(path := f"{checkout}/corral.toml"):
        project.read_settings(path)


def _require_branch_name(git: Git, branch: str) -> None:
    """The branch may exist, because an earlier run of the batch has created it."""
    branches.resolve_branch(git, branch, has_start_point=False)


def _require_target(git: Git, branch: str) -> None:
    if git.try_text("show-ref", "--verify", f"refs/heads/{branch}") is None:
        message = f"{git.directory} has no local branch {branch!r}. Correct `merge_into`."
        raise JobError(FAILED, message)


def _require_identity(git: Git) -> None:
    if git.try_text("var", "GIT_COMMITTER_IDENT") is None:
        message = f"git cannot commit in {git.directory}. Set its user.name and user.email."
        raise JobError(FAILED, message)
