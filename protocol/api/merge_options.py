"""The feature `merging`: which requests need it."""

from corral.protocol.api.requests import (
    CompareWorkspaces,
    Merge,
    PushWorkspace,
    RemoveWorkspace,
    Request,
)

MERGING = "merging"
_COMMAND_NAMES: dict[type, str] = {
    Merge: "`merge`",
    PushWorkspace: "`workspace push`",
    RemoveWorkspace: "`workspace rm`",
    CompareWorkspaces: "a comparison of workspaces",
}


def find_merge_option(request: Request) -> str | None:
    """Return the command, or the flag of an option, that needs the feature."""
    if getattr(request, "merge_into", None):
        return "--merge-into"
    return "--commit" if getattr(request, "commit", False) else _COMMAND_NAMES.get(type(request))
