"""What each field of a request declares about itself, and how those declarations are read."""

from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, get_args

from msgspec import Struct, structs

# Which requests are repeats of each other:
#   none    a repeat may have another value
#   option  part of the fingerprint
#   text    likewise, but through `text_digest`, so that a redacted trace can omit the value
#   target  the fingerprint has the agent that this name resolves to
#   kind    selects the phase, whose fingerprints are compared
Identity = Literal["none", "option", "text", "target", "kind"]

# What a joined host's Grant must allow:
#   none           nothing
#   exec           `allow_exec`, for any value but the default
#   provider       the value is in `providers`
#   all_providers  `providers` is not restricted, for any value but the default
#   permissions    the value is at most `max_permissions`
#   approval       `max_permissions` is at least "edits", for any value but False
#   directory      the value is inside `root`
RequiredGrant = Literal[
    "none", "exec", "provider", "all_providers", "permissions", "approval", "directory"
]


class Policy(Struct, frozen=True):
    """Every field of a request has one, as `Annotated[TYPE, POLICY]`."""

    identity: Identity
    grant: RequiredGrant
    is_key: bool = False  # a hub and a host prefix it with the scope of the member that sent it


PLAIN = Policy("none", "none")
OPTION = Policy("option", "none")
TEXT = Policy("text", "none")
KEY = Policy("none", "none", is_key=True)


class DeclaredField(Struct, frozen=True):
    name: str
    encoded_name: str
    default: object
    policy: Policy | None  # None if the declaration is missing


@cache
def get_declared_fields(struct_type: type[Struct]) -> tuple[DeclaredField, ...]:
    return tuple(
        DeclaredField(info.name, info.encode_name, info.default, _find_policy(info.type))
        for info in structs.fields(struct_type)
    )


@cache
def get_identity_fields(struct_type: type[Struct], identity: Identity) -> tuple[DeclaredField, ...]:
    fields = get_declared_fields(struct_type)
    return tuple(field for field in fields if field.policy and field.policy.identity == identity)


def walk_fields(struct: Struct) -> Iterator[tuple[DeclaredField, Any]]:
    """Yield each field and its value, including those of nested Structs."""
    for field in get_declared_fields(type(struct)):
        value = getattr(struct, field.name)
        yield field, value
        if isinstance(value, Struct):
            yield from walk_fields(value)


def _find_policy(annotation: object) -> Policy | None:
    return next((item for item in get_args(annotation) if isinstance(item, Policy)), None)
