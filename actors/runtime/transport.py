"""Messages between event loops, over ZeroMQ.

Messages are never reordered, but a crash loses those in flight. Each frame therefore carries its
sender's start time, and a receiver that sees a newer one has its actors resend what is pending.
"""

from collections.abc import Callable, Mapping

import zmq
from msgspec import Struct

from corral.actors.runtime.clock import Clock
from corral.actors.runtime.dispatcher import Dispatcher
from corral.actors.runtime.supervisor import LazyChild
from corral.protocol.api import codec
from corral.protocol.messages import hub, merges, spares, workspaces
from corral.protocol.messages.base import Message
from corral.protocol.messages.calls import (
    ClientRequest,
    ClientResponse,
    DeleteEnvironment,
    DescribeAgents,
    EventsReadable,
)
from corral.protocol.messages.hooks import NeedsInput
from corral.protocol.messages.instructions import (
    Abort,
    ExecuteTask,
    Finished,
    IdleTimeoutExpired,
    Progress,
    RequestSwap,
    SuspendAgent,
    SwapDecided,
    UsageUpdated,
)
from corral.protocol.messages.journal import Recover
from corral.protocol.messages.usage import UsageMessage
from corral.protocol.sockets import Context, Socket, open_socket, receive_available

RemoteMessage = (
    ExecuteTask
    | Abort
    | Progress
    | UsageUpdated
    | Finished
    | IdleTimeoutExpired
    | SuspendAgent
    | RequestSwap
    | SwapDecided
    | DescribeAgents
    | EventsReadable
    | ClientResponse
    | DeleteEnvironment
    | ClientRequest
    | NeedsInput
    | Recover
    | workspaces.LoadWorkspace
    | workspaces.WorkspaceLoaded
    | workspaces.SaveWorkspace
    | workspaces.WorkspaceSaved
    | workspaces.StopIdleAgent
    | workspaces.IdleAgentStopped
    | workspaces.RunQuery
    | workspaces.ScriptOutput
    | workspaces.Evict
    | workspaces.Evicted
    | merges.LoadMergeQueue
    | merges.MergeQueueLoaded
    | spares.KeepSpares
    | spares.ReleaseSpares
    | spares.SparesReleased
    | spares.LoadSpares
    | spares.SparesLoaded
    | merges.SaveMergeQueue
    | merges.MergeQueueSaved
    | UsageMessage
    | hub.Relay
    | hub.Relayed
    | hub.Forget
    | hub.Forwarded
    | hub.Returned
    | hub.FindKeys
    | hub.KeysFound
)


class TransportFrame(Struct, frozen=True, array_like=True):
    """A frame with no `message` only announces its sender."""

    sender: str
    started_at: float
    to: str = ""
    message: RemoteMessage | None = None


_decoder = codec.Decoder(TransportFrame)
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE | zmq.NOBLOCK)


class Network(Struct, frozen=True):
    """What all event loops of one daemon share."""

    clock: Clock
    process_names: Mapping[str, str]  # by kind of actor
    get_endpoint: Callable[[str], str]  # takes a process name
    lazy_children: Mapping[str, LazyChild] = {}


class Transport:
    def __init__(self, network: Network, zmq_context: Context, process_name: str) -> None:
        self._zmq_context = zmq_context
        self._network = network
        self._process_name = process_name
        self._started_at = network.clock.now()
        self._peer_start_times: dict[str, float] = {}
        self._push_sockets: dict[str, Socket] = {}
        self._outboxes: dict[str, list[bytes]] = {}  # the encoded frames for each peer
        self.pull_socket = open_socket(zmq_context, zmq.PULL)

    def open(self) -> None:
        self.pull_socket.bind(self._network.get_endpoint(self._process_name))
        for peer in sorted(set(self._network.process_names.values()) - {self._process_name}):
            lazy_child = self._network.lazy_children.get(peer)
            if lazy_child is None or lazy_child.is_required():
                self._connect_peer(peer)

    def send(self, to: str, message: Message) -> None:
        """Queue `message` until the next `flush`."""
        peer = self._network.process_names[to.partition("/")[0]]
        if peer not in self._push_sockets:
            self._network.lazy_children[peer].wake()
            self._connect_peer(peer)
        frame = TransportFrame(self._process_name, self._started_at, to, message)  # type: ignore[arg-type]
        self._outboxes.setdefault(peer, []).append(codec.encode(frame))

    def flush(self) -> None:
        """Send each peer one multipart message, so that it wakes once and commits once for all."""
        while self._outboxes:
            peer, frames = self._outboxes.popitem()
            _push_frames(self._push_sockets[peer], frames)

    def receive(self, dispatcher: Dispatcher) -> None:
        for frame in map(_decoder.decode, receive_available(self.pull_socket)):
            latest_start_time = self._peer_start_times.get(frame.sender, 0)
            if frame.started_at < latest_start_time:
                continue  # its sender has died, and the successor may have acted without this frame
            if frame.started_at > latest_start_time:
                self._peer_start_times[frame.sender] = frame.started_at
                self._connect_peer(frame.sender)
                dispatcher.announce_peer()
            if frame.message is not None:
                dispatcher.send(frame.to, frame.message)

    def close(self) -> None:
        for socket in (self.pull_socket, *self._push_sockets.values()):
            socket.close()

    def _connect_peer(self, peer: str) -> None:
        """Always with a new socket, because the old one may still be writing to a dead process."""
        if peer in self._push_sockets:
            self._push_sockets[peer].close()
        socket = self._push_sockets[peer] = open_socket(self._zmq_context, zmq.PUSH)
        socket.setsockopt(zmq.SNDHWM, 0)  # a send never blocks; admission bounds what is sent
        socket.connect(self._network.get_endpoint(peer))
        _push_frames(socket, [codec.encode(TransportFrame(self._process_name, self._started_at))])


def _push_frames(socket: Socket, frames: list[bytes]) -> None:
    """`inproc://` does not reconnect, so a blocking send to a closed peer would never return."""
    try:
        for frame in frames[:-1]:
            socket.send(frame, _MORE)
        socket.send(frames[-1], _NOBLOCK)
    except zmq.Again:
        return  # lost as in a crash: the peer's successor announces itself, and gets a resend
