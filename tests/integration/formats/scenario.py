"""Work in every state, requested from whichever build of corral runs this module.

Usage: python -m tests.integration.formats.scenario ROOT [--crash]

It leaves the daemons and their turns running. With --crash it also creates unknown outcomes, and
then kills the daemons.
"""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

from tests.integration.formats.deployment import Deployment, open_gate
from tests.support.processes import kill_together, wait_until

LONG_DURATION = 10 * 365 * 86400  # the most that a request accepts
ENV = {"FIXTURE_VARIABLE": "fixture-value"}
LIMITS = {
    "timeout": LONG_DURATION,
    "deadline": "2100-01-01T00:00:00Z",
    "idle_timeout": LONG_DURATION,
    "start_timeout": 601,
    "stall_timeout": 3602,
    "permission_timeout": 3603,
}
AGENT_OPTIONS = {"permissions": "edits", "model": "priced"}
PROMPT_OPTIONS = {
    "input": {"number": 1},
    "memory": ["remembered"],
    "wake_context": {"cause": "timer"},
    "verify": "true",
}
TOKENS = {"inputTokens": 1000, "outputTokens": 50, "cachedReadTokens": 400, "cachedWriteTokens": 9}
END_WITH_USAGE = f"end end_turn {json.dumps({'usage': TOKENS})}"
EDIT_FILES = """
echo committed >committed; git add committed; git commit -qm work
echo staged >staged; git add staged; echo modified >modified
echo untracked >untracked; echo ignored >file.ignored; ln -s untracked link; chmod +x untracked
"""


def format_update(kind, **fields):
    return f"update {json.dumps({'sessionUpdate': kind, **fields})}"


def format_request(method, session_id, **params):
    frame = {"jsonrpc": "2.0", "id": method, "method": method}
    return f"raw {json.dumps(frame | {'params': {'sessionId': session_id, **params}})}\\n"


def join_hub(deployment):
    call, root = deployment.call, deployment.root
    call("hub_listen", "tcp://127.0.0.1:0")
    grant = {"max_permissions": "allow", "allow_exec": True}
    call("hub_join", call("hub_invite", "builder"), home="host", root=str(root / "work"), **grant)
    (root / "client-token").write_text(call("hub_invite", "program", client=True))
    call("hub_invite", "reader", client=True, read_only=True, expires=LONG_DURATION)
    call("hub_join", call("hub_invite", "former"), home="former", root=str(root / "work"))
    call("hub_revoke", "former")
    wait_until(lambda: not call("hub_status", home="former")["membership"], "the revocation")
    call("daemon_stop", home="former")


def create_archives(deployment):
    """`gc` compacts the first, and the directory of the last was deleted before its archive."""
    for branch in ("compacted", "archived", "deleted"):
        location = {"cwd": "repository", "branch": branch}
        edit = deployment.record(
            "exec", ["sh", "-ec", EDIT_FILES], key=f"edit-{branch}", **location
        )
        if branch == "deleted":
            deployment.call("exec", ["rm", "-r", edit["cwd"]], key="delete-directory")
        deployment.record("workspace_archive", branch, key=f"archive-{branch}", env=ENV)
        if branch == "compacted":
            deployment.call("gc", older_than=0)


def run_requests(deployment, prefix, **target):
    """One settled request of each kind, so that every field of a fingerprint is used."""

    def record(method, *args, key, **kwargs):
        return deployment.record(method, *args, key=f"{prefix}-{key}", **target, **kwargs)

    prompt = f"{prefix}\nsay answer\n{END_WITH_USAGE}"
    worktree = {"cwd": "repository", "branch": f"{prefix}-run", "base": "main", "archive": True}
    options = AGENT_OPTIONS | PROMPT_OPTIONS | LIMITS | {"env": ENV}
    record("run", f"say {prefix}", "scripted", key="run")
    record("run", f"say {prefix} env\nenv FIXTURE_VARIABLE", "scripted", key="run-env", env=ENV)
    session = {"resume_session": f"{prefix}-run", "delegate": True}
    record("run", prompt, "scripted", key="run-all", budget=5, **session, **options, **worktree)
    record("exec", ["echo", "output"], key="exec")
    record("exec", ["printenv", "FIXTURE_VARIABLE"], key="exec-env", env=ENV, verify="true")

    names = {"title": f"{prefix}-agent", "creation_key": f"{prefix}-creation"}
    options = AGENT_OPTIONS | {"resume_session": f"{prefix}-create", "mode": "llm", "env": ENV}
    agent = record("create", "scripted", key="create", **names, **options)["agent_id"]
    options = PROMPT_OPTIONS | {"message_id": f"{prefix}-message", "permissions": "deny"}
    record("send", agent, f"send {prompt}", key="send", env=ENV, **options)
    record("send", f"{prefix}-agent", f"second {prompt}", key="send-by-title")
    for action in ("interrupt", "stop", "archive"):
        record(action, agent, key=action)

    branch = f"{prefix}-workspace"
    pull_request = {"cwd": "repository", "branch": branch, "pr": 7, "trust": True}
    record("workspace_create", key="workspace", env=ENV, **pull_request)
    record("workspace_archive", branch, key="workspace-archive")
    record("workspace_restore", branch, key="workspace-restore", env=ENV)
    record("exec", ["true"], key="exec-in-workspace", workspace=branch)
    record("workspace_create", key="directory", cwd="remote")


def run_batch(deployment):
    Path("batch.toml").write_text(
        'defaults.provider = "scripted"\n'
        '[[task]]\nid = "first"\nprompt = "say first task"\n'
        '[[task]]\nid = "second"\nprompt = "say second task"\nafter = ["first"]\n'
        'env = {FIXTURE_VARIABLE = "fixture-value"}\n'
    )
    for options in ({}, {"key": "named-batch", "cwd": "repository", "env": ENV}):
        tasks = deployment.record("batch", "batch.toml", **options)
        assert [task["result"] for task in tasks] == ["succeeded"] * 2, tasks


def run_failures(deployment):
    record, call = deployment.record, deployment.call
    record("run", "error -32603 broken", "scripted", key="failed", expected="failed")
    record("exec", ["sh", "-c", "echo error >&2; exit 3"], key="exit-3", expected="failed")
    record("exec", ["sleep", "60"], key="timed-out", timeout=1, expected="timed_out")
    record("run", "ask", "scripted", key="denied", permissions="deny", wait=False)
    call("wait", "denied")
    budget = {"model": "priced", "budget": 0.0001, "expected": "over_budget"}
    record("run", END_WITH_USAGE, "scripted", key="over-budget", **budget)
    call("run", "never delivered", "missing", key="not-started", cwd="repository", worktree=True)
    call("cancel", "fenced-before-use")
    call("group", "group", cwd=os.getcwd(), timeout=LONG_DURATION, budget=9)
    record("exec", ["gate", "canceled"], key="canceled", parent="group", wait=False)
    deployment.wait_for_gate("canceled")
    call("cancel", "group")
    record("create", "scripted", key="shared-key", title="idle", wait=False)
    record("send", "idle", "say shared key", key="shared-key")
    record("create", "scripted", key="released")
    call("cancel", "released")
    record("run", "spawn detached\ngate interrupted", "scripted", key="interrupted", wait=False)
    deployment.wait_for_gate("interrupted")
    call("interrupt", "interrupted", key="interrupt-turn")


def start_turns(deployment):
    def start(method, *args, key, gate=True, **kwargs):
        deployment.record(method, *args, key=key, wait=False, **(LIMITS | kwargs))
        if gate:
            deployment.wait_for_gate(key)

    steps = [
        format_update("agent_thought_chunk", content={"type": "text", "text": "thinking"}),
        format_update("plan", entries=[{"content": "a", "priority": "high", "status": "pending"}]),
        format_update("token_usage", usage=TOKENS),
        "tool finished tool\nopen-tool open tool\nsay before \ngate acp\nsay after",
        END_WITH_USAGE,
    ]
    options = PROMPT_OPTIONS | {"model": "priced", "budget": 5, "env": ENV, "keep": True}
    lease = {"lease": LONG_DURATION, "renew": False}
    start("run", "\n".join(steps), "scripted", key="acp", title="busy", **options, **lease)
    queued = ("busy", f"say dequeued\n{END_WITH_USAGE}")
    start("send", *queued, key="queued", gate=False, message_id="message", env=ENV)
    start("send", *queued, key="following", gate=False, message_id="message", env=ENV)

    arguments = ["-c", "echo terminal output; gate terminal-command"]
    steps = [
        format_request("terminal/create", "terminal", command="sh", args=arguments),
        "sh until [ -e $HOME/../gates/gate-terminal-command.reached ]; do sleep 0.1; done",
        format_request("terminal/wait_for_exit", "terminal", terminalId="terminal-1"),
        "gate terminal\nsay terminal done",
    ]
    options = {"resume_session": "terminal", "permissions": "allow"}
    start("run", "\n".join(steps), "scripted", key="terminal", **options)
    path = str(Path("written").resolve())
    write = format_request("fs/write_text_file", "write", path=path, content="content")
    start(
        "run", f"{write}\ngate write\nsay written", "scripted", key="write", resume_session="write"
    )
    start("run", "ask edit", "scripted", key="permission", gate=False)
    start("run", "Run the command", "claude", key="claude", gate=False)
    start("run", "Run the command", "codex", key="codex", gate=False)
    for key in ("write", "permission", "claude", "codex"):
        deployment.wait_for_permission_request(key)

    start("run", "say verified", "scripted", key="verify", verify="echo checking; gate verify")
    start("run", "before", "command", key="command")
    start("run", "wrap this", "wrapper", key="wrapper", wake_context={"cause": "timer"})
    script = "echo before; echo error >&2; gate exec; echo after"
    start("exec", ["sh", "-c", script], key="exec", hold_input=True, env=ENV)
    start("run", "gate remote\nsay remote", "scripted", key="remote", host="builder", env=ENV)
    start("exec", ["gate", "hosted-exec"], key="hosted-exec", host="builder", parent="parent")
    prompt, target = "gate client\nsay client", {"home": "client", "host": "builder"}
    start("run", prompt, "scripted", key="client", **target)


def start_workspace_tasks(deployment):
    """An open, an archive and a rollback, each blocked in its script."""
    record = deployment.record
    options = {"cwd": "scripts", "wait": False}
    record("create", "scripted", key="setup", title="new", branch="opening", **options)
    record("send", "new", "say after setup", key="setup", wait=False)
    for branch in ("archiving", "rollback"):
        open_gate(deployment.root, f"setup-{branch}")
    record("exec", ["echo", "done"], key="teardown", branch="archiving", archive=True, **options)
    deployment.call("run", "never", "missing", key="rollback", branch="rollback", **options)
    for gate in ("setup-opening", "teardown-archiving", "teardown-rollback"):
        deployment.wait_for_gate(gate)


def create_unknown_outcomes(deployment):
    """Without a cgroup, the outcome of a turn whose keeper is killed is unknown."""
    for key in ("unknown", "resolved"):
        deployment.record("run", f"gate {key}", "scripted", key=key, wait=False)
        deployment.wait_for_gate(key)
        os.kill(deployment.call("show", key)["keeper_pid"], signal.SIGKILL)
        assert deployment.call("wait", key)["outcome"] == "unknown"
    deployment.call("resolve", "resolved", "failed")


def load_worker_identity(home_path):
    """Create the identity if it is missing. The public way needs a Temporal server.

    This is the scenario's only use of internal names, which every release must have in this module.
    """
    worker = importlib.import_module("corral.temporal.worker")
    return worker._home_id(worker.Home(home_path))


def save_listings(deployment):
    listings = {}
    for home in ("hub", "host"):
        agents = deployment.call("ls", all=True, home=home)
        operations = deployment.call("ops", limit=1000, home=home)
        listings[home] = {
            "operations": [deployment.call("inspect", op["key"], home=home) for op in operations],
            "agents": agents,
            "workspaces": deployment.call("workspace_ls", all=True, home=home),
            "usage": deployment.call("usage", home=home),
            "members": deployment.call("hub_ls", home=home),
        }
    (deployment.root / "listings.json").write_text(json.dumps(listings))


def crash_daemons(deployment):
    """The `exec` ends afterwards, so that its keeper leaves an exit record."""
    statuses = [deployment.call("daemon_status", home=home) for home in ("hub", "host")]
    kill_together([process["pid"] for status in statuses for process in status["processes"]])
    open_gate(deployment.root, "exec")
    wait_until(lambda: list(deployment.root.glob("hub/state/keepers/session-*/exit")), "the exit")


def main(root, crash):
    deployment = Deployment(root)
    os.chdir(root / "work")
    join_hub(deployment)
    create_archives(deployment)
    run_requests(deployment, "local")
    run_requests(deployment, "remote", host="builder")
    run_batch(deployment)
    run_failures(deployment)
    if crash:
        create_unknown_outcomes(deployment)
        load_worker_identity(root / "hub")
    start_turns(deployment)
    start_workspace_tasks(deployment)
    deployment.save_calls()
    save_listings(deployment)
    if crash:
        crash_daemons(deployment)


if __name__ == "__main__":
    main(Path(sys.argv[1]), crash="--crash" in sys.argv)
