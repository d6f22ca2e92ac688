"""Finds the keeper above a process. Unlike its environment, a process cannot change that."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_KEEPER_COMMAND_NAME = b"corral-keeper"


def find_process_tree(pid: int, keepers_directory: Path) -> str | None:
    """Return the name of the tree that contains `pid`, if its keeper belongs to this directory.

    A keeper is a subreaper, so it stays an ancestor through `setsid` and a double fork. The
    outermost match counts, because any process inside the tree can imitate a keeper.
    """
    tree_name = None
    for ancestor_pid, command_name in _list_ancestors(pid):
        if command_name == _KEEPER_COMMAND_NAME:
            tree_name = _read_tree_name(ancestor_pid, keepers_directory) or tree_name
    return tree_name


def find_agent_id(pid: int, keepers_directory: Path) -> str | None:
    """Return the agent that `pid` works for: through its own process, a terminal or `--verify`."""
    owner_kind, _, rest = (find_process_tree(pid, keepers_directory) or "").partition("-")
    return rest.rpartition("-")[0] if owner_kind == "session" else None


def _list_ancestors(pid: int) -> Iterator[tuple[int, bytes]]:
    """Yield the pid and command name of `pid` and of each of its ancestors."""
    current_pid = pid
    while current_pid:
        try:
            with open(f"/proc/{current_pid}/stat", "rb", buffering=0) as file:
                head, _, fields = file.readall().rpartition(b") ")
        except FileNotFoundError, ProcessLookupError:
            if current_pid == pid or not _has_exited(current_pid):
                return
            current_pid = pid  # an ancestor has just exited, and its children have a new parent
            continue
        except OSError:
            return
        yield current_pid, head.partition(b"(")[2]
        current_pid = int(fields.split()[1])


def _has_exited(pid: int) -> bool:
    """False if `pid` still exists, and /proc only hides it from this user."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except OSError:
        pass
    return False


def _read_tree_name(keeper_pid: int, keepers_directory: Path) -> str | None:
    """A keeper holds its spool open, in a directory that has the name of its tree."""
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{keeper_pid}/fd"):
            with suppress(OSError):
                path = Path(os.readlink(f"/proc/{keeper_pid}/fd/{descriptor}"))
                if path.parent.parent == keepers_directory.resolve():
                    return path.parent.name
    return None
