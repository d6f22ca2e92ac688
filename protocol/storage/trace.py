"""The trace format: JSON Lines that record each state machine's events and effects."""

from typing import Any

import msgspec
from msgspec import Struct

VERSION = 1


class Unrecorded:
    """Bytes in an effect that traces omit, such as a machine's own state."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data


class TraceLine(Struct, frozen=True, omit_defaults=True):
    pass


class TraceHeader(TraceLine, frozen=True, tag="trace"):
    """The first line of every file."""

    version: int
    release: str
    redacted: bool = False


class TraceStart(TraceLine, frozen=True, tag="start"):
    """From here on, the process has only the state machines in the snapshots that follow."""

    at: float
    shell: str  # the name of the process
    boot: str
    restarted: bool = False  # False if the process has only started a new file
    release: str | None = None  # export copies it from the header of the recorded file


class Snapshot(TraceLine, frozen=True, tag="snapshot"):
    at: float
    actor: str
    state: Any


class TraceStep(TraceLine, frozen=True, tag="step"):
    """Export adds the last three fields, because computing them would slow recording."""

    at: float
    actor: str
    event: Any
    effects: Any  # None: the machine raised an exception
    step: int = 0  # counts from 1, without gaps
    cause: int | None = None  # the step whose effect led to this event
    crc: int | None = None


class TraceEnd(TraceLine, frozen=True, tag="end"):
    steps: int


def _encode_unrecorded_as_null(value: object) -> None:
    if not isinstance(value, Unrecorded):
        raise NotImplementedError


encoder = msgspec.json.Encoder(enc_hook=_encode_unrecorded_as_null)
