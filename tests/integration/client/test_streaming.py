"""`on_event` and `events`, against the real daemon."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import DEADLINE_S, wait_until


def join_text(events):
    return "".join(event.text for event in events if event.type == "text")


def test_on_event_receives_only_its_own_turn(client, scripted):
    agent = client.create(provider="scripted").agent_id
    client.send(agent, "say earlier")
    client.send(agent, "gate g\nsay ahead", wait=False)
    scripted.wait_for_gate("g")
    streamed = []
    with ThreadPoolExecutor() as pool:
        future = pool.submit(client.send, agent, "say mine", key="mine", on_event=streamed.append)
        wait_until(lambda: client.inspect("mine").outcome == "pending")
        client.send(agent, "say later", key="later", wait=False)
        scripted.open_gate("g")
        assert future.result().text == join_text(streamed) == "mine"
    assert [event.key for event in streamed if event.type.startswith("turn_")] == ["mine", "mine"]


def test_on_event_is_called_during_turn(client, scripted):
    def open_gate(event):
        if event.type == "text":
            scripted.open_gate("g")

    assert client.run("say a\ngate g\nsay b", "scripted", on_event=open_gate).text == "ab"


def test_long_stream_is_complete_and_ordered(client):
    streamed = []
    operation = client.run("stream 30000", "scripted", on_event=streamed.append)
    assert len(join_text(streamed)) == 3_000_000
    assert [event.seq for event in streamed] == list(range(streamed[0].seq, streamed[-1].seq + 1))
    assert join_text(client.events(operation.agent_id)) == join_text(streamed)


def test_repeated_key_emits_no_events(client):
    streamed = []
    assert not client.run("say hi", "demo", key="k", on_event=lambda event: None).repeated
    assert client.run("say hi", "demo", key="k", on_event=streamed.append).repeated
    assert client.wait("k", on_event=streamed.append).text == "hi"
    assert streamed == []


def test_lease_is_renewed_while_streaming(client):
    operation = client.run(
        f"sleep {DEADLINE_S + 1}\nsay done",
        "scripted",
        lease=DEADLINE_S,
        on_event=lambda event: None,
    )
    assert operation.text == "done"


def test_logs_resume_from_cursor(client):
    agent = client.run("say hi", "demo").agent_id
    events = client.logs(agent)
    assert client.logs(agent, after=2) == events[2:] != []
