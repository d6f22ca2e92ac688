"""The I/O actor that runs jobs and scripts, and sends one JobFinished for each."""

import contextlib
import os
from typing import assert_never

from msgspec import Struct, field
from msgspec.structs import replace

from corral.actors.keeper.client.launch_spec import REPOSITORY_VARIABLES
from corral.actors.keeper.client.recovery import terminate_keeper
from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.actors.workspace.direct_jobs import DirectJobs
from corral.actors.workspace.jobs import build_job_argv, interface
from corral.actors.workspace.messages import (
    DirectoryProbed,
    JobFinished,
    JobSpec,
    ProbeDirectory,
    RunJob,
    ScriptSpec,
    get_job_owner_address,
)
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.config.file import EXEC
from corral.protocol.git_files import find_git_directories
from corral.protocol.messages import keepers
from corral.protocol.messages.base import KEEPERS, get_session_address
from corral.protocol.messages.spares import SPARE_ENVIRONMENT_PREFIX
from corral.protocol.messages.workspaces import ScriptOutput
from corral.protocol.process_failures import (
    VERIFY_SHELL_NAME,
    VERIFY_TAIL_CHARS,
    build_limit_failure,
    build_verify_failure,
    describe_blocked_host,
)
from corral.protocol.storage.home import Home
from corral.protocol.storage.trust_files import get_marker_path, get_registry_path

# Less than a keeper's spool holds, so that all output can be read again after a crash.
MAX_SCRIPT_BYTES = 100 << 20
MAX_LOGGED_BYTES = 4 << 20
TAIL_BYTES = 2000

# An `--env` that sets one of these is meant for the agent.
_UNSET_VARIABLES: dict[str, str | None] = dict.fromkeys(map(os.fsdecode, REPOSITORY_VARIABLES))
_DIRECT_JOB_NAMES = (interface.MeasureAgents.NAME, interface.CollectGarbage.NAME)
_CHECKOUT_JOB_NAMES = (interface.CreateWorktree.NAME, interface.UnpackArchive.NAME)

RunnerMessage = (
    RunJob
    | ProbeDirectory
    | keepers.Limit
    | keepers.Terminate
    | keepers.Spawned
    | keepers.TreeFound
    | keepers.Output
    | keepers.Overflow
    | keepers.HostBlocked
    | keepers.ResourcesMeasured
    | keepers.TreeStatus
    | keepers.TreeExited
)


class _RunningJob(Struct):
    command: RunJob
    output: bytearray = field(default_factory=bytearray)
    has_exceeded_limit: bool = False  # MAX_SCRIPT_BYTES
    exceeded_resource: keepers.LimitExceeded | None = None
    blocked_host: keepers.HostBlocked | None = None  # the latest


class JobRunner(IOActor):
    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context = context
        self._home = home
        self._jobs: dict[str, _RunningJob] = {}  # by process name
        self._direct_jobs = DirectJobs(context, home)
        for directory in (home.worktrees, home.archives, home.trash, home.scratch):
            with contextlib.suppress(OSError):  # the job that needs it will report the error
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in home.callers.glob(f"{SPARE_ENVIRONMENT_PREFIX}*"):  # their requests are lost
            path.unlink(missing_ok=True)

    def handle(self, message: RunnerMessage) -> None:
        match message:
            case RunJob():
                self._start_job(message)
            case keepers.Limit() | keepers.Terminate():
                self._context.send(KEEPERS, message)  # relayed, so it cannot overtake the Start
            case ProbeDirectory(requester, directory):
                error = self._probe_directory(directory)
                needs_assessment = self._needs_assessment(requester)
                self._context.send(requester, DirectoryProbed(error, needs_assessment))
            case keepers.Spawned() | keepers.TreeFound():
                self._context.send(get_job_owner_address(message.process), message)
            case keepers.Output() if message.process in self._jobs:
                self._handle_output(self._jobs[message.process], message)
            case keepers.TreeExited():
                self._handle_exit(self._jobs.pop(message.process, None), message)
            case keepers.HostBlocked() if message.process in self._jobs:
                self._jobs[message.process].blocked_host = message
            case keepers.TreeStatus() if message.exceeded and message.process in self._jobs:
                self._jobs[message.process].exceeded_resource = message.exceeded
            case (
                keepers.Output()
                | keepers.Overflow()
                | keepers.HostBlocked()
                | keepers.ResourcesMeasured()
                | keepers.TreeStatus()
            ):
                pass
            case _:
                assert_never(message)

    def close(self) -> None:
        self._direct_jobs.close()
        for job in self._jobs.values():
            if job.command.background_keeper:
                terminate_keeper(job.command.background_keeper)

    def _start_job(self, command: RunJob) -> None:
        self._jobs[command.process] = _RunningJob(command)
        if command.adopt:
            self._context.send(KEEPERS, keepers.Adopt(command.process, command.adopt, 0))
        elif command.work.name in _DIRECT_JOB_NAMES:
            self._direct_jobs.start_job(self._build_start(command))
        else:
            work = command.work
            if isinstance(work, ScriptSpec) and (work.max_memory or work.max_processes):
                monitor = keepers.Monitor(command.process, work.max_memory, work.max_processes)
                self._context.send(KEEPERS, monitor)
            self._context.send(KEEPERS, self._build_start(command))

    def _build_start(self, command: RunJob) -> keepers.Start:
        process, work, home = command.process, command.work, self._home
        if isinstance(work, JobSpec):
            paths = interface.JobPaths(
                archives=str(home.archives),
                own_archive=f"{home.archives}/{work.workspace_id}",
                agents=str(home.agents),
                event_log_name=home.get_event_log_path("").name,
                trash=str(home.trash),
                repositories=str(home.repositories),
                sandboxes=str(home.sandboxes),
                conversations=str(home.conversations),
                keepers=str(home.keepers),
                worktrees=str(home.worktrees),
                config=str(home.config),
                owner_id=work.workspace_id,
                scratch=str(home.scratch),
                own_scratch=f"{home.scratch}/{process}",
            )
            argv = build_job_argv(work.name, work.options | dict(paths.encode()))
            provider, cwd, variables, confinement = None, "/", _UNSET_VARIABLES, None
        else:
            argv = ("/bin/sh", "-ec", f"exec </dev/null 2>&1; {work.text}", work.name)
            if work.name == "check":  # as --verify runs after a turn
                argv = ("/bin/sh", "-c", f"exec </dev/null; {work.text}", VERIFY_SHELL_NAME)
            # The provider of `corral exec`, so that `login_shell` applies.
            provider, cwd, variables = EXEC, work.cwd, _UNSET_VARIABLES | work.variables
            confinement = work.confinement
        return keepers.Start(
            process,
            provider,
            argv,
            cwd,
            command.caller,
            variables,
            command.grace_periods,
            stderr="merged" if work.name == "check" else "tail",
            confinement=confinement,
        )

    def _handle_output(self, job: _RunningJob, output: keepers.Output) -> None:
        job.output += output.data
        script = job.command.work
        if not isinstance(script, ScriptSpec):
            return
        tail_size = VERIFY_TAIL_CHARS if script.name == "check" else TAIL_BYTES
        del job.output[:-tail_size]
        if script.agent_id and output.offset <= MAX_LOGGED_BYTES:
            chunk = ScriptOutput(script.name, output.process, output.data, output.offset)
            self._context.send(get_session_address(script.agent_id), chunk)
        if output.offset > MAX_SCRIPT_BYTES and not job.has_exceeded_limit:
            job.has_exceeded_limit = True
            terminate = keepers.Terminate(output.process, "terminate", job.command.grace_periods)
            self._context.send(KEEPERS, terminate)

    def _handle_exit(self, job: _RunningJob | None, exited: keepers.TreeExited) -> None:
        owner_address = get_job_owner_address(exited.process)
        if job is None or not exited.started:
            message = "The keeper of a workspace job was lost. Repeat the request."
            error = exited.problem or ErrorInfo(ErrorCode.WORKSPACE_FAILED, message)
            finished = JobFinished(exited.process, False, False, error, expired=exited.expired)
        elif isinstance(job.command.work, ScriptSpec):
            finished = _make_script_report(job, exited)
        else:
            finished = make_job_report(bytes(job.output), exited)
        if job and job.command.work.name in _CHECKOUT_JOB_NAMES:
            finished = replace(finished, needs_assessment=self._needs_assessment(owner_address))
        self._context.send(owner_address, finished)

    def _probe_directory(self, directory: str) -> ErrorInfo | None:
        try:
            os.stat(os.path.join(directory, "."))
        except OSError as error:
            message = (
                f"Cannot work in {directory}: {error.strerror}. Restore it, or choose another."
            )
            return ErrorInfo(ErrorCode.DIRECTORY_MISSING, message)
        return None

    def _needs_assessment(self, owner_address: str) -> bool:
        """Only a repository that has untrusted commits needs the AssessTrust job."""
        root = f"{self._home.worktrees}/{owner_address.partition('/')[2]}"
        git_dir = find_git_directories(root)[1]
        paths = get_registry_path(git_dir), get_marker_path(git_dir, root)
        return any(map(os.path.exists, paths))


def make_job_report(stdout: bytes, exited: keepers.TreeExited) -> JobFinished:
    outputs, patch = interface.parse_output(stdout)
    status, error = interface.JobStatus.decode(outputs), None
    if not status.is_complete:
        message = f"The work on the worktree was interrupted. Repeat the request. {exited.stderr}"
        error = ErrorInfo(ErrorCode.WORKSPACE_FAILED, message.strip())
    elif status.error_code:
        error = ErrorInfo(status.error_code, status.error_message)
    return JobFinished(
        exited.process,
        is_complete=status.is_complete,
        error=error,
        expired=exited.expired,
        outputs=outputs,
        patch=patch,
    )


def _make_script_report(job: _RunningJob, exited: keepers.TreeExited) -> JobFinished:
    output_tail, error, feedback = job.output.decode(errors="replace"), None, None
    script = job.command.work
    assert isinstance(script, ScriptSpec)
    if job.exceeded_resource:
        error = build_limit_failure(job.exceeded_resource).error
    elif script.name == "check" and job.has_exceeded_limit:
        message = f"The check printed more than {MAX_SCRIPT_BYTES >> 20} MiB. Make it print less."
        error = ErrorInfo(ErrorCode.VERIFY_FAILED, message)
    elif script.name == "check" and exited.exit_code != 0:
        failure = build_verify_failure(script.text, exited, output_tail)
        error, feedback = failure.error, failure.feedback
    elif job.has_exceeded_limit or exited.exit_code != 0:
        cause = f"exited with status {exited.exit_code}"
        if job.has_exceeded_limit:
            cause = f"printed more than {MAX_SCRIPT_BYTES >> 20} MiB"
        elif exited.exit_code is None or exited.exit_code < 0:
            cause = "was interrupted"
        message = f"`{script.name}` from corral.toml {cause}.\n{output_tail}".rstrip()
        error = ErrorInfo(ErrorCode.SETUP_FAILED, message)
    if error and job.blocked_host:
        error = replace(
            error, message=f"{error.message}\n{describe_blocked_host(job.blocked_host)}"
        )
    return JobFinished(
        exited.process,
        is_complete=exited.proof == "empty",
        error=error,
        is_lost=exited.proof == "lost",
        expired=exited.expired,
        output_tail=output_tail,
        feedback=feedback,
    )
