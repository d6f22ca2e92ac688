"""The gateway socket, used with raw JSON frames as a client in another language would."""

import base64
import json
import socket
from contextlib import closing

import pytest
import zmq

from corral.protocol.api.codec import MAX_FRAME_BYTES
from corral.protocol.api.version import FEATURES, PROTOCOL, RELEASE
from corral.protocol.sockets import SocketDirectory
from corral.protocol.storage.home import Home
from tests.support.driver import get_state
from tests.support.processes import TIMEOUT_S

CALLER = {"environ": base64.b64encode(b"A=b").decode()}


def encode_call(request, **fields):
    return json.dumps({"id": "call", "request": request, **fields}).encode()


@pytest.fixture
def sockets(home, client):
    client.daemon_start()
    with closing(SocketDirectory(Home(home).run)) as sockets:
        yield sockets


@pytest.fixture
def connect_dealer(sockets):
    def connect_dealer():
        dealer = context.socket(zmq.DEALER)
        dealer.rcvtimeo = TIMEOUT_S * 1000
        dealer.connect(sockets.endpoint("gateway"))
        dealers.append(dealer)
        return dealer

    context, dealers = zmq.Context(), []
    yield connect_dealer
    context.destroy(linger=0)


@pytest.fixture
def run_request(home):
    return {
        "type": "run",
        "key": "k",
        "prompt": "say",
        "provider": "scripted",
        "cwd": str(home.work),
    }


@pytest.fixture
def concurrent_turn(client, driver):
    """Run a turn during the test. Assert that it succeeds and that no daemon process restarts."""
    driver.run("concurrent")
    role_pids = driver.get_daemon_pids()
    yield
    assert driver.finish("concurrent").check().text == "done"
    assert driver.get_daemon_pids() == role_pids


def send_and_receive(dealer, *frames):
    dealer.send_multipart(frames)
    return dealer.recv_json()


@pytest.mark.parametrize("protocol", [PROTOCOL, PROTOCOL + 1])
def test_hello_reports_version_and_features_for_any_protocol(connect_dealer, protocol):
    welcome = send_and_receive(
        connect_dealer(), encode_call({"type": "hello", "protocol": protocol, "new": 1})
    )["welcome"]
    assert welcome == {"protocol": PROTOCOL, "release": RELEASE, "features": list(FEATURES)}


def test_call_resent_on_new_connection_runs_once(connect_dealer, scripted, run_request):
    call = encode_call(run_request | {"prompt": "gate g\nsay done"}, caller=CALLER)
    first_dealer = connect_dealer()
    first_dealer.send(call)
    scripted.wait_for_gate("g")
    first_dealer.close()
    scripted.open_gate("g")
    operation = send_and_receive(connect_dealer(), call)["operation"]
    assert (operation["text"], operation["repeated"]) == ("done", False)
    assert len(scripted.read_prompts()) == 1


def test_malformed_request_returns_error_without_side_effects(
    concurrent_turn, client, connect_dealer, run_request
):
    invalid_fields = [
        {"key": ""},
        {"key": "k" * 513},
        {"key": "\ud800"},
        {"prompt": 7},
        {"prompt": " \n"},
        {"cwd": "relative"},
        {"cwd": "/a\0b"},
        {"permissions": "all"},
        {"misspelt": True},
        {"limits": {"timeout": -1}},
        {"limits": {"lease": 1e300}},
        {"limits": {"deadline": float("nan")}},
    ]
    malformed_frames = [
        b"",
        b"\xff\xfe",
        b"null",
        b"[]",
        b"{}",
        encode_call(run_request)[:-9],
        encode_call(run_request),
    ]
    malformed_frames += [
        encode_call({"type": "fly"}),
        encode_call(run_request, caller={"environ": "?"}),
    ]
    malformed_frames += [
        encode_call(run_request | fields, caller=CALLER) for fields in invalid_fields
    ]
    dealer = connect_dealer()
    for frame in malformed_frames:
        assert send_and_receive(dealer, frame)["error"]["code"] == "invalid_request", frame
    assert send_and_receive(dealer, encode_call({"type": "fly"}))["id"] == "call"
    for parts in (
        [b"", encode_call(run_request, caller=CALLER)],
        [encode_call(run_request, caller=CALLER), b"a", b"b"],
    ):
        assert "single frame" in send_and_receive(dealer, *parts)["error"]["message"]
    assert [operation.key for operation in client.ops()] == ["concurrent"]


def test_deeply_nested_or_oversized_request_is_rejected(
    concurrent_turn, connect_dealer, run_request
):
    nested_json = b"[" * 200_000 + b"]" * 200_000
    dealer = connect_dealer()
    for frame in (
        nested_json,
        b'{"request": {"later": %b, "type": "hello"}, "id": "call"}' % nested_json,
        encode_call(run_request | {"prompt": "x" * (17 << 20)}, caller=CALLER),
    ):
        assert send_and_receive(dealer, frame)["error"]["code"] in (
            "invalid_request",
            "limit_exceeded",
        )


def test_oversized_frame_or_foreign_protocol_is_disconnected(
    concurrent_turn, sockets, connect_dealer
):
    dealer = connect_dealer()
    with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        dealer.send(bytes(MAX_FRAME_BYTES + 1), copy=False)
        assert monitor.poll(TIMEOUT_S * 1000)
        dealer.disable_monitor()
    with socket.socket(socket.AF_UNIX) as stream:
        stream.connect(sockets.path("gateway"))
        stream.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)


def test_valid_request_with_extreme_values_gets_reply(
    concurrent_turn, client, connect_dealer, run_request
):
    environ = base64.b64encode(b"\0\0no value\0=no name\0\xff=\xfe").decode()
    dealer = connect_dealer()
    for index, (fields, caller, expected_results) in enumerate(
        [
            ({"limits": {"deadline": 1e308}}, CALLER, {"succeeded"}),
            ({"limits": {"deadline": -1e308}}, CALLER, {"timed_out"}),
            ({"limits": {"start_timeout": 1e-300}}, CALLER, {"failed"}),
            ({"cwd": "/no such directory"}, CALLER, {"failed"}),
            ({"cwd": "/" + "x" * 4000}, CALLER, {"failed"}),
            ({"title": "\0\x1b"}, {"environ": ""}, {"succeeded"}),
            ({}, {"environ": environ}, {"succeeded", "failed"}),
        ]
    ):
        call = encode_call(run_request | fields | {"key": str(index)}, caller=caller)
        assert send_and_receive(dealer, call)["operation"]["result"] in expected_results, fields


def test_renew_extends_active_lease_but_not_expired_lease(
    embedded_daemon, client, scripted, connect_dealer, run_request, clock
):
    dealer, renew_call = connect_dealer(), encode_call({"type": "renew", "key": "k"})
    lease_fields = {"prompt": "gate g", "limits": {"lease": 600}}
    connect_dealer().send(encode_call(run_request | lease_fields, caller=CALLER))
    scripted.wait_for_gate("g")
    for _ in range(3):
        clock.jump(500)
        assert send_and_receive(dealer, renew_call)["operation"]["result"] is None
    clock.jump(600)
    assert send_and_receive(dealer, renew_call)["operation"]["result"] == "canceled"
    assert get_state(client.wait("k")) == ("settled", "canceled")
