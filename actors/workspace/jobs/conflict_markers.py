"""Finding the conflict markers that a change adds."""

import os
import re

from corral.actors.workspace.jobs.git import Git
from corral.actors.workspace.jobs.interface import FAILED, JobError

# A line of `=` alone is no evidence: it also underlines headings.
_PICKAXE_OPTIONS = ("--text", "--no-textconv", "-G^(<{7,}|>{7,}|[|]{7,})([[:space:]]|$)")
_ADDED_MARKER = re.compile(rb"^\+(<{7}|>{7}|[|]{7})\s", re.MULTILINE)
_MARKER_REPORT = re.compile(r"^(.*):\d+: leftover conflict marker$", re.MULTILINE)
_SEPARATOR = "======="
_CHECK_FAILED_EXIT_CODE = 2


def find_paths(git: Git, *revisions: str) -> list[str]:
    """`revisions` are two trees, or one commit.

    `--check` looks only at added lines, and honors the attribute conflict-marker-size.
    """
    command = ("diff-tree", "-r", "--root", "--no-commit-id", "-M", *_PICKAXE_OPTIONS, *revisions)
    if not (candidates := git.run_records(*command, "-z", "--name-only", "--")):
        return []
    exit_code, output, stderr = git.try_run(*command, "--check", "--")
    if exit_code not in (0, _CHECK_FAILED_EXIT_CODE):
        raise JobError(FAILED, f"`git diff-tree` failed in {git.directory}: {stderr}")
    paths = set(_MARKER_REPORT.findall(os.fsdecode(output)))
    # `--check` skips a file with the attribute -diff, such as a lock file, which git still merges.
    for path in set(candidates) - paths:
        attributes = git.run_records("check-attr", "-z", "diff", "conflict-marker-size", "--", path)
        if attributes[2::3] == ["unset", "unspecified"]:
            patch = git.run(*command, "--patch", "--", f":(literal){path}")
            if _ADDED_MARKER.search(patch):
                paths.add(path)
    return sorted(paths)


def find_separator_paths(git: Git, conflicted_commit: str, tree: str) -> list[str]:
    """Return the conflicted files of `conflicted_commit` that keep a `=======` line in `tree`."""
    paths = []
    for path in find_paths(git, f"{conflicted_commit}^", conflicted_commit):
        old_lines, new_lines = (
            (git.try_text("cat-file", "blob", f"{name}:{path}") or "").splitlines()
            for name in (conflicted_commit, tree)
        )
        conflict_count = sum(line.startswith("<<<<<<< ") for line in old_lines)
        if new_lines.count(_SEPARATOR) > old_lines.count(_SEPARATOR) - conflict_count >= 0:
            paths.append(path)
    return paths


def is_in_history(git: Git, base: str, head: str) -> bool:
    """Whether any commit after `base` adds one, even if a later commit removes it."""
    options = ("--format=%H", "--no-patch", "--no-show-signature", *_PICKAXE_OPTIONS)
    commits = git.run_text("log", *options, f"{base}..{head}", "--").split()
    return any(find_paths(git, commit) for commit in commits)
