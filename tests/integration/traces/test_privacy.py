import base64
import contextlib
import json
import re


def read_with_decoded_base64(path):
    """Return the file's bytes, followed by each base64 string in it, decoded."""
    chunks = [path.read_bytes()]

    def decode_members(members):
        for value in members.values():
            if isinstance(value, str):
                with contextlib.suppress(ValueError):
                    chunks.append(base64.b64decode(value, validate=True))
        return members

    for line in path.read_text().splitlines():
        json.loads(line, object_hook=decode_members)
    return b"\n".join(chunks)


def read_effect_types(path):
    steps = [line for line in map(json.loads, path.read_text().splitlines()) if "event" in line]
    return [
        (step["actor"], [effect.get("message", effect)["type"] for effect in step["effects"]])
        for step in steps
    ]


def test_trace_contains_no_environment_value(home, client):
    home.configure({"providers.scripted.env.TOKEN": "canary-of-config"})
    client.run("say hello", "scripted", env={"API_KEY": "canary-of-caller"}, verify="true").check()
    client.daemon_stop()
    recorded = b"".join(map(read_with_decoded_base64, (home.path / "state/traces").iterdir()))
    assert b"say hello" in recorded
    assert b"canary" not in recorded


def test_redacted_trace_has_no_user_text_and_same_effect_types(home, client, scripted):
    prompt = "tool canary\nsay canary\nraw canary\\n\nstderr canary\nask\ngate g\nsay canary"
    options = {"key": "k", "title": "canary", "permissions": "deny", "keep": True}
    agent = client.run(prompt, "scripted", **options, wait=False).agent_id
    scripted.wait_for_gate("g")
    home.kill_daemon()
    scripted.open_gate("g")
    assert client.run(prompt, "scripted", **options).repeated
    client.send(agent, "error 5 canary", wake_context={"canary": "canary"})
    client.send(agent, 'say {"canary": 1}', verify="echo canary; false")
    client.send(agent, "stderr canary\nexit 3")
    client.exec(["echo", '{"id": "canary", "canary": 1}']).check()
    client.daemon_stop()
    plain, redacted = home.root / "plain", home.root / "redacted"
    home.json("trace", "export", "-o", plain)
    home.json("trace", "export", "-o", redacted, "--redact")

    assert read_with_decoded_base64(plain).count(b"canary") > 20
    assert b"canary" not in read_with_decoded_base64(redacted)
    assert b"key_conflict" not in redacted.read_bytes()
    fingerprints = set(re.findall(rb'"fingerprint":"(\w+)"', plain.read_bytes()))
    assert fingerprints and not any(
        fingerprint in redacted.read_bytes() for fingerprint in fingerprints
    )
    assert home.json("replay", redacted)["diverged"] is False
    assert read_effect_types(redacted) == read_effect_types(plain)
