"""Carrying changes between a private repository and the real one.

Out go verified objects, the checkout's own branch and staged changes. In go all refs and staged
changes. Each is a difference from the saved State, so a repeat after a crash does no harm.
"""

import contextlib
import dataclasses
import os
import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.actors.keeper.sandbox.git import (
    commands,
    creation,
    index,
    layout,
    lfs,
    merges,
    settings_marker,
    state,
    submodules,
)
from corral.actors.keeper.sandbox.git.layout import Repository
from corral.actors.keeper.sandbox.git.state import Snapshot, State

_EMPTY_PACK_MAX_BYTES = 44  # a header and a SHA-256
_MAX_LISTED_NAMES = 5
_MAX_EVENTS = 10
_REF_PREFIX = re.compile(r"^refs/(heads/|tags/|remotes/)?")  # git finds a ref without these
_OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def synchronize(
    repositories: Path, directory: str, environ: Mapping[str, str] | None = None
) -> State | None:
    """Synchronize the checkout that holds `directory`. If nothing has changed, no git runs.

    With the `environ` of a caller, create the private repository, or refresh its configuration.
    """
    root = Path(layout.find_root(directory))
    if environ is None and not layout.get_directory(repositories, root).exists():
        return None
    repository = layout.find_repository(repositories, root)
    if repository is None:
        return None
    with state.hold_lock(repository):
        saved = state.load_state(repository)
        if saved is None:
            return None if environ is None else creation.create_repository(repository, environ)
        current = dataclasses.replace(saved)
        if environ is not None:
            creation.refresh_config(repository, current, environ)
        # From before the transfer, so that no change during it is missed.
        current.real_stamp = state.compute_refs_stamp(repository.own_dir, repository.common_dir)
        current.private_stamp = state.compute_refs_stamp(
            repository.private_own_dir, repository.private_common_dir
        )
        if (current.real_stamp, current.private_stamp) != (saved.real_stamp, saved.private_stamp):
            try:
                _Transfer(repository, saved, current).run()
            except OSError as error:
                raise OSError(
                    f"{error}\nCorrect that, and the next turn tries again. To do without the "
                    f"sandbox's commits and stash, move {repository.directory} away"
                ) from None
        merges.import_state(repository, current)
        if current != saved:
            state.save_state(repository, current)
    return current


def finish_turn(repositories: Path, directory: str, started_at: float) -> list[str]:
    """Synchronize, and return notes. Raise OSError if a commit has not reached its branch."""
    current = synchronize(repositories, directory)
    root = Path(layout.find_root(directory))
    if current is None:
        marker = os.path.lexists(root / ".git") and layout.find_marker(repositories, root / ".git")
        advice = f"To confine git there, review {root}/.git, and then delete {marker}."
        return (
            [f"The repository is newer than the sandbox, which can write it. {advice}"]
            if marker
            else []
        )
    if current.error and current.error_at >= started_at:
        raise OSError(current.error)
    # The agent that delegated this turn is still in its own, and may want to merge the branch.
    if source := layout.read_source(repositories, root):
        with contextlib.suppress(OSError):  # the end of that turn reports it
            synchronize(repositories, source)
    notes = current.events | current.notes
    return [note for note, noted_at in notes.items() if noted_at >= started_at]


def list_events(current: State | None, started_at: float) -> list[str]:
    """Return notes on what a synchronization between turns has reverted or set aside."""
    events = current.events | {f"{current.error}.": current.error_at} if current else {}
    return [note for note, noted_at in events.items() if noted_at >= started_at]


class _Transfer:
    def __init__(self, repository: Repository, saved: State, current: State) -> None:
        self._repository = repository
        self._saved_state = saved
        self._state = current
        self._real_git = commands.make_real_git(repository, os.environ)
        self._private_git = commands.make_private_git(repository)

    def run(self) -> None:
        base, index_path = self._state, self._repository.directory / "index"
        private, real = state.read_snapshot(self._private_git), state.read_snapshot(self._real_git)
        base_index = os.fsdecode(index_path.read_bytes())
        private_index = state.read_index(self._private_git)
        staged = index.find_changes(base_index, private_index)

        commit, base_commit = private.refs.get(base.head), base.refs.get(base.head)
        real_commit = real.refs.get(base.head)
        if real_commit in base.pending_commits:  # an interrupted transfer has moved the branch
            base_commit = real_commit
        new_commit = commit if commit not in (base_commit, real_commit) else None
        # The commit of a HEAD that has left the branch is exported too, though no branch moves.
        head_commit = private.refs.get(private.head) if private.head != base.head else None
        moved_refs = self._find_moved_refs(private, real)
        moved_commits = [
            private.refs[ref]
            for ref in moved_refs
            if ref.startswith("refs/heads/") and ref in private.refs
        ]
        self._export_objects(
            [new_commit, head_commit, *moved_commits, *index.list_blobs(staged)], real
        )
        committed_paths = self._list_changed_paths(base_commit, new_commit) if new_commit else []
        settings_marker.record_committed(self._repository.directory, {*committed_paths, *staged})
        has_conflict = bool(new_commit) and real_commit != base_commit
        if new_commit and has_conflict:
            base.error_at = time.time()
            base.error = (
                f"{_get_short_name(base.head)} was moved outside the sandbox meanwhile. The "
                f"sandbox's commits are in {self._keep_commit(new_commit)}. Merge that"
            )
            self._save_progress(error=base.error, error_at=base.error_at)
        elif new_commit:
            self._save_progress(pending_commits=[*base.pending_commits, new_commit])
            self._move_branch(base.head, new_commit, base_commit)
            real.refs[base.head] = new_commit
            merges.clear_concluded(self._repository, base)
        if not has_conflict and real.head == base.head:
            self._export_index(staged)
        if moved_refs:
            self._report_moved_refs(moved_refs, moved_commits)
        notes = self._describe_private_refs(private, real, head_commit, moved_refs)
        base.notes = {note: base.notes.get(note) or time.time() for note in notes}

        if head_commit and private.head in moved_refs:  # so that HEAD still matches the files
            self._private_git.run("update-ref", "--no-deref", "HEAD", head_commit)
        self._import_refs(private, real, moved_refs)
        real_index = state.read_index(self._real_git)
        index.apply_changes(self._private_git, index.find_changes(private_index, real_index))
        if real_index != base_index:
            state.write_atomically(index_path, os.fsencode(real_index))
        base.has_private_refs = bool(notes) or private.head != base.head
        base.head, base.refs, base.pending_commits = real.head, real.refs, []
        base.submodule_directories = list(submodules.list_directories(self._repository, real_index))

    def _list_changed_paths(self, old_commit: str | None, new_commit: str) -> list[str]:
        options = ("-r", "-z", "--name-only")
        arguments = ("diff-tree", *options, old_commit) if old_commit else ("ls-tree", *options)
        return self._real_git.run(*arguments, new_commit).split("\0")[:-1]

    def _save_progress(self, **fields: Any) -> None:
        """Save what a repeat needs if a later step fails. The old stamps cause that repeat."""
        self._saved_state = dataclasses.replace(self._saved_state, **fields)
        state.save_state(self._repository, self._saved_state)

    def _add_event(self, note: str) -> None:
        earlier = [event for event in self._state.events.items() if event[0] != note]
        self._state.events = dict([*earlier, (note, time.time())][-_MAX_EVENTS:])

    def _export_index(self, staged: index.Changes) -> None:
        unreviewed = submodules.find_unreviewed(self._real_git, staged)
        index.apply_changes(self._real_git, unreviewed, assume_unchanged=True)
        others = {path: change for path, change in staged.items() if path not in unreviewed}
        index.apply_changes(self._real_git, others)
        if unreviewed:
            self._add_event(
                f"Sandboxed work added {_format_names(list(unreviewed))} as a submodule. Your "
                "`git status` skips it, since git would run what its .git/config names. Review "
                "that, and then run `git update-index --no-assume-unchanged` on it."
            )

    def _find_moved_refs(self, private: Snapshot, real: Snapshot) -> list[str]:
        """Return other refs that the sandbox has moved or deleted, and new ones that hide any."""
        base = self._state
        real_names = {_REF_PREFIX.sub("", ref) for ref in real.refs}
        return sorted(
            ref
            for ref in {*private.refs, *base.refs} - {base.head, "HEAD"}
            if private.refs.get(ref) not in (base.refs.get(ref), real.refs.get(ref))
            and (
                ref in base.refs
                or ref.startswith("refs/replace/")
                or _REF_PREFIX.sub("", ref) in real_names
            )
        )

    def _report_moved_refs(self, refs: list[str], commits: list[str]) -> None:
        listing = _format_names(list(map(_get_short_name, refs)))
        note = f"A sandbox cannot change other refs, so these were reverted: {listing}."
        kept_refs = [
            self._keep_commit(commit)
            for commit in commits
            if self._real_git.run("rev-list", "-1", commit, "--not", "--all")
        ]
        if kept_refs:
            note += f" Their commits are kept as {_format_names(kept_refs)}."
        self._add_event(note)

    def _export_objects(self, oids: list[str | None], real: Snapshot) -> None:
        """`index-pack --strict` computes each id, and checks each object and all it refers to."""
        included = [oid for oid in oids if oid]
        if not included:
            return
        if not all(map(_OBJECT_ID.fullmatch, included)):
            raise OSError("The sandbox's repository lists an invalid object id.")
        excluded = [f"^{oid}" for oid in [real.refs.get(self._state.head)] if oid]
        revisions = "".join(f"{name}\n" for name in included + excluded)
        with tempfile.TemporaryFile(dir=self._repository.directory, buffering=0) as pack:
            options = ("--revs", "--local", "--stdout", "--quiet", "--delta-base-offset")
            self._private_git.run("pack-objects", *options, stdin=revisions, stdout=pack)
            if pack.tell() > _EMPTY_PACK_MAX_BYTES:
                pack.seek(0)
                self._real_git.run("index-pack", "--strict", "--stdin", stdin=pack)
        lfs.export_objects(self._repository)

    def _move_branch(self, ref: str, commit: str, expected_commit: str | None) -> None:
        new_commits = self._real_git.run("rev-list", "--reverse", commit, "--not", "--all").split()
        # `diff` finds a worktree's own commits in this reflog, so it needs an entry for each.
        reflog = self._repository.own_dir / "logs/HEAD"
        if self._repository.is_linked and expected_commit and reflog.is_file():
            suffix = f"corral <> {int(time.time())} +0000\tcommit: in the sandbox\n"
            pairs = zip([expected_commit, *new_commits], new_commits[:-1], strict=False)
            with reflog.open("a") as file:
                file.writelines(f"{old} {new} {suffix}" for old, new in pairs)
        message = f"{'commit' if new_commits else 'reset'}: in the sandbox"
        arguments = ("--no-deref", "-m", message, ref, commit, expected_commit or "")
        self._real_git.run("update-ref", *arguments)

    def _keep_commit(self, commit: str) -> str:
        ref = layout.get_ref_prefix(self._repository.directory) + commit[:12]
        self._real_git.run("update-ref", ref, commit)
        return ref

    def _describe_private_refs(
        self, private: Snapshot, real: Snapshot, head_commit: str | None, moved_refs: list[str]
    ) -> list[str]:
        base, notes = self._state, []
        branch = _get_short_name(base.head)
        names = [
            _get_short_name(ref)
            for ref, oid in private.refs.items()
            if ref not in (base.head, "HEAD", *moved_refs)
            and oid not in (base.refs.get(ref), real.refs.get(ref))
        ]
        if names:
            listing = _format_names(names)
            notes.append(f"Only {branch} leaves the sandbox, so these exist only in it: {listing}.")
        if head_commit and head_commit not in real.refs.values():
            ref = self._keep_commit(head_commit)
            notes.append(f"In the sandbox, HEAD has left {branch}. Its commit is kept as {ref}.")
        return notes

    def _import_refs(self, private: Snapshot, real: Snapshot, moved_refs: list[str]) -> None:
        base = self._state
        changed_refs = {ref for ref, _ in base.refs.items() ^ real.refs.items()}
        changed_refs |= {base.head, *moved_refs}
        updates = [
            f"update {ref} {real.refs[ref]} {private.refs.get(ref, '')}\n"
            if ref in real.refs
            else f"delete {ref}\n"
            for ref in changed_refs - {"HEAD"}
            if real.refs.get(ref) != private.refs.get(ref)
        ]
        # Deletions go first and alone: `a` may have given way to `a/b`.
        for kind in ("delete", "update"):
            if lines := "".join(line for line in updates if line.startswith(kind)):
                self._private_git.run("update-ref", "--no-deref", "--stdin", stdin=lines)
        if real.head != "HEAD" and real.head != base.head:
            self._private_git.run("symbolic-ref", "HEAD", real.head)
        elif real.refs.get("HEAD") not in (base.refs.get("HEAD"), private.refs.get("HEAD"), None):
            self._private_git.run("update-ref", "--no-deref", "HEAD", real.refs["HEAD"])


def _format_names(names: list[str]) -> str:
    return _get_short_name(", ".join(names[:_MAX_LISTED_NAMES]))[:500]


def _get_short_name(ref: str) -> str:
    return os.fsencode(ref.removeprefix("refs/heads/")).decode(errors="replace")
