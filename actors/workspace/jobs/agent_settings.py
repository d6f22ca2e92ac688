"""Finding the agent settings that untrusted commits change, directly or through symlinks."""

import os
from collections.abc import Iterator
from pathlib import PurePath

from corral.actors.workspace.jobs.git import Git
from corral.protocol.config.settings_paths import is_agent_settings_path

MAX_PATH_COUNT = 100  # they are stored with each agent, and only the first few are shown
_SYMLINK_MODE = "120000"


def list_changed_paths(
    git: Git, root: str, commits: set[str], trusted_commits: list[str]
) -> list[str]:
    changed_paths: set[str] = set()
    link_paths: set[str] = set()
    for commit in commits:
        merge_base = git.try_text("merge-base", commit, *trusted_commits) or git.get_empty_tree()
        options = ("-r", "-z", "--name-only", "--no-renames", "--ignore-submodules=none")
        changed_paths.update(git.run_records("diff-tree", *options, merge_base, commit))
        entries = git.run_records("ls-tree", "-rz", "--full-tree", commit)
        link_paths.update(
            entry.partition("\t")[2] for entry in entries if entry.startswith(_SYMLINK_MODE)
        )
    settings_paths = set(filter(is_agent_settings_path, changed_paths))
    for link_path in filter(is_agent_settings_path, link_paths - settings_paths):
        targets = set(_list_targets(root, link_path, link_paths))
        if any(
            _has_overlap(PurePath(root, path), target)
            for path in changed_paths
            for target in targets
        ):
            settings_paths.add(link_path)
    return sorted(settings_paths)[:MAX_PATH_COUNT]


def _list_targets(root: str, link_path: str, link_paths: set[str]) -> Iterator[PurePath]:
    """Yield each path that is read through `link_path`, following further links."""
    pending = [PurePath(root, link_path)]
    unvisited = {PurePath(root, path) for path in link_paths} - {*pending}
    while pending:
        link = pending.pop()
        if os.path.islink(link):
            literal_target = os.path.normpath(link.parent / os.readlink(link))
            for target in map(PurePath, (literal_target, os.path.realpath(link))):
                yield target
                reached_links = {other for other in unvisited if _has_overlap(other, target)}
                unvisited -= reached_links
                pending += reached_links


def _has_overlap(path: PurePath, other_path: PurePath) -> bool:
    return path.is_relative_to(other_path) or other_path.is_relative_to(path)
