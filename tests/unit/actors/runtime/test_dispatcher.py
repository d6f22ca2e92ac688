import math
import random

import pytest

from corral.actors.runtime.dispatcher import Dispatcher
from corral.actors.runtime.interfaces import IOActor
from corral.actors.runtime.timers import Timers
from corral.protocol.messages.base import PeerUp, Send, SetTimer, StopActor, Tick


class EchoMachine:
    """Returns each list that it receives as its effects."""

    def __init__(self, name):
        self.events = []

    def step(self, event, now):
        self.events.append(event)
        return event if isinstance(event, list) else []


class BatchingActor(IOActor):
    def __init__(self):
        self.pending, self.batches = [], []

    def handle(self, message):
        self.pending.append(message)

    def flush(self):
        if self.pending:
            self.batches.append(self.pending)
            self.pending = []


class Harness:
    def __init__(self):
        self.now, self.remote_messages, self.steps = 0, [], []
        self.dispatcher = Dispatcher(
            lambda: self.now,
            {"m": EchoMachine},
            lambda to, message: self.remote_messages.append((to, message)),
            lambda actor, now, event, effects: self.steps.append((actor, event)),
        )

    def deliver(self, to, message):
        self.dispatcher.send(to, message)
        self.dispatcher.run()


def test_send_reaches_local_and_remote_addresses():
    harness = Harness()
    harness.deliver("m/a", [Send("m/b/with/slashes", "local"), Send("elsewhere/c", "remote")])
    assert harness.dispatcher.machines["m/b/with/slashes"].events == ["local"]
    assert harness.remote_messages == [("elsewhere/c", "remote")]


def test_io_actor_flushes_once_after_queue_is_empty():
    harness = Harness()
    harness.dispatcher.io_actors["disk"] = disk = BatchingActor()
    harness.deliver("m/a", [Send("disk", 1), Send("m/b", [Send("disk", 2)])])
    assert disk.batches == [[1, 2]]


def test_remote_messages_are_flushed_before_and_after_io_actor_flushes():
    calls = []
    dispatcher = Dispatcher(
        lambda: 0, {}, lambda _, message: calls.append(message), None, lambda: calls.append("flush")
    )

    class ReplyingActor(IOActor):
        def flush(self):
            if "reply" not in calls:
                dispatcher.send("elsewhere", "reply")

    dispatcher.io_actors["replier"] = ReplyingActor()
    dispatcher.send("elsewhere", "first")
    dispatcher.send("elsewhere", "second")
    dispatcher.run()
    assert calls == ["first", "second", "flush", "reply", "flush"]


def test_earliest_timer_fires_once_and_stop_cancels_timers():
    harness = Harness()
    harness.deliver("m/a", [SetTimer(5), SetTimer(9)])
    harness.deliver("m/b", [SetTimer(5), StopActor()])
    harness.steps.clear()
    for harness.now in (4, 5, 10):
        harness.dispatcher.run()
    assert harness.steps == [("m/a", Tick())]


def test_new_peer_is_announced_to_every_machine():
    harness = Harness()
    harness.deliver("m/a", []), harness.deliver("m/b", [])
    harness.dispatcher.announce_peer()
    harness.dispatcher.run()
    assert harness.steps[2:] == [("m/a", PeerUp()), ("m/b", PeerUp())]


def test_step_that_raises_is_reported_to_observer():
    harness = Harness()
    harness.dispatcher.machines["m/a"] = object()
    with pytest.raises(AttributeError):
        harness.deliver("m/a", "invalid")
    assert harness.steps == [("m/a", "invalid")]


@pytest.mark.parametrize("seed", range(20))
def test_timers_match_dict_model_with_bounded_heap(seed):
    rng, timers, model, now = random.Random(seed), Timers(), {}, 0
    for _ in range(3000):
        key, at = rng.randrange(30), now + rng.uniform(0, 500)
        if rng.random() < 0.5:
            timers.set(key, at)
            model[key] = min(at, model.get(key, math.inf))
        elif rng.random() < 0.8:
            timers.cancel(key)
            model.pop(key, None)
        else:
            now += rng.random()
            due = sorted((k for k in model if model[k] <= now), key=model.get)
            assert timers.pop_due(now) == due
            model = {k: at for k, at in model.items() if at > now}
        assert timers.earliest <= min(model.values(), default=math.inf)
        assert len(timers._heap) < 200
