"""Determines whether a Codex request leaves the sandbox, which the request does not report."""

import posixpath
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct

from corral.actors.providers.json_values import get_field, get_list, get_name, get_string

# Only a PermissionRequest hook receives a command's escalation flag. This one exits with 0 if it is
# unset. Status 1 decides nothing, so the request follows `hook/completed` in both cases.
HOOK_COMMAND = "sh -c 'grep -q sandbox_permissions.:; test $? = 1'"
_READ_ONLY_DIRECTORIES = (".git", ".codex", ".agents")  # at the top of each writable root


class Sandbox(Struct, frozen=True):
    writable_roots: tuple[str, ...]

    def can_write(self, path: str) -> bool:
        """Codex retries an approved patch without its sandbox, and does not ask again."""
        target = PurePosixPath(posixpath.normpath(path))
        roots = [root for root in self.writable_roots if target.is_relative_to(root)]
        return bool(roots) and not any(
            target.is_relative_to(posixpath.join(root, name))
            for root in roots
            for name in _READ_ONLY_DIRECTORIES
        )


def parse_sandbox(thread_response: Any) -> Sandbox | None:
    """Return None if Codex does not confine the thread."""
    policy = get_field(thread_response, "sandbox")
    if get_field(policy, "type") in ("dangerFullAccess", "externalSandbox"):
        return None
    if get_field(policy, "type") != "workspaceWrite":
        return Sandbox(())
    roots = (
        get_field(thread_response, "cwd"),
        *get_list(policy, "writableRoots"),
        None if get_field(policy, "excludeSlashTmp") else "/tmp",
    )
    return Sandbox(tuple(filter(None, map(get_string, roots))))


def parse_hook_run(run: Any) -> tuple[str, bool] | None:
    """For a run of HOOK_COMMAND, return the call's id and whether it stays in the sandbox."""
    source, event = get_field(run, "source"), get_field(run, "eventName")
    if (source, event) != ("sessionFlags", "permissionRequest"):
        return None
    call_id = (get_string(run, "id") or "").partition(f"{get_string(run, 'sourcePath')}:")[2]
    return get_name(call_id), run.get("status") == "completed"
