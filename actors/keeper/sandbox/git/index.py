"""Copying changed entries from one index to another.

The file itself is never copied out of a sandbox: git trusts its paths, timestamps and cached trees.
"""

from corral.actors.keeper.sandbox.git.commands import GitCommand

SUBMODULE_MODE = "160000"

# By path: its entries before and after. Each is "TAG MODE OID STAGE".
type Changes = dict[str, tuple[list[str], list[str]]]


def find_changes(old_listing: str, new_listing: str) -> Changes:
    """Compare two results of `read_index`."""
    if old_listing == new_listing:
        return {}
    old_lines, new_lines = old_listing.split("\0")[:-1], new_listing.split("\0")[:-1]
    paths = {line.partition("\t")[2] for line in set(old_lines) ^ set(new_lines)}
    changes: Changes = {path: ([], []) for path in sorted(paths)}
    for side, lines in enumerate((old_lines, new_lines)):
        for line in lines:
            entry, _, path = line.partition("\t")
            if path in paths:
                changes[path][side].append(entry)
    return changes


def is_submodule(entries: list[str]) -> bool:
    return any(entry.split()[1] == SUBMODULE_MODE for entry in entries)


def list_blobs(changes: Changes) -> list[str]:
    rows = (entry.split() for _, entries in changes.values() for entry in entries)
    return [oid for _, mode, oid, _ in rows if mode != SUBMODULE_MODE]


def apply_changes(git: GitCommand, changes: Changes, assume_unchanged: bool = False) -> None:
    """`update-index` skips a path that leaves the working tree, or enters `.git`."""
    removals = [f"0 {old[0].split()[2]}\t{path}\0" for path, (old, _) in changes.items() if old]
    rows = [(entry, path) for path, (_, new) in changes.items() for entry in new]
    additions = [f"{entry[2:]}\t{path}\0" for entry, path in rows]
    if changes:
        # core.ignoreStat sets the flag in the write that adds the entry.
        flagging_git = git.with_setting(f"core.ignoreStat={assume_unchanged}")
        flagging_git.run("update-index", "-z", "--index-info", stdin="".join(removals + additions))
    if sparse_paths := "".join(f"{path}\0" for entry, path in rows if entry[0] == "S"):
        git.run("update-index", "-z", "--skip-worktree", "--stdin", stdin=sparse_paths)
