"""Copying a checkout's index and files into a new worktree of the same commit, for `--fork`.

Files are copied as bytes, so no filter runs, and nothing is written to the source.
"""

import glob
import os
import shutil

from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.actors.workspace.jobs.interface import write_note


def copy_checkout(checkout: str, own_git_dir: str, root: str, admin_dir: str) -> None:
    """Ignored files are left out. `root` is empty, and `admin_dir` is its own git directory."""
    checkout = os.path.realpath(checkout)
    for name in ("index", *glob.glob("sharedindex.*", root_dir=own_git_dir)):
        if os.path.exists(f"{own_git_dir}/{name}"):
            shutil.copy2(f"{own_git_dir}/{name}", admin_dir)  # git relies on the index's mtime
    arguments = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--deduplicate")
    for path in Git(checkout, NO_HOOKS).run_records(*arguments):
        source, target = os.path.normpath(f"{checkout}/{path}"), f"{root}/{path}"
        parent = os.path.dirname(source)
        # A tracked directory may have become a symbolic link, which is copied by itself.
        if not os.path.lexists(source) or os.path.realpath(parent) != parent:
            continue
        if os.path.islink(source) or os.path.isfile(source):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copy2(source, target, follow_symlinks=False)
        elif os.path.isdir(source):
            os.makedirs(target, exist_ok=True)
            if os.path.lexists(f"{source}/.git"):
                write_note(f"{path!r} is a repository of its own, so its files were not copied.")
