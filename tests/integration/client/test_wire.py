"""What a client sends, and sends again, as seen by a mock gateway."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral import Client, CorralError, Operation
from corral.client import pending_calls
from corral.protocol.api.codec import encode
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.replies import OperationReply, ShutdownResult, Welcome
from corral.protocol.api.requests import (
    Cancel,
    Hello,
    Ping,
    Renew,
    Run,
    Shutdown,
)
from corral.protocol.api.version import FEATURES, PROTOCOL


def make_success(call):
    return {"operation": Operation(key=call.request.key, result="succeeded")}


@pytest.fixture
def submit():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def test_hello_is_sent_once(gateway, client):
    gateway.handler = make_success
    client.inspect("a")
    client.inspect("b")
    assert len(gateway.get_calls(Hello)) == 1


def test_lost_call_is_resent_with_same_id_and_reduced_timeout(gateway, client):
    gateway.working = False
    gateway.handler = lambda call: make_success(call) if len(gateway.get_calls(Run)) > 1 else None
    assert client.run("hi", provider="demo", timeout=100).result == "succeeded"
    first, second = gateway.get_calls(Run)[:2]
    assert (first.id, first.request.key, first.caller) == (
        second.id,
        second.request.key,
        second.caller,
    )
    assert second.request.limits.timeout < first.request.limits.timeout == 100


def test_acknowledged_call_is_sent_once(gateway, client, submit):
    future = submit(client.run, "hi", provider="demo")
    gateway.wait_for_call(Ping, 3)
    [call] = gateway.get_calls(Run)
    gateway.send_reply(call, **make_success(call))
    assert future.result().result == "succeeded"


def test_reply_with_unknown_id_is_dropped(gateway, client):
    def handle_call(call):
        gateway.send(call, encode(OperationReply("stale", Operation(key="stale"))))
        return make_success(call)

    gateway.handler = handle_call
    assert client.inspect("mine").key == "mine"


def test_call_rejected_during_shutdown_is_resent(gateway, client):
    rejection = {"error": ErrorInfo(ErrorCode.DAEMON_UNAVAILABLE, "It is shutting down.")}
    gateway.working = False
    gateway.handler = lambda call: (
        make_success(call) if len(gateway.get_calls(Run)) > 2 else rejection
    )
    assert client.run("hi", provider="demo").result == "succeeded"


def test_persistent_rejection_is_raised(gateway, client, monkeypatch):
    monkeypatch.setattr(pending_calls, "UNRESPONSIVE_TIMEOUT_S", 0.25)
    gateway.working = False
    gateway.handler = lambda call: {
        "error": ErrorInfo(ErrorCode.DAEMON_UNAVAILABLE, "Shutting down.")
    }
    with pytest.raises(CorralError, match="Shutting down"):
        client.run("hi", provider="demo")


def test_cancel_times_out_on_unresponsive_daemon(gateway, client, monkeypatch):
    monkeypatch.setattr(pending_calls, "UNRESPONSIVE_TIMEOUT_S", 0.3)
    gateway.working = None
    with pytest.raises(CorralError, match="has not answered") as raised:
        client.cancel("k")
    assert raised.value.code == "daemon_unavailable"


@pytest.mark.parametrize(
    ("welcome", "expected_advice"),
    [
        (Welcome(PROTOCOL - 1, "0.0.1", FEATURES), "corral daemon restart"),
        (Welcome(PROTOCOL + 1, "9.0.0", FEATURES), "Update the client"),
        (Welcome(PROTOCOL, "0.0.1", ("operations",)), "'leases'.*corral daemon restart"),
    ],
)
def test_incompatible_daemon_receives_no_request(gateway, client, welcome, expected_advice):
    gateway.welcome = welcome
    with pytest.raises(CorralError, match=expected_advice) as raised:
        client.run("hi", provider="demo", lease=5)
    assert raised.value.code == "version_mismatch"
    assert not gateway.get_calls(Run)


def test_undecodable_reply_advises_update(gateway, client):
    frame = b'{"id": "%s", "operation": {"key": "k", "outcome": "novel"}}'
    gateway.handler = lambda call: gateway.send(call, frame % call.id.encode())
    with pytest.raises(CorralError, match="Update corral"):
        client.inspect("k")


@pytest.mark.parametrize("shutdown_result", [True, False])
def test_stop_works_on_any_version_without_restart(gateway, client, home, shutdown_result):
    def handle_call(call):
        if shutdown_result:
            gateway.send_reply(call, shutdown_result=ShutdownResult())
        gateway.exit()

    gateway.welcome = Welcome(PROTOCOL + 1, "9.0.0", ())
    gateway.handler = handle_call
    assert not client.daemon_stop().running
    assert len(gateway.get_calls(Shutdown)) == 1
    assert not gateway.home.log.exists()


def test_waiting_client_renews_lease(gateway, client, submit):
    gateway.handler = lambda call: make_success(call) if isinstance(call.request, Renew) else None
    future = submit(client.run, "hi", provider="demo", key="k", lease="90ms")
    assert gateway.wait_for_call(Renew, 3).request.key == "k"
    call = gateway.wait_for_call(Run)
    gateway.send_reply(call, **make_success(call))
    assert future.result().result == "succeeded"


def test_call_carries_current_environment_and_umask(gateway, client, monkeypatch):
    gateway.handler = make_success
    client.run("hi", provider="demo")
    monkeypatch.setenv("LATE", "set")
    monkeypatch.setenv("BOTH", "inherited")
    previous = os.umask(0o027)
    try:
        client.run("hi", provider="demo", env={"BOTH": "a=b"})
    finally:
        assert os.umask(previous) == 0o027
    caller = gateway.wait_for_call(Run, 2).caller
    entries = caller.environ.split(b"\0")
    assert b"LATE=set" in entries
    assert [entry for entry in entries if entry.startswith(b"BOTH=")] == [b"BOTH=a=b"]
    assert caller.umask == 0o027


@pytest.mark.parametrize(
    ("keeper", "calling_agent"),
    [(None, "a1"), ("{keepers}/k1", "a1"), ("{keepers}-other/k1", None)],
)
def test_calling_agent_is_sent_only_for_own_home(gateway, home, monkeypatch, keeper, calling_agent):
    gateway.handler = make_success
    monkeypatch.setenv("CORRAL_AGENT", "a1")
    if keeper:
        monkeypatch.setenv("CORRAL_KEEPER", keeper.format(keepers=gateway.home.keepers))
    with Client(home) as client:
        client.run("hi", provider="demo")
    monkeypatch.delenv("CORRAL_KEEPER", raising=False)
    assert gateway.wait_for_call(Run).calling_agent == calling_agent


def test_keyboard_interrupt_cancels_and_second_forces(gateway, client):
    def handle_call(call):
        if isinstance(call.request, Cancel) and call.request.force:
            return {"operation": Operation(key="k", result="canceled")}
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    gateway.handler = handle_call
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            client.run("hi", provider="demo", key="k")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [call.request for call in gateway.get_calls(Cancel)] == [Cancel("k"), Cancel("k", True)]


def test_threads_sharing_client_get_own_replies(gateway, client):
    gateway.handler = make_success
    keys = [f"key-{number}" for number in range(400)]
    with ThreadPoolExecutor(16) as pool:
        assert [operation.key for operation in pool.map(client.inspect, keys)] == keys


@pytest.mark.filterwarnings("ignore:.*is multi-threaded")
def test_client_works_in_parent_and_child_after_fork(gateway, client):
    gateway.handler = make_success
    client.inspect("before")
    if not (pid := os.fork()):
        try:
            os._exit(client.inspect("child").key != "child")
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert client.inspect("parent").key == "parent"
