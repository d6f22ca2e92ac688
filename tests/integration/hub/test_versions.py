"""Requests across the link, and hosts of release 0.1.0, which advertise no features."""

from tests.support.driver import expect_error


def test_older_host_is_not_sent_prompt_that_it_would_expand(fleet, hub):
    old_host = fleet.add_raw_member("old")

    hub.run("see @/etc/passwd", "scripted", host="old", key="mention", wait=False)
    assert old_host.answer_next_call()["type"] == "inspect"  # an earlier hub may have sent it
    assert "Upgrade corral on that host" in hub.wait("mention").error.message
    hub.run("say hi", "scripted", host="old", key="plain", wait=False)
    assert old_host.answer_next_call(result="succeeded", phases=["run"])["type"] == "run"
    assert "older corral" in hub.wait("plain").check().notes[0]


def test_expand_prompt_needs_allow_exec(fleet, hub, host):
    options = {"host": "h", "expand_prompt": True}
    agent = hub.create("scripted", host="h").check().agent_id
    assert "--allow-exec" in expect_error(hub.run, "say hi", "scripted", **options).message
    assert "--allow-exec" in expect_error(hub.send, agent, "say hi", **options).message
    host.client.hub_join(host.token, root=host.root, allow_exec=True)
    assert hub.run("say hi", "scripted", **options).check().notes == ()


def test_stdin_and_exact_output_cross_the_link_and_rlimits_do_not(fleet):
    fleet.add_host(allow_exec=True)
    content, output_path = b"a\r\n\0\xe9", fleet.hub.root / "output"
    (fleet.hub.root / "input").write_bytes(content)
    fleet.hub.home.command[:0] = ["sh", "-c", 'ulimit -n 321; "$@" <input >output', "sh"]
    finished = fleet.hub.cli("exec", "--host", "h", "--", "sh", "-c", "cat; ulimit -n")
    del fleet.hub.home.command[:4]
    assert finished.code == 0, finished
    output = output_path.read_bytes()
    assert output.startswith(content) and int(output.removeprefix(content)) != 321
