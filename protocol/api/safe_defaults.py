"""Which requests need a daemon or a host that has the feature `safe_defaults`."""

import re

from corral.protocol.api.requests import Drive, Request, Run, SendPrompt

# A slash command, or an `@` that is not inside a word as in an email address.
_EXPANDABLE = re.compile(r"\A\s*/|(?<![A-Za-z0-9])@\S")


def find_safety_requirement(request: Request) -> str | None:
    """Return what a daemon without the feature `safe_defaults` could not do for `request`."""
    is_exec = isinstance(request, Run) and request.provider == "exec"
    worktree = getattr(request, "worktree", None)
    text = request.text if isinstance(request, Drive) else ""
    if isinstance(request, Run | SendPrompt) and not is_exec:
        text = request.prompt
    if getattr(request, "expand_prompt", False):
        return "check --expand-prompt against its grant"
    if _EXPANDABLE.search(text):
        return "keep a leading `/` or an `@` mention in a prompt literal"
    if getattr(request, "stdin", None):
        return "give a command its stdin"
    if worktree and worktree.pr and not worktree.trust:
        return "keep an agent from running a pull request's settings"
    if not is_exec and getattr(request, "permissions", None) in ("edits", "allow"):
        return "limit what --permissions edits or allow approves"
    return None
