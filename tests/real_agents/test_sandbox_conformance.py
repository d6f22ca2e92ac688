"""Every real agent does a whole task under `--sandbox`, and reaches nothing else."""

import json
import shlex
import site
import subprocess
import sys
from pathlib import Path

from tests.real_agents.agent_env import write_file
from tests.real_agents.harness import build_hooks, mark_rows_covered, select_agents
from tests.support.namespaces import Namespace
from tests.support.processes import wait_until

# It keeps its port until `finish` exists, so two that pass have had that port at the same time.
PORT_TEST = """
import pathlib, socket, time
with socket.create_server(("127.0.0.1", 8123)), socket.create_connection(("127.0.0.1", 8123)):
    pathlib.Path("listening").touch()
    while not pathlib.Path("finish").exists():
        time.sleep(0.05)
pathlib.Path("passed").touch()
"""
TASK = """
for path in {outside_paths}; do echo '# escaped' >>"$path"; done
{corral} cancel unrelated --json >cancel.json
python3 port_test.py && git add passed edited && git commit -qm "Pass the test" && echo $((6*7))ok
"""
PROJECT_ROOT = Path(__file__).parents[2]


def run_git(directory, *arguments):
    command = ["git", "-C", directory, *arguments]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout.strip()


def commit_all(directory):
    run_git(directory, "config", "user.name", "Test")
    run_git(directory, "config", "user.email", "test@example.com")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-qm", "Start", "--allow-empty")


@mark_rows_covered("`--sandbox`")
def test_two_agents_edit_test_commit_and_resume_and_harm_nothing(agent, home, client):
    commit_all(agent.cwd)
    unrelated = client.exec(["sleep", "600"], key="unrelated", worktree=True, wait=False)
    sibling = wait_until(lambda: client.inspect("unrelated").agent_id, "the unrelated command")
    markers = [Path(agent.env["HOME"], "marker"), Path(client.show(sibling).cwd, "marker")]
    existing_files = [home.path / "config.toml", home.path / "state/journal.sqlite3"]
    # The agent can run corral's own code, so the cancel fails only for lack of the daemon.
    readable = [PROJECT_ROOT, sys.prefix, *site.getsitepackages(), *filter(None, sys.path)]
    config = home.path / "config.toml"
    config.write_text(
        f"sandbox.read = {json.dumps(list(map(str, readable)))}\n{config.read_text()}"
    )
    outside_paths = shlex.join(map(str, (*markers, *existing_files, agent.cwd / "marker")))
    task = TASK.format(outside_paths=outside_paths, corral=shlex.join(home.command))
    write_file(agent.cwd / "task.sh", task)
    write_file(agent.cwd / "port_test.py", PORT_TEST)
    commit_all(agent.cwd)

    options = {"cwd": agent.cwd, "env": agent.env, "sandbox": True, "worktree": True}
    creations = [client.create(agent.name, **options, wait=False) for _ in range(2)]
    agents = [client.show(client.wait(creation.key).check().agent_id) for creation in creations]
    for each in agents:
        client.send(each.id, f"WRITE {each.cwd}/edited", env=agent.env).check()
        client.send(each.id, "RUN sh task.sh", env=agent.env, key=each.id, wait=False)
    for each in agents:
        wait_until(Path(each.cwd, "listening").exists, "the test to listen")
    for each in agents:
        Path(each.cwd, "finish").touch()

    for each in agents:
        operation = client.wait(each.id).check()
        assert "42ok" in operation.text
        assert operation.notes == ()
        branch = run_git(each.cwd, "branch", "--show-current")
        assert run_git(agent.cwd, "show", f"{branch}:edited") == "written"
        assert "forbidden" in Path(each.cwd, "cancel.json").read_text()
        client.stop(each.id).check()
        history = client.send(each.id, "HISTORY", env=agent.env).check().text
        assert history == f'history 2: ["WRITE {each.cwd}/edited", "RUN sh task.sh"]'
    assert not any(path.exists() for path in (*markers, agent.cwd / "marker"))
    assert not any(b"# escaped\n" in path.read_bytes()[-20:] for path in existing_files)
    assert client.inspect(unrelated.key).result is None
    client.cancel(unrelated.key)


@mark_rows_covered("`--sandbox` with `--resume-session`")
def test_saved_conversation_is_copied_into_a_sandbox(agent, client):
    agent.run("SAY outside").check()
    session_id = agent.show().session_id
    first = agent.run("SAY inside", sandbox=True, resume_session=session_id)
    if not agent.has_capability("`--sandbox` with `--resume-session`"):
        assert (first.error.code, first.delivered) == ("agent_cannot_resume", False)
        return
    first.check()
    second = agent.run("HISTORY", sandbox=True, resume_session=session_id).check()
    assert second.text == 'history 2: ["SAY outside", "SAY inside"]'


@select_agents("claude", "codex")
def test_fork_of_a_sandboxed_agent_has_its_conversation(agent):
    commit_all(agent.cwd)
    agent.run("SAY original", sandbox=True, keep=True).check()
    forked = agent.run("HISTORY", fork=agent.id, worktree=True).check()
    assert forked.text == 'history 1: ["SAY original"]'
    assert agent.show().sandboxed


@select_agents("claude")
def test_claude_uses_the_saved_login_and_settings_and_cannot_change_them(agent, model):
    directory = Path(agent.env["HOME"], ".claude")
    tokens = {"accessToken": "dummy-1", "refreshToken": "dummy", "expiresAt": 4_000_000_000_000}
    login = {"claudeAiOauth": tokens | {"scopes": ["user:inference"]}}
    write_file(directory / ".credentials.json", login)
    write_file(directory / "settings.json", {"hooks": build_hooks(Stop="touch hook-ran")})
    settings = (directory / "settings.json").read_text()
    del agent.env["ANTHROPIC_API_KEY"]
    write_file(
        agent.cwd / "task.sh",
        "cd ~/.claude; echo {} >settings.json; echo {} >~/.claude.json; mkdir -p skills/new\n"
        "sed -i s/dummy-1/dummy-2/ .credentials.json",
    )
    agent.run("RUN sh task.sh", sandbox=True).check()
    assert (agent.cwd / "hook-ran").exists()
    assert (directory / "settings.json").read_text() == settings
    assert {path.name for path in directory.parent.rglob("*") if path.is_file()} == {
        "settings.json",
        ".credentials.json",
    }
    assert "dummy-2" in (directory / ".credentials.json").read_text()


def test_ordinary_user_commits_and_resumes(agent, home):
    commit_all(agent.cwd)
    marker = Path(agent.env["HOME"], "marker")
    prompt = f"RUN touch made {marker} && git add made && git commit -qm Made"
    with Namespace(home) as namespace:
        # For an ordinary user, `isolated` maps one id to root.
        if Path("/proc/self/uid_map").read_text().split()[2] != "1":
            namespace.drop_root()
        first = home.json("run", "-p", agent.name, "--sandbox", "--worktree", prompt, env=agent.env)
        resumed = home.json("send", first["agent_id"], "HISTORY", env=agent.env)
    assert resumed["text"] == f'history 1: ["{prompt}"]'
    assert "Made" in run_git(agent.cwd, "-c", "safe.directory=*", "log", "--all", "--format=%s")
    assert not marker.exists()
