"""Spawns the command as a shell would, or raises LaunchError."""

import errno
import os
import signal
from functools import partial

from corral.actors.keeper.records import LaunchSpec
from corral.actors.keeper.resources import ResourceSettings
from corral.protocol.api.os_errors import get_advice

# Values of ErrorCode, whose module a keeper cannot import.
COMMAND_NOT_FOUND = "command_not_found"
DIRECTORY_MISSING = "workspace_directory_missing"
START_FAILED = "agent_start_failed"

KEEPER_VARIABLE = b"CORRAL_KEEPER"

_CATCHABLE_SIGNALS = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))
_ADVICE = {
    errno.ENOENT: "The interpreter that it names is missing. Install that interpreter.",
    errno.EACCES: "Make it executable, or name another command.",
    errno.ENOEXEC: "Give a script a #! line, or install a build for this machine.",
    errno.E2BIG: "Shorten its arguments or the environment.",
}


class LaunchError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.failure = (code, message)


def spawn(launch: LaunchSpec, stdio: tuple[int, int, int]) -> int:
    """Start the command outside the keeper's process group, and return its pid."""
    # posix_spawn copies no page table, but cannot set cwd or umask, so the child inherits them.
    change_directory(launch.cwd)
    own_umask = os.umask(launch.umask)
    name = os.fsdecode(launch.argv[0])
    try:
        path = locate_program(launch.argv[0], launch.cwd, launch.environ)
        settings = ResourceSettings(launch)
        if not settings.is_reversible:
            return _fork_and_exec(path, launch, stdio, settings)
        with settings.apply_temporarily():
            return _spawn_in_new_session(path, launch, stdio)
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0) or get_advice(error)
        message = f"Cannot run {name!r}: {error.strerror}. {advice}"
        raise LaunchError(START_FAILED, message) from None
    except ValueError:
        advice = "Remove any NUL character from its arguments and its environment."
        raise LaunchError(START_FAILED, f"Cannot run {name!r}. {advice}") from None
    finally:
        os.umask(own_umask)
        os.chdir("/")


def _spawn_in_new_session(path: bytes, launch: LaunchSpec, stdio: tuple[int, int, int]) -> int:
    start = partial(
        os.posix_spawn,
        path,
        launch.argv,
        launch.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(stdio)],
        setsigmask=(),
        setsigdef=_CATCHABLE_SIGNALS,
    )
    try:
        return start(setsid=True)
    except NotImplementedError:
        # Python builds for old systems (conda's) lack setsid. The keeper's session has no terminal.
        return start(setpgroup=0)


def _fork_and_exec(
    path: bytes, launch: LaunchSpec, stdio: tuple[int, int, int], settings: ResourceSettings
) -> int:
    """Slower than posix_spawn. Used for `settings` that the keeper could not revert in itself."""
    reader, writer = os.pipe()  # a successful exec closes it
    with open(reader, "rb") as error_pipe:
        with open(writer, "wb"):
            if (pid := os.fork()) == 0:
                try:
                    os.setsid()
                    for target, fd in enumerate(stdio):
                        os.dup2(fd, target)
                    for signal_number in _CATCHABLE_SIGNALS:
                        signal.signal(signal_number, signal.SIG_DFL)
                    settings.apply()
                    os.execve(path, launch.argv, launch.environ)
                except Exception as error:  # noqa: BLE001 - the parent raises it
                    os.write(writer, b"%d" % getattr(error, "errno", errno.EINVAL))
                finally:
                    os._exit(127)
        if errno_text := error_pipe.read():
            os.waitpid(pid, 0)
            raise OSError(int(errno_text), os.strerror(int(errno_text)))
    return pid


def change_directory(cwd: bytes) -> None:
    name = os.fsdecode(cwd)
    try:
        os.chdir(cwd)
    except FileNotFoundError, NotADirectoryError, ValueError:
        message = f"There is no directory {name!r}. Create it, or choose another."
        raise LaunchError(DIRECTORY_MISSING, message) from None
    except OSError as error:
        message = f"Cannot enter {name!r}: {error.strerror}. Check it, or choose another directory."
        raise LaunchError(START_FAILED, message) from None


def locate_program(program: bytes, cwd: bytes, environ: dict[bytes, bytes]) -> bytes:
    """Search the PATH in `environ`. posix_spawnp would search the keeper's own."""
    if b"/" in program:
        existing_paths = [program] if os.path.exists(os.path.join(cwd, program)) else []
        error_message = "does not exist. Correct the path"
    else:
        directories = environ.get(b"PATH", os.fsencode(os.defpath)).split(b":")
        existing_paths = []
        paths = (os.path.join(cwd, directory, program) for directory in directories)
        for path in filter(os.path.isfile, paths):
            if os.access(path, os.X_OK):
                return path
            existing_paths.append(path)
        error_message = "is not on PATH. Add its directory to PATH"
    if not existing_paths:
        message = f"The command {os.fsdecode(program)!r} {error_message}, or install it."
        raise LaunchError(COMMAND_NOT_FOUND, message)
    return existing_paths[0]
