"""The error for a name that matches several agents or workspaces."""

from collections.abc import Sequence
from typing import Literal

from corral.protocol.api.errors import ErrorCode, ErrorInfo

MAX_CANDIDATES = 10


def make_ambiguous_error(
    kind: Literal["agent", "workspace"], name: str, candidates: Sequence[Sequence[str | None]]
) -> ErrorInfo:
    """Each of `candidates` is an id, followed by what else identifies it."""
    lines = [f"{name!r} matches several {kind}s. Use one of these ids:"]
    for candidate_id, *details in candidates[:MAX_CANDIDATES]:
        # A title or a branch must not add a line that looks like a candidate.
        texts = (text if text.isprintable() else repr(text) for text in details if text)
        lines.append("  ".join(("", str(candidate_id), *texts)))
    if len(candidates) > MAX_CANDIDATES:
        lines.append(f"  and more: see `corral {'' if kind == 'agent' else 'workspace '}ls --all`")
    code = ErrorCode.AGENT_AMBIGUOUS if kind == "agent" else ErrorCode.WORKSPACE_AMBIGUOUS
    return ErrorInfo(code, "\n".join(lines))
