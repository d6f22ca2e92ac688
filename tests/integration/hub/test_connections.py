"""Revoked members at the handshake, and the hub's limits on connections and their memory."""

import contextlib
import socket

import zmq
from zmq.utils.monitor import recv_monitor_message

from corral.actors.hub import proxy, server_socket
from corral.client.enrollment import enroll_member
from corral.protocol.hub import wire
from corral.protocol.storage.home import Home
from tests.integration.hub import flooding
from tests.integration.hub.harness import RawPeer
from tests.support.processes import wait_until

HEARTBEAT = {"type": "beat", "sent_at": 1, "protocol": 1}


def invite_and_enroll(hub, tmp_path, **invitation):
    return enroll_member(Home(tmp_path / "m"), wire.read_token(hub.hub_invite("m", **invitation)))


def is_handshake_accepted(token):
    with wire.create_dealer(zmq.Context.instance(), token) as dealer:
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        with dealer.get_monitor_socket(events) as monitor:
            dealer.connect(token.endpoint)
            assert monitor.poll(30_000)
            event = recv_monitor_message(monitor)["event"]
            dealer.disable_monitor()
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def wait_for_log(fleet, text):
    wait_until(lambda: text in fleet.hub.home.read_daemon_log(), text)


def test_revoked_client_fails_handshake_after_one_error_reply(fleet, hub, tmp_path):
    token = invite_and_enroll(hub, tmp_path, client=True)
    hub.hub_revoke("m")
    assert (
        "revoked" in fleet.connect_peer(token).send_request("list_operations")["error"]["message"]
    )
    assert not is_handshake_accepted(token)
    fleet.hub.kill_and_restart()
    assert fleet.add_client().ops() == []
    assert not is_handshake_accepted(token)


def test_revoked_host_fails_handshake_after_acknowledging_revocation(fleet, hub, tmp_path):
    token = invite_and_enroll(hub, tmp_path)
    hub.hub_revoke("m")
    host = fleet.connect_peer(token)
    host.send_frame(HEARTBEAT)
    assert host.receive_frame()["standing"] == "revoked"
    assert is_handshake_accepted(token)  # that HeartbeatAck may have been lost
    host.send_frame(HEARTBEAT | {"parting": "leaving"})
    host.receive_frame()
    assert not is_handshake_accepted(token)


def test_revoked_member_without_acknowledgement_has_limited_handshakes(hub, tmp_path):
    token = invite_and_enroll(hub, tmp_path)
    hub.hub_revoke("m")
    results = [
        is_handshake_accepted(token) for _ in range(server_socket.MAX_REVOKED_HANDSHAKES + 1)
    ]
    assert results == [True] * server_socket.MAX_REVOKED_HANDSHAKES + [False]


def test_multipart_messages_use_bounded_memory(fleet, tmp_path):
    with contextlib.closing(flooding.FloodingMember(fleet, tmp_path / "flood")) as member:
        initial_mib = flooding.read_memory_mib(fleet, "VmRSS")
        next(flooding.flood_with_parts(member, part_bytes=8 << 20))
        wait_for_log(fleet, "incomplete messages hold")
        assert fleet.add_client().ops() == []
        growth_mib = flooding.read_memory_mib(fleet, "VmHWM") - initial_mib
    assert growth_mib < 1.5 * (proxy.MAX_HELD_BYTES >> 20)


def test_connection_limit_closes_least_recently_used_connection(fleet, hub, tmp_path):
    token = invite_and_enroll(hub, tmp_path)
    for _ in range(server_socket.MAX_OTHER_CONNECTIONS + 1):
        assert "least recently used" not in fleet.hub.home.read_daemon_log()
        connection = fleet.connect_peer(token)
        connection.send_frame(HEARTBEAT)
        connection.receive_frame()
    wait_for_log(fleet, "least recently used")


def test_peers_with_same_routing_id_both_get_replies(fleet, hub, tmp_path):
    token = invite_and_enroll(hub, tmp_path, client=True)
    with contextlib.ExitStack() as resources:
        for _ in range(2):
            dealer = resources.enter_context(wire.create_dealer(zmq.Context.instance(), token))
            dealer.routing_id = b"same"
            dealer.connect(token.endpoint)
            assert RawPeer(dealer).send_request("hello", protocol=1)["welcome"]


def test_oversized_handshake_frame_closes_connection(fleet):
    address, _, port = fleet.endpoint.removeprefix("tcp://").partition(":")
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x01CURVE").ljust(64, b"\0")
    with socket.create_connection((address, int(port))) as peer:
        peer.sendall(greeting + b"\x06" + (1 << 20).to_bytes(8))
        wait_for_log(fleet, "a frame of 1048576 bytes is over the limit")
