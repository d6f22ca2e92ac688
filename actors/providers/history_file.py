"""Where an agent saves a conversation, to which its own program can add turns."""

from msgspec import Struct


class HistoryFile(Struct, frozen=True):
    """JSON Lines, whose entries have a `type` and a `timestamp` in UTC and ISO 8601."""

    pattern: str  # a glob
    message_types: tuple[str, ...]  # the `type`s of the entries that the model reads
    # The process has every message up to this timestamp in memory. None is its latest activity.
    loaded_until: str | None
    # For a relative `pattern`: pairs of a variable and a directory below its value. The first
    # variable that is set in the agent's environment gives the directory to search.
    roots: tuple[tuple[str, str], ...] = ()
    pid: int = 0  # the agent's; the session sets it
