"""Messages between the workspace and query machines and their job runner."""

from typing import Literal

from msgspec import Struct, field

from corral.actors.workspace.jobs.interface import JobRequest, JobStatus
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.messages.base import JOBS, Message
from corral.protocol.messages.keepers import Confinement, Keeper
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import GracePeriods

# On SIGTERM git removes its lock files, so it gets time for that whatever the settings say.
GIT_GRACE_PERIODS = GracePeriods(0, 2, 0.5)


def make_job_process_name(owner_address: str, number: int) -> str:
    """Keepers report to the runner, which finds the machine's address in the name."""
    return f"{JOBS}-{owner_address.replace('/', '.')}.{number}"


def get_job_owner_address(process: str) -> str:
    kind, name, _ = process.partition("-")[2].split(".")
    return f"{kind}/{name}"


class JobSpec(Struct, frozen=True, tag="Job"):
    """An encoded JobRequest."""

    name: Unredacted[str]
    options: dict[str, str | None]
    workspace_id: Unredacted[str] = ""

    @classmethod
    def from_request(cls, request: JobRequest, workspace_id: str = "") -> JobSpec:
        return cls(request.NAME, request.encode_options(), workspace_id)


class ScriptSpec(Struct, frozen=True, tag="Script"):
    """A shell script from corral.toml, or the check of a merge."""

    name: Literal["setup", "check", "teardown"]
    text: str
    cwd: Unredacted[str]
    variables: dict[str, str | None]
    agent_id: Unredacted[str | None]  # whose event log gets the output
    confinement: Confinement | None = None
    max_memory: int | None = None
    max_processes: int | None = None


class RunJob(Message, frozen=True, tag="Launch"):
    """Start a job or script under the keeper of `process`, or adopt it. JobFinished follows."""

    process: Unredacted[str]
    work: JobSpec | ScriptSpec
    caller: Unredacted[str]
    grace_periods: GracePeriods = field(name="graces")
    adopt: Keeper | None = None
    # Its keeper, if no operation waits for it. That is terminated when the daemon stops.
    background_keeper: Keeper | None = None


class JobFinished(Message, frozen=True, tag="Ran"):
    """The process tree of a job or script has exited, unless `is_lost`."""

    process: Unredacted[str]
    has_started: bool = field(default=True, name="started")
    is_complete: bool = field(default=True, name="answered")  # false for a killed job
    error: ErrorInfo | None = field(default=None, name="problem")  # None means success
    is_lost: bool = field(default=False, name="lost")
    expired: Literal["deadline", "lease"] | None = None
    # A job's encoded result, for `JobData.decode`.
    outputs: dict[str, list[str]] = field(default_factory=dict, name="facts")
    patch: bytes = b""
    output_tail: str = field(default="", name="text")  # of a script
    needs_assessment: bool = False  # see DirectoryProbed
    feedback: str | None = None  # for the agent, if a check has run and failed

    @property
    def status(self) -> JobStatus:
        return JobStatus.decode(self.outputs)


class ProbeDirectory(Message, frozen=True, tag="Probe"):
    """Check that `directory` is accessible. DirectoryProbed follows."""

    requester: str = field(name="asker")
    directory: str


class DirectoryProbed(Message, frozen=True, tag="Probed"):
    error: ErrorInfo | None = field(name="problem")
    needs_assessment: bool = False  # the worktree's repository has untrusted commits
