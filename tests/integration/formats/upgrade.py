"""Upgrade the latest release to this checkout, with work in every state. See scripts/upgrade.

The file's name keeps it out of a plain test run, since it installs packages and needs git history.
"""

import json
import subprocess
from collections import Counter

import pytest

from tests.integration.formats import checks, release
from tests.integration.formats.comparison import read_json_lines
from tests.integration.formats.deployment import open_gate
from tests.integration.formats.driver import Driver
from tests.support.processes import kill_leftovers, wait_until

pytestmark = pytest.mark.timeout(900)

# The final answer of each operation that is pending during the upgrade.
EXPECTED_TEXTS = {
    "acp": "before after",
    "queued": "dequeued",
    "following": "dequeued",
    "terminal": "terminal done",
    "write": "written",
    "permission": "allow_once",
    "claude": "done",
    "codex": (
        "Chunk ID: 65882f\nWall time: 0.0000 seconds\nProcess exited with code 0\n"
        "Original token count: 2\nOutput:\ndone"
    ),
    "verify": "verified",
    "command": "before after",
    "wrapper": "wrapped",
    "exec": "before\nafter\n",
    "remote": "remote",
    "hosted-exec": "",
    "client": "client",
    "setup": "after setup",
    "teardown": "done\n",
}
# The batches that the release begins: one loses its client, and one has a background process.
BEGUN_BATCH_KEYS = ("killed-batch", "detached-batch")
BATCH_TEMPLATE = """
key = "{key}"
defaults.provider = "scripted"
task = [
    {{id = "first", prompt = "say {key} first"}},
    {{id = "second", prompt = "gate {key}\\nsay second", after = ["first"]}},
    {{id = "third", prompt = "{key}\\nenv VARIABLE", after = ["second"], env.VARIABLE = "third"}},
]
"""


def run_command(root, *command):
    clean_command = release.build_clean_command(root, *command)
    return subprocess.check_output(clean_command, cwd=release.CHECKOUT, stdin=subprocess.DEVNULL)


def run_cli(root, home_name, *arguments):
    command = [f"CORRAL_HOME={root / home_name}", root / "venv/bin/corral", *arguments, "--json"]
    return json.loads(run_command(root, *command))


def start_batch(root, key, *options):
    """Return the command's process, once the second task has reached its gate."""
    path = root / f"work/{key}.toml"
    path.write_text(BATCH_TEMPLATE.format(key=key))
    arguments = [f"CORRAL_HOME={root / 'hub'}", root / "venv/bin/corral", "batch", path, *options]
    command = release.build_clean_command(root, *arguments)
    process = subprocess.Popen(command, cwd=path.parent, stdin=subprocess.DEVNULL)
    wait_until((root / f"gates/gate-{key}.reached").exists, f"the second task of {key}")
    return process


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The release, with the scenario's work in progress."""
    root = tmp_path_factory.mktemp("upgrade").resolve()
    python = release.install_release(release.LATEST_RELEASE, root)
    release.install_agents(root)
    try:
        run_command(root, python, "-m", "tests.integration.formats.scenario", root)
        with start_batch(root, "killed-batch") as client:
            client.kill()
        assert start_batch(root, "detached-batch", "--detach").wait() == 0
        yield root
        for home_name in ("hub", "host"):
            run_cli(root, home_name, "daemon", "stop")
    finally:
        leaked_processes = kill_leftovers(root)
    assert not leaked_processes


@pytest.fixture(scope="module")
def driver(root):
    """Upgrade as docs/operating.md says, the hub before its host, and then let all work finish."""
    python = root / "venv/bin/python"
    release.install_source(python, release.CHECKOUT)
    command = release.build_clean_command(
        root, python, "-m", "tests.integration.formats.driver", root
    )
    with Driver(command) as driver:
        # Each daemon serves requests from the new build before its own restart.
        for home_name in ("hub", "host"):
            before = driver.call("run", f"say to old {home_name}", "scripted", host="builder")
            assert before["text"] == f"to old {home_name}", before
            # A daemon without sandboxes must not run the work unconfined.
            call = {"home": "hub", "method": "exec", "args": [["touch", "unconfined"]]}
            refusal = driver.execute(call | {"kwargs": {"sandbox": True, "host": "builder"}})
            assert not (root / "work/unconfined").exists(), refusal
            old_pids = get_daemon_pids(run_cli(root, home_name, "daemon", "status"))
            new_pids = get_daemon_pids(run_cli(root, home_name, "daemon", "restart"))
            assert new_pids and new_pids.isdisjoint(old_pids)

        for key in EXPECTED_TEXTS:
            assert driver.call("inspect", key, home=get_home_name(key))["outcome"] == "pending", key
        for key in BEGUN_BATCH_KEYS:
            assert start_batch(root, key, "--detach").wait() == 0
            assert driver.call("inspect", key)["outcome"] == "pending", key
        for key in ("write", "permission", "claude", "codex"):
            driver.call("permit", key, "allow")
        wait_until((root / "work/written").exists, "the permitted write")
        for path in root.glob("gates/gate-*.reached"):
            open_gate(root, path.stem.removeprefix("gate-"))
        for key in [*EXPECTED_TEXTS, "rollback", *BEGUN_BATCH_KEYS]:
            driver.call("wait", key, home=get_home_name(key))
        yield driver


def get_daemon_pids(status):
    return {process["pid"] for process in status["processes"]}


def get_home_name(key):
    return "client" if key == "client" else "hub"


def count_prompts(root):
    return Counter(
        frame["params"]["prompt"][0]["text"]
        for frame in read_json_lines(root / "gates/received.jsonl")
        if frame.get("method") == "session/prompt"
    )


def assert_batch_ran_once(root, driver, key):
    assert driver.call("wait", key)["result"] == "succeeded"
    tasks = driver.call("batch", f"{key}.toml")
    assert [(task["key"], task["text"], task["repeated"]) for task in tasks] == [
        (f"{key}/first", f"{key} first", True),
        (f"{key}/second", "second", True),
        (f"{key}/third", "third", True),
    ]
    assert [count for prompt, count in count_prompts(root).items() if key in prompt] == [1, 1, 1]


def test_installed_package_is_this_checkout(root, driver):
    (package,) = root.glob("venv/lib/*/site-packages/corral")
    source = release.CHECKOUT / "src/corral"
    for path in source.glob("**/*.py", recurse_symlinks=True):
        assert (package / path.relative_to(source)).read_bytes() == path.read_bytes(), path


@pytest.mark.parametrize("key", EXPECTED_TEXTS)
def test_pending_operation_succeeds(driver, key):
    operation = driver.call("inspect", key, home=get_home_name(key))
    actual = operation["outcome"], operation["result"], operation["text"]
    assert actual == ("settled", "succeeded", EXPECTED_TEXTS[key]), operation


def test_usage_spans_the_upgrade(driver):
    for key, expected in {"claude": [300, 40], "codex": [280, 40], "wrapper": [7, 3]}.items():
        usage = driver.call("inspect", key)["usage"]
        assert [usage["input_tokens"], usage["output_tokens"]] == expected, key


def test_workspace_tasks_finish(driver):
    statuses = {
        workspace["branch"]: workspace["status"]
        for workspace in driver.call("workspace_ls", all=True)
    }
    assert (statuses["opening"], statuses["archiving"]) == ("active", "archived")
    assert "rollback" not in statuses
    assert driver.call("inspect", "rollback")["error"]["code"] == "command_not_found"


def test_repeats_get_stored_results_and_deliver_nothing_twice(root, driver):
    for call in read_json_lines(root / "calls.jsonl"):
        checks.assert_repeat_matches(driver, call)
        if (key := call["kwargs"].get("key")) in EXPECTED_TEXTS and call["method"] != "create":
            assert driver.execute(call)["text"] == EXPECTED_TEXTS[key]

    prompts = count_prompts(root)
    # Two batches run the same two tasks.
    assert {prompt: count for prompt, count in prompts.items() if count != 1} == {
        "say first task": 2,
        "say second task": 2,
    }
    for provider in ("claude", "codex"):
        assert len(read_json_lines(root / f"gates/{provider}-prompts.jsonl")) == 1
    commands = ["command", "wrapper", "exec", "hosted-exec", "verify", "terminal-command"]
    for gate in [*commands, "setup-opening", "teardown-archiving", "teardown-rollback"]:
        assert (root / f"gates/gate-{gate}.reached").read_text() == "\n", gate


@pytest.mark.parametrize("key", BEGUN_BATCH_KEYS)
def test_begun_batch_is_rejoined(root, driver, key):
    assert_batch_ran_once(root, driver, key)


def test_new_batch_continues_after_a_restart(root, driver):
    assert start_batch(root, "new-batch", "--detach").wait() == 0
    run_cli(root, "hub", "daemon", "restart")
    open_gate(root, "new-batch")
    assert_batch_ran_once(root, driver, "new-batch")


def test_event_logs_have_no_gap(driver):
    for agent in driver.call("ls"):
        numbers = [event["seq"] for event in driver.call("logs", agent["id"])]
        assert numbers == list(range(1, len(numbers) + 1)), agent


def test_idle_agent_is_adopted(root, driver):
    agents = json.loads((root / "listings.json").read_bytes())["hub"]["agents"]
    (expected_pids,) = (agent["pids"] for agent in agents if agent["title"] == "idle")
    assert driver.call("send", "idle", "say adopted")["text"] == "adopted"
    assert driver.call("show", "idle")["pids"] == expected_pids


@pytest.mark.parametrize("host", [None, "builder"])
def test_sandbox_works_in_an_upgraded_home(driver, host):
    operation = driver.call("exec", ["cat", "/proc/1/comm"], sandbox=True, host=host)
    assert (operation["result"], operation["text"]) == ("succeeded", "sh\n")


@pytest.mark.parametrize("branch", checks.ARCHIVE_CONTENTS)
def test_archive_restores(driver, branch):
    checks.assert_archive_restores(driver, branch)


def test_daemons_log_no_exception(root, driver):
    for path in [*root.glob("*/state/daemon.log"), *root.glob("*/state/keepers/crashes.log")]:
        assert "Traceback" not in path.read_text(), path.read_text()
