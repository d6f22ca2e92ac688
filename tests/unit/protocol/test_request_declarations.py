"""Every request and every field is declared, and fingerprints follow from the declarations."""

from typing import Annotated, get_args

import pytest
from msgspec import field, inspect
from msgspec.structs import replace

from corral.actors.hub import grant
from corral.protocol.api.errors import CorralError
from corral.protocol.api.fields import OPTION, get_declared_fields
from corral.protocol.api.request_table import REQUEST_SPECS, get_required_features
from corral.protocol.api.requests import (
    Control,
    ControlWorkspace,
    Create,
    CreateWorkspace,
    Grant,
    Limits,
    Request,
    Run,
    SendPrompt,
    StrictStruct,
    Worktree,
)
from corral.protocol.api.version import FEATURES
from corral.protocol.storage.digests import compute_digest, compute_fingerprint, compute_text_digest
from corral.protocol.storage.home import Home
from corral.protocol.storage.records import AgentRecord

REQUEST_TYPES = get_args(Request)
AGENT = AgentRecord("a1", "demo", "acp", "w1", "/work", "ask", 0)
RUN = Run("k", "hi", "demo", "/work")


def list_nested_structs(struct_type):
    """Yield each field that holds a Struct, with that Struct's type."""
    declared_fields = {field.name: field for field in get_declared_fields(struct_type)}
    for info in inspect.type_info(struct_type).fields:
        for member in getattr(info.type, "types", [info.type]):
            if isinstance(member, inspect.StructType):
                yield declared_fields[info.name], member.cls


def get_fingerprint(request, agent=AGENT, **options):
    return compute_fingerprint(request, compute_text_digest(request), agent, **options)


def test_table_has_exactly_the_request_types():
    assert set(REQUEST_SPECS) == set(REQUEST_TYPES)


def test_table_names_only_features_that_the_daemon_offers():
    assert {spec.feature for spec in REQUEST_SPECS.values()} <= {*FEATURES, None}


def test_options_add_required_features():
    assert get_required_features(RUN) == ["operations"]
    request = replace(RUN, permissions="allow", parent="p", limits=Limits(lease=1))
    assert get_required_features(request) == ["operations", "safe_defaults", "leases", "children"]
    assert get_required_features(replace(RUN, commit=True)) == ["operations", "merging"]


@pytest.mark.parametrize("struct_type", [*REQUEST_TYPES, Limits, Worktree, Grant])
def test_every_field_declares_a_policy(struct_type):
    assert [field.name for field in get_declared_fields(struct_type) if not field.policy] == []


def test_nested_fields_have_the_identity_of_the_field_that_holds_them():
    """A fingerprint includes or omits a nested Struct whole."""
    pairs = [pair for request_type in REQUEST_TYPES for pair in list_nested_structs(request_type)]
    assert {nested_type for _, nested_type in pairs} == {Limits, Worktree, Grant}
    for outer_field, nested_type in pairs:
        identities = {field.policy.identity for field in get_declared_fields(nested_type)}
        assert identities == {outer_field.policy.identity}


def test_host_denies_a_field_without_a_policy(tmp_path):
    class Undeclared(StrictStruct, frozen=True):
        shell: str = ""

    full_grant = Grant("/", max_permissions="allow", allow_exec=True)
    with pytest.raises(CorralError, match="`shell` has no Policy"):
        grant.check_request(full_grant, Home(tmp_path), Undeclared("sh"), False)


RUN_TEXT = compute_digest({"prompt": "hi"})
NO_TEXT = compute_digest({})
AGENT_OPTIONS = {"provider": "demo", "permissions": "ask", "mode": "agent"}


@pytest.mark.parametrize(
    ("request_", "expected_values"),
    [
        (RUN, {**AGENT_OPTIONS, "cwd": "/work", "text": RUN_TEXT}),
        (replace(RUN, workspace="w"), {**AGENT_OPTIONS, "workspace": "w", "text": RUN_TEXT}),
        (Create("k", "demo", "/work"), {**AGENT_OPTIONS, "cwd": "/work", "text": NO_TEXT}),
        (SendPrompt("k", "a", "hi"), {"agent": "a1", "permissions": "ask", "text": RUN_TEXT}),
        (Control("k", "stop", "a"), {"agent": "a1"}),
        (ControlWorkspace("k", "restore", "w"), {"workspace": "w1"}),
        (
            CreateWorkspace("k", "/work", Worktree("b")),
            {"cwd": "/work", "worktree": {"branch": "b"}, "text": NO_TEXT},
        ),
    ],
)
def test_local_fingerprint_has_the_released_values(request_, expected_values):
    assert get_fingerprint(request_) == compute_digest(expected_values)


def test_remote_fingerprint_has_the_host_and_the_names_as_typed():
    fingerprint = get_fingerprint(replace(RUN, workspace="w"), replace(AGENT, host="h"))
    assert fingerprint == compute_digest(
        {**AGENT_OPTIONS, "cwd": "/work", "workspace": "w", "host": "h", "text": RUN_TEXT}
    )


def test_run_as_a_message_matches_a_send_of_its_prompt():
    send = SendPrompt("other", "a", "hi", verify="make")
    assert get_fingerprint(replace(RUN, verify="make"), as_message=True) == get_fingerprint(send)


def test_fingerprint_uses_encoded_names_and_omits_unset_options():
    class RenamedWorkspace(StrictStruct, frozen=True):
        directory: Annotated[str, OPTION] = field(name="cwd")
        new_option: Annotated[bool, OPTION] = False

    expected = get_fingerprint(CreateWorkspace("k", "/work"))
    assert get_fingerprint(RenamedWorkspace("/work")) == expected
    assert get_fingerprint(RenamedWorkspace("/work", new_option=True)) != expected
