"""Controls scripted_agent.py through its state directory, and reads its logs."""

import json
import sys
import time
from pathlib import Path

from tests.support.processes import wait_until

_AGENT_PATH = Path(__file__).with_name("scripted_agent.py")


class ScriptedAgents:
    def __init__(self, state_directory):
        state_directory.mkdir()
        self.state_directory = state_directory
        self.command = [sys.executable, "-I", "-S", str(_AGENT_PATH), str(state_directory)]

    def set_hook(self, event, *steps):
        """Run `steps` at each later occurrence of `event`. With no steps, remove the hook."""
        temporary_path = self.state_directory / "hook.tmp"  # an agent must not read a partial file
        temporary_path.write_text("\n".join(steps))
        temporary_path.replace(self.state_directory / f"on-{event.replace('/', '-')}")

    def queue_turn(self, *steps):
        """Run `steps` instead of the next prompt of any conversation. Each call adds a turn."""
        (self.state_directory / f"queue-any-{time.time_ns()}").write_text("\n".join(steps))

    def wait_for_gate(self, gate):
        """Wait until an agent blocks at the step `gate NAME`."""
        wait_until(
            (self.state_directory / f"gate-{gate}.reached").exists, f"an agent to reach gate {gate}"
        )

    def open_gate(self, gate):
        (self.state_directory / f"gate-{gate}.open").touch()

    def read_messages(self, method=None):
        """Return the client's messages in order, each with the `pid` that received it."""
        return [
            message
            for message in self._read_log("received")
            if method in (None, message.get("method"))
        ]

    def read_prompts(self):
        """Return the text of each prompt, in order."""
        messages = self.read_messages("session/prompt")
        return [
            "\n".join(part.get("text", "") for part in message["params"]["prompt"])
            for message in messages
        ]

    def read_agent_pids(self):
        """Return the pid of each agent process, in order."""
        return self._read_log("starts")

    def read_child_pids(self):
        """Return the pid of each process from `spawn` or `escape`."""
        return self._read_log("children")

    def read_sigterm_pids(self):
        """Return the pid of each agent process that received SIGTERM."""
        return self._read_log("sigterms")

    def _read_log(self, name):
        path = self.state_directory / f"{name}.jsonl"
        complete_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in complete_lines]
