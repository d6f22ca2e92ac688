"""Starts bubblewrap with a placeholder, which keeps the sandbox's namespaces alive."""

import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress

from corral.actors.keeper import process_tree
from corral.actors.keeper.command import LaunchError

SANDBOX_UNAVAILABLE = "sandbox_unavailable"  # a value of ErrorCode
# PATH is not searched: it may name a directory that sandboxed work can write, such as .venv/bin.
PROGRAM_PATHS = ("/usr/bin/bwrap", "/usr/local/bin/bwrap", "/run/current-system/sw/bin/bwrap")
SETUP_TIMEOUT_S = 30

_ISOLATION_ARGUMENTS = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
    *("--die-with-parent", "--new-session", "--cap-drop", "ALL"),
    # The init process has no seccomp filter. A command cannot trace it if it has a capability that
    # the command lacks, which bubblewrap's own init would drop. This one permits nothing here.
    *("--as-pid-1", "--cap-add", "CAP_WAKE_ALARM"),
)
# The shell reaps orphans while it waits for its subshell, the placeholder. That prints a newline,
# and exits when the keeper has closed its stdin.
_INIT_ARGV = ("/bin/sh", "-c", "trap '' HUP INT QUIT TERM; (echo; read _); exit")
# For each setting in /proc/sys and its value that forbids user namespaces, the remedy.
_REMEDIES = {
    ("kernel/apparmor_restrict_unprivileged_userns", "1"): (
        "AppArmor restricts user namespaces. As root, write `abi <abi/4.0>, profile bwrap "
        "{program} flags=(unconfined) {{ userns, }}` to /etc/apparmor.d/bwrap, and run "
        "`apparmor_parser -r /etc/apparmor.d/bwrap`."
    ),
    ("kernel/unprivileged_userns_clone", "0"): (
        "Enable user namespaces with `sudo sysctl kernel.unprivileged_userns_clone=1`."
    ),
    ("user/max_user_namespaces", "0"): (
        "Enable user namespaces with `sudo sysctl user.max_user_namespaces=15000`."
    ),
}
_DEFAULT_REMEDY = (
    "Check any path that it names. In a container, allow user namespaces and mounting /proc."
)


def locate_program() -> str:
    for path in PROGRAM_PATHS:
        if os.access(path, os.X_OK):
            return path
    message = (
        f"The sandbox needs bubblewrap, and there is no {PROGRAM_PATHS[0]}. "
        "Install your distribution's package, as with `sudo apt install bubblewrap`."
    )
    raise LaunchError(SANDBOX_UNAVAILABLE, message)


def build_argv(mount_arguments: list[str], joins_network: bool = False) -> list[str]:
    return [
        process_tree.SANDBOX_TITLE,
        *_ISOLATION_ARGUMENTS,
        # In the user namespace of a joined network, bubblewrap's own ids are 0.
        *("--uid", str(os.getuid()), "--gid", str(os.getgid())),
        *([] if joins_network else ["--unshare-net"]),
        *mount_arguments,
        *("--proc", "/proc", "--dev", "/dev"),  # last, so that no mount exposes the host's
        *("--", *_INIT_ARGV),
    ]


def spawn(argv: list[str], prepare: Callable[[], None]) -> int:
    """Run bubblewrap in a fork, after `prepare`. Return its pid when the sandbox is ready."""
    program = locate_program()
    stdin_fd, _ = os.pipe()  # the writer stays open until the keeper exits
    from_output_fd, output_fd = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            for target_fd, fd in enumerate((stdin_fd, output_fd, output_fd)):
                os.dup2(fd, target_fd)
            # If a stop's SIGTERM ended bubblewrap, the command would have no grace period.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            prepare()
            os.execve(program, argv, {})  # it is unconfined, so LD_PRELOAD must not reach it
        except OSError as error:
            os.write(output_fd, f"{program}: {error.strerror}".encode())
        finally:
            os._exit(1)
    os.close(stdin_fd)
    os.close(output_fd)
    _wait_until_ready(from_output_fd)
    os.close(from_output_fd)
    return pid


def make_setup_error(cause: str) -> LaunchError:
    message = f"Cannot create the sandbox: {cause.rstrip('.')}. {_find_remedy(cause)}"
    return LaunchError(SANDBOX_UNAVAILABLE, message)


def _wait_until_ready(output_fd: int) -> None:
    """Wait for the placeholder's newline, or raise LaunchError with bubblewrap's message."""
    poller = select.poll()
    poller.register(output_fd, select.POLLIN)
    output = b""
    while not (output == b"\n" or output.endswith(b"\n\n")):  # a warning may precede it
        if not poller.poll(1000 * SETUP_TIMEOUT_S):
            message = f"bubblewrap was not ready after {SETUP_TIMEOUT_S} s."
            raise LaunchError(SANDBOX_UNAVAILABLE, f"{message} Check for a hung file system.")
        if not (data := os.read(output_fd, 4096)):
            raise make_setup_error(output.decode(errors="replace").strip() or "bubblewrap exited")
        output += data


def _find_remedy(cause: str) -> str:
    if "bwrap: Can't " not in cause:  # these words begin the error of a mount
        for (setting, restrictive_value), remedy in _REMEDIES.items():
            with suppress(OSError), open(f"/proc/sys/{setting}") as file:
                if file.read().strip() == restrictive_value:
                    return remedy.format(program=locate_program())
    return _DEFAULT_REMEDY
