"""TCP between a hub and a host, under the production listener and connector."""

import itertools
from collections import deque

import zmq

from corral.actors.hub.server_socket import HubSocket, PeerIdentity


class Network:
    """In the state "cut" it resets connections, and in "silent" it buffers all frames."""

    def __init__(self, simulation):
        self.simulation, self.state = simulation, "open"
        self.hub_socket, self.connections = None, {}
        self._routes = itertools.count()

    def create_connection(self, process):
        route = b"%d" % next(self._routes)
        connection = self.connections[route] = Connection(self, process, route)
        return connection

    def set_state(self, state):
        self.state = state
        for connection in list(self.connections.values()):
            if state == "cut":
                connection.reset()
            elif state == "open":
                connection.flush()


class Connection:
    """Stands in for the connector's socket and its monitor."""

    def __init__(self, network, process, route):
        self._network, self._process, self._route = network, process, route
        self._timeline, self._hub_socket = network.simulation.timeline, network.hub_socket
        self._in_flight = {"hub": deque(), "host": deque()}
        self._inbox, self._is_closed = deque(), False
        self.monitor = self.disable_monitor = Monitor()

    def get_monitor_socket(self, *_):
        return self.monitor

    def setsockopt(self, *_):
        pass

    def connect(self, _):
        if self._network.state == "cut" or self._hub_socket is None:
            self.reset()

    def send(self, frame, _=0, to="hub"):
        self._in_flight[to].append(frame)
        self._schedule_delivery(to)

    def recv(self, _):
        return self._inbox.popleft()

    def get(self, _):
        return zmq.POLLIN if self._inbox else 0

    def close(self, _=0):
        """Frames in flight may still arrive, and the hub may keep sending to this route."""
        self._is_closed = True
        self._timeline.call_later(self._network.simulation.rng.choice([0, 10]), self.reset)

    def reset(self):
        if self._network.connections.pop(self._route, None):
            self._timeline.call_later(0.001, self._notify_watcher, self.monitor)

    def flush(self):
        for to, frames in self._in_flight.items():
            for _ in frames:
                self._schedule_delivery(to)

    def _schedule_delivery(self, to):
        simulation = self._network.simulation
        delay = simulation.rng.expovariate(5 if simulation.should_inject("delay") else 500)
        self._timeline.call_later(delay, self._deliver_frame, to)

    def _deliver_frame(self, to):
        network, frames = self._network, self._in_flight[to]
        if network.state != "open" or not frames or self._route not in network.connections:
            return
        if self._hub_socket is not network.hub_socket:  # the hub's process has exited
            self.reset()
        elif to == "hub":
            self._hub_socket.receive_frame(self._route, frames.popleft())
        else:
            self._inbox.append(frames.popleft())
            self._notify_watcher(self)

    def _notify_watcher(self, source):
        if not self._is_closed:
            self._process.run(self._process.watched[source])


class Monitor:
    def close(self, _=0):
        pass

    __call__ = close


class SimulatedHubSocket(HubSocket):
    def __init__(self, process, registry, on_frame):
        self._process, self._registry, self._on_frame = process, registry, on_frame
        self._network, self.endpoint = process.cluster.simulation.network, None

    def listen(self, endpoint):
        self._network.hub_socket, self.endpoint = self, endpoint

    def receive_frame(self, route, frame):
        self._process.run(
            self._on_frame, PeerIdentity(self._registry.hosts["h"], route, True), frame
        )

    def check_rate_limit(self, *_):
        pass

    def has_backlog(self, _):
        return False

    def send_frame(self, route, frame):
        if connection := self._network.connections.get(route):
            connection.send(frame, to="host")
        return connection is not None

    def close(self):
        self._network.hub_socket = None
