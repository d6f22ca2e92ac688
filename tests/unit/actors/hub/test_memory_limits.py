"""Limits on the memory that one member can make the hub use."""

import itertools
import random

import pytest

from corral.actors.hub import clients, proxy_connection
from corral.actors.hub.host import MAX_OPEN_CHARS, MAX_OPEN_PHASES, HostMachine
from corral.actors.hub.messages import HostState
from corral.protocol.api.requests import Call, Cancel, Run
from corral.protocol.messages.hub import Forget, Relay
from corral.protocol.storage.records import GracePeriods
from tests.support.driver import expect_error

LONG_PROMPT = "x" * (8 << 20)


def build_long_run(key):
    return Run(key, LONG_PROMPT, "scripted", ".")


def test_open_call_byte_limit_rejects_large_call_but_not_cancel():
    open_calls, size = clients.OpenCalls(), clients.MAX_OPEN_BYTES // 2
    for name in ("a", "a", "b"):  # a resent call counts once
        open_calls.add_call(b"route", Call(name, build_long_run(name)), size)
    assert (
        expect_error(open_calls.add_call, b"route", Call("c", build_long_run("c")), size).code
        == "hub_busy"
    )
    open_calls.add_call(b"route", Call("cancel", Cancel("a")), 100)
    assert [open_calls.pop_call(b"route", name) for name in ("cancel", "a")] == ["a", "a"]
    open_calls.add_call(b"route", Call("c", build_long_run("c")), size)


def test_open_prompt_size_is_limited_per_client_for_disconnected_host():
    host, numbers = HostMachine("h", HostState(first_joined_at=0)), itertools.count(1)

    def is_refused(scope):
        key = f"{scope}{(number := next(numbers))}"
        relay = Relay(key, number, "run", build_long_run(key), 1, GracePeriods(), is_first=True)
        (effect,) = host.step(relay, 1)
        return effect.message.refused

    full_scope, other_scope = "hub:0123456789ab:", "hub:ba9876543210:"
    prompt_capacity = MAX_OPEN_CHARS // len(LONG_PROMPT)
    assert [is_refused(full_scope) for _ in range(prompt_capacity + 1)] == [
        False
    ] * prompt_capacity + [True]
    assert not is_refused(other_scope)
    host.step(Forget(1), 1)
    assert not is_refused(full_scope)


@pytest.mark.parametrize("seed", range(20))
def test_frame_window_admits_whole_stream_for_any_chunk_boundaries(seed):
    rng, window = random.Random(seed), proxy_connection.FrameWindow()
    payload_sizes = [rng.choice([0, 1, 222, 223, 5000]) for _ in range(60)]
    sizes = [200, 292, *(size + proxy_connection.CURVE_OVERHEAD_BYTES for size in payload_sizes)]
    frames = [
        (bytes([0, size]) if size < 256 else b"\2" + size.to_bytes(8)) + bytes(size)
        for size in sizes
    ]
    stream = bytes(64) + b"".join(frames)
    frame_ends = list(itertools.accumulate(map(len, frames), initial=64))[3:]
    index = released_count = 0
    while index < len(stream):
        end = min(index + rng.choice([1, 3, 700, 20_000]), len(stream))
        index = window.admit_bytes(stream[:end], index)
        if index < end:
            assert index == frame_ends[released_count + proxy_connection.MAX_WINDOW_FRAMES - 1]
            window.release_frame(payload_sizes[released_count])
            released_count += 1
    for size in payload_sizes[released_count:]:
        window.release_frame(size)
    assert window.held_bytes == 0


def test_open_phase_count_is_limited_for_disconnected_host():
    host = HostMachine("h", HostState(first_joined_at=0))

    def is_refused(number):
        key = f"hub:0123456789ab:{number}"
        relay = Relay(
            key, number, "run", Run(key, "x", "scripted", "."), 1, GracePeriods(), is_first=True
        )
        return host.step(relay, 1)[0].message.refused

    assert not any(map(is_refused, range(MAX_OPEN_PHASES)))
    assert is_refused(MAX_OPEN_PHASES)
    host.step(Forget(0), 1)
    assert not is_refused(MAX_OPEN_PHASES + 1)
