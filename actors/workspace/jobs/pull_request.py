"""Opening a pull request through `gh`. It looks for one first, so a repeat opens no second."""

import json
import os
import re
import shutil
import subprocess
from typing import Any

from corral.actors.workspace.jobs.interface import (
    COMMAND_NOT_FOUND,
    FAILED,
    JobError,
    PushCommit,
    PushResult,
    write_note,
    write_result,
)

# The first two would color the JSON.
_UNSET_VARIABLES = ("CLICOLOR_FORCE", "GH_FORCE_TTY", "GH_DEBUG")
_VARIABLES = {"GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1"}
_FIELDS = "url,state,headRefOid,isCrossRepository,headRepositoryOwner"
_URL_OWNER = re.compile(r"(?![./]|file:).*[/:]([^/:]+)/[^/]+/?")  # a local path has none


def require_gh() -> None:
    if not shutil.which("gh"):
        message = "--open-pr needs gh, which is not on PATH. Install the GitHub CLI, and log in."
        raise JobError(COMMAND_NOT_FOUND, message)


def open_pull_request(request: PushCommit, branch: str, push_url: str | None) -> None:
    """`push_url` is None if the repository knows only one URL, which is then no fork of another."""
    fork_owner = _find_fork_owner(request, push_url) if push_url else None
    url = _find_pull_request(request, branch, fork_owner)
    if url is None:
        options = [f"--title={request.title}", "--body-file=-"]
        options.append(f"--head={fork_owner}:{branch}" if fork_owner else f"--head={branch}")
        if request.target:
            options.append(f"--base={request.target}")
        try:
            url = _run_gh(request, "pr", "create", *options, stdin=request.body).strip()
        except JobError:  # GitHub may have created it, and the response been lost
            if not (url := _find_pull_request(request, branch, fork_owner)):
                raise
    write_result(PushResult(url=url))


def _find_fork_owner(request: PushCommit, push_url: str) -> str | None:
    """Return the owner of `push_url`, unless that also owns gh's default repository."""
    if not (match := _URL_OWNER.fullmatch(push_url)):
        return None
    base_owner = _query_gh(request, "repo", "view", "--json=owner")["owner"]["login"]
    return match[1] if match[1].lower() != base_owner.lower() else None


def _find_pull_request(request: PushCommit, branch: str, fork_owner: str | None) -> str | None:
    """Return the URL of the branch's open one, or else of a closed one of the same commit."""
    options = (f"--head={branch}", "--state=all", "--limit=1000", f"--json={_FIELDS}")
    pull_requests = [
        item
        for item in _query_gh(request, "pr", "list", *options)
        if _get_fork_owner(item) == (fork_owner and fork_owner.lower())
        and (item["state"] == "OPEN" or item["headRefOid"] == request.head)
    ]
    if not pull_requests:
        return None
    match = min(pull_requests, key=lambda item: item["state"] != "OPEN")
    write_note(f"The branch already has a pull request, which is {match['state'].lower()}.")
    return str(match["url"])


def _get_fork_owner(item: dict[str, Any]) -> str | None:
    owner = item["headRepositoryOwner"] or {}  # null once the fork is deleted
    return str(owner.get("login", "")).lower() if item["isCrossRepository"] else None


def _query_gh(request: PushCommit, *arguments: str) -> Any:
    output = _run_gh(request, *arguments)
    try:
        return json.loads(output)
    except ValueError:
        message = f"`gh {' '.join(arguments[:2])}` printed no JSON: {output[:200]!r}. Update gh."
        raise JobError(FAILED, message) from None


def _run_gh(request: PushCommit, *arguments: str, stdin: str = "") -> str:
    """It runs in the git directory, so its own git commands read no file of an agent's."""
    environ = {name: text for name, text in os.environ.items() if name not in _UNSET_VARIABLES}
    process = subprocess.run(
        ("gh", *arguments),
        input=stdin,
        capture_output=True,
        cwd=request.git_dir,
        env=environ | _VARIABLES | {"GIT_DIR": request.git_dir},
        errors="replace",
        check=False,
    )
    if process.returncode:
        raise JobError(
            FAILED,
            f"The branch was pushed, but `gh {' '.join(arguments[:2])}` failed: "
            f"{process.stderr[-2000:].strip()}\nCorrect that, and push again with --open-pr.",
        )
    return process.stdout
