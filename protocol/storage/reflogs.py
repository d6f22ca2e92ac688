"""The messages by which corral finds its own reflog entries. Jobs import this: keep it fast."""

MERGE_REFLOG_MESSAGE = "merge corral: Fast-forward"
