"""Reports of single operations, and the commands that they suggest."""

import os
import stat

import pytest

from corral import CorralError
from tests.integration.report.pages import list_headings, run_command
from tests.integration.workspaces.repository import commit_files
from tests.support.processes import wait_until


def test_operation_shows_attempts_checks_and_diff(repo, client, cli):
    prompt = "next sh echo 'x = 1' > new.py;; say All done.\nsay First try."
    verify = "ls new.py"
    client.run(prompt, "scripted", key="k", worktree=True, verify=verify, attempts=2).check()
    page = cli("report", "k").stdout
    assert list_headings(page) == ["`k` succeeded"]
    for text in ("All done.", "2 attempts", "No such file", "\n+x = 1\n", "Ready to merge"):
        assert text in page
    assert "First try." in run_command(page, "Read the log")


def test_merged_diff_outlasts_its_worktree(repo, client):
    client.run("sh echo mine > new.txt", "scripted", key="k", worktree=True).check()
    commit_files(repo.path, {"upstream.txt": "theirs\n"})
    run_command(client.report("k"), "Merge into `main`")
    assert repo.git("show", "main:new.txt") == "mine"
    archived_page = client.report("k")
    assert client.workspace_prune()
    for page in (archived_page, client.report("k")):
        assert list_headings(page) == ["`k` merged"]
        assert "\n+mine\n" in page and "theirs" not in page and "Discard" not in page
        assert repo.git("rev-parse", "main")[:12] in page


def test_conflict_goes_back_to_agent(repo, client, scripted):
    client.run("sh echo mine > a.txt", "scripted", key="k", worktree=True).check()
    commit_files(repo.path, {"a.txt": "theirs\n", "upstream.txt": "unrelated\n"})
    scripted.queue_turn("sh echo both > a.txt")
    run_command(client.report("k"), "Resolve and merge into `main`")
    assert client.workspace_prune()
    page = client.report("k")
    assert "\n-theirs\n+both\n" in page and "unrelated" not in page


def test_missing_worktree_and_log_give_notes(repo, client):
    client.run("sh echo mine > new.txt\nsay Done.", "scripted", key="k", worktree=True).check()
    run_command(client.report("k"), "Discard")
    assert repo.list_worktrees() == []
    wait_until(lambda: any(item.kind == "log" for item in client.gc(older_than=0).freed))
    page = client.report("k")
    assert "Its worktree has been removed." in page and "The log has been pruned" in page
    assert "Done." in page and "corral merge" not in page


def test_outage_is_on_timeline(client):
    client.run("say began\noutage limit 600", "scripted", key="k", wait=False)
    wait_until(lambda: client.inspect("k").retry_at)
    wait_until(lambda: "<title>outage, " in client.report("k", format="html"))
    page = client.report("k")
    assert list_headings(page) == ["`k` outage"]
    run_command(page, "Cancel")
    assert list_headings(client.report("k")) == ["`k` canceled"]


def test_output_file_is_replaced_and_owner_only(home, client, cli):
    client.exec(["echo", "hi"], key="k").check()
    path = home.work / "page.HTML"
    path.write_text("old")
    assert cli("report", "k", "-o", path).code == 0
    assert path.read_text().startswith("<!doctype html>")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert client.report("k", format="markdown", output=path) == path.read_text()
    assert os.listdir(home.work) == [path.name]


def test_bad_arguments_are_refused(home, client, cli):
    client.exec(["true"], key="k").check()
    for arguments, message in (
        (["missing"], "There is no operation 'missing'"),
        (["k", "-o", "missing/page.md"], "No such file or directory"),
        (["k", "-o", "."], "Is a directory"),
    ):
        result = cli("report", *arguments)
        assert result.code == 2 and message in result.stderr, result
    with pytest.raises(CorralError, match="neither"):
        client.report("k", format="pdf")
