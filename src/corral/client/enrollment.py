"""Exchanges a single-use invitation for a secret key that never leaves this home."""

import zmq
from msgspec.structs import replace

from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import ErrorReply, MemberReply, Reply, check_reply, decode_reply
from corral.protocol.api.requests import Call, Enroll
from corral.protocol.hub import credentials, wire
from corral.protocol.hub.credentials import Credential
from corral.protocol.hub.wire import Token
from corral.protocol.storage.digests import compute_digest
from corral.protocol.storage.home import Home

_MAX_ATTEMPTS = 5
_ATTEMPT_TIMEOUT_S = 2.0


def get_credential_name(invitation: Token) -> str:
    return f"credential-{compute_digest(invitation.secret_key)}.json"


def read_host_invitation(home: Home, text: str) -> Token:
    """Raise the errors that `Join` would raise, before `enroll_member` uses up the invitation."""
    invitation = wire.read_token(text)
    if invitation.role != "host":
        message = "That invitation is for a program: give it to `Client(hub=...)`."
        raise CorralError(ErrorCode.INVALID_REQUEST, message)
    if home.hub_membership.exists() and not (home.hub / get_credential_name(invitation)).exists():
        raise credentials.make_already_joined_error()
    return invitation


def enroll_member(home: Home, invitation: Token) -> Token:
    """Return the token with this home's key, which is stored before it is sent to the hub."""
    path = home.hub / get_credential_name(invitation)
    if not path.exists():
        home.create()
        token = invitation.with_key(wire.generate_secret_key())
        credentials.write_key_file(path, Credential(token), keep_existing=True)
    credential = credentials.read_key_file(path, Credential)
    assert credential
    if not credential.enrolled:
        reply = _send_enrollment(invitation, Enroll(credential.token.public_key))
        if isinstance(reply, ErrorReply) and reply.error.code == ErrorCode.FORBIDDEN:
            path.unlink(missing_ok=True)
        check_reply(reply, MemberReply)
        credentials.write_key_file(path, replace(credential, enrolled=True))
    return credential.token


def _send_enrollment(invitation: Token, request: Enroll) -> Reply:
    with zmq.Context() as context, wire.create_dealer(context, invitation) as socket:
        socket.connect(invitation.endpoint)
        for _ in range(_MAX_ATTEMPTS):
            socket.send(codec.encode(Call("enrol", request)))
            if socket.poll(round(_ATTEMPT_TIMEOUT_S * 1000)):
                return decode_reply(socket.recv())
    raise CorralError(
        ErrorCode.HUB_UNREACHABLE,
        f"The hub at {invitation.endpoint} does not answer. Check that it runs and can be reached "
        "from here, and that no newer invitation has replaced this one.",
    )
