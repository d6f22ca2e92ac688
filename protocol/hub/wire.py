"""The frames that a hub and its hosts exchange over TCP, invitation tokens, and their sockets."""

import base64
import binascii
import re
from collections.abc import Sized
from typing import Annotated, Literal

import msgspec
import zmq
from msgspec import Meta, Raw, Struct, field
from msgspec.structs import replace

from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.merge_options import MERGING
from corral.protocol.api.replies import AnyReply, HasReply
from corral.protocol.api.requests import CurveKey, Permissions
from corral.protocol.api.results import MemberRole
from corral.protocol.api.sandbox_options import SANDBOX
from corral.protocol.api.unattended import UNATTENDED
from corral.protocol.api.version import PROTOCOL
from corral.protocol.messages.usage import MAX_REPORT_ROWS, RowRevision, UsageRow
from corral.protocol.sockets import Context, Socket, open_socket

HEARTBEAT_INTERVAL_S = 1.0
LINK_TIMEOUT_S = 5.0  # a link that has carried nothing for this long is down
MAX_CALL_BYTES = 20 << 20
MAX_WIRE_BYTES = 64 << 20  # ZeroMQ drops the connection of a peer that sends more

# Features that each side of a link advertises. Release 0.1.0 has none.
USAGE_REPORTS = "usage_reports"
SAFE_DEFAULTS = "safe_defaults"  # literal prompts, untrusted pull requests, guarded permissions
BATCHES = "batches"  # `base_from`
LINK_FEATURES = (USAGE_REPORTS, SAFE_DEFAULTS, UNATTENDED, SANDBOX, MERGING, BATCHES)

Features = Annotated[tuple[Annotated[str, Meta(max_length=64)], ...], Meta(max_length=256)]
Timestamp = Annotated[float, Meta(ge=0, le=1e12)]
_TOKEN_PREFIX = "corral1."
_ENDPOINT = r"(?:tcp://)?(\*|[\w.-]+|\[[\w:.%]+\]):(\*|\d{1,5})"


class Token(Struct, frozen=True):
    """An invitation: the hub's endpoint and public key, and a key pair that can enroll once."""

    endpoint: str
    hub_key: CurveKey
    secret_key: CurveKey
    public_key: CurveKey  # of that secret key, since not every binding can derive it
    name: str
    role: MemberRole

    def with_key(self, secret_key: str) -> Token:
        return replace(self, secret_key=secret_key, public_key=derive_public_key(secret_key))

    def to_text(self) -> str:
        return _TOKEN_PREFIX + base64.urlsafe_b64encode(codec.encode(self), padded=False).decode()


class Heartbeat(Struct, frozen=True, tag="beat", omit_defaults=True):
    """A host's ping. The first one on a connection opens it for work."""

    sent_at: Timestamp
    protocol: int
    # Clear: the hub's work has ended.
    leave_stage: Literal["leaving", "clear"] | None = field(default=None, name="parting")
    features: Features = ()


class HostAnswer(Struct, HasReply, frozen=True, tag="answer"):
    reply: AnyReply


class HeartbeatAck(Struct, frozen=True, tag="echo"):
    """The two times bound the difference between the clocks."""

    sent_at: Timestamp
    hub_time: Timestamp
    membership: Literal["member", "revoked", "dismissed"] = field(name="standing")
    protocol: int = PROTOCOL
    features: Features = ()


class UsageReport(Struct, frozen=True, tag="usage_report"):
    """From a host, if the hub has USAGE_REPORTS. It is resent until a UsageAck arrives."""

    revision: RowRevision
    rows: Annotated[tuple[UsageRow, ...], Meta(max_length=MAX_REPORT_ROWS)]


class UsageAck(Struct, frozen=True, tag="usage_ack"):
    """The hub has committed the report of this revision."""

    revision: RowRevision


class Dispatch(Struct, frozen=True, tag="dispatch", omit_defaults=True):
    """A call from the hub to a host."""

    id: Annotated[str, Meta(min_length=1, max_length=128)]
    request: Raw  # decoded separately, so that a host can reject an unknown request type
    as_of: Timestamp  # on the hub's clock: the timeout and the lease count from here
    scope: Annotated[str, Meta(pattern=r"^(hub:[0-9a-f]{12}:)?$")] = ""  # of the calling client
    ceiling: Permissions | None = None
    environ: bytes = b""  # added to the host's environment
    allow_ceiling: tuple[str, ...] | None = None  # it filters the agent's own `--allow` patterns


def check_size(call: Sized) -> None:
    if len(call) > MAX_CALL_BYTES:
        message = (
            f"A call of {len(call)} bytes is over the hub's limit of {MAX_CALL_BYTES >> 20} MiB. "
            "Put long input in a file on the host."
        )
        raise CorralError(ErrorCode.LIMIT_EXCEEDED, message)


def read_token(text: str) -> Token:
    body = "".join(text.split()).lstrip("\ufeff")
    try:
        if not body.startswith(_TOKEN_PREFIX):
            raise ValueError(body)
        base64_text = body.removeprefix(_TOKEN_PREFIX)
        content = base64.b64decode(
            base64_text, b"-_", validate=False, padded=False, ignorechars=b""
        )
        token = msgspec.json.decode(content, type=Token)
        if derive_public_key(token.secret_key) != token.public_key:
            raise ValueError(body)
        parse_tcp_endpoint(token.endpoint)
    except ValueError, binascii.Error, msgspec.DecodeError, zmq.ZMQError, CorralError:
        message = "The invitation is incomplete. Copy the whole output of `corral hub invite`."
        raise CorralError(ErrorCode.INVALID_REQUEST, message) from None
    return token


def parse_tcp_endpoint(text: str) -> str:
    match = re.fullmatch(_ENDPOINT, text.strip(), re.ASCII | re.IGNORECASE)
    if not match or (match[2] != "*" and int(match[2]) > 65535):
        message = f"{text!r} is not a TCP endpoint. Write it like tcp://0.0.0.0:7447."
        raise CorralError(ErrorCode.INVALID_REQUEST, message)
    return f"tcp://{match[1]}:{match[2]}"


def derive_public_key(secret_key: str) -> str:
    return zmq.curve_public(secret_key.encode()).decode()


def generate_secret_key() -> str:
    return zmq.curve_keypair()[1].decode()


def create_dealer(context: Context, token: Token) -> Socket:
    """Return an unconnected socket that authenticates to the hub of `token`, and no other."""
    socket = open_socket(context, zmq.DEALER)
    socket.setsockopt(zmq.IPV6, "[" in token.endpoint)
    socket.setsockopt(zmq.RECONNECT_IVL, 100)
    socket.setsockopt(zmq.RECONNECT_IVL_MAX, 1000)
    socket.setsockopt(zmq.SNDHWM, 0)  # never block: the number of open calls bounds the queue
    socket.setsockopt(zmq.CURVE_SERVERKEY, token.hub_key.encode())
    socket.setsockopt(zmq.CURVE_SECRETKEY, token.secret_key.encode())
    socket.setsockopt(zmq.CURVE_PUBLICKEY, token.public_key.encode())
    return socket
