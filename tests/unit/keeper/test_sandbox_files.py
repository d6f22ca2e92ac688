"""The parts of a sandbox's file system that need no daemon."""

import json
import os
import random
import subprocess

import pytest

from corral.actors.keeper.sandbox.logins import synchronize_login
from corral.actors.keeper.sandbox.mount_check import find_wrong_mount, get_real_file_id
from corral.actors.keeper.sandbox.mount_table import Mount, MountTable


@pytest.mark.parametrize("seed", range(20))
def test_resolve_agrees_with_realpath_and_stops_at_an_untrusted_link(tmp_path, seed):
    generator, paths = random.Random(seed), [tmp_path]
    for index in range(20):
        path = generator.choice(paths).resolve() / str(index)
        if generator.random() < 0.5:
            path.mkdir()
        else:
            target = generator.choice(paths)
            path.symlink_to(generator.choice([target, os.path.relpath(target, path.parent)]))
        paths.append(path)
    table = MountTable("")
    for path in paths:
        assert table.resolve(f"{path}/../.")[0] == os.path.realpath(f"{path}/../.")
    table.untrusted_directories.append(str(tmp_path))
    for path in paths:
        assert table.add_links(str(path)) == (None if path.is_symlink() else str(path))


def test_link_planted_at_a_mount_point_is_replaced(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    table = MountTable(str(tmp_path / "storage"))
    private_home = table.add_private("/home/user")
    os.symlink(outside, f"{private_home}/.local")
    table.mounts["/home/user/.local/bin"] = Mount("read", "/usr/bin")
    table.mount_parents()
    table.build_arguments()
    assert not os.path.islink(f"{private_home}/.local")
    assert table.mounts["/home/user/.local"].kind == "private"
    assert list(outside.iterdir()) == []


@pytest.mark.parametrize("is_swapped", [False, True])
def test_source_swapped_for_a_link_is_detected(tmp_path, is_swapped):
    source, original, other = (tmp_path / name for name in ("source", "original", "other"))
    source.mkdir()
    other.mkdir()
    expected_ids = {str(source): get_real_file_id(str(source))}
    mounted = other if is_swapped else source  # what bubblewrap makes of a link to `other`
    argv = ["bwrap", "--unshare-user", "--dev-bind", "/", "/", "--bind", mounted, mounted]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*argv, "sh", "-c", "echo $$; cat"], **pipes) as process:
        wrong_path = find_wrong_mount(int(process.stdout.readline()), expected_ids)
    assert wrong_path == (str(source) if is_swapped else None)
    source.rename(original)
    source.symlink_to(original)
    assert get_real_file_id(str(source)) is None


def test_login_merge_keeps_both_refreshes_and_prefers_the_user(tmp_path):
    user, copy, base = paths = [tmp_path / name for name in ("user", "copy", "base")]

    def write_tokens(path, **tokens):
        path.write_text(json.dumps({name: {"refresh": token} for name, token in tokens.items()}))

    write_tokens(user, a="1", b="1", c="1")
    synchronize_login(*map(str, paths))
    write_tokens(user, a="user", b="1", c="user")
    write_tokens(copy, a="1", b="copy", c="copy", added="copy")
    synchronize_login(*map(str, paths))
    expected = {"a": {"refresh": "user"}, "b": {"refresh": "copy"}, "c": {"refresh": "user"}}
    assert [json.loads(path.read_text()) for path in (user, copy, base)] == [expected] * 3
