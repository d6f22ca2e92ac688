"""Resolves a Start into a LaunchSpec: the provider's command in the caller's environment."""

import os
import pwd
import re
import resource
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from corral.actors.keeper import command, process_tree
from corral.actors.keeper.client.handle import TreeHandle
from corral.actors.keeper.records import MARKED, MERGED, TAIL, LaunchSpec
from corral.actors.keeper.worktree_paths import find_worktree
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import CallerEnvironment
from corral.protocol.config.file import EXEC, ConfigFile
from corral.protocol.messages.keepers import Start
from corral.protocol.storage.home import Home
from corral.protocol.storage.paths import get_file_stamp
lazy from corral.actors.keeper.sandbox.plan import confine_launch
lazy from corral.actors.keeper.sandbox.settings_check import require_reviewed_settings

_RLIMIT_KINDS = range(16)  # Linux's RLIM_NLIMITS
_STDERR_MODES = {"tail": TAIL, "merged": MERGED, "marked": MARKED}
# Move stdin and stdout to fds 8 and 9 while the login profile runs, so that it cannot read the
# prompt or print into the answer. Then restore them and the working directory.
_ENTER_LOGIN_SCRIPT = b'exec "$@" 8<&0 9>&1 </dev/null >&2'
_LEAVE_LOGIN_SCRIPT = b'cd "$0" && exec "$@" <&8 >&9 8<&- 9>&-'
# git exports these to hooks, and they would point a command's git at the caller's repository.
# Like git when it enters a submodule, corral keeps GIT_CONFIG_PARAMETERS and GIT_CONFIG_COUNT.
REPOSITORY_VARIABLES = frozenset(
    b"GIT_" + name
    for name in (
        *(b"DIR", b"COMMON_DIR", b"WORK_TREE", b"IMPLICIT_WORK_TREE", b"INDEX_FILE", b"PREFIX"),
        *(b"OBJECT_DIRECTORY", b"ALTERNATE_OBJECT_DIRECTORIES", b"QUARANTINE_PATH", b"NAMESPACE"),
        *(b"SHALLOW_FILE", b"GRAFT_FILE", b"NO_REPLACE_OBJECTS", b"REPLACE_REF_BASE"),
        *(b"CONFIG", b"INTERNAL_SUPER_PREFIX"),
    )
)


class LaunchResolver:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._config = ConfigFile(home.config)
        self._worktrees_directory = os.path.realpath(home.worktrees)

    def resolve(
        self, start: Start, source_tree: TreeHandle | None, caller: CallerEnvironment | None = None
    ) -> LaunchSpec:
        argv, variables, uses_login_shell = start.arguments, start.variables, False
        defaults: dict[str, str] = {}
        provider = None
        if start.provider is not None:
            config = self._config.read()
            provider = config.get_provider(start.provider)
            argv = provider.command + argv
            defaults, variables = provider.default_env, {**provider.env, **variables}
            uses_login_shell = config.login_shell and start.only is None and not start.confinement
        if not argv:
            raise CorralError(
                ErrorCode.START_FAILED, "The command is empty. Name a program to run."
            )
        caller = caller or (
            _read_tree_environment(source_tree)
            if start.environment_source
            else self._read_caller(start)
        )
        environ = _parse_environ(caller.environ)
        arguments = [os.fsencode(argument) for argument in argv]
        if not start.environment_source:  # the source tree's environment is already isolated
            explicit_names = set(map(os.fsencode, (*caller.added, *variables)))
            arguments = self._isolate_from_checkout(start, arguments, environ, explicit_names)
        environ = self._apply_variables(start, caller, environ, variables)
        for name, value in defaults.items():
            if name not in variables:
                environ.setdefault(os.fsencode(name), os.fsencode(value))
        for name in start.required_variables:
            if os.fsencode(name) not in environ:
                message = (
                    f"The variable {name} of --mcp-config is not set. Export it, or use --env."
                )
                raise CorralError(ErrorCode.START_FAILED, message)
        launch = LaunchSpec(
            start.process,
            _wrap_in_login_shell(arguments, environ, start.cwd) if uses_login_shell else arguments,
            os.fsencode(start.cwd),
            environ,
            caller.umask,
            (start.grace_periods.interrupt_s, start.grace_periods.terminate_s),
            _STDERR_MODES[start.stderr],
            _normalize_rlimits(caller),
            caller.niceness and min(max(caller.niceness, -20), 19),
        )
        if start.confinement:
            confine_launch(launch, start, provider, caller, self._home)
        elif _loads_project_settings(start) and self._home.repositories.exists():
            for directory in (start.cwd, *start.add_dir):
                require_reviewed_settings(directory, self._home)
        return launch

    def _isolate_from_checkout(
        self,
        start: Start,
        arguments: list[bytes],
        environ: dict[bytes, bytes],
        explicit_names: set[bytes],
    ) -> list[bytes]:
        """Remove from `environ` what refers to the caller's checkout. Return the argv to run."""
        for name in REPOSITORY_VARIABLES.intersection(environ) - explicit_names:
            del environ[name]
        worktree = find_worktree(start.cwd, self._worktrees_directory)
        if worktree is None:
            return arguments
        is_agent = start.provider not in (None, EXEC)
        caller_environ = dict(environ)
        if is_agent and start.untrusted:
            worktree.drop_from_environment(environ, explicit_names)
        else:
            worktree.map_environment(environ, explicit_names)
        if is_agent and environ.get(b"PATH") != caller_environ.get(b"PATH"):
            return _resolve_agent(arguments, os.fsencode(start.cwd), caller_environ, environ)
        return arguments

    def _apply_variables(
        self,
        start: Start,
        caller: CallerEnvironment,
        environ: dict[bytes, bytes],
        variables: dict[str, str | None],
    ) -> dict[bytes, bytes]:
        if b"PWD" in environ:  # as a shell's cd does; some programs prefer PWD to getcwd()
            environ[b"PWD"] = os.fsencode(start.cwd)
        environ[command.KEEPER_VARIABLE] = os.fsencode(f"{self._home.keepers}/{start.process}")
        # The command must reach this daemon, even if the caller used a relative path or
        # Client(home=).
        if self._home.root and not start.environment_source and "CORRAL_HOME" not in caller.added:
            environ[b"CORRAL_HOME"] = bytes(self._home.root)
        if start.only is not None:
            environ = {name: environ[name] for name in environ if os.fsdecode(name) in start.only}
        for name, value in variables.items():
            if value is None:
                environ.pop(os.fsencode(name), None)
            else:
                environ[os.fsencode(name)] = os.fsencode(value)
        return environ

    def _read_caller(self, start: Start) -> CallerEnvironment:
        path = self._home.callers / start.caller
        try:
            return msgspec.json.decode(path.read_bytes(), type=CallerEnvironment)
        except FileNotFoundError, msgspec.DecodeError:
            raise _make_environment_lost_error() from None


def _loads_project_settings(start: Start) -> bool:
    return start.provider not in (None, EXEC) and not start.untrusted


def pin_program(launch: LaunchSpec) -> dict[str, str]:
    """Return stamps of the program and its file arguments. With none, run it by its real path."""
    try:
        program = command.locate_program(launch.argv[0], launch.cwd, launch.environ)
    except command.LaunchError as error:
        raise CorralError(*error.failure) from None
    paths = [os.path.join(launch.cwd, argument) for argument in (program, *launch.argv[1:])]
    file_paths = [os.fsdecode(path) for path in paths if os.path.isfile(path)]
    if len(file_paths) == 1:  # an interpreter needs its original path to find its libraries
        launch.argv[0] = os.path.realpath(paths[0])
    return {path: get_file_stamp(path) for path in file_paths}


def _resolve_agent(
    arguments: list[bytes],
    cwd: bytes,
    caller_environ: dict[bytes, bytes],
    environ: dict[bytes, bytes],
) -> list[bytes]:
    """Resolve the agent on the caller's PATH, even if it is installed in the checkout."""
    with suppress(command.LaunchError, PermissionError):  # the keeper reports the error
        program = command.locate_program(arguments[0], cwd, caller_environ)
        arguments = [program, *arguments[1:]]
        if not os.path.isfile(program_path := os.path.join(cwd, program)):
            return arguments
        with open(program_path, "rb") as file:
            shebang = re.fullmatch(rb"#! *\S*/env +([\w.-]+)\s*", file.readline(256))
        if shebang:
            interpreter = command.locate_program(shebang[1], cwd, caller_environ)
            if os.path.dirname(interpreter) not in environ.get(b"PATH", b"").split(b":"):
                arguments = [interpreter, *arguments]
    return arguments


def read_launch_variables(tree: TreeHandle) -> dict[str, str]:
    """Return the environment in which the tree's command was started, as valid Unicode."""
    launch = tree.launch
    environ = launch.environ if launch else _parse_environ(_read_tree_environment(tree).environ)
    return {os.fsdecode(name): value.decode(errors="replace") for name, value in environ.items()}


def _parse_environ(environ: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in environ.split(b"\0"))
    return {name: value for name, separator, value in entries if name and separator}


def _read_tree_environment(tree: TreeHandle | None) -> CallerEnvironment:
    """Read the environment of the tree's command from /proc, or else from its LaunchSpec."""
    pid = tree.command_pid if tree else None
    if pid and (environ := process_tree.read_proc(pid, "environ")):
        caller = CallerEnvironment(environ, process_tree.read_umask(pid))
        with suppress(ProcessLookupError, PermissionError):
            rlimits = tuple([(kind, *resource.prlimit(pid, kind)) for kind in _RLIMIT_KINDS])
            caller = replace(caller, rlimits=rlimits, niceness=os.getpriority(os.PRIO_PROCESS, pid))
        return caller
    if tree and (launch := tree.launch):
        environ = b"\0".join(map(b"=".join, launch.environ.items()))
        return CallerEnvironment(
            environ, launch.umask, rlimits=launch.rlimits, niceness=launch.niceness
        )
    raise _make_environment_lost_error()


def _normalize_rlimits(caller: CallerEnvironment) -> tuple[tuple[int, int, int], ...]:
    """Convert a limit of -1 to RLIM_INFINITY, and drop resources that Linux does not have."""

    def normalize(limit: int) -> int:
        return limit if 0 <= limit < 1 << 63 else resource.RLIM_INFINITY

    known_rlimits = (rlimit for rlimit in caller.rlimits if rlimit[0] in _RLIMIT_KINDS)
    return tuple([(kind, normalize(soft), normalize(hard)) for kind, soft, hard in known_rlimits])


def _wrap_in_login_shell(
    arguments: list[bytes], environ: dict[bytes, bytes], cwd: str
) -> list[bytes]:
    shell = environ.get(b"SHELL") or os.fsencode(pwd.getpwuid(os.getuid()).pw_shell)
    exec_arguments = [b"exec $argv"] if shell.endswith(b"/fish") else [b'exec "$@"', shell]
    enter_argv = [b"/bin/sh", b"-c", _ENTER_LOGIN_SCRIPT, b"sh"]
    leave_argv = [b"/bin/sh", b"-c", _LEAVE_LOGIN_SCRIPT, os.fsencode(cwd)]
    return [*enter_argv, shell, b"-l", b"-c", *exec_arguments, *leave_argv, *arguments]


def _make_environment_lost_error() -> CorralError:
    message = "The caller's environment was lost before the command could start."
    return CorralError(ErrorCode.START_FAILED, f"{message} Repeat the request.")
