"""A mock daemon that holds the daemon lock and replies as a test configures."""

import fcntl
import queue
import threading

import pytest
import zmq

from corral.protocol.api.codec import Decoder, encode
from corral.protocol.api.replies import AnyReply, Welcome
from corral.protocol.api.requests import Call, Hello, Ping
from corral.protocol.api.version import FEATURES, PROTOCOL, RELEASE
from corral.protocol.sockets import SocketDirectory, open_socket
from corral.protocol.storage.home import Home
from tests.support.processes import wait_until


class MockGateway:
    """`handler(call)` returns the fields of a reply, or None to send no reply."""

    def __init__(self, path):
        self.home = Home(path)
        self.home.create()
        self.welcome = Welcome(PROTOCOL, RELEASE, FEATURES)
        self.working = True  # the reply to pings, or None for no reply
        self.handler = lambda call: None
        self.calls = []
        self._peers = {}
        self._outbox = queue.SimpleQueue()
        self._lock = self.home.daemon_lock.open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def get_calls(self, request_type):
        return [call for call in self.calls if isinstance(call.request, request_type)]

    def wait_for_call(self, request_type, count=1):
        """Wait for the `count`th call of `request_type`."""
        wait_until(
            lambda: len(self.get_calls(request_type)) >= count,
            f"{count} of {request_type.__name__}",
        )
        return self.get_calls(request_type)[count - 1]

    def send_reply(self, call, **fields):
        self.send(call, encode(AnyReply(call.id, **fields)))

    def send(self, call, frame):
        self._outbox.put([self._peers[call.id], frame])

    def exit(self):
        self._is_closing = True

    def close(self):
        self.exit()
        self._thread.join()

    def _serve(self):
        directory = SocketDirectory(self.home.run)
        with self._lock, zmq.Context() as context, open_socket(context, zmq.ROUTER, 500) as socket:
            socket.bind(directory.endpoint("gateway"))
            while not (self._is_closing and self._outbox.empty()):
                while not self._outbox.empty():
                    socket.send_multipart(self._outbox.get())
                if socket.poll(2):
                    self._handle_frame(*socket.recv_multipart())
        directory.close()

    def _handle_frame(self, peer, frame):
        call = Decoder(Call).decode(frame)
        self._peers[call.id] = peer
        self.calls.append(call)
        if isinstance(call.request, Hello):
            self.send_reply(call, welcome=self.welcome)
        elif isinstance(call.request, Ping):
            if self.working is not None:
                self.send_reply(call, working=self.working)
        elif fields := self.handler(call):
            self.send_reply(call, **fields)


@pytest.fixture
def gateway(home):
    gateway = MockGateway(home.path)
    yield gateway
    gateway.close()
