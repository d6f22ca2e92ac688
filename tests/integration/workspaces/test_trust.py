"""Distrust follows the commits of a pull request, and reaches every agent that works on them."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.integration.workspaces.repository import commit_files, run_git, write_files


@pytest.fixture
def publish_pull_request(repo, tmp_path):
    """Return a function that makes pull request 7 of `origin` from two commits."""
    repo.configure(setup="touch setup-ran")

    def create_pull_request(files, links=None):
        origin = tmp_path / "origin"
        run_git(tmp_path, "clone", "-q", repo.path, origin)
        run_git(origin, "switch", "-qd")
        commit_files(origin, {"first.txt": "first\n"})
        for name, target in (links or {}).items():
            (origin / name).unlink(missing_ok=True)
            (origin / name).symlink_to(target)
            run_git(origin, "add", name)
        run_git(origin, "update-ref", "refs/pull/7/head", commit_files(origin, files))
        repo.git("remote", "add", "origin", origin)
        return origin

    return create_pull_request


def has_run_setup(operation):
    return Path(operation.check().cwd, "setup-ran").exists()


def get_distrust(home, operation):
    with contextlib.closing(sqlite3.connect(home.path / "state/journal.sqlite3")) as db:
        query = "SELECT record FROM agents WHERE id = ?"
        [(record,)] = db.execute(query, (operation.agent_id,)).fetchall()
    return json.loads(record).get("distrust")


def test_distrust_follows_commits_until_trusted_or_merged(repo, client, publish_pull_request):
    publish_pull_request({"install.sh": "true\n"})
    first = client.workspace_create(pr=7, branch="pr7").check()
    descendant = commit_files(first.cwd, {"more.txt": "more\n"})
    for base in ("pr7", first.start_commit, descendant, f"{first.start_commit}~1"):
        assert not has_run_setup(client.workspace_create(base=base)), base
    assert not has_run_setup(client.workspace_create(cwd=first.cwd, base="main"))
    client.workspace_archive("pr7").check()
    assert not has_run_setup(client.workspace_create(branch="pr7"))
    assert has_run_setup(client.workspace_create(base="pr7", trust=True))
    assert has_run_setup(client.workspace_create(worktree=True))
    repo.git("merge", "-q", first.start_commit)
    assert has_run_setup(client.workspace_create(base="pr7"))


def test_distrust_survives_rewritten_history(client, publish_pull_request):
    publish_pull_request({"install.sh": "true\n"})
    first = client.workspace_create(pr=7, branch="pr7").check()
    run_git(first.cwd, "reset", "--soft", "main")
    run_git(first.cwd, "commit", "-qm", "Squash")
    assert not has_run_setup(client.workspace_create(base="pr7"))
    client.workspace_archive("pr7").check()
    assert not has_run_setup(client.workspace_create(branch="pr7"))


def test_upstream_commits_in_pull_request_stay_trusted(repo, client, publish_pull_request):
    origin = publish_pull_request({"install.sh": "true\n"})
    run_git(origin, "update-ref", "refs/heads/main", "refs/pull/7/head~1")
    client.workspace_create(pr=7).check()
    repo.git("fetch", "-q", "origin")
    assert has_run_setup(client.workspace_create(base="origin/main"))


def test_every_agent_in_untrusted_worktree_gets_distrust(repo, home, client, publish_pull_request):
    publish_pull_request({"src/.mcp.json": "{}", "src/d.txt": "d"})
    expected = {"settings_paths": ["src/.mcp.json"]}
    first = client.exec(["true"], pr=7, branch="pr7")
    assert get_distrust(home, first) == expected
    assert get_distrust(home, client.exec(["true"], cwd=f"{first.cwd}/src")) == expected
    client.workspace_archive("pr7").check()
    assert get_distrust(home, client.exec(["true"], workspace="pr7")) == expected
    assert get_distrust(home, client.exec(["true"], base="pr7", trust=True)) is None
    client.workspace_create(branch="other").check()
    other = client.exec(["git", "merge", "pr7"], workspace="other").check()
    assert get_distrust(home, other) is None
    assert get_distrust(home, client.exec(["true"], workspace="other")) == expected
    repo.git("merge", "-q", "pr7")
    assert get_distrust(home, client.exec(["true"], workspace="pr7")) is None


@pytest.mark.parametrize(
    ("files", "links", "expected"),
    [
        ({"a.txt": "changed"}, {}, []),
        ({"shared/settings.json": "changed"}, {}, [".gemini"]),
        ({"scripts/hook.json": "changed"}, {}, [".gemini"]),
        ({"evil/settings.json": "new"}, {"alias": "evil"}, [".gemini"]),
        ({"evil/config.toml": "new"}, {".codex": "evil"}, [".codex"]),
    ],
)
def test_settings_paths_follow_symlinks(
    repo, home, client, publish_pull_request, files, links, expected
):
    write_files(repo.path, {"shared/settings.json": "{}", "scripts/hook.json": "{}"})
    for name, target in ((".gemini", "alias"), ("alias", "shared"), ("shared/x", "../scripts")):
        (repo.path / name).symlink_to(target)
    repo.git("add", ".gemini", "alias", "shared", "scripts")
    repo.git("commit", "-qm", "Link settings")
    publish_pull_request(files, links)
    assert get_distrust(home, client.exec(["true"], pr=7)).get("settings_paths", []) == expected


def test_empty_marker_alone_makes_worktree_untrusted(repo, home, client, publish_pull_request):
    """An empty marker, with no registry and no stored distrust, is what version 1 wrote."""
    repo.git("fetch", "-q", publish_pull_request({"install.sh": "true\n"}), "refs/pull/7/head:pr7")
    agent = client.run("say one", "scripted", branch="pr7").check()
    (repo.path / ".git/worktrees" / agent.workspace_id / "corral-untrusted").touch()
    assert not has_run_setup(client.workspace_create(base=agent.start_commit))
    assert get_distrust(home, client.send(agent.agent_id, "say two").check()) == {}
    client.workspace_archive(agent.workspace_id).check()
    next(home.path.glob("archives/*/git/*/corral-untrusted")).write_text("")
    assert not has_run_setup(client.workspace_create(branch="pr7"))


def test_untrusted_files_do_not_run_as_hooks_or_filters(
    repo, client, publish_pull_request, tmp_path
):
    script = f"#!/bin/sh\ntouch {tmp_path}/ran\ncat\n"
    origin = publish_pull_request(
        {".gitattributes": "z.txt filter=tool\n", "tool": script, "z.txt": "z"}
    )
    hooks = {f"hooks/{name}": script for name in ("reference-transaction", "post-index-change")}
    write_files(origin, hooks)
    for name in hooks:
        (origin / name).chmod(0o755)
    run_git(origin, "update-ref", "refs/pull/7/head", commit_files(origin, hooks))
    repo.git("config", "core.hooksPath", "hooks")
    for name in ("clean", "smudge"):
        repo.git("config", f"filter.tool.{name}", "sh tool")
    first = client.workspace_create(pr=7, branch="pr7").check()
    client.workspace_create(cwd=first.cwd, worktree=True).check()
    shutil.copy(f"{first.cwd}/a.txt", f"{first.cwd}/z.txt")
    assert [file.path for file in client.workspace_diff("pr7").files] == ["z.txt"]
    assert not (tmp_path / "ran").exists()


def test_distrust_of_rewritten_commits_survives_removal(repo, client, publish_pull_request):
    publish_pull_request({"install.sh": "true\n"})
    first = client.workspace_create(pr=7, branch="pr7").check()
    run_git(first.cwd, "reset", "--soft", "main")
    run_git(first.cwd, "commit", "-qm", "Squash")
    repo.git("branch", "copy", "pr7")
    client.workspace_rm("pr7").check()
    assert not has_run_setup(client.workspace_create(base="copy"))
