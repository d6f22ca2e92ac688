"""Assertions about the scenario that hold both after a reboot and after an upgrade."""

from tests.integration.formats.comparison import find_losses, omit_fields

_DESCRIBE_WORKTREE = """
git fsck --no-dangling
git branch --show-current; git log -1 --format=%s; git status --porcelain --ignored
find . -maxdepth 1 -type f ! -name '.*' | sort | xargs grep .
find . -maxdepth 1 -type l -printf '%p -> %l\\n'
find . -maxdepth 1 -type f -perm -u+x -printf '%p is executable\\n'
"""
_RESTORED = """\
M  staged
 M modified
?? link
?? untracked
./committed:committed
./modified:modified
./staged:staged
./unchanged:base
./untracked:untracked
./link -> untracked
./untracked is executable"""
# By branch. `gc` of the release deleted ignored files, and only the index survives a deletion.
ARCHIVE_CONTENTS = {
    "archived": {*_RESTORED.splitlines(), "!! file.ignored", "./file.ignored:ignored"},
    "compacted": {*_RESTORED.splitlines()},
    "deleted": {
        "M  staged",
        "./committed:committed",
        "./modified:base",
        "./staged:staged",
        "./unchanged:base",
    },
}


def assert_archive_restores(driver, branch):
    restore = driver.call("workspace_restore", branch)
    assert restore["result"] == "succeeded", restore
    listing = driver.call("exec", ["sh", "-ec", _DESCRIBE_WORKTREE], workspace=branch)
    assert listing["result"] == "succeeded", listing
    current_branch, subject, *lines = listing["text"].splitlines()
    assert (current_branch, subject, set(lines)) == (branch, "work", ARCHIVE_CONTENTS[branch])


def assert_repeat_matches(driver, call):
    """A repeat is no conflict. If the original had settled, it gets the stored result."""
    originals, repeats = call["result"], driver.execute(call)
    assert "rejected" not in repeats, repeats
    if call["method"] != "batch":
        originals, repeats = [originals], [repeats]
    for original, repeat in zip(originals, repeats, strict=True):
        assert repeat["repeated"], repeat
        if original["outcome"] == "settled":
            assert find_losses(omit_fields(original, "repeated", "fenced"), repeat) == []


def get_call_name(call):
    return f"{call['method']}-{call['kwargs'].get('key', 'default-key')}"
