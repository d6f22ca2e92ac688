"""The default provider, bad files on the command line, and events across follow-up turns."""

import pytest

from tests.support.driver import expect_error


def test_default_provider_makes_the_option_optional(home, client, cli):
    result = cli("run", "say hi")
    assert (result.code, "[defaults]" in result.stderr) == (2, True)
    assert "[defaults]" in expect_error(client.create).message
    assert not client.daemon_status().running

    home.configure({"defaults.provider": "scripted"})
    assert cli("run", "--key", "k", "say hi").stdout == "hi\n"
    assert client.run("say hi", "scripted", key="k").repeated
    assert client.show(client.create().agent_id).provider == "scripted"
    (path := home.work / "b.toml").write_text('[[task]]\nid = "a"\nprompt = "say there"')
    assert client.batch(path)[0].text == "there"


@pytest.mark.parametrize("option", ["--attach", "--schema", "--mcp-config"])
def test_missing_file_starts_no_daemon(client, cli, option):
    result = cli("run", "-p", "scripted", option, "absent.json", "say hi")
    assert (result.code, "absent.json" in result.stderr) == (2, True)
    assert not client.daemon_status().running


def test_events_continue_across_attempts_waits_and_a_fallback(home, client, scripted):
    home.add_provider("other", scripted.command)
    texts = []

    def handle_event(event):
        if event.type != "text":
            return
        texts.append(event.text)
        if event.text == "two":
            scripted.queue_turn("say three", "gate three", "sh touch done")
        scripted.open_gate(event.text)  # so no turn ends unless its events are streamed

    prompt = "next say two;; gate two;; outage limit 600\nsay one\ngate one"
    options = {"verify": "test -e done", "attempts": 2, "fallback": "other"}
    operation = client.run(prompt, "scripted", on_event=handle_event, **options).check()
    assert (operation.provider, list(filter(None, texts))) == ("other", ["one", "two", "three"])


def test_foreground_command_streams_every_attempt(cli):
    prompt = "next say second;; sh touch done\nsay first"
    result = cli("run", "-p", "scripted", "--verify", "test -e done", "--attempts", 2, prompt)
    assert (result.code, result.stdout) == (0, "second\n")
    assert 0 < result.stderr.index("first") < result.stderr.index("second")


def test_events_continue_after_a_wait(client, scripted):
    texts = []

    def handle_event(event):
        if event.type == "turn_ended":
            scripted.open_gate("limit")
        elif event.type == "text":
            texts.append(event.text)
            scripted.open_gate(event.text)

    client.run(
        "say one\noutage limit 1\nsay two\ngate two", "scripted", on_event=handle_event
    ).check()
    assert texts == ["one", "two"]


@pytest.mark.parametrize("retry", [False, True])
def test_rerun_of_a_batch_continues_after_an_outage(home, client, scripted, retry):
    (path := home.work / "b.toml").write_text(
        'key = "b"\n[defaults]\nprovider = "scripted"\noutage_timeout = 0\n'
        '[[task]]\nid = "a"\nprompt = "sh echo x >>effects\\nsay x\\noutage limit 1\\nsay done"\n'
        '[[task]]\nid = "later"\nafter = "a"\nprompt = "say later"'
    )
    assert [operation.error.code for operation in client.batch(path)] == [
        "agent_rate_limited",
        "dependency_failed",
    ]
    scripted.open_gate("limit")
    assert [operation.check().key for operation in client.batch(path, retry=retry)] == [
        "b/a",
        "b/later",
    ]
    assert (home.work / "effects").read_text() == "x\n"


def test_task_that_was_edited_after_an_outage_gets_a_new_attempt(home, client):
    text = 'key = "b"\n[[task]]\nid = "a"\nprovider = "scripted"\noutage_timeout = 0\nprompt = "{}"'
    (path := home.work / "b.toml").write_text(text.format("say x\\noutage limit 1"))
    assert client.batch(path)[0].error.code == "agent_rate_limited"
    path.write_text(text.format("say edited"))
    assert client.batch(path)[0].error.code == "agent_request_key_conflict"
    (operation,) = client.batch(path, retry=True)
    assert (operation.key, operation.text) == ("b/a#2", "edited")
