"""Addresses, the three effects, and the events that the runtime sends.

An address is a kind of actor, followed by `/name` if that kind has many instances. It does not
depend on the actor's process. Times in messages are on the runtime's clock, which changes of the
wall clock do not affect.
"""

from msgspec import Struct

GATEWAY = "gateway"
SHUTDOWN = "shutdown"
JOURNAL = "journal"
ADMISSION = "admission"
STATUS_INDEX = "roster"
STORE = "store"
KEEPERS = "keepers"
JOBS = "jobs"
SPARES = "spares"
GIT_HEAD = "heads"
HUB = "hub"
UPLINK = "uplink"


def get_fence_address(key: str) -> str:
    return f"fence/{key}"


def get_batch_address(key: str) -> str:
    return f"batch/{key}"


def get_session_address(agent_id: str) -> str:
    return f"session/{agent_id}"


def get_workspace_address(workspace_id: str) -> str:
    return f"workspace/{workspace_id}"


def get_merge_queue_address(queue_id: str) -> str:
    return f"merge_queue/{queue_id}"


def get_host_address(name: str) -> str:
    return f"host/{name}"


def get_query_address(reply_to: str) -> str:
    return f"errand/{reply_to}"


class Message(Struct, frozen=True, tag="Message", omit_defaults=True):
    """The base of all that an actor can receive."""


class Send(Struct, frozen=True, tag="Send"):
    to: str
    message: Message


class SetTimer(Struct, frozen=True, tag="Alarm"):
    """Request a Tick at this time, unless one is due sooner."""

    at: float


class StopActor(Struct, frozen=True, tag="Retire"):
    """Free this machine's memory. The next message to its address creates a new one."""


Effect = Send | SetTimer | StopActor


class Tick(Message, frozen=True, tag="Tick"):
    """A timer has expired. A machine checks its own deadlines, so an extra Tick is harmless."""


class PeerUp(Message, frozen=True, tag="PeerUp"):
    """Another process has started, and messages to its predecessor may be lost: resend them."""
