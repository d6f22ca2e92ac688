"""Drives a real agent through the public Client, and reads the conformance table in the docs."""

import json
import os
import re
import socket
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from corral import Client
from tests.support.processes import wait_until

PROVIDERS_DOC = Path(__file__).parents[2] / "docs/providers.md"
COVERED_ROWS: set[str] = set()
# Writes its pid to `tool`, and waits for the file `finish`. `touch` makes every agent ask for
# permission. Codex lets a command outlive an interrupt only if it has run briefly.
GATED_COMMAND = "touch x; sleep 0.3; echo $$ >tool; until [ -e finish ]; do sleep 0.05; done"
MCP_SERVER = """
import json, sys
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                   "serverInfo": {"name": "m", "version": "1"}},
    "tools/list": {"tools": [{"name": "poke", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "poked"}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = results.get(request["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def is_isolated():
    return "ISOLATED" in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]


@cache
def read_conformance_table() -> dict[str, dict[str, str]]:
    """The conformance table, by row and agent."""
    lines = re.search(r"^\| check .*?\n\n", PROVIDERS_DOC.read_text(), re.MULTILINE | re.DOTALL)[0]
    (_, *agents), _, *rows = (
        re.split(r" *\| *", line)[1:-1] for line in lines.strip().splitlines()
    )
    return {row: dict(zip(agents, cells, strict=True)) for row, *cells in rows}


def mark_rows_covered(*rows):
    """Record which rows of the conformance table the decorated test checks."""
    COVERED_ROWS.update(rows)
    return lambda test: test


def build_call(tool, **arguments):
    return f"CALL {tool} {json.dumps(arguments)}"


def build_hooks(**commands):
    return {
        event: [{"hooks": [{"type": "command", "command": command}]}]
        for event, command in commands.items()
    }


def select_agents(*agents):
    return pytest.mark.parametrize("agent", agents, indirect=True)


native_agents = select_agents("claude", "codex")


@dataclass
class RealAgent:
    name: str
    env: dict[str, str]
    client: Client
    cwd: Path
    id: str = ""

    def has_capability(self, row):
        """Whether the table has "yes" in `row`. Otherwise tests assert the stated limitation."""
        return read_conformance_table()[row][self.name] == "yes"

    def run(self, prompt, permissions="allow", **options):
        options |= {"cwd": self.cwd, "env": self.env, "permissions": permissions}
        operation = self.client.run(prompt, self.name, **options)
        self.id = operation.agent_id
        return operation

    def create(self, permissions="allow", **options):
        options |= {"cwd": self.cwd, "env": self.env, "permissions": permissions}
        self.id = self.client.create(self.name, **options).check().agent_id

    def send(self, prompt, **options):
        return self.client.send(self.id, prompt, env=self.env, **options)

    def start_turn(self, prompt, key):
        """Return as soon as the prompt has been written."""
        self.send(prompt, key=key, wait=False)
        wait_until(lambda: key in [event.key for event in self.get_events("turn_started")], key)

    def show(self):
        return self.client.show(self.id)

    def get_events(self, *types):
        return [event for event in self.client.logs(self.id) if event.type in types]

    def get_text(self):
        return "".join(event.text for event in self.get_events("text"))

    def wait_for_pid(self, name):
        path = self.cwd / name
        return int(wait_until(lambda: path.exists() and path.read_text(), f"a pid in {name}"))
