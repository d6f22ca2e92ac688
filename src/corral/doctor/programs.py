"""Checks that the agents and git are installed."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from corral.doctor.findings import Finding
from corral.protocol.config.file import BUILT_IN_PROVIDERS, EXEC, Config

VERSION_TIMEOUT_S = 15
MIN_GIT_VERSION = [2, 36]
_VERSION = re.compile(r"\d+(\.\d+)+\S*")
# Another program might treat `--version` as a prompt, or ignore it and start working.
_PROGRAMS_WITH_VERSION_FLAG = {"claude", "codex", "gemini", "opencode", "copilot"}


class _VersionError(Exception):
    pass


def check_programs(config: Config, is_config_valid: bool = True) -> list[Finding]:
    """An invalid configuration file may define more agents than `config` has."""
    names = sorted(config.providers.keys() - {EXEC, "demo"})
    with ThreadPoolExecutor() as pool:
        git = pool.submit(check_git)
        agents = list(pool.map(partial(check_agent, config), names))
    if is_config_valid and all(agent.status == "absent" for agent in agents):
        message = "No agent is installed but `demo`. Install one, or add it to config.toml."
        agents.append(Finding("agent", "warning", message))
    return [*agents, git.result()]


def check_agent(config: Config, name: str, search_path: str | None = None) -> Finding:
    """`search_path` replaces the PATH of this process."""
    provider = config.providers[name]
    program, environ = provider.command[0], os.environ | provider.env
    if search_path is not None:
        environ["PATH"] = search_path
    if "/" in program and not os.path.isabs(program):
        return Finding("agent", "ok", f"{name}: {program}, in each agent's directory", name)
    path = shutil.which(program, path=environ.get("PATH"))
    if path is None:
        message = f"{name}: {program} is not {'executable' if '/' in program else 'on PATH'}"
        if config.login_shell and "/" not in program:
            return Finding("agent", "absent", f"{message}, but a login shell may find it", name)
        if provider == BUILT_IN_PROVIDERS.get(name):
            return Finding("agent", "absent", message, name)
        return Finding(
            "agent", "warning", f"{message}. Install it, or correct {config.path}.", name
        )
    if os.path.basename(program) not in _PROGRAMS_WITH_VERSION_FLAG:
        return Finding("agent", "ok", f"{name}: {path}", name)
    try:
        return Finding("agent", "ok", f"{name} {_query_version(path, environ)}: {path}", name)
    except _VersionError as error:
        return Finding("agent", "warning", f"{name}: {error} Reinstall it.", name)


def check_git() -> Finding:
    requirement = f"Worktrees need git {'.'.join(map(str, MIN_GIT_VERSION))} or later."
    path = shutil.which("git")
    if path is None:
        return Finding("git", "warning", f"git is not on PATH. {requirement}")
    try:
        version = _query_version(path, dict(os.environ))
    except _VersionError as error:
        return Finding("git", "warning", f"{error} {requirement}")
    if list(map(int, re.findall(r"\d+", version))) < MIN_GIT_VERSION:
        return Finding("git", "warning", f"{path} is git {version}. {requirement}")
    return Finding("git", "ok", f"git {version}: {path}")


def _query_version(path: str, environ: dict[str, str]) -> str:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            exit_code = _run_with_timeout(
                [path, "--version"], environ, output.fileno(), errors.fileno()
            )
        except OSError as error:
            raise _VersionError(f"{path} cannot be run: {error.strerror}.") from None
        except subprocess.TimeoutExpired:
            raise _VersionError(
                f"`{path} --version` takes more than {VERSION_TIMEOUT_S} s."
            ) from None
        stdout_text, stderr_text = (
            os.pread(file.fileno(), 300, 0).decode(errors="replace") for file in (output, errors)
        )
    version_match = _VERSION.search(stdout_text)
    if exit_code or not version_match:
        detail = " ".join((stderr_text or stdout_text).split())
        raise _VersionError(f"`{path} --version` exits with {exit_code} and prints {detail!r}.")
    return version_match[0]


def _run_with_timeout(argv: list[str], environ: dict[str, str], stdout: int, stderr: int) -> int:
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=environ, process_group=0
    ) as process:
        try:
            return process.wait(VERSION_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
