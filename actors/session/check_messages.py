"""The messages of the built-in checks.

Each check starts a process, which must not import `session.messages`: that loads every provider.
"""

from typing import Literal

from msgspec import field

from corral.protocol.messages.base import Message
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import Completion

CHECKS = "checks"

# "schema" and "baseline" precede the launch. "answer" and "changes" follow the agent's turn.
# "import" and "export" synchronize the git repository of a sandbox, before and after a turn.
BuiltInCheck = Literal["import", "schema", "baseline", "answer", "changes", "export"]


class RunCheck(Message, frozen=True, tag="RunCheck"):
    """To CHECKS. It is safe to repeat."""

    agent_id: str
    number: int
    check: BuiltInCheck
    cwd: Unredacted[str]
    schema: str
    baseline: Unredacted[str]  # a file, relative to Home.agents
    answer: str = ""
    is_baseline_saved: bool = False  # by an earlier check, so a new one must not replace it
    caller: Unredacted[str] = ""  # for "import"
    prompted_at: float = 0  # for "export"
    # These two are for "changes", and are those of ActiveTurn.
    has_only_edits: bool = field(default=False, name="is_read_only")
    edited_paths: tuple[str, ...] = ()


class StopCheck(Message, frozen=True, tag="StopCheck"):
    agent_id: str


class CheckFinished(Message, frozen=True, tag="CheckFinished"):
    number: int
    failure: Completion | None = None
    baseline: Unredacted[str | None] = None  # where the check "baseline" has saved it
    notes: tuple[str, ...] = ()
    protection_stamp: Unredacted[str] = ""  # from "import": it identifies read-only paths
