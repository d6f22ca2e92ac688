"""Digests, and the fingerprints of requests. They are stored, so their values must never change."""

import hashlib

import msgspec

from corral.protocol.api.fields import Identity, get_identity_fields
from corral.protocol.api.requests import (
    Control,
    ControlWorkspace,
    Create,
    Run,
    SendPrompt,
    Work,
    WorkspaceRequest,
)
lazy from corral.protocol.storage.records import AgentRecord, Changeset, Location

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def compute_digest(value: object) -> str:
    return hashlib.sha256(_encode_sorted(value)).hexdigest()[:32]


def derive_worktree_id(reply_name: str) -> str:
    return compute_digest(reply_name)[:16]


def derive_merge_queue_id(changeset: Changeset) -> str:
    return compute_digest((changeset.git_dir, changeset.target))[:16]


def compute_text_digest(request: Work) -> str:
    return compute_digest(_get_identity_values(request, "text"))


def compute_fingerprint(
    request: Work, text_digest: str, target: AgentRecord | Location, *, as_message: bool = False
) -> str:
    """Return what is equal for a request and its repeats. `target` is what it has resolved to.

    With `as_message`, a Run gets the fingerprint of a SendPrompt of its prompt to its agent.
    """
    values = _get_identity_values(request, "option") | {"text": text_digest}
    if isinstance(request, Run | Create) and request.has_default_permissions:
        if as_message:
            del values["permissions"]  # those of `target` count
        elif request.sandbox:  # a default sandbox does not count: config.toml may change
            values["permissions"] = "allow"
    if target.host and not as_message:
        # Only the host can resolve names and directories, so they count as they were typed.
        return compute_digest(values | {"host": target.host})
    if isinstance(request, Control):
        assert isinstance(target, AgentRecord)
        return compute_digest({"agent": target.id})
    if isinstance(request, ControlWorkspace):
        return compute_digest({"workspace": target.workspace_id})
    if isinstance(request, WorkspaceRequest):
        return compute_digest(values | {"workspace": target.workspace_id})
    if as_message:
        shared_names = {field.encoded_name for field in get_identity_fields(SendPrompt, "option")}
        values = {name: values[name] for name in values.keys() & {*shared_names, "text"}}
    if as_message or isinstance(request, SendPrompt):
        assert isinstance(target, AgentRecord)
        return compute_digest({"agent": target.id, "permissions": target.permissions} | values)
    if "workspace" in values:
        del values["cwd"]  # the workspace overrides it
    return compute_digest(values)


def _get_identity_values(request: Work, identity: Identity) -> dict[str, object]:
    """Omit options that are not set, so that adding an option changes no stored fingerprint."""
    return {
        field.encoded_name: value
        for field in get_identity_fields(type(request), identity)
        if (value := getattr(request, field.name))
    }
