"""Compacting an old archive, by dropping the files that any new clone would have."""

import hashlib
import os
import stat
from collections.abc import Iterator
from itertools import islice

from corral.actors.workspace.jobs.archive_format import NO_FETCH, Archive, Manifest
from corral.actors.workspace.jobs.git import Git

# Together these bound the memory that `restore_dropped_files` needs.
_MAX_DROPPED_BYTES = 8 << 20
_BATCH_FILE_COUNT = 128


def restore_dropped_files(archive: Archive, manifest: Manifest) -> None:
    missing_names = (name for name in manifest.dropped if not os.path.lexists(archive.tree / name))
    temporary_path = archive.directory / "draft"
    while names := list(islice(missing_names, _BATCH_FILE_COUNT)):
        blob_ids = "".join(f"{manifest.dropped[name][0]}\n" for name in names).encode()
        output, start = (
            archive.get_git().run("cat-file", "--batch=%(objectsize)", stdin=blob_ids),
            0,
        )
        for name in names:
            body_start = output.index(b"\n", start) + 1
            end = body_start + int(output[start:body_start])
            temporary_path.unlink(missing_ok=True)
            temporary_path.write_bytes(output[body_start:end])
            temporary_path.chmod(manifest.dropped[name][1])
            temporary_path.rename(archive.tree / name)
            start = end + 1


def find_redundant_files(archive: Archive, head: str) -> Iterator[tuple[str, tuple[str, int]]]:
    """Yield the name, blob and mode of each file that is unchanged from a published blob.

    Its bytes are compared: no filter or timestamp is trusted.
    """
    git = archive.get_git().with_options(GIT_NO_REPLACE_OBJECTS="1", **NO_FETCH)
    published_objects = _list_published_objects(git, head)
    for entry in git.run_records("ls-files", "-z", "--stage", "--sparse"):
        details, _, name = entry.partition("\t")
        mode, blob, stage = details.split()
        path = archive.tree / name
        if stage != "0" or blob not in published_objects or is_git_settings_file(name):
            continue
        try:
            status = path.lstat()
            is_same_mode = mode == ("100755" if status.st_mode & stat.S_IXUSR else "100644")
            if not (stat.S_ISREG(status.st_mode) and is_same_mode):
                continue
            if status.st_size > _MAX_DROPPED_BYTES or os.path.realpath(path) != str(path):
                continue
            content = path.read_bytes()
        except OSError:
            continue
        digest = hashlib.new("sha1" if len(blob) == 40 else "sha256", b"blob %d\0" % len(content))
        digest.update(content)
        if digest.hexdigest() == blob and os.access(path.parent, os.W_OK):
            yield name, (blob, stat.S_IMODE(status.st_mode))


def is_git_settings_file(path: str) -> bool:
    return os.path.basename(path) in (".gitignore", ".gitattributes", ".gitmodules")


def _list_published_objects(git: Git, head: str) -> set[str]:
    """The local objects of the latest ancestors of `head` that a new clone would have.

    Those are on a remote's branch or, in a repository with no remote, on any branch.
    """
    refs = "--remotes" if git.run_text("remote") else "--branches"
    unpublished = git.run_text("rev-list", "--boundary", head, "--not", refs, "--").split()
    commits = [name[1:] for name in unpublished if name[0] == "-"] if unpublished else [head]
    options = ("--objects", "--no-object-names", "--missing=allow-any", "--stdin")
    root_trees = "".join(f"{commit}^{{tree}}\n" for commit in commits)
    return set(git.run_text("rev-list", *options, stdin=root_trees.encode()).split())
