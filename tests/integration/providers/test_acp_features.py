"""Options, attachments and steers of an ACP agent, through the daemon."""

import json

from tests.support.processes import wait_until

PNG = b"\x89PNG\r\n\x1a\n" + bytes(16) + b"IEND"


def test_options_are_sent_again_at_a_resume(client, scripted, home):
    scripted.set_hook("start", "advertise systemPrompt additionalDirectories effort")
    options = {"system_prompt": "Be brief", "effort": "high", "add_dir": [home.root]}
    mcp_config = {"mcpServers": {"tools": {"command": "true"}}}
    agent = client.run("say a", "scripted", mcp_config=mcp_config, **options).check().agent_id
    client.send(agent, "say b").check()
    for method in ("session/new", "session/load"):
        params = scripted.read_messages(method)[0]["params"]
        assert params["systemPrompt"]["content"][0]["text"] == "Be brief"
        assert params["additionalDirectories"] == [str(home.root)]
        assert [server["name"] for server in params["mcpServers"]] == ["tools"]
    settings = scripted.read_messages("session/set_config_option")
    assert [setting["params"]["value"] for setting in settings] == ["high", "high"]


def test_unsupported_attachment_is_refused_without_a_prompt(client, driver, scripted, home):
    (image := home.root / "a.png").write_bytes(PNG)
    refused = client.run("say a", "scripted", attach=[image])
    assert (refused.error.code, refused.delivered) == ("unsupported_option", False)
    assert not driver.get_live_pids()

    agent = client.create("scripted").agent_id
    refused = client.send(agent, "say a", attach=[image])
    assert (refused.error.code, refused.delivered) == ("unsupported_option", False)
    assert client.send(agent, "say b").text == "b"
    assert (scripted.read_prompts(), len(scripted.read_agent_pids())) == (["say b"], 2)


def test_steer_that_misses_the_turn_is_delivered_once_through_a_crash(client, driver, scripted):
    scripted.set_hook("start", "advertise steering")
    scripted.set_hook("_session/steering", "gate steering")
    agent = driver.run("turn", then="end end_turn\ngate ended")
    client.send(agent, "history", busy="steer", key="steer", wait=False)
    scripted.wait_for_gate("steering")
    scripted.open_gate("turn")
    scripted.wait_for_gate("ended")
    driver.kill_daemon()
    scripted.open_gate("steering")
    assert len(json.loads(client.wait("turn").check().text)) == 1
    assert client.wait("steer").result == "succeeded"
    assert scripted.read_prompts()[1:] == ["history"]
    assert len(scripted.read_messages("_session/steering")) == 1


def test_steer_joins_the_running_turn(client, driver, scripted):
    scripted.set_hook("start", "advertise steering")
    agent = driver.run("turn")
    client.send(agent, "say steered,", busy="steer", key="steer", wait=False)
    wait_until(lambda: driver.read_text(agent), "the steer's output")
    assert driver.finish("turn").text == client.wait("steer").text == "steered,done"
    assert len(scripted.read_prompts()) == 1


def test_mcp_variable_is_expanded_at_each_launch_and_never_stored(
    client, scripted, home, monkeypatch
):
    server = {"command": "tool", "args": ["${MODE:-ro}"], "env": {"TOKEN": "${MCP_TOKEN}"}}
    options = {"key": "k", "mcp_config": {"mcpServers": {"tools": server}}}
    client.ops()  # the daemon must not inherit the variable
    monkeypatch.setenv("MCP_TOKEN", 'FIRST-SECRET"')
    agent = client.run("say a", "scripted", **options).check().agent_id
    monkeypatch.setenv("MCP_TOKEN", "SECOND-SECRET")
    assert client.run("say a", "scripted", **options).repeated
    client.send(agent, "say b").check()
    for method, expected in (("session/new", 'FIRST-SECRET"'), ("session/load", "SECOND-SECRET")):
        (entry,) = scripted.read_messages(method)[0]["params"]["mcpServers"]
        assert (entry["args"], entry["env"]) == (["ro"], [{"name": "TOKEN", "value": expected}])
    client.stop(agent)
    monkeypatch.delenv("MCP_TOKEN")
    assert "MCP_TOKEN of --mcp-config is not set" in client.send(agent, "say c").error.message
    client.daemon_stop()
    files = [path for path in (home.path / "state").rglob("*") if path.is_file()]
    assert [path for path in files if b"-SECRET" in path.read_bytes()] == []
