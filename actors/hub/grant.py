"""Applies a host owner's Grant to each request from the hub, by the Policy of each field."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, assert_never

from msgspec.structs import replace

from corral.actors.hub.authorization import make_forbidden_error
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError
from corral.protocol.api.fields import DeclaredField, get_declared_fields, walk_fields
from corral.protocol.api.merge_options import find_merge_option
from corral.protocol.api.requests import (
    PERMISSION_ORDER,
    Create,
    CreateWorkspace,
    Directory,
    Grant,
    Merge,
    Permissions,
    Permit,
    PushWorkspace,
    Request,
    Run,
)
from corral.protocol.config.settings_paths import is_read_only_in_sandbox
from corral.protocol.storage.home import Home

_directory_decoder = codec.Decoder(Directory)


def apply_grant(grant: Grant, request: Request) -> Request:
    """Resolve directories from `grant.root`, and limit a Permit to `grant.max_permissions`."""
    changes: dict[str, Any] = {}
    for field in get_declared_fields(type(request)):
        if field.policy and field.policy.grant == "directory" and _is_used(request, field):
            value = getattr(request, field.name)
            paths = tuple(_resolve_directory(grant, path) for path in _list_items(value))
            changes[field.name] = paths if isinstance(value, tuple) else paths[0]
    if isinstance(request, Permit) and grant.max_permissions == "edits":
        changes["edits_only"] = True
    return replace(request, **changes)


def get_permission_ceiling(
    grant: Grant, request: Request, hub_ceiling: Permissions | None
) -> Permissions:
    host_ceiling = "allow" if _is_exec(request) else grant.max_permissions
    return min(host_ceiling, hub_ceiling or host_ceiling, key=PERMISSION_ORDER.index)


def check_request(grant: Grant, home: Home, request: Request, adds_env: bool) -> None:
    """Raise `forbidden` unless `grant` allows every field of `request`."""
    if _is_exec(request) and not grant.allow_exec:
        raise _make_grant_error("`exec`", "--allow-exec")
    if adds_env and not grant.allow_exec:  # PATH or LD_PRELOAD can run any command
        raise _make_grant_error("--env", "--allow-exec")
    if isinstance(request, Merge | PushWorkspace) or getattr(request, "merge_into", None):
        _check_publication(grant, str(find_merge_option(request)))
    for field, value in walk_fields(request):
        _check_field(grant, home, request, field, value)
    if getattr(request, "inherits_cwd", False) and _creates_worktree(request):
        # The source's directory is not known here. Its repository may contain the root.
        root = Path(grant.root)
        if _has_repository(root.parents) and not _has_repository([root]):
            raise _make_repository_error(grant)


def _check_publication(grant: Grant, subject: str) -> None:
    """A merge or a push runs hooks and checks on the hub's code, with the owner's credentials."""
    if grant.sandbox:  # a merged corral.toml or hook would later run outside the sandbox
        raise make_forbidden_error(
            f"The host requires its sandbox, and {subject} would take the hub's work out of it. "
            "Use --commit, and let the host's owner merge or push the branch."
        )
    if not grant.allow_exec:
        raise _make_grant_error(subject, "--allow-exec")


def _check_field(
    grant: Grant, home: Home, request: Request, field: DeclaredField, value: Any
) -> None:
    if field.policy is None:
        raise make_forbidden_error(
            f"The field `{field.encoded_name}` has no Policy, so no host allows it."
        )
    option = "--" + field.encoded_name.replace("_", "-")
    is_set = value != field.default
    is_agent = not _is_exec(request)  # `allow_exec` alone decides about a plain command
    max_rank = PERMISSION_ORDER.index(grant.max_permissions)
    match field.policy.grant:
        case "none":
            pass
        case "exec":
            if is_set and not grant.allow_exec:
                raise _make_grant_error(option, "--allow-exec")
        case "provider":
            names = (
                [item.partition(":")[0] for item in value] if field.name == "fallback" else [value]
            )
            for name in names:
                if is_agent and grant.providers and name not in grant.providers:
                    subject = f"the provider {name!r}, only {', '.join(grant.providers)}"
                    raise _make_grant_error(subject, "other --providers")
        case "all_providers":
            if is_agent and is_set and grant.providers:
                subject = f"{option}, whose children may use any provider"
                raise _make_grant_error(subject, "no --providers")
        case "permissions":
            if is_agent and value and PERMISSION_ORDER.index(value) > max_rank:
                subject = f"permissions above {grant.max_permissions!r}"
                raise _make_grant_error(subject, f"--max-permissions {value}")
        case "approval":
            if value and max_rank < PERMISSION_ORDER.index("edits"):
                subject = "granting an agent's requests"
                raise _make_grant_error(subject, "a higher --max-permissions")
        case "directory":
            is_repository = field.name == "cwd" and _creates_worktree(request)
            for path in _list_items(value) if _is_used(request, field) else ():
                _check_directory(grant, home, Path(path), is_repository)
                if grant.sandbox:
                    _check_sandboxed_directory(grant, Path(path))
        case unknown_grant:
            assert_never(unknown_grant)


def _check_directory(grant: Grant, home: Home, cwd: Path, creates_worktree: bool) -> None:
    if not cwd.is_relative_to(grant.root):
        raise _make_grant_error(f"work outside {grant.root}", "another --root")
    internal_directories = (home.state, home.worktrees, home.archives)
    if any(cwd.is_relative_to(directory.resolve()) for directory in internal_directories):
        raise make_forbidden_error(
            f"The directory {cwd} is corral's own. Name a worktree with --workspace."
        )
    ancestors = (path for path in (cwd, *cwd.parents) if path.is_relative_to(grant.root))
    if creates_worktree and not _has_repository(ancestors):
        raise _make_repository_error(grant)


def _check_sandboxed_directory(grant: Grant, directory: Path) -> None:
    """The sandbox can write `directory`, and the whole checkout that holds it."""
    if is_read_only_in_sandbox(str(directory.relative_to(grant.root))):
        raise make_forbidden_error(
            f"The host's sandbox keeps {directory} read-only. Name the project's directory."
        )
    # As for the sandbox, a repository of dotfiles is no checkout.
    ancestors = (
        path for path in (directory, *directory.parents) if not Path.home().is_relative_to(path)
    )
    checkout = next((path for path in ancestors if _has_repository([path])), directory)
    if not checkout.is_relative_to(grant.root):
        raise _make_grant_error(f"a sandbox that writes {checkout}", "that --root")


def _has_repository(directories: Iterable[Path]) -> bool:
    return any(os.path.lexists(directory / ".git") for directory in directories)


def _make_repository_error(grant: Grant) -> CorralError:
    subject = f"a worktree of a repository that is not in {grant.root}"
    return _make_grant_error(subject, "another --root")


def _resolve_directory(grant: Grant, directory: str) -> str:
    """Validate the result too: symbolic links can make it too long, or not UTF-8."""
    real_path = os.path.realpath(os.path.join(grant.root, directory))
    return _directory_decoder.decode(codec.encode(real_path))


def _is_exec(request: Request) -> bool:
    return isinstance(request, Run) and request.provider == "exec"


def _is_used(request: Request, field: DeclaredField) -> bool:
    """`workspace` and `inherits_cwd` override `cwd`. The journal looks them up within the scope."""
    if field.name == "cwd" and isinstance(request, Run | Create):
        return request.workspace is None and not request.inherits_cwd
    return True


def _list_items(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return value if isinstance(value, tuple) else (value,)


def _creates_worktree(request: Request) -> bool:
    return isinstance(request, Run | Create | CreateWorkspace) and request.worktree is not None


def _make_grant_error(subject: str, option: str) -> CorralError:
    return make_forbidden_error(
        f"The host does not allow {subject}. Its owner can join again with {option}."
    )
