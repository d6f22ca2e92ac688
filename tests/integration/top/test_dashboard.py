"""The dashboard under Textual's pilot, against the real daemon."""

import asyncio
import os
import pty
import re
import termios

from tests.integration.workspaces.repository import Repository


def start_agent(client, key, prompt, **options):
    return client.run(prompt, provider="scripted", key=key, wait=False, **options)


def test_agents_appear_as_a_tree_with_tool_and_cost(client, run_dashboard):
    cost = '{"sessionUpdate": "usage_update", "cost": {"amount": 1.5, "currency": "USD"}}'
    client.group("night")

    async def scenario(driver):
        await driver.wait_for_rows()
        start_agent(client, "lead", f"update {cost}\nopen-tool Reading a.py\nhold", parent="night")
        await driver.wait_for_rows("night", "└ lead running")
        start_agent(client, "helper", "error 1 no luck", parent="lead")
        await driver.wait_for_rows("night 1/2 ended", "└ lead running", "  └ helper failed")
        await driver.wait_until(lambda: driver.lines[1].endswith("$1.50 Reading a.py"))
        assert "$1.50" in driver.lines[0] and "no luck" in driver.lines[2]
        await driver.press("a")
        await driver.wait_for_rows("night", "└ lead")

    run_dashboard(scenario)


def test_log_and_diff_update_during_turn(client, home, scripted, run_dashboard):
    Repository(home.work)
    steps = "say first\ngate on\nsh echo fresh > new.txt\ntool Write\nsay second\nhold"
    start_agent(client, "k", steps, worktree=True)

    async def scenario(driver):
        details = driver.app.details
        await driver.wait_for_text(details.diff_pane, "No changes.")
        await driver.wait_until(lambda: "\nfirst" in details.log_pane.text)
        scripted.open_gate("on")
        await driver.wait_for_text(details.log_pane, "secondready")
        await driver.wait_for_text(details.diff_pane, "+fresh")
        assert details.log_pane.display and details.diff_pane.display

    run_dashboard(scenario)


def test_narrow_screen_shows_either_log_or_diff(client, run_dashboard):
    start_agent(client, "k", "hold")

    async def scenario(driver):
        panes = driver.app.details.log_pane, driver.app.details.diff_pane
        await driver.wait_until(lambda: [pane.display for pane in panes] == [True, False])
        await driver.press("d")
        await driver.wait_until(lambda: [pane.display for pane in panes] == [False, True])

    run_dashboard(scenario, size=(80, 24))


def test_permissions_are_answered_for_the_selected_agent_only(client, run_dashboard):
    async def scenario(driver):
        start_agent(client, "old", "ask")
        await driver.wait_for_rows("old needs_input")
        start_agent(client, "new", "ask")
        await driver.wait_for_rows("new needs_input", "old needs_input")
        await driver.press("y")  # the selection has stayed with its agent
        await driver.wait_for_rows("new needs_input", "old succeeded")
        await driver.press("w", "n")
        await driver.wait_until(lambda: client.inspect("new").outcome == "settled")

    client.daemon_start()
    run_dashboard(scenario)
    assert (client.inspect("old").text, client.inspect("new").text) == ("allow_once", "reject_once")


def test_keys_interrupt_prompt_and_stop_selected_agent(client, scripted, run_dashboard):
    agent = client.create(provider="scripted", title="a").agent_id
    client.send(agent, "hold", wait=False)

    async def scenario(driver):
        await driver.wait_for_rows("a running")
        await driver.press("i")
        await driver.wait_for_rows("a idle")
        await driver.press("m", *"quiz", "enter")  # q and i are text here
        await driver.wait_until(lambda: scripted.read_prompts() == ["hold", "quiz"])
        await driver.press("s", "escape")
        assert client.show(agent).pids
        await driver.press("s", "enter")
        await driver.wait_until(lambda: client.show(agent).status == "stopped")

    run_dashboard(scenario)


def test_canceling_group_cancels_its_children(client, run_dashboard):
    client.group("g")
    start_agent(client, "one", "hold", parent="g")

    async def scenario(driver):
        await driver.wait_for_rows("g", "└ one running")
        await driver.press("home", "c", "enter")
        await driver.wait_for_rows("g 1/1 ended", "└ one canceled")

    run_dashboard(scenario)
    assert client.inspect("g").fenced


def test_markup_and_escape_codes_are_not_interpreted(client, run_dashboard):
    start_agent(client, "k", "open-tool [/b]\x1b[2J\nsay [red]\x1b]0;x\x07\nask", title="[/i]t")

    async def scenario(driver):
        await driver.wait_for_text(driver.app.table, r"[/i]t  needs_input")
        await driver.wait_for_text(driver.app.details.log_pane, r"[red]\x1b]0;x\x07")
        await driver.press("s")
        assert "\x1b" not in driver.app.export_screenshot()

    run_dashboard(scenario)


def test_dashboard_does_not_restart_daemon_and_reconnects(client, run_dashboard):
    start_agent(client, "before", "hold")

    async def scenario(driver):
        await driver.wait_for_rows("before running")
        await asyncio.to_thread(client.daemon_stop)
        await driver.wait_until(lambda: "not running" in str(driver.app.summary.content))
        assert not client.daemon_status().running
        start_agent(client, "after", "hold")
        await driver.wait_for_rows("after running", "before canceled")

    run_dashboard(scenario)


def test_piped_top_prints_tree_once(client, cli):
    client.group("g")
    client.run("say hi", provider="scripted", key="one", parent="g")
    lines = [line.split()[:3] for line in cli("top").stdout.splitlines()]
    assert lines[1:] == [["g", "1/1", "ended"], ["└", "one", "succeeded"]]
    assert [agent["key"] for agent in cli("top", "--json").json] == ["one"]


def test_merged_tasks_are_listed_until_their_whole_batch_is_archived(
    home, client, cli, batch, repo
):
    def list_rows():
        return [line.split()[:3] for line in cli("top").stdout.splitlines()[2:]]

    marker_path = home.root / "fixed"
    options = {"worktree": True, "merge_into": "main"}
    batch.write(
        "jobs = 1",
        retried={"prompt": "sh touch a", "verify": f"test -e {marker_path}", **options},
        corrected={"prompt": "sh touch b", "verify": "test -e c", **options},
    )
    batch.json(code=1)
    marker_path.touch()
    batch.json("--retry", code=1)
    client.send("b/corrected#2", "sh touch c").check()
    client.run("sh touch d", "scripted", key="unrelated", **options).check()

    assert list_rows() == [
        ["├", "retried", "failed"],
        ["├", "corrected", "failed"],
        ["├", "retried#2", "merged"],
        ["└", "corrected#2", "merged"],
    ]
    client.archive("b/retried").check()
    assert [name for _, name, _ in list_rows()] == ["corrected", "retried#2", "corrected#2"]
    client.archive("b/corrected").check()
    assert len(cli("top").stdout.splitlines()) == 1


def test_sigterm_restores_terminal_attributes(home):
    master_fd, slave_fd = pty.openpty()
    original_attributes = termios.tcgetattr(slave_fd)
    options = {"preexec_fn": lambda: os.login_tty(slave_fd), "pass_fds": [slave_fd]}
    process = home.spawn("top", env={"TERM": "xterm", "LINES": "9", "COLUMNS": "60"}, **options)
    with open(master_fd, "rb", buffering=0) as screen, open(slave_fd, "rb"):
        output = b""
        while b"no agents" not in output:
            output += screen.read(4096)
        process.terminate()
        while b"\x1b[?1049l" not in output:  # back to the ordinary screen
            output += screen.read(4096)
        process.wait()
        assert termios.tcgetattr(master_fd) == original_attributes


def test_no_color_disables_dashboard_colors(home, client):
    client.run("say hi", provider="scripted", key="one")
    master_fd, slave_fd = pty.openpty()
    options = {"preexec_fn": lambda: os.login_tty(slave_fd), "pass_fds": [slave_fd]}
    process = home.spawn("top", env={"TERM": "xterm-256color", "NO_COLOR": "1"}, **options)
    with open(master_fd, "rb", buffering=0) as screen, open(slave_fd, "rb"):
        output = b""
        while b"turn succeeded" not in output:
            output += screen.read(4096)
        process.kill()
        process.wait()
    styles = b";".join(re.findall(rb"\x1b\[([\d;]+)m", output))
    emphases_and_defaults = {*range(10), 39, 49}
    assert set(map(int, styles.split(b";"))) <= emphases_and_defaults


def test_diff_follows_changes_during_a_tool_call(client, home, scripted, run_dashboard):
    Repository(home.work)
    steps = "open-tool Build\ngate on\nsh echo fresh > new.txt\nhold"
    start_agent(client, "k", steps, worktree=True)
    scripted.wait_for_gate("on")

    async def scenario(driver):
        await driver.wait_for_text(driver.app.details.diff_pane, "No changes.")
        scripted.open_gate("on")
        await driver.wait_for_text(driver.app.details.diff_pane, "+fresh")

    run_dashboard(scenario)


def test_keys_merge_and_discard_a_worktree_after_confirmation(client, home, run_dashboard):
    repo = Repository(home.work)
    for name, value in {"user.name": "Tester", "user.email": "tester@example.org"}.items():
        repo.git("config", name, value)
    for name in ("bad", "good"):
        client.run(f"sh echo 1 > {name}.txt", "scripted", key=name, branch=name).check()

    async def scenario(driver):
        await driver.wait_for_rows("good", "bad")
        await driver.press("X", "escape", "M", "enter")
        await driver.wait_for_rows("bad")
        await driver.press("X", "enter")
        await driver.wait_until(lambda: len(client.workspace_ls(all=True)) == 1)

    run_dashboard(scenario)
    assert [(repo.path / name).exists() for name in ("good.txt", "bad.txt")] == [True, False]
    assert repo.git("branch", "--list", "bad") == ""
