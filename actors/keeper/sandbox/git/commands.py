"""Running git on the real repository, or under bubblewrap on the private one.

No git outside a sandbox ever opens the private repository: only its output crosses over.
"""

import copy
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from corral.actors.keeper.sandbox.git import layout
from corral.actors.keeper.sandbox.git.layout import Repository

TIMEOUT_S = 300
# Where a sandbox sees the real objects. git-lfs looks for its own in `../lfs/objects`.
BORROWED_OBJECTS = "/run/corral-git/objects"
BORROWED_LFS_OBJECTS = "/run/corral-git/lfs/objects"
EXCLUDE_FILE = "/run/corral-git/exclude"
_SYSTEM_PATHS = ("/usr", "/bin", "/lib", "/lib32", "/lib64", "/etc", "/nix/store", "/gnu/store")
_SETTINGS = (
    *("core.hooksPath=/dev/null", "core.fsmonitor=false", "safe.directory=*"),
    *("core.filesRefLockTimeout=3000", "core.packedRefsTimeout=3000", "core.fsync=committed"),
)
_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "",  # a partial clone would fetch
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "LC_ALL": "C",
}


class GitCommand:
    """Its working tree is empty, so that no `.gitattributes` selects a filter."""

    def __init__(self, argv: list[str], environ: Mapping[str, str], name: str) -> None:
        self._argv = [*argv, *(word for setting in _SETTINGS for word in ("-c", setting))]
        self._environ = {**environ, **_VARIABLES}
        self._name = name

    def with_setting(self, setting: str) -> GitCommand:
        command = copy.copy(self)
        command._argv = [*self._argv, "-c", setting]
        return command

    def run(
        self,
        *arguments: str,
        stdin: str | IO[bytes] = "",
        stdout: IO[bytes] | None = None,
        max_exit_code: int = 0,
    ) -> str:
        try:
            process = subprocess.run(
                [*self._argv, *arguments],
                input=os.fsencode(stdin) if isinstance(stdin, str) else None,
                stdin=None if isinstance(stdin, str) else stdin,
                stdout=stdout or subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._environ,
                cwd="/",
                timeout=TIMEOUT_S,
                check=False,
                start_new_session=True,  # killed with the daemon, it would leave its lock files
            )
        except subprocess.TimeoutExpired:
            cause = f"it took more than {TIMEOUT_S} s"
        else:
            if 0 <= process.returncode <= max_exit_code:
                return os.fsdecode(process.stdout or b"").removesuffix("\n")
            cause = process.stderr[-1000:].decode(errors="replace").strip()
        raise OSError(f"`git {arguments[0]}` failed in {self._name}: {cause}")


def make_real_git(repository: Repository, environ: Mapping[str, str]) -> GitCommand:
    """Of `environ`, only what locates the user's configuration is used."""
    names = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL")
    variables = {name: environ[name] for name in names if name in environ}
    tree = str(repository.directory / "empty")
    argv = [_find_program("git"), "-C", tree, f"--git-dir={repository.own_dir}", "--work-tree=."]
    return GitCommand(argv, variables, str(repository.root))


def make_private_git(repository: Repository) -> GitCommand:
    """It sees only system files and the private repository, whatever that tells it to run."""
    program = Path(_find_program("git")).resolve()
    argv = [_find_program("bwrap"), "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    for path in map(str, (*_SYSTEM_PATHS, program, program.parent.with_name("lib"))):
        argv += ["--ro-bind-try", path, path]
    argv += ["--proc", "/proc", "--remount-ro", "/proc"]  # ld.so finds $ORIGIN there
    argv += ["--dev", "/dev", "--dir", "/run/tree", "--chdir", "/run/tree"]
    argv += [*build_repository_mounts(repository), "--remount-ro", "/", "--"]
    argv += [str(program), f"--git-dir={repository.own_dir}", "--work-tree=."]
    # git's errors name the mount point, where the user would find the real repository's files.
    name = f"the sandbox's repository, where {repository.own_dir} is {repository.private_own_dir}"
    return GitCommand(argv, {}, name)


def build_repository_mounts(repository: Repository) -> list[str]:
    """Return bubblewrap's arguments that put the private repository in the real one's place.

    Each mount point is directly below another, so no link can be put in the path to it.
    """
    own_dir, common_dir, directory = repository.own_dir, repository.common_dir, repository.directory
    objects, *alternates = layout.list_object_directories(common_dir / "objects")
    mounts = [
        ("--bind", repository.private_common_dir, common_dir),
        ("--ro-bind", directory / "config", common_dir / "config"),
        ("--ro-bind", directory / "exclude", Path(EXCLUDE_FILE)),
        ("--ro-bind", objects, Path(BORROWED_OBJECTS)),
        ("--ro-bind-try", common_dir / "lfs/objects", Path(BORROWED_LFS_OBJECTS)),
        *(("--ro-bind", path, path) for path in alternates),
    ]
    hooks = common_dir / "hooks"
    mounts.append(("--ro-bind", hooks if hooks.is_dir() else directory / "empty", hooks))
    own_names = ["modules", "git-crypt"]
    if repository.is_linked:
        mounts.append(("--bind", directory / "worktrees", common_dir / "worktrees"))
        mounts.append(("--bind", repository.private_own_dir, own_dir))
        own_names += ["commondir", "gitdir"]
    mounts += [("--ro-bind-try", own_dir / name, own_dir / name) for name in own_names]
    mount_points = [
        *(repository.private_common_dir / name for name in ("config", "hooks", "worktrees")),
        *(repository.private_own_dir / name for name in own_names),
        directory / "worktrees" / own_dir.name,
    ]
    if link := next(filter(Path.is_symlink, mount_points), None):
        raise PermissionError(f"Sandboxed work has put a symbolic link at {link}. Delete it")
    return [str(word) for mount in mounts for word in mount]


def _find_program(name: str) -> str:
    if path := shutil.which(name) or shutil.which(name, path=os.defpath):
        return path
    raise FileNotFoundError(f"A sandbox in a git repository needs `{name}` on the daemon's PATH")
