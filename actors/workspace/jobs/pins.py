"""Pins: private refs that keep git from pruning objects that only an archive refers to."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from corral.actors.workspace.jobs.archive_format import NO_FETCH
from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.protocol.storage.paths import exists

_OBJECT_NAME = re.compile(rb"\b[0-9a-f]{7,64}\b")
_SUBMODULE = "160000"
_OWN_REFS = ("refs/worktree", "refs/bisect", "refs/rewritten")
# With reftable, these are not files.
_ROOT_REFS = (
    *("HEAD", "ORIG_HEAD", "REBASE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "BISECT_HEAD"),
    *("AUTO_MERGE", "MERGE_AUTOSTASH", "NOTES_MERGE_PARTIAL"),
)
# A merge, rebase or cherry-pick in progress, with its autostash, is recorded in plain files.
_STATE_FILES = ("*_HEAD", "BISECT_*", "rebase-*/**/*", "sequencer/*")
_REFLOG_ENTRY = re.compile(rb"^([0-9a-f]+) ([0-9a-f]+) ", re.MULTILINE)  # old id, new id
# Entries, cache-tree and shared index. With --missing, git fetches nothing.
_LIST_INDEX = ("rev-list", "--objects", "--no-object-names", "--single-worktree")


def pin_objects(git_dir: Path, admin_dirs: Iterable[Path], ref: str) -> str:
    """Point `ref` at a commit that reaches all objects in `admin_dirs`, and return it."""
    git = Git("/", "core.fsync=committed", NO_HOOKS, GIT_DIR=str(git_dir))
    objects = sorted({item for directory in admin_dirs for item in _find_objects(directory)})
    modes = {"blob": "100644", "tree": "040000"}
    entries = "".join(
        f"{modes[kind]} {kind} {oid}\t{oid}\n" for kind, oid in objects if kind in modes
    )
    lines = [
        f"tree {git.run_text('mktree', stdin=entries.encode())}",
        *(f"parent {oid}" for kind, oid in objects if kind == "commit"),
        *(f"{role} corral <> 0 +0000" for role in ("author", "committer")),
        "",
        "Keep what an archived corral workspace needs\n",
    ]
    commit = git.run_text(
        "hash-object", "-w", "-t", "commit", "--stdin", stdin="\n".join(lines).encode()
    )
    # No commit can reach a tag object, such as the MERGE_HEAD of a merged tag.
    refs = {ref: commit} | {f"{ref}.{oid}": oid for kind, oid in objects if kind == "tag"}
    updates = "".join(f"update {name} {oid}\n" for name, oid in refs.items())
    git.run("update-ref", "--stdin", stdin=updates.encode())
    return commit


def delete_pins(git: Git, ref: str) -> None:
    deletions = git.try_run("for-each-ref", "--format=delete %(refname)", ref, f"{ref}.*")[1]
    git.try_run("update-ref", "--stdin", stdin=deletions)


def repair_cache_tree(admin_dir: Path, scratch_index: Path) -> None:
    """Write again any pruned tree that the index caches: an archive may not have pinned those."""
    git = Git("/", "core.splitIndex=false", NO_HOOKS, GIT_DIR=str(admin_dir))
    git = git.with_options(**NO_FETCH)
    if not exists(admin_dir / "index"):
        return
    if not git.try_text(*_LIST_INDEX, "--quiet", "--missing=print", "--indexed-objects"):
        return
    shutil.copy(admin_dir / "index", scratch_index)
    git = git.with_options(GIT_INDEX_FILE=str(scratch_index))
    # No cached tree has an unmerged entry, and `write-tree` refuses them.
    unmerged = (entry.split(" ", 2) for entry in git.run_records("ls-files", "-z", "--unmerged"))
    removals = (f"0 {oid}\t{rest.partition('\t')[2]}\0" for _, oid, rest in unmerged)
    git.try_run("update-index", "-z", "--index-info", stdin=os.fsencode("".join(removals)))
    git.try_run("write-tree", "--missing-ok")


def _find_objects(admin_dir: Path) -> set[tuple[str, ...]]:
    """The type and id of each object that `admin_dir` refers to."""
    git = Git("/", GIT_DIR=str(admin_dir), GIT_NO_REPLACE_OBJECTS="1")
    names = "".join(f"{name}\n" for name in set(_list_object_names(git, admin_dir)))
    output = git.run_text(
        "cat-file", "--batch-check=%(objecttype) %(objectname)", stdin=names.encode()
    )
    return {tuple(line.split()) for line in output.splitlines()}


def _list_object_names(git: Git, admin_dir: Path) -> Iterator[str]:
    yield from _ROOT_REFS
    committed = []
    if head := git.resolve_commit("HEAD"):
        committed = [f"^{head}^{{tree}}"]
        yield from git.run_text("rev-list", "--walk-reflogs", "HEAD", "--").split()
    yield from git.run_text(
        *_LIST_INDEX, "--missing=allow-any", "--indexed-objects", *committed
    ).split()
    for entry in git.run_records(
        "ls-files", "-z", "--resolve-undo"
    ):  # not listed above before git 2.38
        mode, oid, _ = entry.split(" ", 2)
        if mode != _SUBMODULE:
            yield oid
    yield from git.run_text("for-each-ref", "--format=%(objectname)", *_OWN_REFS).split()
    for path in (path for pattern in _STATE_FILES for path in admin_dir.glob(pattern)):
        if path.is_file():
            yield from (name.decode() for name in _OBJECT_NAME.findall(path.read_bytes()))
    for path in filter(Path.is_file, admin_dir.glob("logs/**/*")):
        yield from (oid.decode() for ids in _REFLOG_ENTRY.findall(path.read_bytes()) for oid in ids)
