"""Generates docs/report.png: the report of a batch of scripted agents in a scratch home."""

import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from corral import Client
from tests.support.browser import open_browser
from tests.support.home import ScratchHome
from tests.support.usage_steps import format_cost_step

CHECKOUT = Path(__file__).parents[1]
REPOSITORY_SETUP = r"""
printf 'def fetch(url):\n    response = session.get(url)\n    return response.json()\n' > api.py
printf 'def find_user(name):\n    return next(u for u in users if u.name == name)\n' > users.py
printf 'See the [guide](gide.md).\n' > README.md
echo 'echo FAILED test_leap_year: 1900 is no leap year; exit 1' > test_dates.sh
git init -q -b main && git config user.name demo && git config user.email demo@example.com
git add . && git commit -qm Begin
"""
LOOKUP_PROMPT = "Make find_user fast for a million users."
# The id, the provider's name, the prompt, further options, a turn's cost, and the agent's steps.
# A blank line separates the steps of two turns.
TASK_SPECS: list[tuple[str, str, str, dict[str, object], float, str]] = [
    (
        "timeouts",
        "claude",
        "Add a timeout to every request.",
        {"verify": "python3 -m py_compile api.py && echo '42 passed'", "merge_into": "main"},
        0.42,
        r"""sh sed -i 's/get(url)/get(url, timeout=10)\n    response.raise_for_status()/' api.py
sleep 4
say fetch() now times out after 10 s, and raises on an HTTP error.""",
    ),
    (
        "leap-year",
        "claude",
        "Fix the failing date test.",
        {"verify": "sh test_dates.sh", "attempts": 2},
        0.63,
        """sh echo 'def is_leap(year): return year % 4 == 0' > dates.py
sleep 6

sleep 5
say The test still fails in 1900, which I could not explain.""",
    ),
    (
        "links",
        "gemini",
        "Fix the broken links.",
        {"merge_into": "main"},
        0.11,
        """tool Read README.md
sleep 2
outage limit 7
sh sed -i s/gide/guide/ README.md
sleep 3
say I corrected one link.""",
    ),
    (
        "lookup-a",
        "claude",
        LOOKUP_PROMPT,
        {},
        0.64,
        r"""sh sed -i 's/next(.*/users_by_name[name]/' users.py
sleep 7
say Lookups now use a dictionary, and take constant time.""",
    ),
    (
        "lookup-b",
        "codex",
        LOOKUP_PROMPT,
        {},
        0.35,
        r"""sh sed -i '1i from functools import cache\n\n\n@cache' users.py
sleep 5
say Repeated lookups are now cached.""",
    ),
]
# Runs the scripted agent with the steps of the task whose branch is checked out.
# Its second start ends the outage.
LAUNCHER = """
state=$2/$(git branch --show-current)
test -e "$state/starts.jsonl" && touch "$state/gate-limit.open"
exec "$0" "$1" "$state"
"""


def _write_batch_file(home: ScratchHome) -> Path:
    lines = ['key = "nightly"', "budget = 5", "jobs = 3"]
    agent = str(CHECKOUT / "tests/support/scripted_agent.py")
    for task_id, provider, prompt, options, cost_usd, steps in TASK_SPECS:
        (home.root / task_id).mkdir()
        for number, turn_steps in enumerate(steps.split("\n\n"), 1):
            turn_path = home.root / task_id / f"queue-any-{number}"
            turn_path.write_text(f"{turn_steps}\n{format_cost_step(cost_usd * number)}")
        home.add_provider(provider, ["sh", "-c", LAUNCHER, sys.executable, agent, str(home.root)])
        home.configure({f"providers.{provider}.reports_cost": True})
        table = {"id": task_id, "provider": provider, "prompt": prompt, "branch": task_id}
        table_items = (table | {"worktree": True} | options).items()
        lines += ["[[task]]", *(f"{name} = {json.dumps(value)}" for name, value in table_items)]
    path = home.root / "nightly.toml"
    path.write_text("\n".join(lines))
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, closing(ScratchHome(Path(directory))) as home:
        page_path = home.root / "report.html"
        with Client(home.path) as client:
            client.exec(["sh", "-ec", REPOSITORY_SETUP], cwd=home.work, archive=True).check()
            home.json("batch", _write_batch_file(home), code=1)
            client.report("nightly", output=page_path)
        with open_browser(home.root / "browser") as browser:
            browser.load_page(page_path, width=1000)
            height = browser.evaluate("document.getElementById('tasks').offsetTop - 4")
            (CHECKOUT / "docs/report.png").write_bytes(browser.capture_screenshot(height))


if __name__ == "__main__":
    main()
