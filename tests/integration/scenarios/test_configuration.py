"""config.toml: errors name their location, and edits apply without a restart."""

from tests.support.driver import expect_error, get_state

ERROR_LOCATION_BY_CONFIG = {
    '[limits]\nmax_running = "many"': "limits.max_running",
    "[limits]\nmax_running = 0": "limits.max_running",
    "[limits]\nmax_runing = 1": "max_runing",
    '[stop]\nkill_grace = "soon"': "stop.kill_grace",
    "[stop]\nkill_grace = nan": "stop.kill_grace",
    '[providers.mine]\nkind = "telepathy"\ncommand = ["x"]': "providers.mine.kind",
    "[providers.mine]\ncommand = []": "providers.mine.command",
    '[providers.mine]\ncommand = ["x"]\nenv = { A = 1 }': "providers.mine.env",
    "[prices.mine]\ninput = -1\noutput = 1": "prices.mine.input",
    "\n[limits": "line 2",
}


def test_config_error_names_file_and_key(home, client):
    config_path = home.path / "config.toml"
    for text, location in ERROR_LOCATION_BY_CONFIG.items():
        config_path.write_text(text + "\n")
        error = expect_error(client.run, "say one", "demo", key="k")
        assert error.code == "invalid_config"
        assert str(config_path) in error.message and location in error.message
    result = home.cli("run", "-p", "demo", "say one")
    assert (
        result.code == 2 and str(config_path) in result.stderr and "Traceback" not in result.stderr
    )
    config_path.write_bytes(b"\xef\xbb\xbf\r\n[limits]\r\nmax_running = 1\r\n")
    assert client.run("say one", "demo", key="k").check().text == "one"


def test_invalid_config_does_not_block_cancel_or_stop(home, client, driver):
    driver.run("canceled")
    agent_id = driver.run("stopped")
    (home.path / "config.toml").write_text("[broken")
    assert get_state(client.cancel("canceled")) == ("settled", "canceled")
    client.daemon_restart()
    client.stop(agent_id).check()
    assert driver.get_live_pids() == []


def test_provider_is_added_and_changed_without_restart(home, client, scripted, driver):
    assert expect_error(client.run, "env FLAG", "mine").code == "provider_not_found"
    role_pids = driver.get_daemon_pids()
    for value in ("a", "b"):
        home.add_provider("mine", scripted.command, env={"FLAG": value})
        assert client.run("env FLAG", "mine").text == value
    assert driver.get_daemon_pids() == role_pids


def test_caller_env_overrides_default_env(home, client):
    home.configure({"providers.scripted.default_env.FLAG": "default"})
    assert client.run("env FLAG", "scripted").text == "default"
    assert client.run("env FLAG", "scripted", env={"FLAG": "mine"}).text == "mine"


def test_max_running_changes_without_restart(home, client, driver):
    driver.run("first")
    home.configure({"limits.max_running": 1})
    queued = client.run("say one", "scripted", key="k", wait=False)
    assert client.show(queued.agent_id).status == "queued"
    home.configure({"limits.max_running": 2})
    assert client.run("say two", "scripted").text == "two"
    assert client.wait("k").text == "one"


def test_repeat_returns_result_after_provider_is_removed(home, client):
    client.run("say one", "scripted", key="k")
    (home.path / "config.toml").unlink()
    assert client.run("say one", "scripted", key="k").text == "one"


def test_cancel_uses_grace_periods_configured_at_cancel_time(home, client, driver):
    home.configure({"stop.interrupt_grace": "1h"})
    driver.run("k", "ignore cancel")
    home.configure({"stop.interrupt_grace": 0})
    assert get_state(client.cancel("k")) == ("settled", "canceled")
