"""The typed requests and results of jobs, which both the daemon and the jobs import.

A request travels as `key=text` arguments. A result travels on stdout as lines of a key and its text
in hexadecimal. A job writes each field as soon as it is known, so a killed job leaves a partial
result. A restarted daemon reads the output of jobs that an older release began: keep the keys.
"""

import os
lazy from collections.abc import Callable, Iterator, Mapping, Sequence
lazy from typing import Self

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import dataclass_transform
else:  # Only mypy needs the decorator, and importing `typing` would delay each job by 10 ms.

    def dataclass_transform(**options: bool) -> Callable[[type], type]:
        return lambda cls: cls


# Values of ErrorCode, which a job cannot import.
FAILED = "workspace_failed"
INVALID_CONFIG = "invalid_config"
LIMIT_EXCEEDED = "limit_exceeded"
COMMAND_NOT_FOUND = "command_not_found"
DIRECTORY_MISSING = "workspace_directory_missing"
PROJECT_NOT_FOUND = "project_not_found"
PROJECT_MISSING = "project_directory_missing"
BRANCH_MISSING = "worktree_branch_missing"
MERGE_CONFLICT = "merge_conflict"
NO_CHANGES = "no_changes"
NOT_MERGED = "workspace_not_merged"

RECOVERED_SUFFIX = ".recovered"  # of a directory in `archives` with files that may be work
MAX_SPARES = 16  # in one pool
PATCH_KEY = "patch"  # the only output that is binary
# The fields whose key is not their name.
_KEY_BY_FIELD = {
    "is_complete": "over",
    "is_unchanged": "untouched",
    "error_code": "code",
    "error_message": "message",
    "notes": "note",
}
# By a field's annotation: the function that gets its value from all the texts with its key.
_DECODERS: dict[object, Callable[[Sequence[str]], object]] = {
    bool: bool,
    str: lambda texts: texts[-1],
    str | None: lambda texts: texts[-1],
    int | None: lambda texts: int(texts[-1]),
    float | None: lambda texts: float(texts[-1]),
    tuple[str, ...]: tuple,
    tuple[int, ...]: lambda texts: tuple(map(int, texts)),
    tuple[float, ...]: lambda texts: tuple(map(float, texts)),
}


class JobError(Exception):
    """The job cannot continue. `message` names the cause and the next step."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message


@dataclass_transform(kw_only_default=True, frozen_default=True)
class JobData:
    """Like a dataclass, but with no import. None and False are encoded by omitting the key."""

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def encode(self) -> Iterator[tuple[str, str]]:
        for name, value in vars(self).items():
            for item in value if isinstance(value, tuple) else (value,):
                if item is not None and item is not False:
                    yield _KEY_BY_FIELD.get(name, name), str(item)

    def encode_options(self) -> dict[str, str | None]:
        """Encode a request. The later items of a tuple get keys of the form `key.N`."""
        options: dict[str, str | None] = {}
        for index, (key, text) in enumerate(self.encode()):
            options[f"{key}.{index}" if key in options else key] = text
        return options

    @classmethod
    def decode_options(cls, options: Mapping[str, str | None]) -> Self:
        texts_by_key: dict[str, list[str]] = {}
        for key, text in options.items():
            texts_by_key.setdefault(key.partition(".")[0], []).append(text or "")
        return cls.decode(texts_by_key)

    @classmethod
    def decode(cls, texts_by_key: Mapping[str, Sequence[str]]) -> Self:
        fields = {
            name: _DECODERS[annotation](texts)
            for name, annotation in cls.__annotations__.items()
            if (texts := texts_by_key.get(_KEY_BY_FIELD.get(name, name)))
        }
        return cls(**fields)


class JobPaths(JobData):
    """The paths in the corral home, which the runner adds to each request."""

    archives: str
    own_archive: str  # of the job's workspace
    agents: str
    event_log_name: str
    trash: str
    repositories: str = ""  # the private ones of sandboxes
    sandboxes: str = ""
    conversations: str = ""
    keepers: str = ""
    worktrees: str = ""
    config: str = ""
    owner_id: str = ""  # of the job's workspace or merge queue
    scratch: str
    own_scratch: str  # for this job alone


class JobStatus(JobData):
    """The part of the result that all jobs share."""

    is_complete: bool = False  # the job was not killed
    is_unchanged: bool = False  # it failed before any change that needs a rollback
    error_code: str | None = None
    error_message: str = ""
    notes: tuple[str, ...] = ()


class CreateWorktree(JobData):
    NAME = "create.create"
    source: str
    root: str
    branch: str
    is_branch_explicit: bool = False  # the user chose `branch`, so it may exist already
    base: str | None = None
    pull_request: int | None = None
    is_trusted: bool = False
    copies_files: bool = False  # those of `source`, unless the branch starts at another commit
    is_sandboxed: bool = False  # its agent is, or the work that it continues
    # For `base_from`: those of the worktree `source`, whose work counts as part of the new one's.
    inherited_base: str | None = None
    inherited_target: str | None = None
    is_inherited_base_on_target: bool = False
    is_spare: bool = False  # it is made in advance, on a temporary branch
    defers_setup: bool = False  # as in Spare
    spare_git_dir: str | None = None  # `root` is a spare of this repository, or has been one
    is_teardown_due: bool = False  # before the results of that spare's `setup` may be deleted


class CreateResult(JobData):
    git_dir: str | None = None
    project: str | None = None
    branch: str | None = None
    base: str | None = None
    cwd: str | None = None
    setup: str = ""
    teardown: str = ""
    is_setup_sandboxed: bool = False
    trusted_commit: str | None = None
    target: str | None = None
    is_base_on_target: bool = False
    spare_count: int | None = None  # how many to keep ready, with this request's base
    is_setup_done: bool = False  # by the spare
    is_spare_stale: bool = False  # the inputs of its `setup` have changed
    needs_teardown: bool = False  # nothing was done: run the spare's, and then this job again


class SealSpare(JobData):
    NAME = "spare.seal"
    root: str
    git_dir: str
    branch: str


class SealResult(JobData):
    size: int | None = None  # in bytes


class RemoveWorktree(JobData):
    NAME = "remove.remove"
    root: str
    branch: str
    git_dir: str | None = None
    source: str | None = None  # locates the repository if CreateResult had no `git_dir`
    project: str | None = None


class AssessTrust(JobData):
    NAME = "trust.assess"
    root: str
    git_dir: str
    project: str
    base: str
    was_untrusted: bool = False
    trusted_commit: str | None = None
    merge_target: str | None = None  # fail unless the worktree can be merged into this branch


class TrustResult(JobData):
    is_untrusted: bool = False
    settings_paths: tuple[str, ...] = ()  # the agent settings that untrusted commits change


class PackArchive(JobData):
    NAME = "archive.pack"
    root: str
    git_dir: str
    branch: str
    base: str


class PackResult(JobData):
    current_branch: str | None = None


class UnpackArchive(JobData):
    NAME = "archive.unpack"
    root: str
    git_dir: str
    project: str


class InspectArchive(JobData):
    """Fails with the error that would prevent UnpackArchive."""

    NAME = "archive.inspect"
    root: str
    git_dir: str
    project: str


class DiffWorktree(JobData):
    NAME = "diff.diff"
    directory: str
    base: str | None = None  # None means HEAD
    omit_patch: bool = False
    head: str | None = None  # if set, it stands for a removed worktree, and `directory` is GIT_DIR


class DiffResult(JobData):
    base: str | None = None
    # These two have one item for each changed file.
    statuses: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()


class PushCommit(JobData):
    """Push `head` to the remote's branch that has the name of the worktree's."""

    NAME = "push.push"
    root: str
    git_dir: str
    project: str
    base: str
    head: str
    target: str  # the base of a pull request. Empty means the repository's default branch
    is_sandboxed: bool = False
    is_untrusted: bool = False
    opens_pull_request: bool = False
    title: str = ""
    body: str = ""


class PushResult(JobData):
    url: str | None = None  # of the pull request


class CommitChanges(JobData):
    """Unless `moves_branch` is set, it changes nothing in the worktree."""

    NAME = "commit.commit"
    root: str
    git_dir: str
    project: str
    name: str  # unique, for the ref that pins the commit
    branch: str  # the worktree's own, which HEAD may have left
    message: str
    moves_branch: bool = False
    target: str | None = None
    is_sandboxed: bool = False
    is_untrusted: bool = False
    # The rest is from the worktree's `Checkout`.
    base: str
    trusted_commit: str | None = None
    is_base_on_target: bool = False
    merged_head: str | None = None
    merged_commit: str | None = None


class CommitResult(JobData):
    base: str = ""
    head: str = ""
    project_check: str | None = None
    check_timeout_s: float | None = None


class HandBackChanges(JobData):
    NAME = "hand_back.hand_back"
    root: str
    git_dir: str
    project: str
    name: str  # unique, for the ref that pins the earlier state
    target: str
    base: str
    head: str
    is_sandboxed: bool = False


class FeedbackResult(JobData):
    feedback: str | None = None  # what the worktree's agent has to correct


class CompareChanges(JobData):
    """Fails unless the worktree's files are those of `head`. Then it fast-forwards HEAD to that."""

    NAME = "commit.compare"
    root: str
    git_dir: str
    project: str
    head: str
    is_sandboxed: bool = False


class WorktreeInfo(JobData):
    """What a comparison needs to know about a worktree. It travels as a JSON object."""

    root: str
    git_dir: str
    project: str
    branch: str
    base: str
    target: str | None = None
    merged_head: str | None = None  # these two are of its latest merge
    merged_commit: str | None = None
    setup_ended_at: float | None = None


class CompareWorktrees(JobData):
    NAME = "comparison.compare"
    worktree_infos: tuple[str, ...] = ()


class CompareResult(JobData):
    """Each field has one item for each worktree that could be read."""

    workspace_ids: tuple[str, ...] = ()
    states: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    file_counts: tuple[int, ...] = ()
    added_line_counts: tuple[int, ...] = ()
    deleted_line_counts: tuple[int, ...] = ()
    loss_counts: tuple[int, ...] = ()
    unique_file_counts: tuple[int, ...] = ()


class AuditWorktree(JobData):
    """Fails with NOT_MERGED if deleting the worktree would lose work."""

    NAME = "deletion.audit"
    worktree_info: str


class DeleteWorktree(JobData):
    NAME = "deletion.delete"
    worktree_info: str
    force: bool = False


class DeleteResult(JobData):
    is_committed: bool = False  # the archive is gone, even if the job then fails


class MeasureAgents(JobData):
    NAME = "collect.survey"


class MeasureResult(JobData):
    """Each field has one item for each agent directory."""

    agent_ids: tuple[str, ...] = ()
    ages_s: tuple[float, ...] = ()
    sizes: tuple[int, ...] = ()


class CollectGarbage(JobData):
    NAME = "collect.sweep"
    older_than_s: float | None = None  # None leaves archives unchanged
    dry_run: bool = False
    force: bool = False


class CollectResult(JobData):
    """Each field has one item for each archive in which space was freed."""

    archive_names: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()


class StackChangesets(JobData):
    """Rebase each changeset onto the one before, from the target's tip. It moves no branch."""

    NAME = "stacking.stack"
    git_dir: str
    project: str
    target: str
    # These three have one item for each changeset.
    bases: tuple[str, ...]
    heads: tuple[str, ...]
    squash_messages: tuple[str, ...]  # empty: its commits are kept
    is_sandboxed: bool = False
    is_untrusted: bool = False


class StackResult(JobData):
    tip: str = ""  # of the target
    # These three have one item for each changeset. One that is empty or fails is left out of the
    # stack, and its item in `commits` is empty.
    commits: tuple[str, ...] = ()  # the top of the stack, with that changeset as its last
    failure_codes: tuple[str, ...] = ()  # MERGE_CONFLICT or another code; empty for no failure
    failure_messages: tuple[str, ...] = ()


class PrepareCheck(JobData):
    """Make the queue's worktree hold `commit` and what `copy` names, and nothing else."""

    NAME = "check_tree.prepare"
    git_dir: str
    project: str
    commit: str
    is_sandboxed: bool = False
    is_untrusted: bool = False


class PrepareResult(JobData):
    root: str = ""
    setup: str = ""
    teardown: str = ""
    is_untrusted: bool = False  # the commit has code from a pull request


class SwapTarget(JobData):
    """Move `target` from `tip` to the last of `commits`, by compare-and-swap."""

    NAME = "swap.swap"
    git_dir: str
    project: str
    target: str
    tip: str
    commits: tuple[str, ...]  # from StackResult, without the empty ones
    # An earlier job was killed. Do not move `target`: only report whether it contains the commit,
    # and leave its checkout consistent with it.
    is_recovery: bool = False
    is_sandboxed: bool = False
    is_untrusted: bool = False


class SwapResult(JobData):
    """With no field set and no error, `target` is no longer at `tip`, or `is_recovery` was set."""

    is_swapped: bool = False  # it holds even if the job then fails or is killed
    # These two have one item for each of `commits` that would overwrite a file in the checkout.
    blocked_indexes: tuple[int, ...] = ()
    blocked_messages: tuple[str, ...] = ()


class CleanUpQueue(JobData):
    """Remove all that the jobs of a merge queue have left, such as its worktree."""

    NAME = "check_tree.clean_up"
    git_dir: str
    project: str


JobRequest = (
    CreateWorktree
    | SealSpare
    | RemoveWorktree
    | AssessTrust
    | PackArchive
    | UnpackArchive
    | InspectArchive
    | DiffWorktree
    | CommitChanges
    | HandBackChanges
    | CompareChanges
    | PushCommit
    | CompareWorktrees
    | AuditWorktree
    | DeleteWorktree
    | MeasureAgents
    | CollectGarbage
    | StackChangesets
    | PrepareCheck
    | SwapTarget
    | CleanUpQueue
)


def get_spare_directory(git_dir: str, root: str) -> str:
    """Return the directory of the records that `spare.py` describes."""
    return f"{git_dir}/worktrees/{os.path.basename(root)}/corral-spare"


def write_result(result: JobData) -> None:
    """Add the fields that are set in `result` to the job's output."""
    _write_lines(*((key, os.fsencode(text)) for key, text in result.encode()))


def write_note(text: str) -> None:
    write_result(JobStatus(notes=(text,)))


def write_patch(chunk: bytes) -> None:
    _write_lines((PATCH_KEY, chunk))


def _write_lines(*items: tuple[str, bytes]) -> None:
    remaining = memoryview("".join(f"{key} {value.hex()}\n" for key, value in items).encode())
    while remaining:
        remaining = remaining[os.write(1, remaining) :]


def parse_output(output: bytes) -> tuple[dict[str, list[str]], bytes]:
    """Return the texts by key, for `JobData.decode`, and the patch."""
    texts_by_key: dict[str, list[str]] = {}
    patch_chunks = []
    for line in output.decode().split("\n")[:-1]:  # a kill may have truncated the last line
        key, _, digits = line.partition(" ")
        if key == PATCH_KEY:
            patch_chunks.append(bytes.fromhex(digits))
        else:
            texts_by_key.setdefault(key, []).append(bytes.fromhex(digits).decode(errors="replace"))
    return texts_by_key, b"".join(patch_chunks)
