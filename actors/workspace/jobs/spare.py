"""The files of a spare: sealing them, deciding what a claim may keep of them, and deleting them.

Until the claim, the admin directory has an owner-only directory with these records:

    commit, checkout   the commit, and a digest of all else that decided the tracked files
    inputs             if `setup` runs: a digest of what it depends on, apart from the commit
    trace              the git commands of `setup` and of the post-checkout hook
    seal               the state in which the preparation left the worktree, by `git status`
    stamps             the same for every file. Reading it is slow, so only a deletion does
    portable           `setup` has not used the branch, so its results suit any other
    resettable         `git clean` and `git reset` can undo all that `setup` has done
"""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
lazy import mmap
lazy import re
lazy from pathlib import Path

from corral.actors.workspace.jobs.git import NO_HOOKS, SUBMODULE_MODE, Git
from corral.actors.workspace.jobs.interface import (
    RECOVERED_SUFFIX,
    JobError,
    SealResult,
    SealSpare,
    get_spare_directory,
    write_note,
    write_result,
)
from corral.protocol.storage.paths import get_file_stamp
lazy from corral.actors.workspace.jobs import filesystem
lazy from corral.actors.workspace.jobs.project import WorktreeSettings

MAX_SETUP_AGE_S = 86400  # for what `setup` reads from the network, or from elsewhere on the machine
# A script with one of these needs the branch's name, or reads the user's checkout.
_REQUEST_VARIABLES = ("CORRAL_BRANCH", "CORRAL_PROJECT")
# The same for a git command. `spare\w{8}` is the temporary branch.
_REQUEST_COMMANDS = (
    rb"built-in: git (branch|status|symbolic-ref|name-rev|worktree|fetch|pull)\b"
    rb"|--abbrev-ref|--symbolic-full-name|--git-common-dir|--decorate|%[dD]\b|@\{|\bspare\w{8}\b"
)


class SpareWorktree:
    def __init__(self, root: str, git_dir: str) -> None:
        self._root = root
        self._admin_dir = f"{git_dir}/worktrees/{os.path.basename(root)}"
        self._directory = get_spare_directory(git_dir, root)
        self._aside_path = f"{root}.spare"
        self._git = Git(root, NO_HOOKS, GIT_DIR=self._admin_dir, GIT_WORK_TREE=root)
        self.trace_path = f"{self._directory}/trace"

    def read_record(self, name: str) -> str | None:
        content = read_file(f"{self._directory}/{name}")
        return None if content is None else os.fsdecode(content)

    def write_record(self, name: str, text: str = "") -> None:
        os.makedirs(self._directory, 0o700, exist_ok=True)
        with open(f"{self._directory}/{name}", "wb") as file:
            file.write(os.fsencode(text))

    def needs_request(self, script: str, project: str) -> bool:
        """Whether `script`, or a file that it may run, names the branch or the user's checkout."""
        if any(text in script for text in (*_REQUEST_VARIABLES, project)):
            return True
        patterns = (f"-e{name}" for name in _REQUEST_VARIABLES)
        return self._git.try_run("grep", "-qIF", *patterns, "--", ":!corral.toml", ":!*.md")[0] != 1

    def seal_files(self, branch: str) -> int:
        """Record the state, and detach HEAD from the temporary `branch`. Return the size."""
        commit = self.read_record("commit") or ""
        has_head_moved = self._git.run_text("rev-parse", "HEAD", "--abbrev-ref", "HEAD") != (
            f"{commit}\n{branch}"
        )
        self._git.run("update-ref", "--no-deref", "HEAD", "HEAD")
        self._git.run("update-ref", "-d", f"refs/heads/{branch}")
        tracked_paths = self._git.run_records("ls-files", "-z")
        changed_paths = self._git.run_records("diff", "-z", "--name-only", commit, "--")
        original_paths = {*tracked_paths, ".git"}.difference(changed_paths)
        new_paths = [path for path in _list_paths(self._root) if path not in original_paths]
        trace = read_file(self.trace_path) or b""
        if not (
            has_head_moved
            or re.search(_REQUEST_COMMANDS, trace)
            or any(_mentions_text(self._root, path, branch) for path in new_paths)
        ):
            self.write_record("portable")
        if self._git.is_resettable() and not any(path.endswith("/.git") for path in new_paths):
            self.write_record("resettable")
        stamps = os.fsencode("\0".join(stamp for _, stamp in _list_stamps(self._root)))
        filesystem.write_atomically(Path(self._directory, "stamps"), stamps)
        # git reads each file that was written in the same second as the index, at every command.
        time.sleep(1.01 - time.time() % 1)
        self._git.try_run("update-index", "-q", "--refresh")
        self.write_record("seal", "\0".join(self._describe_state()))
        return filesystem.measure_size(Path(self._root))

    def is_intact(self, checkout_digest: str, commit: str) -> bool:
        """Whether it is as it was sealed, with each file as a checkout of `commit` writes it."""
        seal, old_commit = self.read_record("seal"), self.read_record("commit") or ""
        with contextlib.suppress(JobError):
            return (
                self.read_record("checkout") == checkout_digest
                and seal == "\0".join(self._describe_state())
                and not self._has_changes(old_commit, commit, [":(glob)**/.gitattributes"])
            )
        return False

    def has_inputs(self, inputs_digest: str, commit: str, settings: WorktreeSettings) -> bool:
        """Whether `setup` has run recently, with what it would get now."""
        old_commit = self.read_record("commit") or ""
        if self.read_record("inputs") != inputs_digest:
            return False
        if not 0 <= time.time() - os.stat(f"{self._directory}/inputs").st_mtime < MAX_SETUP_AGE_S:
            return False
        if old_commit == commit:
            return True
        pathspecs = [f":(glob){path}" for path in (*settings.setup_inputs, *settings.copy)]
        return (
            bool(settings.setup_inputs)
            and not self._has_changes(old_commit, commit, [*pathspecs, ".gitmodules"])
            and not self._git.try_run("read-tree", "-n", "-mu", old_commit, commit)[0]
            and not self._has_submodule_changes(old_commit, commit)
        )

    def attach_branch(self, git: Git, branch: str, commit: str) -> str:
        """Keep the results of `setup`, and give HEAD a new reflog. Return the earlier commit."""
        old_commit = self.read_record("commit") or ""
        os.unlink(f"{self._directory}/seal")
        if old_commit != commit:
            git.run("read-tree", "-mu", "--no-recurse-submodules", old_commit, commit)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._admin_dir}/logs/HEAD")
        self.write_record("HEAD", f"{'0' * len(commit)}\n")  # as in `git worktree add`
        os.rename(f"{self._directory}/HEAD", f"{self._admin_dir}/HEAD")
        git.run("symbolic-ref", "HEAD", f"refs/heads/{branch}")
        git.run("reset", "--soft", "--quiet")
        # Atomically, because a rollback recovers nothing from a spare that has no `stamps`.
        os.rename(self._directory, claimed_directory := f"{self._directory}.claimed")
        for name in os.listdir(claimed_directory):
            os.unlink(f"{claimed_directory}/{name}")
        os.rmdir(claimed_directory)
        return old_commit

    @contextlib.contextmanager
    def keep_tracked_files(self) -> Iterator[None]:
        """Let the block run `git worktree add --no-checkout`, and keep only files and index."""
        os.unlink(f"{self._directory}/seal")
        if self.read_record("inputs") is not None:
            self._git.run("clean", "-ffdxq")
        os.rename(self._root, self._aside_path)
        scratch = filesystem.get_scratch_path(Path(self._admin_dir))
        os.rename(self._admin_dir, scratch)
        yield
        os.rename(f"{self._root}/.git", f"{self._aside_path}/.git")
        os.rename(self._aside_path, self._root)
        for path in (scratch / "index", *scratch.glob("sharedindex.*")):
            path.rename(f"{self._admin_dir}/{path.name}")
        filesystem.delete_path(scratch)

    def delete_files(self, archives: str) -> None:
        """Do nothing unless it is a spare. Recover the files that were written after the seal."""
        filesystem.delete_path(Path(self._aside_path))
        if not os.path.isdir(self._directory):
            return
        if self.has_edited_files():
            self.recover_files(archives)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._directory}/seal")
        filesystem.delete_path(Path(self._root))
        filesystem.delete_admin_dir(Path(self._admin_dir))

    def recover_files(self, archives: str) -> None:
        """Move the directory to `archives`, and delete the files that are as they were sealed."""
        recovered = f"{archives}/{os.path.basename(self._aside_path)}{RECOVERED_SUFFIX}"
        os.rename(self._root, recovered)
        write_note(f"Files in a spare worktree may have been edited. They are in {recovered}.")
        if sealed_stamps := self._read_stamps():
            paths = {path for path, stamp in _list_stamps(recovered) if stamp in sealed_stamps}
            filesystem.delete_matching_files(Path(recovered), paths.__contains__)

    def has_edited_files(self) -> bool:
        """Whether any file, ignored or not, was written after the seal. It scans all of them."""
        sealed_stamps = self._read_stamps()
        return bool(sealed_stamps) and any(
            stamp not in sealed_stamps and "/__pycache__/" not in f"/{path}"
            for path, stamp in _list_stamps(self._root)
        )

    def _read_stamps(self) -> set[str]:
        text = self.read_record("stamps")
        return set() if text is None else set(text.split("\0"))

    def _describe_state(self) -> Iterator[str]:
        """Yield HEAD, and each changed or untracked file. An ignored directory is one entry."""
        yield os.fsdecode(read_file(f"{self._admin_dir}/HEAD") or b"")
        options = ("--porcelain", "-z", "--no-renames", "--ignored=matching", "-uall")
        for entry in self._git.run_records("status", *options, "--ignore-submodules=none"):
            stamp = get_file_stamp(f"{self._root}/{entry[3:]}", follow_symlinks=False)
            yield f"{entry} {stamp}" if stamp else f"missing {entry}"

    def _has_submodule_changes(self, old_commit: str, commit: str) -> bool:
        lines = self._git.run_text("diff-tree", "-r", old_commit, commit).splitlines()
        return any(SUBMODULE_MODE in line[:14] for line in lines)  # `:OLD_MODE NEW_MODE`

    def _has_changes(self, old_commit: str, commit: str, pathspecs: list[str]) -> bool:
        arguments = ("diff-tree", "-r", "--quiet", old_commit, commit, "--", *pathspecs)
        return old_commit != commit and self._git.try_run(*arguments)[0] != 0


def seal_spare(request: SealSpare) -> None:
    size = SpareWorktree(request.root, request.git_dir).seal_files(request.branch)
    write_result(SealResult(size=size))


def read_file(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None


def _list_paths(root: str) -> Iterator[str]:
    for directory, directory_names, file_names in os.walk(root):
        for name in (*directory_names, *file_names):
            yield f"{directory}/{name}"[len(root) + 1 :]


def _list_stamps(root: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the stamp of each file. A package store's hard links change the ctime."""
    for path in _list_paths(root):
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(f"{root}/{path}")
            if stat.S_ISREG(mode := status.st_mode) or stat.S_ISLNK(mode):
                yield path, f"{mode}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{path}"


def _mentions_text(root: str, relative_path: str, text: str) -> bool:
    """Whether `text` is in the name, the link's target or the contents. If unreadable, it may."""
    path = f"{root}/{relative_path}"
    try:
        if text in relative_path or os.path.islink(path):
            return text in relative_path or text in os.readlink(path)
        if not (os.path.isfile(path) and os.path.getsize(path)):
            return False
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.find(text.encode()) >= 0
    except OSError:
        return True
