"""The handle that replaces the local daemon's in a client that was given an invitation."""

import os

import zmq

from corral.client.daemon import Daemon, DaemonStatus
from corral.client.enrollment import enroll_member
from corral.client.transport import Dealer, get_process_context
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.hub import wire
from corral.protocol.hub.wire import Token
from corral.protocol.storage.home import Home

_ACK_TIMEOUT_MS = 10_000  # after this, ZeroMQ closes the TCP connection and reconnects


class RemoteHub(Daemon):
    """`start` enrolls with the hub, and `is_running` tells whether that is done."""

    is_remote = True

    def __init__(self, home: Home, invitation: str) -> None:
        self.home, self.is_inside_agent, self.calling_agent = home, False, None
        self._invitation = wire.read_token(invitation)
        self._credential: Token | None = None
        if self._invitation.role == "host":
            message = "That invitation is for a host. Make one with `corral hub invite --client`."
            raise CorralError(ErrorCode.INVALID_REQUEST, message)

    def is_running(self) -> bool:
        return self._credential is not None

    def start(self) -> None:
        self._credential = enroll_member(self.home, self._invitation)

    def get_status(self) -> DaemonStatus:
        return DaemonStatus(self.is_running(), ())

    def connect(self) -> Dealer:
        assert self._credential
        socket = wire.create_dealer(get_process_context(os.getpid()), self._credential)
        socket.setsockopt(zmq.TCP_MAXRT, _ACK_TIMEOUT_MS)
        return Dealer(socket, self._credential.endpoint)

    def validate_frame(self, frame: bytes) -> None:
        wire.check_size(frame)

    def make_downtime_error(self, timeout_s: float) -> CorralError:
        return CorralError(
            ErrorCode.HUB_UNREACHABLE,
            f"The hub at {self._invitation.endpoint} has not answered for {timeout_s:g} s, and may "
            "have acted on the request. Once it is back, repeat the request with the same key. "
            "A revoked client gets no answer either, and needs a new invitation.",
        )

    def has_keepers(self) -> bool:
        return True  # so that `daemon_stop` sends its request, which the hub rejects
