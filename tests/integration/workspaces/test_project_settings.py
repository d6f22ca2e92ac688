"""corral.toml, and pull requests, to which it does not apply."""

import http.server
import os
import threading
from pathlib import Path

import pytest

from tests.integration.workspaces.repository import commit_files, run_git, write_files
from tests.support.processes import DEADLINE_S, is_alive


def read_script_log(client, agent, script):
    return "".join(event.text for event in client.logs(agent) if event.kind == script)


def test_copy_and_setup_finish_before_agent_starts(repo, client, scripted, gate):
    write_files(repo.path, {"real.env": "KEY=1\n", "build/cache/x": "x", "one.local": "1"})
    (repo.path / ".env").symlink_to("real.env")
    setup = ["cat .env; echo $WHO >&2", str(gate), 'echo "$CORRAL_PROJECT" >ready']
    repo.configure(copy=[".env", "build", "*.local", "absent"], setup=setup)
    prompt = "sh cat ready build/cache/x one.local"
    client.run(prompt, "scripted", worktree=True, key="k", wait=False, env={"WHO": "caller"})
    gate.wait_until_reached()
    assert scripted.read_agent_pids() == []
    gate.open()
    operation = client.wait("k").check()
    assert operation.text.strip() == f"{repo.path}\nx1"
    assert read_script_log(client, operation.agent_id, "setup") == "KEY=1\ncaller\n"


def test_failed_setup_runs_teardown_and_starts_no_agent(repo, home, client, scripted, tmp_path):
    repo.configure(setup="echo no network\nfalse\ntrue", teardown=f"touch {tmp_path}/torn")
    failed = client.run("hi", "scripted", worktree=True)
    assert failed.error.code == "workspace_setup_failed"
    assert failed.error.message.endswith("exited with status 1.\nno network")
    assert (scripted.read_agent_pids(), (tmp_path / "torn").exists()) == ([], True)
    repo.assert_pristine(home)


@pytest.mark.parametrize("expected_result", ["canceled", "timed_out"])
def test_cancel_or_timeout_terminates_setup_and_skips_teardown(
    repo, home, client, gate, tmp_path, expected_result
):
    repo.configure(setup=f"trap '' TERM; {gate}", teardown=f"touch {tmp_path}/torn")
    timeout = DEADLINE_S if expected_result == "timed_out" else None
    client.run("hi", "scripted", worktree=True, key="k", wait=False, timeout=timeout)
    script = gate.wait_until_reached()
    operation = client.wait("k") if timeout else client.cancel("k")
    assert (operation.outcome, operation.result, is_alive(script)) == (
        "settled",
        expected_result,
        False,
    )
    repo.assert_pristine(home)
    assert not (tmp_path / "torn").exists()


def test_failed_teardown_does_not_prevent_archive(repo, client):
    repo.configure(teardown="echo $WHO; cat a.txt; exit 4")
    run = client.run("hi", "scripted", worktree=True, archive=True, env={"WHO": "caller"}).check()
    assert read_script_log(client, run.agent_id, "teardown") == "caller\na\n"
    assert "exited with status 4" in run.notes[0]
    assert (run.worktree_archived, os.path.exists(run.cwd)) == (True, False)


def test_script_over_output_limit_is_terminated(repo, client):
    repo.configure(setup="yes")
    assert "more than 100 MiB" in client.workspace_create(worktree=True).error.message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[worktree]\nsetpu = 'x'", "unknown key 'setpu'"),
        (b"setup = 'x'", "unknown key 'setup'"),
        (b"[worktree]\nsetup = 3", "must be a string"),
        (b"[worktree]\ncopy = ['../secret']", "not a path below"),
        (b"[worktree]\ncopy = ['/etc']", "not a path below"),
        (b"[worktree\n", "line 1"),
        ("[worktree]".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_corral_toml_fails_with_cause_and_creates_nothing(repo, home, content, cause):
    write_files(repo.path, {"corral.toml": content})
    message = home.json("workspace", "create", "--worktree", code=2)["error"]["message"]
    assert "corral.toml" in message
    assert cause in message
    repo.assert_pristine(home)


def test_corral_toml_with_bom_and_crlf_is_accepted(repo, client):
    write_files(
        repo.path, {"corral.toml": '\ufeff[worktree]\r\nsetup = """\r\necho a\r\necho b\r\n"""\r\n'}
    )
    assert client.workspace_create(worktree=True).check().text == "a\nb\n"


@pytest.fixture
def pull_request(repo, tmp_path):
    """Number 7 of `origin`. It brings a corral.toml, a hook and a link of its own."""
    run_git(tmp_path, "clone", "-q", repo.path, "fork")
    run_git(tmp_path, "init", "-q", "--bare", "origin.git")
    fork = tmp_path / "fork"
    write_files(fork, {"hooks/post-checkout": f"#!/bin/sh\ntouch {tmp_path}/hook-ran\n"})
    (fork / "hooks/post-checkout").chmod(0o755)
    (fork / "local").symlink_to(tmp_path)
    run_git(fork, "add", ".")
    head = commit_files(fork, {"corral.toml": "[worktree]\nsetup = 'touch theirs'\n"})
    run_git(fork, "push", "-q", tmp_path / "origin.git", "HEAD:refs/pull/7/head")
    repo.git("remote", "add", "origin", tmp_path / "origin.git")
    repo.git("config", "core.hooksPath", "hooks")
    write_files(repo.path, {".env": "secret", "local/secret": "secret"})
    repo.configure(copy=[".env"], setup="touch ours")
    return head


def test_untrusted_pull_request_gets_no_copy_setup_or_hook(pull_request, repo, client, tmp_path):
    creation = client.workspace_create(pr=7).check()
    derived = client.workspace_create(cwd=creation.cwd, worktree=True).check()
    for operation in (creation, derived):
        assert run_git(operation.cwd, "rev-parse", "HEAD") == pull_request
        assert run_git(operation.cwd, "status", "--porcelain", "--ignored") == ""
        assert "--trust" in operation.notes[0]
    assert not (tmp_path / "hook-ran").exists()
    assert set(repo.list_refs()) == {"main", creation.branch, derived.branch}


def test_trusted_pull_request_uses_settings_of_user_checkout(pull_request, client):
    names = os.listdir(client.workspace_create(pr=7, trust=True).check().cwd)
    assert {".env", "ours", "theirs"} & set(names) == {".env", "ours"}


def test_copy_through_symlink_out_of_worktree_fails(pull_request, repo, client, tmp_path):
    repo.configure(copy=["local/secret"])
    assert "symbolic link" in client.workspace_create(pr=7, trust=True).error.message
    assert not (tmp_path / "secret").exists()


def test_missing_pull_request_fails_and_leaves_nothing(pull_request, repo, home, client):
    assert "pull request 8 from origin" in client.workspace_create(pr=8).error.message
    repo.assert_pristine(home)


def test_fetch_that_needs_password_fails_without_prompt(repo, client, tmp_path):
    class UnauthorizedHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.end_headers()

    askpass = Path(tmp_path, "dialog")
    askpass.write_text("#!/bin/sh\nsleep 600\n")
    askpass.chmod(0o755)
    with http.server.HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        repo.git("remote", "add", "origin", f"http://127.0.0.1:{server.server_port}/r.git")
        env = {"GIT_ASKPASS": str(askpass), "SSH_ASKPASS": str(askpass), "no_proxy": "*"}
        failed = client.workspace_create(pr=1, env=env)
        server.shutdown()
    assert "could not read Username" in failed.error.message
