"""Generates docs/top.svg: the dashboard, showing scripted agents in a scratch home."""

import asyncio
import json
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from corral import Client
from corral.client.passive import PassiveClient
from corral.top.app import DashboardApp
from tests.support.home import ScratchHome
from tests.support.processes import wait_until

CHECKOUT = Path(__file__).parents[1]
REPOSITORY_SETUP = r"""
printf 'def fetch(url):\n    response = session.get(url)\n    return response.json()\n' > api.py
git init -q && git add . && git -c user.name=demo -c user.email=demo@example.com commit -qm Begin
"""
TIMEOUT_FIX_STEPS = r"""
say fetch() waits for ever when the server hangs.
tool Read api.py
sh sed -i 's/get(url)/get(url, timeout=10)\n    response.raise_for_status()/' api.py
tool Edit api.py
say It now gives up after 10 s. Running the tests.
open-tool pytest tests/test_api.py
sleep 300
"""
# The key, its parent, the provider's name, the cost, and the steps of the scripted agent.
AGENT_SPECS = [
    ("timeouts", "nightly", "claude", 0.42, TIMEOUT_FIX_STEPS),
    ("docs", "nightly", "codex", 0.11, "say Done."),
    ("upgrade", "nightly", "claude", 1.27, "open-tool spawn_agents\nsleep 300"),
    ("database", "upgrade", "codex", 0.35, "open-tool Edit db/models.py\nsleep 300"),
    ("web", "upgrade", "gemini", 0.18, "ask"),
    ("commands", "upgrade", "claude", 0.23, "say Done."),
    ("flaky-test", "nightly", "opencode", 0.64, "open-tool pytest -x --count 50\nsleep 300"),
]


def _start_agent(
    home: ScratchHome, key: str, parent: str, provider: str, cost_usd: float, steps: str
) -> None:
    state_directory = home.root / key
    state_directory.mkdir()
    cost = json.dumps(
        {"sessionUpdate": "usage_update", "cost": {"amount": cost_usd, "currency": "USD"}}
    )
    (state_directory / "on-session-prompt").write_text(f"update {cost}\n{steps}")
    agent = CHECKOUT / "tests/support/scripted_agent.py"
    home.add_provider(provider, [sys.executable, str(agent), str(state_directory)])
    options = ("--key", key, "--parent", parent, "--worktree", "--branch", key, "--detach")
    home.json("run", "-p", provider, *options, "Add a timeout to every request")
    wait_until((state_directory / "received.jsonl").exists)


async def _capture_screenshot(home: ScratchHome) -> str:
    async with (
        PassiveClient(home.path) as client,
        DashboardApp(client).run_test(size=(112, 24)) as pilot,
    ):
        await pilot.pause(3)
        await pilot.press("down")
        await pilot.pause(3)
        return pilot.app.export_screenshot()


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, closing(ScratchHome(Path(directory))) as home:
        with Client(home.path) as client:
            client.exec(["sh", "-ec", REPOSITORY_SETUP], cwd=home.work, archive=True).check()
            client.group("nightly")
        for agent_spec in AGENT_SPECS:
            _start_agent(home, *agent_spec)
        svg = asyncio.run(_capture_screenshot(home))
    # An SVG image embedded in Markdown cannot load web fonts.
    (CHECKOUT / "docs/top.svg").write_text(re.sub(r"\s*@font-face \{[^}]*\}", "", svg))


if __name__ == "__main__":
    main()
