"""An embedded daemon whose writer is blocked inside a real transaction, just before the commit."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral.actors.journal.actor import Journal
from corral.actors.journal.database import Database
from tests.support.processes import wait_until

TIMEOUT_S = 60


class CommitGate:
    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()
        self.opened.set()

    @contextlib.contextmanager
    def block_commits(self):
        self.opened.clear()
        try:
            yield
        finally:
            self.opened.set()


@pytest.fixture
def gate(monkeypatch):
    gate, begin_write = CommitGate(), Database.begin_write

    @contextlib.contextmanager
    def begin_gated_write(database):
        with begin_write(database) as db:
            yield db
            if not gate.opened.is_set():
                gate.reached.set()
                gate.opened.wait()

    monkeypatch.setattr(Database, "begin_write", begin_gated_write)
    return gate


@pytest.fixture
def journal_messages(monkeypatch):
    messages, handle = [], Journal.handle

    def record_message(journal, message):
        messages.append(message)
        handle(journal, message)

    monkeypatch.setattr(Journal, "handle", record_message)
    return messages


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_reads_are_answered_while_commit_is_blocked(
    embedded_daemon, client, driver, scripted, gate, pool
):
    agent_id = driver.run("running", then="say streamed\ngate end")

    def read_daemon_state():
        assert client.daemon_status().running
        assert [agent.id for agent in client.ls()] == [agent_id]
        assert client.show(agent_id).status == "running"
        scripted.open_gate("running")
        assert any(event.text == "streamed" for event in client.events(agent_id, follow=True))

    with gate.block_commits():
        blocked_run = pool.submit(client.run, "say late", "scripted")
        assert gate.reached.wait(TIMEOUT_S)
        pool.submit(read_daemon_state).result(TIMEOUT_S)
        assert len(scripted.read_agent_pids()) == 1 and not blocked_run.done()
    assert blocked_run.result(TIMEOUT_S).text == "late"


def test_writes_during_blocked_commit_share_next_commit(
    embedded_daemon, client, gate, journal_messages, pool
):
    def list_messages(field_name):
        return [message for message in journal_messages if hasattr(message, field_name)]

    with gate.block_commits():
        cancels = [pool.submit(client.cancel, "first")]
        assert gate.reached.wait(TIMEOUT_S)
        cancels += [pool.submit(client.cancel, str(index)) for index in range(5)]
        wait_until(lambda: len(list_messages("record")) == 6)
    assert all(cancel.result(TIMEOUT_S).fenced for cancel in cancels)
    assert [len(batch.replies) for batch in list_messages("replies")] == [1, 5]


def test_shutdown_cancels_operation_whose_intent_is_being_committed(
    embedded_daemon, client, gate, journal_messages, pool
):
    with gate.block_commits():
        pool.submit(client.run, "gate never", "scripted", key="k", wait=False)
        assert gate.reached.wait(TIMEOUT_S)
        stop = pool.submit(client.daemon_stop)
        wait_until(lambda: any(getattr(m, "shutting_down", False) for m in journal_messages))
    stop.result(TIMEOUT_S)
    assert client.inspect("k").fenced
