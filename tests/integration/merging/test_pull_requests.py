"""`workspace push --open-pr`, with the real `gh` and a mock of GitHub."""

import shutil
import threading

import pytest

from tests.integration.workspaces.repository import REAL_GIT, run_git, write_files
from tests.support.github import MockGitHub
from tests.support.processes import find_processes, kill_together, wait_until
from tests.support.usage_steps import format_cost_step

pytestmark = pytest.mark.skipif(not shutil.which("gh"), reason="gh is not installed")
URL = "http://github.localhost/acme/app/pull/1"


@pytest.fixture(autouse=True)
def github(repo, tmp_path, monkeypatch):
    with MockGitHub(tmp_path / "github") as github:
        for name, value in github.variables.items():
            monkeypatch.setenv(name, value)
        repo.git("remote", "add", "origin", github.create_repository("acme"))
        repo.git("push", "-q", "origin", "main")
        yield github


@pytest.fixture
def worktree(client):
    return client.exec(["touch", "new.txt"], branch="work").check().cwd


def test_pull_request_has_the_task_answer_check_and_cost(github, client, cli):
    prompt = f"Add a file\nsh touch new.txt\n{format_cost_step(0.25)}\nsay The answer"
    options = {"branch": "work", "title": "--Add new.txt", "verify": "test -e new.txt"}
    client.run(prompt, "scripted", **options).check()
    result = cli("workspace", "push", "work", "--open-pr", env={"CLICOLOR_FORCE": "1"})
    assert (result.code, result.stdout) == (0, f"{URL}\n")
    (pull_request,) = github.pull_requests
    assert (pull_request["title"], pull_request["baseRefName"]) == ("--Add new.txt", "main")
    body = pull_request["body"].replace(prompt, "PROMPT")
    for expected_text in ("PROMPT", "The answer", "test -e new.txt", "$0.25"):
        assert expected_text in body


def test_long_text_fits_the_limits_of_github(github, client):
    prompt = "\U0001f600" * 200_000 + "\nsh touch new.txt; printf '\\0'\nstream 2000"
    client.run(prompt, "scripted", branch="work", title="\U0001f600" * 500).check()
    assert client.workspace_push("work", open_pr=True).check().text == URL


def test_base_is_the_branch_that_the_worktree_was_made_from(github, repo, client):
    repo.git("switch", "-qc", "develop")
    client.exec(["touch", "new.txt"], branch="work").check()
    error = client.workspace_push("work", open_pr=True, key="k").error
    assert "was pushed" in error.message and "Base ref must be a branch" in error.message
    repo.git("push", "-q", "origin", "develop")
    client.workspace_push("work", open_pr=True, key="k").check()
    assert [item["baseRefName"] for item in github.pull_requests] == ["develop"]


def test_second_push_updates_the_open_pull_request(github, worktree, client):
    client.workspace_push("work", open_pr=True).check()
    write_files(worktree, {"more.txt": "more\n"})
    assert client.workspace_push("work", open_pr=True).check().text == URL
    assert run_git(github.get_path("acme"), "show", "work:more.txt") == "more"
    assert github.create_request_count == 1


def test_only_new_commits_follow_a_closed_pull_request_with_another(github, worktree, client):
    client.workspace_push("work", open_pr=True).check()
    github.pull_requests[0]["state"] = "CLOSED"
    operation = client.workspace_push("work", open_pr=True).check()
    assert operation.text == URL and "closed" in operation.notes[-1]
    write_files(worktree, {"more.txt": "more\n"})
    assert client.workspace_push("work", open_pr=True).check().text.endswith("/pull/2")


def test_branch_of_a_fork_is_not_confused_with_one_of_the_same_name(github, repo, worktree, client):
    client.workspace_push("work", open_pr=True).check()
    repo.git("remote", "rename", "origin", "upstream")
    repo.git("remote", "add", "origin", github.create_repository("tester"))
    repo.git("config", "remote.pushDefault", "origin")
    for _ in range(2):
        assert client.workspace_push("work", open_pr=True).check().text.endswith("acme/app/pull/2")
    assert github.pull_requests[1]["headRepositoryOwner"]["login"] == "tester"


def test_error_response_after_creation_opens_no_second(github, worktree, client):
    github.on_created = lambda: 502
    assert client.workspace_push("work", open_pr=True).check().text == URL
    assert github.create_request_count == 1


@pytest.mark.parametrize("kills_job", [False, True])
def test_crash_before_the_response_opens_no_second(github, worktree, client, home, kills_job):
    may_respond = threading.Event()
    github.on_created = lambda: may_respond.wait(60) and 200
    client.workspace_push("work", open_pr=True, key="k", wait=False)
    wait_until(lambda: github.pull_requests, "the pull request")
    home.kill_daemon()
    if kills_job:
        kill_together(find_processes(home.root))
    github.pull_requests[0]["state"] = "CLOSED"  # GitHub would now accept a second
    may_respond.set()
    assert client.wait("k").check().text == URL
    assert github.create_request_count == 1


def test_bad_login_is_reported(github, worktree, client):
    error = client.workspace_push("work", open_pr=True, env={"GH_TOKEN": "expired"}).error
    assert "Bad credentials" in error.message and not github.pull_requests


def test_missing_gh_is_reported_before_the_push(github, worktree, client, tmp_path):
    (tmp_path / "git").symlink_to(REAL_GIT)
    error = client.workspace_push("work", open_pr=True, env={"PATH": str(tmp_path)}).error
    assert error.code == "command_not_found"
    assert not run_git(github.get_path("acme"), "branch", "--list", "work")
