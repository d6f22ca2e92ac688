"""An archive pins all that git needs, and `gc` deletes no file that exists only there."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from corral.actors.workspace.jobs import collect, interface
from tests.integration.workspaces.repository import (
    Repository,
    commit_files,
    get_checkout_state,
    make_job_paths,
    read_tree,
    run_git,
    wrap_git,
    write_files,
)
from tests.support.namespaces import IS_ROOT, Namespace
from tests.support.processes import is_alive, wait_until


def get_archive(home, creation):
    return home.path / "archives" / creation.workspace_id


def list_files(directory):
    return {name for name, (_, body) in read_tree(directory).items() if body is not None} - {".git"}


def create_cache_tree(cwd):
    write_files(cwd, {"lib/deep/staged": "staged\n"})
    run_git(cwd, "add", "lib")
    run_git(cwd, "write-tree")


def create_split_index(cwd):
    create_cache_tree(cwd)
    run_git(cwd, "update-index", "--split-index")
    write_files(cwd, {"a.txt": "in the split part\n"})
    run_git(cwd, "add", "a.txt")


def create_tag_merge(cwd):
    run_git(cwd, "switch", "-qd")
    commit_files(cwd, {"a.txt": "theirs\n"})
    run_git(cwd, "tag", "-am", "Release", "release")
    run_git(cwd, "switch", "-q", "work")
    commit_files(cwd, {"a.txt": "ours\n"})
    run_git(cwd, "merge", "release", check=False)
    run_git(cwd, "tag", "-d", "release")


def create_resolve_undo(cwd):
    blobs = []
    for stage in (1, 2, 3):
        write_files(cwd, {"a.txt": f"stage {stage}\n"})
        blobs.append(f"100644 {run_git(cwd, 'hash-object', '-w', 'a.txt')} {stage}\ta.txt\n")
    update = ["git", "-C", cwd, "update-index", "--index-info"]
    subprocess.run(update, input=f"0 {'0' * 40}\ta.txt\n{''.join(blobs)}", text=True, check=True)
    run_git(cwd, "add", "a.txt")


@pytest.mark.parametrize(
    "create_state", [create_cache_tree, create_split_index, create_tag_merge, create_resolve_undo]
)
def test_git_gc_keeps_objects_that_archive_refers_to(creation, repo, client, create_state):
    create_state(creation.cwd)
    names = [run_git(creation.cwd, "rev-parse", "-q", "--verify", "MERGE_HEAD", check=False)]
    names += run_git(
        creation.cwd, "rev-list", "--objects", "--indexed-objects", "--no-object-names"
    ).split()
    expected = get_checkout_state(creation.cwd)
    client.workspace_archive("work").check()
    repo.prune_everything()
    for name in filter(None, names):
        repo.git("cat-file", "-e", name)
    client.workspace_restore("work").check()
    assert (get_checkout_state(creation.cwd), repo.list_refs()) == (expected, ["main", "work"])
    repo.git("fsck")


@pytest.mark.parametrize("has_conflict", [False, True])
def test_restore_repairs_a_cache_tree_that_was_not_pinned(
    creation, repo, home, client, has_conflict
):
    create_split_index(creation.cwd)
    if has_conflict:
        entry = f"100644 {run_git(creation.cwd, 'rev-parse', ':b.txt')} 2\tconflict\n"
        update = ["git", "-C", creation.cwd, "update-index", "--index-info"]
        subprocess.run(update, input=entry, text=True, check=True)
    expected = get_checkout_state(creation.cwd)
    client.workspace_archive("work").check()
    pin = f"refs/corral/{creation.workspace_id}"
    cached_trees = repo.git("ls-tree", "-d", "--object-only", pin).split()
    assert cached_trees
    for oid in cached_trees:
        (repo.path / ".git/objects" / oid[:2] / oid[2:]).unlink()
    client.workspace_restore("work").check()
    assert get_checkout_state(creation.cwd) == expected
    repo.git("gc", "-q")
    repo.git("fsck")


def test_plain_gc_deletes_only_what_a_new_clone_has(home, client, tmp_path):
    run_git(home.work, "clone", "-q", Repository(tmp_path / "origin").path, ".")
    commit_files(home.work, {"unpushed": "on main"})
    creation = client.workspace_create(branch="work").check()
    commit_files(creation.cwd, {"committed": "on work"})
    write_files(creation.cwd, {"staged": "staged", ".env": "ignored", "report.md": "untracked"})
    run_git(creation.cwd, "add", "staged")
    os.chmod(f"{creation.cwd}/b.txt", 0o755)
    expected = get_checkout_state(creation.cwd)
    files = list_files(creation.cwd)
    client.workspace_archive("work").check()
    write_files(home.work, {".git/info/exclude": "*.md\n"})
    client.gc(older_than=0)
    assert files - list_files(get_archive(home, creation) / "tree") == {"a.txt", "src/c.txt"}
    write_files(home.work, {".git/info/exclude": ""})
    client.workspace_restore("work").check()
    assert get_checkout_state(creation.cwd) == expected


def test_gc_dry_run_lists_paths_that_force_deletes(creation, home, client):
    write_files(
        creation.cwd, {".env": "1", "build/a/b": "2", "build/.gitignore": "*", "src/.env": "3"}
    )
    client.workspace_archive("work").check()
    client.gc(older_than=0)
    tree = get_archive(home, creation) / "tree"
    for options in ((), ("--force",)):
        stderr = home.cli("gc", "--older-than", "0s", "--dry-run", *options).stderr
        assert "`corral gc --force` would delete" in stderr
        assert stderr.endswith(": .env, build/, src/.env\n")
    assert len(list_files(tree)) == 5
    assert home.json("gc", "--older-than", "0s", "--force")["bytes"] > 0
    assert list_files(tree) == {".gitignore"}
    assert "had deleted its ignored files" in client.workspace_restore("work").check().notes[0]
    assert run_git(creation.cwd, "status", "--short", "--ignored") == ""


@pytest.mark.parametrize("filter_spec", ["blob:none", "tree:0"])
def test_gc_fetches_nothing_into_a_partial_clone(home, client, tmp_path, filter_spec):
    origin = Repository(tmp_path / "origin")
    commit_files(origin.path, {"src/.gitignore": "*.o\n"})
    origin.git("config", "uploadpack.allowFilter", "true")
    run_git(
        home.work, "clone", "-q", f"--filter={filter_spec}", "--sparse", origin.path.as_uri(), "."
    )
    creation = client.workspace_create(branch="work").check()
    write_files(creation.cwd, {"src/untracked": "beside an ignore file that is not fetched"})
    client.workspace_archive("work").check()
    expected = read_tree(home.work / ".git/objects")
    client.gc(older_than=0, dry_run=True)
    assert client.gc(older_than=0).bytes > 0
    client.gc(older_than=0, force=True)
    assert read_tree(home.work / ".git/objects") == expected


def test_force_deletes_from_read_only_directories(repo, home):
    with Namespace(home) as namespace:
        if IS_ROOT:
            namespace.drop_root()
        cwd = home.json("workspace", "create", "--branch", "work")["cwd"]
        script = "mkdir -p build/a; touch build/a/b src/.env; chmod 555 build/a build src"
        assert home.cli("exec", "--cwd", cwd, "--", "sh", "-c", script).code == 0
        home.json("workspace", "archive", "work")
        home.json("gc", "--older-than", "0s", "--force")
        home.json("workspace", "restore", "work")
    assert list_files(cwd) == {".gitignore", "a.txt", "b.txt", "src/c.txt"}
    assert os.stat(f"{cwd}/src").st_mode & 0o777 == 0o555
    os.chmod(f"{cwd}/src", 0o755)


def run_faulty_sweep(home, fault_index, is_killed):
    """Run `gc --force` in a child whose rename or unlink number `fault_index` fails."""
    read_fd, write_fd = os.pipe()
    if not (pid := os.fork()):
        call_indexes = iter(range(1 << 30))

        def add_fault(function):
            def call(*arguments, **options):
                if next(call_indexes) == fault_index:
                    if is_killed:
                        os.kill(os.getpid(), signal.SIGKILL)
                    raise OSError("injected")
                return function(*arguments, **options)

            return call

        try:
            os.dup2(write_fd, 1)
            os.rename, os.replace, os.unlink = map(add_fault, (os.rename, os.replace, os.unlink))
            request = interface.CollectGarbage(older_than_s=0, force=True)
            collect.collect_garbage(request, make_job_paths(home))
        finally:
            os._exit(0)
    os.close(write_fd)
    with open(read_fd, "rb") as pipe:
        output = pipe.read()
    os.waitpid(pid, 0)
    return interface.JobStatus.decode(interface.parse_output(output)[0])


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("is_killed", [False, True])
def test_interrupted_force_deletes_all_ignored_files_or_none(creation, home, client, is_killed):
    ignored = {".env": "1", "build/a": "2", "src/.env": "3"}
    outcomes = set()
    for fault_index in range(1, 12, 2):
        write_files(creation.cwd, ignored)
        files = list_files(creation.cwd)
        client.workspace_archive("work").check()
        notes = "".join(run_faulty_sweep(home, fault_index, is_killed).notes)
        restore_notes = client.workspace_restore("work").check().notes
        lost = files - list_files(creation.cwd)
        assert lost == (set(ignored) if restore_notes else set())
        if not is_killed:
            assert ("all but its ignored files" if lost else "was left as it is") in notes
        outcomes.add(bool(lost))
    assert outcomes == {False, True}


def test_killed_gc_reports_progress_and_never_outlives_the_daemon(
    creation, home, client, gate, tmp_path
):
    client.exec(["true"]).check()
    client.workspace_archive("work").check()
    env = wrap_git(tmp_path / "bin", f"echo $PPID >{tmp_path}/job; {gate}")
    with home.spawn("gc", "--older-than", "0s", "--json", env=env) as process:
        git_pid = gate.wait_until_reached()
        os.kill(int((tmp_path / "job").read_text()), signal.SIGKILL)
        message = json.loads(process.stdout.read())["error"]["message"]
    assert "stopped partway. Pruned agents: 1." in message
    wait_until(lambda: not is_alive(git_pid))

    process = home.spawn("gc", "--older-than", "0s", env=env)
    wait_until(lambda: len(gate.list_pids()) == 2)
    process.kill()
    home.kill_daemon()
    wait_until(lambda: not is_alive(gate.list_pids()[1]))


def test_failed_archive_does_not_undo_a_later_deletion(creation, client, tmp_path):
    parent = Path(creation.cwd).parent
    parent.rename(tmp_path / "unmounted")
    assert client.workspace_archive("work").result == "failed"
    (tmp_path / "unmounted").rename(parent)
    for name in os.listdir(creation.cwd):
        if name != ".git":
            (shutil.rmtree if name == "src" else os.unlink)(f"{creation.cwd}/{name}")
    client.workspace_archive("work").check()
    client.workspace_restore("work").check()
    assert list_files(creation.cwd) == set()


def test_archive_on_full_disk_leaves_no_files_or_pins(repo, home):
    archives = home.path / "archives"
    with Namespace(home) as namespace:
        namespace.run_shell('mkdir "$1"; mount -t tmpfs -o size=4k small "$1"', archives)
        home.json("workspace", "create", "--cwd", str(repo.path), "--branch", "work")
        message = home.json("workspace", "archive", "work", code=1)["error"]["message"]
        assert message.count("No space left on device") == 1
        assert namespace.run_shell('ls -A "$1"', archives) == ""
        assert not repo.git("for-each-ref", "refs/corral")


def test_stale_marker_in_a_stored_archive_does_not_undo_a_deletion(creation, home, client):
    os.unlink(f"{creation.cwd}/a.txt")
    client.workspace_archive("work").check()
    (get_archive(home, creation) / "hollow").touch()
    client.workspace_restore("work").check()
    assert run_git(creation.cwd, "status", "--short") == "D a.txt"
