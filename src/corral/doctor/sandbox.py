"""Checks that bubblewrap is installed and may create namespaces."""

import subprocess

from corral.actors.keeper.command import LaunchError
from corral.actors.keeper.sandbox import bubblewrap
from corral.doctor.findings import Finding


def check_sandbox(is_default: bool) -> Finding:
    """If `is_default`, all work needs a sandbox, so a problem is a failure."""
    try:
        program = bubblewrap.locate_program()
    except LaunchError as error:
        return Finding("sandbox", "failure" if is_default else "absent", error.failure[1])
    if cause := _find_setup_error(program):
        message = bubblewrap.make_setup_error(cause).failure[1]
        return Finding("sandbox", "failure" if is_default else "warning", message)
    return Finding("sandbox", "ok", f"{program} can create a sandbox")


def _find_setup_error(program: str) -> str | None:
    """Create a sandbox as a keeper does. Its placeholder exits at once, since stdin is empty."""
    try:
        process = subprocess.run(
            bubblewrap.build_argv(["--ro-bind", "/", "/"]),
            executable=program,
            env={},
            input=b"",
            capture_output=True,
            timeout=bubblewrap.SETUP_TIMEOUT_S,
            check=False,
        )
    except OSError as error:
        return f"{program}: {error.strerror}"
    except subprocess.TimeoutExpired as error:
        return f"{program} was not ready after {error.timeout} s"
    if process.stdout:
        return None
    return process.stderr.decode(errors="replace").strip() or f"{program} printed nothing"
