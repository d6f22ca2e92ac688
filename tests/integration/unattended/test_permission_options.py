"""--allow and --unanswered. The scripted agent's `ask` requests the command `scripted execute`."""

import pytest

from corral import CorralError
from tests.support.processes import wait_until

UNATTENDED = {"permissions": "edits", "unanswered": "deny"}
PROMPT = "ask\nsay , done"


def test_unanswered_request_is_denied_without_a_needs_input_hook(client, home):
    notices = home.root / "notices"
    home.configure({"hooks.log.command": f"cat >> {notices}"})
    operation = client.run(PROMPT, "scripted", **UNATTENDED).check()
    assert (operation.text, operation.denied) == ("reject_once, done", ("scripted execute",))
    wait_until(lambda: notices.exists() and "settled" in notices.read_text(), "the hook")
    assert "needs_input" not in notices.read_text()


def test_send_inherits_the_agents_options_and_adds_its_own(client):
    agent_id = client.create("scripted", allow=["make*"], **UNATTENDED).check().agent_id
    assert not client.send(agent_id, PROMPT, allow=["scripted *"]).check().denied
    assert client.send(agent_id, PROMPT).check().denied
    operation = client.send(agent_id, PROMPT, unanswered="fail", permission_timeout=0.05)
    assert operation.error.code == "permission_unanswered"


def test_deny_rule_and_policy_override_allow(client, home):
    options = {"allow": ["scripted *"], "unanswered": "deny"}
    assert not client.run(PROMPT, "scripted", **options).denied
    assert client.run(PROMPT, "scripted", permissions="deny", **options).denied
    with (home.path / "config.toml").open("a") as config:
        config.write('[[rules]]\nanswer = "deny"\ncommand = "* execute"\n')
    assert client.run(PROMPT, "scripted", **options).denied


def test_child_is_allowed_no_more_than_its_parent(client):
    other_id = client.create("scripted", allow=["scripted *"], **UNATTENDED).agent_id
    client.run("hold", "scripted", key="narrow", allow=["make*"], wait=False, **UNATTENDED)
    client.run("hold", "scripted", key="wide", allow=["scripted *"], wait=False, **UNATTENDED)
    with pytest.raises(CorralError, match="exceeds the permissions of the parent"):
        client.run(PROMPT, "scripted", parent="narrow", allow=["scripted *"], **UNATTENDED)
    assert client.send(other_id, PROMPT, parent="narrow").check().denied
    child = client.run(PROMPT, "scripted", parent="wide", allow=["scripted *"], **UNATTENDED)
    assert not child.check().denied


@pytest.mark.parametrize("pattern", ["", " \t"])
def test_blank_pattern_is_refused(cli, pattern):
    result = cli("run", "-p", "scripted", "--allow", pattern, "say hello")
    assert result.code == 2 and "allow" in result.stderr
