"""Running git: with no terminal, no prompt, no optional lock and no background work."""

import ctypes
import os
import time

from corral.actors.workspace.jobs.interface import COMMAND_NOT_FOUND, FAILED, JobError

_ENVIRON = os.environ | {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",  # empty also turns off core.askPass and SSH_ASKPASS
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_OPTIONAL_LOCKS": "0",
    "LANGUAGE": "en",  # for _TRANSIENT_ERRORS
}
_SETTINGS = (
    "core.fsmonitor=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "core.filesRefLockTimeout=3000",
    "core.packedRefsTimeout=3000",
)
NO_HOOKS = "core.hooksPath=/dev/null"
SUBMODULE_MODE = "160000"
# git's stderr has all the strings of one entry if another git is changing the configuration, an
# index, or the list of worktrees, which git reads with no lock.
_TRANSIENT_ERRORS = (
    (b"worktrees/", b"/commondir"),
    (b"worktrees/", b"/locked'"),
    (b"worktrees/", b"fatal: Invalid path"),
    (b"bad object worktrees/",),
    (b"could not lock config file", b"File exists"),
    (b"index.lock'", b"File exists"),
)
_RETRY_DELAYS_S = tuple(0.01 * count for count in range(1, 40))  # 8 s in all
_SIGPIPE, _SIGXFSZ = 13, 25  # Python ignores both; importing `signal` would take 3 ms
_MAX_LISTED_PATHS = 20
_MFD_CLOEXEC = 1
_USAGE_EXIT_CODE = 129
_LIBC = ctypes.CDLL(None, use_errno=True)


class Git:
    """Runs git in `directory`, with extra `-c` settings and environment variables."""

    def __init__(self, directory: str | os.PathLike[str], *settings: str, **variables: str):
        self.directory = os.fspath(directory)
        self._settings = settings
        self._variables = variables

    def with_options(self, *settings: str, **variables: str) -> Git:
        return Git(self.directory, *self._settings, *settings, **self._variables | variables)

    def run_text(self, *arguments: str, stdin: bytes = b"") -> str:
        return os.fsdecode(self.run(*arguments, stdin=stdin)).removesuffix("\n")

    def try_text(self, *arguments: str) -> str | None:
        """Like `run_text`, but return None if git fails."""
        exit_code, stdout, _ = self.try_run(*arguments)
        return None if exit_code else os.fsdecode(stdout).removesuffix("\n")

    def run_records(self, *arguments: str) -> list[str]:
        """Return the NUL-terminated records that a command with -z prints."""
        return os.fsdecode(self.run(*arguments)).split("\0")[:-1]

    def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        exit_code, stdout, stderr = self.try_run(*arguments, stdin=stdin)
        if exit_code:
            cause = stderr or f"it exited with status {exit_code}"
            raise JobError(FAILED, f"`git {arguments[0]}` failed in {self.directory}: {cause}")
        return stdout

    def try_run(self, *arguments: str, stdin: bytes = b"") -> tuple[int, bytes, str]:
        """Return the exit status, stdout, and the end of stderr."""
        argv, environ = self.build_command(*arguments)
        for delay_s in _RETRY_DELAYS_S:
            exit_code, stdout, stderr = _run_process(argv, environ, stdin)
            if not (exit_code and _is_transient(stderr)) or arguments[0] == "hook":
                break
            time.sleep(delay_s)
        return exit_code, stdout, stderr[-2000:].decode(errors="replace").strip()

    def build_command(self, *arguments: str) -> tuple[list[str], dict[str, str]]:
        """Return the argv and the environment."""
        options = (word for setting in _SETTINGS + self._settings for word in ("-c", setting))
        return ["git", "-C", self.directory, *options, *arguments], _ENVIRON | self._variables

    def resolve_commit(self, name: str) -> str | None:
        return self.try_text(
            "rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{commit}}"
        )

    def is_ancestor(self, commit: str, descendant: str) -> bool:
        return self.try_text("merge-base", "--is-ancestor", commit, descendant) is not None

    def is_resettable(self) -> bool:
        """git does not compare a file with another tag than H, and does not clean a submodule."""
        entries = self.run_records("ls-files", "-z", "-v", "--stage")
        return all(entry.startswith("H ") and entry[2:8] != SUBMODULE_MODE for entry in entries)

    def merge_commits(self, *arguments: str) -> tuple[str, list[str] | None]:
        """Run `merge-tree`. Return the tree and its conflict records, or None if it is clean."""
        options = ("--write-tree", "-z", "--no-messages")
        exit_code, output, stderr = self.try_run("merge-tree", *options, *arguments)
        if exit_code == _USAGE_EXIT_CODE:
            raise JobError(FAILED, "Merging needs git 2.38 or later. Upgrade git.")
        if exit_code not in (0, 1) or not output:
            raise JobError(FAILED, f"`git merge-tree` failed in {self.directory}: {stderr}")
        tree, *records = os.fsdecode(output).split("\0")[:-1]
        return tree, records if exit_code else None

    def get_empty_tree(self) -> str:
        return self.run_text("hash-object", "-t", "tree", "--stdin")


def format_paths(paths: list[str]) -> str:
    """List `paths` for an error message."""
    omitted_count = len(paths) - _MAX_LISTED_PATHS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    names = (path if path.isprintable() else repr(path) for path in paths[:_MAX_LISTED_PATHS])
    return ", ".join(names) + suffix


def _is_transient(stderr: bytes) -> bool:
    return any(all(word in stderr for word in words) for words in _TRANSIENT_ERRORS)


def _run_process(
    argv: list[str], environ: dict[str, str], stdin: bytes
) -> tuple[int, bytes, bytes]:
    """Use files for stdio: a pipe could fill up, or be held open by a hook's background process."""
    files = [open(_create_memory_file(), "r+b") for _ in range(3)]  # noqa: SIM115
    with files[0], files[1], files[2]:
        files[0].write(stdin)
        files[0].seek(0)
        actions = [(os.POSIX_SPAWN_DUP2, file.fileno(), fd) for fd, file in enumerate(files)]
        try:
            pid = os.posix_spawnp(
                argv[0], argv, environ, file_actions=actions, setsigdef=(_SIGPIPE, _SIGXFSZ)
            )
        except FileNotFoundError:
            message = "Worktrees need git, which is not on PATH. Install git 2.36 or later."
            raise JobError(COMMAND_NOT_FOUND, message) from None
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        files[1].seek(0)
        files[2].seek(0)
        return exit_code, files[1].read(), files[2].read()


def _create_memory_file() -> int:
    """Python builds for old glibc, such as uv's and conda's, have no `os.memfd_create`."""
    fd: int = _LIBC.memfd_create(b"git", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
