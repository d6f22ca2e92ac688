"""Creating a private repository. No sandbox can reach it before its state is saved."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from corral.actors.keeper.sandbox.git import commands, config, layout, merges, state, submodules
from corral.actors.keeper.sandbox.git.layout import Repository
from corral.actors.keeper.sandbox.git.state import State


def create_repository(repository: Repository, environ: Mapping[str, str]) -> State:
    own_dir, common_dir, directory = repository.own_dir, repository.common_dir, repository.directory
    private_own_dir, private_common_dir = repository.private_own_dir, repository.private_common_dir
    for path in map(directory.joinpath, layout.WRITABLE_NAMES):
        if path.exists():  # `gc` was interrupted, and a link in it could redirect the writes below
            shutil.rmtree(path)
    for name in ("empty", "worktrees", "own", "common/refs", "common/info", "common/objects/info"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    git = commands.make_real_git(repository, environ)
    real_stamp = state.compute_refs_stamp(own_dir, common_dir)
    snapshot = state.read_snapshot(git)
    listing = state.read_index(git)
    (directory / "index").write_bytes(os.fsencode(listing))

    _copy_files(common_dir, private_common_dir, "HEAD", "shallow", "info/attributes")
    if (common_dir / "reftable").exists():  # its HEAD file is a stub, and the copy uses files
        main_ref = git.run("symbolic-ref", "-q", "main-worktree/HEAD", max_exit_code=1)
        if main_ref:
            (private_common_dir / "HEAD").write_bytes(os.fsencode(f"ref: {main_ref}\n"))
    _copy_files(own_dir, private_own_dir, "index", "sharedindex.*", "info/sparse-checkout")
    head = snapshot.refs.get("HEAD") or f"ref: {snapshot.head}"
    packed_refs = (f"{oid} {ref}\n" for ref, oid in snapshot.refs.items() if ref != "HEAD")
    (private_own_dir / "HEAD").write_bytes(os.fsencode(f"{head}\n"))
    (private_common_dir / "packed-refs").write_bytes(os.fsencode("".join(packed_refs)))
    (private_common_dir / "objects/info/alternates").write_text(f"{commands.BORROWED_OBJECTS}\n")

    private_stamp = state.compute_refs_stamp(private_own_dir, private_common_dir)
    directories = list(submodules.list_directories(repository, listing))
    created = State(
        str(own_dir), snapshot.head, snapshot.refs, real_stamp, private_stamp, directories
    )
    created.root = str(repository.root)
    refresh_config(repository, created, environ)
    merges.import_state(repository, created)
    state.save_state(repository, created)
    return created


def refresh_config(repository: Repository, current: State, environ: Mapping[str, str]) -> None:
    root, directory, common_dir = repository.root, repository.directory, repository.common_dir
    paths = [common_dir / "config", repository.own_dir / "config.worktree"]
    paths += [common_dir / "info/exclude", *config.list_user_files(environ)]
    if current.config_stamp == (stamp := state.compute_stamp(map(Path.resolve, paths))):
        return
    settings = config.read_settings(commands.make_real_git(repository, environ), environ)
    patterns = config.read_ignore_patterns(settings, environ)
    if (common_dir / "info/exclude").is_file():
        patterns += (common_dir / "info/exclude").read_bytes()
    # In place, because running sandboxes have these inodes mounted.
    (directory / "config").write_bytes(config.format_config(settings))
    (directory / "exclude").write_bytes(patterns)

    def select_writable(key: str) -> list[str]:
        paths = (Path(os.path.normpath(root / value)) for name, value in settings if name == key)
        return [
            str(path) for path in paths if root in path.parents and common_dir not in path.parents
        ]

    current.included_paths = select_writable(config.INCLUDE_KEY)
    current.hooks_path = next(reversed(select_writable("core.hookspath")), None)
    current.config_stamp = stamp


def _copy_files(source: Path, target: Path, *patterns: str) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copy2(path, copy)  # git relies on the index's mtime
