from contextlib import closing
from types import SimpleNamespace

import zmq

from corral.actors.runtime.transport import Network, Transport
from corral.protocol.messages.calls import DeleteEnvironment
from tests.support.processes import wait_until


def test_frames_of_dead_process_are_dropped_after_its_successor_sends():
    received, start_times = [], iter([1.0, 2.0, 3.0])
    dispatcher = SimpleNamespace(
        announce_peer=lambda: None, send=lambda _, message: received.append(message.name)
    )
    clock = SimpleNamespace(now=start_times.__next__)
    network = Network(clock, {"local": "core", "remote": "other"}, "inproc://{}".format)
    with zmq.Context() as context, closing(Transport(network, context, "core")) as core:
        core.open()
        predecessor, successor = (
            Transport(network, context, "other"),
            Transport(network, context, "other"),
        )
        for sender, label in ((predecessor, "early"), (successor, "new"), (predecessor, "late")):
            sender._connect_peer("core")
            sender.send("local", DeleteEnvironment(label))
            sender.flush()
            while core.pull_socket.poll(50):
                core.receive(dispatcher)
        predecessor.close()
        successor.close()
    assert received == ["early", "new"]


def test_send_to_closed_peer_does_not_block_and_its_successor_is_reached():
    received, start_times = [], iter([1.0, 2.0, 3.0])
    dispatcher = SimpleNamespace(
        announce_peer=lambda: None, send=lambda _, message: received.append(message.name)
    )
    clock = SimpleNamespace(now=start_times.__next__)
    network = Network(clock, {"local": "core", "remote": "other"}, "inproc://{}".format)
    with zmq.Context() as context, closing(Transport(network, context, "core")) as core:
        with closing(Transport(network, context, "other")) as predecessor:
            predecessor.pull_socket.bind("inproc://other")
            core.open()
        wait_until(lambda: not core._push_sockets["other"].poll(0, zmq.POLLOUT))
        core.send("remote", DeleteEnvironment("lost"))
        core.flush()
        with closing(Transport(network, context, "other")) as successor:
            successor.open()
            core.pull_socket.poll()
            core.receive(dispatcher)
            core.send("remote", DeleteEnvironment("resent"))
            core.flush()
            while not received:
                successor.pull_socket.poll()
                successor.receive(dispatcher)
    assert received == ["resent"]


def test_flush_sends_one_multipart_message_that_is_received_in_order():
    received = []
    dispatcher = SimpleNamespace(
        announce_peer=lambda: None, send=lambda _, message: received.append(message.name)
    )
    clock = SimpleNamespace(now=lambda: 1.0)
    network = Network(clock, {"local": "core", "remote": "other"}, "inproc://{}".format)
    expected = [str(index) for index in range(300)]  # more than one `receive` reads
    with (
        zmq.Context() as context,
        closing(Transport(network, context, "core")) as core,
        closing(Transport(network, context, "other")) as other,
    ):
        core.open()
        other.open()
        assert core.pull_socket.poll(5000)
        core.receive(dispatcher)  # the announcement
        for name in expected:
            other.send("local", DeleteEnvironment(name))
        assert not core.pull_socket.poll(0)
        other.flush()
        assert core.pull_socket.poll(5000)
        core.receive(dispatcher)
        assert core.pull_socket.get(zmq.RCVMORE)
        assert core.pull_socket.poll(0)
        core.receive(dispatcher)
    assert received == expected
