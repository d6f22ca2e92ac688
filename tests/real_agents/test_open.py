"""`corral open` starts each agent's real interactive program, in a pseudo-terminal."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import termios
import time
from pathlib import Path

import pytest

from tests.integration.workspaces.repository import Repository, commit_files, run_git
from tests.real_agents.agent_env import DUMMY_KEY, write_file
from tests.real_agents.harness import build_hooks, mark_rows_covered
from tests.support.processes import wait_until

# Replies to the queries that a program may send to its terminal before it draws anything.
TERMINAL_REPLIES = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?62c"}
# A program may draw one word in pieces, with these between them.
CONTROL_SEQUENCE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\].*?(?:\x07|\x1b\\)")


class Terminal:
    def __init__(self, home, agent):
        self._fd, child_fd = pty.openpty()
        fcntl.ioctl(child_fd, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
        stdio = dict.fromkeys(("stdin", "stdout", "stderr"), child_fd)
        env = agent.env | {"TERM": "xterm-256color"}
        self._process = home.spawn("open", agent.id, env=env, start_new_session=True, **stdio)
        os.close(child_fd)
        self.output = b""

    def wait_for_text(self, text):
        def has_text():
            while select.select([self._fd], [], [], 0)[0]:
                self.output += (data := os.read(self._fd, 1 << 16))
                for query, reply in TERMINAL_REPLIES.items():
                    os.write(self._fd, reply * data.count(query))
            return text.encode() in CONTROL_SEQUENCE.sub(b"", self.output)

        wait_until(has_text, f"{text!r} on the terminal", 60)

    def press_enter(self):
        time.sleep(0.5)  # the programs ignore a key right after a paste or a change of dialog
        os.write(self._fd, b"\r")
        time.sleep(0.5)

    def request_history(self):
        os.write(self._fd, b"\x1b[200~HISTORY\x1b[201~")
        self.wait_for_text("HISTORY")
        self.press_enter()
        self.wait_for_text('"SAY')  # in the model's reply

    def close(self):
        print(self.output.decode(errors="replace"))  # pytest shows it if the test has failed
        os.killpg(self._process.pid, signal.SIGTERM)
        os.close(self._fd)
        self._process.wait()


def skip_first_run_dialogs(agent):
    user_home = Path(agent.env["HOME"])
    if agent.name == "claude":
        settings = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [DUMMY_KEY]},
            "projects": {str(agent.cwd): {"hasTrustDialogAccepted": True}},
        }
        write_file(user_home / ".claude.json", settings)
    elif agent.name == "codex":
        with (user_home / ".codex/config.toml").open("a") as config:
            config.write(f'[projects.{json.dumps(str(agent.cwd))}]\ntrust_level = "trusted"\n')
    elif agent.name == "gemini":
        agent.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"


@mark_rows_covered("`corral open`")
def test_send_knows_what_was_said_in_the_opened_program(agent, home):
    skip_first_run_dialogs(agent)
    agent.run("SAY firstanswer", keep=True).check()
    if not agent.has_capability("`corral open`"):
        refused = home.cli("open", agent.id)
        assert (refused.code, agent.show().status) == (2, "idle")
        assert "no interactive program" in refused.stderr
        return
    with contextlib.closing(Terminal(home, agent)) as terminal:
        if agent.name == "copilot":
            terminal.wait_for_text("Confirm folder trust")
            terminal.press_enter()
        terminal.wait_for_text("firstanswer")
        terminal.request_history()
    assert '["SAY firstanswer", "HISTORY"]' in agent.send("HISTORY").check().text


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("name", ["claude", "codex"])
def test_program_loads_settings_only_if_trusted(prepare_agent, home, model, name, trust):
    marker, origin = home.root / "marker", home.root / "origin"
    skill = "---\nname: their-skill\ndescription: text\n---\nbody\n"
    files = {
        ".claude/settings.json": json.dumps({"hooks": build_hooks(SessionStart=f"touch {marker}")}),
        ".claude/skills/their-skill/SKILL.md": skill,
        ".agents/skills/their-skill/SKILL.md": skill,
        ".codex/config.toml": f'[mcp_servers.s]\ncommand = "touch"\nargs = ["{marker}"]\n',
    }
    Repository(home.work).git("remote", "add", "origin", origin)
    run_git(home.root, "clone", "-q", home.work, origin)
    run_git(origin, "update-ref", "refs/pull/7/head", commit_files(origin, files))
    agent = prepare_agent(name)
    skip_first_run_dialogs(agent)  # a worktree inherits the main checkout's trust
    agent.run("SAY firstanswer", pr=7, trust=trust, model="plain").check()
    marker.unlink(missing_ok=True)
    with contextlib.closing(Terminal(home, agent)) as terminal:
        if name == "codex" and not trust:
            terminal.wait_for_text("restricted")
            terminal.press_enter()
        terminal.wait_for_text("firstanswer")
        terminal.request_history()
    assert (marker.exists(), model.has_received("- their-skill")) == (trust, trust)
