"""Real event loops in threads, over inproc://, under the real supervisor."""

import contextlib
import queue
import threading

import pytest
import zmq

from corral.actors.runtime import supervisor as supervisor_module
from corral.actors.runtime.children import EventLoopThread
from corral.actors.runtime.clock import Clock
from corral.actors.runtime.event_loop import ProcessSpec
from corral.actors.runtime.interfaces import IOActor
from corral.actors.runtime.transport import Network
from corral.actors.runtime.wakeup import WakeupSocket
from corral.actors.runtime.worker import ThreadedActor
from corral.protocol.api.errors import CorralError
from corral.protocol.messages.instructions import IdleTimeoutExpired

NETWORK = Network(Clock("boot", 0), {"sender": "a", "receiver": "b"}, "inproc://{}".format)


class LoggingActor(IOActor):
    """Logs its calls to `events`. The one named "sender" sends a message to each new peer."""

    def __init__(self, context, name, events, should_fail=False):
        self.context, self.name, self.events, self.should_fail = context, name, events, should_fail

    def handle(self, message):
        self.events.put(f"{self.name} received")
        if self.should_fail:
            raise ZeroDivisionError

    def handle_peer_up(self):
        if self.name == "sender":
            self.context.send("receiver", IdleTimeoutExpired())

    def close(self):
        self.events.put(f"{self.name} closed")


@contextlib.contextmanager
def run_supervisor(*specs):
    with zmq.Context() as context, contextlib.closing(WakeupSocket()) as quit_socket:
        children = [EventLoopThread(spec, NETWORK, context) for spec in specs]
        supervisor = supervisor_module.Supervisor(children, lambda: None)
        supervisor_thread = threading.Thread(target=supervisor.run, args=(quit_socket,))
        try:
            supervisor.start()
            supervisor_thread.start()
            yield
        finally:
            quit_socket.wake()
            if supervisor_thread.ident:
                supervisor_thread.join()
            supervisor.stop()


def test_crashed_event_loop_closes_actors_restarts_and_gets_resend():
    events, failure_flags = queue.Queue(), iter([True, False])
    sender = ProcessSpec(
        "a", {}, {"sender": lambda context: LoggingActor(context, "sender", events)}
    )
    receiver = ProcessSpec(
        "b",
        {},
        {
            "receiver": lambda context: LoggingActor(
                context, "receiver", events, next(failure_flags)
            )
        },
    )
    with run_supervisor(sender, receiver):
        assert [events.get(timeout=30) for _ in range(3)] == [
            "receiver received",
            "receiver closed",
            "receiver received",
        ]
    assert list(events.queue) == [
        "receiver closed",
        "sender closed",
    ]  # in the reverse of their order


def test_child_that_reports_start_error_is_not_retried():
    attempts = []

    def raise_start_error(context):
        attempts.append(1)
        raise CorralError("bad", "It is bad.")

    with (
        pytest.raises(CorralError, match="It is bad"),
        run_supervisor(ProcessSpec("a", {}, {"sender": raise_start_error})),
    ):
        pass
    assert len(attempts) == 1


def test_repeated_start_failures_raise_after_max_attempts(monkeypatch):
    monkeypatch.setattr(supervisor_module, "RESTART_DELAY_S", 0.001)
    attempts = []
    failing_spec = ProcessSpec("a", {}, {"sender": lambda context: attempts.append(1) or 1 / 0})
    with pytest.raises(CorralError, match="keeps failing"), run_supervisor(failing_spec):
        pass
    assert len(attempts) == 1 + supervisor_module.MAX_START_ATTEMPTS


def test_worker_error_fails_event_loop_and_closes_actors():
    events, functions = queue.Queue(), iter([lambda: 1 / 0, lambda: "result"])

    def create_actor(context):
        context.run_in_worker(next(functions), events.put)
        return LoggingActor(context, "receiver", events)

    with run_supervisor(ProcessSpec("a", {}, {"sender": create_actor})):
        assert [events.get(timeout=30) for _ in range(2)] == ["receiver closed", "result"]


def test_stop_delivers_reply_of_threaded_actor_that_is_still_busy():
    events, stop_requested = queue.Queue(), threading.Event()

    class BlockingActor(IOActor):
        def __init__(self, send):
            self.send = send

        def handle(self, message):
            events.put("started")
            stop_requested.wait(30)
            self.send("sender", message)

    class ObservedThreadedActor(ThreadedActor):
        def drain(self):
            if is_serving:
                stop_requested.set()
            return super().drain()

    def create_sender(context):
        context.call_at(0, lambda: context.send("blocking", IdleTimeoutExpired()))
        return LoggingActor(context, "local", events)

    io_actors = {
        "sender": create_sender,
        "blocking": lambda context: ObservedThreadedActor(
            context, BlockingActor, IdleTimeoutExpired
        ),
    }
    is_serving = False
    with run_supervisor(ProcessSpec("a", {}, io_actors)):
        assert events.get(timeout=30) == "started"
        is_serving = True
    assert list(events.queue) == ["local received", "local closed"]
